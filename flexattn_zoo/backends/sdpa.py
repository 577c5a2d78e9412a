"""Torch's own fused kernels, for the masks they offer: full, and causal from the top left."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from flexattn_zoo import _torch
from flexattn_zoo.backends.dropout import WithDropout
from flexattn_zoo.backends.problem import (
    Grads,
    Kernel,
    Problem,
    Rows,
    Upstream,
    compute_dtype,
)
from flexattn_zoo.formula.evaluate import evaluate, grid
from flexattn_zoo.planning.mask import Mask

if TYPE_CHECKING:
    from flexattn_zoo.backends.job import Job

ROWS_PER_STRIP = 256
# All but the unfused one. Torch picks among them in its own order, which depends on the GPU.
_FUSED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def _dense_rows(x: Tensor) -> Tensor:
    """Torch's fused CPU kernel silently misreads a last stride other than 1."""
    return x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)


def _is_causal(mask: Mask) -> bool | None:
    """None if the mask is neither causal nor full."""
    q_len, kv_len = mask.shape[2:]
    if mask.band is None or mask.band[1] < q_len - 1:
        return None
    return False if mask.band[0] <= 1 - kv_len else True if mask.band[0] == 0 else None


def refusal(q: Tensor, k: Tensor, v: Tensor, job: Job) -> str | None:
    problem = job.problem
    if problem.score is not None or job.blocks is not None:
        return "torch's fused kernels take no score change and no choice of blocks"
    if _is_causal(problem.mask) is None:
        return "torch's fused kernels offer only full attention, and causal with q_offset 0"
    if job.is_scattered:
        return "it cannot follow a rank's scattered positions; exchange='heads' keeps them in order"
    if problem.scale <= 0:
        return "torch's fused kernels need a positive scale"
    if problem.wants_peak:
        return "torch's fused kernels do not return the largest logits"
    if q.is_cpu:
        return None if q.shape[3] == v.shape[3] else "the CPU kernel needs V's size to equal K's"
    if not q.is_cuda or q.dtype == torch.float64 or q.shape[3] % 8 or v.shape[3] % 8:
        return "it needs a CPU, or CUDA without float64 and with head sizes that 8 divides"
    return None


def kernel(q: Tensor, job: Job) -> Kernel | None:
    """On CUDA the public function picks the kernel, but returns no log-sum-exp."""
    if q.is_cuda and not job.problem.wants_lse:
        return None
    return _Fused() if job.problem.keep is None else WithDropout(_Fused())


def attend(q: Tensor, k: Tensor, v: Tensor, job: Job) -> Rows:
    q, k, v = map(_dense_rows, (q, k, v))
    causal, grouped = bool(_is_causal(job.problem.mask)), q.shape[1] != k.shape[1]
    if grouped and not can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, causal, True)):
        # The memory-efficient kernel takes what flash does not, but no grouped heads.
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        grouped = False
    with sdpa_kernel(_FUSED):
        out = scaled_dot_product_attention(
            q, k, v, is_causal=causal, scale=job.problem.scale, enable_gqa=grouped
        )
    return Rows(out, None)


def _strips(q: Tensor, k: Tensor, problem: Problem) -> Iterator[tuple[slice, Tensor | None, bool]]:
    """(rows, additive mask, is_causal). The only score change that gets here is dropout's."""
    if problem.score is None:
        yield slice(None), None, bool(_is_causal(problem.mask))
        return
    indices = grid((*q.shape[:3], k.shape[2]), q.device)
    for first in range(0, q.shape[2], ROWS_PER_STRIP):
        rows = slice(first, first + ROWS_PER_STRIP)
        pairs = indices | {"q": indices["q"][:, :, rows], "score": q.new_zeros(())}
        dropped = evaluate(problem.score, pairs).to(q.dtype)
        yield rows, dropped.where(evaluate(problem.mask.expr, pairs), -torch.inf), False


class _Fused:
    def forward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Rows:
        q, k, v = map(_dense_rows, (q, k, v))
        parts = []
        for rows, bias, causal in _strips(q, k, problem):
            out, lse = _torch.sdpa_forward(q[:, :, rows], k, v, bias, causal, problem.scale)
            if bias is not None:
                empty = bias.amax(3) == -torch.inf
                out, lse = out.masked_fill(empty[..., None], 0), lse.masked_fill(empty, -torch.inf)
            parts.append((out, lse))
        return Rows(
            *(parts[0] if len(parts) == 1 else [torch.cat(x, 2) for x in zip(*parts, strict=True)])
        )

    def backward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem, up: Upstream) -> Grads:
        q, k, v = map(_dense_rows, (q, k, v))
        dq, dk, dv = self._backward(q, k, v, problem, up)
        if up.grad_lse is not None:
            # The kernel subtracts rowsum(dO * O) where we need -dLSE, so make that the sum.
            unit = torch.zeros_like(up.out)
            unit[..., 0] = 1
            disguised = Upstream(unit * -up.grad_lse[..., None].to(q.dtype), up.lse, unit, None)
            more = self._backward(q, k, torch.zeros_like(v), problem, disguised)
            dq, dk = dq + more[0], dk + more[1]
        return Grads(dq, dk, dv, {})

    @staticmethod
    def _backward(q: Tensor, k: Tensor, v: Tensor, problem: Problem, up: Upstream) -> list[Tensor]:
        dq, dkv = [], None
        for rows, bias, causal in _strips(q, k, problem):
            out, grad_out = (_dense_rows(x[:, :, rows]) for x in (up.out, up.grad_out))
            saved = (out, up.lse[:, :, rows], grad_out)
            grad, *more = _torch.sdpa_backward(
                q[:, :, rows], k, v, saved, bias, causal, problem.scale
            )
            if bias is None:
                return [grad, *more]
            dq.append(grad)
            dkv = (
                more
                if dkv is None
                else [a.to(compute_dtype(q.dtype)) + b for a, b in zip(dkv, more, strict=True)]
            )
        assert dkv is not None
        return [torch.cat(dq, 2), *(g.to(q.dtype) for g in dkv)]
