"""The style of figures of results, and the layout that they share: a labelled row for each value.

Sizes are those in print, so a figure goes into a paper unscaled.
"""

from __future__ import annotations

import contextlib
import itertools
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import matplotlib
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLUMN, PAGE = 3.3, 6.8  # inches: one column of two, and both
# Okabe and Ito's, which differ under each kind of colour blindness. Nothing rests on colour alone.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
MARKERS = "osD^vPX<>"
GREY = "#999999"
LINEAR_UP_TO = 30  # the ratio of the largest value to the least; beyond it, axes are logarithmic

_LINE = 0.125  # inches
_LETTERS = 15  # to an inch
_STYLE: dict[Any, Any] = {
    **dict.fromkeys(["font.size", "axes.titlesize"], 8),
    **dict.fromkeys(["xtick.labelsize", "ytick.labelsize", "legend.fontsize"], 7),
    **dict.fromkeys(["axes.linewidth", "xtick.major.width", "ytick.major.width"], 0.6),
    **dict.fromkeys(["axes.spines.top", "axes.spines.right", "legend.frameon"], False),
    **dict.fromkeys(["text.parse_math", "text.usetex"], False),  # names are the user's
    "axes.titlelocation": "left",
    "axes.titlepad": 3,
    "axes.axisbelow": True,
    "grid.color": "#e4e4e4",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "savefig.dpi": 300,
}


class Entry(NamedTuple):
    name: str
    value: float | None = None
    text: str = ""
    spread: Sequence[float] = ()  # a line joins these, with a tick at each
    colour: str = COLOURS[0]


class Panel(NamedTuple):
    title: str
    entries: Sequence[Entry]
    from_zero: bool = True  # bars; or else dots, on an axis that shows small differences


@contextlib.contextmanager
def styled(width: float, height: float, caption: str) -> Iterator[Figure]:
    """A new figure, with `caption` beneath it."""
    caption = wrapped(caption, int(width * (_LETTERS + 2)))
    with matplotlib.rc_context(_STYLE):
        figure = Figure((width, height + _LINE * _lines(caption)), layout="constrained")
        figure.supxlabel(caption, fontsize=6.5, color="#444444")
        yield figure


def save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context(_STYLE):  # ticks are made only now
        figure.savefig(path)


def wrapped(text: str, letters: int) -> str:
    return textwrap.fill(" ".join(text.split()), letters, break_on_hyphens=False)


def _lines(text: str) -> int:
    return text.count("\n") + 1


def scale(axes: Axes, which: Literal["x", "y"], values: Sequence[float]) -> bool:
    """Give the axis "x" or "y" plain numbers, and a logarithmic scale if `values` need one."""
    axis = getattr(axes, f"{which}axis")
    is_log = 0 < min(values, default=0) < max(values, default=0) / LINEAR_UP_TO
    if is_log:
        axes.set(**{f"{which}scale": "log"})
        axis.set_major_locator(ticker.LogLocator(numticks=4))
        axis.set_minor_formatter(ticker.NullFormatter())
    else:
        axis.set_major_locator(ticker.MaxNLocator(3, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(lambda x, _: f"{x:,.0f}" if x >= 1e3 else f"{x:g}")
    axes.grid(axis=which)
    return is_log


def rows(
    panels: Sequence[Panel], caption: str, width: float = COLUMN, shared_axis: str | None = None
) -> Figure:
    """Panels above each other, all on one scale if that is named by `shared_axis`."""
    titles = [wrapped(panel.title, int((width - 1.5) * _LETTERS)) for panel in panels]
    names = [_names(panel, int(width * 8)) for panel in panels]
    heights = [_LINE * _edges(own)[-1] for own in names]
    height = sum(heights) + _LINE * sum(map(_lines, titles))
    height += 0.12 * len(panels) + 0.45 if shared_axis else 0.3 * len(panels) + 0.1
    with styled(width, height, caption) as figure:
        grid = figure.subplots(
            len(panels), sharex=bool(shared_axis), squeeze=False, height_ratios=heights
        )
        figure.get_layout_engine().set(hspace=0)  # type: ignore[union-attr, call-arg]
        for axes, panel, title, own in zip(grid.flat, panels, titles, names, strict=True):
            _draw(axes, panel, title, own, panels if shared_axis else [panel])
        if shared_axis:
            axes.set_xlabel(shared_axis + ", log scale" * (axes.get_xscale() == "log"))
    return figure


def side_by_side(panels: Sequence[Panel], caption: str) -> Figure:
    """Panels with the same names, in one row across the page."""
    names = _names(panels[0], 26)
    titles = [wrapped(panel.title, 64 // len(panels)) for panel in panels]
    with styled(PAGE, _LINE * (_edges(names)[-1] + max(map(_lines, titles))) + 0.4, caption) as fig:
        grid = fig.subplots(1, len(panels), sharey=True, squeeze=False)
        for axes, panel, title in zip(grid.flat, panels, titles, strict=True):
            _draw(axes, panel, title, names, [panel])
    return fig


def _names(panel: Panel, letters: int) -> list[str]:
    return [wrapped(entry.name, letters) for entry in panel.entries]


def _edges(names: Sequence[str]) -> list[float]:
    """Of the rows, in lines of text."""
    edges = [0.0]
    for name in names:
        edges.append(edges[-1] + _lines(name) + 0.4)
    return edges


def _draw(
    axes: Axes, panel: Panel, title: str, names: Sequence[str], same_scale: Sequence[Panel]
) -> None:
    edges = _edges(names)
    places = [(a + b) / 2 for a, b in itertools.pairwise(edges)]
    values = [e.value for p in same_scale for e in p.entries if e.value is not None]
    has_bars = not scale(axes, "x", values) and panel.from_zero
    for place, entry in zip(places, panel.entries, strict=True):
        if entry.value is not None and has_bars:
            axes.barh(place, entry.value, 0.9, color=entry.colour)
        elif entry.value is not None:
            axes.plot(entry.value, place, "o", color=entry.colour, markersize=5)
        if len(entry.spread) > 1:
            axes.plot(entry.spread, [place] * len(entry.spread), "k|-", linewidth=0.6, mew=0.6)
        # In a column of their own, where no mark can cover them.
        beside: dict[str, Any] = {"xycoords": ("axes fraction", "data"), "va": "center_baseline"}
        axes.annotate(
            entry.text, (1, place), (3, 0), textcoords="offset points", fontsize=7, **beside
        )
    axes.set_yticks(places, names)
    axes.set(ylim=(edges[-1], 0), title=title, xmargin=0.06 if has_bars else 0.12)
    axes.tick_params(axis="y", length=0)
    axes.grid(not has_bars, axis="y")
