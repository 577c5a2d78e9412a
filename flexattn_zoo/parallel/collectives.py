"""The few collectives that context parallelism needs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flexattn_zoo.parallel.layouts import Layout


@dataclass(frozen=True)
class Pending:
    """An all-to-all in flight."""

    received: Tensor
    work: Any

    def wait(self) -> Tensor:
        if self.work is not None:
            self.work.wait()
        return self.received


@dataclass(frozen=True)
class Ranks:
    """A process group; or, with none, this process alone."""

    group: Any
    rank: int
    size: int

    @staticmethod
    def of(group: Any) -> Ranks:
        if isinstance(group, Ranks):  # fz.check brings its own
            return group
        if group is None and not (dist.is_available() and dist.is_initialized()):
            return Ranks(None, 0, 1)
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"group must be a process group that this rank is in, got {group!r}; for a device "
                "mesh, pass mesh.get_group(name)"
            )
        return Ranks(group, group.rank(), group.size())

    def start_all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Pending:
        if self.size == 1:
            return Pending(x, None)
        into = x.new_empty(sum(received), *x.shape[1:])
        work = dist.all_to_all_single(
            into, x.contiguous(), received, sent, self.group, async_op=True
        )
        return Pending(into, work)

    def swap(self, parts: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> list[Tensor]:
        """Send `parts[r]` to rank r, and get a tensor of `shapes[r]` from it."""
        sizes = [math.prod(shape) for shape in shapes]
        flat = torch.cat([part.reshape(-1) for part in parts])
        arrived = self.start_all_to_all(flat, [part.numel() for part in parts], sizes).wait()
        return [x.view(shape) for x, shape in zip(arrived.split(sizes), shapes, strict=True)]

    def all_gather(self, x: Tensor) -> Tensor:
        """The ranks' tensors, end to end."""
        if self.size == 1:
            return x
        into = x.new_empty(self.size * len(x), *x.shape[1:])
        gather = _renamed("all_gather_single", "all_gather_into_tensor")
        gather(into, x.contiguous(), self.group)
        return into

    def reduce_scatter(self, x: Tensor) -> Tensor:
        if self.size == 1:
            return x
        into = x.new_empty(len(x) // self.size, *x.shape[1:])
        scatter = _renamed("reduce_scatter_single", "reduce_scatter_tensor")
        scatter(into, x.contiguous(), group=self.group)
        return into

    def whole(self, shard: Tensor, layout: Layout) -> Tensor:
        """All tokens in their order, from each rank's, which lie along the first dimension."""
        return self.all_gather(shard).index_select(0, layout.order.at(shard.device))

    def own_sum(self, whole: Tensor, layout: Layout) -> Tensor:
        """This rank's tokens of the sum over ranks: the gradient of `whole`."""
        by_rank = whole.new_zeros(self.size * layout.slots, *whole.shape[1:])
        return self.reduce_scatter(by_rank.index_copy_(0, layout.order.at(whole.device), whole))


def _renamed(new: str, old: str) -> Any:
    """Recent torch warns of the old name."""
    return getattr(dist, new if hasattr(dist, new) else old)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Any, transposed: Any) -> Tensor:
        ctx.transposed = transposed
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transposed(grad), None, None


def linear(
    x: Tensor, function: Callable[[Tensor], Tensor], transposed: Callable[[Tensor], Tensor]
) -> Tensor:
    """A collective of `x`, whose gradient is the `transposed` one."""
    return _Linear.apply(x, function, transposed)


def gather_tokens(shard: Tensor, dim: int, ranks: Ranks, layout: Layout) -> Tensor:
    """The whole sequence on every rank; each token's gradient returns to its owner."""
    if layout.is_whole:
        return shard
    whole, own_sum = (functools.partial(f, layout=layout) for f in (ranks.whole, ranks.own_sum))
    return linear(shard.movedim(dim, 0), whole, own_sum).movedim(0, dim)
