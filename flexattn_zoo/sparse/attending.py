"""Attention over lists and over pooled keys, its probabilities, and several key sets as one."""

from __future__ import annotations

import inspect
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo import _torch, parallel
from flexattn_zoo.backends.kernel import Grads, Kernel, Output, Saved, Shape, compute_dtype
from flexattn_zoo.formula.expr import SCORE, B, H, Q, apply, lookup, scalar, table
from flexattn_zoo.formula.tables import Slots, Table
from flexattn_zoo.parallel.collectives import Ranks
from flexattn_zoo.parallel.sharded import Sharded, data_axes, routes_of
from flexattn_zoo.planning.context import whole_number
from flexattn_zoo.planning.derived import derived
from flexattn_zoo.planning.lists import Lists
from flexattn_zoo.planning.plan import Plan, Planned
from flexattn_zoo.planning.program import Program
from flexattn_zoo.runtime import choice, operators
from flexattn_zoo.runtime.arguments import results
from flexattn_zoo.runtime.build import build
from flexattn_zoo.runtime.launch import Launch
from flexattn_zoo.sparse.chosen import Chosen, as_chosen, given, lists_for
from flexattn_zoo.sparse.site import Operand, Site
from flexattn_zoo.sparse.where import Sequence, checked_variant, primitive
from flexattn_zoo.variants.algebra import Variant


def _built(program: Program, shape: Shape, lists: Lists | None) -> Kernel:
    return build(replace(program, lists=lists or program.lists), shape)


@derived
def _sharded(sequence: Sequence, planned: Planned, lists: Lists | None) -> Sharded:
    assert sequence.layouts is not None and planned.variant is not None
    routes = routes_of(planned.mask, *sequence.layouts)
    return Sharded(planned, routes, data_axes(planned.variant), agreed=sequence.agreed, lists=lists)


@primitive
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    chosen: Chosen | Tensor | None,
    variant: Variant | str,
    *,
    scale: float | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | Tensor | None = None,
    return_lse: bool = False,
    return_max_logits: bool = False,
    **where: Any,
) -> Any:
    """`fz.attention` over the keys on each query's list that the variant also shows.

    Given tokens as keys it reads a chosen block's tokens, and given pooled keys its entries. With
    None for `chosen` it reads every key that the variant shows.
    """
    options = {"scale": scale, "dropout_p": dropout_p, "dropout_seed": dropout_seed}
    site = Site(
        where, q, k, v, **options, return_lse=return_lse, return_max_logits=return_max_logits
    )
    (queries, keys, _), place, shape = site.view, site.where, site.call.shape
    is_plain = chosen is None and not (queries or keys)
    variant = checked_variant("attention", variant, *([] if is_plain else ["moba"]))
    is_exchanged = site.sequence.layouts is not None and not (queries or keys)
    with place.reporting():
        chosen = None if chosen is None else as_chosen(chosen)
        lists = lists_for(chosen, site, is_whole=is_exchanged) if chosen else None
    if place.backend == "lists" and not lists:  # a layer's other parts go where they can
        site.call = site.call._replace(shape=shape._replace(backend="auto"))
    if is_exchanged:
        planned = site.planned(variant)
        sharded = _sharded if planned in site.sequence.kept else inspect.unwrap(_sharded)
        with _torch.without_dispatch_modes():
            prepared, inputs, call = sharded(site.sequence, planned, lists).find(
                site.call, place.ranks, "needed", place.check_ranks, dropout_seed is None, None
            )
    else:
        site = site.gathered("attention", variant)
        (prepared, inputs), call = site.prepare(variant, _built, lists), site.call
    if chosen and lists:
        prepared, inputs = given(prepared, inputs, lists, chosen)
    call = call._replace(lists=lists, is_pooled=bool(queries or keys))
    output = operators.launch(prepared, inputs, call)
    if output.max_logits is not None and return_max_logits and not is_exchanged:
        largest = place.ranks.all_gather(output.max_logits.amax((0, 2))[None])
        output = output._replace(max_logits=largest[..., None])
    return results(output, shape)


def handed_on(q: Operand, k: Operand, v: Operand, variant: Any, **keywords: Any) -> Any:
    """A call of `fz.attention` or `fz.parallel.attention` that has pooled operands."""
    if isinstance(variant, Plan | parallel.Plan):
        keywords["plan"] = plan = variant
        variant = (plan if isinstance(plan, Plan) else plan.layers[0].planned).variant
        if variant is None:
            raise ValueError("this plan lost its functions in pickling; use fz.sparse.attention")
    return attention(q, k, v, None, variant, **keywords)


def _is_pair(part: Any) -> bool:
    return isinstance(part, tuple | list) and [isinstance(x, Tensor) for x in part] == [True] * 2


