"""Torch's own fused kernels, for the masks they offer: full, and causal from the top left."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.kernel import (
    Grads,
    Kernel,
    Output,
    Saved,
    Shape,
    compute_dtype,
    with_lse_gradient,
)
from flexattn_zoo.formula.evaluate import Formula, grid, run
from flexattn_zoo.formula.expr import apply
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.program import Program

NATIVE = {"regrouping", "blanking"}  # its masks have no labels to sort by, and no padding
ROWS_PER_STRIP = 256


def _dense_rows(x: Tensor) -> Tensor:
    """Torch's fused CPU kernel silently misreads a last stride other than 1."""
    return x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)


def _is_causal(mask: Mask) -> bool | None:
    """None if the mask is neither causal nor full."""
    q_len, kv_len = mask.shape[2:]
    if mask.band is None or mask.band[1] < q_len - 1:
        return None
    return False if mask.band[0] <= 1 - kv_len else True if mask.band[0] == 0 else None


def refusal(program: Program, shape: Shape) -> str | None:
    if program.score is not None or program.lists is not None:
        return "torch's fused kernels take no score change and no lists of chosen keys"
    if _is_causal(program.mask) is None:
        return "torch's fused kernels offer only full attention, and causal with q_offset 0"
    if program.is_scattered:
        return "it cannot follow a rank's scattered positions; exchange='heads' keeps them in order"
    if shape.scale <= 0:
        return "torch's fused kernels need a positive scale"
    if shape.return_max_logits:
        return "torch's fused kernels do not return the largest logits"
    if shape.device.type == "cpu":
        is_equal = shape.head_dim == shape.v_head_dim
        return None if is_equal else "the CPU kernel needs V's size to equal K's"
    if not shape.is_cuda or shape.dtype == torch.float64 or (shape.head_dim | shape.v_head_dim) % 8:
        return "it needs a CPU, or CUDA without float64 and with head sizes that 8 divides"
    return None


class Sdpa(Kernel):
    """The only score change that gets here is dropout's, which becomes an additive mask."""

    def __init__(self, program: Program, shape: Shape) -> None:
        score = program.score
        self.bias = Formula(apply("where", program.mask.expr, score, -torch.inf)) if score else None
        self.tables = self.bias.inputs if self.bias else ()
        self.is_causal = not self.bias and bool(_is_causal(program.mask))
        # Keys after the last query may be a cache's unused slots.
        self.unused = max(shape.kv_len - shape.q_len, 0) if _is_causal(program.mask) else 0
        self.shape = shape._replace(kv_len=shape.kv_len - self.unused)
        self.name = "cpu" if shape.device.type == "cpu" else "efficient" if self.bias else None

    def _used(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[Tensor]:
        if self.unused:
            k, v = k[:, :, : -self.unused], v[:, :, : -self.unused]
        return map(_dense_rows, (q, k, v))

    def _kernel_for(self, *qkv: Tensor) -> str:
        """Torch wants tensors to choose by, so the first call settles it."""
        if self.name is None:
            with torch.enable_grad():
                q, k, v = (x.detach().requires_grad_(self.shape.needs_grad) for x in qkv)
                self.name = _torch.sdpa_kernel_for(q, k, v, self.is_causal)
        return self.name

    def _strips(self, q: Tensor, slots: Slots) -> Iterator[tuple[slice, Tensor]]:
        """Some rows, and their additive mask."""
        assert self.bias is not None
        indices, tables = grid(self.shape.pairs, q.device), [slots[t] for t in self.tables]
        for first in range(0, q.shape[2], ROWS_PER_STRIP):
            rows = slice(first, first + ROWS_PER_STRIP)
            pairs = indices | {"q": indices["q"][:, :, rows], "score": q.new_zeros(())}
            yield rows, run(self.bias.steps, tables, pairs).to(q.dtype)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        q, k, v = self._used(q, k, v)
        name, scale = self._kernel_for(q, k, v), self.shape.scale
        if self.bias is None:
            return Output(*_torch.sdpa_forward(name, (q, k, v), None, self.is_causal, scale))
        outs, lses = [], []
        for rows, bias in self._strips(q, slots):
            out, lse = _torch.sdpa_forward(name, (q[:, :, rows], k, v), bias, False, scale)
            empty = bias.amax(3) == -torch.inf
            outs.append(out.masked_fill(empty[..., None], 0))
            lses.append(lse.masked_fill(empty, -torch.inf))
        return Output(torch.cat(outs, 2), torch.cat(lses, 2))

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        q, k, v = self._used(q, k, v)
        dq, dk, dv = with_lse_gradient(lambda v, x: self._backward(q, k, v, slots, x), v, saved)
        if self.unused:
            dk, dv = (torch.nn.functional.pad(g, (0, 0, 0, self.unused)) for g in (dk, dv))
        return Grads(dq, dk, dv, {})

    def _backward(
        self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved
    ) -> list[Tensor]:
        name, scale = self._kernel_for(q, k, v), self.shape.scale
        given = _dense_rows(saved.out), saved.lse, _dense_rows(saved.grad_out)
        if self.bias is None:
            return [*_torch.sdpa_backward(name, (q, k, v), given, None, self.is_causal, scale)]
        dq, dkv = [], [torch.zeros_like(x, dtype=compute_dtype(x.dtype)) for x in (k, v)]
        for rows, bias in self._strips(q, slots):
            own, *part = (x[:, :, rows] for x in (q, *given))
            grad, *more = _torch.sdpa_backward(name, (own, k, v), part, bias, False, scale)
            dq.append(grad)
            dkv = [total.add_(g) for total, g in zip(dkv, more, strict=True)]
        return [torch.cat(dq, 2), *(g.to(q.dtype) for g in dkv)]


prepare = Sdpa
