"""What a backend prepares, and for what.

A backend is a module with `refusal(program, shape)`, why it cannot run that exactly, or None;
`prepare(program, shape)`, its kernel; and `NATIVE`, what it does itself among "sinks", "lists",
"regrouping", "blanking" and "dropout". The rest is taken out of the program and wrapped around it.
With "ranges", it needs no regrouping where the mask has ranges. It may have `drawback(program,
shape)`, why `auto` should pass it over all the same.

One that takes lists of keys also has `selection(program, shape, ranking)`, which chooses them, and
`scores(program, shape)`. That kernel ignores v, and its output is `[batch, groups, queries, count *
width]`: at each listed key, the changed scores' sum over the heads that see it, or else -inf.

Backward takes the final output and log-sum-exp rather than the kernel's own. A softmax can thus be
split over many kernels, whose gradients simply add up.
"""

from __future__ import annotations

import functools
import importlib.metadata
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.formula.tables import Slots, Table
from flexattn_zoo.planning.program import Program


class Shape(NamedTuple):
    """All that a kernel may assume of a call."""

    batch: int
    heads: int
    q_len: int
    kv_len: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    dtype: torch.dtype
    device: torch.device
    is_cuda: bool
    scale: float
    dropout_p: float = 0.0
    head_offset: int = 0
    num_heads: int = 1
    backend: str = "auto"
    return_lse: bool = False
    return_max_logits: bool = False
    needs_grad: bool = False
    is_deterministic: bool = False
    may_switch: bool = False  # `auto` chose for a whole, and chooses again for each of its parts
    gpu: tuple[int, int] | None = None  # the compute capability of one that is only imagined
    may_fall_back: bool = False  # `auto` chose, so a kernel that fails to compile is replaced

    @property
    def capability(self) -> tuple[int, int]:
        return self.gpu or torch.cuda.get_device_capability(self.device)

    @property
    def sizes(self) -> list[tuple[int, int, int]]:
        """Of a row of q, k, v and the output."""
        queries, keys = (self.heads, self.q_len), (self.kv_heads, self.kv_len)
        dim, v_dim = self.head_dim, self.v_head_dim
        return [(*queries, dim), (*keys, dim), (*keys, v_dim), (*queries, v_dim)]

    @property
    def pairs(self) -> tuple[int, int, int, int]:
        return self[:4]


class Output(NamedTuple):
    """Per query: the output, and the log-sum-exp and the maximum of its visible scores."""

    out: Tensor
    lse: Tensor | None = None  # unless the shape asks for it, in whatever form backward takes
    max_logits: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> Output:
        lse, max_logits = (None if x is None else function(x) for x in (self.lse, self.max_logits))
        return Output(function(self.out), lse, max_logits)


class Saved(NamedTuple):
    """The final results, and their gradients."""

    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> Saved:
        out, lse, grad_out = map(function, (self.out, self.lse, self.grad_out))
        return Saved(out, lse, grad_out, None if self.grad_lse is None else function(self.grad_lse))


class Grads(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    tables: dict[Table, Tensor]


class Kernel(ABC):
    tables: Sequence[Table] = ()  # those that it reads from the slots, to be uploaded beforehand

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output: ...

    @abstractmethod
    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads: ...


class Selection(ABC):
    tables: Sequence[Table] = ()

    @abstractmethod
    def choose(self, q: Tensor, k: Tensor, slots: Slots) -> Tensor:
        """`[batch, groups, queries, count]` in int32, each list rising and with its -1 last."""


Prepare = Callable[[Program, Shape], Kernel]


class KernelFailure(RuntimeError):
    """A kernel that should have been able to run could not be compiled."""


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


@functools.cache
def installed(distribution: str) -> str | None:
    """Its version, without importing it."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def with_lse_gradient(
    gradients: Callable[[Tensor, Saved], Sequence[Tensor]], v: Tensor, saved: Saved
) -> tuple[Tensor, Tensor, Tensor]:
    """Those of q, k and v, from a kernel's `gradients(v, saved)` that knows no `grad_lse`."""
    dq, dk, dv = gradients(v, saved._replace(grad_lse=None))
    if saved.grad_lse is None:
        return dq, dk, dv
    # The kernel subtracts rowsum(dO * O) where we need -dLSE, so make that the sum.
    unit = torch.zeros_like(saved.out)
    unit[..., 0].fill_(1)
    disguised = Saved(unit * -saved.grad_lse[..., None].to(v.dtype), saved.lse, unit, None)
    more = gradients(torch.zeros_like(v), disguised)
    return dq + more[0], dk + more[1], dv


def has_recoverable_weights(saved: Saved) -> Tensor:
    """Backward takes `exp(score - lse)`, which is wrong once `lse` is too large to hold a digit."""
    _, lse, grad_out, grad_lse = saved
    is_lost = (lse.abs() > 1 / 16 / torch.finfo(lse.dtype).eps) & lse.isfinite()
    matters = grad_out.any(3) if grad_lse is None else grad_out.any(3) | (grad_lse != 0)
    return ~(is_lost & matters).any()


def require_recoverable_weights(verdict: Tensor) -> None:
    _torch.assert_without_waiting(
        verdict,
        "a query whose scores all have a huge bias, such as -1e9, got a gradient, which "
        "a fused kernel would compute wrongly. Hide its pairs with a mask or with -inf",
    )


def dense_strides(sizes: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Those of a tensor without gaps whose dimensions lie in `order`, outermost first."""
    inner = ([sizes[d] for d in order[order.index(dim) + 1 :]] for dim in range(len(sizes)))
    return tuple(map(math.prod, inner))


def add_tables(total: dict[Table, Tensor], more: Mapping[Table, Tensor]) -> dict[Table, Tensor]:
    for source, grad in more.items():
        total[source] = total[source] + grad if source in total else grad
    return total
