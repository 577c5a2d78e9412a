"""The oracle: dense attention in the inputs' dtype, differentiated by autograd."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from flexattn_zoo.backends.autograd import Differentiable
from flexattn_zoo.backends.kernel import Output, Shape, compute_dtype
from flexattn_zoo.formula.evaluate import evaluate, grid
from flexattn_zoo.formula.expr import with_dtype
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.program import Program

NATIVE = {"sinks", "lists", "regrouping", "blanking", "dropout"}
MAX_PAIRS = 1 << 31


def refusal(program: Program, shape: Shape) -> str | None:
    pairs = math.prod(shape.pairs)
    return f"it would hold all {pairs:,} scores in memory" if pairs > MAX_PAIRS else None


def _visible(q: Tensor, k: Tensor, program: Program, slots: Slots) -> Tensor:
    pairs = (*q.shape[:3], k.shape[2])
    visible = evaluate(program.mask.expr, grid(pairs, q.device))
    if program.lists is not None:
        keys = program.lists.keys(q, k, slots).long() + 1
        listed = keys.new_zeros(*keys.shape[:3], k.shape[2] + 1).scatter(3, keys, 1)[..., 1:]
        visible = visible & listed.bool().repeat_interleave(q.shape[1] // keys.shape[1], 1)
    return visible.expand(pairs)


def _seen(x: Tensor, visible: Tensor) -> Tensor:
    """Keys or values for each query head, with 0 for whatever padding holds."""
    return x.repeat_interleave(visible.shape[1] // x.shape[1], 1).where(
        visible.any(2)[..., None], 0
    )


def logits(
    q: Tensor,
    k: Tensor,
    program: Program,
    scale: float,
    slots: Slots,
    visible: Tensor | None = None,
) -> Tensor:
    """`[batch, heads, queries, keys]` scores after the score change; -inf where hidden."""
    dtype, visible = (
        compute_dtype(q.dtype),
        _visible(q, k, program, slots) if visible is None else visible,
    )
    scores = (q.where(visible.any(3, keepdim=True), 0) @ _seen(k, visible).mT).to(dtype) * scale
    indices = grid(scores.shape, q.device)
    if program.score is not None:
        # At visible pairs only: elsewhere it may be NaN, which would spread through backward.
        pairs = {name: i.expand_as(scores)[visible] for name, i in indices.items()}
        score_mod = with_dtype(program.score, torch.float64, dtype)
        changed = evaluate(score_mod, pairs | {"score": scores[visible]}, slots)
        scores = scores.index_put((visible,), changed)
    return scores.masked_fill(~visible, -torch.inf)


class Reference(Differentiable):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        program, visible = self.program, _visible(q, k, self.program, slots)
        scores = logits(q, k, program, self.shape.scale, slots, visible)
        max_logits = scores.detach().amax(3)
        empty = (max_logits == -torch.inf)[..., None]
        scores = scores.masked_fill(empty, 0)
        if program.sinks is not None:
            sinks = slots[program.sinks].to(scores)[:, None, None]
            scores = torch.cat([scores, sinks.expand_as(empty)], 3)
        # Not exp(scores - lse): a huge bias on a whole row would round the normaliser away.
        lse = scores.logsumexp(3, keepdim=True)
        weights = scores.softmax(3)[..., : k.shape[2]].masked_fill(empty, 0)
        if program.keep is not None:
            keep = evaluate(program.keep, grid(weights.shape, q.device), slots)
            weights = weights * keep / (1 - self.shape.dropout_p)
        out = (weights.to(v.dtype) @ _seen(v, visible)).masked_fill(empty, 0)
        return Output(out, lse.masked_fill(empty, -torch.inf)[..., 0], max_logits)


prepare = Reference
