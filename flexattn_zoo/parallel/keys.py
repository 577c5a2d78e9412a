"""The exchanges in which queries stay and keys travel: `needed` and `all_gather`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flexattn_zoo.backends.job import Job
from flexattn_zoo.backends.problem import Grads, Rows, Upstream, add_tables, compute_dtype, merge
from flexattn_zoo.formula.tables import Table
from flexattn_zoo.parallel.collectives import Pending, Ranks
from flexattn_zoo.parallel.layouts import Layout
from flexattn_zoo.parallel.routes import Piece, Routes, Transfer
from flexattn_zoo.planning.binding import Binding
from flexattn_zoo.planning.tiles import TILE


def _pack(k: Tensor, v: Tensor, slots: Tensor | None = None) -> Tensor:
    """K and V as they travel: `[tokens, batch, key heads, both sizes]`."""
    return torch.cat([_at(x, slots).permute(2, 0, 1, 3) for x in (k, v)], 3)


def _unpack(packed: Tensor, k_size: int) -> tuple[Tensor, Tensor]:
    both = packed.permute(1, 2, 0, 3)
    return both[..., :k_size], both[..., k_size:]


def _at(x: Tensor, slots: Tensor | None) -> Tensor:
    return x if slots is None else x.index_select(2, slots.to(x.device))


def _add(total: Tensor | None, like: Tensor, part: Tensor, slots: Tensor | None) -> Tensor:
    """Add `part` to those slots of a running sum, which is kept in float32 at least."""
    part = part.to(compute_dtype(part.dtype))
    if slots is None:
        return part if total is None else total.add_(part)
    total = part.new_zeros(like.shape) if total is None else total
    return total.index_add_(2, slots.to(part.device), part)


@dataclass(frozen=True, eq=False)
class Exchange(ABC):
    """One rank's side of a call; a `Runner` for the attention operator."""

    job: Job
    ranks: Ranks
    layout: Layout

    @property
    def binding(self) -> Binding:
        return self.job.binding

    @property
    def inputs(self) -> tuple[Table, ...]:
        return self.job.inputs

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Rows: ...

    @abstractmethod
    def backward(self, q: Tensor, k: Tensor, v: Tensor, up: Upstream) -> Grads: ...

    def with_global_peak(self, rows: Rows) -> Rows:
        if not self.job.problem.wants_peak:
            return rows
        assert rows.peak is not None
        peak = self.ranks.all_gather(rows.peak.amax((0, 2))[None]).amax(0)
        return rows._replace(peak=peak[:, None].expand_as(rows.peak))


class _KeyExchange(Exchange):
    """Runs pieces, which share a softmax. The sinks join it once, at the end."""

    def piece(self, rows: Tensor | None, keys: Tensor) -> Piece | None:
        return Piece.of(self.job.problem.mask, self.layout.positions[self.ranks.rank], rows, keys)

    def _job(self, piece: Piece, alone: bool) -> Job:
        job = self.job
        blocks = job.blocks and job.blocks.among(piece.queries, piece.keys)
        problem = job.problem.moved(piece.moves, piece.mask)
        return replace(job, problem=problem, blocks=blocks, sinks=job.sinks if alone else None)

    def attend(
        self, total: Rows | None, piece: Piece | None, q: Tensor, k: Tensor, v: Tensor, alone: bool
    ) -> Rows | None:
        """`total` with one more piece in it. A piece that is `alone` has all its queries' keys."""
        if piece is None:
            return total
        rows = self._job(piece, alone).forward(_at(q, piece.rows), k, v)
        if piece.rows is None:
            return rows if total is None else merge(total, rows)
        if total is None:
            total = self.nothing(q, v)
        else:
            rows = merge(total.map(lambda x: _at(x, piece.rows)), rows)
        total = total.map(lambda x: x.to(compute_dtype(x.dtype)))
        for whole, part in zip(total, rows, strict=True):
            if whole is not None and part is not None:
                whole.index_copy_(2, piece.rows.to(q.device), part.to(whole.dtype))
        return total

    def nothing(self, q: Tensor, v: Tensor) -> Rows:
        lse = q.new_full(q.shape[:3], -math.inf, dtype=compute_dtype(q.dtype))
        peak = lse.clone() if self.job.problem.wants_peak else None
        return Rows(q.new_zeros(*q.shape[:3], v.shape[3]), lse, peak)

    def finish(self, rows: Rows | None, q: Tensor, v: Tensor) -> Rows:
        rows = rows or self.nothing(q, v)
        return self.with_global_peak(rows._replace(out=rows.out.to(q.dtype)))

    def differentiate(
        self,
        piece: Piece | None,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        up: Upstream,
        sums: _Sums,
        alone: bool,
    ) -> tuple[Tensor, Tensor]:
        """Add to the gradients of q and the tables, and return those of these keys and values."""
        if piece is None:
            return torch.zeros_like(k), torch.zeros_like(v)
        up = up.map(lambda x: _at(x, piece.rows))
        grads = self._job(piece, alone).backward(_at(q, piece.rows), k, v, up)
        sums.q = _add(sums.q, q, grads.q, piece.rows)
        add_tables(sums.tables, grads.tables)
        return grads.k, grads.v


