"""What a layer's lists and outputs depend on. A choice has no gradient, so tokens are changed."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo.checking.influence import CUTS, MOST_DOCUMENTS
from flexattn_zoo.checking.layer import Layer, Run
from flexattn_zoo.checking.report import Finding, Status, describe

IN_LISTS = "look for a maximum, softmax or mean that comes before the mask"
IN_OUTPUTS = "look at the masks, and at pooling, lists or norms of your own"


class Change(NamedTuple):
    what: str
    query: int
    row: int
    is_list: bool

    def __str__(self) -> str:
        what = f"the list of {self.what}" if self.is_list else self.what
        return f"{what} for query {self.query} (row {self.row})"


class Watch:
    """A layer's lists and outputs for each token, against which other runs are held."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.run = layer, layer.run()
        dims = {name: layer.token_dim(x) for name, x in self.run.outputs.items()}
        self.dims = {name: dim for name, dim in dims.items() if dim is not None}
        self.seen = list(self._by_token(self.run, layer.tokens, layer.tokens))

    def _by_token(self, run: Run, tokens: int, stop: int) -> dict[str, Tensor]:
        """Each as `[stop, batch, the rest]`. The lists come first, since they are causes."""
        found = {
            name: _lists_by_token(chosen, stop)
            for name, chosen in run.chosen.items()
            if chosen.site.sequence.context.q_len == tokens
        }
        found |= {name: run.outputs[name].movedim(dim, 0) for name, dim in self.dims.items()}
        return {name: x[:stop, ..., None, None].flatten(2) for name, x in found.items()}

    def change(self, other: Layer, kept: Tensor) -> Change | None:
        """The first difference among the tokens that are `kept`, `[batch or 1, tokens]`."""
        first = self._by_token(self.run, self.layer.tokens, other.tokens)
        for name, after in self._by_token(other.run(), other.tokens, other.tokens).items():
            before = first.get(name, after)
            if before.shape != after.shape:  # such as attention's weights, of fewer keys
                continue
            same = after.isclose(before, 0, self.run.allowed(before), equal_nan=True).all(2).cpu()
            rows = kept if len(kept) == same.shape[1] else kept.all(0, keepdim=True)
            for query, row in (~same & rows.T).nonzero()[:1].tolist():
                return Change(name, query, row, name not in self.dims)
        return None

    def leak(self, kept: Tensor, others: Tensor) -> tuple[str, Change] | None:
        """If changing the tokens `others` changes a kept one: the token that does, and what."""

        def change(count: int, only: str | None = None) -> Change | None:
            return self.change(self.layer.with_others_at(others[:count], only), kept)

        if not change(len(others)):
            return None
        count = bisect.bisect_left(range(len(others)), True, 1, key=lambda n: bool(change(n)))
        found = change(count)
        assert found is not None
        inputs = [name for name in self.layer.dims if change(count, name)] or self.layer.dims
        return f"token {int(others[count - 1])} of {' or '.join(inputs)}", found

    def cuts(self) -> list[int]:
        """How many tokens to keep: anywhere, and at and around the edges of blocks."""
        tokens, lists = self.layer.tokens, self.run.chosen.values()
        round_ = 1 << (tokens - 1).bit_length() - 1  # an edge for pooling that no list tells of
        edges = {round_, *((tokens - 2) // x.block * x.block for x in lists if x.block > 1)}
        for chosen in lists if self.layer.documents is not None else ():
            starts, stops = chosen.bounds[0].T
            edges |= set(
                stops[(stops - starts == chosen.block) & (stops < tokens - 1)][-1:].tolist()
            )
        near = (edge + step for edge in edges for step in (-1, 0, 1))
        cuts = {1, *near, *(int(share * tokens) for share in CUTS)}
        return sorted(cut for cut in cuts if 0 < cut < tokens)

    def nothing(self) -> str:
        kinds = ("output" if name in self.dims else "list" for name in self.seen)
        return " and ".join(f"no {kind}" for kind in dict.fromkeys(kinds))


def _lists_by_token(chosen: Any, stop: int) -> Tensor:
    """Without keys from `stop` on, which `always` may force into a longer row's lists."""
    lists, pooled = chosen.indices.cpu(), chosen.site.view.queries
    there = (chosen.bounds[..., 0] < stop).sum(1).view(-1, 1, 1, 1)
    lists = lists.where(lists < there, -1)
    if pooled:  # the list is the last query's, as a variant sees it
        position = np.arange(pooled.tokens)[None]
        number = pooled.blocks.holding(position).clip(0)
        last = np.take_along_axis(np.where(pooled.shown(), pooled.positions, -1), number, 1)
        at, is_last = (torch.from_numpy(x)[:, None, :, None] for x in (number, last == position))
        lists = lists.take_along_dim(at, 2).where(is_last, -1)
    return lists.movedim(2, 0)


def _ranked_ahead(watch: Watch) -> Iterator[str]:
    """A later key that wins a place. Few queries may have one, so cuts alone could miss it."""
    tokens = watch.layer.tokens
    for name, chosen in watch.run.chosen.items():
        context, pooled = chosen.site.sequence.context, chosen.site.view.keys
        if chosen.queries or (context.q_len, context.kv_len) != (tokens, tokens):
            continue
        indices = chosen.indices.cpu().long()
        start, stop = chosen.bounds.unbind(2)
        read = (start + (pooled.blocks.size if pooled else 1)).minimum(stop) - 1
        keys = read[:, None, None].take_along_dim(indices.clamp(min=0), 3)
        is_later = (keys > context.q_positions()[:, None, :, None]) & (indices >= 0)
        if is_later.any():  # one that `always` forces has not competed
            for at in (is_later & (chosen.scores.cpu() > -torch.inf)).nonzero()[:1].tolist():
                what = "a block that holds the later token" if chosen.blocks else "the later token"
                yield (
                    f"{name} chooses {what} {int(keys[tuple(at)])} for query {at[2]} "
                    f"(row {at[0]}); its own mask must hide it, whatever attention hides later"
                )


def future(watch: Watch, status: Status) -> Finding:
    for message in _ranked_ahead(watch):
        return Finding("future", status, message)
    position, cuts = torch.arange(watch.layer.tokens), watch.cuts()
    for cut in cuts:
        if leak := watch.leak(position[None] < cut, position[cut:]):
            advice = IN_LISTS if leak[1].is_list else IN_OUTPUTS
            return Finding("future", status, f"the later {leak[0]} changes {leak[1]}; {advice}")
    message = f"at {len(cuts)} cuts, changing later tokens changes {watch.nothing()}"
    return Finding("future", "pass", message)


def documents(layer: Layer, status: Status) -> Finding:
    if layer.documents is None:
        if not layer.takes("cu_seqlens"):
            message = "it takes no cu_seqlens; packed input needs that, or **where"
            return Finding("documents", "skip" if status == "note" else status, message)
        # Odd, so that they lie inside blocks; one document is shorter than any.
        first, last = (int(share * layer.tokens) | 1 for share in (0.3, 0.7))
        cuts = torch.tensor([0, first, first + 2, last, layer.tokens], dtype=torch.int32)
        layer = layer.given(cu_seqlens=cuts.clamp(max=layer.tokens).unique())
    watch, numbers = Watch(layer), layer.documents
    assert numbers is not None
    every = (numbers == number for number in numbers[numbers >= 0].unique())
    tried = list(itertools.islice((x for x in every if not x.any(0).all()), 2 * MOST_DOCUMENTS))
    for kept in tried:
        if leak := watch.leak(kept, (~kept.any(0)).nonzero()[:, 0]):
            start, end = kept.any(0).nonzero()[[0, -1], 0].tolist()
            message = (
                f"{leak[0]} changes {leak[1]}, whose document is tokens {start} to {end}; give "
                "every primitive the boundaries, and restart your own pooling in each document"
            )
            return Finding("documents", status, message)
    if not tried:
        return Finding("documents", "skip", "no row of the data holds a second document")
    return Finding("documents", "pass", f"changing other documents changes {watch.nothing()}")


def decoding(watch: Watch, status: Status) -> Finding:
    """A decoder has only the tokens so far, so not even the number of later ones may matter."""
    if watch.run.is_random:
        return Finding("decoding", "skip", "it draws random numbers, which vary with the length")
    declined = {}
    for cut in (cuts := watch.cuts()):
        try:
            found = watch.change(watch.layer.until(cut), torch.ones(1, cut, dtype=torch.bool))
        except Exception as error:  # as where it reshapes into blocks, or captures a tensor
            declined[cut] = error
            continue
        if found:
            message = (
                f"{found} differs when the row ends at token {cut - 1}; look for partial=True, or "
                "a number that depends on the length"
            )
            return Finding("decoding", status, message)
    if declined:
        cut, rest = max(declined), len(cuts) - len(declined)
        message = f"{rest} of {len(cuts)} shorter rows run, and agree; at {cut} tokens, "
        return Finding("decoding", "note" if rest else "skip", message + describe(declined[cut]))
    return Finding("decoding", "pass", "the tokens so far give the full pass's rows")
