"""Formulas as C++ loops over a block of pairs.

Only operators whose meaning is certain are written; anything else raises `Unsupported`, and is left
to torch. No text of the user's reaches the source: names are made up, and numbers are formatted.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from flexattn_zoo.formula.expr import (
    CLAMPS,
    COMPARISONS,
    Expr,
    apply,
    cast,
    node,
    number,
    rewrite,
    scalar,
    walk,
)
from flexattn_zoo.formula.operators import Unsupported
from flexattn_zoo.formula.varying import with_varying_numbers_as_inputs

PRELUDE = Path(__file__).with_suffix(".h").read_text()
# Integers wrap around, and each product is rounded, as in torch.
OPTIONS = ("-fwrapv", "-ffp-contract=off")
TYPES = {
    torch.bool: "bool",
    torch.uint8: "uint8_t",
    **{t: f"int{8 * t.itemsize}_t" for t in (torch.int8, torch.int16, torch.int32, torch.int64)},
    torch.float32: "float",
    torch.float64: "double",
}

_INFIX = {"add": "+", "sub": "-", "mul": "*", "eq": "==", "ne": "!="}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_ANY = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _INFIX.items()},
    **{op: op + "({0}, {1})" for op in ("minimum", "maximum")},
    **dict.fromkeys(("cast", "detach"), "{0}"),
    "lookup": "{0}[{1}]",
    "where": "{0} ? {1} : {2}",
    "neg": "-{0}",
    "sign": "({0} > 0) - ({0} < 0)",
    "relu": "{0} < 0 ? 0 : {0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_or": "{0} | {1}",
    "bitwise_xor": "{0} ^ {1}",
}
_BOOLEAN = _ANY | {"bitwise_not": "!{0}"}
_SHIFTS = {"bitwise_left_shift": "{0} << {1}", "bitwise_right_shift": "{0} >> {1}"}
_DIVISIONS = {
    "floor_divide": "floor_divide({0}, {1})",
    "trunc_divide": "trunc_divide({0}, {1})",
    "remainder": "{0} - floor_divide({0}, {1}) * {1}",
    "fmod": "{0} - trunc_divide({0}, {1}) * {1}",
}
_INTEGER = _ANY | _SHIFTS | _DIVISIONS | {"bitwise_not": "~{0}", "abs": "{0} < 0 ? -{0} : {0}"}
_STEPS = {"round": "nearbyint({0})"} | {op: op + "({0})" for op in ("floor", "ceil", "trunc")}
_ROUGH = {  # their last bits differ between libraries
    **{op: op + "({0})" for op in ("exp", "exp2", "expm1", "log", "log2", "log1p")},
    **{op: op + "({0})" for op in ("tanh", "sin", "cos", "sqrt")},
    "pow": "pow({0}, {1})",
    "rsqrt": "1 / sqrt({0})",
    "sigmoid": "1 / (1 + exp(-{0}))",
}
_FLOAT = _ANY | _STEPS | _ROUGH | {"div": "{0} / {1}", "reciprocal": "1 / {0}", "abs": "fabs({0})"}

BY_QUERY = {"b": "once", "h": "once", "q": "i", "k": "j"}  # the loop in which each index changes
_ARRAYS = {"i": ("[ROWS]", "[i]"), "j": ("[KEYS]", "[j]"), "rows": ("[KEYS][ROWS]", "[j][i]")}
LEAST_BY_ROWS = 1 << 20  # elements; a smaller table stays in the cache
MOST_BY_ROWS, MOST_ARRAYS = 4, 1000  # they lie on the stack

Ranges = Callable[[Expr], Mapping[Expr, tuple[float, float]]]


def lowered(root: Expr, ranges: Ranges) -> Expr:
    """`root` as `Loops` takes it, if C++ is sure to give torch's values within `ranges`."""
    root = rewrite(root, of_one_dtype)
    _require_certainty(root, ranges)
    return rewrite(with_varying_numbers_as_inputs(root), with_offsets)


def _require_certainty(root: Expr, ranges: Ranges) -> None:
    rough: set[Expr] = set()
    for n in walk(root):
        # A last bit must not decide a bucket. The score's own last bits vary in any case.
        if (n.op in _ROUGH or not rough.isdisjoint(n.args)) and "score" not in n.reads:
            if n.op in (*_STEPS, "sign") or not n.dtype.is_floating_point:
                raise Unsupported(f"{n.op} of a rounded value")
            rough.add(n)
        is_narrow = n.dtype.itemsize < 4 and n.dtype != torch.bool
        if n.op == "cast" and n.args[0].dtype.is_floating_point and is_narrow:
            raise Unsupported("a cast that C++ need not wrap as torch does")
        if n.op in _SHIFTS or n.op in _DIVISIONS:
            (least, most), (low, high) = (ranges(a)[a] for a in n.args)
            if n.op in _SHIFTS:
                is_safe = low >= 0 and high < 8 * n.dtype.itemsize
            else:
                is_small = n.dtype.itemsize < 8 or max(-least, most, high) < 2**52
                is_safe = is_small and low > 0
            if not is_safe:
                raise Unsupported(f"{n.op} outside its safe range")


def of_one_dtype(old: Expr, new: Expr) -> Expr:
    if new.op not in (*_ROUGH, "reciprocal"):
        return new
    args = [cast(a.static if a.op == "literal" else a, new.dtype) for a in new.args]
    if new.op == "pow" and args[1] is number(2, new.dtype):
        return args[0] * args[0]
    return node(new.op, args, new.static, new.dtype)