class _Sums:
    def __init__(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        self.likes = q, k, v
        self.q: Tensor | None = None
        self.k: Tensor | None = None
        self.v: Tensor | None = None
        self.tables: dict[Table, Tensor] = {}

    def add_keys(self, dk: Tensor, dv: Tensor, slots: Tensor | None) -> None:
        self.k, self.v = (
            _add(self.k, self.likes[1], dk, slots),
            _add(self.v, self.likes[2], dv, slots),
        )

    def result(self) -> Grads:
        sums = zip((self.q, self.k, self.v), self.likes, strict=True)
        dq, dk, dv = (torch.zeros_like(x) if g is None else g.to(x.dtype) for g, x in sums)
        return Grads(dq, dk, dv, self.tables)


class AllGather(_KeyExchange):
    def _piece(self) -> Piece | None:
        mask, rank = self.job.problem.mask, self.ranks.rank
        key = ("all keys", self.layout.digest, rank)
        return mask.memo(
            key,
            lambda: self.piece(self.layout.filled(rank), torch.arange(mask.shape[3], device="cpu")),
        )

    def _whole(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return _unpack(self.ranks.whole(_pack(k, v), self.layout), k.shape[3])

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Rows:
        return self.finish(
            self.attend(None, self._piece(), q, *self._whole(k, v), alone=True), q, v
        )

    def backward(self, q: Tensor, k: Tensor, v: Tensor, up: Upstream) -> Grads:
        sums = _Sums(q, k, v)
        grads = self.differentiate(self._piece(), q, *self._whole(k, v), up, sums, alone=True)
        summed = self.ranks.own_sum(_pack(*grads).to(compute_dtype(k.dtype)), self.layout)
        sums.add_keys(*_unpack(summed, k.shape[3]), None)
        return sums.result()


@dataclass(frozen=True, eq=False)
class _Needed(_KeyExchange):
    routes: Routes

    def memo_key(self, name: str) -> tuple[object, ...]:
        return name, self.layout.digest, self.ranks.rank

    def fetch(self, k: Tensor, v: Tensor, transfer: Transfer) -> Pending:
        return self.ranks.start_all_to_all(
            _pack(k, v, transfer.slots), transfer.sent, transfer.received
        )

    def give_back(self, dk: Tensor, dv: Tensor, transfer: Transfer) -> Pending:
        return self.ranks.start_all_to_all(_pack(dk, dv), transfer.received, transfer.sent)


class Staged(_Needed):
    """Each stage's keys travel while the stage before is computed, so two are held at most.

    Backward fetches them again rather than keeping them.
    """

    def _stages(self) -> list[tuple[Transfer, Piece | None]]:
        def make() -> list[tuple[Transfer, Piece | None]]:
            transfers = [self.routes.transfer(self.ranks.rank, d) for d in self.routes.stages]
            return [(t, self.piece(t.rows, t.keys)) for t in transfers]

        return self.job.problem.mask.memo(self.memo_key("stages"), make)

    def _local(self, parts: int) -> list[tuple[Tensor | None, Piece | None]]:
        """The rank's own keys in that many parts: their slots, and the piece that reads them."""

        def make() -> list[tuple[Tensor | None, Piece | None]]:
            filled, shard = (
                self.layout.filled(self.ranks.rank),
                self.layout.positions[self.ranks.rank],
            )
            if parts == 1:
                return [(filled, self.piece(filled, self.layout.tokens(self.ranks.rank)))]
            slots = torch.arange(len(shard), device="cpu") if filled is None else filled
            halves = slots.tensor_split([len(slots) // (2 * TILE) * TILE])
            return [(half, self.piece(filled, shard[half])) for half in halves]

        return self.job.problem.mask.memo(self.memo_key(f"local in {parts}"), make)

    def _arrivals(
        self, k: Tensor, v: Tensor
    ) -> Iterator[tuple[Transfer, Piece | None, Tensor, Tensor]]:
        """Starts the first transfer at once, and each next one before yielding the last."""
        stages = self._stages()
        pending = [self.fetch(k, v, transfer) for transfer, _ in stages[:1]]

        def arrive() -> Iterator[tuple[Transfer, Piece | None, Tensor, Tensor]]:
            for n, stage in enumerate(stages):
                packed = pending.pop().wait()
                pending.extend(self.fetch(k, v, transfer) for transfer, _ in stages[n + 1 : n + 2])
                yield *stage, *_unpack(packed, k.shape[3])

        return arrive()

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Rows:
        arrivals = self._arrivals(k, v)
        ((slots, piece),) = self._local(1)
        rows = self.attend(None, piece, q, _at(k, slots), _at(v, slots), alone=False)
        for _, piece, keys, values in arrivals:
            rows = self.attend(rows, piece, q, keys, values, alone=False)
        return self.finish(rows and self.job.with_sinks(rows), q, v)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, up: Upstream) -> Grads:
        sums, arrivals = _Sums(q, k, v), self._arrivals(k, v)
        returning: list[tuple[Pending, Transfer]] = []

        def local(slots: Tensor | None, piece: Piece | None) -> None:
            grads = self.differentiate(
                piece, q, _at(k, slots), _at(v, slots), up, sums, alone=False
            )
            sums.add_keys(*grads, slots)

        def collect() -> None:
            while returning:
                pending, transfer = returning.pop()
                sums.add_keys(*_unpack(pending.wait(), k.shape[3]), transfer.slots)

        # Half the local work hides the first fetch, and half the last gradients' way home. That
        # is worth a second kernel call only if much travels.
        is_busy = self.routes.traffic.sum(1).max() * 8 > self.layout.slots
        first, *last = self._local(2 if is_busy else 1)
        local(*first)
        for transfer, piece, keys, values in arrivals:
            grads = self.differentiate(piece, q, keys, values, up, sums, alone=False)
            collect()
            returning.append((self.give_back(*grads, transfer), transfer))
        for part in last:
            local(*part)
        collect()
        add_tables(sums.tables, self.job.sink_grads(up))
        return sums.result()


class AtOnce(_Needed):
    """The needed keys in one transfer and one call, for moba and the reference backend."""

    def _plan(self) -> tuple[Transfer, Piece | None]:
        def make() -> tuple[Transfer, Piece | None]:
            rank = self.ranks.rank
            transfer = self.routes.transfer(rank, list(range(1, self.ranks.size)))
            keys = torch.cat([self.layout.tokens(rank), transfer.keys])
            return transfer, self.piece(self.layout.filled(rank), keys)

        return self.job.problem.mask.memo(self.memo_key("at once"), make)

    def _keys(self, k: Tensor, v: Tensor, transfer: Transfer) -> tuple[Tensor, Tensor]:
        own = _pack(k, v, self.layout.filled(self.ranks.rank))
        return _unpack(torch.cat([own, self.fetch(k, v, transfer).wait()]), k.shape[3])

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Rows:
        transfer, piece = self._plan()
        return self.finish(
            self.attend(None, piece, q, *self._keys(k, v, transfer), alone=True), q, v
        )

    def backward(self, q: Tensor, k: Tensor, v: Tensor, up: Upstream) -> Grads:
        (transfer, piece), sums = self._plan(), _Sums(q, k, v)
        dk, dv = self.differentiate(piece, q, *self._keys(k, v, transfer), up, sums, alone=True)
        own = dk.shape[2] - len(transfer.keys)
        pending = self.give_back(dk[:, :, own:], dv[:, :, own:], transfer)
        sums.add_keys(dk[:, :, :own], dv[:, :, :own], self.layout.filled(self.ranks.rank))
        sums.add_keys(*_unpack(pending.wait(), k.shape[3]), transfer.slots)
        return sums.result()
