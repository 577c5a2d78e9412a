"""What `auto` remembers of flex's failures.

Under torch.compile a call's forward and backward passes each choose their backend anew, as does a
recomputation. Remembering a failure makes all of them choose alike.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

from torch import Tensor

from flexattn_zoo.backends.problem import KernelFailure
from flexattn_zoo.formula.evaluate import Formula

if TYPE_CHECKING:
    from flexattn_zoo.backends.job import Job

_failures: dict[Hashable, str] = {}
_has_drawn: set[Hashable] = set()


def _kind(q: Tensor, v: Tensor, job: Job) -> Hashable:
    problem = job.problem
    mask = problem.mask.memo("steps", lambda: Formula(problem.mask.expr).steps)
    score = problem.score and Formula(problem.score).steps
    return mask, score, problem.keep is None, q.device, q.dtype, q.shape[3], v.shape[3]


def failure(q: Tensor, v: Tensor, job: Job) -> str | None:
    """Why flex failed on such a job before."""
    return _failures.get(_kind(q, v, job)) if _failures else None


def note_success(q: Tensor, v: Tensor, job: Job) -> None:
    if job.problem.keep is not None:
        _has_drawn.add(_kind(q, v, job))


def note_failure(q: Tensor, v: Tensor, job: Job, error: KernelFailure) -> None:
    kind = _kind(q, v, job)
    if kind in _has_drawn:
        raise KernelFailure(
            f"{error}. It has drawn this variant's dropout already, which no fallback could repeat "
            "in backward; use backend='te' or 'tiled' from the start"
        ) from error
    _failures[kind] = str(error)
