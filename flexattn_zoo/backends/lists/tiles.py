"""Tiles that fit the GPU by an upper estimate, which tests/builds holds against the compiler.

They follow from the head shape alone, so no length brings a compile or another order of sums.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from flexattn_zoo.backends.flex.tiles import SHARED_MEMORY, USUAL_SHARED_MEMORY
from flexattn_zoo.backends.kernel import Shape

LEAST = 16  # of a product's sides
MOST_SUMS = 144  # that a thread accumulates, of its 255 registers
# The keys in one trip of a loop, and the trips in flight. The best come first.
_BACKWARD = ((64, 2), (32, 2), (16, 2))
STREAMS = {
    "forward": ((64, 3), (32, 3), (32, 2), (16, 2)),
    "score": ((64, 3), (64, 2), (32, 3), (32, 2), (16, 2)),
    "backward": _BACKWARD,
    "score backward": _BACKWARD,
}


class Tile(NamedTuple):
    rows: int  # heads times queries
    keys: int
    warps: int
    stages: int


def padded(size: int, least: int = LEAST) -> int:
    return max(1 << (size - 1).bit_length(), least)


def halves(size: int) -> tuple[int, int]:
    """Two powers of two that hold a head's channels. The second may be 0."""
    whole = padded(size)
    back = padded(size - whole // 2)
    return (whole // 2, back) if whole // 2 + back < whole else (whole, 0)


def team(shape: Shape, groups: int) -> int:
    """How many heads share both a list and a key head."""
    return math.gcd(shape.heads // groups, shape.heads // shape.kv_heads)


def capability(shape: Shape) -> tuple[int, int]:
    """The interpreter gets an H100's tiles."""
    return shape.capability if shape.is_cuda else (9, 0)


def fitting(shape: Shape, work: str, rows: int, is_latent: bool = False) -> Tile | None:
    """For at most `rows`. `work` is one of `STREAMS`."""
    limit, size = SHARED_MEMORY.get(capability(shape), USUAL_SHARED_MEMORY), shape.dtype.itemsize
    qk, v = sum(halves(shape.head_dim)), 0 if "score" in work else padded(shape.v_head_dim)
    is_backward = "backward" in work
    # In float32 a product holds its operands' high and low digits, or is too large to be fast.
    copies, most = (1, 128) if size == 2 else (2, 32) if qk < 512 else (1, LEAST)
    for height in (n for n in (128, 64, 32, 16) if n <= min(padded(rows), most)):
        # Below 64 rows, backward holds them in two layouts.
        resident = height * (qk + v * is_backward) * size * copies
        resident *= 2 if is_backward and height < 64 else 1
        for keys, stages in (*STREAMS[work], *[(LEAST, 1)] * (height == LEAST)):
            # Older tensor instructions take their operands from registers, which is one stage.
            buffers = stages - ((keys if work == "score" else height) < 64) + copies - 1
            buffers += 2 * (capability(shape)[0] in (10, 11) and height >= 64 and work == "forward")
            streamed = buffers * keys * (qk + v * (not is_latent)) * size
            rearranged = 4 * keys * (max(qk, v) if is_backward or stages == 1 else height * copies)
            sums = (height + keys) * qk + keys * v if is_backward else height * (v + keys)
            warps = 4 if sums * copies * (1 + is_backward) <= MOST_SUMS * 32 * 3 else 8
            has_registers = sums <= MOST_SUMS * 32 * warps or (height, keys) == (LEAST, LEAST)
            if keys <= most and has_registers and resident + streamed + rearranged + 1024 <= limit:
                return Tile(height, keys, warps, stages)
    return None
