"""Lay the tokens of each block side by side, to be reduced to one."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo.backends.rows import take_rows
from flexattn_zoo.formula.tables import Table
from flexattn_zoo.planning.blocks import constant


class Windows(NamedTuple):
    order: Table  # [batch or 1, 1, blocks * width]
    held: Table  # [batch or 1, 1, blocks, width, 1]
    valid: Table  # the same, but an empty block has one zero, so that no reduction gives NaN

    @staticmethod
    def of(tokens: np.ndarray) -> Windows:
        """From `[batch or 1, blocks, width]` indices, with -1 for none."""
        held = tokens[:, None, :, :, None] >= 0
        valid = held.copy()
        valid[:, :, :, -1] |= ~held.any(3)
        return Windows(*map(constant, (tokens.clip(0).reshape(len(tokens), 1, -1), held, valid)))

    @property
    def tables(self) -> list[Table]:
        return list(self)

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`[batch, heads, blocks, width, dim]`, with zeros where the second result is false."""
        order, held, valid = (table.at(x.device) for table in self)
        return take_rows(x, order).unflatten(2, held.shape[2:4]).where(held, 0), valid


def mean(windows: Tensor, valid: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The mean of a block's tokens.

    It is summed in float64, so that the order of summation, which varies with shapes and sharding,
    does not show.
    """
    return (windows.sum(3, dtype=torch.float64) / valid.sum(3)).to(dtype or windows.dtype)
