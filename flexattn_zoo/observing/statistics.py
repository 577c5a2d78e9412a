"""`fz.Statistics`."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Statistics:
    """What one call of attention attended to, before dropout. `fz.observe` makes them.

    `entropy`, `distance`, `sink` and each `mass` are `[heads]`: the mean over the queries that see
    a key. With `per_query` they are `[batch, heads, queries]`, and NaN where a query sees none.
    The keys' weights are the real ones, so with `sinks()` they add up to `1 - sink`.
    Tokens are in the call's order; transformers' padding between a row's tokens comes first.
    In a prefix tree, distances and masks count along each path, and a shared token counts once.
    Sequences of one token at the row's end are taken for its padding.

    Attributes:
        layer: The name of the model's innermost module that made the call; "" without a model.
        heads: Which of the model's heads these are.
        entropy: In nats. The sink counts as one more key.
        distance: The mean of `|q - k|` in tokens, with the keys' weights scaled to add up to 1.
            None if the lengths differ and no `q_offset` says where the queries lie.
        sink: The weight that `sinks()` takes; 0 without it.
        mass: By name, the weight on the pairs of each mask.
        received: `[batch, heads, keys]`, each key's weights summed over the queries.
            For chosen keys and across ranks it has only the precision of q, as `map` always has.
        map: `[batch, heads, bins, bins]`, the weight that a bin's mean query gives to a bin of
            keys. Of n tokens, token i is in bin `i * min(bins, n) // n`.
        rows: The queries that `weights` is of.
        weights: `[batch, heads, rows, keys]`.
        q_len: The call's number of queries.
    """

    layer: str
    heads: range
    entropy: Tensor
    distance: Tensor | None
    sink: Tensor
    mass: dict[str, Tensor]
    received: Tensor
    map: Tensor | None
    rows: tuple[int, ...]
    weights: Tensor | None
    q_len: int

    def __repr__(self) -> str:
        where = f" of {self.layer}" if self.layer else ""
        sizes = f"{len(self.heads)} heads, {self.q_len:,} x {self.received.shape[2]:,} tokens"
        return f"<Statistics{where}: {sizes}>"
