"""Choose each query's best keys, a strip of queries at a time."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import Selection, Shape
from flexattn_zoo.backends.lists import launching, tiles
from flexattn_zoo.backends.lists.formulas import Formulas, lowered, lowered_score
from flexattn_zoo.backends.lists.passes import SEGMENT
from flexattn_zoo.formula.expr import TRUE
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.blocks import constant
from flexattn_zoo.planning.lists import Ranking
from flexattn_zoo.planning.program import Program
from flexattn_zoo.planning.tiles import TILE

SCRATCH = 1 << 26  # scores in a strip, unless one tile of queries has more
UNIT = 16  # of a row's length there
MOST_QUERIES = 64  # that one program scores
RANKED_QUERIES, RANKED_KEYS, MOST_MEMBERS = 16, 128, 32
# A list of single keys has many candidates. Otherwise there are few, and many lists.
ONE_LONG_ROW = {"QUERIES": 1, "CANDIDATES": 4096, "num_warps": 8, "num_stages": 1}
SHORT_ROWS = {"QUERIES": 32, "CANDIDATES": 64, "num_warps": 4, "num_stages": 1}


def _reach(program: Program, shape: Shape, ranking: Ranking) -> np.ndarray:
    """`[batch, tiles of queries, 4]`: the span of their keys, then that of their candidates."""
    keys = ranking.reach(program.mask)
    keys = candidates = np.broadcast_to(keys, (shape.batch, -(-shape.q_len // TILE), 2))
    if blocks := ranking.scored:
        starts, stops = (
            np.broadcast_to(x, (shape.batch, blocks.count)) for x in (blocks.start, blocks.stop)
        )
        first = np.stack(
            [x.searchsorted(lo, "right") for x, lo in zip(stops, keys[..., 0], strict=True)]
        )
        stop = np.stack([x.searchsorted(hi) for x, hi in zip(starts, keys[..., 1], strict=True)])
        candidates = np.stack([np.minimum(first, stop), stop], 2)
    return np.concatenate([keys, candidates], 2).astype(np.int32)


class Strips(Selection):
    """Products are in k's dtype, which for moba's means is wider than q's."""

    def __init__(self, program: Program, shape: Shape, ranking: Ranking) -> None:
        self.shape, self.ranking = shape, ranking
        (count, groups, blocks, taps, always), scored = ranking, ranking.scored
        mask = lowered(program.mask.expr, shape.pairs)
        self.formulas = Formulas(mask, lowered_score(program, shape.pairs))
        self.always = Formulas(lowered(always.expr, shape.pairs) if always else TRUE)

        reach = _reach(program, shape, ranking)
        self.constants = {"reach": constant(reach)}
        if blocks and scored:
            ends = *blocks.tables, scored.tables[1]
            self.constants |= zip(("starts", "stops", "scored_stops"), ends, strict=True)
        if taps:
            self.constants["taps"] = constant(np.array(taps, np.float32))
        self.tables = [*self.formulas.inputs, *self.always.inputs, *self.constants.values()]

        self.lengths = -(-np.diff(reach)[..., ::2].max(0).clip(1) // UNIT)  # each tile's, in units
        row_stride, order_stride = map(int, self.lengths.max(0))
        row_scores = shape.batch * groups * row_stride * UNIT
        self.strip = min(max(SCRATCH // row_scores // TILE, 1) * TILE, shape.q_len)
        per_list, heads = shape.heads // groups, tiles.padded(tiles.team(shape, groups), 1)
        tile = tiles.fitting(shape, "score", MOST_QUERIES * heads)
        assert tile is not None
        self.scoring = launching.of_tile(tile, heads)
        members = min(tiles.padded(scored.size if scored else 1, 1), MOST_MEMBERS)
        self.ranks = bool(blocks or always)
        self.ranking_tile = {"QUERIES": RANKED_QUERIES, "CANDIDATES": RANKED_KEYS // members}
        self.ranking_tile |= {"MEMBERS": members, "num_warps": 4, "num_stages": 1}
        self.picking = SHORT_ROWS if self.ranks or groups > 1 else ONE_LONG_ROW
        self.fixed = launching.of_heads(shape, groups, attends=False) | {
            **{"row_stride": row_stride, "order_stride": order_stride, "count": count},
            **{"list_count": 0, "limit": 0, "segment": SEGMENT},
            **{"LISTED": False, "WIDTH": 1, "RUNS": False, "UNEVEN": "h" in mask.reads},
            **{"BLOCKS": bool(blocks), "SCORED": scored.size if scored else 1, "TAPS": bool(taps)},
            "block_stride": blocks.count * (len(blocks.start) > 1) if blocks else 0,
            "GROUP_PADDED": tiles.padded(per_list, 1),
            "FORCING_HEADS": 0 if not always else per_list if "h" in always.expr.reads else 1,
        }

    def choose(self, q: Tensor, k: Tensor, slots: Slots) -> Tensor:
        shape, fixed, lanes = self.shape, self.fixed, self.shape.batch * self.ranking.groups
        # The kernels check no index, so a caller's slip must stop here.
        assert [q.shape, k.shape] == [(shape.batch, *sizes) for sizes in shape.sizes[:2]]
        sizes = shape.batch, self.ranking.groups, shape.q_len, self.ranking.count
        indices, rows = q.new_empty(sizes, dtype=torch.int32), lanes * self.strip * UNIT
        scores = orders = q.new_empty(rows * fixed["row_stride"], dtype=torch.float32)
        if self.ranks:
            orders = q.new_empty(rows * fixed["order_stride"], dtype=torch.int32)
        common = {
            **fixed,
            **launching.of_matrices(fixed["ALIGN"], q=q, k=k),
            **dict.fromkeys(
                ("indices", "runs", "starts", "stops", "scored_stops", "taps"), indices
            ),
            **{name: slots[table] for name, table in self.constants.items()},
            **{"scores": scores, "orders": orders},
        }
        scoring = common | self.scoring | launching.of_formulas(self.formulas, slots, indices)
        ranking = common | self.ranking_tile | launching.of_formulas(self.always, slots, indices)
        for start in range(0, shape.q_len, self.strip):
            strip = min(self.strip, shape.q_len - start)
            lengths = self.lengths[start // TILE : -(-(start + strip) // TILE)].max(0) * UNIT
            (keys, candidates), place = map(int, lengths), {"strip_start": start, "strip": strip}
            queries = scoring["ROWS"] // scoring["TILE_HEADS"]
            grid = lanes * -(-strip // queries), -(-keys // SEGMENT)
            launching.launch("score.score", grid, scoring | place)
            if self.ranks:
                grid = lanes * -(-strip // RANKED_QUERIES), -(-candidates // ranking["CANDIDATES"])
                launching.launch("pick.rank", grid, ranking | place)
            programs = lanes * -(-strip // self.picking["QUERIES"])
            launching.launch("pick.pick", (programs,), common | self.picking | place)
        return indices
