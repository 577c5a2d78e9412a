"""Formulas as Triton functions.

No text of the user's reaches the source: names are made up, and numbers are formatted. Sizes and
offsets are tables, so the source depends on a formula's structure alone.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

import torch

from flexattn_zoo.backends.lists.activations import spelled_out
from flexattn_zoo.formula.cpp import of_one_dtype, with_offsets
from flexattn_zoo.formula.derivative import gradients
from flexattn_zoo.formula.expr import (
    CLAMPS,
    COMPARISONS,
    SCORE,
    TRUE,
    Expr,
    cast,
    rewrite,
    variable,
    walk,
    with_dtype,
)
from flexattn_zoo.formula.operators import Unsupported
from flexattn_zoo.formula.tables import Table
from flexattn_zoo.formula.varying import with_varying_numbers_as_inputs
from flexattn_zoo.planning.mask import in_int32
from flexattn_zoo.planning.program import Program

_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
TYPES = {t: f"tl.{str(t)[6:]}" for t in (*_SIGNED, torch.uint8, torch.float32, torch.float64)}
TYPES[torch.bool] = "tl.int1"

_INFIX = {"add": "+", "sub": "-", "mul": "*", "eq": "==", "ne": "!="}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_INFIX |= {"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
_ANY = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    "detach": "{0}",
    "neg": "-{0}",
    "abs": "tl.abs({0})",
    "sign": "({0} > 0).to(tl.int32) - ({0} < 0).to(tl.int32)",
}
_INTEGER = _ANY | {
    **{op: f"tl.{op}({{0}}, {{1}})" for op in ("minimum", "maximum")},
    **{op: op + "({0}, {1})" for op in ("floor_divide", "trunc_divide")},
    **dict.fromkeys(("floor", "ceil", "trunc", "round"), "{0}"),
    "relu": "tl.maximum({0}, 0)",
    "remainder": "{0} - floor_divide({0}, {1}) * {1}",
    "fmod": "{0} - trunc_divide({0}, {1}) * {1}",
    "bitwise_not": "~{0}",
    "bitwise_left_shift": "tl.where(({1} >= 0) & ({1} <= {last}), {0} << ({1} & {last}), 0)",
    "bitwise_right_shift": "{0} >> tl.where(({1} >= 0) & ({1} <= {last}), {1}, {last})",
}
_LIBRARY = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf", "erfc"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"),
    *("atanh", "floor", "ceil", "trunc"),
)
_FLOAT = _ANY | {
    **{op: f"libdevice.{op}({{0}})" for op in _LIBRARY},
    **{op: f"libdevice.{op}({{0}}, {{1}})" for op in ("pow", "fmod", "atan2")},
    **{op: op + "({0}, {1})" for op in ("minimum", "maximum")},
    **{op: f"float_{op}({{0}}, {{1}})" for op in ("floor_divide", "remainder")},
    **{f"as_{kind}": f"{{0}}.to(tl.{kind})" for kind in ("bfloat16", "float16")},
    "div": "divide({0}, {1})",
    "trunc_divide": "libdevice.trunc(divide({0}, {1}))",
    "reciprocal": "divide(tl.full([], 1, {0}.dtype), {0})",
    "round": "libdevice.nearbyint({0})",
    "relu": "maximum({0}, tl.full([], 0, {0}.dtype))",
    "sigmoid": "1 / (1 + libdevice.exp(-{0}))",
    "isnan": "{0} != {0}",
    "isinf": 'tl.abs({0}) == float("inf")',
}
_PER_ROW = frozenset("bhq")


def lowered(root: Expr, pairs: Sequence[int]) -> Expr:
    root = rewrite(rewrite(in_int32(root, pairs), spelled_out), of_one_dtype)
    return rewrite(with_varying_numbers_as_inputs(root), with_offsets)


def lowered_score(program: Program, pairs: Sequence[int]) -> Expr | None:
    """In float32. A mask keeps its doubles, so that it shows what the planner saw."""
    return program.score and lowered(with_dtype(program.score, torch.float64, torch.float32), pairs)


class Formulas:
    """The source of a pass's functions, from lowered formulas; `inputs` are their `tables`.

    `known(tables, b, h, q)` works out all that is the same for every key, and the others take its
    result. Given `learned`, `pull` turns the changed score's gradient into the plain one's, and
    adds to the `totals` of the tables `trained`.
    """

    def __init__(
        self,
        mask: Expr,
        score: Expr | None = None,
        keep: Expr | None = None,
        learned: Collection[Table] | None = None,
    ) -> None:
        dtype = torch.float32
        plain = variable(SCORE.static, dtype)
        score, keep = cast(score or plain, dtype), keep or TRUE
        lookups = [
            n for n in walk(score) if n.op == "lookup" and n.args[0].static in (learned or ())
        ]
        grads = (
            {} if learned is None else gradients(score, variable("grad", dtype), [plain, *lookups])
        )
        nodes = walk(mask, score, keep, *grads.values())
        self.names = {n: f"t{at}" for at, n in enumerate(nodes)}
        self.tables = [n for n in nodes if n.op == "table"]
        self.inputs = [_as_read(n) for n in self.tables]
        self.trained = list(dict.fromkeys(n.args[0].static for n in lookups))

        sums = [
            f"add_to_table(totals[{self.trained.index(n.args[0].static)}], "
            f"{self.names[n.args[1]]}, {self.names[grads[n]]}, visible, PASS)"
            for n in lookups
        ]
        places = [n.args[1] for n in lookups]
        roots = [mask, score, keep, *grads.values(), *places]
        wanted = [*roots, *(arg for n in nodes if n.reads - _PER_ROW for arg in n.args)]
        self.known = [n for n in dict.fromkeys(wanted) if n.reads <= _PER_ROW and _is_value(n)]
        handed_on = ", ".join(["b", "h", *map(self.names.__getitem__, self.known)])
        functions = [
            _function("known(tables, b, h, q)", self._lines(walk(*self.known)), handed_on),
            self._per_pair("mask(tables, known, k)", [mask]),
            self._per_pair("change(tables, known, k, score)", [score]),
            self._per_pair("keep(tables, known, k)", [keep]),
        ]
        if grads:
            head = "pull(tables, known, k, score, grad, visible, totals, PASS: tl.constexpr)"
            functions.append(self._per_pair(head, [*grads.values(), *places], sums))
        self.source = "\n\n".join(functions)

    def _per_pair(self, head: str, roots: Sequence[Expr], more: Sequence[str] = ()) -> str:
        at = {n: 2 + i for i, n in enumerate(self.known)}
        nodes = walk(*roots, stop=at.__contains__)
        given = [f"{self.names[n]} = known[{at[n]}]" for n in nodes if n in at]
        lines = self._lines(n for n in nodes if n not in at)
        return _function(head, [*given, *lines, *more], self.names[roots[0]])

    def _lines(self, nodes: Iterable[Expr]) -> list[str]:
        nodes = [*filter(_is_value, nodes)]
        if unknown := [n.dtype for n in nodes if n.dtype not in TYPES]:
            raise Unsupported(str(unknown[0]))
        return [f"{self.names[n]} = ({self._value(n)}).to({TYPES[n.dtype]})" for n in nodes]

    def _value(self, n: Expr) -> str:
        names = [self.names[arg] for arg in n.args]
        if n.op == "variable":
            return n.static
        if n.op == "number":
            text = repr(n.static) if math.isfinite(n.static) else f'float("{n.static}")'
            return f"tl.full([], {text}, {TYPES[n.dtype]})"
        if n.op == "table":
            return f"tl.load(tables[{self.tables.index(n)}])"
        if n.op == "lookup":
            return f"tl.load(tables[{self.tables.index(n.args[0])}] + {names[1]})"
        if n.op == "where":
            return f"tl.where({', '.join(names)})"
        if n.op == "cast":
            is_wrapped = n.args[0].dtype.is_floating_point and n.dtype.itemsize < 4
            return names[0] + (" != 0" if n.dtype == torch.bool else ".to(tl.int64)" * is_wrapped)
        kind = n.args[0].dtype
        forms = _FLOAT if kind.is_floating_point else _INTEGER
        if n.op in CLAMPS:
            value, limits = names[0], ("maximum", "minimum")[n.op == "clamp_max" :]
            for limit, bound, name in zip(limits, n.args[1:], names[1:], strict=False):
                if bound.op != "literal":
                    value = forms[limit].format(value, f"{name}.to({TYPES[kind]})")
                elif bound.static is not None:
                    raise Unsupported(n.op)
            return value
        is_uniform = all(arg.dtype == kind and _is_value(arg) for arg in n.args)
        is_test = n.op in (*COMPARISONS, "isnan", "isinf")
        if n.op not in forms or n.static or not (is_uniform and (is_test or kind == n.dtype)):
            raise Unsupported(n.op)
        if kind.itemsize < 4 and not (kind == torch.bool and n.op.startswith("bitwise")):
            # Triton's own arithmetic differs on these. The result is cut back, or tested for 0.
            names = [f"{name}.to(tl.int32)" for name in names]
        return forms[n.op].format(*names, last=63 if kind == torch.int64 else 31)


def _is_value(n: Expr) -> bool:
    return n.op != "literal" and not (n.op == "table" and n.static.value.ndim)


def _as_read(n: Expr) -> Table:
    """One in half precision is widened as it is read."""
    own = n.static.value.dtype
    return n.static.dense(own if own in (torch.float16, torch.bfloat16) else n.dtype)


def _function(head: str, lines: Iterable[str], result: str) -> str:
    return "\n    ".join([f"@triton.jit\ndef {head}:", *lines, f"return {result}"]) + "\n"
