"""`fz.explain`: what a variant will cost, worked out with no GPU and no process group."""

from __future__ import annotations

import functools
import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexattn_zoo import costs, display, gpus, parallel
from flexattn_zoo.backends import CUDA_ONLY, NAMES, STAGED
from flexattn_zoo.backends.kernel import Shape
from flexattn_zoo.parallel.layouts import LAYOUTS
from flexattn_zoo.parallel.routes import Piece
from flexattn_zoo.planning.context import Context, QOffset, whole_number
from flexattn_zoo.planning.plan import planning_context
from flexattn_zoo.planning.program import Program, bind, refuse_unread, split
from flexattn_zoo.planning.tiles import TILE
from flexattn_zoo.predicting import WIDTH, Prediction, Work, byte_size, predict
from flexattn_zoo.runtime import choice
from flexattn_zoo.runtime.arguments import DTYPES, checked_call
from flexattn_zoo.runtime.preparing import for_call
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.text import as_variant

__all__ = ["Explanation", "explain"]

_COSTS = "the busiest rank's tiles a head, and the K and V received in one layer's forward pass"
_COLUMNS = ("layout", "imbalance", "tiles", "most", "mean", "of an all-gather")


class Device(NamedTuple):
    """`refusals` has every backend: why it cannot run the variant exactly or well, or None."""

    backend: str | None  # what `auto` takes: the first of `tried` that can run
    tried: tuple[str, ...]
    refusals: dict[str, str | None]
    is_present: bool
    gpu: str | None = None  # the one that is assumed
    stages: tuple[str, ...] = ()  # under context parallelism, what each of a rank's calls takes


