"""What the kernels share: reading rows and lists, and adding to gradients."""

import inspect

import triton
import triton.language as tl

_ALIGNED = {"q", "k", "v", "out", "grad_out", "dq", "dk", "dv", "scores", "orders"}


def kernel(function):
    """Triton would compile again whenever a number became 1 or a multiple of 16."""
    names = inspect.signature(function).parameters
    varying = [name for name in names if name.islower() and name not in _ALIGNED]
    return triton.jit(function, do_not_specialize=varying)


@triton.jit
def offsets(b, h, t, b_stride, h_stride, t_stride, ALIGN: tl.constexpr):
    """Strides come in units of `ALIGN`, which tells the compiler how wide a load may be."""
    lane = b.to(tl.int64) * b_stride + h.to(tl.int64) * h_stride
    return (lane + t.to(tl.int64) * t_stride) * ALIGN


@triton.jit
def channels(at, is_real, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr):
    """The places of `COUNT` channels in the rows `at`, and which of them exist."""
    channel = FIRST + tl.arange(0, COUNT)[None, :]
    exists = is_real[:, None]
    if FIRST + COUNT > SIZE:
        exists = exists & (channel < SIZE)
    return at[:, None] + channel, exists


@triton.jit
def read(x, at, is_real, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr):
    places, exists = channels(at, is_real, FIRST, COUNT, SIZE)
    return tl.load(x + places, exists, 0.0)


@triton.jit
def write(x, at, is_real, values, FIRST: tl.constexpr, SIZE: tl.constexpr):
    places, exists = channels(at, is_real, FIRST, values.shape[1], SIZE)
    tl.store(x + places, values.to(x.dtype.element_ty), exists)


@triton.jit
def product(a, b, total):
    """Three TensorFloat-32 products have float32's precision, but take twice its memory."""
    if a.dtype != tl.float32:
        total = tl.dot(a, b, total)
    elif a.shape[0] > 256 or a.shape[1] > 256 or b.shape[1] > 256:
        total = tl.dot(a, b, total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total, input_precision="tf32x3")
    return total


@triton.jit
def listed(source, at, WIDTH: tl.constexpr, BLOCKS: tl.constexpr):
    """The keys at these places of a list whose blocks are spelled out; -1 for none."""
    indices, count, limit, starts, stops = source
    keys = tl.load(indices + at // WIDTH, at // WIDTH < count, -1)
    is_key = (keys >= 0) & (keys < limit)
    if BLOCKS:
        stop = tl.load(stops + keys, is_key, 0)
        keys = tl.load(starts + keys, is_key, 0) + at % WIDTH
        is_key = keys < stop
    return tl.where(is_key, keys, -1)


@triton.jit
def used(indices, count):
    """The length of a list without the -1 at its end."""
    last = tl.full([256], 0, tl.int32)
    for first in range(0, count, 256):
        at = first + tl.arange(0, 256)
        last = tl.where(tl.load(indices + at, at < count, -1) >= 0, at + 1, last)
    return tl.max(last, 0)


@triton.jit
def add(totals, at, values, mask, PASS: tl.constexpr):
    """Pass 0 adds floats, in any order. Passes 1 and 2 are `sums.Exact`'s."""
    if PASS == 0:
        tl.atomic_add(totals + at, values, mask, sem="relaxed")
    else:
        pair = totals + at.to(tl.int64) * 2
        if PASS == 1:
            exponent = (values.to(tl.int32, bitcast=True) >> 23) & 255
            tl.atomic_max(pair, exponent.to(tl.int64), mask, sem="relaxed")
        else:
            unit = ((1023 + 160 - tl.load(pair, mask, 0)) << 52).to(tl.float64, bitcast=True)
            whole = (values.to(tl.float64) * unit).to(tl.int64)
            tl.atomic_add(pair + 1, whole, mask, sem="relaxed")


@triton.jit
def add_to_table(totals, at, values, visible, PASS: tl.constexpr):
    """First sums along the rows or the keys, where those read one element."""
    at = at + tl.full([1, 1], 0, tl.int32)
    values = tl.where(visible, values, 0.0).to(tl.float32)  # a hidden pair's may be NaN
    if at.shape[0] == 1:
        values = tl.sum(values, 0)[None, :]
    if at.shape[1] == 1:
        values = tl.sum(values, 1)[:, None]
    add(totals, at, values, values != 0, PASS)
