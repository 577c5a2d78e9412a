"""The options that flex kernels are compiled with."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.problem import Problem


def kernel_options(q: Tensor, problem: Problem, backward: bool) -> dict[str, Any]:
    triton = _torch.has_triton(q.device)
    return {"OUTPUT_LOGSUMEXP": triton, "OUTPUT_MAX": problem.wants_peak and not backward}
