"""Draw a scene on matplotlib axes."""

from __future__ import annotations

import textwrap
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, ListedColormap, LogNorm, Normalize, to_rgb
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from flexattn_zoo.planning.tiles import TILE
from flexattn_zoo.plots import captions
from flexattn_zoo.plots.lists import Listed
from flexattn_zoo.plots.scene import Scene, tiles_of

BLUE, ORANGE, HIDDEN = "#1f5fa8", "#f2a23a", "#ffffff"
UNSCORED = "#b0b0b0"
MOST_PIXELS = 1024
MOST_GRID_LINES = 48
FAINTEST = 0.3  # of a pixel that holds any work, so that a thin window shows at any length


def draw_mask(ax: Axes, scene: Scene) -> None:
    shares = scene.visibility(*pixels(ax, scene))
    colors = LinearSegmentedColormap.from_list("mask", [HIDDEN, BLUE])
    image(ax, scene, emphasised(shares), in_tiles=not scene.is_exact, cmap=colors, vmin=0, vmax=1)
    caption(ax, scene.text, captions.mask(scene, shares))


def draw_tiles(ax: Axes, scene: Scene) -> None:
    partial, full = scene.tile_shares(side(ax), side(ax))
    work = (partial + full)[..., None]
    mixed = partial[..., None] * to_rgb(ORANGE) + full[..., None] * to_rgb(BLUE)
    rgb = 1 - emphasised(work) * (1 - mixed / np.where(work > 0, work, 1))
    image(ax, scene, rgb.clip(0, 1), in_tiles=True)
    rows, columns = tiles_of(scene.queries), tiles_of(scene.keys)  # type: ignore[arg-type]
    if max(len(rows), len(columns)) <= MOST_GRID_LINES:
        style: dict[str, Any] = {"color": "#d9d9d9", "linewidth": 0.5}
        for row in rows[1:]:
            ax.axhline(scene.offset + row * TILE - 0.5, **style)
        for column in columns[1:]:
            ax.axvline(column * TILE - 0.5, **style)
    kinds = (("full", BLUE), ("partial", ORANGE), ("empty", HIDDEN))
    patches = [Patch(facecolor=color, edgecolor="gray", label=name) for name, color in kinds]
    ax.legend(handles=patches, loc="upper right", fontsize="x-small", handlelength=1)
    caption(ax, scene.text, captions.tiles(scene))


