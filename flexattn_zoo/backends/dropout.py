"""Post-softmax dropout that depends only on the seed and the pair's global indices."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flexattn_zoo.backends.problem import Grads, Kernel, Problem, Rows, Upstream, add_tables, share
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
    number,
    scalar,
    table,
)


def _mix(x: Expr) -> Expr:
    """A 32-bit hash, with MurmurHash3's constants. Products wrap around."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = _fold(x, shift) * (factor - 2**32)
    return _fold(x, 16)


def _fold(x: Expr, shift: int) -> Expr:
    return x ^ apply("bitwise_and", apply("bitwise_right_shift", x, shift), 2 ** (32 - shift) - 1)


def keep_mask(p: float, seed: int | Tensor) -> Expr:
    """Which (b, h, q, k) survive."""
    if isinstance(seed, int):
        seed = torch.tensor((seed + 2**63) % 2**64 - 2**63, device="cpu")
    halves = table(seed.detach().to(torch.int64, copy=True).reshape(1).view(torch.int32))
    low, high = (lookup(halves, number(i, torch.int64)) for i in range(2))
    b, h, q, k = (cast(i, torch.int32) for i in (B, H, Q, K))
    lane = _mix(_mix(_mix(_mix(low ^ 0x2545F491) ^ high) ^ b) ^ h)
    # Each side is hashed thoroughly, once per token, so that little is left to do per pair.
    pair = _mix(_mix(lane ^ q) + lane) ^ _mix(_mix(~lane ^ k) - lane)
    draw = _fold(pair * 0x2C1B3C6D, 15) * 0x297A2D39
    return draw >= scalar(min(round(p * 2**32), 2**32 - 1) - 2**31, torch.int32)


@dataclass(frozen=True)
class WithDropout:
    """Dropout on a kernel that has none: one call with all pairs, one with the kept ones.

    dropout(P) V = out_kept * exp(lse_kept - lse_all) / (1 - p)
    """

    kernel: Kernel

    @staticmethod
    def _both(problem: Problem) -> tuple[Problem, Problem]:
        plain = replace(problem, keep=None, dropout_p=0.0, wants_lse=True)
        kept = apply("where", problem.keep, problem.score or SCORE, -math.inf)
        return plain, replace(plain, score=kept, wants_peak=False)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Rows:
        every, kept = (self.kernel.forward(q, k, v, p) for p in self._both(problem))
        assert every.lse is not None and kept.lse is not None
        weight = share(kept.lse, every.lse) / (1 - problem.dropout_p)
        return every._replace(out=(kept.out * weight[..., None]).to(q.dtype))

    def backward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem, up: Upstream) -> Grads:
        # dS = P * (keep * dP / (1 - p) - rowsum(dO * O)). A zero O leaves the first term, and a
        # zero V the second.
        plain, kept = self._both(problem)
        boosted = Upstream(
            torch.zeros_like(up.out), up.lse, up.grad_out / (1 - problem.dropout_p), None
        )
        first = self.kernel.backward(q, k, v, kept, boosted)
        second = self.kernel.backward(q, k, torch.zeros_like(v), plain, up)
        tables = add_tables(first.tables, second.tables)
        return Grads(first.q + second.q, first.k + second.k, first.v, tables)
