"""Reorder tokens."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Take = Callable[[Tensor], Tensor]


def taking(order: Tensor, sizes: Sequence[int]) -> Take:
    """What takes the tokens `order`, `[batch or 1, heads or 1, n]`, from a tensor whose first sizes
    are these: batch, heads and tokens.
    """
    if order.shape[:2] == (1, 1):
        return lambda x: x.index_select(2, order.flatten())
    lanes = torch.arange(0, math.prod(sizes), sizes[2], device=order.device).view(*sizes[:2], 1)
    flat, taken = (lanes + order).flatten(), (*sizes[:2], order.shape[2])
    return lambda x: x.flatten(0, 2).index_select(0, flat).unflatten(0, taken)


def take_rows(x: Tensor, order: Tensor) -> Tensor:
    return taking(order, x.shape[:3])(x)


def inverse(order: Tensor) -> Tensor:
    positions = torch.arange(order.shape[-1], device=order.device).expand_as(order)
    return torch.empty_like(order).scatter_(-1, order, positions)