def draw_score(ax: Axes, scene: Scene, score: float) -> None:
    if scene.program.score is not None and not scene.score_reads_positions:
        _draw_curve(ax, scene)
        return
    added = scene.change(score, *pixels(ax, scene))
    finite = added[np.isfinite(added)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    norm = Normalize(low, high) if low < high else Normalize(low - 1, high + 1)
    # A score of -inf hides its key as a mask would.
    drawn = image(ax, scene, np.ma.masked_invalid(added), cmap=colormap("viridis"), norm=norm)
    colorbar(ax, drawn, "added to the score")
    caption(ax, scene.text, captions.score(scene, score))


def _draw_curve(ax: Axes, scene: Scene) -> None:
    """Over the narrowest of a few spans in which the change bends."""
    for span in (5, 20, 100, 500, 5):
        scores = torch.linspace(-span, span, 201, dtype=torch.float64)
        changed = scene.curve(scores)
        line = np.linspace(changed[0], changed[-1], len(changed))
        if not np.abs(changed - line).max() <= 0.08 * np.ptp(changed):
            break
    ax.plot(scores, scores, color="gray", linestyle=":", label="unchanged")
    ax.plot(scores, changed, color=BLUE, label="changed")
    ax.set(xlabel="score", ylabel="new score", box_aspect=1)
    ax.legend(fontsize="x-small")
    caption(ax, scene.text, captions.curve(scene))


def draw_weights(ax: Axes, scenes: list[Scene]) -> None:
    size = pixels(ax, scenes[0])
    weights = np.mean([scene.weights(*size) for scene in scenes], 0)
    shown = np.ma.masked_less_equal(weights, 0)
    least = max(shown.min(), 1e-4) if shown.count() else 1e-4
    norm = LogNorm(min(least, 0.1), 1)
    drawn = image(ax, scenes[0], shown, cmap=colormap("magma_r", first=0.06), norm=norm)
    colorbar(ax, drawn, "attention weight")
    caption(ax, scenes[0].text, captions.weights([scene.head for scene in scenes]))


def draw_lists(ax: Axes, lists: Listed) -> None:
    shares, scores = lists.pixels(*pixels(ax, lists))
    if scores is not None:
        drawn = image(ax, lists, np.ma.masked_invalid(scores), cmap=colormap("viridis"))
        forced = np.ma.masked_where(np.isfinite(scores) | (shares == 0), shares)
        if forced.count():
            image(ax, lists, forced, cmap=ListedColormap([UNSCORED]))
        colorbar(ax, drawn, "score")
    elif shares.shape == (len(lists.queries), len(lists.keys)):
        image(
            ax,
            lists,
            shares,
            cmap=LinearSegmentedColormap.from_list("mask", [HIDDEN, BLUE]),
            vmin=0,
            vmax=1,
        )
    else:  # a long row's shares are all small, and would look alike on a linear scale
        faintest = 1 - FAINTEST / 2 * (1 - np.array(to_rgb(BLUE)))
        colors = LinearSegmentedColormap.from_list("lists", [faintest, BLUE]).with_extremes(
            bad=HIDDEN
        )
        norm = LogNorm(shares.min(where=shares > 0, initial=0.1), 1)
        drawn = image(ax, lists, np.ma.masked_equal(shares, 0), cmap=colors, norm=norm)
        colorbar(ax, drawn, "share chosen")
    caption(ax, lists.text, lists.note)


def emphasised(shares: np.ndarray) -> np.ndarray:
    return np.where(shares > 0, FAINTEST + (1 - FAINTEST) * shares, 0)


def side(ax: Axes) -> int:
    """The screen pixels that a picture can count on, after titles and colour bar."""
    return int(np.clip(0.8 * min(ax.bbox.width, ax.bbox.height), 32, MOST_PIXELS))


def pixels(ax: Axes, scene: Scene | Listed) -> tuple[int, int]:
    """One a token while that nearly fits: bins of one token or two would show as stripes."""
    height, width = (
        n if n <= 3 * side(ax) else side(ax) for n in (len(scene.queries), len(scene.keys))
    )
    return height, width


def image(
    ax: Axes, scene: Scene | Listed, values: np.ndarray, in_tiles: bool = False, **style: Any
) -> Any:
    """Keys run right and queries run down, each at its position in the sequence."""
    is_listed = not isinstance(scene.queries, range)
    rows: range = range(len(scene.queries)) if is_listed else scene.queries  # type: ignore[assignment]
    shift = 0 if is_listed else scene.offset
    limits = [(tokens.start, tokens.stop) for tokens in (scene.keys, rows)]
    spans = [(a // TILE * TILE, -(-b // TILE) * TILE) for a, b in limits] if in_tiles else limits
    (left, right), (top, bottom) = np.add(spans, [[-0.5], [shift - 0.5]])
    is_oblong = is_listed or not 0.25 <= len(rows) / len(scene.keys) <= 4
    if max(values.shape) > side(ax):  # or smoothing the long side would smear the short one
        values = values.repeat(max(1, side(ax) // len(values)), 0)
    drawn = ax.imshow(
        values,
        extent=(left, right, bottom, top),
        interpolation="nearest" if max(values.shape) <= side(ax) else "antialiased",
        aspect="auto" if is_oblong else "equal",
        **style,
    )
    ax.set_xlim(scene.keys.start - 0.5, scene.keys.stop - 0.5)
    ax.set_ylim(shift + rows.stop - 0.5, shift + rows.start - 0.5)
    ax.set(xlabel="key", ylabel="query")
    for axis, tokens in ((ax.xaxis, scene.keys), (ax.yaxis, rows)):
        mark_tokens(axis, len(tokens))
    if is_listed:
        marked = range(0, len(rows), -(-len(rows) // 16))
        ax.set_yticks(marked, [f"{scene.offset + scene.queries[i]:,}" for i in marked])
    ax.tick_params(labelsize="small")
    # A black frame on the edge would hide the first key, which is often the busiest.
    ax.spines[:].set(color="#b0b0b0", position=("outward", 0.7))
    return drawn


def mark_tokens(axis: Any, count: int) -> None:
    """Ticks at whole tokens, in thousands or millions where that loses nothing."""
    unit, suffix = (10**6, "M") if count >= 4e6 else (1000, "k") if count >= 8000 else (1, "")
    axis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 2.5, 5, 10], min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(lambda x, _: f"{x / unit:.9g}{suffix}" if x else "0"))


def caption(ax: Axes, text: str, note: str) -> None:
    width = max(24, int(ax.bbox.width / ax.figure.dpi * 13))
    lines = textwrap.wrap(text, width, max_lines=3, placeholder=" ...")
    first, *phrases = note.split(", ")
    lines.append(first)
    for phrase in phrases:  # break between phrases only
        fits = len(lines[-1]) + len(phrase) < width
        lines[-1:] = [f"{lines[-1]}, {phrase}"] if fits else [lines[-1], phrase]
    ax.set_title("\n".join(lines), fontsize=9, parse_math=False, usetex=False)


def colormap(name: str, first: float = 0.0) -> Any:
    colors = colormaps[name](np.linspace(first, 1, 64))
    return LinearSegmentedColormap.from_list(name, colors, 64).with_extremes(bad=HIDDEN)


def colorbar(ax: Axes, drawn: Any, label: str) -> Any:
    bar = ax.figure.colorbar(drawn, cax=ax.inset_axes((1.03, 0, 0.04, 1)))
    bar.set_label(label, size="small")
    bar.ax.tick_params(labelsize="x-small")
    return bar
