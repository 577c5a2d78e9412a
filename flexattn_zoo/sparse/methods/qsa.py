"""Qwen Sparse Attention (Qwen4, 2026)."""

from typing import Any

from torch import Tensor

from flexattn_zoo.sparse.attending import attention, merge
from flexattn_zoo.sparse.methods.parts import (
    CAUSAL,
    by_indexer,
    loss_of,
    mask,
    only,
    restarting,
    score,
)
from flexattn_zoo.sparse.pooling import Pooled
from flexattn_zoo.sparse.where import checked_variant
from flexattn_zoo.variants.algebra import Variant


@score
def rectified(s: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return s.relu()


@mask
def unfinished(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, block: int) -> Tensor:
    return (k >= (q + 1) // block * block) & (k <= q)


def qsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index_q: Tensor,
    index_k: Pooled,
    count: int = 512,
    variant: Variant | str = CAUSAL,
    *,
    gate: Tensor | None = None,
    loss: str | None = "sparse",
    scale: float | None = None,
    **where: Any,
) -> tuple[Tensor, Tensor]:
    """All heads read the tokens of the best `count` complete blocks, and of the unfinished one.

    A block scores `sum_j relu(iq[t, j] . ik)`. `index_k` is `pool(keys, 4)`, then normed and
    rotated. A query that ends a block sees itself only if it picks that block. The output is
    multiplied by the sigmoid of `gate`.
    """
    if not isinstance(index_k, Pooled):
        raise TypeError("index_k must be pooled, as by fz.sparse.pool(keys, 4)")
    variant = checked_variant("qsa", variant, "sinks")  # either of its parts may be empty
    ranking = only(variant, "mask") & rectified()
    chosen = by_indexer(index_q, index_k, ranking, count, where)
    own = unfinished(index_k.size)  # a mask that is not causal lets that block be chosen too
    listed, tail = restarting(variant, ~own), restarting(variant, own)
    out, lse = merge(
        attention(q, k, v, chosen, listed, scale=scale, return_lse=True, **where),
        attention(q, k, v, None, tail, scale=scale, return_lse=True, **where),
    )
    out = out if gate is None else out * gate.sigmoid()
    return out, loss_of(loss, q, k, lse, chosen, variant, scale=scale, **where)
