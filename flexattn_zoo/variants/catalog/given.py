"""Masks and biases given as tensors."""

from typing import Annotated

import torch
from torch import Tensor

from flexattn_zoo.variants.annotations import PerPair, PerPosition, Positive, Span
from flexattn_zoo.variants.catalog.arguments import integers, whole
from flexattn_zoo.variants.definition import entry


@entry("mask", "dense_mask()")
def dense_mask(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, allowed: PerPair) -> Tensor:
    """A boolean `[batch, heads, queries, keys]` tensor; True attends, and sizes of 1 broadcast."""
    if allowed.dtype != torch.bool:
        raise TypeError(f"a dense mask must be boolean, got {allowed.dtype}; fz.bias adds numbers")
    return allowed[b, h, q, k]


@entry("mask", "block_lists(64, [[0, -1], [0, 1], [0, 2], [1, 3]])")
def block_lists(
    b: Tensor,
    h: Tensor,
    q: Tensor,
    k: Tensor,
    *,
    size: Positive,
    blocks: Annotated[PerPosition, integers(-1)],
    span: Span,
    num_heads: int,
) -> Tensor:
    """Each block of `size` queries sees the key blocks in its list; -1 fills up short lists.

    `blocks` is `[query blocks, n]`, or `[batch, heads, query blocks, n]` for the whole model's
    heads, where sizes of 1 broadcast. Listed blocks are visible whole: join `causal()` to cut them.
    """
    shape = "[query blocks, n] or [batch, heads, query blocks, n]"
    lists = whole(
        "block_lists' blocks", blocks[None, None] if blocks.ndim == 2 else blocks, 4, shape
    )
    rows, heads, _, _ = lists.shape
    if heads not in (1, int(num_heads)) or (lists < -1).any():
        raise ValueError(
            f"block_lists' blocks must be {shape}, for 1 or {int(num_heads)} heads and with no "
            f"entry below -1, got shape {list(blocks.shape)} and least entry {int(lists.min())}"
        )
    count = -(-int(span) // int(size))
    unused = (lists < 0) | (lists >= count)
    listed = lists.new_zeros((*lists.shape[:3], count + 1), dtype=torch.bool)
    listed = listed.scatter(3, lists.long().masked_fill(unused, count), True)
    return listed[b if rows > 1 else 0, h if heads > 1 else 0, q // size, k // size]


@entry("score", "bias()")
def bias(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, values: PerPair) -> Tensor:
    """Add a `[batch, heads, queries, keys]` tensor to the scaled scores; sizes of 1 broadcast."""
    if not values.is_floating_point():
        raise TypeError(f"a bias must be floating-point, got {values.dtype}; see fz.dense_mask")
    return score + values[b, h, q, k]
