"""The exchanges in which queries stay and keys travel: `needed` and `all_gather`."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import (
    Grads,
    Kernel,
    Output,
    Prepare,
    Saved,
    Shape,
    add_tables,
    compute_dtype,
)
from flexattn_zoo.backends.merging import merge
from flexattn_zoo.formula.tables import Slots, Table
from flexattn_zoo.parallel.collectives import Pending, Ranks
from flexattn_zoo.parallel.routes import Piece, Transfer
from flexattn_zoo.parallel.stages import Stages
from flexattn_zoo.planning.program import Program


def _at(x: Tensor, index: Tensor | None) -> Tensor:
    return x if index is None else x.index_select(2, index)


def _pack(k: Tensor, v: Tensor, index: Tensor | None = None) -> Tensor:
    """K and V as they travel: `[tokens, batch, key heads, both sizes]`."""
    return torch.cat([_at(x, index).permute(2, 0, 1, 3) for x in (k, v)], 3)


def _unpack(packed: Tensor, k_size: int) -> tuple[Tensor, ...]:
    return packed.permute(1, 2, 0, 3).tensor_split([k_size], 3)


class _Sums:
    """Gradients, which add up in float32 at least."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.likes = q, k, v
        self.totals: dict[int, Tensor] = {}
        self.tables: dict[Table, Tensor] = {}

    def add(self, which: int, part: Tensor, index: Tensor | None) -> None:
        total, dtype = self.totals.get(which), compute_dtype(part.dtype)
        if index is None:
            self.totals[which] = part.to(dtype) if total is None else total.add_(part)
        else:
            total = torch.zeros_like(self.likes[which], dtype=dtype) if total is None else total
            self.totals[which] = total.index_add_(2, index, part.to(dtype))

    def add_keys(self, dk: Tensor, dv: Tensor, index: Tensor | None) -> None:
        self.add(1, dk, index)
        self.add(2, dv, index)

    def result(self) -> Grads:
        dq, dk, dv = (
            self.totals[n].to(x.dtype) if n in self.totals else torch.zeros_like(x)
            for n, x in enumerate(self.likes)
        )
        return Grads(dq, dk, dv, self.tables)


class _Exchange(Kernel):
    """Runs pieces, each an ordinary kernel over some of the tokens, which share a softmax."""

    def __init__(
        self, stages: Stages, ranks: Ranks, program: Program, shape: Shape, prepare: Prepare
    ) -> None:
        self.stages, self.ranks, self.program, self.shape = stages, ranks, program, shape
        self.prepare, self.kernels = prepare, dict[Piece, Kernel]()
        self.tables: list[Table] = []
        self._prepare_pieces()

    def _prepare_pieces(self) -> None:
        raise NotImplementedError

    def _add(self, piece: Piece | None, *indices: Table | None, trains: bool = True) -> None:
        self.tables += filter(None, indices)
        if piece is not None:
            program, shape = piece.of_call(self.program, self.shape)
            shape = shape._replace(needs_grad=shape.needs_grad and trains)
            self.kernels[piece] = self.prepare(program, shape)
            self.tables += filter(None, [*self.kernels[piece].tables, piece.rows])

    def _attend(
        self,
        total: Output | None,
        piece: Piece | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        slots: Slots,
    ) -> Output | None:
        """`total` with one more piece in it."""
        if piece is None:
            return total
        rows = slots.of(piece.rows)
        part = self.kernels[piece].forward(_at(q, rows), k, v, slots)
        if rows is None:
            return part if total is None else merge(total, part)
        if total is None:
            total = self._nothing(q, v)
        else:
            part = merge(total.map(lambda x: _at(x, rows)), part)
        total = total.map(lambda x: x.to(compute_dtype(x.dtype)))
        for whole, some in zip(total, part, strict=True):
            if whole is not None and some is not None:
                whole.index_copy_(2, rows, some.to(whole.dtype))
        return total

    def _nothing(self, q: Tensor, v: Tensor) -> Output:
        lse = q.new_full(q.shape[:3], -math.inf, dtype=compute_dtype(q.dtype))
        max_logits = lse.clone() if self.shape.return_max_logits else None
        return Output(q.new_zeros(*q.shape[:3], v.shape[3]), lse, max_logits)

    def _finish(self, total: Output | None, q: Tensor, v: Tensor) -> Output:
        out, lse, max_logits = total or self._nothing(q, v)
        return Output(out.to(q.dtype), lse, max_logits if self.shape.return_max_logits else None)

    def _differentiate(
        self, piece: Piece | None, k: Tensor, v: Tensor, slots: Slots, saved: Saved, sums: _Sums
    ) -> tuple[Tensor, Tensor]:
        """Add to the gradients of q and the tables, and return those of these keys and values."""
        if piece is None:
            return torch.zeros_like(k), torch.zeros_like(v)
        rows = slots.of(piece.rows)
        q, saved = _at(sums.likes[0], rows), saved.map(lambda x: _at(x, rows))
        grads = self.kernels[piece].backward(q, k, v, slots, saved)
        sums.add(0, grads.q, rows)
        add_tables(sums.tables, grads.tables)
        return grads.k, grads.v

    def _fetch(self, k: Tensor, v: Tensor, transfer: Transfer, slots: Slots) -> Pending:
        packed = _pack(k, v, slots[transfer.slots])
        return self.ranks.start_all_to_all(packed, transfer.sent, transfer.received)

    def _give_back(self, packed: Tensor, transfer: Transfer) -> Pending:
        return self.ranks.start_all_to_all(packed, transfer.received, transfer.sent)


