"""One forward pass's plan, with the way from the model's tensors to the plan's and back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import Grads, Kernel, Output, Saved
from flexattn_zoo.backends.rows import inverse, take_rows
from flexattn_zoo.formula.expr import B, K, per_index
from flexattn_zoo.formula.tables import Slots, sent
from flexattn_zoo.hf import combine
from flexattn_zoo.hf.masks import ModelMask
from flexattn_zoo.hf.positions import branch_positions
from flexattn_zoo.hf.runs import Runs, others, slots_of
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.plan import Plan, plan
from flexattn_zoo.runtime.launch import observers
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, TREE_POSITIONS, Variant
from flexattn_zoo.variants.catalog import documents
from flexattn_zoo.variants.definition import from_flex


@dataclass(frozen=True)
class Step:
    plan: Plan
    held: Tensor | None = None  # the plan's slots that the cache has keys for, if not all
    key_order: Tensor | None = None  # moves padding from between the tokens to the left
    query_order: Tensor | None = None

    @property
    def variant(self) -> Variant:
        """With the model's limits and the documents."""
        assert self.plan.variant is not None
        return self.plan.variant

    def keys(self, x: Tensor) -> Tensor:
        """Without a static cache's empty slots, and with zeros for the keys that were dropped."""
        length = self.plan.kv_len
        filled = length if self.held is None else len(self.held)
        x = x[:, :, :filled] if filled < x.shape[2] else x
        if self.held is not None:
            x = x.new_zeros(*x.shape[:2], length, x.shape[3]).index_copy_(2, self.held, x)
        return x if self.key_order is None else take_rows(x, self.key_order)

    def key_gradient(self, grad: Tensor, length: int) -> Tensor:
        grad = grad if self.key_order is None else take_rows(grad, inverse(self.key_order))
        grad = grad if self.held is None else grad.index_select(2, self.held)
        empty = length - grad.shape[2]
        return torch.nn.functional.pad(grad, (0, 0, 0, empty)) if empty else grad

    def weights(self, x: Tensor, length: int) -> Tensor:
        """Over the model's own queries and keys."""
        return self.output(self.key_gradient(x.mT, length).mT)

    def queries(self, x: Tensor) -> Tensor:
        return x if self.query_order is None else take_rows(x, self.query_order)

    def output(self, x: Tensor) -> Tensor:
        return x if self.query_order is None else take_rows(x, inverse(self.query_order))


class Stepped(Kernel):
    """A step's kernel on the model's own tensors, for the operator that torch.compile sees."""

    def __init__(self, kernel: Kernel, step: Step) -> None:
        self.kernel, self.step = kernel, step

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        step = self.step
        output = self.kernel.forward(step.queries(q), step.keys(k), step.keys(v), slots)
        return output.map(step.output)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        step = self.step
        qkv = step.queries(q), step.keys(k), step.keys(v)
        grads = self.kernel.backward(*qkv, slots, saved.map(step.queries))
        dk, dv = (step.key_gradient(grad, k.shape[2]) for grad in (grads.k, grads.v))
        return Grads(step.output(grads.q), dk, dv, grads.tables)


def plan_cross(
    variant: Variant, given: Sequence[Variant], mask: ModelMask, q: Tensor, **keywords: Any
) -> Step:
    """Queries count the decoder's slots, and keys the encoder's. `mask.end` counts the keys."""
    hidden = [] if mask.real is None else [combine.no_padding(mask.real)]
    whole = combine.joined([variant, *hidden, *given])
    return Step(plan(whole, q.shape[2], mask.end, batch=len(q), device=q.device, **keywords))


