"""Learned selection, forward and backward, beside dense attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flexattn_zoo import backends, sparse
from flexattn_zoo.bench.case import BACKENDS, Case, Row, Shape, Skip, Wrong

CHECKED = 16  # the last queries
STRIP = 512


class Method:
    def __init__(self, case: Case, device: torch.device) -> None:
        heads, kv_heads, dim, v_dim = Shape.parse(case.shape)
        generator, dtype = torch.Generator(device).manual_seed(0), getattr(torch, case.dtype)

        def drawn(heads: int, dim: int) -> Tensor:
            size = case.batch, heads, case.tokens, dim
            return torch.randn(size, generator=generator, dtype=dtype, device=device)

        self.grad_out = drawn(heads, v_dim)
        sizes = [(heads, dim), (kv_heads, dim), (kv_heads, v_dim), *self.more(heads)]
        self.leaves = [drawn(*size).requires_grad_() for size in sizes]

    def more(self, heads: int) -> list[tuple[int, int]]:
        """The heads and the size of each input after q, k and v."""
        raise NotImplementedError

    def ours(self, first: int, backend: str) -> tuple[Tensor, Tensor | None]:
        """The output of the queries from `first` on, and the loss."""
        raise NotImplementedError

    def in_strips(self) -> Any:
        raise Skip("only dsa has a dense-mask way")

    def checked(self, row: Row) -> Callable[[], Any]:
        name = row["contender"]
        if name == "sdpa-default":
            self._causal(self.leaves[0].shape[2] // 16 + 1)
            return self._causal
        if name not in (*BACKENDS, "dense-mask"):
            raise Skip("it is another task's contender")
        step = functools.partial(self._step, name) if name in BACKENDS else self.in_strips
        out, grads = step()
        row |= {"backend": backends.last_used()} if name in BACKENDS else {}
        row["error"] = self._error(out, grads[0])
        return step

    def _step(self, backend: str) -> tuple[Tensor, tuple[Tensor, ...]]:
        out, loss = self.ours(0, backend)
        roots, given = (
            ([out], [self.grad_out]) if loss is None else ([out, loss], [self.grad_out, None])
        )
        return out.detach(), torch.autograd.grad(roots, self.leaves, given)  # type: ignore[arg-type]

    def _causal(self, tokens: int | None = None) -> Any:
        q, k, v, grad_out = (x[:, :, :tokens] for x in (*self.leaves[:3], self.grad_out))
        is_grouped = q.shape[1] != k.shape[1]
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=is_grouped)
        return torch.autograd.grad(out, (q, k, v), grad_out)

    def _error(self, out: Tensor, grad_q: Tensor) -> float:
        """A near tie may fall either way, so the worst query is left out."""
        first = max(out.shape[2] - CHECKED, 0)
        want = self.ours(first, "reference")[0]
        want_grad = torch.autograd.grad(want, self.leaves[0], self.grad_out[:, :, first:])[0]
        errors = [
            (got[:, :, first:] - wanted).abs().amax((0, 1, 3)) / wanted.abs().max()
            for got, wanted in ((out, want.detach()), (grad_q, want_grad[:, :, first:]))
        ]
        error = torch.maximum(*errors).sort().values[-2:][0].item()
        if not error <= max(8 * torch.finfo(out.dtype).eps, 1e-4):
            raise Wrong(f"the last queries differ from the reference backend by {error:.2g}")
        return error


class Dsa(Method):
    """The top 512 by an indexer of 4 heads of 64, with the sparse loss."""

    count = 512

    def more(self, heads: int) -> list[tuple[int, int]]:
        return [(4, 64), (1, 64), (1, 4)]

    def ours(self, first: int, backend: str) -> tuple[Tensor, Tensor]:
        q, k, v, index_q, index_k, weight = self.leaves
        if first:
            q, index_q, weight = (x[:, :, first:] for x in (q, index_q, weight))
        where: dict[str, Any] = {"q_offset": first, "backend": backend}
        return sparse.dsa(q, k, v, index_q, index_k, weight[:, 0], self.count, **where)

    def in_strips(self) -> tuple[Tensor, list[Tensor]]:
        """As Megatron's unfused code does it, but a strip at a time, and up to its last query."""
        (batch, heads, tokens, _), outs = self.leaves[0].shape, []
        grads = [torch.zeros_like(x) for x in self.leaves]
        for first in range(0, tokens, STRIP):
            rows, keys = slice(first, first + STRIP), slice(first + STRIP)
            spans = rows, keys, keys, rows, keys, rows
            parts = [x[:, :, at] for x, at in zip(self.leaves, spans, strict=True)]
            q, k, v, index_q, index_k, weight = parts
            k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
            future = q.new_full((q.shape[2], k.shape[2]), -math.inf).triu(first + 1)
            products = (index_q.float() / 8) @ index_k.float().mT
            scores = (products.relu() * weight.transpose(1, 3)).sum(1, keepdim=True) + future
            best = scores.topk(min(self.count, k.shape[2])).indices
            hidden = torch.full_like(scores, -math.inf).scatter(3, best, 0) + future
            weights = ((q * q.shape[3] ** -0.5) @ k.mT + hidden).softmax(3)
            out, p = weights.to(v.dtype) @ v, weights.detach().mean(1, keepdim=True)
            guess = (scores + hidden).softmax(3)
            loss = (p * ((p + 1e-10).log() - (guess + 1e-10).log())).sum() / (batch * tokens)
            found = torch.autograd.grad([out, loss], parts, [self.grad_out[:, :, rows], None])  # type: ignore[list-item]
            for total, at, grad in zip(grads, spans, found, strict=True):
                total[:, :, at] += grad
            outs.append(out.detach())
        return torch.cat(outs, 2), grads


class Nsa(Method):
    """16 blocks of 64, and a window of 512."""

    def more(self, heads: int) -> list[tuple[int, int]]:
        return [(heads, 3)]

    def ours(self, first: int, backend: str) -> tuple[Tensor, None]:
        q, k, v, gates = self.leaves
        if first:
            q, gates = q[:, :, first:], gates[:, :, first:]
        return sparse.nsa(q, k, v, gates, q_offset=first, backend=backend), None
