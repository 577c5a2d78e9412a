"""What a kernel is given and what it returns.

Backward takes the final output and log-sum-exp rather than the kernel's own. A softmax can thus be
split over many kernel calls, whose gradients simply add up.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.formula.expr import Expr, substitute
from flexattn_zoo.formula.tables import Table
from flexattn_zoo.planning.mask import Mask


@dataclass(frozen=True, eq=False)
class Problem:
    mask: Mask
    score: Expr | None
    scale: float
    keep: Expr | None = None  # the pairs that dropout keeps
    dropout_p: float = 0.0
    learned: frozenset[Table] = frozenset()  # the score's tables that need gradients
    wants_lse: bool = True
    wants_peak: bool = False

    def moved(self, moves: Mapping[Expr, Expr], mask: Mask) -> Problem:
        """The same attention on other tokens; `moves` maps their indices to the present ones."""
        score, keep = (e and substitute(e, moves) for e in (self.score, self.keep))
        return replace(self, mask=mask, score=score, keep=keep)


class Rows(NamedTuple):
    """Per query: the output, and the log-sum-exp and the maximum of its visible scores."""

    out: Tensor
    lse: Tensor | None
    peak: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> Rows:
        lse, peak = (None if x is None else function(x) for x in (self.lse, self.peak))
        return Rows(function(self.out), lse, peak)


class Upstream(NamedTuple):
    out: Tensor
    lse: Tensor
    grad_out: Tensor
    grad_lse: Tensor | None

    def map(self, function: Callable[[Tensor], Tensor]) -> Upstream:
        out, lse, grad_out = map(function, (self.out, self.lse, self.grad_out))
        return Upstream(
            out, lse, grad_out, None if self.grad_lse is None else function(self.grad_lse)
        )


class Grads(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    tables: dict[Table, Tensor]


class Kernel(Protocol):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Rows: ...

    def backward(
        self, q: Tensor, k: Tensor, v: Tensor, problem: Problem, up: Upstream
    ) -> Grads: ...


class KernelFailure(RuntimeError):
    """A kernel that should have been able to run could not be compiled."""


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def require_recoverable_weights(up: Upstream) -> None:
    """Backward takes `exp(score - lse)`, which is wrong once `lse` is too large to hold a digit."""
    is_lost = (up.lse < -1 / 16 / torch.finfo(up.lse.dtype).eps) & (up.lse > -torch.inf)
    matters = up.grad_out.any(3) if up.grad_lse is None else up.grad_out.any(3) | (up.grad_lse != 0)
    _torch.assert_without_waiting(
        ~(is_lost & matters).any(),
        "a query whose scores all have a huge negative bias, such as -1e9, got a gradient, which "
        "a fused kernel would compute wrongly. Hide its pairs with a mask or with -inf",
    )


def share(part: Tensor, whole: Tensor) -> Tensor:
    """`exp(part - whole)` for log-sum-exps; 0 where both are -inf."""
    return torch.exp(part - whole.clamp(min=torch.finfo(whole.dtype).min))


def merge(a: Rows, b: Rows) -> Rows:
    """The softmax over the keys of both. The output is in the precision of the log-sum-exp."""
    assert a.lse is not None and b.lse is not None
    lse = torch.logaddexp(a.lse, b.lse)
    out = (a.out * share(a.lse, lse)[..., None]).addcmul_(b.out, share(b.lse, lse)[..., None])
    return Rows(out, lse, None if a.peak is None or b.peak is None else a.peak.maximum(b.peak))


def add_tables(total: dict[Table, Tensor], more: Mapping[Table, Tensor]) -> dict[Table, Tensor]:
    for source, grad in more.items():
        total[source] = total[source] + grad if source in total else grad
    return total


def _flat_rows(x: Tensor, order: Tensor) -> Tensor:
    lanes = torch.arange(x.shape[0] * x.shape[1], device=x.device).view(*x.shape[:2], 1)
    return (lanes * x.shape[2] + order.to(x.device)).flatten()


def take_rows(x: Tensor, order: Tensor) -> Tensor:
    """The tokens `order`, `[batch or 1, heads or 1, n]`, of `x`, `[batch, heads, tokens, ...]`."""
    if order.shape[:2] == (1, 1):
        return x.index_select(2, order.flatten().to(x.device))
    rows = x.flatten(0, 2).index_select(0, _flat_rows(x, order))
    return rows.view(*x.shape[:2], order.shape[2], *x.shape[3:])


def inverse(order: Tensor) -> Tensor:
    positions = torch.arange(order.shape[-1], device=order.device).expand_as(order)
    return torch.empty_like(order).scatter_(-1, order, positions)
