"""From a strip's scores to its lists.

`reach` has four numbers for each tile of queries: the span of keys that its rows of `scores` hold,
and the span of their candidates. A row's length is rounded up to 16, the unit of its stride.
"""

import triton
import triton.language as tl

from flexattn_zoo.backends.lists.kernels.common import kernel

NEVER = tl.constexpr(-(2**31))
FORCED = tl.constexpr(2**31 - 1)


@triton.jit
def _order(score):
    """Integers that compare as `Ranking` says."""
    bits = score.to(tl.int32, bitcast=True)
    order = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    order = tl.where(score != score, 0x7F7FFFFF, tl.minimum(order, 0x7F7FFFFF))
    return tl.where(score == float("-inf"), NEVER, order)


@triton.jit
def _queries(reach, q_len, strip_start, strip, GROUPS: tl.constexpr, QUERIES: tl.constexpr):
    tiles = (strip + QUERIES - 1) // QUERIES
    group, first = tl.program_id(0) // tiles, tl.program_id(0) % tiles * QUERIES
    row = first + tl.arange(0, QUERIES)
    tile = tl.minimum(strip_start + first, q_len - 1) // 128
    reach += (group // GROUPS * ((q_len + 127) // 128) + tile) * 4
    return group, row, (row < strip) & (strip_start + row < q_len), reach


@kernel
def rank(
    scores, orders, reach, starts, stops, scored_stops, taps, tables,
    q_len, strip_start, strip, row_stride, order_stride, block_stride,
    KNOWN: tl.constexpr, MASK: tl.constexpr, FORCING_HEADS: tl.constexpr,
    HEADS: tl.constexpr, PER_LIST: tl.constexpr, BLOCKS: tl.constexpr, SCORED: tl.constexpr,
    TAPS: tl.constexpr, QUERIES: tl.constexpr, CANDIDATES: tl.constexpr, MEMBERS: tl.constexpr,
):  # fmt: skip
    """Each block's order from its keys' scores. `MASK` is `always`."""
    group, row, is_row, reach = _queries(
        reach, q_len, strip_start, strip, HEADS // PER_LIST, QUERIES
    )
    b, first_head = group // (HEADS // PER_LIST), group % (HEADS // PER_LIST) * PER_LIST
    lo, hi = tl.load(reach), tl.load(reach + 1)
    lowest, length = tl.load(reach + 2), tl.load(reach + 3) - tl.load(reach + 2)
    if tl.program_id(1) * CANDIDATES < (length + 15) // 16 * 16:
        at = tl.program_id(1) * CANDIDATES + tl.arange(0, CANDIDATES)
        start = lowest + at
        stop = tl.where(at < length, start + 1, 0)
        scored_stop = stop
        if BLOCKS:
            block = b * block_stride + lowest + at
            start, stop = (
                tl.load(starts + block, at < length, 0),
                tl.load(stops + block, at < length, 0),
            )
            scored_stop = tl.load(scored_stops + block, at < length, 0)
        row_at = group.to(tl.int64) * strip + row
        query = tl.minimum(strip_start + row, q_len - 1)[:, None, None]
        order = tl.full([QUERIES, CANDIDATES], NEVER, tl.int32)
        total = tl.full([QUERIES, CANDIDATES], 0, tl.float32)
        forced = tl.full([QUERIES, CANDIDATES], 0, tl.int32)
        for first in range(0, SCORED, MEMBERS):
            member = first + tl.arange(0, MEMBERS)[None, None, :]
            key = start[None, :, None] + member
            is_held = is_row[:, None, None] & (key >= lo) & (key < hi)
            places = scores + (row_at * row_stride * 16)[:, None, None] + (key - lo)
            score = tl.load(places, is_held & (key < scored_stop[None, :, None]), float("-inf"))
            order = tl.maximum(order, tl.max(_order(score), 2))
            if TAPS:
                weight = tl.load(taps + member, member < SCORED, 0.0)
                total += tl.sum(tl.where(score == float("-inf"), 0.0, score * weight), 2)
            for h in range(FORCING_HEADS):
                shown = MASK(tables, KNOWN(tables, b, first_head + h, query), key)
                shown = shown & is_held & (key < stop[None, :, None])
                forced = tl.maximum(forced, tl.max(shown.to(tl.int32), 2))
        if TAPS:
            order = tl.where(order == NEVER, NEVER, _order(total))
        places = orders + (row_at * order_stride * 16)[:, None] + at[None, :]
        exists = is_row[:, None] & (at < (length + 15) // 16 * 16)[None, :]
        tl.store(places, tl.where(forced > 0, FORCED, order), exists)


@triton.jit
def _read(rows, is_row, at, length):
    exists = is_row[:, None] & (at < length)
    if rows.dtype.element_ty == tl.int32:
        order = tl.load(rows + at, exists, NEVER)
    else:
        order = _order(tl.load(rows + at, exists, float("-inf")))
    return order


@kernel
def pick(
    orders, indices, reach, q_len, strip_start, strip, order_stride, count,
    HEADS: tl.constexpr, PER_LIST: tl.constexpr, QUERIES: tl.constexpr, CANDIDATES: tl.constexpr,
):  # fmt: skip
    """Finds each row's cut, two bits a pass, then lists what makes it. `orders` may be scores."""
    group, row, is_row, reach = _queries(
        reach, q_len, strip_start, strip, HEADS // PER_LIST, QUERIES
    )
    lowest = tl.load(reach + 2)
    length = (tl.load(reach + 3) - lowest + 15) // 16 * 16
    rows = orders + ((group.to(tl.int64) * strip + row) * order_stride * 16)[:, None]
    column = tl.arange(0, CANDIDATES)[None, :]

    cut = tl.full([QUERIES], NEVER, tl.int32)
    reaching = tl.where(is_row, length, 0)  # how many are at the cut or above it
    above = tl.full([QUERIES], 0, tl.int32)  # and how many are above all that it may still become
    step = tl.full([], 2**30, tl.int32)
    while (step > 0) & (tl.max(reaching, 0) > count):
        low = cut + step
        middle = low + step
        high = middle + step
        lows = tl.full([QUERIES, CANDIDATES], 0, tl.int32)
        middles, highs = lows, lows
        for first in range(0, length, CANDIDATES):
            order = _read(rows, is_row, first + column, length)
            lows += (order >= low[:, None]).to(tl.int32)
            middles += (order >= middle[:, None]).to(tl.int32)
            highs += (order >= high[:, None]).to(tl.int32)
        at_low, at_middle, at_high = tl.sum(lows, 1), tl.sum(middles, 1), tl.sum(highs, 1)
        is_low, is_middle, is_high = at_low >= count, at_middle >= count, at_high >= count
        cut = tl.where(is_high, high, tl.where(is_middle, middle, tl.where(is_low, low, cut)))
        reaching = tl.where(is_middle, at_middle, tl.where(is_low, at_low, reaching))
        reaching = tl.where(is_high, at_high, reaching)
        above = tl.where(is_high, above, tl.where(is_middle, at_high, at_middle))
        above = tl.where(is_low, above, at_low)
        step = step >> 2

    lists = indices + ((group.to(tl.int64) * q_len + strip_start + row) * count)[:, None]
    filled, ties_left = tl.full([QUERIES], 0, tl.int32), count - above
    for first in range(0, length, CANDIDATES):
        order = _read(rows, is_row, first + column, length)
        ties = ((order == cut[:, None]) & (order != NEVER)).to(tl.int32)
        is_first_tie = (ties > 0) & (tl.cumsum(ties, 1) <= ties_left[:, None])
        taken = ((order > cut[:, None]) | is_first_tie).to(tl.int32)
        place = filled[:, None] + tl.cumsum(taken, 1) - 1
        tl.store(lists + place, lowest + first + column, (taken > 0) & (place < count))
        filled, ties_left = filled + tl.sum(taken, 1), ties_left - tl.sum(ties, 1)
    for first in range(0, count, CANDIDATES):
        place = first + column
        tl.store(lists + place, -1, is_row[:, None] & (place >= filled[:, None]) & (place < count))
