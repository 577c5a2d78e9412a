"""Attention over the planned tiles: a C++ kernel on a CPU, and matrix products anywhere.

Backward recomputes the scores, so memory is linear in the length.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from flexattn_zoo.backends.inverted import Inverted
from flexattn_zoo.backends.kernel import (
    Grads,
    Kernel,
    Output,
    Prepare,
    Saved,
    Selection,
    Shape,
    compute_dtype,
    has_recoverable_weights,
    require_recoverable_weights,
)
from flexattn_zoo.backends.tiled import gathering
from flexattn_zoo.backends.tiled.native import Native, calls, lists
from flexattn_zoo.backends.tiled.native.passes import Passes
from flexattn_zoo.backends.tiled.native.select import Bisecting
from flexattn_zoo.backends.tiled.products import Products
from flexattn_zoo.formula.operators import Unsupported
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.lists import Ranking
from flexattn_zoo.planning.program import Program
from flexattn_zoo.planning.tiles import TILE, tile_count

NATIVE = {"blanking", "dropout", "lists"}
FEW_PAIRS = 1 << 19  # below this, a call would gain a millisecond, and pay for the first build


def refusal(program: Program, shape: Shape) -> str | None:
    return None


def beats_sdpa(program: Program, shape: Shape) -> bool:
    """Whether the C++ kernel is there, and faster than torch's on causal and full attention."""
    if shape.device.type != "cpu" or shape.q_len < TILE or math.prod(shape.pairs) < FEW_PAIRS:
        return False
    # With no pair to skip and large heads, both are at the rate of their products.
    is_full = program.mask.tiles_per_row >= tile_count(shape.kv_len)
    if is_full and shape.head_dim >= 128 and shape.dtype in (torch.float32, torch.bfloat16):
        return False
    # Torch cuts the queries finer, so it keeps more threads busy.
    if shape.batch * shape.heads * tile_count(shape.q_len) < torch.get_num_threads():
        return False
    # Torch's products use matrix units where there are any, and ours never do.
    cpu = torch.cpu.get_capabilities()
    has_matrix_unit = cpu.get("amx_bf16" if shape.dtype == torch.bfloat16 else "amx_fp16")
    if not cpu.get("avx2") or (shape.dtype.itemsize == 2 and has_matrix_unit):
        return False
    try:
        calls.kernel(compute_dtype(shape.dtype))
    except Unsupported:
        return False
    return True


class Tiled(Kernel):
    """A C++ kernel where it can run, and the same from torch's operators elsewhere."""

    def __init__(
        self,
        program: Program,
        shape: Shape,
        native: Callable[[Program, Shape], Passes] = Native,
        plain: Prepare = Products,
    ) -> None:
        self.program, self.shape, self.prepare_plain = program, shape, plain
        self.native: Passes | None = None
        with contextlib.suppress(Unsupported):
            self.native = native(program, shape)

    @functools.cached_property
    def plain(self) -> Kernel:
        return self.prepare_plain(self.program, self.shape)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        if self.native is not None and self.native.is_worth_it(k, v):
            return self.native.forward(q, k, v, slots)
        return self.plain.forward(q, k, v, slots)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        if self.program.score is not None and saved.lse is not None:
            require_recoverable_weights(has_recoverable_weights(saved))
        if self.native is not None and self.native.is_worth_it(k, v) and self.native.has_backward:
            return self.native.backward(q, k, v, slots, saved)
        return self.plain.backward(q, k, v, slots, saved)


def prepare(program: Program, shape: Shape) -> Kernel:
    if program.lists is None:
        return Tiled(program, shape)
    inverted = functools.partial(Inverted, prepare=Tiled)
    plain = inverted if program.lists.width >= lists.LEAST_BLOCK else gathering.Attention
    return Tiled(program, shape, lists.Attention, plain)


def scores(program: Program, shape: Shape) -> Kernel:
    if shape.backend == "reference":
        return gathering.Scores(program, shape)
    return Tiled(program, shape, lists.Scores, gathering.Scores)


def selection(program: Program, shape: Shape, ranking: Ranking) -> Selection:
    if shape.backend != "reference":
        with contextlib.suppress(Unsupported):
            return Bisecting(program, shape, ranking)
    return gathering.Sorting(program, shape, ranking)
