"""A prefix tree in depth-first order, whose paths stand for whole sequences."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo.formula import linear
from flexattn_zoo.formula.expr import COMPARISONS, B, Expr, K, Q, lookup, rewrite, table, walk
from flexattn_zoo.formula.tables import Table, upload
from flexattn_zoo.planning.documents import Boundaries, integers
from flexattn_zoo.planning.sums import RunningSums
from flexattn_zoo.variants.algebra import TREE_POSITIONS
from flexattn_zoo.variants.catalog.branches import subtree_ends

_MARK = "prefix_tree"  # as a lookup's source line, it outlasts every rewriting of a formula
CAUSAL = Q >= K


def reads_tree(expr: Expr) -> bool:
    return any(n.op == "lookup" and n.static == _MARK for n in walk(expr))


class Paths:
    """`depth` is each token's position in its sequences, `[batch or 1, tokens]`.

    That fixes the tree: a token's parent is the last one before it that lies one higher.
    """

    def __init__(self, positions: Any, batch: int, tokens: int) -> None:
        self.depth = depth = integers(TREE_POSITIONS, positions).numpy()
        if depth.ndim != 2 or depth.shape[1] != tokens or len(depth) not in (1, batch):
            raise ValueError(
                f"{TREE_POSITIONS} must be [batch, tokens] = {[batch, tokens]}, got shape "
                f"{list(depth.shape)}; a tree and all its keys come in one call"
            )
        if (wrong := (depth < 0) | (np.diff(depth, prepend=-1) > 1)).any():
            row, at = np.argwhere(wrong)[0]
            raise ValueError(
                f"{TREE_POSITIONS} must start at 0, rise by at most 1 and never be negative, but "
                f"token {at} of row {row} has {depth[row, at]}; fz.pack_tree makes them"
            )
        self._depths = self._table(depth)

    def require_whole_trees(self, documents: Boundaries) -> None:
        starts = (documents.start.numpy() == np.arange(self.depth.shape[1])) & (self.depth > 0)
        if documents.queries or (starts & (documents.number.numpy() >= 0)).any():
            raise ValueError(
                "a document starts inside a prefix tree, or its queries have boundaries of their "
                "own. Trees never see each other, so leave the boundaries out, or put them at roots"
            )

    @functools.cached_property
    def lengths(self) -> tuple[int, ...]:
        """Of each row without its padding, which is the lone roots at its end."""
        return tuple(int(np.flatnonzero(row).max(initial=0)) + 1 for row in self.depth)

    def _table(self, values: np.ndarray) -> Expr:
        return table(torch.from_numpy(values[0] if len(values) == 1 else values))

    def _read(self, values: Expr, token: Expr) -> Expr:
        return lookup(values, *[B] * (values.static.value.ndim - 1), token, where=_MARK)

    def depth_of(self, token: Expr) -> Expr:
        return self._read(self._depths, token)

    @functools.cached_property
    def _ends(self) -> Expr:
        return self._table(subtree_ends(torch.from_numpy(self.depth)).numpy())

    def before_end(self, token: Expr, of: Expr) -> Expr:
        """Whether `token` lies before the end of the other's subtree."""
        return token < self._read(self._ends, of)

    def by_slots(self, root: Expr) -> Expr:
        """On one path the deeper token is the later one, which takes no lookup to tell."""
        q, k = self.depth_of(Q), self.depth_of(K)

        def rule(old: Expr, new: Expr) -> Expr:
            slack = linear.slack(new) if new.op in COMPARISONS else None
            return CAUSAL if slack == {q: 1, k: -1, linear.ONE: 0} else new

        return rewrite(root, rule)

    def _ancestors(self, depth: np.ndarray) -> np.ndarray:
        """Each token's own, at this depth, as an index into all rows end to end."""
        size = self.depth.size
        slots = np.arange(size).reshape(self.depth.shape)
        ordered = np.sort(self.depth * size + slots, None)
        return ordered[ordered.searchsorted(depth * size + slots, "right") - 1] % size

    def ancestor_of(self, token: Expr, depth: np.ndarray) -> Expr:
        """`depth` is `[batch or 1, tokens]`, and nowhere more than the token's own."""
        return self._read(self._table(self._ancestors(depth) % self.depth.shape[1]), token)

    def path_to(self, row: int, token: int) -> np.ndarray:
        depth = self.depth[row % len(self.depth), token::-1]
        return token - np.unique(np.minimum.accumulate(depth), return_index=True)[1]

    @functools.cached_property
    def cumsum(self) -> PathSums:
        is_first = np.diff(self.depth, prepend=0) != 1
        runs = Boundaries.from_ids(is_first.cumsum(1), self.depth.shape[1])
        start, end = runs.start.numpy(), runs.end.numpy()
        above = np.take_along_axis(self.depth, start, 1) - 1
        return PathSums(start, end, np.where(above < 0, above.size, self._ancestors(above)).ravel())


class PathSums(RunningSums):
    """`cumsum` along each path. As with documents, no sum holds another branch's values.

    Each unbranched run is summed alone. It then adds the sum at `fork`, the token that it hangs
    from, and the forks' reach doubles with each round. One past the last token stands for none.
    """

    def __init__(self, start: np.ndarray, end: np.ndarray, fork: np.ndarray) -> None:
        super().__init__(start, end)
        self.forks, fork = list[Table](), np.append(fork, len(fork))
        while (fork < start.size).any():
            self.forks.append(Table(torch.from_numpy(fork)))
            fork = fork[fork]

    def __call__(self, values: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or (values.dtype if values.is_floating_point() else torch.int64)
        upload(self.forks, values.device)
        sums = super().__call__(
            values, dim, dtype=torch.float64 if dtype.is_floating_point else None
        )
        flat = sums.reshape(len(sums) // self.rows, self.rows * sums.shape[1], -1)
        flat = torch.nn.functional.pad(flat, (0, 0, 0, 1))
        for fork in self.forks:
            flat = flat + flat.index_select(1, fork.at(values.device))
        return flat[:, :-1].to(dtype).reshape(sums.shape)
