"""Attention over lists, and the scores at their keys."""

from __future__ import annotations

import functools

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import (
    Grads,
    Kernel,
    Output,
    Saved,
    Shape,
    require_recoverable_weights,
)
from flexattn_zoo.backends.lists import launching, sums, tiles
from flexattn_zoo.backends.lists.formulas import Formulas, lowered, lowered_score
from flexattn_zoo.backends.lists.launching import Arguments
from flexattn_zoo.formula.tables import Slots, Table
from flexattn_zoo.planning.blocks import Blocks, constant
from flexattn_zoo.planning.lists import Lists
from flexattn_zoo.planning.program import Program

MOST_ROWS = 64
LEAST_SHARING = 4  # queries in the mean run, from which they share a program too
SEGMENT = 2048  # keys that one program scores


def sharing(lists: Lists) -> float:
    """How many queries in a row have one list, in the mean."""
    if lists.rows is None:
        return 1.0
    return lists.rows.size / (int(np.count_nonzero(np.diff(lists.rows))) + len(lists.rows))


def _runs(rows: np.ndarray, batch: int, most: int) -> Table:
    """`[batch, runs, 3]`: the start and stop of at most so many queries, and their list."""
    at = np.arange(rows.shape[1])
    changed = np.maximum.accumulate(at * (np.diff(rows, prepend=-1) != 0), 1)
    starts = [np.flatnonzero(row) for row in (at - changed) % most == 0]
    found = np.zeros((len(rows), max(map(len, starts)), 3), np.int32)
    for runs, start, row in zip(found, starts, rows, strict=True):
        runs[: len(start)] = np.stack([start, [*start[1:], len(at)], row[start]], 1)
    return constant(np.broadcast_to(found, (batch, *found.shape[1:])))


