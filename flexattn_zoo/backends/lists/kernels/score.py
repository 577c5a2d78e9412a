"""The changed scores, summed over a group's heads: at a list's keys, or at a span of all keys.

Keys are the matrix rows, and a few queries' heads its columns. So one query wastes little, and the
order of the sum depends on the head shape alone.
"""

import triton
import triton.language as tl

from flexattn_zoo.backends.lists.kernels.common import kernel, listed, offsets, product, read


@triton.jit
def _keys(source, at, LISTED: tl.constexpr, WIDTH: tl.constexpr, BLOCKS: tl.constexpr):
    if LISTED:
        keys = listed(source, at, WIDTH, BLOCKS)
    else:
        keys = tl.where(source[0] + at < source[1], source[0] + at, -1)
    return keys


@kernel
def score(
    q, k, scores, indices, runs, starts, stops, reach, tables,
    q_b: tl.int64, q_h: tl.int64, q_t: tl.int64, k_b: tl.int64, k_h: tl.int64, k_t: tl.int64,
    q_len, strip_start, strip, row_stride, list_count, count, limit, block_stride, segment, scale,
    KNOWN: tl.constexpr, MASK: tl.constexpr, CHANGE: tl.constexpr,
    HEADS: tl.constexpr, PER_KEY: tl.constexpr, PER_LIST: tl.constexpr, TEAM: tl.constexpr,
    SIZE: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr, ALIGN: tl.constexpr,
    LISTED: tl.constexpr, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, RUNS: tl.constexpr,
    UNEVEN: tl.constexpr, GROUP_PADDED: tl.constexpr,
    ROWS: tl.constexpr, TILE_HEADS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Fills `scores`, `[batch, groups, strip, ...]`. A program takes `segment` places of a row."""
    QUERIES: tl.constexpr = 1 if LISTED else ROWS // TILE_HEADS
    COLUMNS: tl.constexpr = QUERIES * TILE_HEADS
    TEAM_PARTS: tl.constexpr = (TEAM + TILE_HEADS - 1) // TILE_HEADS
    PARTS: tl.constexpr = PER_LIST // TEAM * TEAM_PARTS
    tiles = (strip + QUERIES - 1) // QUERIES
    group, first_row = tl.program_id(0) // tiles, tl.program_id(0) % tiles * QUERIES
    b, first_head = group // (HEADS // PER_LIST), group % (HEADS // PER_LIST) * PER_LIST
    first_query = strip_start + first_row
    row = first_row + tl.arange(0, QUERIES)[None, :, None]
    is_row = (row < strip) & (strip_start + row < q_len)
    query = tl.minimum(strip_start + row, q_len - 1)
    row_at = (group.to(tl.int64) * strip + row) * row_stride
    if LISTED:
        number = first_query
        if RUNS:
            number = tl.load(runs + (b * q_len + first_query) * 3 + 2)
        indices += (group.to(tl.int64) * list_count + number) * count
        source = (indices, count, limit, starts + b * block_stride, stops + b * block_stride)
        length = count * WIDTH
    else:
        reach += (b * ((q_len + 127) // 128) + tl.minimum(first_query, q_len - 1) // 128) * 4
        source = (tl.load(reach), tl.load(reach + 1))
        row_at, length = row_at * 16, (source[1] - source[0] + 15) // 16 * 16
    start = tl.program_id(1) * segment
    stop = tl.minimum(start + segment, length)
    every_head = first_head + tl.minimum(tl.arange(0, GROUP_PADDED), PER_LIST - 1)
    of_group = KNOWN(tables, b, every_head[None, None, :], query)

    for part in range(PARTS):
        leader = first_head + part // TEAM_PARTS * TEAM
        first_member = part % TEAM_PARTS * TILE_HEADS
        member = first_member + tl.arange(0, TILE_HEADS)[None, None, :]
        known = KNOWN(tables, b, leader + tl.minimum(member, TEAM - 1), query)
        column = tl.arange(0, COLUMNS)
        q_member, q_query = first_member + column % TILE_HEADS, first_query + column // TILE_HEADS
        q_at = offsets(b, leader + q_member, q_query, q_b, q_h, q_t, ALIGN)
        is_column = (q_member < TEAM) & (q_query < q_len) & (start < stop)
        q_front = read(q, q_at, is_column, 0, FRONT, SIZE).to(k.dtype.element_ty)
        if BACK > 0:
            q_back = read(q, q_at, is_column, FRONT, BACK, SIZE).to(q_front.dtype)

        keys = _keys(source, start + tl.arange(0, KEYS), LISTED, WIDTH, BLOCKS)
        for first in range(start, stop, KEYS):
            at = first + tl.arange(0, KEYS)
            if not LISTED:
                keys = _keys(source, at, LISTED, WIDTH, BLOCKS)
            is_key, key = keys >= 0, tl.maximum(keys, 0)
            k_at = offsets(b, leader // PER_KEY, key, k_b, k_h, k_t, ALIGN)
            dots = tl.full([KEYS, COLUMNS], 0, tl.float32)
            k_front = read(k, k_at, is_key, 0, FRONT, SIZE)
            dots = product(k_front, tl.trans(q_front), dots)
            if BACK > 0:
                k_back = read(k, k_at, is_key, FRONT, BACK, SIZE)
                dots = product(k_back, tl.trans(q_back), dots)
            dots = tl.reshape(dots * scale, [KEYS, QUERIES, TILE_HEADS])
            changed = CHANGE(tables, known, key[:, None, None], dots)
            if TEAM % TILE_HEADS != 0:
                changed = tl.where(member < TEAM, changed, 0.0)
            seen = MASK(tables, of_group, key[:, None, None]) & is_key[:, None, None]
            if UNEVEN:
                changed = tl.where(MASK(tables, known, key[:, None, None]), changed, 0.0)
                seen = tl.max(seen.to(tl.int32), 2)[:, :, None] > 0
            total = tl.sum(changed, 2)[:, :, None]
            places = scores + row_at + at[:, None, None]
            exists = is_row & (at < length)[:, None, None]
            if PARTS > 1:
                total += tl.load(places, exists & (part > 0), 0.0)
            tl.store(places, tl.where(seen, total, float("-inf")), exists)
            if LISTED:
                keys = _keys(source, at + KEYS, LISTED, WIDTH, BLOCKS)
        if PARTS > 1:
            tl.debug_barrier()  # another thread may read these sums
