"""Which backend runs a job.

A backend is a module with `refusal(q, k, v, job)`, why it cannot run the job exactly, or None; and
`kernel(q, job)`, its forward and backward passes. If that is None, `attend(q, k, v, job)` runs
the whole job, sinks and dropout included, under autograd.
"""

from __future__ import annotations

import importlib
import warnings
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flexattn_zoo.backends import fallback
from flexattn_zoo.variants.registry import suggestion

if TYPE_CHECKING:
    from flexattn_zoo.backends.job import Job

NAMES = ("flex", "tiled", "sdpa", "te", "reference")

_last: str | None = None
_said: set[str] = set()


def backend(name: str) -> ModuleType:
    return importlib.import_module(f"flexattn_zoo.backends.{name}")


def last_used() -> str | None:
    """The backend that ran last in this process."""
    return _last


def note_use(name: str) -> None:
    global _last
    _last = name


def check_name(name: str) -> None:
    if name != "auto" and name not in NAMES:
        hint = suggestion(str(name), NAMES)
        raise ValueError(f"unknown backend {name!r}{hint} Choose auto, {', '.join(NAMES)}")


def preferences(q: Tensor, job: Job) -> tuple[str, ...]:
    """What `auto` tries, fastest first. A GPU never falls to the unfused `tiled` unasked."""
    if q.is_cuda and q.dtype != torch.float64:
        return ("flex", "te") if job.problem.wants_lse else ("sdpa", "flex", "te")
    return ("sdpa", "tiled") if job.problem.keep is None else ("tiled",)


def _say_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warnings.warn(message, stacklevel=3)


def choose(name: str, q: Tensor, k: Tensor, v: Tensor, job: Job) -> str:
    check_name(name)
    failed = name == "auto" and fallback.failure(q, v, job)
    reasons: dict[str, str] = {}
    for candidate in preferences(q, job) if name == "auto" else (name,):
        reason = (candidate == "flex" and failed) or backend(candidate).refusal(q, k, v, job)
        if not reason:
            if "flex" in reasons:
                note = "" if job.problem.keep is None else ". Its dropout draws differ from flex's"
                _say_once(f"using backend {candidate!r}: {reasons['flex']}{note}")
            return candidate
        reasons[candidate] = reason
    listed = "; ".join(f"backend {n!r} cannot run this: {why}" for n, why in reasons.items())
    way_out = (
        "'tiled' runs every variant, unfused" if name == "auto" else "'auto' picks one that can"
    )
    raise ValueError(f"{listed}. backend={way_out}")
