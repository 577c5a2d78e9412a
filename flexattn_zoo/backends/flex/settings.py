"""Choose a call's kernel settings: none, unless some were tuned for it or are on trial."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from flexattn_zoo.backends.flex import tuned
from flexattn_zoo.backends.flex.promises import PROMISES, doubt
from flexattn_zoo.backends.flex.tuned import Call, Settings
from flexattn_zoo.backends.problem import Problem
from flexattn_zoo.formula.evaluate import Formula
from flexattn_zoo.formula.expr import SCORE, Expr, tables_of


@dataclass
class Trial:
    settings: Mapping[str, Settings]  # by pass
    calls: list[tuple[Call, Problem]] = field(default_factory=list)


_trials: list[Trial] = []  # not a context variable: autograd runs backward on a thread of its own
_last: dict[bool, Settings] = {}


@contextlib.contextmanager
def trying(settings: Mapping[str, Settings]) -> Iterator[Trial]:
    """Use these settings in place of the tuning file's, and note the calls."""
    _trials.append(Trial(settings))
    try:
        yield _trials[-1]
    finally:
        _trials.pop()


def last_was_tuned() -> bool:
    """Whether the latest forward pass, or a backward pass since, ran with tuned settings."""
    return any(_last.values())


def chosen(q: Tensor, k: Tensor, v: Tensor, problem: Problem, backward: bool) -> Settings:
    if not backward:
        _last.clear()
    _last[backward] = _chosen(q, k, v, problem, backward)
    return _last[backward]


def _chosen(q: Tensor, k: Tensor, v: Tensor, problem: Problem, backward: bool) -> Settings:
    if not (_trials or tuned.loaded()):
        return {}
    call = _described(q, k, v, problem, backward)
    if _trials:
        _trials[-1].calls.append((call, problem))
        settings = _trials[-1].settings.get(call.key["pass"], {})
    else:
        settings = tuned.settings_for(call)
    if any(doubt(name, problem, backward) for name in PROMISES if settings.get(name)):
        # Both go, which leaves settings that the tuner checked on its way.
        return {name: value for name, value in settings.items() if name not in PROMISES}
    return settings


def _described(q: Tensor, k: Tensor, v: Tensor, problem: Problem, backward: bool) -> Call:
    mask, score = problem.mask, problem.score or SCORE
    learned = [backward and n.static in problem.learned for n in tables_of(score)]
    formula = mask.memo("outline", lambda: _outline(mask.expr)) + _outline(score) + repr(learned)
    key = _machine(q.device) | {
        "dtype": str(q.dtype).removeprefix("torch."),
        "shape": f"{q.shape[1]}/{k.shape[1]}x{q.shape[3]}/{v.shape[3]}",
        "formula": hashlib.sha256(formula.encode()).hexdigest()[:16],
        "pass": "backward" if backward else "forward",
    }
    return Call(key, q.shape[2], k.shape[2], round(mask.tiles.count / mask.tiles.rows, 2))


def _outline(root: Expr) -> str:
    """The operations without the numbers, the same in every process."""
    steps = Formula(root).steps
    return repr([(s.op, s.args, None if s.op == "number" else s.static, s.dtype) for s in steps])


@functools.cache
def _machine(device: torch.device) -> dict[str, str]:
    import triton

    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else "none"
    return {"gpu": gpu, "torch": str(torch.__version__), "triton": triton.__version__}
