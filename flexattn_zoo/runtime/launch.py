"""The two passes of a prepared kernel, from a call's tensors to its results and gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.kernel import Kernel, Output, Saved, dense_strides
from flexattn_zoo.formula.expr import SCORE, tables_of
from flexattn_zoo.formula.tables import Slots, Table, lineage
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.program import Program
from flexattn_zoo.runtime.arguments import Call, is_captured

NO_SECOND_DERIVATIVE = "fused attention has no second derivative; use backend='reference'"

NOT_VECTORIZED = (
    "fused attention cannot map or differentiate a backward pass that was recorded outside the "
    "transform, as under vectorize=True or is_grads_batched=True. Use torch.func's jacrev, jacfwd "
    "or vjp, or backend='reference'"
)

_graphed: set[Prepared] = set()  # a CUDA graph reads their tables for as long as it is replayed


@dataclass(frozen=True, eq=False)
class Prepared:
    kernel: Kernel
    program: Program
    context: Context  # that it was bound in, without the call's own tensors
    device: torch.device
    given: dict[Table, int]  # where each lies among the call's tensors
    captured: list[Table]  # trained tensors that the variant holds itself
    trains: list[bool]  # whether each of those needed gradients
    watched: list[Tensor]  # constants that a user could change before backward
    meanwhile: list[Callable[[], None]] = field(default_factory=list)  # for the next `slots` alone

    @functools.cached_property
    def learned(self) -> list[Table]:
        return [table for table in self.program.slots if table in self.program.learned]

    @functools.cached_property
    def constants(self) -> set[Tensor]:
        read = (n.static for n in tables_of(self.program.score or SCORE))
        return {table.value for table in lineage(read) if not table.live}

    def inputs(self, tensors: Sequence[Tensor], stand_ins: Mapping[int, Tensor]) -> list[Tensor]:
        """What to pass beside q, k and v. Autograd saves them, and so reports a change in place."""
        read = [tensors[at] for at in self.given.values()] + [t.value for t in self.captured]
        return [stand_ins.get(id(x), x) for x in read] + self.watched

    def slots(self, inputs: Sequence[Tensor], seed: Tensor | None) -> Slots:
        slots = Slots(device := self.device)
        slots.meanwhile = self.meanwhile.pop() if self.meanwhile else None
        for table, x in zip((*self.given, *self.captured), inputs, strict=False):
            if x.device != device:  # the caller could refill pinned memory before it is read
                x = x.to(device, non_blocking=x.is_cpu and not x.is_pinned())
            slots[table] = x
        if self.program.seed is not None and seed is not None:
            slots[self.program.seed] = seed
        return slots

    def forward(self, qkv: Sequence[Tensor], slots: Slots, order: str) -> Output:
        if is_captured(qkv[0]):
            _graphed.add(self)
        out, lse, max_logits = self.kernel.forward(qkv[0], qkv[1], qkv[2], slots)
        lse = None if lse is None else fresh(lse)
        return Output(fresh(out, order), lse, None if max_logits is None else fresh(max_logits))

    def backward(
        self, qkv: Sequence[Tensor], slots: Slots, saved: Saved, leaves: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """The gradients of q, k, v and `leaves`, from which autograd has tracked the `slots`."""
        if not leaves:
            return self.kernel.backward(qkv[0], qkv[1], qkv[2], slots, saved)[:3]
        with torch.enable_grad():
            tracked = [(table, slots[table]) for table in self.learned]
        *grads, tables = self.kernel.backward(qkv[0], qkv[1], qkv[2], slots, saved)
        # Also for a table that this rank never read: there may be a collective behind it.
        outputs = [x for _, x in tracked if x.requires_grad]
        upstream = [
            tables[table].to(x.dtype) if table in tables else torch.zeros_like(x)
            for table, x in tracked
            if x.requires_grad
        ]
        if list(map(id, outputs)) == list(map(id, leaves)):  # they are read as they were given
            return [*grads, *upstream]
        if not outputs:
            return [*grads, *map(torch.zeros_like, leaves)]
        return [*grads, *torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)]


# Each is shown every call, with its kernel and that kernel's inputs.
observers: list[Callable[[Prepared, list[Tensor], Call], None]] = []


def refuse_transformed(*tensors: Tensor | None) -> None:
    """A kernel would read past the wrapper, or drop the tangent."""
    is_active = _torch.are_transforms_active()
    for x in tensors:
        if x is not None and (_torch.is_vectorized(x) or (is_active and _torch.is_transformed(x))):
            raise RuntimeError(NOT_VECTORIZED)


def fresh(x: Tensor, order: str = "") -> Tensor:
    """Without gaps, with its dimensions in `order` or else contiguous, and no view of anything."""
    strides = strides_for(x.shape, order)
    if x.stride() == strides and not x.storage_offset():
        return x.data
    is_dense = all(n == 1 or a == b for n, a, b in zip(x.shape, x.stride(), strides, strict=True))
    if is_dense and not x.storage_offset():
        return x.as_strided(x.shape, strides).data
    return x.new_empty_strided(x.shape, strides).copy_(x)


@functools.lru_cache(maxsize=1024)
def strides_for(sizes: Sequence[int], order: str) -> tuple[int, ...]:
    return dense_strides(sizes, [*map("bhsd".index, order)] or range(len(sizes)))


class Launch(torch.autograd.Function):
    """The eager way in. The custom operator's own dispatch would take longer than all the rest."""

    @staticmethod
    def forward(
        ctx: Any, prepared: Prepared, order: str, seed: Tensor | None, *tensors: Tensor
    ) -> Any:
        with _torch.without_autocast():
            output = prepared.forward(
                tensors[:3], slots := prepared.slots(tensors[3:], seed), order
            )
        ctx.prepared, ctx.seed, ctx.tables = prepared, seed, [t for t in slots if t.is_saved]
        ctx.save_for_backward(output.out, output.lse, *tensors, *map(slots.get, ctx.tables))
        ctx.set_materialize_grads(False)
        if output.max_logits is not None:
            ctx.mark_non_differentiable(output.max_logits)
        return tuple(output)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: None) -> Any:
        refuse_transformed(grad_out, grad_lse)
        if torch.is_grad_enabled():  # create_graph=True
            return _Final.apply(ctx, grad_out, grad_lse, *ctx.saved_tensors)
        return Launch.gradients(ctx, grad_out, grad_lse, *ctx.saved_tensors)

    @staticmethod
    def gradients(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *kept: Tensor) -> Any:
        (out, lse, q, k, v, *rest), wanted = kept, ctx.needs_input_grad[6:]
        saved = Saved(out, lse, torch.zeros_like(out) if grad_out is None else grad_out, grad_lse)
        inputs = [x.detach().requires_grad_(flag) for x, flag in zip(rest, wanted, strict=False)]
        with _torch.without_autocast():
            with torch.enable_grad():
                slots = ctx.prepared.slots(inputs, ctx.seed)
            slots.update(zip(ctx.tables, rest[len(inputs) :], strict=True))
            leaves = [x for x in inputs if x.requires_grad]
            dq, dk, dv, *more = ctx.prepared.backward((q, k, v), slots, saved, leaves)
        return None, None, None, dq, dk, dv, *[more.pop(0) if flag else None for flag in wanted]


class _Final(torch.autograd.Function):
    """Torch's `once_differentiable` would let the terms through q, k and v go missing."""

    @staticmethod
    def forward(ctx: Any, first: Any, *tensors: Any) -> Any:
        return Launch.gradients(first, *tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(NO_SECOND_DERIVATIVE)
