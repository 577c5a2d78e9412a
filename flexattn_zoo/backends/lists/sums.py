"""Gradients that many programs add to at once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


class Atomic:
    """In float32, in whichever order the programs run."""

    passes: tuple[int, ...] = (0,)

    def zeros(self, sizes: Sequence[int], device: torch.device) -> Tensor:
        return torch.zeros(sizes, dtype=torch.float32, device=device)

    def result(self, totals: Tensor) -> Tensor:
        return totals


class Exact(Atomic):
    """In integers, whose sum has no order, at the price of running backward twice.

    The first pass finds each element's largest exponent `e`. The second adds in units of
    `2 ** (e - 160)`, which keeps 33 bits of the largest addend and leaves room for 2 ** 29 of them.
    """

    passes = (1, 2)

    def zeros(self, sizes: Sequence[int], device: torch.device) -> Tensor:
        return torch.zeros((*sizes, 2), dtype=torch.int64, device=device)

    def result(self, totals: Tensor) -> Tensor:
        exponent, total = totals.unbind(-1)
        unit = ((exponent + (1023 - 160)) << 52).view(torch.float64)
        return (total * unit).float().masked_fill(exponent == 255, torch.nan)