def merge(*parts: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """One softmax over the keys of all `parts`, each an `(out, lse)` with the same queries.

    A key in two parts counts twice. Give sinks to one part only, in which every query sees a key.
    """
    if not parts or not all(map(_is_pair, parts)):
        raise TypeError("merge takes pairs (out, lse); call attention with return_lse=True")
    for part in parts:
        if part[0].shape != parts[0][0].shape or part[1].shape != part[0].shape[:-1]:
            shapes = [[list(x.shape) for x in part] for part in parts]
            raise ValueError(
                f"merge's parts must have the same queries and head size, got {shapes}"
            )
    lses = torch.stack([lse for _, lse in parts])
    top = lses.detach().amax(0)
    is_empty = top == -math.inf
    weights = (lses - top.masked_fill(is_empty, 0)).exp()
    total = weights.sum(0).masked_fill(is_empty, 1)
    first, *others = (
        out * w[..., None] for (out, _), w in zip(parts, weights / total, strict=True)
    )
    return sum(others, first).to(parts[0][0].dtype), top + total.log()


class _Probabilities(Kernel):
    """The scores' kernel with `exp(score - lse)` in it. The log-sum-exp comes in the place of v."""

    def __init__(self, program: Program, shape: Shape, lists: Lists, trains_lse: bool) -> None:
        self.lse = Table.slot(shape.pairs[:3], compute_dtype(shape.dtype))
        weight = apply("exp", (program.score or SCORE) - lookup(table(self.lse), B, H, Q))
        weight *= scalar(lists.groups / shape.heads, torch.float64)
        learned = program.learned | ({self.lse} if trains_lse else set())
        program = replace(program, score=weight, sinks=None, lists=lists, learned=learned)
        shape = shape._replace(needs_grad=shape.needs_grad or trains_lse)
        self.kernel = choice.for_scores(program, shape).scores(program, shape)
        self.tables = self.kernel.tables

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        slots[self.lse] = v
        return self.kernel.forward(q, k, v, slots)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        slots[self.lse] = v
        grads = self.kernel.backward(q, k, v, slots, saved)
        return grads._replace(v=grads.tables.pop(self.lse, grads.v))


def over_heads(p: Tensor, head_group: Any) -> Tensor:
    """The mean over the ranks whose heads share these lists."""
    if head_group is None or (ranks := Ranks.of(head_group)).size == 1:
        return p
    if p.shape[1] > 1:
        raise ValueError("head_group averages one list over all heads; with groups, leave it out")
    if p.requires_grad:
        raise ValueError("with head_group, probabilities have no gradient; use torch.no_grad()")
    torch.distributed.all_reduce(p := p.contiguous(), group=ranks.group)
    return p / ranks.size


@primitive
def probabilities(
    q: Operand,
    k: Operand,
    lse: Tensor,
    chosen: Chosen | Tensor,
    variant: Variant | str,
    *,
    groups: int | None = None,
    scale: float | None = None,
    **where: Any,
) -> Tensor:
    """The attention weights at the chosen keys, `[batch, groups, queries, count]`.

    They are averaged over each group's heads, and summed over a block's keys. `lse` is that of the
    whole softmax. `groups` is the lists' own by default, and may be any multiple of that.
    """
    variant, chosen = checked_variant("probabilities", variant, "moba"), as_chosen(chosen)
    site = Site(where, q, k, scale=scale)
    shape, own = site.call.shape, chosen.indices.shape[1]
    groups = own if groups is None else whole_number("groups", groups, 1)
    with site.where.reporting():
        lists = lists_for(chosen, site, groups)
    if shape.heads % groups or groups % own:
        raise ValueError(
            f"groups={groups} must divide q's {shape.heads} heads, and be a multiple of the lists' "
            f"{own}"
        )
    if not isinstance(lse, Tensor) or (lse.shape, lse.device) != (shape.pairs[:3], shape.device):
        got = f"{list(lse.shape)} on {lse.device}" if isinstance(lse, Tensor) else repr(lse)
        raise ValueError(f"lse must be {list(shape.pairs[:3])} on {shape.device}, got {got}")
    site, lse = site.gathered("probabilities", variant), lse.to(compute_dtype(shape.dtype))
    found = site.prepare(
        variant, _Probabilities, lists, lse.requires_grad and torch.is_grad_enabled()
    )
    prepared, inputs = given(*found, lists, chosen)
    with _torch.without_dispatch_modes():
        p = Launch.apply(prepared, "", None, site.call.q, site.call.k, lse, *inputs)[0]
    p = p.relu() if p.requires_grad else p.relu_()  # a hidden key has -inf
    p = p.unflatten(3, (-1, lists.width)).sum(4) if lists.blocks else p
    return over_heads(p, site.where.head_group)
