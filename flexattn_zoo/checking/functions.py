"""`fz.check` of a function or a module, such as one made of `fz.sparse`'s primitives."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from flexattn_zoo.checking import leaks
from flexattn_zoo.checking.comparing import Miss, leaves_of, verdict
from flexattn_zoo.checking.layer import ROUNDINGS, Layer, Run
from flexattn_zoo.checking.report import Finding, Report, Status, describe, guarded

PROPERTIES = ("future", "documents")
GRADIENT = "the gradient of "


def check(layer: Layer, forbid: Collection[str] | None, backends: Collection[str] | None) -> Report:
    function, first = layer.function, next(iter(layer.tensors.values()))
    if forbid is None:
        is_packed = layer.documents is not None or layer.takes("cu_seqlens")
        forbid = PROPERTIES if is_packed else ["future"]
    if backends and not layer.takes("backend"):
        raise ValueError("backends needs a function that takes backend=, or **where")
    with torch.inference_mode(False), torch.no_grad(), _buffers_kept(function):
        findings = tuple(_examine(layer, forbid, ["auto"] if backends is None else backends))
    name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
    setting = f"{layer.tokens} tokens in {', '.join(layer.dims)}, on {first.device}"
    return Report(name, setting, findings)


@contextlib.contextmanager
def _buffers_kept(function: Any) -> Iterator[None]:
    named = function.named_buffers() if isinstance(function, nn.Module) else ()
    saved = [(name.rpartition("."), x, x.clone()) for name, x in named]
    try:
        yield
    finally:
        for (owner, _, name), x, value in saved:
            x.data.copy_(value)  # a graph of the user's may have saved it
            setattr(function.get_submodule(owner), name, x)


def _examine(layer: Layer, forbid: Collection[str], backends: Collection[str]) -> Iterator[Finding]:
    try:
        run, results = _with_gradients(layer)
    except Exception as error:
        yield Finding("finite", "FAIL", describe(error))
        return
    yield (finding := _finite(results))
    if finding.status != "FAIL":
        yield (finding := guarded("recomputation", _recomputation, layer, run))
    if finding.status == "FAIL":
        return  # nothing can be compared with NaN, or with what changes by itself
    try:
        watch = leaks.Watch(layer.in_float64())
    except Exception:  # as where it captures float32 weights
        watch = leaks.Watch(layer)
    if not watch.seen:
        raise ValueError(
            f"the function returns no tensor with the {layer.tokens} tokens of its first input, "
            "and chooses no list for them; return attention's output"
        )
    status: dict[str, Status] = {x: "FAIL" if x in forbid else "note" for x in PROPERTIES}
    yield (finding := guarded("future", leaks.future, watch, status["future"]))
    for name in (name for name, x in run.chosen.items() if (x.indices[..., -1] < 0).all()):
        message = f"{name} takes every key, so a leak in its ranking cannot show; use more tokens"
        yield Finding("lists", "note", message)
    yield guarded("documents", leaks.documents, watch.layer, status["documents"])
    if finding.status == "pass":
        yield guarded("decoding", leaks.decoding, watch, status["future"])
    else:
        yield Finding("decoding", "skip", "it reads later tokens")
    for name in dict.fromkeys(backends):
        if not layer.takes("backend"):
            yield Finding(name, "skip", "it takes no backend; that needs **where")
        elif run.is_random:
            yield Finding(name, "skip", "it draws random numbers, which vary with the backend")
        else:
            yield guarded(name, _compare, name, layer)


@torch.enable_grad()
def _with_gradients(layer: Layer) -> tuple[Run, dict[str, Tensor]]:
    """The outputs, and the gradients of a random sum of them. No `.grad` is touched."""

    def leaf(_: str, x: Tensor) -> Tensor:
        return x if isinstance(x, nn.Parameter) else x.clone().requires_grad_(x.is_floating_point())

    layer = layer.mapped(leaf)
    run, generator = layer.run(), torch.Generator().manual_seed(0)
    total = sum(
        (x.where(x != -torch.inf, 0) * torch.randn(x.shape, generator=generator).to(x)).sum()
        * (1 if x.ndim else layer.tokens)  # a loss is a mean, whose gradients would look like noise
        for x in run.outputs.values()
        if x.requires_grad
    )
    own = layer.function.named_parameters() if isinstance(layer.function, nn.Module) else ()
    leaves = {n: x for n, x in (layer.tensors | dict(own)).items() if x.requires_grad}
    grads = [torch.zeros_like(x) for x in leaves.values()]
    if isinstance(total, Tensor):
        captured = (x for x in leaves_of(total) if all(x is not y for y in leaves.values()))
        in_order = sorted((x for x in captured if isinstance(x, nn.Parameter)), key=id)
        leaves |= {f"captured tensor {n} {list(x.shape)}": x for n, x in enumerate(in_order)}
        options = {"retain_graph": True, "materialize_grads": True}
        grads = list(torch.autograd.grad(total, list(leaves.values()), **options))  # type: ignore[call-overload]
    named = {GRADIENT + name: grad for name, grad in zip(leaves, grads, strict=True)}
    return run, {name: x.detach() for name, x in (run.outputs | named).items()}


def _finite(results: dict[str, Tensor]) -> Finding:
    idle = []
    for name, x in results.items():
        leaf = name.removeprefix(GRADIENT)
        # An output of -inf is the log-sum-exp of a row without keys.
        if not (x.isfinite() | ((x == -torch.inf) & (leaf == name))).all():
            advice = "look for a softmax or a logarithm over a list's -1, or over an empty row"
            return Finding("finite", "FAIL", f"{name} is not finite; {advice}")
        idle += [leaf] if leaf != name and not x.any() else []
    if idle:
        message = f"no gradient reaches {', '.join(idle)}; a choice has none, so return its loss"
        return Finding("finite", "note", message)
    return Finding("finite", "pass", "no NaN or infinity in outputs or gradients")


def _error(x: Tensor, y: Tensor) -> float:
    if x.shape != y.shape:
        return torch.inf
    errors = (x.double() - y.double()).abs().nan_to_num(torch.inf).where(x != y, 0)
    return float(errors.max()) if x.numel() else 0


def _other_choices(first: Run, second: Run) -> list[str]:
    return [
        name
        for name, chosen in first.chosen.items()
        if name not in second.chosen or not chosen.indices.equal(second.chosen[name].indices)
    ]


def _recomputation(layer: Layer, first: Run) -> Finding:
    again = _with_gradients(layer)[0]
    outputs = {name: x.detach() for name, x in first.outputs.items()}
    moved = (
        name for name, x in outputs.items() if _error(x, again.outputs[name]) > first.allowed(x)
    )
    for name in [*_other_choices(first, again), *moved]:
        message = (
            f"{name} differs when the call is repeated, as activation checkpointing does; look for "
            "state that it changes, or random numbers that are not from torch's default generator"
        )
        return Finding("recomputation", "FAIL", message)
    return Finding("recomputation", "pass", "a second call gives the same lists and outputs")


def _compare(backend: str, layer: Layer) -> Finding:
    try:
        plain, wanted = _with_gradients(layer.given(backend="reference"))
        ours, found = _with_gradients(layer.given(backend=backend))
    except ValueError as refusal:
        if "cannot run this" not in str(refusal):
            raise
        return Finding(backend, "skip", str(refusal))
    for name in _other_choices(plain, ours):
        want, got = (run.chosen[name].scores.detach().sort().values for run in (plain, ours))
        if _error(want, got) > plain.allowed(want):
            return Finding(backend, "FAIL", f"{name} chooses other keys than with 'reference'")
        return Finding(backend, "note", f"{name} breaks a near tie otherwise than with 'reference'")
    # A gradient may cancel, as that of a key's bias does, and is then rounded like its terms.
    grads = {name: x for name, x in wanted.items() if name not in plain.outputs}
    misses, noise = [], max(map(plain.allowed, grads.values()), default=0)
    for name, want in wanted.items():
        error, most = _error(want, found[name]), plain.allowed(want) + sys.float_info.min
        if name in grads:
            is_summed = name.removeprefix(GRADIENT) not in layer.dims
            most = max(most, noise if is_summed else noise / ROUNDINGS)
        misses.append(Miss(error / most, error, most, f"against 'reference', {name}"))
    if not misses:
        return Finding(backend, "pass", "the lists match those of 'reference'")
    return verdict(backend, misses, "lists, outputs and gradients match those of 'reference'")
