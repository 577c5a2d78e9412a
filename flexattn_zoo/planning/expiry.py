"""From which position on no query sees a key, proved by interval arithmetic on the mask."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from flexattn_zoo.formula.evaluate import Formula, grid, index, run
from flexattn_zoo.formula.expr import Expr, K, Q, all_of, tables_of, walk
from flexattn_zoo.planning.clauses import Clause, clauses
from flexattn_zoo.planning.context import MAX_TOKENS, Context
from flexattn_zoo.planning.intervals import UNKNOWN, Interval, bound, fit
from flexattn_zoo.planning.regions import CPU
from flexattn_zoo.variants.algebra import Documents, Variant
from flexattn_zoo.variants.annotations import LENGTH, SPAN, Layout

NEVER = 2 * MAX_TOKENS  # beyond every position
KEYS_AT_ONCE = 1024


def of_one_document(variant: Variant) -> list[Clause]:
    """The variant's clauses where a row holds a single document."""
    found = (clause for clause in clauses(variant) if clause.variant != Documents(None))
    return [replace(clause, packed=False) for clause in found]


def _layouts(clause: Clause) -> Iterator[Layout]:
    for term in clause.variant.terms():
        for name, parameter in term.definition.parameters.items():
            if parameter.layout and term.arguments.get(name, True) is not None:
                yield parameter.layout


def outlasts_its_length(clause: Clause) -> bool:
    """Whether its formula stays the same as tokens are added, up to a `Span`."""
    grows = any(x is LENGTH or {"token", "query"} & set(x.axes) for x in _layouts(clause))
    return not (grows or clause.variant.data_names() or clause.kind == "moba")


class Expiry:
    """For each key's position, one from which on no query of any row or head sees it.

    A condition whose future is unknown counts as true, so it can only make a key live longer.
    While `is_exact`, every query from a key's own position until then is proved to see it.
    """

    def __init__(self, variant: Variant, batch: int, heads: int) -> None:
        context, conditions = Context(128, 128, batch, heads, num_heads=heads), []
        masks = [c for c in of_one_document(variant) if c.kind in ("mask", "moba")]
        for clause in masks:
            is_known = outlasts_its_length(clause) and not clause.variant.params()
            if is_known and all(x is not SPAN for x in _layouts(clause)):
                with contextlib.suppress(IndexError, ValueError):  # made for another length
                    conditions.append(clause.traced(context).expr)
        self.is_exact = len(conditions) == len(masks)
        self.nodes = walk(all_of(conditions), stop=_is_leaf)
        self.leaves = {n: _bounds(n, batch, heads) for n in self.nodes if _is_leaf(n)}
        self.known = np.zeros(0, np.int64)

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        if (needed := positions.max(initial=0) + 1) > len(self.known):
            keys = np.arange(len(self.known), max(needed, 2 * len(self.known), KEYS_AT_ONCE))
            ends = self._search(keys)
            self.known = np.concatenate([self.known, ends])
            self.is_exact &= bool(
                np.all(self._over(keys, np.maximum(ends - 1, keys), keys)[0] == 1)
            )
        return self.known[positions]

    def _search(self, keys: np.ndarray) -> np.ndarray:
        """By bisection, whose upper end only ever moves to a position that has been proved."""
        ends = self._is_hidden(np.full_like(keys, MAX_TOKENS), keys)
        low, high = np.where(ends, keys, NEVER), np.where(ends, MAX_TOKENS, NEVER)
        while (low < high).any():
            middle = (low + high) // 2
            is_hidden = self._is_hidden(middle, keys)
            low, high = np.where(is_hidden, low, middle + 1), np.where(is_hidden, middle, high)
        return high

    def _is_hidden(self, first: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Whether each key is surely hidden from all the queries from its `first` on."""
        is_hidden = self._over(first, NEVER, keys)[1] == 0
        return (is_hidden & np.ones((1, 1, 1, len(keys)), bool)).all((0, 1, 2))

    def _over(self, first: np.ndarray, last: np.ndarray | int, keys: np.ndarray) -> Interval:
        found = self.leaves | {Q: (1.0 * first, 1.0 * last), K: (1.0 * keys, 1.0 * keys)}
        with np.errstate(all="ignore"):
            for node in self.nodes:
                if node not in found:
                    found[node] = bound(node, [found[a] for a in node.args])
        return found[self.nodes[-1]]


def _is_leaf(node: Expr) -> bool:
    return node.op in ("lookup", "table", "variable")


def _bounds(leaf: Expr, batch: int, heads: int) -> Interval:
    """Exact for each row and head. What is looked up by position, or trained, could be anything."""
    if leaf.reads & {"q", "k"} or any(n.static.live for n in tables_of(leaf)):
        return fit(UNKNOWN, leaf.dtype)
    formula = Formula(leaf)
    value = run(formula.steps, formula.tensors(CPU), grid((batch, heads, 1, 1), CPU), index)
    return fit((value.double().numpy(),) * 2, leaf.dtype)
