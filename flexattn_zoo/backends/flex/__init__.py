"""Torch's compiled flex_attention, fed by our tile tables."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.dropout import WithDropout
from flexattn_zoo.backends.flex.passes import Flex
from flexattn_zoo.backends.problem import Kernel
from flexattn_zoo.backends.regroup import Regrouping

if TYPE_CHECKING:
    from flexattn_zoo.backends.job import Job


def refusal(q: Tensor, k: Tensor, v: Tensor, job: Job) -> str | None:
    if q.dtype == torch.float64:
        return "flex_attention has no float64 kernel"
    if not (q.is_cpu or q.is_cuda):
        return f"it runs on CUDA and CPU, not on {q.device.type}"
    if job.problem.learned and job.needs_grad and torch.are_deterministic_algorithms_enabled():
        return "it sums a learned table's gradient atomically, and torch is set to be deterministic"
    if _torch.has_triton(q.device):
        return None
    if q.is_cuda:
        return "Triton is missing, or does not support this GPU"
    if job.needs_grad:
        return "torch's CPU kernel has no backward pass"
    if job.problem.wants_lse or job.problem.wants_peak:
        return (
            "torch's CPU kernel returns neither the largest logits nor the log-sum-exp, which "
            "dropout, sinks, moba and context parallelism need too"
        )
    return None


def kernel(q: Tensor, job: Job) -> Kernel:
    return Regrouping(Flex() if job.problem.keep is None else WithDropout(Flex()))
