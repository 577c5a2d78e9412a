"""Attention from plain matrix products over the planned tiles, on any device.

Backward recomputes the scores, so memory is linear in the length.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from flexattn_zoo.backends.problem import Kernel
from flexattn_zoo.backends.regroup import Regrouping
from flexattn_zoo.backends.tiled.passes import Tiled

if TYPE_CHECKING:
    from flexattn_zoo.backends.job import Job


def refusal(q: Tensor, k: Tensor, v: Tensor, job: Job) -> str | None:
    return None


def kernel(q: Tensor, job: Job) -> Kernel:
    return Regrouping(Tiled())
