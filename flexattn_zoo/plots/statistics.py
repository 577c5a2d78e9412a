"""Draw what `fz.observe` collected."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from flexattn_zoo.observing import Statistics
from flexattn_zoo.planning.context import whole_number
from flexattn_zoo.plots.matrix import BLUE, caption, colorbar, colormap, mark_tokens, side

UNITS = {"entropy": "entropy (nats)", "distance": "mean distance (tokens)", "sink": "sink's weight"}
NEEDS = {"map": "bins=64", "weights": "rows=[...]"}
MOST_LABELS = 16


def draw(
    ax: Axes, subject: Statistics | Sequence[Statistics], view: str | None, **given: Any
) -> None:
    calls = [subject] if isinstance(subject, Statistics) else list(subject)
    first, is_one = calls[0], isinstance(subject, Statistics)
    view = view or ("entropy" if not is_one else "received" if first.map is None else "map")
    figures = [*UNITS, *first.mass]
    if view not in (views := [*figures, "received", *NEEDS]):
        raise ValueError(f"statistics have the views {', '.join(views)}; got {view!r}")
    if not (is_one or view in figures):
        raise ValueError(f"the view {view!r} shows one call; choose it, as in fz.plot(found[0])")
    is_by_query = is_one and first.entropy.ndim == 3
    takes = ("row", "head") if view not in figures else ("row",) if is_by_query else ()
    for name in given.keys() - takes:
        raise ValueError(f"this view of statistics, {view!r}, is drawn without {name}")
    row = whole_number("row", given.get("row", 0), 0, len(first.received) - 1)
    if view not in figures:
        _draw_keys(ax, first, view, row, given.get("head"))
    elif is_by_query:
        _draw_queries(ax, first, view, row)
    else:
        _draw_layers(ax, calls, view)
    ax.tick_params(labelsize="small")


def _figure(call: Statistics, view: str) -> Tensor:
    found = call.mass[view] if view in call.mass else getattr(call, view)
    if found is None:
        raise ValueError(f"{call!r} has no distance, since its queries were given no q_offset")
    return found.cpu()


def _pixels(ax: Axes, x: Tensor) -> Sequence[Tensor]:
    """The columns of each one. Given a count, `tensor_split` would put all wider parts first."""
    count = min(x.shape[1], side(ax))
    return x.tensor_split([n * x.shape[1] // count for n in range(1, count)], 1)


def _heat(ax: Axes, values: Any, view: str, extent: Sequence[float]) -> None:
    style: dict[str, Any] = {"aspect": "auto", "interpolation": "nearest", "vmin": 0}
    drawn = ax.imshow(np.ma.masked_invalid(values), colormap("viridis"), extent=extent, **style)  # type: ignore[arg-type]
    colorbar(ax, drawn, UNITS.get(view, f"mass on {view}"))


def _draw_layers(ax: Axes, calls: Sequence[Statistics], view: str) -> None:
    low, high = min(c.heads.start for c in calls), max(c.heads.stop for c in calls)
    values = np.full((len(calls), high - low), np.nan)
    for line, call in zip(values, calls, strict=True):
        x = _figure(call, view)
        line[call.heads.start - low : call.heads.stop - low] = (
            x.nanmean((0, 2)) if x.ndim > 1 else x
        )
    _heat(ax, values, view, (low - 0.5, high - 0.5, len(calls) - 0.5, -0.5))
    # Of each name, only the words that differ.
    words = [call.layer.split(".") for call in calls]
    start = len(os.path.commonprefix(words))  # noqa: RUF071
    end = len(os.path.commonprefix([w[start:][::-1] for w in words]))  # noqa: RUF071
    names = [".".join(w[start : len(w) - end]) for w in words]
    marked = range(0, len(calls), -(-len(calls) // MOST_LABELS))
    ax.set_yticks(marked, [names[n] or str(n) for n in marked])
    ax.set(xlabel="head", ylabel="layer" if all(names) else "call")
    ax.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    caption(ax, calls[0].layer if not any(names) else "", "the mean over the queries")


def _draw_queries(ax: Axes, call: Statistics, view: str, row: int) -> None:
    parts = _pixels(ax, _figure(call, view)[row])
    extent = -0.5, call.q_len - 0.5, call.heads.stop - 0.5, call.heads.start - 0.5
    _heat(ax, torch.stack([part.nanmean(1) for part in parts], 1).numpy(), view, extent)
    ax.set(xlabel="query", ylabel="head")
    mark_tokens(ax.xaxis, call.q_len)
    ax.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    caption(ax, call.layer, f"row {row}")


def _draw_keys(ax: Axes, call: Statistics, view: str, row: int, head: Any) -> None:
    if (found := getattr(call, view)) is None:
        raise ValueError(f"the view {view!r} needs fz.observe(model, {NEEDS[view]})")
    heads = call.heads if head is None else head if isinstance(head, Sequence) else [head]
    if not heads:
        raise ValueError("head is an empty list; choose at least one")
    places = [whole_number("head", h, call.heads[0], call.heads[-1]) - call.heads[0] for h in heads]
    values, keys = found[row, places].mean(0).cpu(), call.received.shape[2]
    if view == "received":
        ax.plot(np.ma.masked_less_equal(values.numpy(), 0), color=BLUE, linewidth=0.8)
        if (top := values.nan_to_num().max()) > 0:
            ax.plot(values.nan_to_num().argmax(), top, "o", color=BLUE, markersize=4)
            ax.set_yscale("log")
        ax.set_ylabel("weight received from all queries")
    else:
        if view == "weights":  # a pixel holds the largest of its keys
            values = torch.stack([part.amax(1) for part in _pixels(ax, values)], 1)
            marked = range(0, len(values), -(-len(values) // MOST_LABELS))
        shown = np.ma.masked_less_equal(values.nan_to_num().numpy(), 0)
        drawn = ax.imshow(
            shown,
            colormap("magma_r", first=0.06),
            LogNorm(np.clip(shown.min(), 1e-4, 0.1) if shown.count() else 1e-4, 1),
            extent=(-0.5, keys - 0.5, (call.q_len if view == "map" else len(shown)) - 0.5, -0.5),
            aspect="auto",
            interpolation="nearest",
        )
        colorbar(ax, drawn, "weight on a bin of keys" if view == "map" else "attention weight")
        ax.set_ylabel("query")
        ax.spines[:].set(color="#b0b0b0", position=("outward", 0.7))
        if view == "map":
            mark_tokens(ax.yaxis, call.q_len)
        else:
            ax.set_yticks(marked, [f"{call.rows[n]:,}" for n in marked])
    ax.set_xlabel("key")
    mark_tokens(ax.xaxis, keys)
    caption(
        ax, call.layer, f"head {heads[0]}" if len(heads) == 1 else f"mean of {len(heads)} heads"
    )
