"""Sums over one call's softmax, each from a pass of the ordinary kernels.

With `t = score - lse`, the log of a weight, the mean of a positive `f` is `exp(logsumexp(t + log
f))`: the log-sum-exp of attention with one more score change, and next to no values. Kernels give
that in float32, where an output in bfloat16 would place a key no closer than 256 in 128K tokens.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import Kernel, Output, Saved, Shape, compute_dtype
from flexattn_zoo.formula.expr import (
    SCORE,
    B,
    Expr,
    H,
    K,
    Q,
    apply,
    cast,
    lookup,
    substitute,
    table,
)
from flexattn_zoo.formula.tables import Slots, Table, upload
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.derived import derived
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.program import Program
from flexattn_zoo.runtime.arguments import Call
from flexattn_zoo.runtime.build import build
from flexattn_zoo.runtime.centring import is_moderate

NEGLIGIBLE = -200  # as the log of a weight
TINY = 1e-30  # stands for 0 under a logarithm, which is slow at 0
MOST_KERNELS = 64  # for one program
WIDEST = 128  # values in one pass
UNIT = 2.0**-8  # of the output's gradient, so that what a key receives fits into float16


@dataclass
class _Known:
    """What the calls of one program share. The tables have a number for each query."""

    lse: Table
    rest: Table  # what rounding took from that
    kept: Table  # the log of the share that the sinks leave
    kernels: dict[Hashable, Kernel] = field(default_factory=dict)


@derived
def _known(program: Program, sizes: tuple[int, ...], dtype: torch.dtype) -> _Known:
    return _Known(Table.slot(sizes, dtype), Table.slot(sizes, dtype), Table.slot(sizes, dtype))


@derived
def _transposed(mask: Mask, pairs: tuple[int, ...]) -> Mask:
    return Mask(substitute(mask.expr, {Q: K, K: Q}), pairs)


@derived
def _within(mask: Mask, other: Mask, pairs: tuple[int, ...]) -> Mask:
    return Mask(mask.expr & other.expr, pairs)


def whole(call: Call, x: Tensor, of_keys: bool = False) -> Tensor:
    """`[batch, heads, tokens, ...]` for the whole sequence, from each rank's shard."""
    if call.exchange is None:
        return x
    layout = call.exchange.kv_layout if of_keys else call.exchange.layout
    return (
        x if layout.is_whole else call.exchange.ranks.whole(x.movedim(2, 0), layout).movedim(0, 2)
    )


