"""What a formula's code calls: torch's meaning of the operators that Triton defines otherwise."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def minimum(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def maximum(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def divide(a, b):
    """Correctly rounded, which `/` is not in float32."""
    if a.dtype == tl.float32:
        a, b = tl.broadcast(a, b)
        quotient = tl.div_rn(a, b)
    else:
        quotient = a / b
    return quotient


@triton.jit
def floor_divide(a, b):
    """Of integers. Only a hidden pair may divide by 0."""
    a = tl.where(b < 0, -a, a)
    quotient = tl.where(a < 0, ~a, a) // tl.maximum(tl.abs(b), 1)
    return tl.where(a < 0, ~quotient, quotient)


@triton.jit
def trunc_divide(a, b):
    quotient = floor_divide(a, b)
    return tl.where((quotient < 0) & (quotient * b != a), quotient + 1, quotient)


@triton.jit
def float_remainder(a, b):
    rest = libdevice.fmod(a, b)
    return tl.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


@triton.jit
def float_floor_divide(a, b):
    """As in Python, where `1 // 0.1` is 9."""
    rest = libdevice.fmod(a, b)
    quotient = divide(a - rest, b)
    quotient = tl.where((rest != 0) & ((rest < 0) != (b < 0)), quotient - 1, quotient)
    whole = tl.floor(quotient)
    return tl.where(b == 0, divide(a, b), tl.where(quotient - whole > 0.5, whole + 1, whole))
