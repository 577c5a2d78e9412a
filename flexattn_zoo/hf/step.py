"""One forward pass's plan, with the way from the model's tensors to the plan's and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.backends.rows import inverse, take_rows
from flexattn_zoo.formula.expr import B, K, per_index
from flexattn_zoo.formula.tables import sent
from flexattn_zoo.hf import combine
from flexattn_zoo.hf.masks import ModelMask
from flexattn_zoo.hf.positions import branch_positions
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.plan import Plan, plan
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, Variant
from flexattn_zoo.variants.catalog import documents


@dataclass(frozen=True)
class Step:
    plan: Plan
    filled: int  # of a static cache's slots
    dropped: int  # keys that a sliding cache let go, whose places the variant still counts
    key_order: Tensor | None  # moves padding from between the tokens to the left
    query_order: Tensor | None

    @property
    def variant(self) -> Variant:
        """With the model's limits and the documents."""
        assert self.plan.variant is not None
        return self.plan.variant

    def keys(self, x: Tensor) -> Tensor:
        x = x[:, :, : self.filled] if self.filled < x.shape[2] else x
        x = torch.nn.functional.pad(x, (0, 0, self.dropped, 0)) if self.dropped else x
        return x if self.key_order is None else take_rows(x, self.key_order)

    def queries(self, x: Tensor) -> Tensor:
        return x if self.query_order is None else take_rows(x, self.query_order)

    def output(self, x: Tensor) -> Tensor:
        return x if self.query_order is None else take_rows(x, inverse(self.query_order))


def plan_step(
    variant: Variant,
    given: Sequence[Variant],
    mask: ModelMask,
    q: Tensor,
    ids: Tensor | None,
    data: Mapping[str, Any],
) -> Step:
    """Plan so that each document gets what it would get alone. `given` are terms over slots."""
    batch, heads, q_len, _ = q.shape
    given, real = [*given, *mask.others], mask.real
    keeps_boundaries = ids is not None and variant.reads_documents
    if ids is None and (real is not None or variant.reads_documents):
        ids = torch.zeros(batch, mask.end, dtype=torch.int64)
    if ids is not None and ids.shape[1:] != (mask.end,):
        raise ValueError(f"document_ids must be [batch, {mask.end}], got {list(ids.shape)}")
    key_order = query_order = positions = None
    if real is not None and ids is not None:
        ids = torch.where(real, ids.cpu(), -1)
    if real is not None and ids is not None and _has_gaps(ids):
        _refuse_gaps(variant, [*given, *combine.model_limits(variant, mask, None)], data)
        key_order, query_order = (_padding_first(x) for x in (real, real[:, -q_len:]))
        ids = ids.gather(1, key_order[:, 0])
    elif mask.reach is not None:
        positions = branch_positions(variant, mask, q, ids)
    limits = combine.model_limits(variant, mask, positions)
    combine.report_lost_reach(variant, mask, ids)

    def from_slot(start: int) -> Plan:
        if ids is None:
            parts = [variant, *limits]
        elif keeps_boundaries:
            hidden = [] if real is None else [combine.no_padding(ids[:, start:] >= 0)]
            parts = [variant, *(map(documents, limits) if mask.chunk else limits), *hidden]
        else:
            parts = [documents(combine.joined([variant, *limits]))]
        inputs = data if ids is None else {**data, DOCUMENT_IDS: ids[:, start:]}
        sizes: dict[str, Any] = {"batch": batch, "heads": heads, "device": q.device}
        whole = combine.joined([*parts, *given])
        return plan(whole, q_len, mask.end - start, q_offset="end", data=inputs, **sizes)

    is_relative = combine.is_relative(variant) and mask.chunk is None and not given
    start = mask.first_key if is_relative and key_order is None else 0
    planned = from_slot(start)
    if mask.first_key > max(0, mask.end - q_len + 1 - (mask.reach or mask.end)):
        _refuse_evicted(variant, from_slot(0) if start else planned, mask, key_order)
    orders = (x if x is None else sent(x, q.device) for x in (key_order, query_order))
    return Step(planned, mask.end - mask.first_key, mask.first_key - start, *orders)


def _refuse_evicted(variant: Variant, whole: Plan, mask: ModelMask, order: Tensor | None) -> None:
    """For a cache that drops more than the model's own window hides. `whole` spans all slots."""
    slots = torch.arange(mask.end)[None] if order is None else order[:, 0]
    is_gone = per_index(slots < mask.first_key, B, K)
    if Mask(whole.planned.mask.expr & is_gone, whole.planned.context.shape).tiles.count:
        raise ValueError(
            f"the sliding cache has dropped its first {mask.first_key} keys, and {variant} still "
            "reads some. Pass a DynamicCache() made without the config, which keeps all keys, or "
            "use a variant that stays within the cache's window"
        )


def _has_gaps(ids: Tensor) -> bool:
    """Whether a document goes on after padding, as when a right-padded prompt is continued."""
    slots = torch.arange(ids.shape[1])
    last_real = ids.gather(1, torch.where(ids >= 0, slots, 0).cummax(1).values)
    resumes = (ids[:, :-1] < 0) & (ids[:, 1:] >= 0)
    return bool((resumes & (ids[:, 1:] == last_real[:, :-1])).any())


def _padding_first(real: Tensor) -> Tensor:
    return real.argsort(dim=1, stable=True)[:, None]


def _refuse_gaps(variant: Variant, from_model: Sequence[Variant], data: Mapping[str, Any]) -> None:
    layouts = (p.layout for term in variant.terms() for p in term.definition.parameters.values())
    reads_slots = any({"token", "query"} & set(layout.axes) for layout in layouts if layout)
    if from_model or data or reads_slots:
        cause = from_model[0] if from_model else "the variant's per-token data"
        raise ValueError(
            f"attention_mask has padding between a row's tokens, which {cause} would count as "
            "tokens; pad on the left for generation"
        )
