"""The part of backend `lists`: DSA and NSA at their models' shapes, checked and then timed."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flexattn_zoo.bench import timing
from flexattn_zoo.bench.case import Case, Row
from flexattn_zoo.bench.outcome import recorded
from flexattn_zoo.bench.tasks.selection import Dsa, Nsa
from flexattn_zoo.storage import cache_folder

REPEATS = 5


class LatentDsa(Dsa):
    """As in DeepSeek-V3.2, whose values are a view of its keys."""

    count = 2048

    def __init__(self, case: Case, device: torch.device) -> None:
        super().__init__(case, device)
        self.leaves[2] = self.leaves[1][..., : self.leaves[2].shape[3]]

    def more(self, heads: int) -> list[tuple[int, int]]:
        return [(64, 128), (1, 128), (1, 64)]


CHECKS = ((LatentDsa, 4096, "128/1x576/512"), (Nsa, 16384, "32/2x128"))


def rows(device: torch.device, take_turn: Callable[[], None]) -> Iterator[Row]:
    """Each is yielded once it is checked, and gets its times afterwards."""
    steps: list[tuple[Row, str, Callable[[], Any]]] = []
    for kind, tokens, shape in CHECKS:
        row: Row = {"case": f"{kind.__name__}, {tokens} tokens, {shape}, bfloat16", "status": "ok"}
        with recorded(row):
            task = kind(Case("tasks", "", "", (), tokens, 1, shape, "bfloat16"), device)
            # SDPA has no fused kernel for the latent form.
            for name in ("lists", "sdpa-default") if kind is Nsa else ("lists",):
                steps.append((row, name, task.checked({"contender": name})))
        if "in a trial" in row.get("reason", ""):
            row |= {"status": "failed", "trial": "failed"}
        elif any(cache_folder().glob("trials/*")):
            row["trial"] = "passed"
        yield row
    take_turn()
    for row, name, step in steps:
        ms = statistics.median(timing.wall(step, device)[1] for _ in range(REPEATS))
        row["ms"] = ", ".join(filter(None, [row.get("ms"), f"{name} {ms:.1f}"]))
