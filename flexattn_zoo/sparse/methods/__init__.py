"""Published methods, each made of the primitives alone.

They take projected tensors, `[batch, heads, tokens, dim]`, and hold no parameters. `variant` is
what attention would run without them. Those with an indexer return `(out, loss)`, with `loss` as
"sparse", "dense" or None for a zero. Detach the indexer's input, so that it trains nothing else.
"""
