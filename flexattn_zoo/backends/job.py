"""One attention call on one device: a bound variant, its options, and the backend that runs it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from flexattn_zoo.backends import choice, fallback
from flexattn_zoo.backends.dropout import keep_mask
from flexattn_zoo.backends.moba import Blocks, WithMoba
from flexattn_zoo.backends.problem import (
    Grads,
    Kernel,
    KernelFailure,
    Problem,
    Rows,
    Upstream,
    require_recoverable_weights,
    share,
)
from flexattn_zoo.formula.evaluate import evaluate
from flexattn_zoo.formula.expr import Expr, lookup, number, substitute, table, tables_of
from flexattn_zoo.formula.tables import Table
from flexattn_zoo.planning.binding import Binding

T = TypeVar("T")


class Options(NamedTuple):
    scale: float | None = None
    dropout_p: float = 0.0
    head_offset: int = 0
    num_heads: int | None = None
    backend: str = "auto"
    return_lse: bool = False
    return_max_logits: bool = False
    needs_grad: bool = False


@dataclass(frozen=True, eq=False)
class Job:
    binding: Binding
    problem: Problem
    inputs: tuple[Table, ...]  # the score's tables, then the sinks
    sinks: Table | None  # one logit for each of this call's heads
    blocks: Blocks | None
    needs_grad: bool
    returns_lse: bool = False  # to the caller; `problem.wants_lse` includes our own uses
    seed: int | Tensor | None = None  # for a backend that draws its own dropout
    backend: str = "auto"
    may_fall_back: bool = False
    is_scattered: bool = False  # a rank's share of the tokens will be run, not all of them

    @staticmethod
    def of(
        binding: Binding,
        head_size: int,
        options: Options,
        seed: int | Tensor | None = None,
        stand_ins: Mapping[int, Tensor] | None = None,
    ) -> tuple[Job, list[Tensor]]:
        """The job, with no backend chosen yet, and the value of each input, tracked by autograd."""
        values: dict[Table, Tensor] = {}

        def detached(value: Tensor) -> Table:
            source = Table(value.detach(), live=True)
            values[source] = value
            return source

        def refreshed(node: Expr) -> Expr:
            if not node.static.live:
                if not node.static.value.is_inference():
                    values[node.static] = node.static.value
                return node
            value = node.static.current(stand_ins or {})
            if value.ndim:
                return table(detached(value))
            return lookup(table(detached(value[None])), number(0, torch.int64))

        context, score, sinks, keep = binding.context, binding.score, None, None
        if score is not None:
            score = substitute(score, {n: refreshed(n) for n in tables_of(score)})
        learned = frozenset(source for source, value in values.items() if value.requires_grad)
        if binding.sinks is not None:
            now = {n: table(n.static.current(stand_ins or {})) for n in tables_of(binding.sinks)}
            heads = {"h": torch.arange(context.heads, device=context.device)}
            sinks = detached(evaluate(substitute(binding.sinks, now), heads).expand(context.heads))
        if options.dropout_p:
            assert seed is not None
            keep = context.localised(keep_mask(options.dropout_p, seed))
        blocks = binding.moba and Blocks.of(binding)
        problem = Problem(
            binding.mask,
            score,
            1 / math.sqrt(head_size) if options.scale is None else options.scale,
            keep,
            options.dropout_p,
            learned,
            wants_lse=bool(options.return_lse or keep or sinks or blocks),
            wants_peak=options.return_max_logits,
        )
        trains = torch.is_grad_enabled() and any(v.requires_grad for v in values.values())
        needs_grad = options.needs_grad or trains
        job = Job(binding, problem, tuple(values), sinks, blocks or None, needs_grad)
        return replace(job, returns_lse=options.return_lse, seed=seed), list(values.values())

    def on(self, backend: str, q: Tensor, k: Tensor, v: Tensor) -> Job:
        chosen = choice.choose(backend, q, k, v, self)
        return replace(self, backend=chosen, may_fall_back=backend == "auto" and chosen == "flex")

    def kernel(self, q: Tensor) -> Kernel | None:
        """None if the backend runs the whole job under autograd."""
        choice.note_use(self.backend)
        kernel = choice.backend(self.backend).kernel(q, self)
        return WithMoba(kernel, self.blocks) if kernel and self.blocks else kernel

    def attend(self, q: Tensor, k: Tensor, v: Tensor, values: Sequence[Tensor]) -> Rows:
        """For a backend without a kernel of our form; `values` are those of the inputs."""
        tracked = {
            s: Table(x, live=True) for s, x in zip(self.inputs, values, strict=True) if s.live
        }
        score = self.problem.score
        score = score and substitute(
            score, {table(old): table(new) for old, new in tracked.items()}
        )
        job = replace(self, problem=replace(self.problem, score=score))
        job = replace(job, sinks=self.sinks and tracked[self.sinks])
        return choice.backend(self.backend).attend(q, k, v, job)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Rows:
        return self._or_fallback(q, k, v, lambda job: job._forward(q, k, v))

    def backward(self, q: Tensor, k: Tensor, v: Tensor, up: Upstream) -> Grads:
        return self._or_fallback(q, k, v, lambda job: job._backward(q, k, v, up))

    def _or_fallback(self, q: Tensor, k: Tensor, v: Tensor, run: Callable[[Job], T]) -> T:
        if not self.may_fall_back:
            return run(self)
        if not fallback.failure(q, v, self):
            try:
                result = run(self)
            except KernelFailure as error:
                fallback.note_failure(q, v, self, error)
            else:
                fallback.note_success(q, v, self)
                return result
        return run(self.on("auto", q, k, v))

    def _forward(self, q: Tensor, k: Tensor, v: Tensor) -> Rows:
        if (kernel := self.kernel(q)) is None:
            return self.attend(q, k, v, [source.value for source in self.inputs])
        return self.with_sinks(kernel.forward(q, k, v, self.problem))

    def _backward(self, q: Tensor, k: Tensor, v: Tensor, up: Upstream) -> Grads:
        if (kernel := self.kernel(q)) is None:
            return self._backward_by_recomputing(q, k, v, up)
        if self.problem.score is not None:
            require_recoverable_weights(up)
        # Given the output and log-sum-exp with the sinks in them, the rest needs no change.
        grads = kernel.backward(q, k, v, self.problem, up)
        grads.tables.update(self.sink_grads(up))
        return grads

    def with_sinks(self, rows: Rows) -> Rows:
        if self.sinks is None:
            return rows
        assert rows.lse is not None
        lse = torch.logaddexp(rows.lse, self.sinks.value.to(rows.lse)[:, None])
        out = (rows.out * share(rows.lse, lse)[..., None]).to(rows.out.dtype)
        return Rows(out, lse.masked_fill(rows.lse == -math.inf, -math.inf), rows.peak)

    def sink_grads(self, up: Upstream) -> dict[Table, Tensor]:
        if self.sinks is None:
            return {}
        pull = -(up.grad_out.to(up.lse.dtype) * up.out).sum(3)
        pull = pull if up.grad_lse is None else pull + up.grad_lse
        weight = torch.exp(self.sinks.value.to(up.lse)[:, None] - up.lse)
        return {self.sinks: (weight * pull).masked_fill(up.lse == -math.inf, 0).sum((0, 2))}

    def _backward_by_recomputing(self, q: Tensor, k: Tensor, v: Tensor, up: Upstream) -> Grads:
        learned = [s for s in self.inputs if s in self.problem.learned or s is self.sinks]
        leaves = {source: source.value.detach().requires_grad_() for source in learned}
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        with torch.enable_grad():
            rows = self.attend(q, k, v, [leaves.get(s, s.value) for s in self.inputs])
        results = [rows.out] if up.grad_lse is None or rows.lse is None else [rows.out, rows.lse]
        dq, dk, dv, *more = torch.autograd.grad(
            results,  # type: ignore[arg-type]
            [q, k, v, *leaves.values()],
            [up.grad_out, up.grad_lse][: len(results)],  # type: ignore[arg-type]
            materialize_grads=True,
        )
        return Grads(dq, dk, dv, dict(zip(learned, more, strict=True)))
