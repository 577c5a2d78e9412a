"""Saved results as measures by variant, from which both the table and the figure are made."""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from flexattn_zoo.bench import report
from flexattn_zoo.comparing.results import Comparison, load

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Measure(NamedTuple):
    title: str
    samples: list[list[float]]  # for each variant; none where it was not measured
    form: Callable[[float], str] = report.number
    is_quality: bool = False  # its samples are seeds, and small differences matter

    def centre(self, n: int) -> float | None:
        average = statistics.fmean if self.is_quality else statistics.median
        return average(self.samples[n]) if self.samples[n] else None

    def text(self, n: int) -> str:
        return "" if (centre := self.centre(n)) is None else self.form(centre)

    def cell(self, n: int, has_baseline: bool) -> str:
        centre, own, text = self.centre(n), self.samples[n], self.text(n)
        if centre and len(own) > 1:
            ends = f" ({self.form(min(own))} to {self.form(max(own))})"
            text += ends if self.is_quality else f" ±{(max(own) - min(own)) / 2 / centre:.0%}"
        if has_baseline and n and centre and (base := self.centre(0)):
            ratio = centre / base
            is_near = self.is_quality and ratio < 2
            text += f" ({ratio - 1:+z.1%})" if is_near else f" ({ratio:.2f}x)"
        return text


class Summary(NamedTuple):
    names: list[str]
    measures: list[Measure]
    caption: str
    notes: list[str]
    has_baseline: bool = False  # in the first row

    def sheet(self) -> report.Sheet:
        lines = [
            [name, *(measure.cell(n, self.has_baseline) for measure in self.measures)]
            for n, name in enumerate(self.names)
        ]
        return report.Sheet(["Variant", *(m.title for m in self.measures)], lines, self.notes)

    def figure(self, wide: bool = False) -> Figure:
        from flexattn_zoo import figures

        def entry(measure: Measure, n: int) -> figures.Entry:
            colour = figures.GREY if self.has_baseline and not n else figures.COLOURS[0]
            text, spread = measure.text(n) or "none", sorted(measure.samples[n])
            return figures.Entry(self.names[n], measure.centre(n), text, spread, colour)

        panels = [
            figures.Panel(m.title, [entry(m, n) for n in range(len(self.names))], not m.is_quality)
            for m in self.measures
        ]
        if not panels:
            raise ValueError("there is no measured row to plot")
        return (figures.side_by_side if wide else figures.rows)(panels, self.caption)


def of_files(paths: Sequence[Path]) -> Summary:
    files = {path: load(path) for path in paths}
    runs = {path: content for path, content in files.items() if isinstance(content, dict)}
    if len(files) > 1 and len(runs) < len(files):
        raise ValueError("give one file from `compare --json`, or any number of training runs")
    try:
        first = files[paths[0]]
        return of_comparison(first) if isinstance(first, Comparison) else of_runs(runs)
    except (KeyError, TypeError, AttributeError) as error:
        names = ", ".join(map(str, paths))
        raise ValueError(f"an entry is missing or of the wrong type in {names}: {error}") from None


def _measured(*measures: Measure) -> list[Measure]:
    return [measure for measure in measures if any(measure.samples)]