class Softmax:
    """Results span the whole sequence on every rank. With `bins`, the first pass pools a map."""

    def __init__(self, program: Program, call: Call, slots: Slots, bins: int | None) -> None:
        self.call, self.slots, self.dtype = call, slots, compute_dtype(call.q.dtype)
        self.known = _known(program, call.shape.pairs[:3], self.dtype)
        plain: dict[str, Any] = {"sinks": None, "keep": None, "seed": None, "learned": frozenset()}
        self.program = replace(program, lists=call.lists or program.lists, **plain)
        # Only these two take every score change and are never what `auto` picks on a GPU.
        backend = call.shape.backend if call.shape.backend in ("tiled", "reference") else "auto"
        self.shape = call.shape._replace(
            v_head_dim=1,
            dropout_p=0.0,
            backend=backend,
            return_lse=True,
            return_max_logits=False,
            needs_grad=False,
        )
        self.v = call.k.new_zeros(*call.k.shape[:3], 1)
        outputs = [self._first_pass(v) for v in (self._one_hot(bins) if bins else [self.v])]
        self.pooled = [output.out for output in outputs]
        self.own_lse: Tensor = outputs[0].lse  # type: ignore[assignment]
        lse = whole(call, self.own_lse)
        self.is_empty = lse == -math.inf
        slots[self.known.lse] = lse = lse.masked_fill(self.is_empty, 0)
        self.log_weight = (program.score or SCORE) - lookup(table(self.known.lse), B, H, Q)
        margin = lse if program.sinks is None else lse - slots[program.sinks].to(lse)[:, None]
        if program.score and not is_moderate(program.score):
            # Beside a bias like -1e9, rounding leaves nothing of the log of the row's sum.
            rest = self._log_sum("rest", self._changed).masked_fill(self.is_empty, 0)
            slots[self.known.rest], margin = rest, margin + rest
            self.log_weight -= lookup(table(self.known.rest), B, H, Q)
        # The passes leave the sinks out. This is each query's share for them, and for the keys.
        self.sink = torch.zeros_like(lse) if program.sinks is None else (-margin).sigmoid()
        self.kept = torch.ones_like(lse) if program.sinks is None else margin.sigmoid()

    def entropy(self) -> Tensor:
        among_keys = self._log_sum("entropy", lambda: self._changed(self.log_weight * -1)).exp()
        return (
            self.kept * among_keys + torch.special.entr(self.kept) + torch.special.entr(self.sink)
        )

    def distance(self, context: Context) -> Tensor:
        def program() -> Program:
            q, k = (context.paths.depth_of(x) if context.paths else x for x in (Q, K))
            return self._changed(cast(context.localised(apply("abs", q - k)), torch.float64))

        return self._log_sum("distance", program).exp()

    def mass(self, mask: Mask) -> Tensor:
        def program() -> Program:
            if self.program.lists:  # a narrower mask would withhold keys that moba chooses by
                return self._changed(hides=~mask.expr)
            return replace(self._changed(), mask=_within(self.program.mask, mask, self.shape.pairs))

        return self.kept * self._log_sum(mask, program).exp()

    def received(self) -> Tensor:
        call, heads = self.call, self.shape.heads
        k = (
            call.k
            if call.k.shape[1] == heads
            else call.k.repeat_interleave(heads // call.k.shape[1], 1)
        )
        shape = self.shape._replace(kv_heads=heads)
        if call.exchange or self.program.lists:
            return self._received_in_backward(k, shape._replace(needs_grad=True))
        return self._received_by_transposing(
            k, shape._replace(q_len=shape.kv_len, kv_len=shape.q_len)
        )

    def map(self, bins: int) -> Tensor:
        """Each bin of queries has their mean, and each bin of keys their sum."""
        counted = (~self.is_empty).to(self.dtype)
        shares, positions = self._own(self.kept)[..., None], self._positions(of_keys=False)
        rows = min(bins, self.shape.q_len)
        each = torch.cat(self.pooled, 3)[..., : min(bins, self.shape.kv_len)] * shares
        sums = each.new_zeros(*each.shape[:2], rows, each.shape[3])
        sums = self._summed(sums.index_add_(2, positions * rows // self.shape.q_len, each))
        of_query = torch.arange(self.shape.q_len, device=each.device) * rows // self.shape.q_len
        return sums / counted.new_zeros(sums.shape[:3]).index_add_(2, of_query, counted)[..., None]

    def _received_by_transposing(self, k: Tensor, shape: Shape) -> Tensor:
        """The keys attend to the queries. That takes a third of a backward pass's products."""
        kept = self.known.kept
        self.slots[kept] = self.kept.log()

        def program() -> Program:
            changed = self._changed(addend=lookup(table(kept), B, H, Q))
            return changed.moved({Q: K, K: Q}, _transposed(changed.mask, shape.pairs))

        q = self.call.q
        kernel = self._kernel("received", program, shape)
        lse = kernel.forward(k, q, q.new_zeros(*q.shape[:3], 1), self.slots).lse
        assert lse is not None
        return lse.exp()

    def _received_in_backward(self, k: Tensor, shape: Shape) -> Tensor:
        """It is the values' gradient. Neither lists nor an exchange can be transposed."""
        call, grad_out = self.call, (self._own(self.kept) * UNIT).to(k.dtype)[..., None]
        saved = Saved(torch.zeros_like(grad_out), self.own_lse, grad_out, None)
        kernel = self._kernel("received", lambda: self.program, shape)
        grads = kernel.backward(call.q, k, k.new_zeros(*k.shape[:3], 1), self.slots, saved)
        own = grads.v[..., 0].to(self.dtype) / UNIT
        is_partial = call.exchange and call.exchange.kv_layout.is_whole
        return self._summed(own) if is_partial else whole(call, own, of_keys=True)

    def _one_hot(self, bins: int) -> list[Tensor]:
        """Values that say which bin a key is in."""
        k, count = self.call.k, min(bins, self.shape.kv_len)
        own, width = self._positions(of_keys=True) * count // self.shape.kv_len, min(bins, WIDEST)
        columns = torch.arange(-(-count // width) * width, device=k.device).split(width)
        return [(own[:, None] == x).to(k.dtype).repeat(*k.shape[:2], 1, 1) for x in columns]

    def _first_pass(self, v: Tensor) -> Output:
        shape = self.shape._replace(v_head_dim=v.shape[3])
        kernel = self._kernel(v.shape[3], lambda: self.program, shape)
        return kernel.forward(self.call.q, self.call.k, v, self.slots)

    def _changed(
        self, factor: Expr | None = None, addend: Expr | None = None, hides: Expr | None = None
    ) -> Program:
        """The program whose log-sum-exp is that of the weights, each times `factor`."""
        score, is_hidden = self.log_weight, self.log_weight < NEGLIGIBLE
        if factor is not None:
            addend = apply("log", apply("maximum", factor, TINY))
        score = score if addend is None else score + addend
        # The condition also shows that no score is huge, so that none is centred again.
        is_hidden = is_hidden if hides is None else is_hidden | hides
        return replace(self.program, score=apply("where", is_hidden, -math.inf, score))

    def _log_sum(self, name: Hashable, program: Callable[[], Program]) -> Tensor:
        kernel = self._kernel(name, program, self.shape)
        lse = kernel.forward(self.call.q, self.call.k, self.v, self.slots).lse
        assert lse is not None
        return whole(self.call, lse)

    def _kernel(self, name: Hashable, program: Callable[[], Program], shape: Shape) -> Kernel:
        kernels, exchange = self.known.kernels, self.call.exchange
        if name not in kernels:
            if len(kernels) >= MOST_KERNELS:  # masks that read data come and go
                del kernels[next(iter(kernels))]
            kernels[name] = (exchange.prepare if exchange else build)(program(), shape)
            upload(kernels[name].tables, shape.device)
        return kernels[name]

    def _own(self, x: Tensor, of_keys: bool = False) -> Tensor:
        """This rank's tokens, with 0 for padding."""
        if (exchange := self.call.exchange) is None:
            return x
        layout = exchange.kv_layout if of_keys else exchange.layout
        return layout.shard(x, exchange.ranks.rank, 2)

    def _positions(self, of_keys: bool) -> Tensor:
        tokens = torch.arange(self.shape.pairs[2 + of_keys], device=self.shape.device)
        return self._own(tokens[None, None], of_keys)[0, 0]

    def _summed(self, x: Tensor) -> Tensor:
        return self.call.exchange.ranks.all_gather(x[None]).sum(0) if self.call.exchange else x
