"""The keys that each query chose, as arrays small enough to draw."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from flexattn_zoo.planning.blocks import Blocks
from flexattn_zoo.planning.context import Context, whole_number
from flexattn_zoo.planning.documents import integers
from flexattn_zoo.plots.framing import Selection, selected, span
from flexattn_zoo.sparse.chosen import Chosen
from flexattn_zoo.sparse.selection import Ranked
from flexattn_zoo.variants.algebra import DOCUMENT_IDS

PLACES = ("q_len", "kv_len", "q_offset", "cu_seqlens", "data")  # which top_k's lists know


class Listed(NamedTuple):
    """One batch row and group of heads."""

    text: str
    note: str
    indices: np.ndarray  # [lists, count]
    scores: np.ndarray | None
    of_query: np.ndarray  # each one's list, or -1
    of_key: np.ndarray  # the index that stands for each, or -1
    queries: Sequence[int]
    keys: range
    offset: int

    def pixels(self, height: int, width: int) -> tuple[np.ndarray, np.ndarray | None]:
        """The share of each one's pairs that is chosen, and their mean score if that is finite."""
        of_key, most = self.of_key[self.keys.start : self.keys.stop] + 1, self.of_key.max() + 2
        rows, columns = _edges(len(self.queries), height), _edges(len(of_key), width)

        def per_pixel(indices: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
            totals = np.bincount(indices + 1, weights, minlength=most)
            totals[0] = 0  # of -1
            return np.add.reduceat(totals[of_key], columns[:-1])

        chosen, means = np.zeros((2, len(rows) - 1, len(columns) - 1))
        for row, lists in enumerate(np.split(self.of_query[self.queries], rows[1:-1])):
            indices = self.indices[lists[lists >= 0]].ravel()
            chosen[row] = per_pixel(indices)
            if self.scores is not None:
                scores = self.scores[lists[lists >= 0]].ravel()
                indices = np.where(np.isfinite(scores), indices, -1)
                with np.errstate(invalid="ignore"):
                    means[row] = per_pixel(indices, scores) / per_pixel(indices)
        shares = chosen / np.outer(np.diff(rows), np.diff(columns))
        return shares, None if self.scores is None else means


def _edges(count: int, most: int) -> np.ndarray:
    return np.arange(min(count, most) + 1) * count // min(count, most)


def listed(
    chosen: Chosen,
    with_scores: bool = False,
    *,
    row: int = 0,
    head: int = 0,
    queries: Selection = None,
    keys: Selection = None,
    **places: Any,
) -> Listed:
    for name in places:
        if name not in PLACES or isinstance(chosen, Ranked):
            known = "; top_k's lists know where their tokens lie" * (name in PLACES)
            raise ValueError(f"chosen keys are drawn without {name}{known}")
    batch, groups, lists, count = chosen.indices.shape
    row = whole_number("row", row, 0, batch - 1)
    head = whole_number(f"head, with lists for {groups} groups of heads,", head, 0, groups - 1)
    indices, of_query = chosen.indices[row, head].cpu().numpy(), np.arange(lists)
    notes = [f"{count} key" if chosen.block == 1 else f"{count} block"]
    notes[0] += "s" * (count > 1) + f" of {chosen.block}" * (chosen.block > 1)
    notes[0] += f" for every {chosen.queries.size} queries" if chosen.queries else " a query"
    notes += [f"row {row}"] * (batch > 1) + [f"group {head} of {groups}"] * (groups > 1)

    def holding(blocks: Blocks, tokens: int) -> np.ndarray:
        return blocks.holding(np.arange(tokens)[None])[row % len(blocks.start)]

    if isinstance(chosen, Ranked):
        site, blocks, text = chosen.site, chosen.blocks, f"top_k by {chosen.variant}"
        context = site.sequence.context
        if chosen.queries:
            of_query = holding(chosen.queries, context.q_len)
        elif site.where.ranks.size > 1:
            held, of_query = site.positions[0], np.full(context.q_len, -1)
            of_query[held[held >= 0]] = (held >= 0).nonzero()[0]
            notes.append(f"the queries of rank {site.view.rank}")
    else:
        context, text = _context(chosen, **places), "given lists"
        blocks = (
            Blocks.of(context.kv_len, context.boundaries, chosen.block)
            if chosen.block > 1
            else None
        )
        most = blocks.count if blocks else context.kv_len
        if indices.min() < -1 or indices.max() >= most:
            raise ValueError(
                f"a list holds an index out of range: there are {most} "
                f"{'blocks' if blocks else 'keys'}, and -1 means none; check kv_len"
            )
    offsets = context.q_offset
    return Listed(
        text,
        ", ".join(notes),
        indices,
        chosen.scores[row, head].detach().float().cpu().numpy() if with_scores else None,
        of_query,
        holding(blocks, context.kv_len) if blocks else np.arange(context.kv_len),
        selected("queries", queries, context.q_len),
        span("keys", keys, context.kv_len),
        0 if offsets is None else int(offsets.expand(batch)[row]),
    )


def _context(
    chosen: Chosen,
    q_len: int | None = None,
    kv_len: int | None = None,
    q_offset: Any = None,
    cu_seqlens: Any = None,
    data: Any = None,
) -> Context:
    """For a user's own lists. Without documents or `kv_len`, the keys reach as far as they must."""
    batch, _, lists, _ = chosen.indices.shape
    if q_len not in (None, lists):
        raise ValueError(f"q_len is {lists} by the lists, but was also given as {q_len}")
    for name in set(data or ()) - {DOCUMENT_IDS}:
        raise ValueError(f"chosen keys are drawn without the data {name!r}")
    if kv_len is None and cu_seqlens is not None:
        kv_len = max([1, *integers("cu_seqlens", cu_seqlens).flatten().tolist()])
    elif kv_len is None and data:
        kv_len = np.shape(data[DOCUMENT_IDS])[-1]
    elif kv_len is None:
        kv_len = int(Context(lists, lists).with_offset(q_offset).q_positions().max()) + 1
        if (last := int(chosen.indices.max()) * chosen.block) >= kv_len:
            kv_len = last + chosen.block
    context = Context(lists, whole_number("kv_len", kv_len, 1), batch)
    context = context.placed(q_offset, data, cu_seqlens, None)
    context.validate()
    return context
