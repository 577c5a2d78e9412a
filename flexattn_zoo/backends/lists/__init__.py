"""Our own Triton kernels for chosen keys: selection, attention over lists, and their scores."""

from __future__ import annotations

import os

import torch

from flexattn_zoo import _torch
from flexattn_zoo.backends.kernel import Shape, installed
from flexattn_zoo.backends.lists import tiles
from flexattn_zoo.backends.lists.formulas import Formulas, lowered, lowered_score
from flexattn_zoo.backends.lists.passes import Attention, Scores, sharing
from flexattn_zoo.backends.lists.selecting import Strips
from flexattn_zoo.formula.expr import TRUE
from flexattn_zoo.formula.operators import Unsupported
from flexattn_zoo.planning.lists import Lists, Ranking
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.program import Program

NATIVE = {"lists", "regrouping", "blanking", "dropout"}
LARGE_BLOCK, FEW_ROWS = 32, 16

prepare, scores, selection = Attention, Scores, Strips


def refusal(program: Program, shape: Shape) -> str | None:
    if program.lists is None:
        return "it reads only lists of chosen keys, as from fz.sparse.top_k or moba"
    return _obstacle(program, shape, ["forward", "backward"][: 1 + shape.needs_grad])


def scores_refusal(program: Program, shape: Shape, ranking: Ranking | None) -> str | None:
    """For `scores`, or given a ranking for `selection`."""
    works = ["score", "score backward"][: 1 + (shape.needs_grad and not ranking)]
    return _obstacle(program, shape, works, ranking and ranking.always)


def _absence(shape: Shape) -> str | None:
    if not shape.is_cuda:
        is_interpreted = os.environ.get("TRITON_INTERPRET") == "1" and installed("triton")
        if not (is_interpreted and shape.device.type == "cpu"):
            return "it runs on CUDA"
    elif torch.version.hip or shape.capability < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or later"
    elif not _torch.has_triton(shape.device):
        return "Triton is missing, or does not support this GPU"
    return None


def _obstacle(
    program: Program, shape: Shape, works: list[str], always: Mask | None = None
) -> str | None:
    if reason := _absence(shape):
        return reason
    if shape.dtype == torch.float64:
        return "it has no float64 kernel"
    if not all(tiles.fitting(shape, work, tiles.LEAST) for work in works):
        return f"heads of {shape.head_dim} in {shape.dtype} do not fit this GPU's shared memory"
    try:
        mask = lowered(program.mask.expr & (always.expr if always else TRUE), shape.pairs)
        score = lowered_score(program, shape.pairs)
        Formulas(mask, score, None, program.learned if works[1:] else None)
    except Unsupported as error:
        what = "or its derivative " * bool(works[1:])
        return f"it cannot write `{error}` {what}in Triton; look its values up in a table"
    return None


def is_better_inverted(lists: Lists, shape: Shape) -> bool:
    """Whether few rows would share each large block, which dense tiles of queries read once."""
    team = tiles.team(shape, lists.groups if lists.indices else shape.heads)
    return lists.width >= LARGE_BLOCK and team * sharing(lists) < FEW_ROWS
