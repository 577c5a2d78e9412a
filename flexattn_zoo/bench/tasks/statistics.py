"""All scalar statistics of causal attention, beside its forward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import flexattn_zoo as fz
from flexattn_zoo.bench.case import BACKENDS, Case, Row, Shape, Skip, Wrong
from flexattn_zoo.runtime.launch import observers

CHECKED = 16  # the last queries, which are all that see the last keys
WINDOW = 512


class Forward:
    def __init__(self, case: Case, device: torch.device) -> None:
        heads, kv_heads, dim, v_dim = Shape.parse(case.shape)
        generator, dtype = torch.Generator(device).manual_seed(0), getattr(torch, case.dtype)
        self.qkv = [
            torch.randn(
                case.batch, h, case.tokens, d, generator=generator, dtype=dtype, device=device
            )
            for h, d in ((heads, dim), (kv_heads, dim), (kv_heads, v_dim))
        ]
        self.plan = fz.plan(fz.causal(), case.tokens, device=device)

    def checked(self, row: Row) -> Callable[[], Any]:
        if row["contender"] not in BACKENDS:
            raise Skip("it is another task's contender")
        step, pairs = self.run(functools.partial(self._attend, row["contender"]))
        row["backend"] = fz.backends.last_used()
        errors = torch.stack([(got - want).abs().max() / want.abs().max() for got, want in pairs])
        row["error"] = error = errors.max().item()
        if not error <= max(8 * torch.finfo(self.qkv[0].dtype).eps, 1e-4):
            raise Wrong(f"the last queries differ from a dense softmax by {error:.2g}")
        return step

    def run(self, attend: Callable[[], Tensor]) -> tuple[Callable[[], Any], list[Any]]:
        """The step, and its results beside the right ones."""
        p, v = self._dense()[0], self.qkv[2].double()
        want = p @ v.repeat_interleave(p.shape[1] // v.shape[1], 1)
        return attend, [(attend()[:, :, -CHECKED:], want)]

    def _attend(self, backend: str) -> Tensor:
        return fz.attention(*self.qkv, self.plan, backend=backend)  # type: ignore[call-arg, arg-type]

    def _dense(self) -> tuple[Tensor, Tensor]:
        """The last queries' weights, and how far back each key lies."""
        q, k = self.qkv[0][:, :, -CHECKED:].double(), self.qkv[1].double()
        keys = torch.arange(k.shape[2], device=k.device)
        back = keys[-CHECKED:, None] - keys
        scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * q.shape[3] ** -0.5
        return scores.masked_fill(back < 0, -torch.inf).softmax(3), back


class Scalars(Forward):
    """Entropy, distance, the mass on a window and what each key receives, for every query."""

    def run(self, attend: Callable[[], Tensor]) -> tuple[Callable[[], Any], list[Any]]:
        calls: list[Any] = []
        with fz.observe(mass={"near": fz.sliding_window(WINDOW)}, per_query=True) as found:
            observer = observers[-1]
            observers.append(lambda *call: calls.append(call))
            try:
                attend()
            finally:
                observers.pop()

        def step() -> fz.Statistics:
            """What observing adds to the call."""
            observer(*calls[0])
            return found.pop()

        got, (p, back) = found.pop(), self._dense()
        pairs: list[Any] = [
            (got.entropy, torch.special.entr(p).sum(3)),
            (got.distance, (p * back).sum(3)),
            (got.mass["near"], (p * (back < WINDOW)).sum(3)),
            (got.received, p.sum(2)),
        ]
        return step, [(a[..., -CHECKED:], b[..., -CHECKED:]) for a, b in pairs]
