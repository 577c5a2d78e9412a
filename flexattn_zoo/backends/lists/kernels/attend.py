"""Attention over lists. The matrix rows are the heads and queries that share a list and a key head.

A head's channels come in two parts, `FRONT` and `BACK`, so that 576 is not padded to 1,024.
"""

import triton
import triton.language as tl

from flexattn_zoo.backends.lists.kernels.common import (
    add,
    channels,
    kernel,
    listed,
    offsets,
    product,
    read,
    used,
    write,
)


@triton.jit
def _rows(
    runs, run_count,
    HEADS: tl.constexpr, TEAM: tl.constexpr, TILE_HEADS: tl.constexpr, ROWS: tl.constexpr,
    RUNS: tl.constexpr,
):  # fmt: skip
    """The batch row, the list and the team's first head; then each row's head and query."""
    PARTS: tl.constexpr = (TEAM + TILE_HEADS - 1) // TILE_HEADS
    program, row = tl.program_id(0), tl.arange(0, ROWS)
    run, lane = program // PARTS % run_count, program // PARTS // run_count
    b, leader = lane // (HEADS // TEAM), lane % (HEADS // TEAM) * TEAM
    member = program % PARTS * TILE_HEADS + row % TILE_HEADS
    first, stop, number = run, run + 1, run
    if RUNS:
        runs += (b * run_count + run) * 3
        first, stop, number = tl.load(runs), tl.load(runs + 1), tl.load(runs + 2)
    query = first + row // TILE_HEADS
    is_row = (member < TEAM) & (query < stop)
    query = tl.where(is_row, query, first)
    return b, number, leader, first, leader + tl.minimum(member, TEAM - 1), query, is_row


@triton.jit
def _shown(
    source, at, tables, known,
    MASK: tl.constexpr, WIDTH: tl.constexpr, BLOCKS: tl.constexpr, UNEVEN: tl.constexpr,
):  # fmt: skip
    """With -1 also for a key that no row sees, which is then never loaded: it may hold NaN."""
    keys = listed(source, at, WIDTH, BLOCKS)
    if UNEVEN:
        seen = tl.max(MASK(tables, known, tl.maximum(keys, 0)[None, :]).to(tl.int32), 0) > 0
    else:
        seen = MASK(tables, known, tl.maximum(keys, 0))
    return tl.where(seen, keys, -1)


