"""The balanced layout: deal chunks of tokens to ranks, then swap them to cut traffic.

It starts from the contiguous, the zigzag and a greedy assignment, and swaps while that lowers the
busiest rank's work plus the mean transfer.

Sums here are of whole numbers, which floating point adds exactly in any order, so every rank
reaches the same layout.
"""

import math
from collections.abc import Sequence
from itertools import combinations, compress

import numpy as np
import torch

from flexattn_zoo.formula.evaluate import evaluate, grid
from flexattn_zoo.parallel.layouts import Layout, zigzag
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.tiles import TILE, Tiles, covered, tile_count

CHUNKS_PER_RANK = 16
CELLS = 256  # into how many parts the keys are cut, to tell what a chunk needs
TRANSFER_COST = 2.0  # receiving one tile of keys, in tiles of attention
TOLERANCE = 1.027  # the search leaves a rank alone while it is this close to the mean
NEAR_TIE = 1.0025  # which goes to the layout that the swaps found, since it has less traffic
ROUNDS = 20  # of swaps, at most, and one more for every 8 ranks
PATIENCE = 8  # how many rounds in a row may find nothing better
HARMLESS = 2  # a round's later swaps may each add this many cells of traffic
MOST_PAIRS = 1 << 20  # that are evaluated for a short sequence


