"""A target: a figure read from a run's rows, and the bound that it should keep."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from flexattn_zoo.bench.case import IDENTITY, Row, one_of

_COMBINE = ("each", "geomean")


class Verdict(NamedTuple):
    goal: str
    bound: str
    measured: str
    met: bool | None  # None if it was not measured


@dataclass(frozen=True)
class Target:
    """`rows` selects by identity; a list stands for any of its values.

    With `against`, each row is set beside the row that differs from it in just those fields, or
    the best of several. The figure is then the row's over that one's, or the inverse if `speedup`.
    """

    goal: str
    figure: str
    rows: Mapping[str, Any]
    against: Mapping[str, Any] = field(default_factory=dict)
    speedup: bool = False
    per: str | None = None  # divides the figure
    combine: str = "each"
    at_least: float | None = None
    at_most: float | None = None

    @staticmethod
    def parse(given: Any) -> Target:
        if not isinstance(given, Mapping) or not {"goal", "figure", "rows"} <= given.keys():
            raise ValueError(f"a target needs the keys goal, figure and rows, got {given!r}")
        for key in given:
            one_of("target key", key, [f.name for f in fields(Target)])
        target = Target(**given)
        one_of("way to combine", target.combine, _COMBINE)
        for selector in (target.rows, target.against):
            if not isinstance(selector, Mapping):
                raise ValueError(f"rows and against must be mappings, got {selector!r}")
            for key in selector:
                one_of("field to select by", key, IDENTITY)
        bounds = [bound for bound in (target.at_least, target.at_most) if bound is not None]
        if len(bounds) != 1 or type(bounds[0]) not in (int, float):
            raise ValueError(f"the target {target.goal!r} needs one number: at_least or at_most")
        if target.speedup and not target.against:
            raise ValueError(f"the target {target.goal!r} is a speedup, so it needs 'against'")
        return target

    def selected(self, rows: Sequence[Row]) -> list[Row]:
        return [row for row in rows if _matches(row, self.rows)]

    def baselines(self, row: Row, rows: Sequence[Row]) -> list[Row]:
        wanted = {key: row.get(key) for key in IDENTITY} | dict(self.against)
        return [other for other in rows if _matches(other, wanted)]

    def verdicts(self, rows: Sequence[Row], planned: Sequence[Row] | None = None) -> list[Verdict]:
        """`planned` are the rows of a whole run: a mean over only some of them is no result."""
        chosen = self.selected(rows)
        values = [self._value(row, rows) for row in chosen]
        if self.combine == "geomean" or not chosen:
            numbers = [value for value in values if value is not None]
            is_whole = len(numbers) == len(self.selected(planned or rows)) > 0
            mean = statistics.geometric_mean(numbers) if is_whole else None
            return [self._verdict(self.goal, mean, chosen)]
        varying = [key for key in IDENTITY if len({row.get(key) for row in chosen}) > 1]
        return [
            self._verdict(": ".join([self.goal, *(str(row[key]) for key in varying)]), value, [row])
            for row, value in zip(chosen, values, strict=True)
        ]

    def _figure(self, row: Row) -> float | None:
        if row["status"] != "ok" or row.get(self.figure) is None:
            return None
        return row[self.figure] / (row[self.per] if self.per else 1)

    def _value(self, row: Row, rows: Sequence[Row]) -> float | None:
        own = self._figure(row)
        if own is None or not self.against:
            return own
        baselines = self.baselines(row, rows)
        others = [f for other in baselines if (f := self._figure(other))]
        # Beating a baseline that was compiling on the clock, or the rest of them, proves nothing.
        spoilt = any(o.get("recompiles") or o["status"] in ("wrong", "failed") for o in baselines)
        if not others or not own or spoilt:
            return None
        return min(others) / own if self.speedup else own / min(others)

    def _verdict(self, goal: str, value: float | None, rows: Sequence[Row]) -> Verdict:
        unit = "x" if self.against else ""
        low = -math.inf if self.at_least is None else self.at_least
        high = math.inf if self.at_most is None else self.at_most
        bound = f"at least {low:g}{unit}" if self.at_most is None else f"at most {high:g}{unit}"
        if faults := [row["status"] for row in rows if row["status"] in ("wrong", "failed")]:
            return Verdict(goal, bound, faults[0], False)
        if value is None:
            return Verdict(goal, bound, "not measured", None)
        shown = (
            f"{value:,.0f}" if value >= 1000 else f"{value:.4g}" if value >= 1 else f"{value:.3g}"
        )
        return Verdict(goal, bound, shown + unit, low <= value <= high)


def _matches(row: Row, selector: Mapping[str, Any]) -> bool:
    return all(
        row.get(key) in (wanted if isinstance(wanted, list) else [wanted])
        for key, wanted in selector.items()
    )
