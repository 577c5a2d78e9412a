"""TransformerEngine's fused attention."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from flexattn_zoo.backends.job import Job


def refusal(q: Tensor, k: Tensor, v: Tensor, job: Job) -> str | None:
    return "the te backend is not built yet"
