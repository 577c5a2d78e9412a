"""A layer's turn at a shrinking cache: what it may drop, and whether it needs a plan."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.hf import combine, generation
from flexattn_zoo.hf.decoding import MOST_QUERIES, UNPADDED, Decoding, Held, Rows, Rule
from flexattn_zoo.hf.masks import ModelMask
from flexattn_zoo.hf.positions import branch_positions
from flexattn_zoo.hf.runs import Release, Runs, others, slots_of
from flexattn_zoo.hf.site import OPTIONAL, Site
from flexattn_zoo.planning.context import MAX_TOKENS, Context
from flexattn_zoo.variants.algebra import Variant


def take_turn(
    site: Site,
    variant: Variant,
    mask: ModelMask,
    query: Tensor,
    keys: int,
    inputs: Mapping[str, Any],
    call: tuple[int, Mapping[str, Tensor]],
) -> tuple[Runs, Decoding | None]:
    """The slots that the keys lack. `call` has the first head's index and the parameters."""
    layer = mask.cache.shrinking(site.index)
    if layer is None or layer.returned != keys:
        return (), None
    gone, since = layer.gone_at_update, layer.committed if layer.record_past else mask.end
    since = since if mask.cache.drops else 0
    key = id(variant), gone, since, query.shape[1], query.device  # layers may lie on several GPUs
    if (reading := mask.prepared.get(key)) is None:
        reading = mask.prepared[key] = Reading(
            site, variant, mask, query, inputs, call, gone, since
        )
    proofs = mask.cache.memory.proofs
    if proofs.get(site.index) != reading.proof:
        reading.refuse_missing(site.variant, mask.end - query.shape[2])
        proofs[site.index] = reading.proof
    # A long prompt's keys go at once, so that only one layer at a time holds them all.
    layer.release(reading.release, at_once=query.shape[2] > 1)
    return gone, reading.decoding


class Reading:
    """What the layers with one variant and the same held keys share in a forward pass."""

    def __init__(
        self,
        site: Site,
        variant: Variant,
        mask: ModelMask,
        query: Tensor,
        inputs: Mapping[str, Any],
        call: tuple[int, Mapping[str, Tensor]],
        gone: Runs,
        since: int,
    ) -> None:
        running, q_len = generation.running(site), query.shape[2]
        is_generated = running is not None and running.cache is mask.cache
        if running and is_generated:
            rows = running.rows
        else:
            rows = UNPADDED if mask.real is None else Rows(mask.real)
            if mask.prepared.setdefault(Rule, self) is self:  # once in a pass
                mask.cache.memory.forget_what_may_change()
        # A generated token lies in no image and starts no branch, which would take a wait to learn.
        is_next = running and is_generated and q_len == 1 and mask.end > max(running.prompt, 1)
        rule = _rule(site, variant, mask, query, *call)
        held = Held(rule, rows, slots_of(others(gone, mask.end)))
        self.proof, self.gone = (rule, rows), gone
        self.release: Release | None = None
        self.decoding: Decoding | None = None
        # Only in one document and one branch do positions go on as the proof assumes.
        is_plain = not (mask.others or OPTIONAL & site.own_data(inputs).keys())
        blocks = None if is_next else mask.block_ids
        if is_plain and not is_next and mask.reach is not None:
            if mask.position_ids is None:
                mask.position_ids = inputs.get("position_ids")
            is_plain = q_len == mask.end or branch_positions(variant, mask, query, None) is None
        if is_plain and since and (blocks is None or (blocks[:, since - 1] < 0).all()):
            self.release = held.release(since, mask.end)
        is_few = q_len <= MOST_QUERIES and q_len < mask.end and not torch.is_grad_enabled()
        if is_plain and is_few and blocks is None and rule.reaches(mask.end):
            if mask.reach is not None:
                combine.report_lost_reach(variant, mask, None, held.positions[:, -1])
            decoding = Decoding(rule, held, query)
            if site.settings.allow_future or not decoding.sees_future:  # else the plan objects
                self.decoding = decoding

    def refuse_missing(self, variant: Variant, first_query: int) -> None:
        rule, rows = self.proof
        if self.gone and Held(rule, rows, slots_of(self.gone)).alive(first_query).any():
            raise ValueError(
                f"the cache has dropped keys that {variant} may read: it was filled with another "
                "variant or other padding. Start from a new cache, or use a DynamicCache(), which "
                "keeps all keys"
            )


def _rule(
    site: Site,
    variant: Variant,
    mask: ModelMask,
    query: Tensor,
    head_offset: int,
    params: Mapping[str, Tensor],
) -> Rule:
    rules, (batch, heads, *_) = mask.cache.memory.rules, query.shape
    sizes = batch, heads, head_offset, site.heads
    key = variant, mask.behind, mask.ahead, mask.chunk, sizes, query.dtype, query.device
    if (rule := rules.get(key)) is None:
        limits = combine.model_limits(variant, replace(mask, end=MAX_TOKENS), None)
        like = Context(1, 1, *sizes, params=params, device=query.device, dtype=query.dtype)
        rule = rules[key] = Rule(combine.joined([variant, *limits]), like)
    return rule
