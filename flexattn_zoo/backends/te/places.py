"""Move the tokens that take part into TE's layouts, and its output back."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

Span = tuple[Tensor, Tensor]


class _Side:
    """Where each sequence's queries, or its keys, lie in the batch."""

    def __init__(self, tokens: int, row: Tensor, span: Span, device: torch.device) -> None:
        self.start, self.lengths = row * tokens + span[0], span[1] - span[0]
        self.slots, self.device = slice(int(span[0].min()), int(span[1].max())), device
        self.cuts = torch.nn.functional.pad(self.lengths.cumsum(0), (1, 0))
        self.count = int(self.cuts[-1])

    @cached_property
    @torch.inference_mode(False)
    def index(self) -> Tensor:
        shift = (self.start - self.cuts[:-1]).repeat_interleave(self.lengths)
        return (torch.arange(self.count) + shift).to(self.device)

    @cached_property
    @torch.inference_mode(False)
    def real(self) -> Tensor | None:
        real = torch.arange(self.slots.stop - self.slots.start) < self.lengths[:, None]
        return None if real.all() else real[..., None, None].to(self.device)

    def without_padding(self, x: Tensor) -> Tensor:
        """TE promises nothing of the output or the gradients at padding."""
        return x if self.real is None else x.where(self.real, 0)

    def take(self, x: Tensor, packed: bool) -> Tensor:
        x = x.transpose(1, 2)
        if not packed:
            return self.without_padding(x[:, self.slots])
        x = x.flatten(0, 1)
        is_all = self.count == len(x) and self.start.equal(self.cuts[:-1])
        return x if is_all else x.index_select(0, self.index)


class Places:
    def __init__(
        self, shape: Sequence[int], row: Tensor, spans: tuple[Span, Span], device: torch.device
    ) -> None:
        self.batch, self.q_len = shape[0], shape[2]
        self.queries = _Side(shape[2], row, spans[0], device)
        self.keys = _Side(shape[3], row, spans[1], device)
        self.cuts = [side.cuts.to(device, torch.int32) for side in (self.queries, self.keys)]

    def take(self, q: Tensor, k: Tensor, v: Tensor, packed: bool) -> tuple[Tensor, Tensor, Tensor]:
        """From `[batch, heads, tokens, dim]` to "thd" if `packed`, and to "bshd" otherwise."""
        return self.queries.take(q, packed), self.keys.take(k, packed), self.keys.take(v, packed)

    def put(self, out: Tensor, packed: bool) -> Tensor:
        """The way back, with 0 for the queries that were left out."""
        queries, total = self.queries, self.batch * self.q_len
        if packed:
            if queries.count < total:
                out = out.new_zeros(total, *out.shape[1:]).index_copy(0, queries.index, out)
            return out.unflatten(0, (self.batch, self.q_len)).transpose(1, 2)
        out = queries.without_padding(out).transpose(1, 2)
        margins = queries.slots.start, self.q_len - queries.slots.stop
        return torch.nn.functional.pad(out, (0, 0, *margins)) if any(margins) else out
