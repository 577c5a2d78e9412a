# What `make run` trains: within each packed document, a causal window of 256 keys with ALiBi.
variant: documents(sliding_window(256) & alibi())

# Spread the tokens over context-parallel ranks by their work, and move only the keys in use.
layout: balanced
exchange: needed
