"""The block selection of MiniMax-M3 (2026)."""

from typing import Any

from torch import Tensor

from flexattn_zoo.sparse.attending import attention
from flexattn_zoo.sparse.methods.parts import CAUSAL, by_indexer, loss_of, only
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.catalog import chunked


def minimax(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    index_q: Tensor,
    index_k: Tensor,
    count: int = 16,
    variant: Variant | str = CAUSAL,
    *,
    block: int = 128,
    loss: str | None = "sparse",
    scale: float | None = None,
    **where: Any,
) -> tuple[Tensor, Tensor]:
    """Each key head reads `count` blocks: the query's own, and those with the best single key.

    `index_q` has a head for each key head, and `index_k` has one. Under tensor parallelism give
    each rank whole key heads, with just their own index heads.
    """
    if index_q.shape[1] != k.shape[1] or where.get("head_group") is not None:
        raise ValueError(
            f"minimax chooses for each of k's {k.shape[1]} heads, so it needs as many in index_q, "
            f"got {index_q.shape[1]}, and no head_group"
        )
    blocks = {"groups": index_q.shape[1], "block": block, "always": chunked(block)}
    chosen = by_indexer(index_q, index_k, only(variant, "mask"), count, where, None, **blocks)
    out, lse = attention(q, k, v, chosen, variant, scale=scale, return_lse=True, **where)
    return out, loss_of(loss, q, k, lse, chosen, variant, scale=scale, **where)
