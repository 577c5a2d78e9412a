"""The tiled passes as one C++ kernel for the CPU, built on first use."""

from __future__ import annotations

import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import Grads, Output, Saved, Shape
from flexattn_zoo.backends.tiled.native import calls, hooks, tiles
from flexattn_zoo.backends.tiled.native.passes import WIDEST_VECTOR, Passes, parts_for
from flexattn_zoo.formula.operators import Unsupported
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.program import Program
from flexattn_zoo.planning.tiles import TILE

LEAST_QUERIES = 16  # the kernel's vectors run across queries


class Native(Passes):
    def __init__(self, program: Program, shape: Shape) -> None:
        if shape.q_len < LEAST_QUERIES:
            raise Unsupported("too few queries")
        super().__init__(program, shape, "kernel.cpp", hooks.BY_QUERY)
        self.tiles = tiles.packed(program.mask)
        reads_few_keys = program.mask.tiles_per_row * 4 * TILE < shape.kv_len
        self.is_a_glance = shape.q_len < TILE and reads_few_keys

    def is_worth_it(self, k: Tensor, v: Tensor) -> bool:
        """Not if copying a cache would take longer than attending to it."""
        is_in_place = k.dtype == self.dtype and k.is_contiguous() and v.is_contiguous()
        return is_in_place or not self.is_a_glance

    def _call(self, q: Tensor, k: Tensor, v: Tensor) -> calls.Call:
        shape, mask = self.shape, self.program.mask
        # The kernel checks no index, so a caller's slip must stop here.
        assert k.shape == (len(q), *v.shape[1:3], q.shape[3]) and len(v) == len(q)
        assert (*q.shape[:3], k.shape[2]) == shape.pairs and q.shape[1] % k.shape[1] == 0
        assert mask.shape[2:] == shape.pairs[2:]
        return calls.Call(
            *(len(q), q.shape[1], k.shape[1], q.shape[2], k.shape[2], k.shape[3], v.shape[3]),
            *(-(-x.shape[3] // WIDEST_VECTOR) * WIDEST_VECTOR for x in (k, v)),
            *mask.tiles.shape[:2],
            threads=torch.get_num_threads(),
            scale=shape.scale,
            boost=self.boost,
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        out = self._empty(*q.shape[:3], v.shape[3])
        lse, max_logits = self._empty(*q.shape[:3]), self._empty(*q.shape[:3])
        outputs = {"out": out, "lse": lse, "max_logits": max_logits}
        self._forward(self._call(q, k, v), slots, self.tiles | {"q": q, "k": k, "v": v}, outputs)
        return Output(out.to(q.dtype), lse, max_logits if self.shape.return_max_logits else None)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        call = self._call(q, k, v)
        call.parts = parts_for(q, k, call.threads)
        given = {name: x for name, x in saved._asdict().items() if x is not None}
        assert all(x.shape == (*q.shape[:3], v.shape[3])[: x.ndim] for x in given.values())
        inputs = self.tiles | {"q": q, "k": k, "v": v} | given
        sizes = call.size, call.padded_size, call.padded_v_size
        return self._backward(call, slots, inputs, (q, k, v), sizes)
