"""Mixture of Block Attention on any kernel.

One call covers each query's own block. In a second, each query appears once per chosen block,
sorted by that block, so that its tiles are dense. The parts merge by log-sum-exp.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from flexattn_zoo.backends.problem import (
    Grads,
    Kernel,
    Problem,
    Rows,
    Upstream,
    add_tables,
    inverse,
    merge,
    take_rows,
)
from flexattn_zoo.formula.expr import B, H, K, Q, apply, per_index
from flexattn_zoo.planning.binding import Binding
from flexattn_zoo.planning.mask import Mask

GATES_PER_STEP = 1 << 22


@dataclass(frozen=True, eq=False)
class Blocks:
    """Block numbers, `[batch or 1, tokens]`. They count on through a row's documents."""

    of_query: Tensor
    first_of_query: Tensor  # the first block of the query's document
    of_key: Tensor
    top_k: int

    @staticmethod
    def of(binding: Binding) -> Blocks:
        assert binding.moba is not None
        context = binding.context
        position = torch.arange(context.kv_len, device="cpu")[None]
        start = context.boundaries.start if context.boundaries else torch.zeros_like(position)
        begins = (position - start) % binding.moba.block_size == 0
        if context.boundaries:
            padding = context.boundaries.number < 0
            begins[:, 1:] &= ~(padding[:, 1:] & padding[:, :-1])  # one block for a run of padding
        block = begins.cumsum(1) - 1
        queries = context.q_positions()
        if queries.min() < 0 or queries.max() >= context.kv_len:
            raise ValueError("moba needs each query's own key among the keys; check q_offset")
        own, first = (x.take_along_dim(queries, 1) for x in (block, block.gather(1, start)))
        return Blocks(own, first, block, binding.moba.top_k)

    def among(self, queries: Tensor, keys: Tensor) -> Blocks:
        """For some of the tokens; `keys` must hold every block that those queries could choose."""
        return Blocks(
            self.of_query[:, queries],
            self.first_of_query[:, queries],
            self.of_key[:, keys],
            self.top_k,
        )

    def choose(self, q: Tensor, k: Tensor) -> Tensor:
        """`[batch, heads, queries, choices]` earlier blocks, with -1 where there are too few."""
        choices = min(self.top_k - 1, int((self.of_query - self.first_of_query).max()))
        count = int(max(self.of_key.max(), self.of_query.max())) + 1
        of_key = self.of_key.to(k.device).expand(len(k), -1)
        # Summing in float64 before rounding to float32 makes the gates, and so the ties,
        # independent of the order of summation, which varies with shapes and sharding.
        means = k.new_zeros(len(k), count, k.shape[1], k.shape[3], dtype=torch.float64)
        for row, (keys, blocks) in enumerate(zip(k, of_key, strict=True)):
            means[row].index_add_(0, blocks, keys.transpose(0, 1).double())
            means[row] /= blocks.bincount(minlength=count).clamp(min=1)[:, None, None]
        means = means.float().double().permute(0, 2, 3, 1)
        means = means.repeat_interleave(q.shape[1] // k.shape[1], 1)
        block, chosen = torch.arange(count, device=q.device), []
        step = max(1, GATES_PER_STEP // (len(q) * q.shape[1] * count))
        ends = (
            x.to(q.device)[:, None, :, None].split(step, 2)
            for x in (self.first_of_query, self.of_query)
        )
        for queries, first, own in zip(q.split(step, 2), *ends, strict=True):
            gates = (queries.double() @ means).float()
            gates.masked_fill_((block < first) | (block >= own), -torch.inf)
            best = gates.sort(descending=True, stable=True)
            chosen.append(
                best.indices[..., :choices].where(best.values[..., :choices] > -torch.inf, -1)
            )
        return torch.cat(chosen, 2)


@dataclass(frozen=True)
class WithMoba:
    kernel: Kernel
    blocks: Blocks

    def _own(self, problem: Problem) -> Problem:
        def make() -> Mask:
            own, key = per_index(self.blocks.of_query, B, Q), per_index(self.blocks.of_key, B, K)
            return Mask(problem.mask.expr & apply("eq", own, key), shape)

        shape = (max(len(self.blocks.of_query), problem.mask.shape[0]), *problem.mask.shape[1:])
        key = ("moba", *(x.numpy().tobytes() for x in (self.blocks.of_query, self.blocks.of_key)))
        return problem.moved({}, problem.mask.memo(key, make))

    def _chosen(
        self, q: Tensor, k: Tensor, problem: Problem
    ) -> tuple[Problem, Tensor, Tensor] | None:
        """The second call, the query behind each of its rows, and the row of each choice."""
        chosen = self.blocks.choose(q, k).transpose(2, 3).flatten(2)
        if not chosen.numel():
            return None
        chosen, order = chosen.sort(stable=True)
        queries = order % q.shape[2]
        same = apply("eq", per_index(chosen.cpu(), B, H, Q), per_index(self.blocks.of_key, B, K))
        mask = Mask(same, (*chosen.shape, k.shape[2]))
        return problem.moved({Q: per_index(queries, B, H, Q)}, mask), queries, inverse(order)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Rows:
        parts = [self.kernel.forward(q, k, v, self._own(problem))]
        if second := self._chosen(q, k, problem):
            gathered, queries, back = second
            rows = self.kernel.forward(take_rows(q, queries), k, v, gathered)
            for order in back.split(q.shape[2], 2):
                parts.append(rows.map(functools.partial(take_rows, order=order)))
        rows = functools.reduce(merge, parts)
        return rows._replace(out=rows.out.to(q.dtype))

    def backward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem, up: Upstream) -> Grads:
        own = self.kernel.backward(q, k, v, self._own(problem), up)
        if not (second := self._chosen(q, k, problem)):
            return own
        gathered, queries, back = second
        more = self.kernel.backward(
            take_rows(q, queries), k, v, gathered, up.map(lambda x: take_rows(x, queries))
        )
        dq = own.q + take_rows(more.q, back).unflatten(2, (-1, q.shape[2])).sum(2)
        return Grads(dq, own.k + more.k, own.v + more.v, add_tables(own.tables, more.tables))
