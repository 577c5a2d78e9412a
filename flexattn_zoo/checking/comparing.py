"""Outputs and gradients, and how far they may lie from the oracle's."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexattn_zoo.checking.oracle import Oracle
from flexattn_zoo.checking.report import Finding
from flexattn_zoo.checking.samples import Sample
from flexattn_zoo.functional import attention

OUTPUT = "the output"
ALLOWED_ERROR = 3  # times that of plain attention in the same dtype
# Of the largest value. Arithmetic on indices, such as `(q - k) / 10`, is float32 in any dtype.
FLOAT64_FLOOR, FLOOR = 2**-20, 2**-15

Results = dict[str, Tensor]


def attend(sample: Sample, backend: str, **options: Any) -> Tensor:
    given = {"data": sample.data, "params": sample.params, "backend": backend}
    return attention(sample.q, sample.k, sample.v, sample.variant, **given, **options)  # type: ignore[arg-type]


def with_gradients(out: Tensor, upstream: Tensor, leaves: dict[str, Tensor]) -> Results:
    """Leaves `.grad` and the graph alone, since captured tensors are the user's."""
    grads = [torch.zeros_like(x) for x in leaves.values()]
    if out.requires_grad:
        options = {"retain_graph": True, "materialize_grads": True}
        grads = list(torch.autograd.grad(out, list(leaves.values()), upstream, **options))  # type: ignore[arg-type]
    named = {f"the gradient of {name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return {name: x.detach().cpu() for name, x in ({OUTPUT: out} | named).items()}


class Miss(NamedTuple):
    """How one result differs from the oracle's."""

    excess: float  # above 1 is wrong
    error: float
    allowed: float
    what: str


class Truth:
    """What the oracle makes of one sample."""

    def __init__(self, sample: Sample, device: torch.device) -> None:
        self.sample, self.device = sample, device
        exact = sample.cast(torch.float64, device)
        out, scores = Oracle(exact).attend()
        self.scores = scores.cpu()
        others = (x for x in leaves_of(out) if all(x is not y for y in exact.leaves().values()))
        self.captured = {f"captured tensor {n} {list(x.shape)}": x for n, x in enumerate(others)}
        self.exact = self.results(out, exact)
        self._plain = functools.cache(self._in_dtype)

    @property
    def visible(self) -> Tensor:
        return self.scores != -torch.inf

    def results(self, out: Tensor, sample: Sample) -> Results:
        if not sample.q.requires_grad:
            return {OUTPUT: out.detach().cpu()}
        return with_gradients(out, sample.upstream, sample.leaves() | self.captured)

    def _in_dtype(self, dtype: torch.dtype) -> Results:
        if dtype == torch.float64:
            return self.exact
        sample = self.sample.cast(dtype, self.device)
        return self.results(Oracle(sample).attend()[0], sample)

    def miss(self, found: Results, where: str = "", rows: slice = slice(None)) -> Miss:
        """The worst of `found`, whose output may be for some `rows` only."""
        plain, misses = self._plain(found[OUTPUT].dtype), []
        for name, ours in found.items():
            exact, usual = (
                x[name][:, :, rows] if name == OUTPUT else x[name] for x in (self.exact, plain)
            )
            error = float((ours.double() - exact).abs().nan_to_num(torch.inf).max())
            usual_error = float((usual.double() - exact).abs().nan_to_num(0, 0).max())
            floor = FLOAT64_FLOOR if ours.dtype == torch.float64 else FLOOR
            size = max(float(exact.abs().max()), 1)
            allowed = ALLOWED_ERROR * usual_error + size * max(floor, torch.finfo(ours.dtype).eps)
            what = f"{where}at {self.sample.tokens} tokens, {name}"
            misses.append(Miss(error / allowed, error, allowed, what))
        return max(misses)


def verdict(topic: str, misses: Iterable[Miss], passed: str) -> Finding:
    worst = max(misses)
    if worst.excess <= 1:
        return Finding(
            topic, "pass", f"{passed} (error {worst.error:.0e} of {worst.allowed:.0e} allowed)"
        )
    how = "is not finite" if worst.error > 1e300 else f"is off by {worst.error:.2g}"
    return Finding(topic, "FAIL", f"{worst.what} {how}, where {worst.allowed:.0e} is allowed")


def leaves_of(out: Tensor) -> list[Tensor]:
    seen: dict[Any, None] = {}
    pending: list[Any] = [out.grad_fn]
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen[node] = None
            pending += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]
