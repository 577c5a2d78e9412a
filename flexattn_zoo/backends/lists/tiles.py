"""Tiles that fit the GPU by an upper estimate, which tests/builds holds against the compiler.

They follow from the head shape alone, so no length brings a compile or another order of sums.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from flexattn_zoo.backends.flex.tiles import SHARED_MEMORY, USUAL_SHARED_MEMORY
from flexattn_zoo.backends.kernel import Shape

LEAST = 16  # of a product's sides
MOST_SUMS = 144  # that a thread accumulates, of its 255 registers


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
    """For at most `rows`. `work` is "forward", "backward", "score" or "score backward"."""
    limit, size = SHARED_MEMORY.get(capability(shape), USUAL_SHARED_MEMORY), shape.dtype.itemsize
    qk, v = sum(halves(shape.head_dim)), 0 if "score" in work else padded(shape.v_head_dim)
    is_backward = "backward" in work
    copies = 2 if shape.dtype == torch.float32 else 1  # its high and its low digits
    for height in (n for n in (128, 64, 32, 16) if n <= padded(rows)):
        for keys, stages in ((64, 2), (32, 2), (16, 2), (16, 1)):
            resident = height * (qk + v * is_backward) * size * copies
            streamed = (stages + copies - 1) * keys * (qk + v * (not is_latent)) * size
            rearranged = 4 * keys * max(height * 2, max(qk, v) * is_backward)
            sums = (height + keys) * max(qk, v) if is_backward else height * (v + keys)
            warps = 4 if sums <= MOST_SUMS * 32 * 2 else 8
            has_registers = sums <= MOST_SUMS * 32 * warps
            if has_registers and resident + streamed + rearranged + 1024 <= limit:
                return Tile(height, keys, warps, stages)
    return None
