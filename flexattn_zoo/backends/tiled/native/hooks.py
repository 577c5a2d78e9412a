"""A score change, its gradient and dropout's draw, as functions that the kernel calls."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flexattn_zoo.backends.tiled.native import calls
from flexattn_zoo.formula import cpp
from flexattn_zoo.formula.derivative import gradients
from flexattn_zoo.formula.expr import Expr, apply, cast, scalar, variable, walk, with_dtype
from flexattn_zoo.formula.operators import Unsupported
from flexattn_zoo.formula.tables import Table
from flexattn_zoo.formula.tabulate import tabulated
from flexattn_zoo.planning.intervals import ranges
from flexattn_zoo.planning.mask import in_int32

MOST_LOOKUPS = 32  # learned ones; torch sums more of them faster


class Frame(NamedTuple):
    """How a kernel lays out a block of pairs."""

    header: str
    variables: Mapping[str, str]
    loops: Mapping[str, str]


_SCORES = {"b": "block.b", "score": "scores[j][i]", "grad": "values[j][i]"}
BY_QUERY = Frame(
    "block.h",
    _SCORES
    | {"h": "block.h", "q": "minimum(block.first_query + i, block.last_query)"}
    | {"k": "block.keys[j]", "visible": "block.visible[j] >> i & 1"},
    cpp.BY_QUERY,
)
BY_KEY = Frame(
    "listed.h",
    _SCORES
    | {"h": "block.heads[j]", "q": "block.queries[j]"}
    | {"k": "block.keys[i]", "visible": "block.visible[j][i] != 0"},
    {"b": "once", "h": "j", "q": "j", "k": "i"},
)
_FUNCTION = """
extern "C" void hook(const void* const* tables, double* __restrict totals, const Block& block,
                     const real (*__restrict scores)[ROWS], real (*__restrict values)[ROWS]) {{
const int count = block.count;
{}
}}
"""


class Compiled:
    def __init__(self, body: str, loops: cpp.Loops, dtype: torch.dtype, frame: Frame) -> None:
        source = calls.sources(dtype, frame.header) + cpp.PRELUDE + _FUNCTION.format(body)
        self.function = ctypes.cast(calls.built(source, cpp.OPTIONS).hook, ctypes.c_void_p)
        self.tables = [n.static.dense(n.dtype) for n in loops.tables]


def lowered(
    root: Expr, shape: Sequence[int], dtype: torch.dtype, learned: Collection[Table] = ()
) -> Expr:
    per_token = tabulated(with_dtype(root, torch.float64, dtype), shape, learned, worth=1)
    formula = in_int32(per_token, shape)
    return cpp.lowered(formula, lambda part: ranges(part, shape))


def value(root: Expr, dtype: torch.dtype, frame: Frame = BY_QUERY) -> Compiled:
    root = cast(root, dtype)
    loops = cpp.Loops([root], frame.variables, frame.loops)
    return Compiled(loops.source(f"values[j][i] = {loops.names[root]};"), loops, dtype, frame)


class Gradient:
    """Turns the changed scores' gradient into the plain ones', and sums those of the tables."""

    def __init__(
        self, root: Expr, learned: frozenset[Table], dtype: torch.dtype, frame: Frame
    ) -> None:
        score, visible = variable("score", dtype), variable("visible", torch.bool)
        lookups = [n for n in walk(root) if n.op == "lookup" and n.args[0].static in learned]
        if len(lookups) > MOST_LOOKUPS:
            raise Unsupported("too many learned lookups")
        grads = gradients(root, variable("grad", dtype), [score, *lookups])
        self.starts: dict[Table, int] = {}
        self.size, sums = 0, []
        for n in lookups:
            source, offset = n.args[0].static, n.args[1]
            if source not in self.starts:
                self.starts[source], self.size = self.size, self.size + source.value.numel()
            # A change like log(q - k) is NaN at hidden pairs; keep those out of the sums.
            sums.append((apply("where", visible, grads[n], 0), offset, scalar(self.starts[source])))
        loops = cpp.Loops([grads[score], *itertools.chain(*sums)], frame.variables, frame.loops)
        self.compiled = Compiled(_summing(loops, grads[score], sums), loops, dtype, frame)

    def by_table(self, totals: Tensor) -> dict[Table, Tensor]:
        return {
            source: totals[start : start + source.value.numel()].view(source.value.shape)
            for source, start in self.starts.items()
        }


def _summing(loops: cpp.Loops, d_score: Expr, sums: Sequence[tuple[Expr, Expr, Expr]]) -> str:
    """Adds to `totals` as seldom as each offset allows: after both loops, one, or neither."""
    before, per_pair, per_key, after = [], [f"values[j][i] = {loops.names[d_score]};"], [], []
    each = "for (int i = 0; i < ROWS; i++)"
    for n, (addend, place, first) in enumerate(sums):
        grad, offset, start = (loops.names[root] for root in (addend, place, first))
        stage, parts = loops.stage(place), f"parts{n}[i]"
        before.append(f"{cpp.TYPES[addend.dtype]} parts{n}[ROWS] = {{}};")
        if stage in ("once", "i"):
            per_pair.append(f"{parts} += {grad};")
            after.append(f"{each} totals[{start} + {offset}] += {parts};")
        elif stage == "j":
            per_pair.append(f"{parts} = {grad};")
            per_key.append(
                f"{{ double sum = 0;\n#pragma omp simd reduction(+ : sum)\n{each} sum += {parts};"
                f" totals[{start} + {offset}] += sum; }}"
            )
        else:
            before.append(f"{cpp.TYPES[place.dtype]} offsets{n}[ROWS];")
            per_pair.append(f"{parts} = {grad}, offsets{n}[i] = {offset};")
            per_key.append(f"{each} totals[{start} + offsets{n}[i]] += {parts};")
    return "\n".join([*before, loops.source("\n".join(per_pair), "\n".join(per_key)), *after])
