"""Sort tokens by the labels that a mask compares, attend, and restore their order."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from flexattn_zoo.backends.problem import (
    Grads,
    Kernel,
    Problem,
    Rows,
    Upstream,
    inverse,
    take_rows,
)
from flexattn_zoo.planning.mask import Regrouped


@dataclass(frozen=True)
class Regrouping:
    kernel: Kernel

    @staticmethod
    def _sorted(
        q: Tensor, k: Tensor, v: Tensor, problem: Problem, groups: Regrouped
    ) -> tuple[Tensor, Tensor, Tensor, Problem]:
        k, v = (take_rows(x, groups.k_order) for x in (k, v))
        return take_rows(q, groups.q_order), k, v, problem.moved(groups.moves, groups.mask)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Rows:
        groups = problem.mask.regrouped
        if groups is None:
            return self.kernel.forward(q, k, v, problem)
        rows = self.kernel.forward(*self._sorted(q, k, v, problem, groups))
        back = inverse(groups.q_order)
        return rows.map(lambda x: take_rows(x, back))

    def backward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem, up: Upstream) -> Grads:
        groups = problem.mask.regrouped
        if groups is None:
            return self.kernel.backward(q, k, v, problem, up)
        up = up.map(lambda x: take_rows(x, groups.q_order))
        grads = self.kernel.backward(*self._sorted(q, k, v, problem, groups), up)
        dk, dv = (take_rows(g, inverse(groups.k_order)) for g in (grads.k, grads.v))
        return Grads(take_rows(grads.q, inverse(groups.q_order)), dk, dv, grads.tables)
