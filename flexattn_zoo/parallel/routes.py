"""Which keys travel from which rank to which, and in what stages."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import Shape
from flexattn_zoo.formula.expr import Expr, K, Q, per_index, substitute
from flexattn_zoo.formula.tables import Table
from flexattn_zoo.parallel.layouts import Layout
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.program import Program
from flexattn_zoo.planning.tiles import TILE, covered, tile_count


@dataclass(frozen=True, eq=False)
class Piece:
    """One kernel call of a rank: some of its queries against some keys."""

    rows: Table | None  # the queries' slots in the shard; None for all of them
    queries: Tensor  # positions
    keys: Tensor
    moves: dict[Expr, Expr]
    mask: Mask

    @staticmethod
    def of(mask: Mask, shard: Tensor, rows: Tensor | None, keys: Tensor) -> Piece | None:
        queries = shard if rows is None else shard.index_select(0, rows)
        if not (len(queries) and len(keys)):
            return None
        moves = {Q: per_index(queries, Q), K: per_index(keys, K)}
        moved = Mask(substitute(mask.expr, moves), (*mask.shape[:2], len(queries), len(keys)))
        # Where the mask has found its tiles already, whole ones can be picked from them.
        at = [queries.numpy()] if keys is queries else [queries.numpy(), keys.numpy()]
        moved.origin = mask, at[0], at[-1]
        if "tiles" in vars(mask) and all(map(_cuts_no_tile, at, mask.shape[2:])):
            moved.tiles = mask.tiles.among(at[0], at[-1]) or moved.tiles
        some = None if rows is None or len(rows) == len(shard) else Table(rows)
        return Piece(some, queries, keys, moves, moved)

    def of_call(self, program: Program, shape: Shape) -> tuple[Program, Shape]:
        """Its part of a whole call."""
        tokens = self.queries.numpy(), self.keys.numpy(), program.mask.shape[3]
        lists = program.lists and program.lists.among(*tokens)
        shape = shape._replace(q_len=len(self.queries), kv_len=len(self.keys), return_lse=True)
        return replace(program.moved(self.moves, self.mask), lists=lists), shape


def _cuts_no_tile(at: np.ndarray, tokens: int) -> bool:
    """Whether `at` lists whole tiles. A ragged one may be padded with its last token."""
    whole = (at[::TILE, None] // TILE * TILE + np.arange(TILE)).ravel()
    whole = whole.clip(max=tokens - 1) if tokens % TILE else whole
    return whole[-1] == at[-1] and (whole[: len(at)] == at).all()


@dataclass(frozen=True, eq=False)
class Transfer:
    """One all-to-all, as one rank sees it."""

    slots: Table  # what it sends, by receiver
    sent: list[int]
    received: list[int]
    keys: Tensor  # the positions that arrive, by sender
    rows: Tensor  # the slots of its queries that read any of them


class _Shards:
    """A layout's distinct shards end to end, each padded to whole tiles."""

    def __init__(self, layout: Layout) -> None:
        positions = layout.positions.numpy()[: 1 if layout.is_whole else None]
        self.per_rank = tile_count(layout.slots)
        order = np.full((len(positions) * self.per_rank, TILE), -1)
        order.reshape(len(positions), -1)[:, : layout.slots] = positions
        self.real, self.flat = order >= 0, torch.from_numpy(order.ravel())
        self.tokens = tokens = self.real.sum(1, dtype=np.uint8).astype(np.int64)  # of each tile
        # Padding poses as a token of its own tile, so it adds no work and no need.
        for tile in np.flatnonzero(tokens < TILE):
            order[tile, ~self.real[tile]] = order[tile].max() if tokens[tile] else order[0].clip(0)

    def slots(self, owners: int | np.ndarray, tiles: np.ndarray) -> Tensor:
        slots = tiles[:, None] * TILE + np.arange(TILE)
        return torch.from_numpy(slots[self.real[owners * self.per_rank + tiles]])


class Routes:
    """The mask's tiles with the tokens in the ranks' order. Keys travel in whole tiles."""

    def __init__(self, mask: Mask, layout: Layout, kv_layout: Layout | None = None) -> None:
        self.mask, self.layout, self.kv_layout = mask, layout, kv_layout or layout
        self.queries = queries = _Shards(layout)
        self.keys = keys = queries if self.kv_layout is layout else _Shards(self.kv_layout)
        tiles = Piece.of(mask, queries.flat, None, keys.flat).mask.tiles  # type: ignore[union-attr]
        runs = np.array([tiles.row % len(queries.tokens), tiles.start, tiles.stop])
        self.row, self.start, self.stop = runs.compress(queries.tokens[runs[0]] > 0, 1)
        reader, before = self.row // queries.per_rank, np.append(0, np.cumsum(keys.tokens > 0))
        ranks, lanes = layout.world_size, tiles.shape[0] * tiles.shape[1]
        self.work = np.bincount(reader, before[self.stop] - before[self.start], ranks) / lanes
        read = covered((ranks, len(keys.tokens)), reader, self.start, self.stop) & (keys.tokens > 0)
        is_own = np.eye(ranks, dtype=bool) | self.kv_layout.is_whole
        self.needs = read.reshape(ranks, -1, keys.per_rank) & ~is_own[:, :, None]
        # [receiver, sender]
        self.traffic = (self.needs * keys.tokens.reshape(-1, keys.per_rank)).sum(2)

    @property
    def longest_shard(self) -> int:
        return max(self.layout.slots, self.kv_layout.slots)

    @cached_property
    def stages(self) -> list[list[int]]:
        """Distances round the ring, grouped so that no stage brings more than a shard's tokens."""
        ranks, stages = np.arange(self.layout.world_size), list[list[int]]()
        load = np.full(len(ranks), np.inf)
        for distance in range(1, len(ranks)):
            if (arriving := self.traffic[ranks, ranks - distance]).any():
                if (load := load + arriving).max() > self.longest_shard:
                    stages, load = [*stages, []], arriving
                stages[-1].append(distance)
        return stages

    def transfer(self, rank: int, distances: list[int]) -> Transfer:
        ranks, per_rank = np.arange(self.layout.world_size), self.queries.per_rank
        is_due = np.bincount(distances, minlength=len(ranks)) > 0
        senders, receivers = is_due[rank - ranks], is_due[ranks - rank]
        sent, received = self.traffic[:, rank] * receivers, self.traffic[rank] * senders
        incoming, outgoing = self.needs[rank] & senders[:, None], self.needs[:, rank][receivers]
        starts = (ranks * self.kv_layout.slots).repeat(received)
        at = starts + self.keys.slots(*incoming.nonzero()).numpy()
        keys = torch.from_numpy(self.kv_layout.positions.numpy().take(at))
        before = np.append(0, incoming.cumsum())
        reading = (self.row // per_rank == rank) & (before[self.stop] > before[self.start])
        rows = self.queries.slots(rank, np.bincount(self.row[reading] % per_rank).nonzero()[0])
        slots = self.keys.slots(rank, outgoing.nonzero()[1])
        return Transfer(Table(slots), sent.tolist(), received.tolist(), keys, rows)
