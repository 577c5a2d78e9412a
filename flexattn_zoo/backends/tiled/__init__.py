"""Attention over the planned tiles: a C++ kernel on a CPU, and matrix products anywhere.

Backward recomputes the scores, so memory is linear in the length.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from torch import Tensor

from flexattn_zoo.backends.problem import Grads, Kernel, Problem, Rows, Upstream
from flexattn_zoo.backends.regroup import Regrouping
from flexattn_zoo.backends.tiled import native
from flexattn_zoo.backends.tiled.products import Products
from flexattn_zoo.formula.operators import Unsupported

if TYPE_CHECKING:
    from flexattn_zoo.backends.job import Job


class Tiled:
    def forward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Rows:
        with contextlib.suppress(Unsupported):
            return native.forward(q, k, v, problem)
        return Products().forward(q, k, v, problem)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem, up: Upstream) -> Grads:
        with contextlib.suppress(Unsupported):
            return native.backward(q, k, v, problem, up)
        return Products().backward(q, k, v, problem, up)


def refusal(q: Tensor, k: Tensor, v: Tensor, job: Job) -> str | None:
    return None


def kernel(q: Tensor, job: Job) -> Kernel:
    return Regrouping(Tiled())
