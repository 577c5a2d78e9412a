"""Masks and biases given as tensors."""

import torch
from torch import Tensor

from flexattn_zoo.variants.annotations import PerPair
from flexattn_zoo.variants.definition import entry


@entry("mask", "dense_mask()")
def dense_mask(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, allowed: PerPair) -> Tensor:
    """A boolean `[batch, heads, queries, keys]` tensor; True attends, and sizes of 1 broadcast."""
    if allowed.dtype != torch.bool:
        raise TypeError(f"a dense mask must be boolean, got {allowed.dtype}; fz.bias adds numbers")
    return allowed[b, h, q, k]


@entry("score", "bias()")
def bias(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, values: PerPair) -> Tensor:
    """Add a `[batch, heads, queries, keys]` tensor to the scaled scores; sizes of 1 broadcast."""
    if not values.is_floating_point():
        raise TypeError(f"a bias must be floating-point, got {values.dtype}; see fz.dense_mask")
    return score + values[b, h, q, k]
