"""DeepSeek Sparse Attention (DeepSeek-V3.2, 2025)."""

from typing import Any

from torch import Tensor

from flexattn_zoo.sparse.attending import attention
from flexattn_zoo.sparse.methods.parts import CAUSAL, by_indexer, loss_of, only, score
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.annotations import PerQuery


@score
def lightning(
    s: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, index_weight: PerQuery
) -> Tensor:
    return index_weight[b, q, h] * s.relu()


def dsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    weight: Tensor,
    count: int = 2048,
    variant: Variant | str = CAUSAL,
    *,
    loss: str | None = "sparse",
    scale: float | None = None,
    **where: Any,
) -> tuple[Tensor, Tensor]:
    """All heads read the `count` keys with the largest `sum_j weight[t, j] * relu(iq[t, j] . ik)`.

    `index_k` has one head. `weight` is `[batch, queries, index heads]`, already divided by the
    square root of their number; the products are divided by that of the index size.
    """
    ranking = only(variant, "mask") & lightning()
    chosen = by_indexer(index_q, index_k, ranking, count, where, {"index_weight": weight})
    out, lse = attention(q, k, v, chosen, variant, scale=scale, return_lse=True, **where)
    return out, loss_of(loss, q, k, lse, chosen, variant, scale=scale, **where)
