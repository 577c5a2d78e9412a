"""Attention over lists, and the scores at their keys, as C++ kernels."""

from __future__ import annotations

import ctypes
import math

import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import Grads, Output, Saved, Shape
from flexattn_zoo.backends.tiled.native import calls, hooks
from flexattn_zoo.backends.tiled.native.passes import WIDEST_VECTOR, Passes, parts_for
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.program import Program

LEAST_BLOCK = 16  # of a smaller one, the keys are listed one by one
SPAN = 4096  # queries in a task
ENTRIES = 1 << 18  # of their lists of single keys, for all their heads


class Call(ctypes.Structure):
    """`Call` in lists.h."""

    _fields_ = (
        *calls.fields(ctypes.c_int64, "batch heads kv_heads groups q_len kv_len size v_size count"),
        *calls.fields(ctypes.c_int64, "blocks block_rows attends team span"),
        *calls.fields(ctypes.c_int64, "threads parts totals_size"),
        *calls.fields(ctypes.c_double, "scale boost"),
        *calls.fields(ctypes.c_void_p, "indices start stop q k v out lse max_logits seen"),
        *calls.fields(ctypes.c_void_p, "grad_out grad_lse delta dq dk dv totals"),
        *calls.fields(calls.Hook, "mask change gradient keep"),
    )


def _padded(x: Tensor) -> Tensor:
    missing = -x.shape[3] % WIDEST_VECTOR
    return torch.nn.functional.pad(x, (0, missing)) if missing else x


class Attention(Passes):
    attends = True

    def __init__(self, program: Program, shape: Shape) -> None:
        assert program.lists is not None
        self.lists = program.lists
        self.blocks = (
            self.lists.blocks if self.attends and self.lists.width >= LEAST_BLOCK else None
        )
        files = "lists.h " + ("blocks.cpp" if self.blocks else "keys.cpp")
        super().__init__(program, shape, files, hooks.BY_KEY, mask=program.mask.expr)

    def _start(
        self, q: Tensor, k: Tensor, v: Tensor, slots: Slots
    ) -> tuple[Call, dict[str, Tensor]]:
        shape, threads, lists = self.shape, torch.get_num_threads(), self.lists
        is_expanded = lists.blocks and not self.blocks
        indices = (lists.keys if is_expanded else lists.by_query)(q, k, slots).contiguous()
        inputs = {"q": _padded(q), "k": _padded(k)} | ({"v": _padded(v)} if self.attends else {})
        # The kernel trusts these, so a caller's slip must stop here.
        assert (*q.shape[:3], k.shape[2]) == shape.pairs and k.shape[1] == shape.kv_heads
        assert indices.shape[:3] == (len(q), lists.groups, q.shape[2]) and len(k) == len(q)
        assert indices.dtype == torch.int32 and (not self.attends or v.shape[:3] == k.shape[:3])
        sizes = (inputs[name].shape[3] if name in inputs else 0 for name in "kv")
        team = math.gcd(shape.heads // lists.groups, shape.heads // shape.kv_heads)
        span = SPAN if self.blocks else min(SPAN, -(-ENTRIES // (team * indices.shape[3])))
        call = Call(
            *(shape.batch, shape.heads, shape.kv_heads, lists.groups, *shape.pairs[2:]),
            *(*sizes, indices.shape[3]),
            attends=self.attends,
            team=team,
            span=min(span, -(-shape.q_len // threads)),
            threads=threads,
            scale=shape.scale,
            boost=self.boost,
        )
        if self.blocks:
            call.block_rows, call.blocks = self.blocks.start.shape
            call.start, call.stop = (table.value.data_ptr() for table in self.blocks.tables)
        return call, inputs | {"indices": indices}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        call, inputs = self._start(q, k, v, slots)
        out = self._empty(*q.shape[:3], call.v_size)
        lse, max_logits = self._empty(*q.shape[:3]), self._empty(*q.shape[:3])
        self._forward(call, slots, inputs, {"out": out, "lse": lse, "max_logits": max_logits})
        out = out[..., : v.shape[3]].to(q.dtype)
        return Output(out, lse, max_logits if self.shape.return_max_logits else None)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        call, inputs = self._start(q, k, v, slots)
        if self.attends:
            saved = saved._replace(out=_padded(saved.out), grad_out=_padded(saved.grad_out))
        rows = inputs["q" if self.attends else "indices"].shape[:3]
        assert saved.grad_out.shape == (*rows, call.v_size or call.count)
        call.parts = parts_for(q, k, call.threads)
        call.span = min(call.span, -(-call.q_len // (4 * call.parts)))  # later ones have more work
        inputs |= {name: x for name, x in saved._asdict().items() if x is not None}
        delta = self._empty(*q.shape[:3])
        call.delta, sizes = delta.data_ptr(), (call.size, call.size, call.v_size)
        grads = self._backward(
            call, slots, inputs, (q, k, v if self.attends else k[..., :0]), sizes
        )
        return grads if self.attends else grads._replace(v=torch.zeros_like(v))


class Scores(Attention):
    attends = False

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        call, inputs = self._start(q, k, v, slots)
        out, seen = (torch.zeros_like(inputs["indices"], dtype=t) for t in (self.dtype, torch.bool))
        self._forward(call, slots, inputs, {"out": out, "seen": seen})
        return Output(out.masked_fill_(seen.logical_not_(), -math.inf))
