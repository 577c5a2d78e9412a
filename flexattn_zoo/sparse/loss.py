"""Teach an indexer to rank keys as attention weighs them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.tiled.gathering import Strips, summed
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.lists import Ranking
from flexattn_zoo.sparse.attending import over_heads, probabilities
from flexattn_zoo.sparse.chosen import Chosen
from flexattn_zoo.sparse.selection import Ranked
from flexattn_zoo.sparse.site import Operand, Site
from flexattn_zoo.sparse.where import checked_variant, primitive
from flexattn_zoo.variants.algebra import Variant

HIDDEN = -1e30  # finite, so that neither 0 * -inf nor a row without keys gives NaN


@primitive
def indexer_loss(
    q: Operand,
    k: Operand,
    lse: Tensor,
    chosen: Chosen,
    variant: Variant | str,
    *,
    dense: bool = False,
    scale: float | None = None,
    **where: Any,
) -> Tensor:
    """The mean over real tokens of `KL(p || softmax(chosen.scores))`.

    The arguments are those of `probabilities`, whose result is `p`, scaled to sum to 1. Only what
    `top_k` read gets a gradient. Each rank returns its own tokens' share, so the ranks' add up.

    Args:
        dense: Take both softmaxes over all visible keys, not only the chosen ones. It runs on
            torch's float32 products, in strips: slower than dense attention, in linear memory.
    """
    if not isinstance(chosen, Ranked):
        raise TypeError("indexer_loss needs the scores of lists that top_k chose")
    if chosen.queries:
        raise ValueError("indexer_loss needs a list for each token, but the queries were pooled")
    if dense:
        variant = checked_variant("indexer_loss", variant, "moba")
        total = _over_all_keys(Site(where, q, k, scale=scale), variant, chosen)
    else:
        with torch.no_grad():
            p = probabilities(q, k, lse, chosen, variant, scale=scale, **where)
        total = _divergence(p, chosen.scores)
    real = chosen.site.sequence.real_queries(chosen.site.call.shape.batch)
    return total / max(real * chosen.ranking.groups, 1)


@_torch.fused
def _with_gradient(p: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    tiny = torch.finfo(scores.dtype).tiny
    p = p.to(scores.dtype).masked_fill(scores == -math.inf, 0)
    mass = p.sum(3, keepdim=True)
    p /= mass.clamp(min=tiny)
    log_guess = scores.clamp(min=HIDDEN).log_softmax(3)
    terms = p.clamp(min=tiny).log_().sub_(log_guess).mul_(p)
    return terms.sum(3), log_guess.exp_().mul_(mass > 0).sub_(p)


class _Differentiated(torch.autograd.Function):
    """A value that `function` returns with its gradients, so that nothing else is kept."""

    @staticmethod
    def forward(ctx: Any, function: Callable[..., Sequence[Tensor]], *tensors: Tensor) -> Tensor:
        value, *grads = function(*(x.detach() for x in tensors))
        ctx.save_for_backward(value := value.sum(), *grads)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        value, *grads = ctx.saved_tensors
        return None, *_Scaled.apply(value, grad, *grads)


class _Scaled(torch.autograd.Function):
    """It takes the value only so that a second derivative comes by here."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, factor: Tensor, *grads: Tensor) -> Any:
        return tuple(x * factor for x in grads)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        raise RuntimeError("indexer_loss has no second derivative")


def _divergence(p: Tensor, scores: Tensor) -> Tensor:
    return _Differentiated.apply(functools.partial(_with_gradient, p), scores)


def _strip(
    strips: Strips, q: Tensor, k: Tensor, rows: slice, keys: slice, slots: Slots
) -> tuple[Tensor, Tensor]:
    """The changed scores of these queries and keys, and which of them are visible."""
    at = strips.indices(rows, keys)
    visible = strips.value(strips.mask, at, slots) & (at["q"] + at["k"] >= 0)
    if q.requires_grad:  # padding may hold NaN, which a gradient of 0 would pass on
        seen = visible.any(2).expand(len(q), q.shape[1], -1).unflatten(1, (k.shape[1], -1)).any(2)
        q, k = q.where(visible.any(3, keepdim=True), 0), k.where(seen[..., None], 0)
    return strips.logits(strips.products(q, k), at, visible, slots), visible


def _over_all_keys(site: Site, variant: Variant, chosen: Ranked) -> Tensor:
    indexer, groups = chosen.site, chosen.ranking.groups
    shape, own = site.call.shape, indexer.call.shape
    if chosen.ranking.blocks or site.view != indexer.view or site.sequence is not indexer.sequence:
        raise ValueError(
            "the dense loss needs an index score for each of attention's keys, in the same "
            "documents; where top_k ranks blocks of them, use the sparse loss"
        )
    if shape.batch != own.batch or shape.heads % groups:
        raise ValueError(f"q must have a batch of {own.batch}, and heads in {groups} groups")
    chosen.require_unchanged()
    with torch.no_grad():
        site = site.gathered("indexer_loss", variant)
        prepared, inputs = site.prepare(variant, Strips)
        target: Any = prepared.kernel
        target_slots = prepared.slots([x.detach() for x in inputs], None)
    with torch.set_grad_enabled(chosen.is_training and torch.is_grad_enabled()):
        prepared, inputs = indexer.prepare(chosen.variant, Strips)
        guess: Any = prepared.kernel
        slots = prepared.slots(inputs, None)
        learned = [slots[table] for table in guess.learned]
        wider, other = (target, guess) if shape.heads >= own.heads else (guess, target)
        spans = wider.spans(Ranking(1, always=other.program.mask))
        q, k = site.call.q.detach(), site.call.k.detach().to(target.dtype)

        def part(
            rows: slice, keys: slice, index_q: Tensor, index_k: Tensor, *tables: Tensor
        ) -> Tensor:
            logits, visible = _strip(target, q[:, :, rows], k[:, :, keys], rows, keys, target_slots)
            p = logits.masked_fill(~visible, -math.inf).softmax(3).where(visible, 0)
            p = over_heads(p.unflatten(1, (groups, -1)).mean(2), site.where.head_group)
            tracked = Slots(slots.device, slots | dict(zip(guess.learned, tables, strict=True)))
            return _divergence(
                p, summed(*_strip(guess, index_q, index_k, rows, keys, tracked), groups)
            )

        given = indexer.call.q, indexer.call.k, *learned
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in given)
        with _torch.without_dispatch_modes():
            return _Differentiated.apply(functools.partial(_in_strips, part, spans, trains), *given)


def _in_strips(
    part: Callable[..., Tensor], spans: Sequence[Any], trains: bool, *tensors: Tensor
) -> list[Tensor]:
    """Each is differentiated at once, so none is kept or computed twice."""
    wide = [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]
    grads, parts = [torch.zeros_like(x) for x in wide if trains], []
    with _torch.own_autograd() if trains else _torch.without_autocast():
        for rows, keys in spans:
            places = [(slice(None), slice(None), at) for at in (rows, keys)]
            places += [()] * len(wide[2:])  # type: ignore[list-item]
            leaves = [x[at].requires_grad_(trains) for x, at in zip(wide, places, strict=True)]
            value = part(rows, keys, *leaves)
            found = torch.autograd.grad(value, leaves, materialize_grads=True) if trains else ()
            for total, at, grad in zip(grads, places, found, strict=False):
                total[at].add_(grad)
            parts.append(value.detach())
    return [torch.stack(parts), *grads]
