"""`top_k`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.kernel import Kernel, Selection, Shape
from flexattn_zoo.backends.tiled.gathering import reduced
from flexattn_zoo.formula.tables import Table
from flexattn_zoo.planning.blocks import Blocks
from flexattn_zoo.planning.context import whole_number
from flexattn_zoo.planning.derived import derived
from flexattn_zoo.planning.lists import Lists, Ranking
from flexattn_zoo.planning.program import Program
from flexattn_zoo.runtime import choice
from flexattn_zoo.runtime.launch import Launch
from flexattn_zoo.sparse.chosen import Chosen, given, recorded
from flexattn_zoo.sparse.pooling import require_blocks
from flexattn_zoo.sparse.site import Operand, Site
from flexattn_zoo.sparse.where import Sequence, checked_variant, primitive
from flexattn_zoo.variants.algebra import Variant

MOST_TAPS = 1024


def _selection(program: Program, shape: Shape, ranking: Ranking) -> Selection:
    return choice.for_scores(program, shape, ranking).selection(program, shape, ranking)


def _scores(program: Program, shape: Shape, lists: Lists) -> Kernel:
    program = replace(program, lists=lists)
    return choice.for_scores(program, shape).scores(program, shape)


def _mask(program: Program, shape: Shape) -> Any:
    return SimpleNamespace(mask=program.mask, tables=())


@derived
def _of_keys(sequence: Sequence, entries: Blocks, block: int) -> Blocks:
    return sequence.blocks(entries.size * block).among(entries.start, block)


@derived
def _scoring(sequence: Sequence, shape: tuple[int, ...], ranking: Ranking) -> tuple[Lists, Table]:
    taps = Table(torch.tensor(ranking.taps, dtype=torch.float64, device="cpu"))
    return Lists(shape[3], Table.slot(shape, torch.int32), ranking.scored), taps


class Ranked(Chosen):
    """Lists that `top_k` chose. Their scores are computed when they are first asked for.

    On several ranks so are the indices, so that attention can start to fetch its keys first.
    """

    def __init__(self, site: Site, variant: Variant, ranking: Ranking, count: int) -> None:
        (queries, keys, _), call = site.view, site.call
        self.site, self.variant, self.ranking = site, variant, ranking._replace(always=None)
        self.block = (keys.blocks.size if keys else 1) * (
            ranking.blocks.size if ranking.blocks else 1
        )
        self.blocks = site.sequence.blocks(self.block) if keys or ranking.blocks else None
        self.queries, self.is_training = queries and queries.blocks, torch.is_grad_enabled()
        with torch.no_grad():
            prepared, inputs = site.prepare(variant, _selection, ranking)
        self.mask = prepared.program.mask
        self._read = [(x, _torch.version(x)) for x in (call.q, call.k, *inputs)]
        self._scores: Tensor | None = None

        def choose() -> Tensor:
            selection: Any = prepared.kernel
            with torch.no_grad(), _torch.without_autocast(), _torch.without_dispatch_modes():
                found = selection.choose(call.q, call.k, prepared.slots(inputs, None))
                missing = count - ranking.count
                return torch.nn.functional.pad(found, (0, missing), value=-1) if missing else found

        self._choose: Callable[[], Tensor] | None = choose
        if site.where.ranks.size == 1:
            self._choose, self._indices = None, choose()
        else:
            sizes = len(call.q), ranking.groups, call.q.shape[2], count
            with torch.inference_mode(False), _torch.without_dispatch_modes():
                self._indices = call.q.new_empty(sizes, dtype=torch.int32)
        self._version = _torch.version(self._indices)

    def require_unchanged(self) -> None:
        if any(_torch.version(x) != version for x, version in self._read):
            raise RuntimeError(
                "a tensor that top_k read was changed in place before its result was used; give "
                "top_k a clone"
            )

    @primitive
    def _settle(self) -> None:
        if self._choose is not None:
            self.require_unchanged()
            with _torch.without_dispatch_modes():
                self._indices.copy_(self._choose())
            self._choose, self._version = None, _torch.version(self._indices)

    @property
    def scores(self) -> Tensor:
        """Like `indices`, and differentiable; -inf for -1, and for a forced key that is hidden."""
        if self._scores is None:
            self._scores = self._scored()
        return self._scores

    @property
    def bounds(self) -> Tensor:
        """`[batch or 1, n, 2]` on the host: the tokens `start:stop` that each index stands for."""
        blocks = self.blocks or Blocks.of(self.site.sequence.context.kv_len, None, 1)
        return torch.from_numpy(np.stack([blocks.start, blocks.stop], 2))

    @primitive
    def _scored(self) -> Tensor:
        self.require_unchanged()
        call, (lists, taps) = (
            self.site.call,
            _scoring(self.site.sequence, self.indices.shape, self.ranking),
        )
        with torch.set_grad_enabled(self.is_training), _torch.without_dispatch_modes():
            prepared, inputs = given(*self.site.prepare(self.variant, _scores, lists), lists, self)
            scores = Launch.apply(prepared, "", None, call.q, call.k, call.k.new_empty(0), *inputs)[
                0
            ]
            if lists.blocks is None:
                return scores
            weights = taps.at(scores.device).to(scores.dtype) if self.ranking.taps else None
            return reduced(scores.unflatten(3, (-1, lists.width)), weights)

    def _blocks_at(self, site: Site) -> Blocks | None:
        own, tokens = self.site.sequence, site.sequence.context.kv_len
        if own.sharding != site.sequence.sharding:
            raise ValueError("the lists were chosen on another layout; give top_k the same plan")
        if self.blocks is not None:
            require_blocks(site.sequence, self.blocks, "the lists were chosen")
        elif site.view.keys:
            raise ValueError("the lists hold single tokens, so they cannot read pooled keys")
        elif (ranked := own.context.kv_len) > tokens:
            raise ValueError(f"the lists were chosen among {ranked} keys, but k has only {tokens}")
        elif ranked == tokens:
            require_blocks(site.sequence, own.blocks(tokens), "the lists were chosen")
        return self.blocks


def _checked_taps(taps: Any, block: int) -> tuple[float, ...]:
    if taps is None:
        return ()
    if isinstance(taps, Tensor) and taps.requires_grad:
        raise ValueError("taps are constants, and would get no gradient; pass taps.detach()")
    try:
        found = tuple(map(float, taps))
    except (TypeError, ValueError):
        raise TypeError(f"taps must be a list of numbers, got {taps!r}") from None
    if not (block <= len(found) <= max(block, MOST_TAPS) and all(map(math.isfinite, found))):
        raise ValueError(
            f"taps must be finite, with one for each of a block's {block} keys and at most "
            f"{max(block, MOST_TAPS)} in all, got {len(found)}"
        )
    return found


@primitive
def top_k(
    q: Operand,
    k: Operand,
    variant: Variant | str,
    count: int,
    *,
    groups: int = 1,
    block: int = 1,
    taps: Iterable[float] | None = None,
    always: Variant | str | None = None,
    scale: float | None = None,
    **where: Any,
) -> Ranked:
    """Choose each query's `count` best keys, without holding all the scores.

    The variant's mask says which keys may be chosen, and its score changes rank them. The result's
    `indices` are int32, `[batch, groups, queries, count]`, rising, with -1 last where there are too
    few. Scores are compared in float32, and ties go to the lower index.

    Args:
        groups: Into how many runs q's heads fall. Each run sums its scores, and has its own list.
        block: Choose runs of so many keys, by the largest of their visible scores.
        taps: Weigh and sum a block's scores instead, from its first key on. More taps than `block`
            reach into the next blocks.
        always: A mask whose keys are chosen first, whatever the variant says. They count among
            `count`. It also sees a pooled block that is unfinished, at its last token so far, so
            force the query's own by `q // size == k // size`, which is not causal.
        scale: Multiplies q @ k before any score change; 1 / sqrt(dim) by default.
    """
    variant = checked_variant("top_k", variant, "sinks", "moba")
    forced = None if always is None else checked_variant("always", always, "score", "sinks", "moba")
    count, block = whole_number("count", count, 1), whole_number("block", block, 1)
    groups, weights = whole_number("groups", groups, 1), _checked_taps(taps, block)
    site = Site(where, q, k, scale=scale)
    if site.sequence.along_paths(variant).reads_tree and (
        block > 1 or weights or forced is not None
    ):
        raise ValueError(
            "in a prefix tree top_k chooses single tokens, since block, taps and always would "
            "count through other branches; pack the sequences with documents(...) instead"
        )
    if site.call.shape.heads % groups:
        raise ValueError(f"groups={groups} must divide q's {site.call.shape.heads} heads")
    if site.where.head_group is not None:
        raise ValueError(
            "top_k sums over this rank's heads alone, so it takes no head_group; give every rank "
            "the whole indexer, or whole groups"
        )
    site, keys = (
        site.gathered("top_k", variant, *([] if forced is None else [forced])),
        site.view.keys,
    )
    blocks, mask = None, None
    if block > 1 or weights:
        blocks = (
            _of_keys(site.sequence, keys.blocks, block) if keys else site.sequence.blocks(block)
        )
    if forced is not None:
        with torch.no_grad():
            holder: Any = site.reading(forced, variant).prepare(forced, _mask, unfinished=True)[0]
        mask = holder.kernel.mask
    candidates = blocks.count if blocks else site.call.shape.kv_len
    ranking = Ranking(min(count, candidates), groups, blocks, weights, mask)
    chosen = Ranked(site.reading(variant, forced), variant, ranking, count)
    if (found := recorded.get()) is not None:
        found.append(chosen)
    return chosen
