"""TransformerEngine's fused attention, for the variants that it expresses exactly.

`segments` and `scores` read a program's formulas, `request` puts the findings in TE's terms,
`bias` fits a dense bias into half precision, `library` makes the call, and `trial` checks each new
kind of call before it is trusted.
"""

from __future__ import annotations

import hashlib

import torch
from torch import Tensor

from flexattn_zoo.backends.autograd import Differentiable
from flexattn_zoo.backends.kernel import Output, Shape
from flexattn_zoo.backends.te import library, trial
from flexattn_zoo.backends.te.bias import Bias
from flexattn_zoo.backends.te.request import Request, Unsupported
from flexattn_zoo.backends.te.scores import Scores, read_scores
from flexattn_zoo.backends.te.segments import Segments, read_segments
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.derived import derived
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.program import Program

NATIVE = {"sinks", "regrouping", "blanking", "dropout"}
MAX_BIAS = 1 << 29  # numbers in a bias that the user never asked to see written out


def refusal(program: Program, shape: Shape) -> str | None:
    try:
        request, segments, scores = _translate(program, shape)
        library.require(shape.is_cuda, request)
        if len(segments):
            _limit_bias(request, scores, trial.passed(request, shape.device))
    except Unsupported as reason:
        return str(reason)
    return None


class Te(Differentiable):
    keeps_graph = True

    def __init__(self, program: Program, shape: Shape) -> None:
        super().__init__(program, shape)
        self.request, segments, scores = _translate(program, shape)
        self.places = segments.places(shape.device) if len(segments) else None
        self.bias = scores.bias_for(segments, shape) if self.places and scores.bias else None

    def attend(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        request, places, program = self.request, self.places, self.program
        library.require_now(request)
        if places is not None:
            packed, seed = request.format == "thd", self._seed(slots)
            sinks = slots[program.sinks].float() if program.sinks else None
            bias = Bias(request, *self.bias(slots), sinks) if self.bias else None
            tensors, values = places.take(q, k, v, packed), bias.values if bias else None
            out, max_logits = library.run(request, *tensors, places.cuts, values, sinks, seed)
            out, max_logits = bias.restored(out, max_logits) if bias else (out, max_logits)
            out = places.put(out, packed)
        else:
            nothing = sum(x[..., :0].sum() for x in (q, k, v))  # keeps them in the graph
            out = q.new_zeros(*q.shape[:3], v.shape[3]) + nothing
            max_logits = q.new_full(q.shape[1:2], -torch.inf)
        if max_logits is None or not request.return_max_logits:
            return Output(out, None)
        # TE gives one number for each head, which is all that anyone reads.
        return Output(out, None, max_logits.detach().float()[:, None].expand(q.shape[:3]))

    def _seed(self, slots: Slots) -> int | None:
        """Shards of the heads share a seed, and must not share a draw."""
        if self.program.seed is None:
            return None
        both = f"{int(slots[self.program.seed])} {self.shape.head_offset}"
        return int.from_bytes(hashlib.blake2b(both.encode(), digest_size=7).digest())


prepare = Te


@derived
def _segments(mask: Mask, pairs: tuple[int, ...]) -> Segments:
    return read_segments(mask, pairs)


def _translate(program: Program, shape: Shape) -> tuple[Request, Segments, Scores]:
    if program.is_scattered:
        raise Unsupported("TE needs the tokens whole and in order; use exchange='heads'")
    if program.lists is not None:
        raise Unsupported("TE has no kernel for lists of chosen keys")
    segments, scores = _segments(program.mask, shape.pairs), read_scores(program.score, shape.pairs)
    if shape.return_lse:
        raise Unsupported("TE does not return the log-sum-exp")
    if scores.bias is not None and not segments.is_one_per_row:
        raise Unsupported(
            "TE fuses a bias tensor only with right padding, not with packed documents or left "
            "padding"
        )
    is_packed = scores.bias is None and not segments.is_uniform
    alignment, window = segments.window(scores.centre)
    request = Request(
        dtype=shape.dtype,
        heads=(shape.heads, shape.kv_heads),
        head_sizes=(shape.head_dim, shape.v_head_dim),
        format="thd" if is_packed else "bshd",
        is_padded=not segments.is_uniform,
        longest=segments.longest,
        alignment=alignment,
        window=window,
        scale=shape.scale,
        softcap=scores.softcap,
        slopes=scores.slopes,
        bias=scores.bias_kind(segments),
        has_sinks=program.sinks is not None,
        dropout_p=shape.dropout_p,
        return_max_logits=shape.return_max_logits,
        is_training=shape.needs_grad or shape.dropout_p > 0,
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
