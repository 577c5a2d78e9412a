"""Check and time work that is more than one attention call. A case names its task."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from flexattn_zoo.bench import machine, timing
from flexattn_zoo.bench.case import Case, Row
from flexattn_zoo.bench.outcome import Say, recorded
from flexattn_zoo.bench.team import Team

# Each class is made from the case and the device.
TASKS = {
    "dsa": "selection.Dsa",
    "nsa": "selection.Nsa",
    "statistics": "statistics.Scalars",
    "forward": "statistics.Forward",
    "streaming": "generation.Streaming",
    "answers": "trees.Answers",
}


class Task(Protocol):
    def checked(self, row: Row) -> Callable[[], Any]:
        """One step of the row's contender, which is now warm. Raises `Skip` or `Wrong`."""


def measure(cases: Sequence[Case], team: Team, say: Say) -> Iterator[Row]:
    entries: list[tuple[Row, Any]] = []
    for case in cases:
        module, name = TASKS[case.variant].split(".")
        task: Task | None = None
        for row in map(case.row, case.contenders):
            say(f"{case.name}, {row['contender']}: compiling and checking")
            step = None
            with recorded(row):
                kind = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                step = (task := task or kind(case, team.device)).checked(row)
                if case.memory and (peak := machine.peak_bytes(step, team.device)) is not None:
                    row["peak_mb"] = peak / 1e6
            entries.append((row, lambda repeat, step=step: step))
    timing.time_rows("total", entries, max(c.repeats for c in cases), timing.Clock(team), say)
    yield from (row for row, _ in entries)
