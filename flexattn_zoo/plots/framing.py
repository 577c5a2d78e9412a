"""From `fz.plot`'s arguments to a scene and a view."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo import parallel
from flexattn_zoo.planning.clauses import Traced
from flexattn_zoo.planning.context import QOffset, whole_number
from flexattn_zoo.planning.documents import integers
from flexattn_zoo.planning.plan import Plan, Planned, planning_context
from flexattn_zoo.planning.program import refuse_unread
from flexattn_zoo.plots import samples
from flexattn_zoo.plots.scene import Scene
from flexattn_zoo.runtime.arguments import checked_call
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, Variant
from flexattn_zoo.variants.registry import suggestion
from flexattn_zoo.variants.text import as_variant

MATRIX_VIEWS = ("mask", "tiles", "score", "weights")
RANK_VIEWS = ("ownership", "load", "traffic")

Selection = int | slice | Sequence[int] | None


def check_view(view: str, offered: Sequence[str]) -> str:
    if view in offered:
        return view
    if view in RANK_VIEWS:
        raise ValueError(f"the view {view!r} is of several ranks: draw an fz.parallel.plan")
    if view in MATRIX_VIEWS:
        raise ValueError(f"the view {view!r} is of one device: draw the variant or its fz.plan")
    hint = suggestion(str(view), offered)
    raise ValueError(f"unknown view {view!r}{hint} Choose {', '.join(offered)}")


def view_of(scene: Scene, view: str | None, is_plan: bool = False) -> str:
    """`view` if the scene can show it; by default, the one that shows the most."""
    view = _default_view(scene, is_plan) if view is None else check_view(view, MATRIX_VIEWS)
    if view == "weights" and scene.qk is None:
        raise ValueError("attention weights need q= and k=, [batch, heads, tokens, dim] each")
    if view == "score" and not scene.has("score"):
        raise ValueError(f"{scene.text} has no score change to draw; try the view 'mask'")
    if scene.qk is not None and not (view == "weights" or (view != "tiles" and scene.has("moba"))):
        raise ValueError(f"the view {view!r} does not read q and k; give lengths instead")
    if scene.scale is not None and view != "weights":
        raise ValueError(f"scale belongs to the view 'weights', not to {view!r}")
    return view


def _default_view(scene: Scene, is_plan: bool) -> str:
    if scene.qk is not None:
        return "weights"
    if is_plan:
        return "tiles"
    has_mask = scene.has("mask") or scene.has("moba")  # which a softcap's curve would leave out
    return (
        "score" if scene.has("score") and (scene.score_reads_positions or not has_mask) else "mask"
    )


def frame(
    subject: Variant | Plan | str | Tensor,
    q_len: int | None = None,
    kv_len: int | None = None,
    *,
    row: int = 0,
    head: int | None = None,
    queries: Selection = None,
    keys: slice | range | None = None,
    q: Tensor | None = None,
    k: Tensor | None = None,
    scale: float | None = None,
    params: Mapping[str, Tensor] | None = None,
    batch: int | None = None,
    heads: int | None = None,
    q_offset: QOffset = None,
    cu_seqlens: Any = None,
    data: Mapping[str, Any] | None = None,
) -> Scene:
    sizes: dict[str, Any] = {"batch": batch, "heads": heads, "q_len": q_len, "kv_len": kv_len}
    sampled: dict[str, Tensor] = {}
    qk = None
    if q is not None or k is not None:
        qk = checked_call(q, k, k, data=data, params=params, scale=scale)[:2]  # type: ignore[arg-type]
        _settle(sizes, dict(zip(sizes, (*qk[0].shape[:3], qk[1].shape[2]), strict=True)), "q and k")
    is_left_to_us = sizes["q_len"] is None and not isinstance(subject, Plan)
    if isinstance(subject, Plan):
        if q_offset is not None or cu_seqlens is not None:
            raise ValueError("with a plan, give q_offset and cu_seqlens to fz.plan instead")
        planned, variant = subject.planned, subject.variant
        own, reads = planned.context, planned.mask.expr.reads
        fixed = {"q_len": own.q_len, "kv_len": own.kv_len}
        fixed |= {"batch": own.batch} if own.batch > 1 or "b" in reads else {}
        fixed |= {"heads": own.heads} if own.heads > 1 or "h" in reads else {}
        _settle(sizes, fixed, "the plan")
    else:
        variant = as_variant(subject)
        if is_left_to_us:
            sizes, sampled = _filled(variant, sizes, cu_seqlens, data)
            data = {**(data or {}), **sampled}
            if queries is None and keys is None and q_offset is None:
                queries, keys = samples.telling_zoom(variant, sizes["q_len"])
    defaults = {"batch": 1, "heads": samples.DEFAULT_HEADS}
    sizes = {name: defaults.get(name) if size is None else size for name, size in sizes.items()}
    context = planning_context(
        **sizes, q_offset=q_offset, cu_seqlens=cu_seqlens, data=data, device="cpu"
    )
    if isinstance(subject, Plan):
        given = {name: getattr(own, name) for name in ("q_offset", "boundaries", "data")}
        context = replace(context, **given).with_data(data)
    else:
        assert variant is not None
        planned = Planned(variant, context, find_tiles=False)
    initial, stirred, params = {}, {}, dict(params or {})
    if variant is not None:
        initial = samples.initial_params(variant, context.heads)
        if qk is None:  # real weights need the real values
            stirred = samples.stirred_params(variant, initial)
    context = replace(context, params=initial | stirred | params)
    refuse_unread(planned.data_names, planned.param_keys, context)
    scene = Scene(
        planned.text,
        planned.parts,
        context,
        whole_number("row", row, 0, context.batch - 1),
        0,
        selected("queries", queries, context.q_len),
        span("keys", keys, context.kv_len),
        qk,
        scale,
        sampled=list(sampled),
        stirred=[key for key in stirred if key not in params],
    )
    if head is None and is_left_to_us:  # the sparsest is the least likely to look causal
        pairs = scene.distinct_heads()
        head = min(pairs, key=lambda head: pairs[head] or math.inf)
    return scene.at_head(0 if head is None else head)


def _filled(
    variant: Variant, sizes: dict[str, Any], cu_seqlens: Any, data: Any
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The sizes that were left out, and samples of the data that was."""
    if not isinstance(data := {} if data is None else data, Mapping):
        raise TypeError(f"data must map names to tensors, got {type(data).__name__}")
    given, kv_len = set(data), sizes["kv_len"]
    if cu_seqlens is not None:
        given.add(DOCUMENT_IDS)
        kv_len = kv_len or max([1, *integers("cu_seqlens", cu_seqlens).flatten().tolist()])
    chosen = {name: whole_number(name, n, 1) for name, n in sizes.items() if n is not None}
    sizes = samples.telling_sizes(variant, data, kv_len) | chosen
    try:
        shape = (sizes[name] for name in ("kv_len", "batch", "heads"))
        return sizes, samples.missing_data(variant, given, *shape)
    except ValueError as error:
        missing = variant.data_names() - given - {DOCUMENT_IDS}
        raise ValueError(f"{error}; {samples.how_to_pass('variant', missing)}") from None


