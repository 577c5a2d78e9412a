"""Find a mask's tiles without visiting every pair.

Regions that interval arithmetic cannot call empty or full are split, down to single tiles. There,
two sample points that differ prove a tile partial, and what is still undecided is evaluated.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from flexattn_zoo.formula.expr import Expr
from flexattn_zoo.planning.regions import Regions, Sampler
from flexattn_zoo.planning.tiles import TILE, Tiles, counting, tile_count

SPLIT = 4
REGIONS_PER_BATCH = 1 << 16
# The corners, then points spaced unevenly, so that no short period hides from them, then all.
SAMPLES = (
    np.array([0, TILE - 1]),
    np.array([0, 1, 3, 10, 23, 38, 52, 69, 85, 100, 114, TILE - 1]),
    np.arange(TILE),
)


def table_shape(mask: Expr, shape: Sequence[int]) -> tuple[int, int, int, int]:
    """`shape`, with 1 for the batch and the heads unless the mask reads them."""
    batch, heads, q_len, kv_len = shape
    return batch if "b" in mask.reads else 1, heads if "h" in mask.reads else 1, q_len, kv_len


@torch.no_grad()
def find_tiles(mask: Expr, shape: Sequence[int]) -> Tiles:
    """The tiles that `create_block_mask` would find. As there, a ragged tile is never full."""
    batch, heads, q_len, kv_len = shape = table_shape(mask, shape)
    sampler = Sampler(mask, shape)
    q_tiles, k_tiles = tile_count(q_len), tile_count(kv_len)
    runs: list[tuple[np.ndarray, ...]] = []

    def record(regions: Regions, size: int, full: bool) -> None:
        heights = np.minimum(size, q_tiles - regions.i * size)
        i = counting(regions.i * size, heights)
        row = np.repeat((regions.b * heads + regions.h) * q_tiles, heights) + i
        start = np.repeat(regions.j * size, heights)
        stop = np.minimum(start + size, k_tiles)
        whole = np.where(full & (i < q_len // TILE), np.minimum(stop, kv_len // TILE), start)
        for begin, end, kind in ((start, whole, True), (whole, stop, False)):
            kept = begin < end
            runs.append((row[kept], begin[kept], end[kept], np.full(kept.sum(), kind)))

    def decide(regions: Regions, size: int) -> None:
        full, empty = sampler.bounds(regions, size)
        record(regions.where(full), size, full=True)
        regions = regions.where(~(full | empty))
        if size > 1:
            step = REGIONS_PER_BATCH // SPLIT**2
            for first in range(0, len(regions.i), step):
                parts = _split(regions.where(slice(first, first + step)))
                inside = (parts.i * size < q_tiles * SPLIT) & (parts.j * size < k_tiles * SPLIT)
                decide(parts.where(inside), size // SPLIT)
            return
        for offsets in SAMPLES:
            if len(regions.i):
                seen = sampler.count(regions, offsets)
                mixed = (seen > 0) & (seen < len(offsets) ** 2)
                record(regions.where(mixed), 1, full=False)
                if len(offsets) == TILE:
                    record(regions.where(seen == TILE**2), 1, full=True)
                regions = regions.where(~mixed)

    size = 1
    while -(-q_tiles // size) * -(-k_tiles // size) > 1024:
        size *= SPLIT
    top = np.indices((batch, heads, -(-q_tiles // size), -(-k_tiles // size))).reshape(4, -1)
    decide(Regions(*top), size)
    return Tiles.merged(
        (batch, heads, q_tiles, k_tiles), *map(np.concatenate, zip(*runs, strict=True))
    )


def _split(regions: Regions) -> Regions:
    b, h, i, j = (np.repeat(column, SPLIT**2) for column in regions)
    part = np.arange(len(i)) % SPLIT**2
    return Regions(b, h, i * SPLIT + part // SPLIT, j * SPLIT + part % SPLIT)


def tile_regions(tiles: Tiles, rows: np.ndarray, columns: np.ndarray) -> Regions:
    return Regions(*np.unravel_index(rows, tiles.shape[:3]), columns)  # type: ignore[call-arg]


def visible_pairs(mask: Expr, shape: Sequence[int], tiles: Tiles) -> int:
    """How many (b, h, q, k) of `shape` are visible."""
    small = table_shape(mask, shape)
    partial = tile_regions(tiles, *tiles.listed(full=False))
    pairs, done, offsets = (tiles.count - tiles.partial_count) * TILE**2, 0, np.arange(TILE)
    for visible in Sampler(mask, small).visible(partial):
        batch = partial.where(slice(done, done + len(visible)))
        rows = batch.i[:, None] * TILE + offsets < shape[2]
        columns = batch.j[:, None] * TILE + offsets < shape[3]
        pairs += int(np.count_nonzero(visible.numpy() & rows[:, :, None] & columns[:, None, :]))
        done += len(visible)
    return pairs * (shape[0] // small[0]) * (shape[1] // small[1])
