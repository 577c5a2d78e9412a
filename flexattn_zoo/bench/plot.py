"""A picture of a result file, on one scale: curves over the length if it was swept, or bars."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from flexattn_zoo import figures
from flexattn_zoo.bench import report
from flexattn_zoo.bench.case import Row
from flexattn_zoo.bench.results import Results

COLUMNS = 3

_FIGURES = {
    "total_ms": "Time (ms)",
    "step_ms": "Time of a step on new documents (ms)",
    "plan_ms": "Planning time (ms)",
    "worst_plan_ms": "Planning time of the slowest pack (ms)",
    "host_ms": "Time on the host (ms)",
    "wall_ms": "Wall-clock time (ms)",
    "tflops": "Throughput (TFLOP/s)",
    "forward_tflops": "Forward throughput (TFLOP/s)",
    "backward_tflops": "Backward throughput (TFLOP/s)",
    "matmul_tflops": "Throughput of a matrix product (TFLOP/s)",
    "peak_tflops": "Peak throughput of the hardware (TFLOP/s)",
    "share": "Share of a matrix product's throughput",
    "peak_share": "Share of the hardware's peak throughput",
    "peak_mb": "Peak memory (MB)",
    "predicted_ratio": "Predicted time over measured time",
    "link_gb_s": "Speed of the link (GB/s)",
    "pairs": "Visible pairs",
    "imbalance": "Busiest rank's work over the mean",
    "worst_imbalance": "Busiest rank's work over the mean, in the worst pack",
    "traffic": "Traffic, as a share of an all-gather's",
}
_CONTENDERS = {
    "auto": "flexattn_zoo",
    "sdpa-default": "SDPA",
    "sdpa-dense": "SDPA, dense mask",
    "sdpa-cudnn": "SDPA, cuDNN",
    "sdpa-flash": "SDPA, FlashAttention",
    "te-fused": "TransformerEngine",
    "stock-flex": "Stock FlexAttention",
    "stock-flex-tuned": "Stock FlexAttention, tuned",
}
_PASSES = {"train": "forward and backward", "forward": "forward only", "step": "training step"}
_SETTINGS = {"tokens": "{:,} tokens", "batch": "batch of {}", "shape": "heads {}"}


def draw(results: Results, figure: str | None = None) -> Figure:
    rows = [row for row in results.rows if row["status"] == "ok"]
    if not rows:
        raise ValueError("the file has no measured row to plot")
    figure = figure or report.main_figure(min(rows, key=lambda row: "step_ms" in row))
    report.require_figure(figure, rows)
    rows = [row for row in rows if figure in row]
    # Among attention's contenders, the name tells the ranks already.
    keys = [k for k in report.varying(rows)[:-1] if k != "ranks" or results.kind != "attention"]
    keys = list(dict.fromkeys(["case", *keys]))
    shared = [k for k in ("tokens", "batch", "shape", "dtype", "passes") if k not in keys]
    caption = f"{_words(rows[0], shared)}. {report.describe(results.environment)}".lstrip(". ")
    sweeps = _grouped(rows, [key for key in keys if key != "tokens"])
    if all(len({row["tokens"] for row in own}) > 1 for own in sweeps.values()):
        return _curves(sweeps, figure, caption)
    return _bars(_grouped(rows, keys), figure, caption)


def _words(row: Row, keys: Sequence[str]) -> str:
    def say(key: str) -> str:
        if key == "ranks":
            return f"{row[key]} rank" + "s" * (row[key] != 1)
        if key == "passes":
            return _PASSES.get(row[key]) or row[key]
        return _SETTINGS.get(key, "{}").format(row[key])

    return ", ".join(say(key) for key in keys if row.get(key) is not None)


def _axis(figure: str) -> str:
    words = figure.replace("_ms", " time (ms)").replace("_", " ")
    return _FIGURES.get(figure, words.capitalize())


def _name(row: Row) -> str:
    name: str = row["contender"]
    return _CONTENDERS.get(name) or name.replace("/", ", ")


def _grouped(rows: Sequence[Row], keys: Sequence[str]) -> dict[str, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[_words(row, keys)].append(row)
    return groups


def _contenders(groups: dict[str, list[Row]]) -> list[str]:
    return list(dict.fromkeys(_name(row) for rows in groups.values() for row in rows))


def _colour(number: int) -> str:
    return figures.COLOURS[number % len(figures.COLOURS)]


def _error(row: Row, figure: str) -> float:
    return row.get(figure.removesuffix("_ms") + "_spread_ms", 0) / 2


def _bars(groups: dict[str, list[Row]], figure: str, caption: str) -> Figure:
    contenders = _contenders(groups)

    def entry(name: str, row: Row) -> figures.Entry:
        value, error = row[figure], _error(row, figure)
        spread = (value - error, value + error) if error else ()
        colour = _colour(contenders.index(_name(row)))
        return figures.Entry(name, value, report.number(value), spread, colour)

    if len(contenders) == 1:
        entries = [entry(title, row) for title, rows in groups.items() for row in rows]
        panels = [figures.Panel(contenders[0], entries)]
    else:
        panels = [
            figures.Panel(title, [entry(_name(row), row) for row in rows])
            for title, rows in groups.items()
        ]
    return figures.rows(panels, caption, 5.0, shared_axis=_axis(figure))


def _curves(groups: dict[str, list[Row]], figure: str, caption: str) -> Figure:
    contenders, every = _contenders(groups), [row for rows in groups.values() for row in rows]
    across, down = min(len(groups), COLUMNS), -(-len(groups) // COLUMNS)
    width, in_legend = (figures.COLUMN, 1) if across == 1 else (figures.PAGE, 3)
    height = 2.3 * down + 0.16 * -(-len(contenders) // in_legend)
    lengths, first = sorted({row["tokens"] for row in every}), None
    curves: dict[str, Any] = {}
    lengths = lengths[:: -(-len(lengths) // 4)]
    with figures.styled(width, height, caption) as picture:
        for place, (title, rows) in enumerate(groups.items()):
            axes = picture.add_subplot(down, across, place + 1, sharex=first, sharey=first)
            first = first or axes
            for n, name in enumerate(contenders):
                if own := sorted((r for r in rows if _name(r) == name), key=lambda r: r["tokens"]):
                    curves[name] = axes.errorbar(
                        [row["tokens"] for row in own],
                        [row[figure] for row in own],
                        [_error(row, figure) for row in own],
                        color=_colour(n),
                        marker=figures.MARKERS[n % len(figures.MARKERS)],
                        label=name,
                    )
            axes.set_xscale("log", base=2)
            axes.set_xticks(lengths, [f"{n:,}" for n in lengths], rotation=30, ha="right")
            figures.scale(axes, "y", [row[figure] for row in every])
            axes.set(xlabel="Tokens", title=figures.wrapped(title, 80 // max(across, 2)))
            if place % across == 0:
                axes.set_ylabel(figures.wrapped(_axis(figure), 28))
        if axes.get_yscale() == "linear":
            axes.set_ylim(bottom=0)
        picture.legend(curves.values(), curves, loc="outside upper center", ncols=in_legend)
    return picture
