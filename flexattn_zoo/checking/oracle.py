"""Dense attention from the variant's own functions.

It shares nothing with the tracer, the planner or the backends: each function is called under vmap,
as FlexAttention defines it, inside `documents(...)` on one document's data at a time, and in a
prefix tree on one sequence's.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flexattn_zoo._torch import tree_map_only
from flexattn_zoo.checking.samples import Sample, as_tensor, axes_of, layout_of, tokens_of
from flexattn_zoo.variants.algebra import (
    DOCUMENT_IDS,
    TREE_POSITIONS,
    Both,
    Documents,
    Either,
    Term,
    Variant,
)
from flexattn_zoo.variants.annotations import BATCH, LENGTH, SPAN


class Piece(NamedTuple):
    """A whole row, or one document of it."""

    row: int
    start: int
    stop: int
    number: int  # what per-document data is indexed by

    @property
    def pairs(self) -> tuple[Any, ...]:
        return self.row, slice(None), slice(self.start, self.stop), slice(self.start, self.stop)


def documents(sample: Sample) -> list[Piece]:
    ids, runs, numbers = sample.data[DOCUMENT_IDS], [], itertools.count()
    for labels in ids.tolist():
        groups = [list(g) for _, g in itertools.groupby(range(len(labels)), labels.__getitem__)]
        runs.append([(g[0], g[-1] + 1, next(numbers)) for g in groups if labels[g[0]] >= 0])
    return [Piece(row, *run) for row in range(len(sample.q)) for run in runs[row % len(ids)]]


def sequences(positions: list[int]) -> Iterator[list[int]]:
    """The tokens from a prefix tree's root to each leaf."""
    path: list[int] = []
    for token, position in enumerate(positions):
        if position < len(path):
            yield path
            path = path[:position]
        path.append(token)
    yield path


