"""The oracle: dense attention in the inputs' dtype, differentiated by autograd."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flexattn_zoo.backends.problem import Rows, compute_dtype
from flexattn_zoo.formula.evaluate import evaluate, grid
from flexattn_zoo.formula.expr import with_dtype

if TYPE_CHECKING:
    from flexattn_zoo.backends.job import Job

MAX_PAIRS = 1 << 31


def refusal(q: Tensor, k: Tensor, v: Tensor, job: Job) -> str | None:
    pairs = q.shape[0] * q.shape[1] * q.shape[2] * k.shape[2]
    return f"it would hold all {pairs:,} scores in memory" if pairs > MAX_PAIRS else None


def kernel(q: Tensor, job: Job) -> None:
    return None


def logits(q: Tensor, k: Tensor, job: Job) -> Tensor:
    """`[batch, heads, queries, keys]` scores after the score change; -inf where hidden."""
    problem, dtype = job.problem, compute_dtype(q.dtype)
    scores = (q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT).to(dtype) * problem.scale
    indices = grid(scores.shape, q.device)
    visible = evaluate(problem.mask.expr, indices)
    if job.blocks is not None:
        own = job.blocks.of_query.to(q.device)[:, None, :, None].expand(*q.shape[:3], 1)
        chosen = torch.cat([own, job.blocks.choose(q.detach(), k.detach())], 3)
        of_key = job.blocks.of_key.to(q.device)[:, None, None, None, :]
        visible = visible & (chosen[..., None] == of_key).any(3)
    visible = visible.expand_as(scores)
    if problem.score is not None:
        # At visible pairs only: elsewhere it may be NaN, which would spread through backward.
        pairs = {name: i.expand_as(scores)[visible] for name, i in indices.items()}
        change = with_dtype(problem.score, torch.float64, dtype)
        scores = scores.masked_scatter(
            visible, evaluate(change, pairs | {"score": scores[visible]})
        )
    return scores.masked_fill(~visible, -torch.inf)


def attend(q: Tensor, k: Tensor, v: Tensor, job: Job) -> Rows:
    problem, scores = job.problem, logits(q, k, job)
    peak = scores.detach().amax(3)
    empty = (peak == -torch.inf)[..., None]
    scores = scores.masked_fill(empty, 0)
    if job.sinks is not None:
        scores = torch.cat([scores, job.sinks.value.to(scores)[:, None, None].expand_as(empty)], 3)
    # Not exp(scores - lse): a huge bias on a whole row would round the normaliser away.
    lse = scores.logsumexp(3, keepdim=True)
    weights = scores.softmax(3)[..., : k.shape[2]].masked_fill(empty, 0)
    if problem.keep is not None:
        keep = evaluate(problem.keep, grid(weights.shape, q.device))
        weights = weights * keep / (1 - problem.dropout_p)
    out = weights.to(v.dtype) @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    return Rows(out, lse.masked_fill(empty, -torch.inf)[..., 0], peak)
