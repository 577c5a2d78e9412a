"""One head's attention matrix as arrays small enough to draw. Nothing here knows of matplotlib."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo.formula.evaluate import evaluate
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.observing.weights import normalised
from flexattn_zoo.planning.clauses import Clause, Traced
from flexattn_zoo.planning.context import Context, whole_number
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.program import Program, bind, bind_mask
from flexattn_zoo.planning.tiles import TILE, Tiles
from flexattn_zoo.runtime import moba
from flexattn_zoo.runtime.arguments import shape_of

EXACT_PAIRS = 1 << 26  # a larger part of a mask is drawn from its tiles
PAIRS_PER_STRIP = 1 << 21
PROBED_QUERIES, PROBED_KEYS = 16, 1 << 14


@dataclass(frozen=True, eq=False)
class Scene:
    """The chosen `queries` against the chosen `keys`, in one batch row and head."""

    text: str
    parts: Sequence[Clause | Traced]
    context: Context
    row: int
    head: int
    queries: Sequence[int]
    keys: range
    qk: tuple[Tensor, Tensor] | None = None  # [batch, heads, tokens, dim] each
    scale: float | None = None
    sampled: Sequence[str] = ()  # the data that is made up
    stirred: Sequence[str] = ()  # the parameters that are

    def has(self, kind: str) -> bool:
        return any(part.kind == kind for part in self.parts)

    def at_head(self, head: int) -> Scene:
        heads = self.context.heads
        return replace(self, head=whole_number(f"head, with heads={heads},", head, 0, heads - 1))

    def distinct_heads(self) -> dict[int, int]:
        """The first head with each pattern, and the pairs it sees in a sample of the queries."""
        queries, keys = _sample(self.queries, PROBED_QUERIES), _sample(self.keys, PROBED_KEYS)
        found: dict[bytes, tuple[int, int]] = {}
        for head in range(self.context.heads if "h" in self.mask.expr.reads else 1):
            indices = self._indices(queries, keys) | {"h": torch.tensor([[head]])}
            visible = evaluate(self.mask.expr, indices).expand(len(queries), len(keys))
            found.setdefault(visible.numpy().tobytes(), (head, int(visible.sum())))
        return dict(found.values())

    @cached_property
    def mask(self) -> Mask:
        return bind_mask(self.parts, self.context)

    @cached_property
    def program(self) -> Program:
        return bind(self.parts, self.context, self.mask)

    @property
    def score_reads_positions(self) -> bool:
        return self.program.score is not None and bool(self.program.score.reads & {"q", "k"})

    @property
    def offset(self) -> int:
        """The first query's position among the keys."""
        offsets = self.context.q_offset
        return 0 if offsets is None else int(offsets[self.row] if offsets.ndim else offsets)

    @property
    def is_exact(self) -> bool:
        """Whether `visibility` looks at every pair."""
        is_small = len(self.queries) * len(self.keys) <= EXACT_PAIRS
        return is_small or not isinstance(self.queries, range)

    def visibility(self, height: int, width: int) -> np.ndarray:
        """The share of each pixel's pairs that is visible. From tiles, a partial one is half."""
        if not self.is_exact:
            partial, full = self.tile_shares(height, width)
            return partial / 2 + full
        keys = _tensor(self.keys)
        row_bins, key_bins = _bins(len(self.queries), height), _bins(len(keys), width)
        areas = row_bins.bincount()[:, None] * key_bins.bincount()
        seen = torch.zeros(areas.shape)
        for rows in _strips(len(self.queries), len(keys)):
            visible = self._visible(_tensor(self.queries[rows]), keys).float()
            by_key = torch.zeros(len(visible), seen.shape[1]).index_add_(1, key_bins, visible)
            seen.index_add_(0, row_bins[rows], by_key)
        return (seen / areas).numpy()

    def density(self, shares: np.ndarray) -> float:
        """The share of all pairs that is visible, from what `visibility` returned."""
        counts = len(self.queries), len(self.keys)
        heights, widths = (_bins(*n).bincount() for n in zip(counts, shares.shape, strict=True))
        return float(np.average(shares, weights=heights[:, None] * widths))

    def tile_shares(self, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
        """The share of each pixel's tiles that is partial, and the share that is full."""
        if not isinstance(self.queries, range):
            raise ValueError("tiles are drawn for a range of queries, not for a list")
        tiles = self.mask.tiles
        batch, heads, q_tiles, _ = tiles.shape
        first = (self.row % batch * heads + self.head % heads) * q_tiles
        rows, columns = tiles_of(self.queries), tiles_of(self.keys)
        rows = range(first + rows.start, first + rows.stop)
        return tuple(_coverage(tiles, full, rows, columns, height, width) for full in (False, True))  # type: ignore[return-value]

    def change(self, score: float, height: int, width: int) -> np.ndarray:
        """What is added to a score of `score`, at evenly spaced pairs; NaN where hidden."""
        queries, keys = _sample(self.queries, height), _sample(self.keys, width)
        scores = torch.full((len(queries), len(keys)), score, dtype=torch.float64)
        visible = self._visible(queries, keys)
        if self.program.score is not None:
            scores = evaluate(self.program.score, self._indices(queries, keys) | {"score": scores})
        return (scores - score).where(visible, math.nan).numpy()

    def curve(self, scores: Tensor) -> np.ndarray:
        """The new value of each score, for a change that reads no position."""
        assert self.program.score is not None
        indices = {"b": torch.tensor([self.row]), "h": torch.tensor([self.head]), "score": scores}
        return evaluate(self.program.score, indices).expand_as(scores).numpy()

    def weights(self, height: int, width: int) -> np.ndarray:
        """Attention weights of evenly spaced queries; a pixel holds the largest of its keys."""
        assert self.qk is not None
        q, k = (x.double() for x in self._own_qk())
        scale = q.shape[1] ** -0.5 if self.scale is None else self.scale
        sampled, keys = _sample(self.queries, height), torch.arange(len(k))
        key_bins, strips = _bins(len(self.keys), width), []
        for rows in _strips(len(sampled), len(keys)):
            queries = sampled[rows]
            scores = q[queries] @ k.T * scale
            where = self._visible(queries, keys), self._indices(queries, keys)
            weights = normalised(self.program, scores, *where, Slots(q.device)).detach()
            shown = weights[:, self.keys.start : self.keys.stop]
            pooled = shown.new_zeros(len(shown), min(width, len(self.keys)))
            strips.append(pooled.scatter_reduce_(1, key_bins.expand_as(shown), shown, "amax"))
        return torch.cat(strips).numpy()

    def _own_qk(self) -> tuple[Tensor, Tensor]:
        """This row and head's `[tokens, dim]`; random, if only moba's choice needs them."""
        if self.qk is None:
            generator = torch.Generator().manual_seed(0)
            q, k = (torch.randn(n, 16, generator=generator) for n in self.context.shape[2:])
            return q, k
        q, k = self.qk
        kv_head = self.head // (q.shape[1] // k.shape[1])
        return q[self.row, self.head].detach().cpu(), k[self.row, kv_head].detach().cpu()

    def _indices(self, queries: Tensor, keys: Tensor) -> dict[str, Tensor]:
        row, head = torch.tensor([[self.row]]), torch.tensor([[self.head]])
        return {"b": row, "h": head, "q": queries[:, None], "k": keys[None]}

    def _visible(self, queries: Tensor, keys: Tensor) -> Tensor:
        visible = evaluate(self.mask.expr, self._indices(queries, keys))
        if self.has("moba"):
            chosen, of_key = self._chosen_blocks
            visible = visible & (chosen[queries, :, None] == of_key[keys]).any(1)
        return visible.expand(len(queries), len(keys))

    @cached_property
    def _chosen_blocks(self) -> tuple[Tensor, Tensor]:
        """Each query's blocks, its own included, and each key's block."""
        lists = self.program.lists
        assert lists is not None and lists.blocks is not None
        q, k = (x.expand(self.context.batch, 1, -1, -1) for x in self._own_qk())
        chosen = moba.choosing(lists, shape_of(q, k, k)).read(q, k, Slots(q.device))
        of_key = torch.from_numpy(lists.blocks.holding(np.arange(k.shape[2])[None]))
        return chosen[self.row, 0], of_key[self.row % len(of_key)]


def tiles_of(tokens: range) -> range:
    return range(tokens.start // TILE, -(-tokens.stop // TILE))


def _tensor(indices: Sequence[int]) -> Tensor:
    is_range = isinstance(indices, range)
    return torch.arange(indices[0], indices[-1] + 1) if is_range else torch.tensor(indices)


def _sample(indices: Sequence[int], most: int) -> Tensor:
    count = min(most, len(indices))
    return _tensor(indices)[(2 * torch.arange(count) + 1) * len(indices) // (2 * count)]


def _bins(count: int, most: int) -> Tensor:
    """The pixel of each of `count` things."""
    return torch.arange(count) * min(most, count) // count


def _strips(queries: int, keys: int) -> Iterator[slice]:
    step = max(1, PAIRS_PER_STRIP // keys)
    return (slice(first, first + step) for first in range(0, queries, step))


def _coverage(
    tiles: Tiles, full: bool, rows: range, columns: range, height: int, width: int
) -> np.ndarray:
    """Straight from the runs, since a table of every tile can be gigabytes."""
    row_bins, bins = _bins(len(rows), height).numpy(), _bins(len(columns), width).numpy()
    heights, widths = np.bincount(row_bins), np.bincount(bins)
    edges, bins = np.append(0, widths.cumsum()), np.append(bins, len(widths))
    kept = (tiles.full == full) & (tiles.row >= rows.start) & (tiles.row < rows.stop)
    line = row_bins[tiles.row[kept] - rows.start]
    # A run is what lies left of its stop, less what lies left of its start.
    ends, rests = np.zeros((2, len(heights), len(edges)))
    for end, sign in ((tiles.stop, 1), (tiles.start, -1)):
        at = np.clip(end[kept] - columns.start, 0, len(columns))
        np.add.at(ends, (line, bins[at]), sign)
        np.add.at(rests, (line, bins[at]), sign * (at - edges[bins[at]]))
    covered = -ends.cumsum(1)[:, :-1] * widths + rests[:, :-1]
    return covered / (heights[:, None] * widths)
