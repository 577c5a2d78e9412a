"""The attention weights themselves, for a few queries or a small call."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.kernel import Shape, compute_dtype
from flexattn_zoo.formula.evaluate import evaluate, grid
from flexattn_zoo.formula.expr import with_dtype
from flexattn_zoo.formula.tables import Slots, sent
from flexattn_zoo.observing.softmax import whole
from flexattn_zoo.planning.derived import derived
from flexattn_zoo.planning.lists import Lists
from flexattn_zoo.planning.program import Program
from flexattn_zoo.runtime import moba
from flexattn_zoo.runtime.arguments import Call
from flexattn_zoo.runtime.launch import Prepared, observers

MOST_WEIGHTS = 1 << 28  # of one call: 1 GiB in float32


def normalised(
    program: Program, scores: Tensor, visible: Tensor, indices: Mapping[str, Tensor], slots: Slots
) -> Tensor:
    """The weights, from the scaled scores at `indices`, which span all keys."""
    if program.score is not None:
        score_mod = with_dtype(program.score, torch.float64, scores.dtype)
        if torch.is_grad_enabled():  # a NaN at a hidden pair would spread through backward
            at = visible.expand_as(scores).nonzero(as_tuple=True)
            pairs = {name: x.expand_as(scores)[at] for name, x in indices.items()}
            scores = scores.index_put(at, evaluate(score_mod, pairs | {"score": scores[at]}, slots))
        else:
            scores = evaluate(score_mod, {**indices, "score": scores}, slots)
    logits = scores.where(visible, -math.inf)
    is_empty = logits.amax(-1, keepdim=True) == -math.inf
    logits = logits.masked_fill(is_empty, 0)
    if program.sinks is not None:
        sinks = slots[program.sinks].to(logits.dtype)[indices["h"]]
        logits = torch.cat([logits, sinks.expand_as(is_empty)], -1)
    return logits.softmax(-1)[..., : scores.shape[-1]].masked_fill(is_empty, 0)


def weights(program: Program, call: Call, slots: Slots, rows: Sequence[int]) -> Tensor:
    """`[batch, heads, rows, keys]`, before dropout. Ranks gather the keys for it."""
    shape, dtype = call.shape, compute_dtype(call.q.dtype)
    sizes = shape.batch, shape.heads, len(rows), shape.kv_len
    if math.prod(sizes) > MOST_WEIGHTS:
        raise ValueError(
            f"the weights of one layer, {' x '.join(f'{n:,}' for n in sizes)}, are more than the "
            f"limit of {MOST_WEIGHTS:,}; ask for fewer queries with fz.observe(model, rows=[...]), "
            "or for a pooled map with fz.observe(model, bins=64)"
        )
    at, k = sent(torch.tensor(rows, device="cpu"), shape.device), whole(call, call.k, of_keys=True)
    indices = grid(sizes, shape.device) | {"q": at.view(1, 1, -1, 1)}
    visible = evaluate(program.mask.expr, indices, slots)
    if lists := call.lists:
        listed = _from_owners(call, lists.by_query(call.q, k, slots)[:, :, at], at)
    elif program.lists:
        lists = _choosing(program, shape)
        listed = lists.read(whole(call, call.q), k, slots)[:, :, at]
    if lists:
        keys = (lists.blocks.members(listed) if lists.blocks else listed).long() + 1
        marks = visible.new_zeros(*keys.shape[:3], shape.kv_len + 1).scatter_(3, keys, True)
        visible = visible & marks[..., 1:].repeat_interleave(shape.heads // keys.shape[1], 1)
    visible = visible.expand(sizes)
    q = _from_owners(call, call.q[:, :, _places(call, at) % call.q.shape[2]], at)
    # Padding may hold NaN.
    q = q.where(visible.any(3, keepdim=True), 0).to(dtype)
    k = k.where(visible.any(2).unflatten(1, (shape.kv_heads, -1)).any(2)[..., None], 0).to(dtype)
    scores = (q.reshape(*k.shape[:2], -1, shape.head_dim) * shape.scale) @ k.mT
    return normalised(program, scores.view(sizes), visible, indices, slots)


@derived
def _choosing(program: Program, shape: Shape) -> Lists:
    assert program.lists is not None
    return moba.choosing(program.lists, shape)


def _places(call: Call, rows: Tensor) -> Tensor:
    """Where those queries lie in the ranks' shards put end to end."""
    return call.exchange.layout.order.at(rows.device)[rows] if call.exchange else rows


def _from_owners(call: Call, x: Tensor, rows: Tensor) -> Tensor:
    """`[batch, heads, rows, ...]`, each row as the rank that holds its query has it."""
    if call.exchange is None:
        return x
    owners, each = _places(call, rows) // call.q.shape[2], torch.arange(len(rows), device=x.device)
    return call.exchange.ranks.all_gather(x.movedim(2, 0))[owners * len(rows) + each].movedim(0, 2)


@contextlib.contextmanager
def all_weights() -> Iterator[list[Tensor]]:
    """Those of each call that this thread makes inside, with gradients."""
    found, thread = list[Tensor](), threading.get_ident()

    def observer(prepared: Prepared, inputs: list[Tensor], call: Call) -> None:
        if threading.get_ident() == thread:
            with _torch.without_autocast():
                slots = prepared.slots(inputs, call.seed)
                slots.catch_up()
                found.append(weights(prepared.program, call, slots, range(call.shape.q_len)))

    observers.append(observer)
    try:
        yield found
    finally:
        observers.remove(observer)
