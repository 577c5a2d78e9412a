"""Rewrite formulas so that few kernels serve many calls."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from flexattn_zoo.formula.expr import (
    Expr,
    Q,
    lookup,
    number,
    rewrite,
    substitute,
    table,
    walk,
)
from flexattn_zoo.formula.tables import Table


def with_scalars_as_lookups(root: Expr) -> Expr:
    """Inductor may hand a 0-dim tensor to a kernel by value, which flex's templates cannot take."""
    scalars = [n for n in walk(root) if n.op == "table" and not n.static.value.ndim]
    first = number(0, torch.int64)
    return substitute(root, {n: lookup(table(n.static.as_vector), first) for n in scalars})


def with_one_lookup_per_learned_table(
    root: Expr, learned: frozenset[Table], shape: Sequence[int]
) -> tuple[Expr, dict[Table, Table]]:
    """Flex accumulates a table's gradient from one lookup only, whose index must vary by pair.

    Returns the new formula and the original of each table that stands in it.
    """
    originals: dict[Table, Table] = {}

    def rule(old: Expr, new: Expr) -> Expr:
        if new.op != "lookup" or new.args[0].static not in learned:
            return new
        source, indices = new.args[0].static, new.args[1:]
        value = source.value.detach()
        if not new.reads & {"q", "k"}:
            # One copy per query also spares the atomic additions from all meeting in one place.
            value, indices = value.expand(shape[2], *value.shape), (Q, *indices)
        copy = Table(value.to(torch.float32, copy=bool(originals)), live=True)
        originals[copy] = source
        return lookup(table(copy), *indices)

    return rewrite(root, rule), originals
