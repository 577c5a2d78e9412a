"""Keep new numbers from causing new kernels."""

from __future__ import annotations

import functools
from typing import Any

from flexattn_zoo.formula.evaluate import Formula
from flexattn_zoo.formula.expr import Expr, scalar, substitute, walk


@functools.lru_cache(maxsize=256)
def _values_seen(skeleton: tuple[Any, ...]) -> dict[int, Any]:
    return {}


def with_varying_numbers_as_inputs(root: Expr) -> Expr:
    """A number is compiled in until the same formula comes with another; then it is an input.

    A closure over a window size thus compiles twice, however many sizes follow.
    """
    steps = Formula(root).steps
    seen = _values_seen(tuple(s._replace(static=None) if s.op == "number" else s for s in steps))
    inputs = {}
    for at, node in enumerate(walk(root)):
        if node.op == "number" and seen.setdefault(at, node.static) != node.static:
            seen[at] = None
            inputs[node] = scalar(node.static, node.dtype)
    return substitute(root, inputs)
