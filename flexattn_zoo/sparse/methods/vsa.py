"""Video Sparse Attention (Zhang et al., 2025), which is not causal."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.planning.context import whole_number
from flexattn_zoo.sparse.attending import attention
from flexattn_zoo.sparse.methods.parts import reading, score
from flexattn_zoo.sparse.pooling import mean, pool
from flexattn_zoo.sparse.selection import top_k
from flexattn_zoo.variants.annotations import PerToken
from flexattn_zoo.variants.catalog import full


def cube_order(grid: Sequence[int], cube: Sequence[int] = (4, 4, 4)) -> Tensor:
    """The row-major index of each token when a video is read cube by cube.

    Cubes at the edges are filled up with -1, so pass `real=order >= 0` to `vsa`.
    """
    if len(grid) != len(cube):
        raise ValueError(f"grid and cube must have as many sizes, got {grid} and {cube}")
    sizes = [
        (whole_number("grid", n, 1), whole_number("cube", m, 1))
        for n, m in zip(grid, cube, strict=True)
    ]
    order = torch.arange(whole_number("the grid's tokens", math.prod(grid), 1)).view(*grid)
    order = torch.nn.functional.pad(
        order, [x for n, m in sizes[::-1] for x in (0, -n % m)], value=-1
    )
    order = order.view([x for n, m in sizes for x in (-(-n // m), m)])
    return order.permute(*range(0, order.ndim, 2), *range(1, order.ndim, 2)).flatten()


@score
def unpadded(s: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, real: PerToken) -> Tensor:
    return torch.where(real[b, k], s, -math.inf)  # as a mask, it would be planned in each call


def _mean_of_real(windows: Tensor, valid: Tensor) -> Tensor:
    """The last channel tells the real tokens."""
    real = windows[..., -1:] > 0
    return mean(windows[..., :-1], real | (valid & ~real.any(3, keepdim=True)))


def vsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    count: int,
    *,
    cube: int = 64,
    real: Tensor | None = None,
    scale: float | None = None,
    **where: Any,
) -> Tensor:
    """`fine + gate * coarse`, for tokens in `cube_order`, `cube` of them to each.

    The coarse part attends among the cubes' means. In the fine part each head's cube of queries
    reads the tokens of its `count` best cubes by those scores. `real`, `[batch, tokens]`, is false
    for the tokens that fill up a cube; their output is 0.
    """
    pooled, reduce, variant = (q, k, v), mean, full()
    of_tokens = of_cubes = where
    if real is not None:
        if real.dtype != torch.bool or real.shape not in ((1, q.shape[2]), (len(q), q.shape[2])):
            raise ValueError(
                f"real must be boolean, {[len(q), q.shape[2]]}, got {list(real.shape)}"
            )
        is_real = real.expand(len(q), -1)[:, None, :, None]
        q, k, v = (x.where(is_real, 0) for x in (q, k, v))
        flagged = (torch.cat([x, is_real.expand(*x.shape[:3], 1)], 3) for x in (q, k, v))
        pooled, reduce, variant = tuple(flagged), _mean_of_real, unpadded()  # type: ignore[assignment]
        shares = pool(is_real.float(), cube, partial=True, **where)
        of_tokens, of_cubes = (
            reading(variant, where, real=x[:, 0, :, 0])
            for x in (is_real, shares.spread(shares.values, **where) > 0)
        )
    queries, keys, values = (pool(x, cube, reduce, partial=True, **where) for x in pooled)
    coarse = attention(queries, keys, values, None, variant, scale=scale, **of_cubes)
    chosen = top_k(queries, keys, variant, count, groups=q.shape[1], scale=scale, **of_cubes)
    fine = attention(q, k, v, chosen, variant, scale=scale, **of_tokens)
    out = fine + gate * queries.spread(coarse, **where)
    return out if real is None else out.where(is_real, 0)
