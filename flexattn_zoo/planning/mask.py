"""A mask on a block of known size, with everything derived from it, and the cache of those."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo.formula import linear
from flexattn_zoo.formula.evaluate import Formula, grid
from flexattn_zoo.formula.expr import (
    B,
    Expr,
    H,
    K,
    Q,
    all_of,
    conjuncts,
    per_index,
    substitute,
    table,
    with_dtype,
)
from flexattn_zoo.formula.tables import Table
from flexattn_zoo.planning.derived import Source
from flexattn_zoo.planning.intervals import ranges
from flexattn_zoo.planning.lookups import checked_mask
from flexattn_zoo.planning.paths import reads_tree
from flexattn_zoo.planning.ranges import Ranges, from_formula, from_tiles
from flexattn_zoo.planning.regions import CPU, per_token
from flexattn_zoo.planning.search import find_tiles, table_shape, visible_pairs
from flexattn_zoo.planning.tiles import TILE, Tiles
from flexattn_zoo.planning.unseen import find_unseen

CACHED_MASKS = 16
CACHED_BYTES = 256 << 20


class Mask(Source):
    """An expression whose tables nobody else holds and whose lookups stay in range."""

    lists_first_tiles_only = False  # in `flex_tables`, where each list is one run
    origin: tuple[Mask, np.ndarray, np.ndarray] | None = None  # of which it is these tokens' part

    def __init__(self, expr: Expr, shape: Sequence[int]) -> None:
        self.expr, self.shape = expr, table_shape(expr, shape)
        self._flex_tables: dict[tuple[bool, bool], list[Table]] = {}

    @cached_property
    def tiles(self) -> Tiles:
        return find_tiles(self.expr, self.shape)

    @cached_property
    def band(self) -> tuple[float, float] | None:
        """`(low, high)` if the mask is exactly `low <= q - k <= high`."""
        return linear.band(self.expr)

    @cached_property
    def ranges(self) -> Ranges | None:
        """None unless each query sees one or two ranges of keys, the same in every head.

        A prefix tree has none: their number, and with it the kernel, would change with the tree.
        """
        if self.origin and (whole := self.origin[0].ranges):
            return whole.among(*self.origin[1:])
        if "h" in self.expr.reads or reads_tree(self.expr):
            return None
        found = from_formula(self.expr, self.shape)
        return found or (None if self.regrouped else from_tiles(self.expr, self.shape, self.tiles))

    @property
    def in_order(self) -> Mask:
        """The mask whose ranges a kernel would get."""
        return self if self.ranges or self.regrouped is None else self.regrouped.mask

    @cached_property
    def unseen(self) -> tuple[Expr | None, ...]:
        """Whether a query sees no key, and whether no query sees a key; None for never."""
        if (groups := self.regrouped) is None:
            sides = map(torch.from_numpy, find_unseen(self.expr, self.shape, self.tiles))
        else:
            mask, orders = groups.mask, (groups.q_order, groups.k_order)
            found = map(torch.from_numpy, find_unseen(mask.expr, mask.shape, mask.tiles))
            sides = (x.scatter(2, at.expand_as(x), x) for x, at in zip(found, orders, strict=True))  # type: ignore[assignment]
        return tuple(
            per_index(x.contiguous(), B, H, token) if x.any() else None
            for x, token in zip(sides, (Q, K), strict=True)
        )

    @property
    def tiles_per_row(self) -> float:
        return self.tiles.count / self.tiles.rows

    def flex_tables(self, transposed: bool, wide: bool) -> list[Table]:
        if (key := (transposed, wide)) not in self._flex_tables:
            self._flex_tables[key] = [Table(tensor) for tensor in self.tiles.flex_tables(*key)]
        return self._flex_tables[key]

    def pairs(self, batch: int, heads: int) -> int:
        """How many pairs are visible, over all rows and heads."""
        return visible_pairs(self.expr, (batch, heads, *self.shape[2:]), self.tiles)

    @cached_property
    def regrouped(self) -> Regrouped | None:
        """A token order with far fewer tiles, if the mask asks for equal scattered labels."""
        if min(self.shape[2:]) <= TILE:
            return None
        labels = {}
        for condition in (c for c in conjuncts(self.expr) if not reads_tree(c)):
            sides = sorted(condition.args, key=lambda side: "k" in side.reads)
            if condition.op == "eq" and [s.reads - {"b"} for s in sides] == [{"q"}, {"k"}]:
                indices = grid(self.shape, CPU)
                values = [per_token(side, indices)[:, 0] for side in sides]
                if any(map(_is_scattered, values)):
                    labels[condition] = [torch.from_numpy(v) for v in values]
        if not labels:
            return None
        q_order, k_order = (_sorting(side) for side in zip(*labels.values(), strict=True))
        moves = {Q: per_index(q_order, B, Q), K: per_index(k_order, B, K)}
        mask = Mask(substitute(self.expr, moves), self.shape)
        # Scattered labels hide almost no tile, and the other conditions are far quicker to plan.
        others = Mask(all_of(c for c in conjuncts(self.expr) if c not in labels), self.shape)
        if mask.tiles_per_row > 0.8 * others.tiles_per_row:
            return None
        return Regrouped(q_order[:, None], k_order[:, None], moves, mask)

    def prepare(self, for_flex: bool = False) -> None:
        """Do the planning now, so that a data-loader worker pays for it."""
        mask = self if self.regrouped is None else self.regrouped.mask
        _ = mask.tiles
        _ = for_flex and self.in_order.ranges
        for transposed in (False, True) if for_flex else ():
            mask.flex_tables(transposed, False)


@dataclass(frozen=True)
class Regrouped:
    q_order: Tensor  # [batch or 1, 1, queries]
    k_order: Tensor
    moves: dict[Expr, Expr]  # from the sorted indices to the original ones
    mask: Mask


def _is_scattered(labels: np.ndarray) -> bool:
    if (labels[:, 1:] >= labels[:, :-1]).all():
        return False
    ordered = np.sort(labels)
    return bool((labels[:, 1:] != labels[:, :-1]).sum() > (ordered[:, 1:] != ordered[:, :-1]).sum())


def _sorting(labels: Sequence[Tensor]) -> Tensor:
    first, *others = torch.broadcast_tensors(*labels)
    order = first.argsort(stable=True)
    for label in others:
        order = order.gather(1, label.gather(1, order).argsort(stable=True))
    return order


def in_int32(root: Expr, shape: Sequence[int]) -> Expr:
    """`root` with 32-bit integers, which kernels are quicker with, if none can overflow."""
    # Kernels also evaluate the padding of the last tile.
    padded = (*shape[:2], shape[2] + TILE, shape[3] + TILE)
    spans = (
        span
        for node, span in ranges(root, padded, quickly=True).items()
        if node.dtype == torch.int64
    )
    fits = all(low > -(2**31) and high < 2**31 for low, high in spans)
    return with_dtype(root, torch.int64, torch.int32) if fits else root


class _Copy(Table):
    """A table that only plans hold, so that nothing changes it."""


def own_table(tensor: Tensor) -> Expr:
    with torch.inference_mode(False):
        return table(_Copy(tensor.detach().clone(memory_format=torch.contiguous_format)))


@dataclass(eq=False)
class _Entry:
    key: tuple[Any, ...]
    tensors: list[Tensor]
    mask: Mask


_recent: deque[_Entry] = deque(maxlen=CACHED_MASKS)
_lock = threading.Lock()


def planned(expr: Expr, shape: Sequence[int]) -> Mask:
    """The `Mask` of `expr` as its tensors are now.

    Recent masks are compared by content: a version counter would miss writes through `.data` or
    NumPy, and a fresh closure over equal boundaries deserves a hit.
    """
    formula = Formula(expr)
    tensors = [n.static.value.detach().cpu() for n in formula.tables]
    key = (table_shape(expr, shape), [(t.shape, t.dtype) for t in tensors], formula.steps)
    with _lock:
        for entry in _recent:
            if entry.key == key and all(map(torch.equal, entry.tensors, tensors)):
                _recent.remove(entry)
                _recent.appendleft(entry)
                return entry.mask
    copies = {
        n: own_table(tensor)
        for n, tensor in zip(formula.tables, tensors, strict=True)
        if not (isinstance(n.static, _Copy) and n.static.value.is_cpu)
    }
    mask = Mask(checked_mask(substitute(expr, copies), shape), shape)
    tensors = [copies.get(n, n).static.value for n in formula.tables]
    with _lock:
        _recent.appendleft(_Entry(key, tensors, mask))
        while len(_recent) > 1 and sum(t.nbytes for e in _recent for t in e.tensors) > CACHED_BYTES:
            _recent.pop()
    return mask


def is_recent(mask: Mask) -> bool:
    with _lock:
        return any(entry.mask is mask for entry in _recent)


def forget() -> None:
    """Empty the cache, so that a benchmark times planning."""
    with _lock:
        _recent.clear()
