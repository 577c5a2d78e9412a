"""Mixture of Block Attention: pool the keys, choose by their means, and attend over the lists."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import Shape
from flexattn_zoo.backends.rows import take_rows
from flexattn_zoo.backends.windows import Windows, mean
from flexattn_zoo.formula.expr import B, K, Q, apply, per_index
from flexattn_zoo.formula.tables import Slots, Table
from flexattn_zoo.planning.blocks import constant
from flexattn_zoo.planning.lists import Lists, Ranking
from flexattn_zoo.planning.mask import planned
from flexattn_zoo.planning.program import Program
from flexattn_zoo.runtime import choice


def choosing(lists: Lists, shape: Shape) -> Lists:
    """`lists`, chosen from the q and k of each call."""
    assert lists.blocks is not None and lists.own is not None
    blocks = lists.blocks
    tokens, places = blocks.windows(blocks.stop - blocks.start == blocks.size)
    windows, order = Windows.of(tokens), constant(places[:, None])
    firsts = np.take_along_axis(blocks.first, lists.own, 1)
    first, own = (per_index(constant(x), B, Q) for x in (firsts, lists.own))
    gating = shape._replace(kv_len=blocks.count, dtype=torch.float32, scale=1.0, dropout_p=0.0)
    earlier = planned((first <= K) & (own > K), gating.pairs)
    ranking = Ranking(lists.count, shape.heads, always=planned(apply("eq", K, own), gating.pairs))
    asked = Program(earlier), gating, ranking
    if choice.wants_fused_scores(shape) and not choice.reason_against_scores(*asked):
        selection = choice.backend("lists").selection(*asked)
    else:  # float64 products make the float32 gates independent of the order of their sums
        exact = gating._replace(dtype=torch.float64)
        selection = choice.backend("tiled").selection(Program(earlier), exact, ranking)

    def choose(q: Tensor, k: Tensor, slots: Slots) -> Tensor:
        means = take_rows(mean(*windows(k), dtype=torch.float32), slots[order])
        return selection.choose(q, means, slots)

    indices = Table.slot([*shape.pairs[:3], lists.count], torch.int32, is_saved=True)
    return replace(
        lists, indices=indices, choose=choose, needs=[*windows.tables, order, *selection.tables]
    )