class Cost(NamedTuple):
    imbalance: float  # the busiest rank's tiles over the mean
    work: list[float]  # each rank's tiles, per batch row and head
    bytes_received: list[int]  # by each rank, in one layer's forward pass


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `fz.explain` found. It prints as a report, and a notebook shows it as tables.

    Counts cover the whole batch and all heads. `wasted` is the share of the pairs in the visited
    tiles that the mask hides; for moba, whose tiles depend on q and k, it and the tiles are None.
    """

    text: str
    setting: str
    pairs: int
    density: float
    full_tiles: int | None
    partial_tiles: int | None
    wasted: float | None
    regrouped: bool
    devices: dict[str, Device]
    layouts: dict[str, Cost]  # under the exchange "needed"; empty on one rank
    exchanges: dict[str, int]  # the most bytes that a rank receives under each other exchange
    prediction: Prediction | None = None  # given a `gpu`

    def __repr__(self) -> str:
        lines = [self.text, self.setting, "", *(f"{name:<9}{x}" for name, x in self._work())]
        for name, device in self.devices.items():
            lines += ["", _heading(name, device), f"  auto {_choice(device)}"]
            for backend, reason in _answers(name, device):
                answer = f"  {backend:<10} {_answer(reason)}"
                lines += textwrap.wrap(
                    answer, WIDTH, subsequent_indent=" " * 17, break_on_hyphens=False
                )
        if self.layouts:
            line = "  {:<11}{:>9}{:>12}{:>12}{:>12}{:>18}"
            lines += ["", _COSTS, *(line.format(*row) for row in [_COLUMNS, *self._costs()])]
            lines += [f"  {note}" for note in self._cost_notes()]
        return "\n".join(lines + (["", str(self.prediction)] if self.prediction else []))

    def _repr_html_(self) -> str:
        parts = [display.paragraph(self.setting), display.table([], map(display.row, self._work()))]
        for name, device in self.devices.items():
            style = display.GOOD if device.backend else display.BAD
            rows = [display.row(["auto", _choice(device)], style)]
            # A refusal matters where it made `auto` go on to a slower backend.
            passed_over = list(itertools.takewhile(device.refusals.get, device.tried))
            for backend, reason in _answers(name, device):
                style = display.NOTABLE if backend in passed_over else ""
                rows.append(display.row([backend, _answer(reason)], style))
            parts.append(display.table(["backend", _heading(name, device)], rows))
        if self.layouts:
            table = display.table(_COLUMNS, map(display.row, self._costs()))
            parts += [display.paragraph(_COSTS), table, display.paragraph(*self._cost_notes())]
        return display.page(self.text, *parts, *(self.prediction.html() if self.prediction else ()))

    def _work(self) -> Iterator[tuple[str, str]]:
        yield "density", f"{_percent(self.density)}: {self.pairs:,} visible pairs"
        if self.wasted is None:
            yield "tiles", "depend on q and k: moba groups queries by their chosen blocks"
            return
        counts = f"{self.full_tiles:,} full and {self.partial_tiles:,} partial"
        order = ", after regrouping the tokens" if self.regrouped else ""
        yield "tiles", f"{counts}, of {TILE} x {TILE}{order}"
        yield "wasted", f"{_percent(self.wasted)} of the work, on hidden pairs in partial tiles"

    def _costs(self) -> Iterator[tuple[str, ...]]:
        for name, (imbalance, work, received) in self.layouts.items():
            mean = sum(received) / len(received)
            sizes, share = (
                map(byte_size, (max(received), mean)),
                mean / self.exchanges["all_gather"],
            )
            yield name, f"{imbalance:.2f}", f"{max(work):,.0f}", *sizes, f"{share:.2f}"

    def _cost_notes(self) -> Iterator[str]:
        others = (f"{byte_size(size)} with {name!r}" for name, size in self.exchanges.items())
        yield f"That is with exchange='needed'. It is {' and '.join(others)}."
        if self.wasted is None:
            yield "For moba these count every key that a query could choose."


def _answers(name: str, device: Device) -> list[tuple[str, str | None]]:
    return [pair for pair in device.refusals.items() if name == "cuda" or pair[0] not in CUDA_ONLY]


def _heading(name: str, device: Device) -> str:
    absent = "" if device.is_present else "none here, so "
    assumed = f" ({absent}as on {device.gpu}, by shapes and installed packages alone)"
    return f"on {name}{assumed if device.gpu else ''}"


def _choice(device: Device) -> str:
    taken = "finds none that can run it" if device.backend is None else f"takes {device.backend}"
    if len(set(device.stages)) > 1:
        counts = (
            f"{name} for {device.stages.count(name)}" for name in dict.fromkeys(device.stages)
        )
        taken = f"takes {', '.join(counts)} of a rank's calls"
    return f"{taken}; its order is {', '.join(device.tried)}"


def _answer(refusal: str | None) -> str:
    return "yes" if refusal is None else f"no: {refusal}"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share >= 0.001 or share == 0 else f"{100 * share:.2g}%"


@display.brief_errors()
def explain(
    variant: Variant | str | Tensor,
    seq_len: int,
    world_size: int = 1,
    *,
    kv_len: int | None = None,
    batch: int = 1,
    heads: int = 8,
    kv_heads: int | None = None,
    head_dim: int = 64,
    v_head_dim: int | None = None,
    dtype: torch.dtype = torch.bfloat16,
    training: bool = True,
    dropout_p: float = 0.0,
    q_offset: QOffset = None,
    cu_seqlens: Any = None,
    data: Mapping[str, Any] | None = None,
    gpu: str | None = None,
    network: str | float | None = None,
    node_size: int | None = None,
    tflops: Sequence[float] | None = None,
    layers: int | None = None,
    hidden: int | None = None,
    ffn: int | None = None,
    vocab: int | None = None,
) -> Explanation:
    """A variant's density and waste, each backend's answer, and each layout's cost.

    `training` says whether gradients are needed; `kv_len`, `batch`,
    `q_offset`, `cu_seqlens` and `data` are as for `fz.plan`.

    With `gpu`, such as "h100", it chooses as on that one, and predicts a model's step time and
    traffic. `network` is a name or each GPU's Gbit/s, `node_size` the ranks in a node, and `tflops`
    your own forward and backward rate of attention. The prediction lists what it assumes for those
    left out. `layers`, `hidden`, `ffn` and `vocab` describe a dense GPT with a gated MLP; for
    experts, `ffn` is the sum of a token's, and their own traffic and gradients are left out.
    """
    assumed = {"network": network, "node_size": node_size, "tflops": tflops, "layers": layers}
    assumed |= {"hidden": hidden, "ffn": ffn, "vocab": vocab}
    stated: dict[str, Any] = {name: x for name, x in assumed.items() if x is not None}
    if stated and gpu is None:
        raise ValueError(f"{min(stated)} is for a prediction, which needs a gpu such as 'h100'")
    variant, world_size = as_variant(variant), whole_number("world_size", world_size, 1)
    seq_len = whole_number("seq_len", seq_len, 1)
    context = planning_context(seq_len, kv_len, batch, heads, q_offset, cu_seqlens, data, "cpu")
    if world_size > 1 and context.kv_len != seq_len:
        raise ValueError("context parallelism needs as many keys as queries; leave kv_len out")
    if dtype not in DTYPES:
        raise TypeError(f"dtype must be one of {', '.join(map(str, DTYPES))}, got {dtype!r}")
    kv_heads = whole_number("kv_heads", heads if kv_heads is None else kv_heads, 1)
    head_dim = whole_number("head_dim", head_dim, 1)
    v_head_dim = whole_number("v_head_dim", head_dim if v_head_dim is None else v_head_dim, 1)
    queries, keys = (-(-tokens // world_size) for tokens in context.shape[2:])
    shapes = [(batch, heads, queries, head_dim)]
    shapes += [(batch, kv_heads, keys, dim) for dim in (head_dim, v_head_dim)]
    q, k, v = (torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    call = checked_call(q, k, v, dropout_p=dropout_p, dropout_seed=0, return_lse=world_size > 1)

    with torch.random.fork_rng(devices=[]):  # asking must not change a seeded run
        params = {
            key: p.create(heads).requires_grad_(training) for key, p in variant.params().items()
        }
    refuse_unread(variant.data_names(), set(params), context)
    with torch.set_grad_enabled(training):
        program = bind(split(variant), replace(context, params=params))
        program, shape = for_call(program, context, call.shape._replace(needs_grad=training))
        program = replace(program, is_scattered=world_size > 1)

    sizes = costs.Sizes(batch, heads, kv_heads, head_dim, v_head_dim, dtype.itemsize, training)
    given = {"batch": batch, "heads": heads, "cu_seqlens": cu_seqlens, "data": data}
    given |= {"q_offset": q_offset, "kv_len": kv_len}
    plan = functools.cache(functools.partial(parallel.plan, variant, seq_len, world_size, **given))
    pieces = []
    if world_size > 1:
        spread = plan(layout="balanced")
        busiest = spread.kv_received.index(max(spread.kv_received))
        pieces = spread.layers[0].for_node(busiest, 1).pieces
    with torch.set_grad_enabled(training):
        devices = {
            name: _ask_backends(program, shape, name, gpu, pieces) for name in ("cpu", "cuda")
        }
    work, prediction = _work(program, context), None
    if gpu is not None:
        layer = Work(work[0], work[4], devices["cuda"].backend)
        prediction = predict([layer], plan, sizes, gpu=gpu, **stated)
    layouts, exchanges = {}, {}
    if world_size > 1:
        for layout in LAYOUTS:
            spread = plan(layout=layout)
            received = [n * sizes.per_key for n in spread.kv_received]
            layouts[layout] = Cost(spread.imbalance, spread.work, received)
        exchanges["all_gather"] = (world_size - 1) * keys * sizes.per_key
        if heads >= world_size:
            _, inputs, out = costs.traded(sizes, world_size, queries)
            exchanges["heads"] = int((inputs + out.T).sum(1).max())

    dims = f"{head_dim}" if head_dim == v_head_dim else f"{head_dim} (V: {v_head_dim})"
    setting = [
        f"{seq_len:,} tokens"
        + ("" if context.kv_len == seq_len else f" on {context.kv_len:,} keys"),
        *([f"{world_size} ranks"] if world_size > 1 else []),
        f"batch {batch}",
        f"{heads}{'' if heads == kv_heads else f' over {kv_heads}'} heads of {dims}",
        str(dtype).removeprefix("torch."),
        "training" if training else "inference",
        *([f"dropout {dropout_p}"] if dropout_p else []),
    ]
    return Explanation(
        str(variant), ", ".join(setting), *work, devices, layouts, exchanges, prediction
    )


def _work(
    program: Program, context: Context
) -> tuple[int, float, int | None, int | None, float | None, bool]:
    batch, heads, q_len, kv_len = context.shape
    every = batch * heads * q_len * kv_len
    if program.lists is not None:
        pairs = program.lists.pairs(context) * heads
        return pairs, pairs / every, None, None, None, False
    groups = program.mask.regrouped
    mask = program.mask if groups is None else groups.mask
    pairs, tiles = mask.pairs(batch, heads), mask.tiles
    repeats = batch * heads // (tiles.shape[0] * tiles.shape[1])
    visited, partial = tiles.count * repeats, tiles.partial_count * repeats
    wasted = 1 - pairs / (visited * TILE**2) if visited else 0.0
    return pairs, pairs / every, visited - partial, partial, wasted, groups is not None


def _ask_backends(
    program: Program, shape: Shape, device: str, gpu: str | None, pieces: Sequence[Piece]
) -> Device:
    is_cuda = device == "cuda"
    is_present = not is_cuda or torch.cuda.is_available()
    gpu = (gpu or (None if is_present else "h100")) if is_cuda else None
    index = torch.cuda.current_device() if is_cuda and is_present else 0
    shape = shape._replace(
        device=torch.device(f"cuda:{index}" if is_cuda else device),
        is_cuda=is_cuda,
        gpu=gpus.named(gpu).capability if gpu else None,
    )
    tried = choice.preferences(program, shape)
    parts = [piece.of_call(program, shape) for piece in pieces if is_cuda]

    def answer(name: str) -> str | None:
        """A vendor's kernel is asked for each stage, and serves if it takes any."""
        asked = parts if parts and name in STAGED else [(program, shape)]
        reasons = [choice.objection(name, *part) for part in asked]
        return reasons[0] if all(reasons) else None

    refusals = {name: answer(name) for name in NAMES}
    taken = next((name for name in tried if refusals[name] is None), None)
    stages = [next((n for n in tried if not choice.objection(n, *part)), "") for part in parts]
    return Device(taken, tried, refusals, is_present, gpu, tuple(stages if taken in STAGED else ()))
