"""Native Sparse Attention (Yuan et al., 2025)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from flexattn_zoo.planning.context import whole_number
from flexattn_zoo.sparse.attending import attention
from flexattn_zoo.sparse.methods.parts import CAUSAL, mask, only, reading, restarting, score
from flexattn_zoo.sparse.pooling import mean, pool
from flexattn_zoo.sparse.selection import top_k
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.annotations import PerQuery
from flexattn_zoo.variants.catalog import sliding_window
from flexattn_zoo.variants.text import as_variant


@mask
def filled(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, tokens: int) -> Tensor:
    return k >= tokens - 1


@mask
def anchors(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, block: int) -> Tensor:
    back = q // block - k // block
    return (k < block) | (back == 0) | (back == 1)


@score
def probability(
    s: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, first: int, coarse_lse: PerQuery
) -> Tensor:
    return (s - coarse_lse[b, q, h - first]).exp()


def nsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gates: Tensor,
    count: int = 16,
    variant: Variant | str = CAUSAL,
    *,
    block: int = 64,
    window: int = 512,
    stride: int | None = None,
    reduce_k: Callable[[Tensor, Tensor], Tensor] = mean,
    reduce_v: Callable[[Tensor, Tensor], Tensor] = mean,
    scale: float | None = None,
    **where: Any,
) -> Tensor:
    """Three softmaxes: over pooled blocks, over the tokens of `count` chosen blocks, and a window.

    `gates` weighs them, `[batch, heads, queries, 3]`. Each key head takes the first, the previous
    and the own block, then those to which its query heads gave most in the first branch. With a
    `stride`, that branch pools `2 * stride` tokens every `stride`, and a block scores by all the
    entries that overlap it.
    """
    block, variant = whole_number("block", block, 1), as_variant(variant)
    size, count = whole_number("stride", stride or block, 1), whole_number("count", count, 3)
    if block % size or gates.shape != (*q.shape[:3], 3):
        raise ValueError(
            f"stride must divide block, and gates must be {[*q.shape[:3], 3]}; got "
            f"stride={stride}, block={block} and {list(gates.shape)}"
        )
    before, taps = (size, [1, *[2] * (block // size - 1), 1]) if stride else (0, None)
    keys, values = (
        pool(x, size, f, before=before, **where) for x, f in ((k, reduce_k), (v, reduce_v))
    )
    pooled = restarting(variant, filled(before + size))
    coarse, lse = attention(q, keys, values, None, pooled, scale=scale, return_lse=True, **where)

    ranking = only(pooled, "mask", "score") & probability(where.get("head_offset", 0))
    chosen = top_k(
        q, keys, ranking, count,
        groups=k.shape[1], block=block // size, taps=taps, always=anchors(block), scale=scale,
        **reading(ranking, where, coarse_lse=lse.detach().mT),
    )  # fmt: skip
    fine = attention(q, k, v, chosen, variant, scale=scale, **where)
    local = attention(q, k, v, None, variant & sliding_window(window), scale=scale, **where)
    weights = gates.to(coarse.dtype).split(1, 3)
    return (coarse * weights[0]).addcmul(fine, weights[1]).addcmul(local, weights[2])
