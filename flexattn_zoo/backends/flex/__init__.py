"""Torch's compiled flex_attention, fed by our tile tables."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.flex.operators import unfused
from flexattn_zoo.backends.flex.passes import Pass
from flexattn_zoo.backends.kernel import (
    Grads,
    Kernel,
    Output,
    Saved,
    Shape,
    add_tables,
    require_recoverable_weights,
)
from flexattn_zoo.formula.expr import Expr
from flexattn_zoo.formula.tables import Slots, Table
from flexattn_zoo.planning.program import Program

NATIVE: set[str] = set()
LEAST_BLOCK = 16


def refusal(program: Program, shape: Shape) -> str | None:
    if shape.dtype == torch.float64:
        return "flex_attention has no float64 kernel"
    if not (shape.is_cuda or shape.device.type == "cpu"):
        return f"it runs on CUDA and CPU, not on {shape.device.type}"
    if program.lists and program.lists.indices and program.lists.width < LEAST_BLOCK:
        return f"it reads whole tiles, so it takes lists of blocks of {LEAST_BLOCK} keys or more"
    if program.learned - {program.sinks} and shape.is_deterministic:
        return "it sums a learned table's gradient atomically, and torch is set to be deterministic"
    for formula in filter(None, (program.mask.expr, program.score)):
        if name := unfused(formula, program.learned):
            return f"torch cannot fuse `{name}` into a kernel; look its values up in a table"
    if _torch.has_triton(shape.device):
        return None
    if shape.is_cuda:
        return "Triton is missing, or does not support this GPU"
    if shape.needs_grad:
        return "torch's CPU kernel has no backward pass"
    if shape.return_lse or shape.return_max_logits or program.needs_lse:
        return (
            "torch's CPU kernel returns neither the largest logits nor the log-sum-exp, which "
            "dropout, sinks, chosen keys and context parallelism need too"
        )
    return None


class Flex(Kernel):
    """`addend` is a formula of the score, which backward adds to the changed score's gradient."""

    def __init__(self, program: Program, shape: Shape, addend: Expr | None = None) -> None:
        self.program, self.shape, self.addend = program, shape, addend
        self._forward = Pass(program, shape, backward=False)
        self.tables = self._forward.tables + (self._backward.tables if shape.needs_grad else [])

    @functools.cached_property
    def _backward(self) -> Pass:
        return Pass(self.program, self.shape, backward=True, addend=self.addend)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        out, *statistics = self._forward((q, k, v), (), slots)
        return Output(_cut(out, v), *statistics)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        per_query = [x.contiguous() for x in (saved.lse, saved.grad_lse) if x is not None]
        dq, dk, dv, *grads = self._backward((q, k, v, saved.out, saved.grad_out), per_query, slots)
        if self.program.score is not None:
            require_recoverable_weights(grads.pop())
        tables: dict[Table, Tensor] = {}
        for source, grad in zip(self._backward.learned, grads, strict=True):
            add_tables(tables, {source: grad.sum_to_size(source.value.shape)})
        return Grads(_cut(dq, q), _cut(dk, k), _cut(dv, v), tables)


def _cut(padded: Tensor, like: Tensor) -> Tensor:
    return padded if padded.shape[3] == like.shape[3] else padded[..., : like.shape[3]]


prepare = Flex
