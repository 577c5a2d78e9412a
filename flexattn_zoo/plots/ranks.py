"""Draw a context-parallel plan: who holds which tokens, who works how much, and what travels."""

from __future__ import annotations

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.ticker import MaxNLocator

from flexattn_zoo.parallel import Plan
from flexattn_zoo.plots import captions, matrix
from flexattn_zoo.plots.framing import layer_scenes

MOST_LABELLED_RANKS = 4
STRIP = 0.06  # of the picture's width


def _colors(plan: Plan) -> np.ndarray:
    """`[ranks, 3]`, the same in every view."""
    ranks = np.arange(plan.world_size)
    colors = (
        colormaps["tab10"](ranks) if len(ranks) <= 10 else colormaps["turbo"](ranks / ranks[-1])
    )
    return colors[:, :3]


def draw_ownership(ax: Axes, plan: Plan) -> None:
    """The mask, each query in its rank's colour; a strip shows the owners where it is thin."""
    scenes, colors = layer_scenes(plan), _colors(plan)
    size = matrix.pixels(ax, scenes[0])
    shares = np.max([scene.visibility(*size) for scene in scenes], 0)
    owners = (plan.layout.slot_of // plan.layout.slots).numpy()
    middles = (2 * np.arange(len(shares)) + 1) * plan.seq_len // (2 * len(shares))
    lines = colors[owners[middles]][:, None]
    rgb = 1 - matrix.emphasised(shares)[..., None] * (1 - lines)
    matrix.image(ax, scenes[0], rgb, in_tiles=not scenes[0].is_exact)
    edges = (-0.5 - STRIP * plan.seq_len, -0.5 - STRIP / 4 * plan.seq_len)
    ax.imshow(lines, extent=(*edges, plan.seq_len - 0.5, -0.5), interpolation="nearest")
    ax.set_xlim(edges[0], plan.seq_len - 0.5)
    legend = ScalarMappable(Normalize(-0.5, plan.world_size - 0.5), ListedColormap(colors))
    matrix.colorbar(ax, legend).set_ticks(_rank_ticks(plan))
    matrix.caption(ax, plan.text, "the rank that holds each query")


def draw_load(ax: Axes, plan: Plan) -> None:
    ax.bar(range(plan.world_size), plan.work, color=_colors(plan))
    ax.axhline(sum(plan.work) / plan.world_size, color="black", linestyle=":", linewidth=1)
    ax.set(xlabel="rank", ylabel="tiles", xticks=_rank_ticks(plan), box_aspect=1)
    matrix.mark_tokens(ax.yaxis, round(max(plan.work)))
    ax.tick_params(labelsize="small")
    matrix.caption(ax, plan.text, captions.load(plan))


def draw_traffic(ax: Axes, plan: Plan) -> None:
    traffic = plan.traffic.numpy()
    shard = plan.layout.slots * len(plan.layers)  # what an all-gather sends between any two
    drawn = ax.imshow(traffic, cmap="Blues", vmin=0, vmax=shard, interpolation="nearest")
    matrix.mark_tokens(matrix.colorbar(ax, drawn).ax.yaxis, shard)
    if plan.world_size <= MOST_LABELLED_RANKS:
        for (receiver, sender), keys in np.ndenumerate(traffic):
            color = "white" if keys > shard / 2 else "black"
            if keys:
                ax.text(sender, receiver, f"{keys:,}", ha="center", va="center", size=7, c=color)
    ax.set(xlabel="sender", ylabel="receiver", xticks=_rank_ticks(plan), yticks=_rank_ticks(plan))
    ax.tick_params(labelsize="small")
    matrix.caption(ax, plan.text, captions.traffic(plan))


def _rank_ticks(plan: Plan) -> list[int]:
    ticks = MaxNLocator(8, integer=True, min_n_ticks=1).tick_values(0, max(plan.world_size - 1, 1))
    return [int(tick) for tick in ticks if 0 <= tick < plan.world_size]


PAINTERS = {"ownership": draw_ownership, "load": draw_load, "traffic": draw_traffic}
