"""Reverse-mode derivatives of a formula, as formulas. The rules are autograd's, kinks included."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection

from flexattn_zoo.formula.dtypes import STEPS
from flexattn_zoo.formula.expr import CLAMPS, Expr, Operand, all_of, apply, cast, number, walk
from flexattn_zoo.formula.operators import Unsupported, slopes_at

_FLAT = STEPS | {"detach"}


def gradients(root: Expr, grad: Expr, leaves: Collection[Expr]) -> dict[Expr, Expr]:
    """The gradient of each of `leaves`, given that of `root`."""
    nodes, active = walk(root), set(leaves)
    for n in nodes:
        passes_on = n.dtype.is_floating_point and n.op not in _FLAT
        if passes_on and not active.isdisjoint(n.args):
            active.add(n)
    found = {root: cast(grad, root.dtype)} if root in active else {}
    for n in reversed(nodes):
        if n not in found or n in leaves:
            continue
        if n.op not in _RULES:
            raise Unsupported(n.op)
        for arg, part in zip(n.args, _RULES[n.op](found[n], n, *n.args), strict=True):
            if arg in active:
                part = cast(part, arg.dtype)
                found[arg] = found[arg] + part if arg in found else part
    return {leaf: found.get(leaf, number(0, leaf.dtype)) for leaf in leaves}


def _over(a: Operand, b: Operand) -> Expr:
    return apply("div", a, b)


def _unless(condition: Expr, value: Expr) -> Expr:
    return apply("where", condition, 0, value)


def _one_minus(x: Expr) -> Expr:
    return apply("sub", 1, x)


def _selection(g: Expr, a: Expr, b: Expr, loses: str) -> tuple[Expr, Expr]:
    shared = apply("where", apply("eq", a, b), g * 0.5, g)
    return _unless(apply(loses, a, b), shared), _unless(apply(loses, b, a), shared)


def _power(g: Expr, y: Expr, base: Expr, exponent: Expr) -> tuple[Expr, Expr]:
    slope = exponent * apply("pow", base, exponent - 1)
    is_pinned = apply("eq", base, 0) & (exponent >= 0)
    return (
        _unless(apply("eq", exponent, 0), g * slope),
        g * _unless(is_pinned, y * apply("log", base)),
    )


def _clamped(g: Expr, y: Expr, *args: Expr) -> tuple[Expr, ...]:
    """Torch's versions share out ties differently, so ask it about each order of the operands."""
    given = [at for at, x in enumerate(args) if x.op != "literal"]
    parts, orders = [number(0, g.dtype)] * len(args), set()
    for values in itertools.product((0.0, 1.0, 2.0), repeat=len(given)):
        pairs = itertools.combinations(zip(given, values, strict=True), 2)
        order = all_of(
            apply("lt" if x < z else "gt" if x > z else "eq", args[i], args[j])
            for (i, x), (j, z) in pairs
        )
        if order not in orders:
            orders.add(order)
            point = map(dict(zip(given, values, strict=True)).get, range(len(args)))
            slopes = zip(parts, slopes_at(y.op, *point), strict=True)
            parts = [
                apply("where", order, g * slope, old) if slope else old for old, slope in slopes
            ]
    return tuple(parts)


# Each takes the result's gradient, the result and the operands.
_RULES: dict[str, Callable[..., tuple[Expr, ...]]] = {
    "cast": lambda g, y, x: (g,),
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, g * -1),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (_over(g, b), g * -1 * _over(y, b)),
    "where": lambda g, y, c, a, b: (c, _unless(~c, g), _unless(c, g)),
    "minimum": lambda g, y, a, b: _selection(g, a, b, "gt"),
    "maximum": lambda g, y, a, b: _selection(g, a, b, "lt"),
    **dict.fromkeys(CLAMPS, _clamped),
    "pow": _power,
    "neg": lambda g, y, x: (g * -1,),
    "abs": lambda g, y, x: (g * apply("sign", x),),
    "relu": lambda g, y, x: (_unless(apply("le", y, 0), g),),
    "reciprocal": lambda g, y, x: (g * -1 * (y * y),),
    "sqrt": lambda g, y, x: (_over(g, y * 2),),
    "rsqrt": lambda g, y, x: (g * -0.5 * (y * y * y),),
    "exp": lambda g, y, x: (g * y,),
    "exp2": lambda g, y, x: (g * y * math.log(2),),
    "expm1": lambda g, y, x: (g * (y + 1),),
    "log": lambda g, y, x: (_over(g, x),),
    "log2": lambda g, y, x: (_over(g, x * math.log(2)),),
    "log1p": lambda g, y, x: (_over(g, x + 1),),
    "tanh": lambda g, y, x: (g * _one_minus(y * y),),
    "sigmoid": lambda g, y, x: (g * _one_minus(y) * y,),
    "erf": lambda g, y, x: (g * apply("exp", x * x * -1) * (2 / math.sqrt(math.pi)),),
    "atan": lambda g, y, x: (_over(g, x * x + 1),),
    "sin": lambda g, y, x: (g * apply("cos", x),),
    "cos": lambda g, y, x: (g * -1 * apply("sin", x),),
}
