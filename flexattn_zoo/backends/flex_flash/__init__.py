"""Flex_attention's FLASH backend: our formulas and tile tables inside FlashAttention-4."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from flexattn_zoo.backends import flex
from flexattn_zoo.backends.flex.layouts import LEAST_HEAD_SIZE
from flexattn_zoo.backends.flex_flash.formulas import unsupported
from flexattn_zoo.backends.flex_flash.passes import QUERIES_PER_TILE, Pass
from flexattn_zoo.backends.kernel import (
    Grads,
    Kernel,
    Output,
    Saved,
    Shape,
    installed,
    require_recoverable_weights,
)
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.program import Program
from flexattn_zoo.planning.tiles import TILE

NATIVE: set[str] = set()
LEAST_TORCH = "2.14"  # 2.11 has no minimum, no constant index and no gradient of the log-sum-exp
MOST_HEAD_SIZE = 128  # beyond it, its tiles of keys are not ours


def version() -> str | None:
    return installed("flash-attn-4")


def refusal(program: Program, shape: Shape) -> str | None:
    if not shape.is_cuda or shape.dtype not in (torch.float16, torch.bfloat16):
        return "it needs CUDA, and float16 or bfloat16"
    if version() is None:
        return "it is not installed; the extra `flash` has it"
    if torch.__version__ < LEAST_TORCH:
        return f"it needs torch {LEAST_TORCH}"
    if (major := shape.capability[0]) not in QUERIES_PER_TILE:
        return "it needs compute capability 9, 10 or 11"
    sizes = {max(size, LEAST_HEAD_SIZE) for size in (shape.head_dim, shape.v_head_dim)}
    if any(size % 8 or size > MOST_HEAD_SIZE for size in sizes):
        return f"it needs head sizes that are multiples of 8, up to {MOST_HEAD_SIZE}"
    if shape.needs_grad and major == 9 and len(sizes) > 1:
        return "on this GPU its backward pass needs one head size, or fails on grouped heads"
    if program.learned - {program.sinks}:
        return "it gives a learned table no gradient"
    if shape.return_max_logits:
        return "it does not return the largest logits"
    if shape.needs_grad and shape.is_deterministic:
        return "it sums the queries' gradient in any order, and torch is set to be deterministic"
    if program.lists or program.mask.lists_first_tiles_only:
        return "it would wait for the GPU to learn which keys were chosen"
    for formula in filter(None, (program.mask.expr, program.score)):
        if name := unsupported(formula):
            return f"torch cannot write `{name}` for it; look its values up in a table"
    return flex.refusal(program, shape)  # Triton does the work around it, and stands in for it


def drawback(program: Program, shape: Shape) -> str | None:
    if min(shape.q_len, shape.kv_len) <= TILE:
        return "a single tile of queries or keys is not worth a kernel of its own"
    if program.keep:
        return "dropout would take it two backward passes"
    return None


class FlexFlash(Kernel):
    def __init__(self, program: Program, shape: Shape) -> None:
        self.program, self.shape = program, shape
        self._forward = Pass(program, shape, backward=False)
        self.tables = self._forward.tables + (self._backward.tables if shape.needs_grad else [])

    @functools.cached_property
    def _backward(self) -> Pass:
        return Pass(self.program, self.shape, backward=True)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        out, lse = self._forward((q, k, v), (), slots)
        return Output(flex._cut(out, v), lse)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        per_query = [x.contiguous() for x in (saved.lse, saved.grad_lse) if x is not None]
        dq, dk, dv, *checks = self._backward((q, k, v, saved.out, saved.grad_out), per_query, slots)
        for verdict in checks:
            require_recoverable_weights(verdict)
        return Grads(flex._cut(dq, q), flex._cut(dk, k), flex._cut(dv, v), {})


prepare = FlexFlash
