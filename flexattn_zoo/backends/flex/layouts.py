"""Hand tensors to the kernel in one of a few layouts, since it is compiled for their strides."""

from __future__ import annotations

import torch
from torch import Tensor

LEAST_HEAD_SIZE = 16
ALIGNMENT = 16  # bytes; torch does not check that of the output's gradient before it uses TMA

Order = tuple[int, int, int, int]  # of `[batch, heads, tokens, dim]`, outermost first
PLAIN: Order = (0, 1, 2, 3)
ORDERS: tuple[Order, ...] = (PLAIN, (0, 2, 1, 3), (2, 0, 1, 3))  # ours, Hugging Face's, Megatron's


def laid_out(x: Tensor, triton: bool) -> tuple[Tensor, Order]:
    """`x` with a head size that the kernel takes, copied only if it is dense in no known order."""
    if (missing := LEAST_HEAD_SIZE - x.shape[3]) > 0:
        x = torch.nn.functional.pad(x, (0, missing))
    # Torch 2.11 multiplies a key's index by its stride in 32 bits.
    orders = ORDERS if triton and x.numel() < 2**31 else (PLAIN,)
    order = next((order for order in orders if x.permute(order).is_contiguous()), None)
    if order is None or x.data_ptr() % ALIGNMENT:
        x, order = x.clone(memory_format=torch.contiguous_format), PLAIN
    stored = x.permute(order)
    # A dimension of size 1 may have any stride, and each would be a new kernel.
    return stored.view(-1).view(stored.shape).permute([*map(order.index, PLAIN)]), order
