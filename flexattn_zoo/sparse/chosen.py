"""Each query's list of keys, and how a kernel gets it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.formula.tables import Table
from flexattn_zoo.planning.blocks import Blocks
from flexattn_zoo.planning.context import whole_number
from flexattn_zoo.planning.derived import derived
from flexattn_zoo.planning.lists import Lists
from flexattn_zoo.runtime.launch import Prepared
from flexattn_zoo.sparse.pooling import require_blocks
from flexattn_zoo.sparse.site import Site
from flexattn_zoo.sparse.where import Sequence

recorded: ContextVar[list[Any] | None] = ContextVar("recorded", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[Chosen]]:
    """A list that collects what each `top_k` inside returns, such as for `fz.plot`."""
    token = recorded.set(found := list[Chosen]())
    try:
        yield found
    finally:
        recorded.reset(token)


def _require(condition: Tensor, message: str) -> None:
    if not condition.is_cpu:
        _torch.assert_without_waiting(condition, message)
    elif not condition:
        raise ValueError(message)


class Chosen:
    """What `top_k` returns. Make one yourself for lists of your own.

    `indices` is `[batch, groups, queries, count]`, where a group is a run of heads. An index is
    that of a key, or with `block` the number of a block of so many tokens, counted on through the
    row's documents. -1 is no key. A repeated index, or one out of range, is an error.
    """

    queries: Blocks | None = None  # if each list is that of a block of queries

    def __init__(self, indices: Tensor, block: int = 1) -> None:
        if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
            got = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
            raise TypeError(f"a list of keys must be a tensor of int32 or int64, got {got}")
        if indices.ndim != 4 or not indices.numel():
            raise ValueError(
                "a list of keys must be [batch, groups, queries, count] and not empty, got "
                f"{list(indices.shape)}"
            )
        self.block = whole_number("block", block, 1)
        self._indices = indices.clamp(-2, 2**31 - 1).int()
        self._require_distinct()

    def _require_distinct(self) -> None:
        self._version, rising = _torch.version(self._indices), self._indices.sort().values
        _require(
            ((rising[..., 1:] != rising[..., :-1]) | (rising[..., 1:] < 0)).all(),
            "a list of keys holds one of them twice; put -1 in the place of each repeat",
        )

    @property
    def indices(self) -> Tensor:
        self._settle()
        return self._indices

    @property
    def scores(self) -> Tensor:
        raise ValueError("only the lists that top_k chooses have scores")

    def __repr__(self) -> str:
        batch, groups, queries, count = self._indices.shape
        what = "keys" if self.block == 1 else f"blocks of {self.block}"
        return f"<Chosen: {count} {what} for {batch} x {groups} x {queries} queries>"

    def _settle(self) -> None:
        """Fill in the indices, if that was put off."""

    def _blocks_at(self, site: Site) -> Blocks | None:
        """Of tokens, which the indices stand for; None if they stand for the site's keys."""
        blocks = None if self.block == 1 else site.sequence.blocks(self.block)
        keys = site.view.keys.blocks.count if site.view.keys else site.sequence.context.kv_len
        most = blocks.count if blocks else keys
        _require(
            ((self._indices >= -1) & (self._indices < most)).all(),
            f"a list holds an index out of range: there are {most} {'blocks' if blocks else 'keys'}"
            ", and -1 means none",
        )
        return blocks


def as_chosen(given: Any) -> Chosen:
    return given if isinstance(given, Chosen) else Chosen(given)


def lists_for(
    chosen: Chosen, site: Site, groups: int | None = None, is_whole: bool = False
) -> Lists:
    """For the site's own queries, or if `is_whole` for the whole sequence's."""
    q, (queries, keys, rank), indices = site.call.q, site.view, chosen._indices
    batch, own_groups, rows, count = indices.shape
    wanted = chosen.queries.count if chosen.queries and not queries else q.shape[2]
    if (batch, rows) != (len(q), wanted) or q.shape[1] % own_groups:
        raise ValueError(
            f"the lists must be [{len(q)}, groups, {wanted}, count], with groups that divide q's "
            f"{q.shape[1]} heads, got {list(indices.shape)}"
        )
    if indices.device != q.device:
        raise ValueError(f"the lists must be on q's device, {q.device}, not on {indices.device}")
    if chosen.queries:
        require_blocks(site.sequence, chosen.queries, "the lists' queries were pooled")
        if site.sequence.context.q_len != site.sequence.context.kv_len:
            raise ValueError("the lists are those of pooled queries, so q must span all the tokens")
    blocks = chosen._blocks_at(site)
    if _torch.version(indices) != chosen._version:  # its user has edited it
        chosen._require_distinct()
        Chosen._blocks_at(chosen, site)
    if blocks and keys and blocks.size % keys.blocks.size:
        raise ValueError(
            f"the lists hold blocks of {blocks.size} tokens, which keys pooled over "
            f"{keys.blocks.size} do not divide"
        )
    spread = None if queries else chosen.queries
    shape = batch, groups or own_groups, rows, count
    return _lists(site.sequence, shape, blocks, keys and keys.blocks, spread, rank, is_whole)


@derived
def _lists(
    sequence: Sequence,
    shape: tuple[int, ...],
    blocks: Blocks | None,
    entries: Blocks | None,
    queries: Blocks | None,
    rank: int | None,
    is_whole: bool,
) -> Lists:
    if blocks and entries:
        each = blocks.size // entries.size
        blocks = blocks.among(entries.start, each) if each > 1 else None
    rows, layout = None, sequence.layouts and sequence.layouts[0]
    if queries:
        positions = np.arange(sequence.context.q_len)
        if layout and not is_whole:
            positions = layout.positions[rank].numpy().clip(0)
        rows = queries.holding(positions[None]).clip(0)
    elif layout and is_whole:
        rows = layout.slot_of.numpy()[None] % layout.slots
    return Lists(shape[3], Table.slot(shape, torch.int32), blocks, rows)


def given(
    prepared: Prepared, inputs: list[Tensor], lists: Lists, chosen: Chosen
) -> tuple[Prepared, list[Tensor]]:
    """The kernel of one call, with the indices as its first input."""
    assert lists.indices is not None
    indices = chosen._indices
    if lists.groups != indices.shape[1]:
        indices = chosen.indices.repeat_interleave(lists.groups // indices.shape[1], 1)
    if indices.is_inference() and not torch.is_inference_mode_enabled():
        indices = chosen.indices.clone()
    tables = {lists.indices: -1} | prepared.given
    return replace(prepared, given=tables, meanwhile=[chosen._settle]), [indices, *inputs]
