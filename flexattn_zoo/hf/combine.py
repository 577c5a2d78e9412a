"""Join a variant with what the model asks for itself."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.hf.masks import ModelMask
from flexattn_zoo.planning.clauses import clauses
from flexattn_zoo.planning.documents import Boundaries, integers
from flexattn_zoo.variants import catalog
from flexattn_zoo.variants.algebra import Documents, Variant
from flexattn_zoo.variants.annotations import PerPair, PerToken
from flexattn_zoo.variants.catalog.logits import SINKS
from flexattn_zoo.variants.definition import Definition
from flexattn_zoo.variants.registry import catalog_terms, in_catalog

_ANY_HEAD = {"full", "causal", "sliding_window", "softcap"}
_RELATIVE = _ANY_HEAD | {"alibi", "sinks"}
_FAR_REACHING = ("streaming_llm", "longformer", "bigbird", "sparse_strided", "sparse_fixed")

# Usable like any mask, but kept out of the registry.
_mask = functools.partial(Definition, kind="mask")


def _place(at: Tensor | None, b: Tensor, slot: Tensor) -> Tensor:
    """`at` holds each token's position, where branches make that differ from its slot."""
    return slot if at is None else at[b, slot]


@_mask
def model_window(
    b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, behind: int, at: PerToken | None = None
) -> Tensor:
    return _place(at, b, q) - _place(at, b, k) <= behind


@_mask
def model_lookahead(
    b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, ahead: int, at: PerToken | None = None
) -> Tensor:
    return _place(at, b, k) - _place(at, b, q) <= ahead


@_mask
def model_chunks(
    b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, size: int, at: PerToken | None = None
) -> Tensor:
    return _place(at, b, q) // size == _place(at, b, k) // size


@_mask
def no_padding(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, real: PerToken) -> Tensor:
    return real[b, k]


@_mask
def model_blocks(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, block: PerToken) -> Tensor:
    return (block[b, q] == block[b, k]) & (block[b, q] >= 0)


@functools.partial(Definition, kind="score")
def model_bias(
    score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, position_bias: PerPair
) -> Tensor:
    return score + position_bias[b, h, q, k]


def widened(variant: Variant, more: Variant) -> Variant:
    """Also showing what the mask `more` shows. Score changes and sinks apply there too."""
    masks, rest = list[Variant](), list[Variant]()
    for clause in clauses(variant):
        if clause.kind == "moba":
            raise ValueError("moba is causal, and this model's image tokens see later ones")
        part = Documents(clause.variant) if clause.packed else clause.variant
        (masks if clause.kind == "mask" else rest).append(part)
    return joined([joined(masks) | more, *rest]) if masks else variant


def joined(parts: Iterable[Variant]) -> Variant:
    return functools.reduce(operator.and_, parts)


def _only(variant: Variant, names: set[str]) -> bool:
    return all(term.name in names and in_catalog(term.definition) for term in variant.terms())


def is_relative(variant: Variant) -> bool:
    """Whether it is known to read distances only, so that the first key may count as 0."""
    return _only(variant, _RELATIVE)


def is_same_for_all_heads(variant: Variant) -> bool:
    return _only(variant, _ANY_HEAD)


def refuse_second_temperature(variant: Variant, host: Any) -> None:
    """Llama 4 and Ministral 3 scale their queries before the attention function sees them."""
    is_tuned = getattr(host, "attn_temperature_tuning", False) and not host.use_rope
    rope = getattr(host.config, "rope_parameters", None) or {}
    is_scaled = is_tuned or rope.get("llama_4_scaling_beta")
    if is_scaled and catalog_terms(variant, "position_temperature"):
        way_out = "attn_temperature_tuning=False" if is_tuned else "a llama_4_scaling_beta of 0"
        raise ValueError(
            "the model scales its queries by position itself, so position_temperature would "
            f"apply twice; leave it out, or load the model with {way_out}"
        )


def with_softcap(variant: Variant, cap: float | None) -> Variant:
    if cap is None:
        return variant
    own = catalog_terms(variant, "softcap")
    if any(term.arguments["cap"] != cap for term in own):
        raise ValueError(
            f"the model caps its scores at {cap}, and the variant is {variant}; make them agree, "
            "or set the model's attn_logit_softcapping to None when you load it"
        )
    return variant if own else catalog.softcap(float(cap)) & variant


def with_sinks(variant: Variant) -> Variant:
    """For a model with sinks of its own, which are then passed as the parameter `SINKS`."""
    own = [term for term in variant.terms() if term.kind == "sinks"]
    if own and SINKS not in variant.params():
        raise ValueError(
            f"the model has sinks of its own, and {own[0]} gives others; write sinks() or leave "
            "it out"
        )
    return variant if own else variant & catalog.sinks()


def model_limits(variant: Variant, mask: ModelMask, positions: Tensor | None) -> list[Variant]:
    """The model's window or chunks, where they hide anything."""
    limits, at = [], {} if positions is None else {"at": positions}
    if mask.behind is not None:
        for term in catalog_terms(variant, "sliding_window"):
            size = term.arguments["size"]
            if isinstance(size, int) and size > mask.behind + 1:
                raise ValueError(
                    f"this layer has a window of {mask.behind + 1} keys of its own, which would "
                    f"cut {term} short; narrow that, or widen the model's sliding_window when you "
                    "load it"
                )
        if mask.behind < mask.end - 1:
            limits.append(model_window(behind=mask.behind, **at))
    if mask.ahead is not None and mask.ahead < mask.end - 1:
        limits.append(model_lookahead(ahead=mask.ahead, **at))
    if mask.chunk is not None and mask.chunk < mask.end:
        limits.append(model_chunks(size=mask.chunk, **at))
    return limits


def report_lost_reach(
    variant: Variant, mask: ModelMask, ids: Tensor | None, positions: Any
) -> None:
    """Some patterns exist for their distant keys, which the model's window or chunks hide.

    Those count by `positions` if there are any, and otherwise along each document of `ids`.
    """
    if mask.reach is None:
        return
    if not (terms := [term for name in _FAR_REACHING for term in catalog_terms(variant, name)]):
        return
    if positions is None and ids is not None:
        positions = torch.arange(mask.end) - Boundaries.from_ids(ids, mask.end).start
    last = mask.end - 1 if positions is None else integers("positions", positions).max()
    if last < mask.reach:
        return
    problem = f"the model's own window or chunks of {mask.reach} hide the far keys of {terms[0]}"
    if not mask.has_global_layers:
        raise ValueError(f"{problem}; load the model with sliding_window=None, or a wider one")
    warnings.warn(f"{problem} in its local layers; a list can give those causal()", stacklevel=1)


def dense_terms(mask: Tensor) -> list[Variant]:
    """A 4-D mask: boolean, or added to the scores with a very low number for "hidden"."""
    if not mask.is_floating_point():
        return [catalog.dense_mask(mask.bool())]
    allowed = mask > torch.finfo(mask.dtype).min / 2
    values = mask.masked_fill(~allowed, 0)
    is_bias = mask.requires_grad or values.any()
    return [catalog.dense_mask(allowed), *([catalog.bias(values)] if is_bias else [])]
