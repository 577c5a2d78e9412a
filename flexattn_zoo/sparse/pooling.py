"""One entry for each block of tokens."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.rows import take_rows
from flexattn_zoo.backends.windows import Windows
from flexattn_zoo.backends.windows import mean as mean
from flexattn_zoo.formula.tables import Table, upload
from flexattn_zoo.parallel.collectives import Ranks, linear
from flexattn_zoo.planning.blocks import Blocks, constant
from flexattn_zoo.planning.context import whole_number
from flexattn_zoo.planning.derived import derived
from flexattn_zoo.sparse.where import Sequence, Where, primitive, require_tokens


class Entries(NamedTuple):
    """Which tokens a pooled tensor stands for."""

    blocks: Blocks
    tokens: int
    partial: bool

    def shown(self, unfinished: bool = False) -> np.ndarray:
        lengths = self.blocks.stop - self.blocks.start
        return lengths >= (1 if self.partial or unfinished else self.blocks.size)

    @property
    def positions(self) -> np.ndarray:
        """Where a variant sees each."""
        return self.blocks.stop - 1


@dataclass(frozen=True, eq=False)
class Pooled:
    """What `pool` returns. It goes wherever keys or queries do.

    `values` is `[batch, heads, entries, dim]`, whole on every rank. It has zeros for an unfinished
    block, unless that was pooled too, and after the last block of a row with fewer than the others.
    """

    values: Tensor
    entries: Entries

    @property
    def size(self) -> int:
        return self.entries.blocks.size

    @property
    def positions(self) -> Tensor:
        """`[batch or 1, entries]`: where each block starts within its document, as RoPE counts."""
        return self.entries.blocks.offsets.at(self.values.device).clone()

    def map(self, function: Callable[[Tensor], Tensor]) -> Pooled:
        """With `function(values)`, such as a norm or RoPE, which must keep the entries apart."""
        values = function(self.values)
        _require_entries("the function's result", values, self.values)
        return replace(self, values=values)

    @primitive
    def spread(self, x: Tensor, **where: Any) -> Tensor:
        """From `[batch, heads, entries, ...]` to a row for each token. Padding gets zeros."""
        _require_entries("x", x, self.values)
        place = Where(**where)
        sequence = place.sequence(None, self.entries.tokens)
        require_blocks(sequence, self.entries.blocks, "this tensor was pooled")
        order, held = (t.at(x.device) for t in _holders(sequence, self.size, place.ranks.rank))
        return take_rows(x, order).where(held.view(*held.shape, *[1] * (x.ndim - 3)), 0)

    def attended(self, *args: Any, **keywords: Any) -> Any:
        """How `fz.attention`, which lies beneath this package, hands such operands on."""
        return importlib.import_module("flexattn_zoo.sparse.attending").handed_on(*args, **keywords)


def _require_entries(name: str, x: Any, like: Tensor) -> None:
    if (
        not isinstance(x, Tensor)
        or x.ndim < 3
        or (len(x), x.shape[2]) != (len(like), like.shape[2])
    ):
        got = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"{name} must be [{len(like)}, heads, {like.shape[2]}, ...], got {got}")


def require_blocks(sequence: Sequence, blocks: Blocks, what: str) -> None:
    if sequence.blocks(blocks.size) != blocks:
        raise ValueError(
            f"{what} with other documents or another length than this call has; give every "
            "primitive the same cu_seqlens, document_ids or plan"
        )


@derived
def _holders(sequence: Sequence, size: int, rank: int) -> list[Table]:
    positions = np.arange(sequence.context.kv_len)
    if sequence.layouts is not None:
        positions = sequence.layouts[0].positions[rank].numpy()
    number = sequence.blocks(size).holding(positions.clip(0)[None])[:, None]
    return [constant(number.clip(0)), constant((number >= 0) & (positions >= 0))]


class _Homes(NamedTuple):
    """A block is pooled by the rank that holds its last token, which fetches the others."""

    slots: Table  # of the tokens that this rank sends
    sent: list[int]
    received: list[int]
    is_crossed: bool  # on any rank

    def with_fetched(self, x: Tensor, ranks: Ranks) -> Tensor:
        if not self.is_crossed:
            return x
        arrived = linear(
            x.index_select(2, self.slots.at(x.device)).movedim(2, 0),
            lambda rows: ranks.start_all_to_all(rows, self.sent, self.received).wait(),
            lambda grad: ranks.start_all_to_all(grad, self.received, self.sent).wait(),
        )
        return torch.cat([x, arrived.movedim(0, 2)], 2)


@derived
def _prepared(
    sequence: Sequence, entries: Entries, before: int, rank: int
) -> tuple[Windows, Table, Table, _Homes | None]:
    """Also where each entry is among the reduced windows of all ranks, and whether it is shown."""
    tokens, places = entries.blocks.windows(shown := entries.shown(), before)
    kept = constant(shown[:, None, :, None])
    if sequence.layouts is None or sequence.layouts[1].is_whole:
        return Windows.of(tokens), constant(places[:, None]), kept, None
    layout, length = sequence.layouts[1], entries.tokens
    (owner, slot), ranks = np.divmod(layout.slot_of.numpy(), layout.slots), layout.world_size
    home = np.append(owner, -1)[tokens.max(2)]
    crosses = (tokens >= 0) & (owner[tokens] != home[..., None])
    reader, token = np.divmod(np.unique((home[..., None] * length + tokens)[crosses]), length)
    outgoing, incoming = owner[token] == rank, token[reader == rank]
    incoming = incoming[owner[incoming].argsort(kind="stable")]
    local = np.append(slot, -1)
    local[incoming] = layout.slots + np.arange(len(incoming))
    nth = np.zeros_like(home)
    for r in range(ranks):
        nth += (home == r) * ((home == r).cumsum(1) - 1)
    own = np.full((len(home), nth.max() + 1, tokens.shape[2]), -1)
    own[(home == rank).nonzero()[0], nth[home == rank]] = local[tokens[home == rank]]
    sent, received = (
        np.bincount(x, minlength=ranks).tolist() for x in (reader[outgoing], owner[incoming])
    )
    order = constant(np.take_along_axis(home.clip(0) * own.shape[1] + nth, places, 1)[:, None])
    homes = _Homes(constant(slot[token[outgoing]]), sent, received, bool(len(token)))
    return Windows.of(own), order, kept, homes


@primitive
def pool(
    x: Tensor,
    size: int,
    reduce: Callable[[Tensor, Tensor], Tensor] = mean,
    *,
    before: int = 0,
    partial: bool = False,
    **where: Any,
) -> Pooled:
    """Reduce each block of `size` tokens of `x`, `[batch, heads, tokens, dim]`, to one entry.

    Blocks restart in each document. A variant sees an entry at its block's last token, so
    `causal()` shows the complete ones. No mask hides a token within an entry, so give padding as
    negative `document_ids`.

    Args:
        reduce: Takes `windows`, `[batch, heads, blocks, before + size, dim]`, and `valid`,
            `[batch or 1, 1, blocks, before + size, 1]`, and drops dimension 3. Where `valid` is
            false the window holds zeros. It must treat each block alone.
        before: How many tokens ahead of a block its window also holds.
        partial: Also pool a document's unfinished last block. That entry changes as the document
            grows, so a decoder leaves this off.
    """
    if not isinstance(x, Tensor) or x.ndim != 4 or not x.numel():
        got = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"x must be [batch, heads, tokens, dim] and not empty, got {got}")
    size, before = whole_number("size", size, 1), whole_number("before", before, 0)
    place = Where(**where)
    sequence, ranks = place.sequence(None, x.shape[2]), place.ranks
    tokens, layouts = sequence.context.kv_len, sequence.layouts
    with place.reporting():
        require_tokens("x", x, 2, layouts[1].slots if layouts else tokens, bool(layouts))
    entries = Entries(sequence.blocks(size), tokens, bool(partial))
    if len(entries.blocks.start) not in (1, len(x)):
        raise ValueError(f"document_ids has {len(entries.blocks.start)} rows, but x has {len(x)}")
    place.agree(sequence, "pool", (size, before, bool(partial)), x)
    with _torch.without_dispatch_modes():
        windows, order, kept, homes = _prepared(sequence, entries, before, ranks.rank)
        upload([*windows.tables, order, kept, *([homes.slots] if homes else [])], x.device)
    laid_out, valid = windows(homes.with_fetched(x, ranks) if homes else x)
    values = reduce(laid_out, valid)
    _require_entries("reduce's result", values, laid_out)
    if values.ndim != 4:
        raise ValueError(f"reduce must drop dimension 3, but returned {list(values.shape)}")
    if homes:
        values = linear(values.movedim(2, 0), ranks.all_gather, ranks.reduce_scatter).movedim(0, 2)
    return Pooled(take_rows(values, order.at(x.device)).where(kept.at(x.device), 0), entries)