def with_offsets(old: Expr, new: Expr) -> Expr:
    """One flat index. Planning keeps it in range; the clamp is for a table rewritten since."""
    if new.op != "lookup":
        return new
    source, *indices = new.args
    shape = source.static.value.shape
    dtype = torch.int32 if shape.numel() < 2**31 else torch.int64
    offset, *others = (cast(i, dtype) for i in indices)
    for index, size in zip(others, shape[1:], strict=True):
        offset = offset * scalar(size, dtype) + index
    offset = apply("minimum", apply("maximum", offset, 0), scalar(shape.numel() - 1, dtype))
    return node("lookup", (source, offset), new.static, new.dtype)


def _is_read_by_rows(n: Expr) -> bool:
    """Reading a large table of pairs down its columns would miss the cache at every step."""
    is_by_pair = n.op == "lookup" and n.reads - {"b", "h"} == {"q", "k"}
    return is_by_pair and n.args[0].static.value.numel() >= LEAST_BY_ROWS


def _constant(value: bool | int | float) -> str:
    if not isinstance(value, float):
        return f"int64_t({int(value) % 2**64}ull)"
    if math.isnan(value):
        return '__builtin_nan("")'
    return value.hex() if math.isfinite(value) else "-" * (value < 0) + "__builtin_inf()"


class Loops:
    """Computes `roots` for `i` below `ROWS` and `j` below `count`, which is at most `KEYS`.

    Each part is computed as seldom as it can be. `variables` is the C++ of each variable, and the
    source reads `tables`, an array of pointers.
    """

    def __init__(
        self,
        roots: Sequence[Expr],
        variables: Mapping[str, str],
        loops: Mapping[str, str] = BY_QUERY,
    ) -> None:
        self.loops, nodes = loops, walk(*roots)
        self.variables, self.tables = variables, [n for n in nodes if n.op == "table"]
        self.names: dict[Expr, str] = {}
        self.lines: dict[str, list[str]] = {"once": [], "i": [], "j": [], "rows": [], "pair": []}
        by_rows = [n for n in nodes if _is_read_by_rows(n)][:MOST_BY_ROWS]
        offsets = set(walk(*(n.args[1] for n in by_rows)))
        if sum(self.stage(n) in _ARRAYS for n in nodes) > MOST_ARRAYS:
            raise Unsupported("too long a formula")
        for at, n in enumerate(nodes):
            if n.dtype not in TYPES:
                raise Unsupported(str(n.dtype))
            kind, name, value = TYPES[n.dtype], f"t{at}", self._value(n)
            stage = "rows" if n in by_rows else self.stage(n)
            if stage in _ARRAYS:
                size, index = _ARRAYS[stage]
                self.lines["once"].append(f"{kind} {name}{size};")
                name += index
                self.lines[stage].append(f"{name} = {kind}({value});")
            elif n.op == "table" and n.static.value.ndim:
                self.lines["once"].append(f"const auto* __restrict {name} = {value};")
            else:
                line = f"const auto {name} = {kind}({value});"
                self.lines[stage].append(line)
                if stage == "pair" and n in offsets:
                    self.lines["rows"].append(line)
            self.names[n] = name

    def stage(self, n: Expr) -> str:
        """How often a value changes within a block."""
        loops = {self.loops.get(name, "pair") for name in n.reads} - {"once"}
        return "pair" if len(loops) > 1 else next(iter(loops), "once")

    def _value(self, n: Expr) -> str:
        if n.op == "variable":
            return self.variables[n.static]
        if n.op == "number":
            return _constant(n.static)
        if n.op == "table":
            pointer = f"(const {TYPES[n.dtype]}*)tables[{self.tables.index(n)}]"
            return pointer if n.static.value.ndim else "*" + pointer
        if n.op == "cast" and n.args[0].dtype == torch.bool:  # GCC vectorises no plain cast of one
            return f"{self.names[n.args[0]]} ? {TYPES[n.dtype]}(1) : {TYPES[n.dtype]}(0)"
        if n.op == "literal" and n.static is None:  # a bound that `clamp` lacks
            return "0"
        if n.op in CLAMPS:
            value, limits = self.names[n.args[0]], ("maximum", "minimum")[n.op == "clamp_max" :]
            for limit, bound in zip(limits, n.args[1:], strict=False):
                value = value if bound.op == "literal" else f"{limit}({value}, {self.names[bound]})"
            return value
        forms = _BOOLEAN if n.dtype == torch.bool else _INTEGER
        forms = _FLOAT if n.dtype.is_floating_point else forms
        has_options = n.static and n.op != "lookup"
        mixes = n.op not in (*COMPARISONS, "cast", "lookup", "where") and any(
            a.dtype != n.dtype for a in n.args
        )
        if n.op not in forms or has_options or mixes:
            raise Unsupported(n.op)
        return forms[n.op].format(*(self.names[a] for a in n.args))

    def source(self, per_pair: str, per_key: str = "") -> str:
        """The loops, with the caller's statements last in each."""
        once, inner, outer, rows, pair = ("\n".join(lines) for lines in self.lines.values())
        return f"""
{once}
for (int i = 0; i < ROWS; i++) {{ {inner} }}
for (int j = 0; j < count; j++) {{ {outer} }}
for (int i = 0; i < ROWS; i++) for (int j = 0; j < count; j++) {{ {rows} }}
for (int j = 0; j < count; j++) {{
#pragma omp simd
for (int i = 0; i < ROWS; i++) {{
{pair}
{per_pair}
}}
{per_key}
}}
"""

    def tensors(self) -> list[torch.Tensor]:
        """For formulas of constants."""
        return [n.static.on(torch.device("cpu"), n.dtype) for n in self.tables]


def pointers(tensors: Sequence[torch.Tensor]) -> ctypes.Array[ctypes.c_void_p]:
    """The caller must keep `tensors` alive."""
    return (ctypes.c_void_p * len(tensors))(*(t.data_ptr() for t in tensors))