@kernel
def forward(
    q, k, v, out, lse, max_logits, indices, runs, starts, stops, tables,
    q_b: tl.int64, q_h: tl.int64, q_t: tl.int64, k_b: tl.int64, k_h: tl.int64, k_t: tl.int64,
    v_b: tl.int64, v_h: tl.int64, v_t: tl.int64,
    out_b: tl.int64, out_h: tl.int64, out_t: tl.int64,
    q_len, list_count, count, limit, block_stride, run_count, scale, boost,
    KNOWN: tl.constexpr, MASK: tl.constexpr, CHANGE: tl.constexpr, KEEP: tl.constexpr,
    HEADS: tl.constexpr, PER_KEY: tl.constexpr, PER_LIST: tl.constexpr, TEAM: tl.constexpr,
    SIZE: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr, ALIGN: tl.constexpr,
    V_SIZE: tl.constexpr, V_PADDED: tl.constexpr, LATENT: tl.constexpr,
    WIDTH: tl.constexpr, BLOCKS: tl.constexpr, RUNS: tl.constexpr, SHARED: tl.constexpr,
    UNEVEN: tl.constexpr, DROPS: tl.constexpr,
    ROWS: tl.constexpr, TILE_HEADS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    b, number, leader, first_query, h, query, is_row = _rows(
        runs, run_count, HEADS, TEAM, TILE_HEADS, ROWS, RUNS
    )
    known = KNOWN(tables, b, h[:, None], query[:, None] if SHARED else first_query)
    group = b * (HEADS // PER_LIST) + leader // PER_LIST
    indices += (group.to(tl.int64) * list_count + number) * count
    source = (indices, count, limit, starts + b * block_stride, stops + b * block_stride)

    q_at = offsets(b, h, query, q_b, q_h, q_t, ALIGN)
    q_front = read(q, q_at, is_row, 0, FRONT, SIZE)
    if BACK > 0:
        q_back = read(q, q_at, is_row, FRONT, BACK, SIZE)
    top = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.full([ROWS], 0, tl.float32)
    mixed = tl.full([ROWS, V_PADDED], 0, tl.float32)
    # The list is read one trip ahead, so that the keys' loads wait for no other load.
    keys = _shown(source, tl.arange(0, KEYS), tables, known, MASK, WIDTH, BLOCKS, UNEVEN)
    for first in range(0, used(indices, count) * WIDTH, KEYS):
        is_key, key = keys >= 0, tl.maximum(keys, 0)
        k_at = offsets(b, leader // PER_KEY, key, k_b, k_h, k_t, ALIGN)
        k_front = read(k, k_at, is_key, 0, FRONT, SIZE)
        score = product(q_front, tl.trans(k_front), tl.full([ROWS, KEYS], 0, tl.float32))
        if BACK > 0:
            score = product(q_back, tl.trans(read(k, k_at, is_key, FRONT, BACK, SIZE)), score)
        visible = is_key[None, :]
        if UNEVEN:
            visible = visible & MASK(tables, known, key[None, :])
        score = tl.where(visible, CHANGE(tables, known, key[None, :], score * scale), float("-inf"))

        new_top = tl.maximum(top, tl.max(score, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        weights, fading = tl.exp(score - shift[:, None]), tl.exp(top - shift)
        top, total = new_top, total * fading + tl.sum(weights, 1)
        if DROPS:
            weights = tl.where(KEEP(tables, known, key[None, :]), weights, 0.0)
        if LATENT:
            values = k_front
        else:
            v_at = offsets(b, leader // PER_KEY, key, v_b, v_h, v_t, ALIGN)
            values = read(v, v_at, is_key, 0, V_PADDED, V_SIZE)
        mixed = product(weights.to(values.dtype), values, mixed * fading[:, None])
        ahead = first + KEYS + tl.arange(0, KEYS)
        keys = _shown(source, ahead, tables, known, MASK, WIDTH, BLOCKS, UNEVEN)

    is_empty = total == 0
    total = tl.where(is_empty, 1.0, total)
    mixed = tl.where(is_empty[:, None], 0.0, mixed * (boost / total)[:, None])
    write(out, offsets(b, h, query, out_b, out_h, out_t, ALIGN), is_row, mixed, 0, V_SIZE)
    row_at = (b * HEADS + h).to(tl.int64) * q_len + query
    tl.store(lse + row_at, top + tl.log(total), is_row)
    tl.store(max_logits + row_at, top, is_row)


@triton.jit
def _push(
    totals, at, is_key, weights, rows, factor,
    FIRST: tl.constexpr, SIZE: tl.constexpr, TALL: tl.constexpr, PASS: tl.constexpr,
):  # fmt: skip
    """Add `weights.T @ rows` to the keys `at`."""
    if TALL:  # the newer tensor instructions need 64 rows, and the older ones spill this way round
        zeros = tl.full([rows.shape[1], weights.shape[1]], 0, tl.float32)
        grads = tl.trans(product(tl.trans(rows), weights, zeros))
    else:
        zeros = tl.full([weights.shape[1], rows.shape[1]], 0, tl.float32)
        grads = product(tl.trans(weights), rows, zeros)
    places, exists = channels(at * SIZE, is_key, FIRST, rows.shape[1], SIZE)
    add(totals, places, grads * factor, exists, PASS)


@kernel
def backward(
    q, k, v, out, grad_out, dq, dk, dv, lse, grad_lse, grad_scores, verdict,
    indices, runs, starts, stops, tables, totals,
    q_b: tl.int64, q_h: tl.int64, q_t: tl.int64, k_b: tl.int64, k_h: tl.int64, k_t: tl.int64,
    v_b: tl.int64, v_h: tl.int64, v_t: tl.int64,
    out_b: tl.int64, out_h: tl.int64, out_t: tl.int64,
    grad_out_b: tl.int64, grad_out_h: tl.int64, grad_out_t: tl.int64,
    dq_b: tl.int64, dq_h: tl.int64, dq_t: tl.int64,
    q_len, kv_len, list_count, count, limit, block_stride, run_count, has_grad_lse, scale, boost,
    KNOWN: tl.constexpr, MASK: tl.constexpr, CHANGE: tl.constexpr, KEEP: tl.constexpr,
    PULL: tl.constexpr, TALL: tl.constexpr,
    HEADS: tl.constexpr, PER_KEY: tl.constexpr, PER_LIST: tl.constexpr, TEAM: tl.constexpr,
    SIZE: tl.constexpr, FRONT: tl.constexpr, BACK: tl.constexpr, ALIGN: tl.constexpr,
    V_SIZE: tl.constexpr, V_PADDED: tl.constexpr, LATENT: tl.constexpr,
    WIDTH: tl.constexpr, BLOCKS: tl.constexpr, RUNS: tl.constexpr, SHARED: tl.constexpr,
    UNEVEN: tl.constexpr, DROPS: tl.constexpr, ATTENDS: tl.constexpr, CHECKS: tl.constexpr,
    ROWS: tl.constexpr, TILE_HEADS: tl.constexpr, KEYS: tl.constexpr, PASS: tl.constexpr,
):  # fmt: skip
    """Of attention, or unless `ATTENDS` of the listed keys' scores."""
    b, number, leader, first_query, h, query, is_row = _rows(
        runs, run_count, HEADS, TEAM, TILE_HEADS, ROWS, RUNS
    )
    known = KNOWN(tables, b, h[:, None], query[:, None] if SHARED else first_query)
    group = (b * (HEADS // PER_LIST) + leader // PER_LIST).to(tl.int64)
    indices += (group * list_count + number) * count
    source = (indices, count, limit, starts + b * block_stride, stops + b * block_stride)
    lane = (b * (HEADS // PER_KEY) + leader // PER_KEY).to(tl.int64) * kv_len

    sees = is_row
    if ATTENDS:
        row_at = (b * HEADS + h).to(tl.int64) * q_len + query
        shift = tl.load(lse + row_at, is_row, float("-inf"))
        sees = shift != float("-inf")  # the others are not loaded either
        grad_at = offsets(b, h, query, grad_out_b, grad_out_h, grad_out_t, ALIGN)
        upstream = read(grad_out, grad_at, sees, 0, V_PADDED, V_SIZE)
        out_at = offsets(b, h, query, out_b, out_h, out_t, ALIGN)
        result = read(out, out_at, sees, 0, V_PADDED, V_SIZE).to(tl.float32)
        lift = tl.load(grad_lse + row_at, sees & (has_grad_lse != 0), 0.0)
        delta = tl.sum(upstream.to(tl.float32) * result, 1) - lift
        if CHECKS:  # as `has_recoverable_weights` does
            matters = (tl.max(tl.abs(upstream.to(tl.float32)), 1) != 0) | (lift != 0)
            is_lost = matters & (tl.abs(shift) > 524288.0) & (tl.abs(shift) != float("inf"))
            tl.store(verdict, 0, tl.max(is_lost.to(tl.int32), 0) > 0)
    else:
        grad_scores += (group * q_len + first_query) * count * WIDTH
    q_at = offsets(b, h, query, q_b, q_h, q_t, ALIGN)
    q_front = read(q, q_at, sees, 0, FRONT, SIZE)
    dq_front = tl.full([ROWS, FRONT], 0, tl.float32)
    if BACK > 0:
        q_back = read(q, q_at, sees, FRONT, BACK, SIZE)
        dq_back = tl.full([ROWS, BACK], 0, tl.float32)

    keys = _shown(source, tl.arange(0, KEYS), tables, known, MASK, WIDTH, BLOCKS, UNEVEN)
    for first in range(0, used(indices, count) * WIDTH, KEYS):
        is_key, key = keys >= 0, tl.maximum(keys, 0)
        k_at = offsets(b, leader // PER_KEY, key, k_b, k_h, k_t, ALIGN)
        k_front = read(k, k_at, is_key, 0, FRONT, SIZE)
        score = product(q_front, tl.trans(k_front), tl.full([ROWS, KEYS], 0, tl.float32))
        if BACK > 0:
            k_back = read(k, k_at, is_key, FRONT, BACK, SIZE)
            score = product(q_back, tl.trans(k_back), score)
        score, visible = score * scale, sees[:, None] & is_key[None, :]
        if UNEVEN:
            visible = visible & MASK(tables, known, key[None, :])

        if ATTENDS:
            changed = CHANGE(tables, known, key[None, :], score)
            weights = tl.where(visible, tl.exp(changed - shift[:, None]), 0.0)
            if LATENT:
                values = k_front
            else:
                v_at = offsets(b, leader // PER_KEY, key, v_b, v_h, v_t, ALIGN)
                values = read(v, v_at, is_key, 0, V_PADDED, V_SIZE)
            grad = product(upstream, tl.trans(values), tl.full([ROWS, KEYS], 0, tl.float32))
            kept = weights
            if DROPS:
                keep = KEEP(tables, known, key[None, :])
                kept, grad = tl.where(keep, weights, 0.0), tl.where(keep, grad * boost, 0.0)
            grad = weights * (grad - delta[:, None])
            kept = kept.to(upstream.dtype)
            _push(dv, lane + key, is_key, kept, upstream, boost, 0, V_SIZE, TALL, PASS)
        else:
            grad = tl.load(grad_scores + first + tl.arange(0, KEYS), is_key, 0.0)[None, :]
        grad = PULL(tables, known, key[None, :], score, grad, visible, totals, PASS)
        grad = tl.where(visible, grad, 0.0).to(q_front.dtype)

        dq_front = product(grad, k_front, dq_front)
        _push(dk, lane + key, is_key, grad, q_front, scale, 0, SIZE, TALL, PASS)
        if BACK > 0:
            dq_back = product(grad, k_back, dq_back)
            _push(dk, lane + key, is_key, grad, q_back, scale, FRONT, SIZE, TALL, PASS)
        ahead = first + KEYS + tl.arange(0, KEYS)
        keys = _shown(source, ahead, tables, known, MASK, WIDTH, BLOCKS, UNEVEN)

    dq_at = offsets(b, h, query, dq_b, dq_h, dq_t, ALIGN)
    write(dq, dq_at, is_row, tl.where(sees[:, None], dq_front * scale, 0.0), 0, SIZE)
    if BACK > 0:
        write(dq, dq_at, is_row, tl.where(sees[:, None], dq_back * scale, 0.0), FRONT, SIZE)