class _Pass:
    """All of a launch's arguments but q, k, v and the results."""

    def __init__(self, owner: _Listed, work: str, formulas: Formulas) -> None:
        shape, lists, self.formulas = owner.shape, owner.lists, formulas
        self.lists, self.blocks = lists, owner.blocks
        self.fixed = launching.of_heads(shape, lists.groups, owner.attends)
        team, reads = self.fixed["TEAM"], owner.mask.reads
        is_shared = owner.attends and sharing(lists) >= LEAST_SHARING
        rows = MOST_ROWS if is_shared else min(team, MOST_ROWS)
        tile = tiles.fitting(shape, work, rows)
        assert tile is not None
        latent = tiles.fitting(shape, work, tile.rows, is_latent=True)
        assert latent is not None
        heads = tiles.padded(team, 1 if is_shared else tiles.LEAST)
        self.tiles = [launching.of_tile(x, heads) for x in (tile, latent)]
        heads = self.tiles[0]["TILE_HEADS"]
        self.runs = None
        if lists.rows is not None:
            self.runs = _runs(lists.rows, shape.batch, tile.rows // heads)
        run_count = self.runs.value.shape[1] if self.runs else shape.q_len
        self.programs = shape.batch * shape.heads // team * run_count * -(-team // heads)
        self.fixed |= {
            **{"WIDTH": lists.width, "BLOCKS": bool(self.blocks), "RUNS": bool(self.runs)},
            **{"SHARED": is_shared, "UNEVEN": "h" in reads or (is_shared and "q" in reads)},
            **{"DROPS": bool(owner.keep), "ATTENDS": owner.attends},
            "TALL": tiles.capability(shape)[0] in (9, 10, 11),
            "boost": 1 / (1 - shape.dropout_p) if owner.keep else 1.0,
            "limit": self.blocks.count if self.blocks else shape.kv_len,
            "block_stride": self.blocks.count * (len(self.blocks.start) > 1) if self.blocks else 0,
            **{"count": lists.count, "run_count": run_count},
        }
        self.tables = [*formulas.inputs, *filter(None, [self.runs])]

    def arguments(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Arguments:
        indices, fixed = self.lists.read(q, k, slots).contiguous(), self.fixed
        # The kernels trust these, so a caller's slip must stop here.
        assert q.shape[1:] == (fixed["HEADS"], fixed["q_len"], fixed["SIZE"])
        assert k.shape[2:] == (fixed["kv_len"], fixed["SIZE"]) and v.shape[:3] == k.shape[:3]
        assert len(q) == len(k) == len(indices) and indices.dtype == torch.int32
        assert indices.shape[3] == fixed["count"] and (self.runs or indices.shape[2] == q.shape[2])
        found = launching.of_matrices(fixed["ALIGN"], q=q, k=k, v=v)
        is_latent = (
            fixed["ATTENDS"]
            and k.shape[1] == 1
            and fixed["V_SIZE"] == fixed["FRONT"] <= fixed["SIZE"]
            and (k.data_ptr(), k.stride()) == (v.data_ptr(), v.stride())
        )
        starts, stops = [slots[end] for end in self.blocks.tables] if self.blocks else [indices] * 2
        return {
            **fixed,
            **found,
            **self.tiles[is_latent],
            **launching.of_formulas(self.formulas, slots, indices),
            **{"indices": indices, "list_count": indices.shape[2], "LATENT": is_latent},
            **{
                "starts": starts,
                "stops": stops,
                "runs": slots[self.runs] if self.runs else indices,
            },
        }


class _Listed(Kernel):
    attends: bool

    def __init__(self, program: Program, shape: Shape) -> None:
        assert program.lists is not None
        self.shape, self.lists, self.learned = shape, program.lists, program.learned
        self.blocks = self.lists.blocks
        if program.is_scattered and not self.blocks:  # with other documents it would have some
            self.blocks = Blocks.of(shape.kv_len, None, 1)
        self.mask = lowered(program.mask.expr, shape.pairs)
        self.score = lowered_score(program, shape.pairs)
        self.keep = program.keep and lowered(program.keep, shape.pairs)
        work = "forward" if self.attends else "score"
        self._forward = _Pass(self, work, Formulas(self.mask, self.score, self.keep))
        self.sums = sums.Exact() if shape.is_deterministic else sums.Atomic()
        self.tables = [
            *self._forward.tables,
            *(self._backward.tables if shape.needs_grad else ()),
            *(self.blocks.tables if self.blocks else ()),
            *self.lists.needs,
        ]

    @functools.cached_property
    def _backward(self) -> _Pass:
        formulas = Formulas(self.mask, self.score, self.keep, self.learned)
        return _Pass(self, "backward" if self.attends else "score backward", formulas)

    def _gradients(
        self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, given: Arguments
    ) -> tuple[Tensor, Tensor, Tensor, dict[Table, Tensor]]:
        arguments, trained = (
            self._backward.arguments(q, k, v, slots),
            self._backward.formulas.trained,
        )
        dq, dk = launching.laid_out_like(q, q.shape[3]), self.sums.zeros(k.shape, k.device)
        dv = self.sums.zeros(v.shape, v.device) if self.attends else dk
        totals = tuple(self.sums.zeros(table.value.shape, q.device) for table in trained)
        arguments |= given | launching.of_matrices(arguments["ALIGN"], dq=dq)
        arguments |= {"dk": dk, "dv": dv, "totals": totals or (dk,)}
        for number in self.sums.passes:
            grid = (self._backward.programs,)
            launching.launch("attend.backward", grid, arguments | {"PASS": number})
        tables = dict(zip(trained, map(self.sums.result, totals), strict=True))
        return dq, self.sums.result(dk).to(k.dtype), dv, tables


class Attention(_Listed):
    attends = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        arguments = self._forward.arguments(q, k, v, slots)
        out = launching.laid_out_like(q, v.shape[3])
        lse, max_logits = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
        arguments |= launching.of_matrices(arguments["ALIGN"], out=out)
        arguments |= {"lse": lse, "max_logits": max_logits}
        launching.launch("attend.forward", (self._forward.programs,), arguments)
        return Output(out, lse, max_logits if self.shape.return_max_logits else None)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        align, lse = self._backward.fixed["ALIGN"], saved.lse.float().contiguous()
        grad_lse = lse if saved.grad_lse is None else saved.grad_lse.float().contiguous()
        verdict = q.new_ones((), dtype=torch.int32) if self.score else lse
        given = {
            **launching.of_matrices(align, out=saved.out, grad_out=saved.grad_out.to(q.dtype)),
            **{"lse": lse, "grad_lse": grad_lse, "has_grad_lse": int(saved.grad_lse is not None)},
            **{"grad_scores": lse, "verdict": verdict, "CHECKS": bool(self.score)},
        }
        dq, dk, dv, tables = self._gradients(q, k, v, slots, given)
        if self.score:
            require_recoverable_weights(verdict)
        return Grads(dq, dk, self.sums.result(dv).to(v.dtype), tables)


class Scores(_Listed):
    attends = False

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        arguments, lists = self._forward.arguments(q, k, k, slots), self.lists
        length = lists.count * lists.width
        scores = q.new_empty(len(q), lists.groups, q.shape[2], length, dtype=torch.float32)
        arguments |= {
            **{"scores": scores, "reach": arguments["indices"], "LISTED": True, "segment": SEGMENT},
            **{"strip_start": 0, "strip": q.shape[2], "row_stride": length},
            "GROUP_PADDED": tiles.padded(arguments["PER_LIST"], 1),
        }
        grid = scores.numel() // length, -(-length // SEGMENT)
        launching.launch("score.score", grid, arguments)
        return Output(scores)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        grad = saved.grad_out.float().contiguous()
        unread = ("out", "grad_out")
        given = {
            **dict.fromkeys((*unread, "lse", "grad_lse", "grad_scores", "verdict"), grad),
            **{f"{name}_{dim}": 0 for name in unread for dim in "bht"},
            **{"has_grad_lse": 0, "CHECKS": False},
        }
        dq, dk, _, tables = self._gradients(q, k, k, slots, given)
        return Grads(dq, dk, torch.zeros_like(v), tables)
