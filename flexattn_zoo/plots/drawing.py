"""`fz.plot`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flexattn_zoo import display, parallel
from flexattn_zoo.observing import Statistics
from flexattn_zoo.planning.context import QOffset
from flexattn_zoo.planning.plan import Plan
from flexattn_zoo.plots.framing import RANK_VIEWS, Selection, check_view, frame, view_of
from flexattn_zoo.plots.lists import listed
from flexattn_zoo.sparse import Chosen
from flexattn_zoo.variants.algebra import Variant

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Observed = Statistics | list[Statistics]

SIDE = 4.0  # inches
COLUMNS = 4
_DRAWING = ("subject", "view", "ax", "head", "score")  # the other arguments are `frame`'s


@torch.no_grad()
def plot(
    subject: Variant | Plan | parallel.Plan | Chosen | Observed | str | Tensor,
    q_len: int | None = None,
    kv_len: int | None = None,
    *,
    view: str | None = None,
    ax: Axes | None = None,
    row: int | None = None,
    head: int | Sequence[int] | None = None,
    queries: Selection = None,
    keys: slice | range | None = None,
    score: float | None = None,
    q: Tensor | None = None,
    k: Tensor | None = None,
    scale: float | None = None,
    params: Mapping[str, Tensor] | None = None,
    batch: int | None = None,
    heads: int | None = None,
    q_offset: QOffset = None,
    cu_seqlens: Any = None,
    data: Mapping[str, Any] | None = None,
) -> Axes:
    """Draw a variant, a plan, chosen keys or statistics on `ax` or a new figure; return the axes.

    Args:
        subject: A variant or its expression; an `fz.plan`; an `fz.parallel.plan`, which takes
            only `view`, `ax` and, for "ownership", `queries` and `keys`; or an `fz.sparse.Chosen`,
            whose views are "mask" and "score", and whose `head` is a group of heads.
            What `fz.observe` collected has the views "entropy", "distance", "sink" and its masks'
            names. One of its calls also has "received", "map" and "weights", which average all
            heads unless `head` is given.
        q_len: Without it, the sizes, the head and the zoom are those that show the variant, and
            samples stand in for the catalog's data.
        view: "mask", "tiles", "score" (what the score change adds) or "weights"; for a
            context-parallel plan "ownership", "load" or "traffic".
        row: The batch row; the first by default.
        head: The head; the first by default. "weights" averages over a list of them.
        queries: A slice to zoom in on, or a list of single queries.
        keys: A slice to zoom in on.
        score: The score that the view "score" starts from; 1 by default.
        q: With `k` and `scale`, as for `fz.attention`: the source of the attention weights.
        params: Learnable tensors by key; by default their initial values, or for the view "score"
            random ones where those would show nothing.
        heads: The model's head count; 8 by default. The other keywords are `fz.plan`'s.
    """
    arguments = dict(locals())
    given = {name: x for name, x in arguments.items() if name not in _DRAWING and x is not None}
    with display.brief_errors(when_shown=functools.partial(_close_if_blank, ax)):
        if isinstance(subject, parallel.Plan):
            given |= {name: arguments[name] for name in ("head", "score")}
            return _on_axes(ax, _rank_painter(subject, view, given))
        if isinstance(subject, Chosen):
            given |= {
                name: arguments[name] for name in ("head", "score") if arguments[name] is not None
            }
            return _on_axes(ax, _list_painter(subject, view, given))
        calls = subject if isinstance(subject, list) else [subject]
        if calls and all(isinstance(x, Statistics) for x in calls):
            from flexattn_zoo.plots import statistics

            given |= {n: arguments[n] for n in ("head", "score") if arguments[n] is not None}
            return _on_axes(ax, lambda ax: statistics.draw(ax, arguments["subject"], view, **given))
        if isinstance(subject, list) and any(isinstance(x, Chosen) for x in subject):
            raise TypeError(
                f"draw one of these {len(subject)} choices at a time, such as the first"
            )
        return _on_axes(ax, _matrix_painter(subject, view, head, score, given))


def _rank_painter(
    plan: parallel.Plan, view: str | None, given: dict[str, Any]
) -> Callable[[Axes], None]:
    from flexattn_zoo.plots import ranks

    view = check_view(view or RANK_VIEWS[0], RANK_VIEWS)
    zoom = {name: given.pop(name, None) for name in ("queries", "keys") if view == "ownership"}
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"the view {view!r} of several ranks is drawn without {name}")
    return lambda ax: ranks.PAINTERS[view](ax, plan, **zoom)


def _list_painter(
    chosen: Chosen, view: str | None, given: dict[str, Any]
) -> Callable[[Axes], None]:
    from flexattn_zoo.plots import matrix

    if view not in (None, "mask", "score"):
        raise ValueError(f"chosen keys have the views 'mask' and 'score', not {view!r}")
    lists = listed(chosen, view == "score", **given)
    return lambda ax: matrix.draw_lists(ax, lists)


def _matrix_painter(
    subject: Any, view: str | None, head: Any, score: float | None, given: dict[str, Any]
) -> Callable[[Axes], None]:
    from flexattn_zoo.plots import matrix

    chosen = list(head) if isinstance(head, list | tuple | range) else [head]
    if not chosen:
        raise ValueError("head is an empty list; choose at least one")
    scene = frame(subject, head=chosen[0], **given)
    view = view_of(scene, view, isinstance(subject, Plan))
    if len(chosen) > 1 and view != "weights":
        raise ValueError(f"the view {view!r} shows one head; only 'weights' averages several")
    if score is not None and view != "score":
        raise ValueError(f"score belongs to the view 'score', not to {view!r}")
    if view == "weights":
        scenes = [scene, *map(scene.at_head, chosen[1:])]
        return lambda ax: matrix.draw_weights(ax, scenes)
    if view == "score":
        return lambda ax: matrix.draw_score(ax, scene, 1.0 if score is None else score)
    draw = matrix.draw_mask if view == "mask" else matrix.draw_tiles
    return lambda ax: draw(ax, scene)


def _on_axes(ax: Axes | None, paint: Callable[[Axes], None]) -> Axes:
    if ax is not None:
        paint(ax)
        return ax
    from matplotlib import pyplot

    figure, ax = pyplot.subplots(figsize=(SIDE + 0.5, SIDE), layout="constrained")
    try:
        paint(ax)
    except BaseException:
        pyplot.close(figure)  # or a notebook would show empty axes beside the error
        raise
    return ax


def _close_if_blank(ax: Axes | None) -> None:
    """The caller's own figure, once the error has ended the cell."""
    from matplotlib import pyplot

    if ax is not None and not any(other.has_data() for other in ax.figure.figure.axes):
        pyplot.close(ax.figure.figure)  # a subfigure's is the whole one


def side_by_side(count: int, side: float = SIDE) -> list[Axes]:
    """Axes on a figure that pyplot does not know of, so that no window or backend is involved."""
    from matplotlib.figure import Figure

    rows, columns = -(-count // COLUMNS), min(count, COLUMNS)
    figure = Figure(figsize=((side + 0.5) * columns, side * rows), layout="constrained")
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