class AllGather(_Exchange):
    def _prepare_pieces(self) -> None:
        self.layout, self.piece = self.stages.routes.kv_layout, self.stages.with_all_keys
        self._add(self.piece, self.layout.order)

    def _whole(self, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return _unpack(self.ranks.whole(_pack(k, v), self.layout), k.shape[3])

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        keys, values = self._whole(k, v)
        return self._finish(self._attend(None, self.piece, q, keys, values, slots), q, v)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        sums, (keys, values) = _Sums(q, k, v), self._whole(k, v)
        grads = self._differentiate(self.piece, keys, values, slots, saved, sums)
        summed = self.ranks.own_sum(_pack(*grads).to(compute_dtype(k.dtype)), self.layout)
        dk, dv = _unpack(summed, k.shape[3])
        sums.add_keys(dk, dv, None)
        return sums.result()


class Staged(_Exchange):
    """Each stage's keys travel while the stage before is computed, so two are held at most.

    Backward fetches them again rather than keeping them.
    """

    def _prepare_pieces(self) -> None:
        stages = self.stages
        is_shared = stages.local_parts == [stages.local]
        self._add(stages.local.piece, stages.local.slots, trains=is_shared)
        for part in [] if is_shared or not self.shape.needs_grad else stages.local_parts:
            self._add(part.piece, part.slots)
        for transfer, piece in stages.remote:
            self._add(piece, transfer.slots)

    def _arrivals(
        self, k: Tensor, v: Tensor, slots: Slots
    ) -> Iterator[tuple[Transfer, Piece | None, Tensor, Tensor]]:
        """Starts the first transfer at once, and each next one before yielding the last."""
        remote = self.stages.remote
        pending = [self._fetch(k, v, transfer, slots) for transfer, _ in remote[:1]]

        def arrive() -> Iterator[tuple[Transfer, Piece | None, Tensor, Tensor]]:
            for n, stage in enumerate(remote):
                keys, values = _unpack(pending.pop().wait(), k.shape[3])
                pending.extend(self._fetch(k, v, t, slots) for t, _ in remote[n + 1 : n + 2])
                yield *stage, keys, values

        return arrive()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        arrivals, local = self._arrivals(k, v, slots), self.stages.local
        own = slots.of(local.slots)
        total = self._attend(None, local.piece, q, _at(k, own), _at(v, own), slots)
        for _, piece, keys, values in arrivals:
            total = self._attend(total, piece, q, keys, values, slots)
        return self._finish(total, q, v)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        sums, arrivals = _Sums(q, k, v), self._arrivals(k, v, slots)
        returning: list[tuple[Pending, Transfer]] = []

        def local(index: Table | None, piece: Piece | None) -> None:
            own = slots.of(index)
            dk, dv = self._differentiate(piece, _at(k, own), _at(v, own), slots, saved, sums)
            sums.add_keys(dk, dv, own)

        def collect() -> None:
            while returning:
                pending, transfer = returning.pop()
                dk, dv = _unpack(pending.wait().to(compute_dtype(k.dtype)), k.shape[3])
                sums.add_keys(dk, dv, slots[transfer.slots])

        first, *last = self.stages.local_parts
        local(*first)
        for transfer, piece, keys, values in arrivals:
            grads = self._differentiate(piece, keys, values, slots, saved, sums)
            collect()
            returning.append((self._give_back(_pack(*grads), transfer), transfer))
        for part in last:
            local(*part)
        collect()
        return sums.result()


class AtOnce(_Exchange):
    """The needed keys in one transfer and one call, for lists of keys and the reference backend."""

    def _prepare_pieces(self) -> None:
        self.transfer, self.order, self.piece = self.stages.at_once
        self.filled = self.stages.filled
        self._add(self.piece, self.transfer.slots, self.order, self.filled)

    def _keys(self, k: Tensor, v: Tensor, slots: Slots) -> tuple[Tensor, ...]:
        own, fetched = _pack(k, v, slots.of(self.filled)), self._fetch(k, v, self.transfer, slots)
        slots.catch_up()  # the selection, while the keys travel
        both = torch.cat([own, fetched.wait()])
        return _unpack(both.index_select(0, slots[self.order]), k.shape[3])

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        keys, values = self._keys(k, v, slots)
        return self._finish(self._attend(None, self.piece, q, keys, values, slots), q, v)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        sums, (keys, values) = _Sums(q, k, v), self._keys(k, v, slots)
        ordered = _pack(*self._differentiate(self.piece, keys, values, slots, saved, sums))
        grads = torch.empty_like(ordered).index_copy_(0, slots[self.order], ordered)
        own, others = grads.tensor_split([len(grads) - len(self.transfer.keys)])
        pending = self._give_back(others, self.transfer)
        dk, dv = _unpack(own, k.shape[3])
        sums.add_keys(dk, dv, slots.of(self.filled))
        dk, dv = _unpack(pending.wait(), k.shape[3])
        sums.add_keys(dk, dv, slots[self.transfer.slots])
        return sums.result()
