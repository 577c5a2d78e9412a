"""Auxiliary losses: into the backward pass at the main loss's scale, and into the log.

Megatron's schedules tell that scale only to their own scalers, and only for models that they know
to have one. So the first layer with such a loss wraps the function that does it.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.pipeline_parallel import schedules
from torch import Tensor

_schedule = SimpleNamespace(factor=1.0, scale_loss=None)
_log = SimpleNamespace(total=None, calls=0)


@functools.cache
def follow_schedules() -> None:
    stock = schedules.forward_step_calc_loss
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def calc_loss(*args: Any, **options: Any) -> Any:
        given = signature.bind(*args, **options).arguments
        config = given["config"]
        # Unless it divides by the tokens afterwards, DDP averages the ranks' shares of a loss.
        per_microbatch = config.context_parallel_size / given["num_microbatches"]
        _schedule.factor = 1.0 if config.calculate_per_token_loss else per_microbatch
        _schedule.scale_loss = config.grad_scale_func
        return stock(*args, **options)

    schedules.forward_step_calc_loss = calc_loss


class WithLoss(torch.autograd.Function):
    """`out`, whose backward pass starts that of `weight * loss`.

    It logs there too, which is once a microbatch however the layer is recomputed.
    """

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, loss: Tensor, weight: float, log: Callable[[Tensor], None]
    ) -> Tensor:
        ctx.loss, ctx.weight, ctx.log = loss.detach(), weight, log
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.log(ctx.loss)
        scale = torch.full_like(ctx.loss, ctx.weight * _schedule.factor, dtype=torch.float32)
        if _schedule.scale_loss is not None:
            scale = _schedule.scale_loss(scale).reshape(())
        return grad, scale, None, None


def log(loss: Tensor) -> None:
    _log.total = loss.float() if _log.total is None else _log.total + loss
    _log.calls += 1


def selector_loss() -> Tensor:
    """The selectors' auxiliary loss since the last call: its mean over layers and microbatches.

    Every rank must call it, and gets the same. It is 0 if no layer had such a loss.
    """
    device = "cpu" if "cpu:" in dist.get_backend_config() else torch.cuda.current_device()
    total = torch.zeros((), device=device) if _log.total is None else _log.total.to(device)
    sums = torch.stack([total, torch.full_like(total, _log.calls)])
    _log.total, _log.calls = None, 0
    dist.all_reduce(sums)
    return sums[0] / sums[1].clamp(min=1)
