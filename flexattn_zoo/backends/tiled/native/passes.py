"""What the C++ kernels with two passes share: their formulas, and their gradients' memory."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import Grads, Kernel, Shape, compute_dtype
from flexattn_zoo.backends.tiled.native import calls, hooks
from flexattn_zoo.formula.expr import Expr
from flexattn_zoo.formula.operators import Unsupported
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.program import Program
from flexattn_zoo.planning.tiles import tile_count

WIDEST_VECTOR = 16
SPARE_ELEMENTS = 1 << 24  # for copies of the keys' gradients, however small the queries are
MOST_TOTALS = 1 << 25  # table gradients, of which each thread has its own


class Passes(Kernel):
    """Preparing one raises `Unsupported` where torch's operators must take over."""

    def __init__(
        self,
        program: Program,
        shape: Shape,
        files: str,
        frame: hooks.Frame,
        mask: Expr | None = None,
    ) -> None:
        if shape.device.type != "cpu":
            raise Unsupported("not on a CPU")
        self.program, self.shape, self.dtype = program, shape, compute_dtype(shape.dtype)
        self.library, self.frame = calls.kernel(self.dtype, files, frame.header), frame
        self.score, keep, mask = (
            e and hooks.lowered(e, shape.pairs, self.dtype, program.learned)
            for e in (program.score, program.keep, mask)
        )
        formulas = {"change": self.score, "keep": keep, "mask": mask}
        self.hooks = {name: hooks.value(f, self.dtype, frame) for name, f in formulas.items() if f}
        self.boost = 1 / (1 - shape.dropout_p) if keep else 1

    def is_worth_it(self, k: Tensor, v: Tensor) -> bool:
        return True

    @functools.cached_property
    def _gradient(self) -> hooks.Gradient | None:
        if self.score is not None:
            with contextlib.suppress(Unsupported):
                return hooks.Gradient(self.score, self.program.learned, self.dtype, self.frame)
        return None

    @property
    def has_backward(self) -> bool:
        if self._gradient is None:
            return self.score is None
        return torch.get_num_threads() * self._gradient.size <= MOST_TOTALS

    def _empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device="cpu")

    def _dense(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: calls.dense(x, self.dtype) for name, x in inputs.items()}

    def _forward(
        self, call: Any, slots: Slots, inputs: dict[str, Tensor], outputs: dict[str, Tensor]
    ) -> None:
        calls.run(self.library.forward, call, self._dense(inputs) | outputs, self.hooks, slots)

    def _backward(
        self,
        call: Any,
        slots: Slots,
        inputs: dict[str, Tensor],
        qkv: Sequence[Tensor],
        sizes: Sequence[int],
    ) -> Grads:
        """`sizes` are those of a row of each gradient, as the kernel pads it."""
        (q, k, v), gradient, compiled = qkv, self._gradient, dict(self.hooks)
        if gradient:
            compiled["gradient"], call.totals_size = gradient.compiled, gradient.size
        totals = torch.zeros(call.threads, call.totals_size, dtype=torch.float64, device="cpu")
        outputs = {
            "dq": self._empty(1, *q.shape[:3], sizes[0]),
            "dk": self._empty(call.parts, *k.shape[:3], sizes[1]),
            "dv": self._empty(call.parts, *v.shape[:3], sizes[2]),
        }
        tensors = self._dense(inputs) | outputs | {"totals": totals}
        calls.run(self.library.backward, call, tensors, compiled, slots)
        dq, dk, dv = (
            (parts.sum(0) if len(parts) > 1 else parts[0])[..., : x.shape[3]].to(q.dtype)
            for parts, x in zip(outputs.values(), qkv, strict=True)
        )
        return Grads(
            dq, dk, dv, gradient.by_table(totals.sum(0).to(self.dtype)) if gradient else {}
        )


def parts_for(q: Tensor, k: Tensor, threads: int) -> int:
    """How many tasks share a key head's queries, so that few heads still busy every thread.

    Each has its own copy of the keys' gradients, so memory limits them too.
    """
    lanes = len(k) * k.shape[1]
    wanted = min(threads // math.gcd(lanes, threads), -(-2 * threads // lanes))
    room = max(SPARE_ELEMENTS, 2 * q.numel()) // k.numel()
    return max(1, min(wanted, room, tile_count(q.shape[2])))
