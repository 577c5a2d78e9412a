"""A list of keys for each query, and how such lists are chosen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from flexattn_zoo.formula.tables import Slots, Table
from flexattn_zoo.planning.blocks import Blocks, constant
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.tiles import TILE


@dataclass(frozen=True, eq=False)
class Lists:
    """A query sees only the keys on its list, and of those only what the mask shows.

    `indices` is an int32 slot, `[batch, groups, lists, count]`, where a group is a run of heads.
    A list has no repeats, is in any order, and ignores what is out of range, such as -1.
    """

    count: int
    indices: Table | None = None  # None until moba has its way to `choose`
    blocks: Blocks | None = None  # the keys that each index stands for, unless it is a key itself
    rows: np.ndarray | None = None  # `[batch or 1, queries]`: each one's list, unless it is its own
    own: np.ndarray | None = None  # for moba, each query's own block
    choose: Callable[[Tensor, Tensor, Slots], Tensor] | None = None  # from q and k
    needs: Sequence[Table] = ()  # what that reads

    @staticmethod
    def of_moba(context: Context, block_size: int, top_k: int) -> Lists:
        queries, keys = context.q_positions(), context.queries and context.queries.keys
        low, high = (keys.start, keys.end) if keys else (0, context.kv_len)
        if ((queries < low) | (queries >= high)).any():
            raise ValueError("moba needs each query's own key among the keys; check q_offset")
        blocks = Blocks.of(context.kv_len, context.boundaries, block_size)
        longest = int((blocks.last - blocks.first).max()) + 1
        return Lists(min(top_k, longest), None, blocks, own=blocks.holding(queries.numpy()))

    def pairs(self, context: Context) -> int:
        """That moba shows one head. Earlier blocks are whole, so any choice gives this count."""
        assert self.blocks is not None and self.own is not None
        ends = self.blocks.start, self.blocks.first
        start, first = (np.take_along_axis(x, self.own, 1) for x in ends)
        earlier = np.minimum(self.own - first, self.count - 1) * self.blocks.size
        keys = (context.q_positions().numpy() - start + 1 + earlier) * (self.own >= 0)
        return int(keys.sum()) * context.batch // len(keys)

    @property
    def groups(self) -> int:
        assert self.indices is not None
        return self.indices.value.shape[1]

    @property
    def width(self) -> int:
        """How many keys an index stands for at most."""
        return self.blocks.size if self.blocks else 1

    @cached_property
    def row_table(self) -> Table | None:
        return None if self.rows is None else constant(self.rows)

    @property
    def tables(self) -> list[Table]:
        ends = self.blocks.tables if self.blocks else []
        return [*ends, *filter(None, [self.row_table]), *self.needs]

    def among(self, queries: np.ndarray, keys: np.ndarray, kv_len: int) -> Lists:
        """For the tokens at these positions; `keys` rise, and hold all that the mask shows."""
        rows, own = (None if x is None else x[:, queries] for x in (self.rows, self.own))
        blocks = self.blocks
        if len(keys) < kv_len:
            blocks = (blocks or Blocks.of(kv_len, None, 1)).among(keys[None])
        return replace(self, blocks=blocks, rows=rows, own=own)

    def read(self, q: Tensor, k: Tensor, slots: Slots) -> Tensor:
        """This call's `indices`."""
        assert self.indices is not None
        slots.catch_up()
        if self.choose and self.indices not in slots:
            slots[self.indices] = self.choose(q.detach(), k.detach(), slots)
        return slots[self.indices]

    def by_query(self, q: Tensor, k: Tensor, slots: Slots) -> Tensor:
        """With a list for each query."""
        indices = self.read(q, k, slots)
        if self.row_table is None:
            return indices
        return indices.take_along_dim(slots[self.row_table][:, None, :, None], 2)

    def keys(self, q: Tensor, k: Tensor, slots: Slots) -> Tensor:
        """`[batch, groups, queries, count * width]` keys, with -1 for none."""
        indices = self.by_query(q, k, slots)
        if self.blocks:
            return self.blocks.members(indices)
        return indices.masked_fill((indices < 0) | (indices >= k.shape[2]), -1)


class Ranking(NamedTuple):
    """How each query's list is chosen.

    A key's score is the sum of its changed scores over those heads of the group that see it. A
    block's is the largest of its visible keys', or their sum weighted by `taps`, which may reach on
    into the next blocks. Scores are compared in float32, NaN counts as the largest number, -inf is
    never chosen, and ties go to the lower index. Whatever `always` shows to one head of the group
    comes before all else, even where the mask hides it.
    """

    count: int  # type: ignore[assignment]
    groups: int = 1
    blocks: Blocks | None = None
    taps: tuple[float, ...] = ()
    always: Mask | None = None

    @property
    def scored(self) -> Blocks | None:
        """The keys whose scores make up each block's."""
        return self.blocks.widened(len(self.taps)) if self.blocks and self.taps else self.blocks

    def reach(self, mask: Mask) -> np.ndarray:
        """`[batch or 1, tiles of queries, 2]`: the span that holds all their candidate keys."""
        every = [m.tiles for m in (mask, self.always) if m]
        batch, kv_len = max(tiles.shape[0] for tiles in every), mask.shape[3]
        lo, hi = (np.full((batch, every[0].shape[2]), n) for n in (kv_len, 0))
        for tiles in every:
            b, _, row = np.unravel_index(tiles.row, tiles.shape[:3])
            at: Any = (b if tiles.shape[0] > 1 else slice(None), row)
            np.minimum.at(lo, at, tiles.start * TILE)
            np.maximum.at(hi, at, np.minimum(tiles.stop * TILE, kv_len))
        return np.stack([np.minimum(lo, hi), hi], 2)