class Oracle:
    first = 0  # the position of the first query
    path: Tensor | None = None  # the sample's tokens among the data's, if it is part of a tree

    def __init__(self, sample: Sample) -> None:
        self.sample, q = sample, sample.q
        rows = [Piece(row, 0, sample.tokens, row) for row in range(len(q))]
        self.pieces = {False: rows, True: documents(sample) if DOCUMENT_IDS in sample.data else []}
        self.nothing = q.new_zeros(*q.shape[:3], sample.tokens, dtype=torch.bool)

    def attend(self) -> tuple[Tensor, Tensor]:
        """The output, and the changed scores with -inf at hidden pairs."""
        sample, q = self.sample, self.sample.q
        if sample.variant.reads_tree and self.path is None:
            return self._attend_by_sequence()
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (sample.k, sample.v))
        visible = self._visible(sample.variant, False)
        scores, sinks = (q @ k.mT).double() * q.shape[3] ** -0.5, []
        for term, packed in _terms(sample.variant, False):
            if term.kind == "score":
                scores = self._changed(scores, visible, term, packed)
            elif term.kind == "sinks":
                heads = torch.arange(q.shape[1], device=q.device)
                logits = self._call(term, self.pieces[False][0], False, heads).double()
                sinks = [logits[:, None, None].expand(*q.shape[:3], 1)]
        scores = scores.masked_fill(~visible, -torch.inf)
        is_empty = (scores == -torch.inf).all(3, keepdim=True)
        logits = torch.cat([scores.masked_fill(is_empty, 0), *sinks], 3)
        logits = logits.to(torch.promote_types(q.dtype, torch.float32))
        weights = logits.softmax(3)[..., : sample.tokens].masked_fill(is_empty, 0)
        return weights.to(v.dtype) @ v, scores.detach()

    def _attend_by_sequence(self) -> tuple[Tensor, Tensor]:
        whole, trees = self.sample, self.sample.data[TREE_POSITIONS].tolist()
        out = whole.v.new_zeros(*whole.q.shape[:3], whole.v.shape[3])
        scores = torch.full_like(self.nothing, -torch.inf, dtype=torch.float64)
        for row, tree in enumerate(trees):
            rows = slice(row, row + 1) if trees[1:] else slice(None)
            for path in (torch.tensor(x, device=out.device) for x in sequences(tree)):
                own = path[(path >= self.first) & (path < self.first + out.shape[2])] - self.first
                ids = {n: x[:, path] for n, x in whole.data.items() if n == DOCUMENT_IDS}
                q, k, v = whole.q[:, :, own], whole.k[:, :, path], whole.v[:, :, path]
                sample = replace(whole, q=q, k=k, v=v, data=whole.data | ids)
                alone = self.like(sample, int((path < self.first).sum()))
                alone.path = path
                found = alone.attend()
                out[rows, :, own], scores[rows, :, own[:, None], path] = (x[rows] for x in found)
        return out, scores

    def like(self, sample: Sample, first: int) -> Oracle:
        return Oracle(sample)

    def _visible(self, variant: Variant, packed: bool) -> Tensor:
        if isinstance(variant, Term):
            hides = variant.kind in ("mask", "moba") and variant.name != "prefix_tree"
            return self._mask(variant, packed) if hides else ~self.nothing
        is_documents = isinstance(variant, Documents)
        inner = [self._visible(v, packed or is_documents) for v in variant.operands]
        if is_documents:
            inner.append(self.nothing.clone())
            for piece in self.pieces[True]:
                inner[-1][piece.pairs] = True
        if isinstance(variant, Both | Documents):
            return functools.reduce(torch.logical_and, inner)
        return (
            functools.reduce(torch.logical_or, inner) if isinstance(variant, Either) else ~inner[0]
        )

    @torch.no_grad()
    def _mask(self, term: Term, packed: bool) -> Tensor:
        visible = self.nothing.clone()
        for piece in self.pieces[packed]:
            block = visible[piece.pairs]
            if term.kind == "moba":
                block[:] = self._moba(piece, **term.arguments)
            else:
                h, q, k = (~block).nonzero(as_tuple=True)
                b = torch.full_like(h, piece.row)
                block[:] = self._call(term, piece, packed, b, h, q, k).view(block.shape)
        return visible

    def _changed(self, scores: Tensor, visible: Tensor, term: Term, packed: bool) -> Tensor:
        """At visible pairs only, since the function may be undefined elsewhere."""
        changed = scores.clone()
        for piece in self.pieces[packed]:
            h, q, k = visible[piece.pairs].nonzero(as_tuple=True)
            if len(h):
                old, b = scores[piece.pairs][h, q, k], torch.full_like(h, piece.row)
                new = self._call(term, piece, packed, old, b, h, q, k)
                changed[piece.pairs][h, q, k] = new.double()
        return changed

    def _moba(self, piece: Piece, block_size: int, top_k: int) -> Tensor:
        q, k = (x[piece.pairs[:3]].double() for x in (self.sample.q, self.sample.k))
        means = torch.stack([keys.mean(1) for keys in k.split(int(block_size), 1)], 2).float()
        gates = (q @ means.double().repeat_interleave(len(q) // len(k), 0)).float()
        position = torch.arange(q.shape[1], device=q.device)
        block = position // block_size
        is_earlier = block.unique() < block[:, None]
        order = gates.masked_fill(~is_earlier, -torch.inf).argsort(
            dim=2, descending=True, stable=True
        )
        is_chosen = is_earlier & (order.argsort(2) < top_k - 1)
        return is_chosen[:, :, block] | (block == block[:, None]) & (position <= position[:, None])

    def _call(self, term: Term, piece: Piece, packed: bool, *indices: Tensor) -> Tensor:
        keywords = {n: self._keyword(term, n, piece, packed) for n in term.definition.parameters}

        def one(*scalars: Tensor) -> Tensor:
            with _Subscripts():
                result = term.definition.function(*scalars, **keywords)
            return as_tensor(result).to(scalars[0].device).reshape(())

        # It may draw a table from a seeded generator, and change its indices in place.
        with _OneDevice():
            return torch.vmap(one, randomness="same")(*(x.clone() for x in indices))

    def _keyword(self, term: Term, name: str, piece: Piece, packed: bool) -> Any:
        sample, layout = self.sample, layout_of(term, name)
        filled_in = {
            LENGTH: piece.stop - piece.start,
            SPAN: max(other.stop - other.start for other in self.pieces[packed]),
            BATCH: len(sample.q),
        }
        if name in term.learnable:
            return sample.params[term.param_key(name)]
        if name in term.arguments or name in term.unbound:
            value = (sample.data | term.arguments)[name]
        else:
            value = sample.q.shape[1] if name == "num_heads" else filled_in[layout]  # type: ignore[index]
        if value is None or isinstance(value, bool | str):
            return value
        value = as_tensor(value).to(sample.q.device)
        value = value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
        if not value.ndim and (declared := term.definition.parameters[name].layout):
            value = value.reshape([1] * len(declared.axes))
        axes = axes_of(layout, value)
        if axes[:1] == ("document",) and len(value) > 1 and packed:
            return value[piece.number, None]
        for dim, axis in enumerate(axes):
            if self.path is not None and axis in ("token", "query") and value.shape[dim] > 1:
                value = value.index_select(dim, self.path)
        return tokens_of(value, axes, piece.start, piece.stop)


def _terms(variant: Variant, packed: bool) -> Iterator[tuple[Term, bool]]:
    if isinstance(variant, Term):
        yield variant, packed
    for operand in variant.operands:
        yield from _terms(operand, packed or isinstance(variant, Documents))


class _OneDevice(TorchFunctionMode):
    """A function may capture or make tensors on the host, wherever its indices are."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given, devices = (args, kwargs or {}), set[torch.device]()
        tree_map_only(Tensor, lambda x: devices.add(x.device), given)
        if len(devices) > 1:
            device = next(device for device in devices if device.type != "cpu")
            given = tree_map_only(Tensor, lambda x: x.to(device), given)
        return func(*given[0], **given[1])


class _Subscripts(TorchFunctionMode):
    """`table[b, q]` under vmap, where torch would ask each index for its one value.

    Indices wrap around: sizes of 1 broadcast, and a hidden pair may read out of range.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and isinstance(args[0], Tensor):
            func = torch.as_tensor
        if func is not Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        table, items = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
        if not any(isinstance(i, Tensor) and not i.ndim for i in items):
            return func(*args)
        for at in (at for at, item in enumerate(items) if item is Ellipsis):
            items = (*items[:at], *[slice(None)] * (table.ndim - len(items) + 1), *items[at + 1 :])
        dims = [dim for dim, item in enumerate(items) if not isinstance(item, slice)]
        rest = [item for item in items if isinstance(item, slice)]
        picks = [torch.as_tensor(items[d] % table.shape[d]).long().view(1) for d in dims]
        return table.movedim(dims, list(range(len(dims))))[(*picks, *rest)][0]