def plan_step(
    variant: Variant,
    given: Sequence[Variant],
    mask: ModelMask,
    q: Tensor,
    ids: Tensor | None,
    data: Mapping[str, Any],
    heads: int,
    gone: Runs,
    blocks: Tensor | None,
) -> Step:
    """Plan so that each document gets what it would get alone.

    `given` are terms over slots, and `gone` the slots whose keys the cache has dropped.
    """
    batch, _, q_len, _ = q.shape
    given, real = [*given, *map(from_flex, mask.others)], mask.real
    together = [] if blocks is None else [combine.model_blocks(blocks)]
    keeps_boundaries = ids is not None and variant.reads_documents
    if ids is None and (real is not None or variant.reads_documents):
        ids = torch.zeros(batch, mask.end, dtype=torch.int64)
    if ids is not None and ids.shape[1:] != (mask.end,):
        raise ValueError(f"document_ids must be [batch, {mask.end}], got {list(ids.shape)}")
    key_order = query_order = positions = None
    if real is not None and ids is not None:
        ids = torch.where(real, ids.cpu(), -1)
    if real is not None and ids is not None and _has_gaps(ids):
        _refuse_gaps(variant, [*given, *together, *combine.model_limits(variant, mask, None)])
        key_order, query_order = (_padding_first(x) for x in (real, real[:, -q_len:]))
        ids = ids.gather(1, key_order[:, 0])
    elif mask.reach is not None:
        positions = branch_positions(variant, mask, q, ids)
    limits = combine.model_limits(variant, mask, positions)
    combine.report_lost_reach(variant, mask, ids, data.get(TREE_POSITIONS, positions))
    own = combine.widened(variant, *together) if together else variant
    if together and mask.limits_spare_blocks:
        limits = [limit | together[0] for limit in limits]

    def from_slot(start: int) -> Plan:
        if ids is None:
            parts = [own, *limits]
        elif keeps_boundaries:
            hidden = [] if real is None else [combine.no_padding(ids[:, start:] >= 0)]
            parts = [own, *(map(documents, limits) if mask.chunk else limits), *hidden]
        else:
            parts = [documents(combine.joined([own, *limits]))]
        inputs = data if ids is None else {**data, DOCUMENT_IDS: ids[:, start:]}
        sizes: dict[str, Any] = {"batch": batch, "heads": heads, "device": q.device}
        whole = combine.joined([*parts, *given])
        return plan(whole, q_len, mask.end - start, q_offset="end", data=inputs, **sizes)

    is_relative = combine.is_relative(variant) and mask.chunk is None and not (given or together)
    kept = others(gone, mask.end)
    # An observer's own masks may read absolute positions.
    start = kept[0][0] if is_relative and key_order is None and not observers else 0
    planned = from_slot(start)
    # Along a path, the model's window reaches back over any number of other branches' slots.
    reach = mask.end if variant.reads_tree else mask.reach or mask.end
    if gone and gone[-1][1] > max(0, mask.end - q_len + 1 - reach):
        _refuse_evicted(variant, from_slot(0) if start else planned, gone, key_order)
    held = None if kept == ((start, mask.end),) else torch.from_numpy(slots_of(kept) - start)
    orders = (x if x is None else sent(x, q.device) for x in (held, key_order, query_order))
    return Step(planned, *orders)


def _refuse_evicted(variant: Variant, whole: Plan, gone: Runs, order: Tensor | None) -> None:
    """For a cache that drops more than the model's own window hides. `whole` spans all slots."""
    slots = torch.from_numpy(slots_of(gone))
    flags = torch.zeros(1, whole.kv_len, dtype=torch.bool).index_fill_(1, slots, True)
    is_gone = per_index(flags if order is None else flags[0, order[:, 0]], B, K)
    if Mask(whole.planned.mask.expr & is_gone, whole.planned.context.shape).tiles.count:
        which = f"its first {len(slots)}" if gone == ((0, len(slots)),) else len(slots)
        raise ValueError(
            f"the cache has dropped {which} keys, and {variant} still "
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


def _refuse_gaps(variant: Variant, from_model: Sequence[Variant]) -> None:
    layouts = (p.layout for term in variant.terms() for p in term.definition.parameters.values())
    reads_slots = any({"token", "query"} & set(layout.axes) for layout in layouts if layout)
    if from_model or variant.data_names() - {DOCUMENT_IDS} or reads_slots:
        cause = from_model[0] if from_model else "the variant's per-token data"
        raise ValueError(
            f"attention_mask has padding between a row's tokens, which {cause} would count as "
            "tokens; pad on the left for generation"
        )
