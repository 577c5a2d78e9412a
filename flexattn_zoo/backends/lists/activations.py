"""The usual activations and whole powers in simpler operators, with torch's slopes at kinks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from flexattn_zoo.formula.expr import Expr, apply, cast


def _gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


def _softplus(x: Expr, beta: float = 1, threshold: float = 20) -> Expr:
    is_linear = apply("gt", x * beta, threshold)
    bent = apply("log1p", apply("exp", apply("where", is_linear, 0, x * beta)))
    return apply("where", is_linear, x, apply("div", bent, beta))


def _elu(x: Expr, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expr:
    is_linear = apply("gt", x, 0)
    bent = apply("expm1", apply("where", is_linear, 0, x * input_scale))
    return apply("where", is_linear, x, bent * alpha) * scale


def _hardtanh(x: Expr, min_val: float = -1, max_val: float = 1) -> Expr:
    return apply(
        "where", apply("le", x, min_val), min_val, apply("where", x >= max_val, max_val, x)
    )


def _leaky_relu(x: Expr, negative_slope: float = 0.01) -> Expr:
    return apply("where", apply("gt", x, 0), x, x * negative_slope)


_FORMS: dict[str, Callable[..., Expr]] = {
    "gelu": _gelu,
    "softplus": _softplus,
    "elu": _elu,
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "silu": lambda x: x * apply("sigmoid", x),
    "mish": lambda x: x * apply("tanh", _softplus(x)),
}


def spelled_out(old: Expr, new: Expr) -> Expr:
    """A rule for `rewrite`."""
    args: list[Any] = [arg.static if arg.op == "literal" else arg for arg in new.args]
    if new.dtype.is_floating_point:
        return _FORMS[new.op](*args, **dict(new.static)) if new.op in _FORMS else new
    if new.op == "pow" and args[0] == 2:
        return apply("bitwise_left_shift", 1, cast(args[1], new.dtype))
    if new.op == "pow" and args[1] in range(1, 9):
        return functools.reduce(Expr.__mul__, [cast(args[0], new.dtype)] * args[1])
    return new