def balanced(masks: Sequence[Mask], world_size: int, holds_keys: bool = True) -> Layout:
    """One layout for the queries of all `masks`, which are a model's layers.

    If it `holds_keys`, a chunk of queries brings the keys at its own positions.
    """
    seq_len = masks[0].shape[2]
    if seq_len <= world_size or world_size == 1:
        return zigzag(seq_len, world_size)
    per_rank = -(-seq_len // world_size)
    if per_rank > TILE:
        size, per_rank, tables = TILE, tile_count(per_rank), [mask.tiles for mask in masks]
    else:  # whole tiles would leave nothing to deal
        size, tables = 1, [_pairs(mask) for mask in masks]
    chunks = _Chunks(tables, per_rank, world_size, holds_keys)
    half = np.arange(len(chunks.sizes)) // (chunks.each // 2)
    dealt = half // 2, np.minimum(half, half[::-1]), chunks.greedy()  # contiguous, zigzag, greedy
    starts, cost = [owners.argsort(kind="stable") for owners in dealt], lambda x: chunks.rate(x)[0]
    # Swaps lead furthest from a start with little traffic; more ranks leave time for one only.
    promising = starts[: 1 + (world_size <= 4)] if world_size <= 16 else [min(starts, key=cost)]
    swapped = min(map(chunks.improved, promising), key=cost)
    order = min([swapped, *starts], key=lambda x: cost(x) * (1 if x is swapped else NEAR_TIE))
    tiles = (order.argsort() // chunks.each).repeat(chunks.sizes).argsort(kind="stable")
    positions = (tiles[:, None] * size + np.arange(size)).reshape(world_size, -1)
    positions[positions >= seq_len] = -1
    return Layout(torch.from_numpy(positions[:, : (positions >= 0).any(0).sum()]).contiguous())


def _pairs(mask: Mask) -> Tiles:
    """Tiles of one pair each. Where those are too many, every few keys count as their first."""
    step, indices = -(-math.prod(mask.shape) // MOST_PAIRS), grid(mask.shape, torch.device("cpu"))
    keys = indices["k"] = indices["k"][..., ::step]
    visible = evaluate(mask.expr, indices).expand(*mask.shape[:3], keys.numel()).flatten(0, 2)
    row, edge = np.diff(visible.numpy(), prepend=False, append=False).nonzero()
    start, stop = (edge * step).clip(max=mask.shape[3]).reshape(-1, 2).T
    return Tiles(mask.shape, row[::2], start, stop, np.ones(len(start), dtype=bool))


class _Chunks:
    """Every rank gets as many chunks of each size. An `order` lists them, rank after rank."""

    def __init__(
        self, tables: Sequence[Tiles], per_rank: int, world_size: int, holds_keys: bool
    ) -> None:
        self.ranks, self.each = world_size, min(CHUNKS_PER_RANK, per_rank // 2 * 2)
        self.sizes = np.tile(np.diff(np.arange(self.each + 1) * per_rank // self.each), world_size)
        chunk_of = np.arange(count := len(self.sizes)).repeat(self.sizes)
        keys = len(chunk_of) if holds_keys else tables[0].shape[3]
        cell = max(min(keys // CELLS, keys // count), 1)
        work, needs, own = [], [], np.arange(keys if holds_keys else 0)
        for tiles in tables:
            rows, lanes = chunk_of[tiles.row % tiles.shape[2]], tiles.shape[0] * tiles.shape[1]
            work.append(np.bincount(rows, tiles.stop - tiles.start, count) / lanes)
            # With its own keys counted as needed, a rank's traffic is the union less a constant.
            spans = (rows, chunk_of[own]), (tiles.start, own), (tiles.stop, own + 1)
            who, start, stop = map(np.concatenate, spans)
            shape = count, -(-keys // cell)
            needs.append(covered(shape, who, start // cell, -(-stop // cell)))
        self.work, cells = np.ceil(work), np.concatenate(needs, 1)  # [tables, chunks]
        self.ones = np.ones((1, self.each), dtype=np.float32)  # a product is the quickest sum
        self.limit = np.ceil(TOLERANCE * self.work.sum(1) / world_size)
        # Neighbours that the same chunks need count as one wider cell.
        kept = np.flatnonzero(np.append(True, (cells[:, 1:] != cells[:, :-1]).any(0)))
        self.needs, self.transfer = cells.take(kept, 1).astype(np.float32), TRANSFER_COST * cell
        self.prices = (self.transfer * np.diff(kept, append=cells.shape[1])).astype(np.float32)

    def greedy(self) -> np.ndarray:
        """Each chunk's rank: the heaviest goes to the least loaded rank with room for it."""
        work, sizes, owners = self.work.sum(0).tolist(), self.sizes.tolist(), self.sizes.copy()
        room = {size: [sizes[: self.each].count(size)] * self.ranks for size in set(sizes)}
        loads = [0.0] * self.ranks
        for chunk in sorted(range(len(work)), key=work.__getitem__, reverse=True):
            rank = min(compress(range(self.ranks), room[sizes[chunk]]), key=loads.__getitem__)
            owners[chunk], loads[rank] = rank, loads[rank] + work[chunk]
            room[sizes[chunk]][rank] -= 1
        return owners

    def rate(self, order: np.ndarray) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
        """A step's time; then by rank the chunks' needs, each cell's readers, and the work."""
        needs = self.needs.take(order.reshape(self.ranks, -1), 0)
        readers = self.ones @ needs
        loads = self.work.take(order.reshape(self.ranks, -1), 1).sum(2)
        # The mean transfer, and the busiest rank's work, which counts twice beyond the limit.
        cost = sum(np.sign(readers[:, 0]).dot(self.prices).tolist()) / self.ranks
        busiest = zip(map(max, loads.tolist()), self.limit.tolist(), strict=True)
        return cost + sum(max(x, 2 * x - limit) for x, limit in busiest), needs, readers, loads

    def improved(self, order: np.ndarray) -> np.ndarray:
        """In each round, pairs of ranks make their best swap, even a harmful one; keep the best."""
        ranks, each, priced = self.ranks, self.each, self.needs * self.prices
        order, best, least, found, resting = order.copy(), order, np.inf, 0, list[int]()
        left, right = np.transpose(pairs := list(combinations(range(ranks), 2)))
        unequal = np.where(self.sizes[order, None] == self.sizes[order], 0, np.float32(np.inf))
        for turn in range(ROUNDS + ranks // 8):
            cost, needs, readers, loads = self.rate(order)
            if cost < least:
                best, least, found = order.copy(), cost, turn
            elif turn - found >= PATIENCE:
                break
            # change[a, b]: what the cost of b's rank grows by if a takes b's place.
            lacking = (readers == needs).astype(np.float32).reshape(len(order), -1)
            change, work = priced.take(order, 0) @ lacking.T, self.work.take(order, 1)
            room = work + (self.limit[:, None] - loads).repeat(each, 1)
            for joining, free in np.array([work, room], dtype=np.float32).swapaxes(0, 1):
                change += np.maximum(joining[:, None], free)
            change += unequal - change.diagonal().copy()
            change[resting] = np.inf
            blocks = change.reshape(ranks, each, ranks, each)
            total = blocks[left, :, right] + blocks[right, :, left].swapaxes(1, 2)
            costs, idle, resting = total.min((1, 2)), [True] * ranks, []
            worth = np.count_nonzero(costs <= HARMLESS * self.transfer) or int(costs.min() < np.inf)
            for pair in costs.argsort(kind="stable")[:worth].tolist():
                if idle[r := pairs[pair][0]] and idle[s := pairs[pair][1]]:
                    i, j = divmod(int(total[pair].argmin()), each)
                    resting += (a := r * each + i), (b := s * each + j)
                    order[a], order[b], idle[r], idle[s] = order[b], order[a], False, False
        return best
