"""Runs of keys that are pooled, or chosen, as one."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo.formula.tables import Table
from flexattn_zoo.planning.documents import Boundaries


@dataclass(frozen=True, eq=False)
class Blocks:
    """Each array is `[batch or 1, blocks]`. Blocks count on through a row's documents.

    A document's last block may be short, padding is in none, and a row with fewer blocks than the
    others ends in empty ones.
    """

    start: np.ndarray
    stop: np.ndarray
    first: np.ndarray  # the numbers of its document's first and last blocks
    last: np.ndarray
    size: int  # none holds more keys

    @staticmethod
    def of(tokens: int, boundaries: Boundaries | None, size: int) -> Blocks:
        position = np.arange(tokens)[None]
        start, end = 0 * position, np.full_like(position, tokens)
        if boundaries is not None:
            start, end = boundaries.start.numpy(), boundaries.end.numpy()
        begins = ((position - start) % size == 0) & (position < end)
        (row, at), counts = begins.nonzero(), begins.sum(1)
        number = np.arange(len(at)) - (counts.cumsum() - counts)[row]
        shape, start, end = (len(begins), max(counts.max(), 1)), start[row, at], end[row, at]
        found = Blocks(*np.full((2, *shape), tokens), *np.indices((2, *shape))[2], size)  # type: ignore[call-arg]
        found.start[row, number], found.stop[row, number] = at, np.minimum(at + size, end)
        found.first[row, number] = number - (at - start) // size
        found.last[row, number] = number + (end - 1 - at) // size
        return found

    @property
    def count(self) -> int:
        return self.start.shape[1]

    @property
    def floor(self) -> np.ndarray:
        """Where each one's document starts."""
        return np.take_along_axis(self.start, self.first, 1)

    @cached_property
    def offsets(self) -> Table:
        return constant(self.start - self.floor)

    def widened(self, size: int) -> Blocks:
        """Each reaching on to `size` keys, within its document."""
        end = np.take_along_axis(self.stop, self.last, 1)
        stop = np.where(self.start < self.stop, np.minimum(self.start + size, end), self.stop)
        return replace(self, stop=stop, size=size)

    def among(self, keys: np.ndarray, size: int | None = None) -> Blocks:
        """Counted in the keys at these rising positions, `[batch or 1, keys]`."""
        start, stop = (_search(keys, end, "left") for end in (self.start, self.stop))
        return replace(self, start=start, stop=stop, size=size or self.size)

    def holding(self, positions: np.ndarray) -> np.ndarray:
        """The block of each of `[batch or 1, n]` positions, or -1."""
        number = _search(self.start, positions, "right") - 1
        return np.where(positions < np.take_along_axis(self.stop, number, 1), number, -1)

    def windows(self, wanted: np.ndarray, before: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """`[batch or 1, n, before + size]` keys of the wanted blocks, with -1 for those that they
        lack; and where each block is among those. Short documents would waste room on the rest.
        """
        at = (~wanted).argsort(1, kind="stable")[:, : max(wanted.sum(1).max(), 1)]
        ends = self.start, self.floor, self.stop * wanted
        start, floor, stop = (np.take_along_axis(x, at, 1)[..., None] for x in ends)
        keys = start + np.arange(-before, self.size)
        return np.where((keys >= floor) & (keys < stop), keys, -1), (wanted.cumsum(1) - 1).clip(0)

    @cached_property
    def tables(self) -> list[Table]:
        """`start` and `stop`, as kernels read them."""
        return [constant(end.astype(np.int32)) for end in (self.start, self.stop)]

    def members(self, indices: Tensor) -> Tensor:
        """`[batch, ..., n]` blocks as `[batch, ..., n * size]` keys, with -1 for none."""
        at = indices.clamp(0, self.count - 1)
        start, stop = (
            table.at(at.device)
            .expand(len(at), -1)
            .gather(1, at.flatten(1).long())
            .view(*at.shape, 1)
            for table in self.tables
        )
        keys = start + torch.arange(self.size, dtype=torch.int32, device=at.device)
        return keys.masked_fill((keys >= stop) | (at != indices)[..., None], -1).flatten(-2)

    @cached_property
    def digest(self) -> tuple[int, int, bytes]:
        data = np.stack([self.start, self.stop, self.first]).astype(np.int32).data
        return self.size, self.count, hashlib.sha1(data, usedforsecurity=False).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blocks) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)


def constant(values: np.ndarray) -> Table:
    with torch.inference_mode(False):
        return Table(torch.from_numpy(np.array(values, order="C")))


def _search(rows: np.ndarray, values: np.ndarray, side: str) -> np.ndarray:
    count = max(len(rows), len(values))
    pairs = ((rows[n % len(rows)], values[n % len(values)]) for n in range(count))
    return np.stack([row.searchsorted(wanted, side) for row, wanted in pairs])
