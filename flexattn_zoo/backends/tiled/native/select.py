"""Choose each query's best keys with a C++ kernel."""

from __future__ import annotations

import ctypes

import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import Selection, Shape, compute_dtype
from flexattn_zoo.backends.tiled.native import calls, hooks
from flexattn_zoo.formula.operators import Unsupported
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.lists import Ranking
from flexattn_zoo.planning.program import Program


class Call(ctypes.Structure):
    """`Call` in select.cpp."""

    _fields_ = (
        *calls.fields(ctypes.c_int64, "batch heads kv_heads groups q_len kv_len size count"),
        *calls.fields(ctypes.c_int64, "blocks block_rows reach_rows masks_read_heads threads"),
        *calls.fields(ctypes.c_double, "scale"),
        *calls.fields(ctypes.c_void_p, "reach start stop scored_stop q k taps indices"),
        *calls.fields(calls.Hook, "mask change always"),
    )


class Bisecting(Selection):
    def __init__(self, program: Program, shape: Shape, ranking: Ranking) -> None:
        if shape.device.type != "cpu":
            raise Unsupported("not on a CPU")
        self.shape, self.ranking, self.dtype = shape, ranking, compute_dtype(shape.dtype)
        self.library = calls.kernel(self.dtype, "select.cpp")
        masks = {"mask": program.mask.expr, "always": ranking.always and ranking.always.expr}
        self.masks_read_heads = any(mask and "h" in mask.reads for mask in masks.values())
        self.hooks = {
            name: hooks.value(hooks.lowered(formula, shape.pairs, self.dtype), self.dtype)
            for name, formula in (masks | {"change": program.score}).items()
            if formula
        }
        self.constants = {"reach": torch.from_numpy(ranking.reach(program.mask))}
        if ranking.blocks and (scored := ranking.scored):
            ends = (table.value for table in (*ranking.blocks.tables, scored.tables[1]))
            self.constants |= zip(("start", "stop", "scored_stop"), ends, strict=True)
        if ranking.taps:
            self.constants["taps"] = torch.tensor(ranking.taps, dtype=self.dtype, device="cpu")

    def choose(self, q: Tensor, k: Tensor, slots: Slots) -> Tensor:
        shape, (count, groups, blocks, *_) = self.shape, self.ranking
        # The kernel checks no index, so a caller's slip must stop here.
        assert (*q.shape[:3], k.shape[2]) == shape.pairs and q.shape[3] == k.shape[3]
        assert k.shape[:2] == (shape.batch, shape.kv_heads)
        indices = torch.empty(len(q), groups, q.shape[2], count, dtype=torch.int32, device="cpu")
        call = Call(
            *(
                shape.batch,
                shape.heads,
                shape.kv_heads,
                groups,
                *shape.pairs[2:],
                q.shape[3],
                count,
            ),
            *(blocks.start.shape[::-1] if blocks else (0, 0)),
            *(len(self.constants["reach"]), self.masks_read_heads, torch.get_num_threads()),
            shape.scale,
        )
        inputs = {"q": calls.dense(q, self.dtype), "k": calls.dense(k, self.dtype)}
        tensors = self.constants | inputs | {"indices": indices}
        calls.run(self.library.choose, call, tensors, self.hooks, slots)
        return indices
