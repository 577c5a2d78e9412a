"""Masks and biases given as tensors."""

from typing import Annotated

import torch
from torch import Tensor

from flexattn_zoo.variants.annotations import BatchSize, PerPair, PerPosition, Positive, Span
from flexattn_zoo.variants.catalog.arguments import integers, row_of, whole
from flexattn_zoo.variants.definition import entry


@entry("mask", "dense_mask()")
def dense_mask(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, allowed: PerPair) -> Tensor:
    """A boolean `[batch, heads, queries, keys]` tensor; True attends, and sizes of 1 broadcast."""
    if allowed.dtype != torch.bool:
        raise TypeError(f"a dense mask must be boolean, got {allowed.dtype}; fz.bias adds numbers")
    return allowed[b, h, q, k]


def _lists(blocks: Tensor, num_heads: int) -> Tensor:
    name, shape = "block_lists' blocks", "[query blocks, n] or [batch, heads, query blocks, n]"
    lists = whole(name, blocks[None, None] if blocks.ndim == 2 else blocks, 4, shape).long()
    if lists.shape[1] not in (1, num_heads):
        raise ValueError(f"{name} must be for 1 or {num_heads} heads, got {lists.shape[1]}")
    if (lists < -1).any():
        raise ValueError(f"{name} must be -1 or more, got {int(lists.min())}")
    return lists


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
    batch: BatchSize,
    num_heads: int,
) -> Tensor:
    """Each block of `size` queries sees the key blocks in its list; -1 fills up short lists.

    `blocks` is `[query blocks, n]`, or `[batch, heads, query blocks, n]` for the whole model's
    heads, where sizes of 1 broadcast. Listed blocks are visible whole: join `causal()` to cut them.
    """
    lists, count = _lists(blocks, int(num_heads)), -(-int(span) // int(size))
    columns = lists.masked_fill((lists < 0) | (lists >= count), count)
    listed = lists.new_zeros((*lists.shape[:3], count + 1), dtype=torch.bool)
    listed = listed.scatter(3, columns, True)
    row, head = row_of("block_lists' blocks", lists, b, batch), h if lists.shape[1] > 1 else 0
    return listed[row, head, q // size, k // size]


@entry("score", "bias()")
def bias(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, values: PerPair) -> Tensor:
    """Add a `[batch, heads, queries, keys]` tensor to the scaled scores; sizes of 1 broadcast."""
    if not values.is_floating_point():
        raise TypeError(f"a bias must be floating-point, got {values.dtype}; see fz.dense_mask")
    return score + values[b, h, q, k]
