"""The balanced layout: deal chunks of tokens to ranks, then swap them to cut traffic.

Sums here are of whole numbers, which floating point adds exactly in any order, so every rank
reaches the same layout.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from flexattn_zoo.parallel.layouts import Layout, zigzag
from flexattn_zoo.planning.tiles import TILE, Tiles, covered, tile_count

CHUNKS_PER_RANK = 16
CELLS = 256  # into how many parts the keys are cut, to tell what a chunk needs
TRANSFER_COST = 2.0  # receiving one tile of keys, in tiles of attention
TOLERANCE = 1.027  # the search leaves a rank alone while it is this close to the mean
OVERLOAD_COST = 1.0
TABU = 3  # how many swaps a chunk sits out after it moved


def balanced(tables: Sequence[Tiles], seq_len: int, world_size: int) -> Layout:
    """One layout for all of `tables`, which are the tiles of a model's layers."""
    per_rank = tile_count(-(-seq_len // world_size))
    if per_rank < 2 or world_size == 1:
        return zigzag(seq_len, world_size)
    chunks = _Chunks(tables, per_rank, world_size)
    starts = [chunks.contiguous(), chunks.zigzag(), chunks.greedy()]
    # Swaps lead furthest from a start with little traffic; many ranks leave time for one only.
    promising = starts[:2] if world_size <= 16 else [min(starts, key=chunks.cost)]
    owners = min([*starts, *map(chunks.improved, promising)], key=chunks.cost)
    return Layout.from_owners(np.repeat(owners, chunks.sizes * TILE)[:seq_len], world_size)


class _Chunks:
    """Every rank gets the same number of chunks of each size, so shards are equally long."""

    def __init__(self, tables: Sequence[Tiles], per_rank: int, world_size: int) -> None:
        self.ranks, self.each = world_size, min(CHUNKS_PER_RANK, per_rank // 2 * 2)
        self.sizes = np.tile(np.diff(np.arange(self.each + 1) * per_rank // self.each), world_size)
        count = len(self.sizes)
        chunk_of = np.repeat(np.arange(count), self.sizes)
        cell = max(min(len(chunk_of) // CELLS, per_rank // self.each), 1)
        work, needs = [], []
        for tiles in tables:
            rows, own = chunk_of[tiles.row % tiles.shape[2]], np.arange(len(chunk_of))
            lanes = tiles.shape[0] * tiles.shape[1]
            work.append(np.bincount(rows, tiles.stop - tiles.start, count) / lanes)
            # With its own keys counted as needed, a rank's traffic is the union less a constant.
            spans = (rows, chunk_of), (tiles.start, own), (tiles.stop, own + 1)
            who, start, stop = map(np.concatenate, spans)
            shape = count, -(-len(chunk_of) // cell)
            needs.append(covered(shape, who, start // cell, -(-stop // cell)))
        self.work = np.ceil(work)  # [tables, chunks]
        self.needs = np.concatenate(needs, 1).astype(np.float32)  # [chunks, cells]
        self.transfer = TRANSFER_COST * cell
        self.limit = np.ceil(TOLERANCE * self.work.sum(1) / world_size)

    def contiguous(self) -> np.ndarray:
        return np.arange(len(self.sizes)) // self.each

    def zigzag(self) -> np.ndarray:
        half = np.arange(len(self.sizes)) // (self.each // 2)
        return np.minimum(half, 2 * self.ranks - 1 - half)

    def greedy(self) -> np.ndarray:
        """The heaviest chunk goes to the least loaded rank with room for it."""
        work, loads, owners = self.work.sum(0), np.zeros(self.ranks), self.contiguous()
        room = {size: np.bincount(owners[self.sizes == size]) for size in set(self.sizes)}
        for chunk in np.argsort(-work, kind="stable"):
            rank = owners[chunk] = np.where(room[self.sizes[chunk]] > 0, loads, np.inf).argmin()
            room[self.sizes[chunk]][rank] -= 1
            loads[rank] += work[chunk]
        return owners

    def _totals(self, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each rank's work, `[tables, ranks]`, and how many of its chunks need each cell."""
        order = np.argsort(owners, kind="stable").reshape(self.ranks, self.each)
        return self.work[:, order].sum(2), self.needs[order].sum(1)

    def _cost(self, loads: np.ndarray, readers: np.ndarray) -> float:
        """A step's time: the busiest rank's work, and the mean transfer."""
        busiest = loads.max(1)
        overload = OVERLOAD_COST * np.maximum(busiest - self.limit, 0).sum()
        return busiest.sum() + overload + self.transfer * np.count_nonzero(readers) / self.ranks

    def cost(self, owners: np.ndarray) -> float:
        return self._cost(*self._totals(owners))

    def improved(self, owners: np.ndarray) -> np.ndarray:
        """Make the best swap again and again, even a harmful one, and keep the best layout met."""
        owners, needs, by_cell = owners.copy(), self.needs, self.needs.T.copy()
        loads, readers = self._totals(owners)
        best, least = owners.copy(), self._cost(loads, readers)
        # change[a, b]: what the cost of a's rank grows by if b takes a's place.
        change, total = np.zeros((2, len(owners), len(owners)), dtype=np.float32)
        unequal = np.where(self.sizes[:, None] == self.sizes, 0, np.inf)
        stale, patience, since_best = list(range(self.ranks)), 16 + self.ranks // 2, 0
        resting: list[int] = []
        for _ in range(8 * self.ranks):
            members = [np.flatnonzero(owners == rank) for rank in stale]
            for rank, mine in zip(stale, members, strict=True):
                alone = needs[mine] * (readers[rank] == 1)
                cells = (alone + (readers[rank] == 0)) @ by_cell - alone.sum(1)[:, None]
                over = (loads[:, rank] - self.limit)[:, None, None]
                after = over - self.work[:, mine, None] + self.work[:, None, :]
                overload = (np.maximum(after, 0) - np.maximum(over, 0)).sum(0)
                change[mine] = self.transfer * cells + OVERLOAD_COST * overload + unequal[mine]
                change[mine[:, None], mine] = np.inf
            fresh = np.concatenate([*members, np.array(resting, dtype=int)])
            total[fresh] = change[fresh] + change[:, fresh].T
            total[:, fresh] = total[fresh].T
            resting = resting[: 2 * TABU]
            total[resting], total[:, resting] = np.inf, np.inf
            a, b = divmod(int(total.argmin()), len(total))
            if total[a, b] == np.inf or since_best > patience:
                break
            stale = [owners[a], owners[b]]
            for rank, leaving, joining in ((owners[a], a, b), (owners[b], b, a)):
                loads[:, rank] += self.work[:, joining] - self.work[:, leaving]
                readers[rank] += needs[joining] - needs[leaving]
                owners[joining] = rank
            resting, since_best = [a, b, *resting], since_best + 1
            if (cost := self._cost(loads, readers)) < least:
                best, least, since_best = owners.copy(), cost, 0
        return best
