"""Results, targets and comparisons as plain tables of text, for a terminal or a page."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from flexattn_zoo.bench.case import IDENTITY, INPUTS, Row
from flexattn_zoo.bench.results import Results
from flexattn_zoo.bench.targets import Verdict

# Each match ends with a character that could be markup there. GitHub also has math and bare links.
_MARKUP = re.compile(
    r"""[\\`*\[|~$] | &(?=\#?\w+;) | (?<![^\W_])_ | _(?![^\W_]) | :(?=//) | (?<=www)\.
    | ^[\#>] | ^[-+](?=[ -]) | ^\d+[.)](?=\ |$)""",
    re.VERBOSE,
)


class Sheet(NamedTuple):
    headings: list[str]
    lines: list[list[str]]
    notes: list[str]


def as_markdown(text: str) -> str:
    """One line that shows as `text`, whoever wrote that."""
    line = _MARKUP.sub(lambda found: f"{found[0][:-1]}\\{found[0][-1]}", " ".join(text.split()))
    return line.replace("<", "&lt;")


def markdown(sheet: Sheet) -> str:
    headings, *rows = (map(as_markdown, line) for line in (sheet.headings, *sheet.lines))
    table = [f"| {' | '.join(line)} |" for line in (headings, ["---"] * len(sheet.headings), *rows)]
    notes = [f"- {as_markdown(note)}" for note in sheet.notes]
    return "\n".join([*table, "", *notes] if notes else table)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def time_of(row: Row, name: str) -> str:
    median, spread = row[f"{name}_ms"], row.get(f"{name}_spread_ms")
    return number(median) + ("" if spread is None else f" ±{spread / median / 2:.0%}")


def _field(key: str, form: Callable[[Any], str] = number) -> Callable[[Row], str]:
    return lambda row: form(row[key])


def _kernel(row: Row) -> str:
    name = row["kernel"].removeprefix("aten::").removeprefix("void ").lstrip("_")
    name = name.replace("scaled_dot_product", "sdpa").partition("<")[0][:40]
    name += " (tuned)" * bool(row.get("tuned"))
    return f"{row['backend']}: {name}" if "backend" in row else name


def _is_layer(row: Row) -> bool:
    return "compiler" in row


# A row that lacks a figure leaves its cell empty, and a column of empty cells is left out.
_COLUMNS: dict[str, Callable[[Row], str]] = {
    "compile s": lambda row: number(row["compile_ms"] / 1e3) if row["compile_ms"] else "",
    "plan ms": lambda row: time_of(row, "plan"),
    "slowest pack ms": _field("worst_plan_ms"),
    "forward ms": lambda row: time_of(row, "forward"),
    "backward ms": lambda row: time_of(row, "backward"),
    "wall ms": lambda row: time_of(row, "wall"),
    "step ms": lambda row: "" if "tflops" in row else time_of(row, "total"),
    "fresh step ms": lambda row: time_of(row, "step"),
    "predicted / measured": _field("predicted_ratio", "{:.2f}".format),
    "host ms": lambda row: time_of(row, "host"),
    "launches skipped": _field("skipped_launches"),
    "waits": _field("waits"),
    "TFLOP/s": _field("tflops"),
    "of peak": _field("peak_share", "{:.0%}".format),
    "of matmul": lambda row: "" if "peak_share" in row else f"{row['share']:.0%}",
    "peak MB": _field("peak_mb"),
    "cache MB": _field("cache_mb"),
    "imbalance": _field("imbalance", "{:.3f}".format),
    "worst": _field("worst_imbalance", "{:.3f}".format),
    "traffic": _field("traffic", "{:.3f}".format),
    "kernel": _kernel,
    "graphs": lambda row: str(row["graphs"]) if _is_layer(row) else "",
    "error": lambda row: f"{row['error']:.0e}" if _is_layer(row) else "",
}


def _cell(column: Callable[[Row], str], row: Row) -> str:
    try:
        return column(row) if row["status"] == "ok" else ""
    except KeyError:
        return ""


def _text(value: Any) -> str:
    return "" if value is None else f"{value:,}" if type(value) is int else str(value)


def varying(rows: Sequence[Row]) -> list[str]:
    """The fields that tell these rows apart."""
    differing = [key for key in IDENTITY[:-1] if len({row.get(key) for row in rows}) > 1]
    return [*differing, "contender"]


def label(row: Row, keys: Iterable[str]) -> str:
    return ", ".join(_text(row.get(key)) for key in keys)


def describe(environment: Mapping[str, Any]) -> str:
    known = {key: environment.get(key, "?") for key in ("hardware", "torch", "threads")}
    parts = [known["hardware"]]
    if environment.get("device") == "cpu":
        parts.append(f"{known['threads']} thread" + "s" * (known["threads"] != 1))
    if environment.get("processes", 1) > 1:
        parts[-1] += f" in each of {environment['processes']} processes"
    return ", ".join(filter(None, [*parts, f"torch {known['torch']}", environment.get("date")]))


def rows_sheet(rows: Sequence[Row]) -> Sheet:
    keys = varying(rows)
    columns = {h: c for h, c in _COLUMNS.items() if any(_cell(c, row) for row in rows)}
    lines, notes = [], []
    reasons: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in rows:
        figures = [_cell(column, row) for column in columns.values()] or [""]
        if row["status"] != "ok":
            figures[0] = row["status"]
            why = f"{row['status']}: {row.get('reason')}"
            reasons[row["contender"], why].append(row)
        elif row.get("recompiles"):
            notes.append(f"{label(row, keys)}: compiled {row['recompiles']} more while timed")
        lines.append([*(_text(row.get(key)) for key in keys), *figures])
    for (contender, why), affected in reasons.items():
        others = [row for row in rows if row["contender"] == contender and row not in affected]
        notes.append(f"{contender}{_where(affected, others, keys[:-1])} {why}")
    shared = [k for k in IDENTITY if k not in keys and rows and k in rows[0]]
    shared += [k for k in ("variant", "experts", "compiler") if rows and _is_layer(rows[0])]
    common = ", ".join(f"{key} {_text(rows[0][key])}" for key in shared)
    return Sheet(
        [*keys, *(columns or ["status"])], lines, [f"Every row: {common}"] * bool(shared) + notes
    )


def _where(affected: Sequence[Row], others: Sequence[Row], keys: Sequence[str]) -> str:
    """Name the affected rows by one field, if one tells them from the others."""
    for chosen in (*([key] for key in keys), keys):
        names = dict.fromkeys(label(row, chosen) for row in affected)
        if not any(label(row, chosen) in names for row in others):
            break
    return f" on {'; '.join(names)}" if others else ""


def targets_sheet(verdicts: Iterable[Verdict]) -> Sheet:
    words = {True: "yes", False: "NO", None: "-"}
    lines = [[v.goal, v.bound, v.measured, words[v.met]] for v in verdicts]
    return Sheet(["figure", "target", "measured", "met"], lines, [])


def main_figure(row: Row) -> str:
    """What a plot or a comparison shows unless told otherwise."""
    return next((f for f in ("step_ms", "total_ms", "host_ms", "imbalance") if f in row), "plan_ms")


def require_figure(figure: str, rows: Sequence[Row]) -> None:
    numeric = {k for row in rows for k, v in row.items() if type(v) in (int, float)}
    if figure not in (known := numeric - {*IDENTITY, *INPUTS}):
        raise ValueError(f"no row has the figure {figure!r}; there are {', '.join(sorted(known))}")


def comparison(before: Results, after: Results, figure: str | None = None) -> Sheet:
    """Rows with the same inputs, side by side. A change within the spreads is called noise."""
    old, new = (
        {tuple(map(row.get, (*IDENTITY, *INPUTS))): row for row in results.rows}
        for results in (before, after)
    )
    if before.kind != after.kind or not old.keys() & new.keys():
        raise ValueError("the two files have no row with the same case, inputs and contender")
    rows = list((old | new).values())
    if figure is not None:
        require_figure(figure, [*old.values(), *new.values()])
    keys, lines = varying(rows), []
    for key, row in (old | new).items():
        pair = [old.get(key), new.get(key)]
        name = figure or main_figure(next((r for r in pair if r and r["status"] == "ok"), row))
        values = [r.get(name) if r and r["status"] == "ok" else None for r in pair]
        cells = map(_side, pair, values)
        change = ["", ""]
        if values[0] and values[1] is not None:
            change = [f"{values[1] / values[0]:.2f}x", _verdict(name, *pair)]  # type: ignore[arg-type]
        shown = name if any(v is not None for v in values) else ""
        lines.append([*(_text(row.get(k)) for k in keys), shown, *cells, *change])
    notes = [
        f"{key} differs: {before.environment.get(key)}, then {after.environment.get(key)}"
        for key in before.environment | after.environment
        if key != "date" and before.environment.get(key) != after.environment.get(key)
    ]
    return Sheet([*keys, "figure", "before", "after", "after / before", ""], lines, notes)


def _side(row: Row | None, value: float | None) -> str:
    if row is None or row["status"] != "ok":
        return row["status"] if row else "absent"
    return "" if value is None else number(value)


def _verdict(figure: str, before: Row, after: Row) -> str:
    spread = figure.removesuffix("_ms") + "_spread_ms"
    if spread not in before or spread not in after:
        return ""
    change = after[figure] - before[figure]
    if abs(change) <= before[spread] + after[spread]:
        return "within noise"
    return "slower" if change > 0 else "faster"