def of_comparison(results: Comparison) -> Summary:
    rows, s = results.rows, results.settings

    def samples(key: str, unit: float = 1) -> list[list[float]]:
        found: list[Any] = [row.get(key, []) if row["status"] == "ok" else [] for row in rows]
        return [[x / unit for x in (own if isinstance(own, list) else [own])] for own in found]

    measures = _measured(
        Measure("Perplexity", samples("perplexity"), "{:,.2f}".format, is_quality=True),
        Measure("Prefill (tokens/s)", samples("prefill_tokens_per_second")),
        Measure("Decoding (tokens/s)", samples("decode_tokens_per_second")),
        Measure("KV cache (MB)", samples("cache_bytes", 1e6)),
    )
    rounds = max(map(len, samples("decode_tokens_per_second")), default=0)
    caption = (
        f"{Path(s['model']).name} in {s['dtype']} on {s['text']}, context of {s['context']:,} "
        f"tokens, batch of {s['batch']}. {report.describe(results.environment)}."
    )
    caption += " Each tick is a round of timing." * (rounds > 1)
    notes = [
        f"Perplexity: {s['scored_tokens']:,} of the text's {s['text_tokens']:,} tokens, in "
        f"{_count(s['windows'], 'window')} of {s['context']:,} with a stride of {s['stride']:,}.",
        f"KV cache: after {s['context']:,} tokens. The model's own attention is {s['baseline']}.",
    ]
    if rounds:
        notes.append(
            f"Speed: a prompt of {s['context'] - s['decoded_tokens']:,} tokens, then "
            f"{s['decoded_tokens']:,} singly; the median of {_count(rounds, 'round')}"
            + ", ± half the range" * (rounds > 1)
            + "."
        )
    for row in rows:
        fault = [] if row["status"] == "ok" else [f"{row['status']}: {row['reason']}"]
        notes += [f"{row['name']}: {note}" for note in (*row["notes"], *fault)]
    notes += ["The comparison was not finished."] * (not results.complete)
    names = [row["name"] + " (untrained)" * bool(row["untrained"]) for row in rows]
    return Summary(names, measures, caption, notes, has_baseline=True)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def of_runs(runs: Mapping[Path, Mapping[str, Any]]) -> Summary:
    """Runs that differ in nothing but the seed share a row."""
    for path, run in runs.items():
        if missing := [key for key in ("variant", "seed", "held_out_loss") if key not in run]:
            raise ValueError(f"{path} has no {missing[-1]}; train again with today's --report")
        if not math.isfinite(run["held_out_loss"]):
            raise ValueError(f"the run in {path} diverged: its loss is {run['held_out_loss']}")
    settings = [dict(run.get("settings", {})) for run in runs.values()]
    by_data = {own.pop("data", None): path for path, own in zip(runs, settings, strict=True)}
    if len(by_data) > 1:
        a, b, *_ = by_data.values()
        raise ValueError(
            f"{a} and {b} were scored on different data, so their losses do not compare"
        )
    keys = list(dict.fromkeys(key for own in settings for key in own))
    differing = [key for key in keys if any(s.get(key) != settings[0].get(key) for s in settings)]

    def words(own: Mapping[str, Any], keys: Sequence[str]) -> list[str]:
        return [f"{key.replace('_', ' ')} {own[key]}" for key in keys if key in own]

    groups: dict[str, dict[Any, Path]] = defaultdict(dict)
    for (path, run), own in zip(runs.items(), settings, strict=True):
        name = ", ".join([run["variant"], *words(own, differing)])
        if (other := groups[name].setdefault(run["seed"], path)) != path:
            raise ValueError(
                f"{other} and {path} are both {name} with seed {run['seed']}; keep one"
            )
    rows = [[runs[path] for path in seeds.values()] for seeds in groups.values()]
    losses = [[run["held_out_loss"] for run in row] for row in rows]
    speeds = [[speed for run in row for speed in _speed(run)] for row in rows]
    measures = _measured(
        Measure("Held-out loss (nats)", losses, "{:.3f}".format, is_quality=True),
        Measure("Training (tokens/s)", speeds),
    )
    shared = ", ".join(words(settings[0], [key for key in keys if key not in differing]))
    caption = "Mean loss and median speed; each tick is a seed." * any(len(r) > 1 for r in rows)
    caption += f" All runs: {shared}." * bool(shared)
    notes = [f"{name}: seeds {', '.join(map(str, seeds))}" for name, seeds in groups.items()]
    return Summary(list(groups), measures, caption.strip(), notes)


def _speed(run: Mapping[str, Any]) -> list[float]:
    """The first step compiles."""
    speeds = [step["tokens_per_second"] for step in run.get("steps", ())[1:]]
    return [statistics.median(speeds)] if speeds else []
