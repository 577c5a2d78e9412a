"""Attention over lists of large blocks, on a kernel that knows only tiles.

Each query appears once for each block on its list, sorted by that block, so that the tiles are
dense. The parts merge by log-sum-exp.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.kernel import Grads, Kernel, Output, Prepare, Saved, Shape, add_tables
from flexattn_zoo.backends.merging import merge, share
from flexattn_zoo.backends.rows import Take, inverse, taking
from flexattn_zoo.formula.expr import TRUE, B, Expr, H, K, Q, cast, per_index, substitute
from flexattn_zoo.formula.tables import Recipe, Slots, Table
from flexattn_zoo.planning.blocks import constant
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.program import Program
from flexattn_zoo.planning.tiles import TILE, tile_count

MOST_ELEMENTS = 1 << 30  # in the copies of q; longer lists take several calls


class Inverted(Kernel):
    def __init__(self, program: Program, shape: Shape, prepare: Prepare) -> None:
        assert program.lists is not None and program.lists.blocks is not None
        self.lists, self.blocks, self.prepare = program.lists, program.lists.blocks, prepare
        self.program, self.rest = replace(program, lists=None), program.mask.expr
        elements = math.prod(shape.pairs[:3]) * max(shape.head_dim, shape.v_head_dim)
        calls = -(-self.lists.count // max(MOST_ELEMENTS // elements, 1))
        self.step = -(-self.lists.count // calls)
        self.shape = shape._replace(
            q_len=shape.q_len * self.step, return_lse=True, may_switch=False
        )
        # A mask that is one range of keys only shortens each block, which skips its hidden tiles.
        ranges, self.ends = program.mask.ranges, list[Table]()
        if ranges and len(ranges.lo) == 1 and ranges.order is None:
            self.ends = [constant(end[0, :, None, :, None].astype("int32")) for end in ranges[:2]]
            self.rest = TRUE
        self.rows = [  # each one's query, first key, and key after the last
            Table.slot(self.shape[:3], torch.int32, bounds=(0, most))
            for most in (shape.q_len - 1, shape.kv_len, shape.kv_len)
        ]
        self.tables = [*self.lists.tables, *self.ends]
        self.kernel: Kernel | None = None
        if shape.backend == "flex":  # others plan each choice on the host
            self.kernel = self._prepared(_Runs(self._mask(*self.rows), self.shape, self.rows[1:]))
            self.tables += self.kernel.tables

    def _mask(self, *rows: Table | Tensor) -> Expr:
        query, lo, hi = (per_index(x, B, H, Q) for x in rows)
        return substitute(self.rest, {Q: _wide(query)}) & (lo <= K) & (hi > K)

    def _prepared(self, mask: Mask) -> Kernel:
        moves = {Q: _wide(per_index(self.rows[0], B, H, Q))}
        return self.prepare(self.program.moved(moves, mask), self.shape)

    def _calls(
        self, q: Tensor, k: Tensor, slots: Slots
    ) -> Iterator[tuple[Kernel, Slots, Take, Take]]:
        """Each with the way to its rows, and the way from those to `[batch, heads, step, ...]`."""
        indices, (_, heads, q_len, _) = self.lists.by_query(q, k, slots), q.shape
        if missing := -self.lists.count % self.step:
            indices = torch.nn.functional.pad(indices, (0, missing), value=-1)
        for part in indices.split(self.step, 3):
            blocks, *ends = _spans(part, *(slots[end] for end in (*self.blocks.tables, *self.ends)))
            order = blocks.flatten(2).argsort(stable=True)
            rows = [(order // self.step).int(), *(x.flatten(2).gather(2, order) for x in ends)]
            if order.shape[1] != heads:
                order, *rows = (_for_each_head(x, heads) for x in (order, *rows))
            kernel = self.kernel or self._prepared(
                Mask(self._mask(*(x.cpu() for x in rows)), self.shape.pairs)
            )
            back = taking(inverse(order).unflatten(2, (q_len, -1)).mT.flatten(2), self.shape[:3])
            own = Slots(slots.device, slots | dict(zip(self.rows, rows, strict=True)))
            gather = taking(rows[0], q.shape[:3])
            yield kernel, own, gather, lambda x, back=back: back(x).unflatten(2, (-1, q_len))  # type: ignore[misc]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        total = None
        for kernel, own, gather, scatter in self._calls(q, k, slots):
            outs, lses, largest = kernel.forward(gather(q), k, v, own).map(scatter)
            out, lse = _merged(outs, lses)
            part = Output(out, lse, None if largest is None else largest.amax(2))
            total = part if total is None else merge(total, part)
        assert total is not None
        return total._replace(out=total.out.to(q.dtype))

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        sums, tables = list[Tensor](), dict[Table, Tensor]()
        for kernel, own, gather, scatter in self._calls(q, k, slots):
            dq, dk, dv, more = kernel.backward(gather(q), k, v, own, saved.map(gather))
            parts = [scatter(dq).sum(2), dk, dv]
            if sums:
                parts = [a.to(saved.lse.dtype) + b for a, b in zip(sums, parts, strict=True)]
            sums, tables = parts, add_tables(tables, more)
        dq, dk, dv = (x.to(q.dtype) for x in sums)
        return Grads(dq, dk, dv, tables)


def _wide(index: Expr) -> Expr:
    return cast(index, torch.int64)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    return x[:, :, None].expand(-1, -1, heads // x.shape[1], -1).flatten(1, 2)


@_torch.fused
def _spans(blocks: Tensor, start: Tensor, stop: Tensor, *ends: Tensor) -> tuple[Tensor, ...]:
    """The listed blocks, and their keys `lo:hi` within `ends`. An empty one is -1, and far off."""
    at = blocks.clamp(0, start.shape[1] - 1)
    lo, hi = (
        x.expand(len(at), -1).gather(1, at.flatten(1).long()).view_as(at) for x in (start, stop)
    )
    if ends:
        lo, hi = lo.maximum(ends[0]), hi.minimum(ends[1])
    is_empty = (at != blocks) | (lo >= hi)
    return at.where(~is_empty, -1), lo.where(~is_empty, stop.amax()), hi.where(~is_empty, 0)


@_torch.fused
def _merged(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    whole = lses.logsumexp(2)
    return (outs * share(lses, whole[:, :, None])[..., None]).sum(2), whole


class _Runs(Mask):
    """A mask whose tiles the device finds for itself, so that nobody waits.

    The rows are sorted by their keys, so each row or column of tiles is one run.
    """

    lists_first_tiles_only = True
    regrouped = ranges = None
    tiles_per_row = 0.0  # unknown to the host

    def __init__(self, expr: Expr, shape: Shape, ends: list[Table]) -> None:
        super().__init__(expr, shape.pairs)
        self.lanes, self.ends = (shape.batch, shape.heads), ends

    def flex_tables(self, transposed: bool, wide: bool) -> list[Table]:
        lines = (*self.lanes, tile_count(self.shape[2 + transposed]))
        recipe = Recipe(_tile_lists, [*self.ends, tile_count(self.shape[3]), transposed])
        every = Table.slot((), torch.int32, recipe)
        picks = (Recipe(lambda lists: lists, [every], at) for at in range(4))
        sizes = [lines, (*lines, 2)] * 2
        return [Table.slot(n, torch.int32, pick) for n, pick in zip(sizes, picks, strict=True)]


def _tile_lists(lo: Tensor, hi: Tensor, columns: int, transposed: bool) -> list[Tensor]:
    """For each tile of rows the tiles of keys that it reads, or the other way round."""
    lo, hi = (
        torch.nn.functional.pad(x, (0, -x.shape[2] % TILE), value=fill).unflatten(2, (-1, TILE))
        for x, fill in ((lo, columns * TILE), (hi, 0))
    )
    first, stop = lo.amin(3) // TILE, (hi.amax(3) + TILE - 1) // TILE
    if transposed:
        every = torch.arange(columns, dtype=torch.int32, device=lo.device)
        every = every.expand(*lo.shape[:2], -1).contiguous()
        first = first.masked_fill(stop == 0, columns)
        rising = stop.cummax(2).values, first.flip(2).cummin(2).values.flip(2)
        first, stop = (torch.searchsorted(x, every, right=True, out_int32=True) for x in rising)
    count = (stop - first).clamp(min=0)
    first = first * (count > 0)
    indices = torch.stack([first, first + 1], 3)
    return [count, indices, torch.zeros_like(count), torch.zeros_like(indices)]
