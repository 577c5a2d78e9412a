"""`fz.observe`."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from flexattn_zoo import _torch
from flexattn_zoo.formula.expr import B, K, per_index, scalar
from flexattn_zoo.observing.softmax import Softmax
from flexattn_zoo.observing.statistics import Statistics
from flexattn_zoo.observing.weights import weights
from flexattn_zoo.parallel.collectives import Ranks
from flexattn_zoo.planning.context import Context, whole_number
from flexattn_zoo.planning.derived import derived
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.program import Program, bind_mask, split
from flexattn_zoo.runtime.arguments import Call, is_captured
from flexattn_zoo.runtime.launch import Prepared, observers
from flexattn_zoo.variants.algebra import Documents, Variant, pure_mask
from flexattn_zoo.variants.text import as_variant

MOST_BINS = 1024
FIELDS = ("entropy", "distance", "sink", "received", "map", "weights")


@contextlib.contextmanager
def observe(
    model: nn.Module | None = None,
    *,
    mass: Mapping[str, Variant | str] | None = None,
    per_query: bool = False,
    bins: int | None = None,
    rows: Sequence[int] | None = None,
    head_group: Any = None,
) -> Iterator[list[Statistics]]:
    """Collect the `fz.Statistics` of each call of attention inside the block, in order.

    Results and gradients stay as they are, and what a checkpoint recomputes is not counted again.
    Under context parallelism every rank must observe alike, and each gets the whole sequence's.
    Attention over pooled tokens is left out with a warning. A CUDA graph's replay is not seen.

    Args:
        model: Only calls inside its modules count, and are named by them. Compiled code is named by
            the module around it.
        mass: Masks by name. Where a call has documents, one that does not read them itself applies
            to each document alone. Beside its arguments, it may read the variant's data.
        per_query: Keep each query's figures rather than each head's mean.
        bins: Also pool the weights into a map of this many bins a side.
        rows: Also keep the weights of these queries. Negative ones count from the last.
        head_group: The process group that shares out the heads, as under tensor parallelism.
            Each rank then gets all heads rather than its own.
    """
    if not (model is None or isinstance(model, nn.Module)):
        raise TypeError(
            f"model must be a torch.nn.Module, got {type(model).__name__}; join several with "
            "torch.nn.ModuleList"
        )
    observer = _Observer(
        None if model is None else {module: name for name, module in model.named_modules()},
        _checked_masks({} if mass is None else mass),
        per_query,
        None if bins is None else whole_number("bins", bins, 1, MOST_BINS),
        () if rows is None else _checked_rows(rows),
        None if head_group is None else Ranks.of(head_group),
    )
    observers.append(observer)
    try:
        yield observer.found
    finally:
        observers.remove(observer)
    if not observer.found:
        warnings.warn(
            "fz.observe saw no attention. It sees the calls that this library runs, so give a "
            "transformers or Megatron model its variant with with_flex_attention first",
            stacklevel=3,
        )


def _checked_masks(mass: Any) -> dict[str, Variant]:
    if not (isinstance(mass, Mapping) and all(isinstance(name, str) for name in mass)):
        raise TypeError(f"mass must map names to masks, as in {{'near': mask}}, got {mass!r}")
    for name in mass.keys() & FIELDS:
        raise ValueError(f"{name!r} is a statistic already; give that mask another name")
    return {name: pure_mask(f"mass[{name!r}]", as_variant(mask)) for name, mask in mass.items()}


def _checked_rows(rows: Any) -> tuple[int, ...]:
    listed = rows.tolist() if hasattr(rows, "tolist") else rows
    if not (isinstance(listed, Sequence) and listed and all(type(x) is int for x in listed)):
        raise TypeError(f"rows must list at least one query, as in [0, -1], got {rows!r}")
    return tuple(listed)


@dataclass(eq=False)
class _Observer:
    names: dict[nn.Module, str] | None
    masks: dict[str, Variant]
    per_query: bool
    bins: int | None
    rows: tuple[int, ...]
    head_ranks: Ranks | None
    found: list[Statistics] = field(default_factory=list)

    def __call__(self, prepared: Prepared, inputs: list[Tensor], call: Call) -> None:
        if _torch.backward_pass_id() != -1 or (layer := self._layer()) is None:
            return
        if is_captured(call.q):
            raise RuntimeError("fz.observe cannot be captured in a CUDA graph; run without it")
        if call.is_pooled:
            warnings.warn("fz.observe leaves out attention over pooled tokens", stacklevel=2)
            return
        # Selective checkpointing would miss these operators when it recomputes.
        with _torch.without_dispatch_modes(), _torch.without_autocast(), torch.no_grad():
            self.found.append(self._measured(layer, prepared, inputs, call))

    def _layer(self) -> str | None:
        if self.names is None:
            return ""
        return next((self.names[m] for m in _torch.running_modules() if m in self.names), None)

    def _measured(
        self, layer: str, prepared: Prepared, inputs: list[Tensor], call: Call
    ) -> Statistics:
        program, shape, slots = prepared.program, call.shape, prepared.slots(inputs, call.seed)
        slots.catch_up()
        context = prepared.context
        context = replace(context, data={**context.data, **call.data}) if call.data else context
        if context.paths:
            program = _without_padding(program, context.paths.lengths, shape.pairs)
        masks = {name: _bound(mask, context) for name, mask in self.masks.items()}
        rows = tuple(self._row(row, shape.q_len) for row in self.rows)
        chosen = self._all_heads(weights(program, call, slots, rows)) if rows else None
        softmax = Softmax(program, call, slots, self.bins)
        counts = None if self.per_query else (~softmax.is_empty).sum((0, 2))

        def figure(x: Tensor) -> Tensor:
            if counts is None:
                return self._all_heads(x.masked_fill(softmax.is_empty, math.nan))
            return self._all_heads(x.masked_fill(softmax.is_empty, 0).sum((0, 2)) / counts)

        return Statistics(
            layer,
            self._heads(call),
            figure(softmax.entropy()),
            figure(softmax.distance(context)) if _has_positions(context) else None,
            figure(softmax.sink),
            {name: figure(softmax.mass(mask)) for name, mask in masks.items()},
            self._all_heads(softmax.received()),
            self._all_heads(softmax.map(self.bins)) if self.bins else None,
            rows,
            chosen,
            shape.q_len,
        )

    def _row(self, row: int, q_len: int) -> int:
        return (
            whole_number(f"each of rows, with {q_len:,} queries,", row, -q_len, q_len - 1) % q_len
        )

    def _heads(self, call: Call) -> range:
        shape, ranks = call.shape, self.head_ranks
        if ranks is None:
            return range(shape.head_offset, shape.head_offset + shape.heads)
        if ranks.size * shape.heads != shape.num_heads:
            raise ValueError(
                f"head_group must be the ranks that share out the model's {shape.num_heads} heads, "
                f"but it has {ranks.size} ranks of {shape.heads} heads"
            )
        return range(shape.num_heads)

    def _all_heads(self, x: Tensor) -> Tensor:
        dim, ranks = min(1, x.ndim - 1), self.head_ranks
        return ranks.all_gather(x.movedim(dim, 0)).movedim(0, dim) if ranks else x


def _bound(mask: Variant, context: Context) -> Mask:
    is_within = context.boundaries is not None and not mask.reads_documents
    # It only narrows the call's own mask, so in a prefix tree it need not be causal itself.
    return bind_mask(split(Documents(mask) if is_within else mask), context, is_complete=False)


@derived
def _without_padding(program: Program, lengths: tuple[int, ...], pairs: tuple[int, ...]) -> Program:
    """A prefix tree's padding sees itself, and so would count as queries."""
    ends = torch.tensor(lengths, device="cpu")
    is_real = (per_index(ends, B) if lengths[1:] else scalar(lengths[0])) > K
    return replace(program, mask=Mask(program.mask.expr & is_real, pairs))


def _has_positions(context: Context) -> bool:
    try:
        context.require_offset(True)
    except ValueError:
        return False
    return True
