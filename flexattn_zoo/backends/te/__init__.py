"""TransformerEngine's fused attention, for the variants that it expresses exactly.

`segments` and `scores` read a job's formulas, `request` puts the findings in TE's terms, `library`
makes the call, and `trial` checks each new kind of call before it is trusted.
"""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flexattn_zoo.backends.problem import Rows
from flexattn_zoo.backends.te import library, trial
from flexattn_zoo.backends.te.request import Request, Unsupported
from flexattn_zoo.backends.te.scores import Scores, read_scores
from flexattn_zoo.backends.te.segments import Segments, read_segments

if TYPE_CHECKING:
    from flexattn_zoo.backends.job import Job

MAX_BIAS = 1 << 29  # numbers in a bias that the user never asked to see written out


def refusal(q: Tensor, k: Tensor, v: Tensor, job: Job) -> str | None:
    try:
        request, segments, scores = _translate(q, k, v, job)
        library.require(q.is_cuda, request)
        if len(segments):
            _limit_bias(request, scores, trial.passed(request, q.device))
    except Unsupported as reason:
        return str(reason)
    return None


def kernel(q: Tensor, job: Job) -> None:
    return None


def attend(q: Tensor, k: Tensor, v: Tensor, job: Job) -> Rows:
    request, segments, scores = _translate(q, k, v, job)
    if len(segments):
        packed, places = request.format == "thd", segments.places(q.device)
        bias = scores.bias_for(segments, q) if request.bias else None
        sinks = None if job.sinks is None else job.sinks.value.to(q.device)
        tensors = places.take(q, k, v, packed)
        out, peak = library.run(request, *tensors, places.cuts, bias, sinks, _seed(job))
        out = places.put(out, packed)
    else:
        nothing = sum(x[..., :0].sum() for x in (q, k, v))  # keeps them in the graph
        out = q.new_zeros(*q.shape[:3], v.shape[3]) + nothing
        peak = q.new_full(q.shape[1:2], -torch.inf)
    if peak is None or not request.wants_peak:
        return Rows(out, None)
    # TE gives one number for each head, which is all that anyone reads.
    return Rows(out, None, peak.detach().float()[:, None].expand(q.shape[:3]))


def _translate(q: Tensor, k: Tensor, v: Tensor, job: Job) -> tuple[Request, Segments, Scores]:
    problem = job.problem
    if job.is_scattered:
        raise Unsupported("TE needs the tokens whole and in order; use exchange='heads'")
    if job.blocks is not None:
        raise Unsupported("TE has no kernel that chooses blocks of keys, as moba does")
    shape = (*q.shape[:3], k.shape[2])
    segments = problem.mask.memo(("te", shape[0]), lambda: read_segments(problem.mask.expr, shape))
    scores = read_scores(problem.score, shape)
    if job.returns_lse:
        raise Unsupported("TE does not return the log-sum-exp")
    if scores.bias is not None and not segments.is_one_per_row:
        raise Unsupported(
            "TE fuses a bias tensor only with right padding, not with packed documents or left "
            "padding"
        )
    is_packed = scores.bias is None and not segments.is_uniform
    alignment, window = segments.window(scores.centre)
    request = Request(
        dtype=q.dtype,
        heads=(q.shape[1], k.shape[1]),
        head_sizes=(q.shape[3], v.shape[3]),
        format="thd" if is_packed else "bshd",
        is_padded=not segments.is_uniform,
        longest=segments.longest,
        alignment=alignment,
        window=window,
        scale=problem.scale,
        softcap=scores.softcap,
        slopes=scores.slopes,
        bias=scores.bias_kind(segments),
        has_sinks=job.sinks is not None,
        dropout_p=problem.dropout_p,
        wants_peak=problem.wants_peak,
        is_training=job.needs_grad or problem.dropout_p > 0,
    )
    return request, segments, scores


def _limit_bias(request: Request, scores: Scores, kernel: str) -> None:
    if request.bias:
        size = request.bias.batch * request.bias.heads * request.longest[0] * request.longest[1]
        if size > max(MAX_BIAS, scores.largest_table):
            raise Unsupported(f"TE would need this score change written out as {size:,} numbers")
    elif request.slopes and not (kernel == library.CUDNN and request.has_default_slopes):
        size = request.heads[0] * request.longest[0] * request.longest[1]
        if size > MAX_BIAS:
            raise Unsupported(f"TE would write these ALiBi slopes out as {size:,} numbers")


def _seed(job: Job) -> int | None:
    """Shards of the heads share a seed, and must not share a draw."""
    if job.seed is None:
        return None
    both = f"{int(job.seed)} {job.binding.context.head_offset}"
    return int.from_bytes(hashlib.blake2b(both.encode(), digest_size=7).digest())
