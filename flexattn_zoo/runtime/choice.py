"""Which backend runs a program."""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import warnings
from typing import Any

import torch

from flexattn_zoo.backends import FLEXES, NAMES, STAGED, VENDORS
from flexattn_zoo.backends.kernel import Shape
from flexattn_zoo.backends.vendor.packing import all_calls
from flexattn_zoo.planning.lists import Ranking
from flexattn_zoo.planning.program import Program
from flexattn_zoo.runtime import fallback, races, trial, trial_of_lists
from flexattn_zoo.variants.registry import suggestion

_said: set[str] = set()


@functools.cache
def backend(name: str) -> Any:
    if name in VENDORS:
        return importlib.import_module(f"flexattn_zoo.backends.vendor.{name}").BACKEND
    return importlib.import_module(f"flexattn_zoo.backends.{name}")


def check_name(name: str) -> None:
    if name != "auto" and name not in NAMES:
        hint = suggestion(str(name), NAMES)
        raise ValueError(f"unknown backend {name!r}{hint} Choose auto, {', '.join(NAMES)}")


def preferences(program: Program, shape: Shape) -> tuple[str, ...]:
    """What `auto` tries, fastest first. A GPU never falls to the unfused `tiled` unasked."""
    if not shape.is_cuda or shape.dtype == torch.float64:
        if program.keep is not None:
            return ("tiled",)
        is_contest = not backend("sdpa").refusal(program, shape)  # asking builds the C++ kernel
        is_ours = is_contest and backend("tiled").beats_sdpa(program, shape)
        return ("tiled", "sdpa") if is_ours else ("sdpa", "tiled")
    if program.lists:  # no other fused kernel takes them
        is_inverted = backend("lists").is_better_inverted(program.lists, shape)
        return ("flex", "lists") if is_inverted else ("lists", "flex")
    order = ["fa3", "fa4", "sdpa", "cudnn", "fa2", "flex_flash", "flex"]
    if shape.return_lse or program.needs_lse:  # the kernel that torch picks may be a slow one
        order.remove("sdpa")
    if any(call.is_packed for call in all_calls(program.mask.in_order, shape.batch)):
        # Torch itself gives cuDNN no packed causal input, so there it must win a race first.
        order.remove("cudnn")
        order.insert(order.index("fa2") + 1, "cudnn")
    if race := None if shape.gpu else races.nearest(program, shape):
        order.sort(key=lambda name: race.ms.get(name, math.inf))
    return *order, "te"


def objection(name: str, program: Program, shape: Shape, is_auto: bool = True) -> str | None:
    """Why that backend does not run this; a trial that it has yet to pass aside."""
    found = backend(name)
    reason = found.refusal(program, shape)
    if is_auto and name in FLEXES:
        reason = reason or fallback.failure(program, shape)
    if is_auto and not reason and hasattr(found, "drawback"):
        return found.drawback(program, shape)
    return reason


def reason_against(name: str, program: Program, shape: Shape, is_auto: bool = True) -> str | None:
    reason = objection(name, program, shape, is_auto)
    if name == "lists":
        return reason or trial_of_lists.failure(program, shape)
    has_trial = shape.is_cuda and not shape.gpu and name in (*VENDORS, "sdpa", *FLEXES)
    return reason or (trial.failure(name, backend(name), program, shape) if has_trial else None)


def for_part(program: Program, shape: Shape) -> str:
    """For one stage of an exchange, where `auto` took flex for the whole."""
    faster = itertools.takewhile("flex".__ne__, preferences(program, shape))
    return next((n for n in faster if not reason_against(n, program, shape)), "flex")


def wants_fused_scores(shape: Shape) -> bool:
    is_default = shape.is_cuda and shape.dtype != torch.float64
    return shape.backend == "lists" or (is_default and shape.backend not in ("tiled", "reference"))


def reason_against_scores(program: Program, shape: Shape, ranking: Ranking | None) -> str | None:
    reason = backend("lists").scores_refusal(program, shape, ranking)
    return reason or trial_of_lists.scores_failure(program, shape, ranking)


def for_scores(program: Program, shape: Shape, ranking: Ranking | None = None) -> Any:
    """The backend that chooses keys by `ranking`, or without one that scores the listed keys."""
    if not wants_fused_scores(shape):
        return backend("tiled")
    if reason := reason_against_scores(program, shape, ranking):
        raise ValueError(
            f"backend 'lists' cannot score these keys: {reason}. backend='tiled' runs every "
            "variant, unfused"
        )
    return backend("lists")


def _say_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warnings.warn(message, stacklevel=3)


def choose(program: Program, shape: Shape) -> str:
    name, reasons = shape.backend, dict[str, str]()
    candidates = preferences(program, shape) if name == "auto" else (name,)
    if name == "auto" and program.is_scattered:  # every rank's stages choose for themselves
        candidates = tuple(candidate for candidate in candidates if candidate not in STAGED)
    for candidate in candidates:
        reason = reason_against(candidate, program, shape, name == "auto")
        if not reason:
            if "flex" in reasons:
                note = "" if program.keep is None else ". Its dropout draws differ from flex's"
                _say_once(f"using backend {candidate!r}: {reasons['flex']}{note}")
            return candidate
        reasons[candidate] = reason
    general = {n: why for n, why in reasons.items() if n not in STAGED} or reasons
    listed = "; ".join(f"backend {n!r} cannot run this: {why}" for n, why in general.items())
    way_out = (
        "'tiled' runs every variant, unfused" if name == "auto" else "'auto' picks one that can"
    )
    raise ValueError(f"{listed}. backend={way_out}")
