"""Compute once per token what does not depend on the pair."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from flexattn_zoo.formula.evaluate import evaluate, grid
from flexattn_zoo.formula.expr import Expr, node, substitute, table, walk

WORTH_A_LOOKUP = 16  # operations, counting a shared one each time that it is used


def tabulated(
    root: Expr, shape: Sequence[int], device: torch.device, worth: int = WORTH_A_LOOKUP
) -> Expr:
    """`root` with each costly part that reads only q, or only k, looked up in a table.

    Inductor also inlines a shared operand at each use, so a hash would grow exponentially.
    """
    cost: dict[Expr, int] = {}
    fixed: set[Expr] = set()
    for n in walk(root):
        cost[n] = sum(cost[a] for a in n.args) + bool(n.args)
        is_learned = n.op == "table" and n.static.live
        is_one_sided = not ("score" in n.reads or {"q", "k"} <= n.reads)
        if is_one_sided and not is_learned and fixed.issuperset(n.args):
            fixed.add(n)
    lookups = {}
    for n in walk(root, stop=fixed.__contains__):
        if n in fixed and n.reads and cost[n] > worth:
            variables = {v.static: v for v in walk(n) if v.op == "variable"}
            read = {name: size for name, size in zip("bhqk", shape, strict=True) if name in n.reads}
            values = evaluate(n, grid(shape, device)).reshape(list(read.values()))
            lookups[n] = node("lookup", (table(values), *map(variables.get, read)), "", n.dtype)  # type: ignore[arg-type]
    return substitute(root, lookups)
