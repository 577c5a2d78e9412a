"""The `heads` exchange (Ulysses): each rank trades its tokens for a few heads of all tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flexattn_zoo.backends.job import Job
from flexattn_zoo.backends.problem import Grads, Rows, Upstream
from flexattn_zoo.formula.expr import H, scalar, substitute
from flexattn_zoo.formula.tables import Table
from flexattn_zoo.parallel.collectives import Ranks
from flexattn_zoo.parallel.keys import Exchange
from flexattn_zoo.parallel.layouts import Layout
from flexattn_zoo.planning.mask import Mask


@dataclass(frozen=True, eq=False)
class Heads(Exchange):
    """Backward trades q, k and v again rather than keeping a second copy of them."""

    q_heads: list[range]
    kv_heads: list[range]
    group: int
    local: Job

    @staticmethod
    def of(job: Job, ranks: Ranks, layout: Layout, backend: str, qkv: Sequence[Tensor]) -> Heads:
        heads, group = qkv[0].shape[1], qkv[0].shape[1] // qkv[1].shape[1]
        if heads < ranks.size:
            raise ValueError(
                f"exchange='heads' needs a head for each of the {ranks.size} ranks, but q has "
                f"{heads}; use exchange='needed'"
            )
        cuts = [heads * rank // ranks.size for rank in range(ranks.size + 1)]
        q_heads = [range(cuts[r], cuts[r + 1]) for r in range(ranks.size)]
        kv_heads = [range(h.start // group, (h.stop - 1) // group + 1) for h in q_heads]
        exchange = Heads(
            job, ranks, layout, q_heads, kv_heads, group, _narrowed(job, q_heads[ranks.rank])
        )
        counts = len(q_heads[ranks.rank]), *[len(exchange._kv_index())] * 2
        tokens = job.problem.mask.shape[3]
        likes = (x[:, :1, :1].expand(-1, n, tokens, -1) for x, n in zip(qkv, counts, strict=True))
        return replace(exchange, local=exchange.local.on(backend, *likes))

    def _kv_index(self) -> list[int]:
        """This rank's key heads, with repeats if its query heads cut through a group."""
        own, first = self.q_heads[self.ranks.rank], self.kv_heads[self.ranks.rank].start
        step = math.gcd(self.group, own.start, own.stop)
        index = [h // self.group - first for h in own[::step]]
        return index if index[-1] else [0]

    def _to_heads(self, x: Tensor, spans: list[range]) -> Tensor:
        shape = (len(x), len(spans[self.ranks.rank]), *x.shape[2:])
        parts = self.ranks.swap([x[:, h.start : h.stop] for h in spans], [shape] * self.ranks.size)
        return torch.cat(parts, 2).index_select(2, self.layout.slot_of.to(x.device))

    def _to_tokens(self, x: Tensor, spans: list[range], fill: float = 0) -> Tensor:
        shards = [self.layout.shard(x, rank, 2, fill) for rank in range(self.ranks.size)]
        parts = self.ranks.swap(shards, [(len(x), len(h), *shards[0].shape[2:]) for h in spans])
        if sum(map(len, spans)) == spans[-1].stop:
            return torch.cat(parts, 1)
        total = x.new_zeros(len(x), spans[-1].stop, *shards[0].shape[2:])
        for part, h in zip(parts, spans, strict=True):
            total[:, h.start : h.stop] += part
        return total

    def _qkv(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        both, index = self._to_heads(torch.cat([k, v], 3), self.kv_heads), self._kv_index()
        both = both if len(index) == both.shape[1] else both[:, index]
        return self._to_heads(q, self.q_heads), both[..., : k.shape[3]], both[..., k.shape[3] :]

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Rows:
        out, lse, peak = self.local.forward(*self._qkv(q, k, v))
        lse = (
            q.new_zeros(out.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))
            if lse is None
            else lse
        )
        out, lse = self._to_tokens(out, self.q_heads), self._to_tokens(lse, self.q_heads, -math.inf)
        if not self.job.problem.wants_peak:
            return Rows(out, lse)
        assert peak is not None
        return self.with_global_peak(Rows(out, lse, self._to_tokens(peak, self.q_heads, -math.inf)))

    def backward(self, q: Tensor, k: Tensor, v: Tensor, up: Upstream) -> Grads:
        # Every rank sends a gradient for the log-sum-exp, since any of them may have one.
        grad_lse = torch.zeros_like(up.lse) if up.grad_lse is None else up.grad_lse
        out, grad_out = self._to_heads(torch.cat([up.out, up.grad_out], 3), self.q_heads).chunk(
            2, 3
        )
        lse, grad_lse = self._to_heads(torch.stack([up.lse, grad_lse], 3), self.q_heads).unbind(3)
        whole = Upstream(out, lse, grad_out, grad_lse if self.job.problem.wants_lse else None)
        grads = self.local.backward(*self._qkv(q, k, v), whole)
        both, index = torch.cat([grads.k, grads.v], 3), self._kv_index()
        if len(index) > index[-1] + 1:
            distinct = torch.zeros_like(both[:, : index[-1] + 1])
            both = distinct.index_add_(1, torch.tensor(index, device=both.device), both)
        dk, dv = self._to_tokens(both, self.kv_heads).split([k.shape[3], v.shape[3]], 3)
        if self.job.sinks is not None and self.local.sinks is not None:
            own = self.q_heads[self.ranks.rank]
            padding = own.start, q.shape[1] - own.stop
            grads.tables[self.job.sinks] = torch.nn.functional.pad(
                grads.tables.pop(self.local.sinks), padding
            )
        return Grads(self._to_tokens(grads.q, self.q_heads), dk, dv, grads.tables)


def _narrowed(job: Job, own: range) -> Job:
    whole, moves = job.problem.mask, {H: H + scalar(own.start)}
    mask = whole
    if "h" in whole.expr.reads:
        shape = (whole.shape[0], len(own), *whole.shape[2:])
        mask = whole.memo(("heads", own), lambda: Mask(substitute(whole.expr, moves), shape))
    context = job.binding.context
    context = replace(context, heads=len(own), head_offset=context.head_offset + own.start)
    sinks = job.sinks and Table(job.sinks.value[own.start : own.stop], live=True)
    return replace(
        job,
        binding=replace(job.binding, context=context, mask=mask),
        problem=job.problem.moved(moves, mask),
        inputs=tuple(sinks if sinks and s is job.sinks else s for s in job.inputs),
        sinks=sinks,
    )