def layer_scenes(
    plan: parallel.Plan, queries: Selection = None, keys: Selection = None
) -> list[Scene]:
    """The mask of each distinct variant of a context-parallel plan."""
    scenes = []
    for planned in dict.fromkeys(layer.planned for layer in plan.layers):
        # The mask as planned: moba, and data that comes with the call, can only hide more.
        context = replace(planned.context, q_offset=torch.tensor([0]), boundaries=None)
        parts = [Traced("mask", planned.mask.expr)]
        part = span("queries", queries, context.q_len), span("keys", keys, context.kv_len)
        scenes.append(Scene(planned.text, parts, context, 0, 0, *part))
    return scenes


def _settle(sizes: dict[str, int | None], known: Mapping[str, int], source: str) -> None:
    for name, size in known.items():
        if sizes[name] not in (None, size):
            raise ValueError(f"{name} is {size} by {source}, but was also given as {sizes[name]}")
        sizes[name] = size


def span(name: str, selection: Selection, length: int) -> range:
    chosen = selected(name, selection, length)
    if not isinstance(chosen, range):
        raise TypeError(f"{name} must be a slice or a range without a step, got {selection!r}")
    return chosen


def selected(name: str, selection: Selection, length: int) -> Sequence[int]:
    if selection is None or isinstance(selection, slice):
        selection = range(length)[selection or slice(None)]
    if isinstance(selection, range) and selection.step == 1:
        chosen: Sequence[int] = selection
        if chosen and not 0 <= chosen[0] <= chosen[-1] < length:
            raise ValueError(f"{name} must lie within the {length:,} tokens, got {selection}")
    else:
        listed = torch.as_tensor(selection).flatten().tolist()
        chosen = [whole_number(name, i, -length, length - 1) % length for i in listed]
    if not chosen:
        raise ValueError(f"{name} selects none of the {length:,} tokens")
    return chosen
