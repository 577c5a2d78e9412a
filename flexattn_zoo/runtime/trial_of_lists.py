"""The trials of backend `lists`: the caller's heads and kind of lists, on a few queries."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo.backends import lists as backend
from flexattn_zoo.backends.kernel import Kernel, Saved, Shape
from flexattn_zoo.backends.lists.passes import LEAST_SHARING, sharing
from flexattn_zoo.backends.tiled import gathering
from flexattn_zoo.formula.expr import SCORE, B, H, K, Q, apply, cast, lookup, table
from flexattn_zoo.formula.tables import Slots, Table
from flexattn_zoo.planning.blocks import Blocks
from flexattn_zoo.planning.lists import Lists, Ranking
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.program import Program
from flexattn_zoo.runtime import trial

QUERIES, LISTED_KEYS = 4, 80  # more than one tile's
MOST_BLOCK = 128  # larger ones take no other path
CPU = torch.device("cpu")


def failure(program: Program, shape: Shape) -> str | None:
    return _judged(shape, _of_attention, *_form(program, shape))


def scores_failure(program: Program, shape: Shape, ranking: Ranking | None) -> str | None:
    if ranking is None:
        return _judged(shape, _of_scores, *_form(program, shape)[:2])
    _, groups, blocks, taps, always = ranking
    block = min(blocks.size, MOST_BLOCK) if blocks else 0
    form = groups, block, min(len(taps), 2 * block), bool(always)
    return _judged(shape._replace(needs_grad=False), _of_selection, *form)


def _form(program: Program, shape: Shape) -> tuple[int, int, bool]:
    lists = program.lists
    assert lists is not None
    groups = lists.groups if lists.indices else shape.heads
    return groups, min(lists.width, MOST_BLOCK), sharing(lists) >= LEAST_SHARING


def _judged(shape: Shape, faults: Any, *form: int) -> str | None:
    if not shape.is_cuda or shape.gpu:
        return None
    kind = faults.__name__, shape.heads, shape.kv_heads, shape.is_deterministic, *form
    shape = shape._replace(batch=2, q_len=QUERIES, dropout_p=0.0, scale=shape.head_dim**-0.5)
    return trial.judged("lists", backend, shape, kind, faults(shape, *form))


def _listed(
    shape: Shape, groups: int, width: int, is_shared: bool
) -> tuple[Program, Shape, Tensor]:
    """Lists in no order, with -1 among them and a short last block; and the visible pairs."""
    count, generator = LISTED_KEYS // width + 2, torch.Generator().manual_seed(0)
    shape = shape._replace(kv_len=2 * count * width - 1)
    sizes = 2, groups, 1 if is_shared else QUERIES, 2 * count + 1
    indices = torch.rand(sizes, generator=generator, device=CPU).argsort()[..., :count] - 1
    lists = Lists(
        count,
        Table(indices.int()),
        Blocks.of(shape.kv_len, None, width) if width > 1 else None,
        np.zeros((1, QUERIES), int) if is_shared else None,
    )
    q, k = torch.arange(QUERIES, device=CPU)[:, None], torch.arange(shape.kv_len, device=CPU)
    visible = (indices[..., None] == k // width).any(3) & ((q + k) % 7 >= 1)
    program = Program(Mask((Q + K) % 7 >= 1, shape.pairs), lists=lists)
    return program, shape, visible.repeat_interleave(shape.heads // groups, 1)


def _of_attention(shape: Shape, groups: int, width: int, is_shared: bool) -> Iterator[str | None]:
    program, shape, visible = _listed(shape, groups, width, is_shared)
    kernel = backend.prepare(program, shape)
    yield trial.attention_fault(kernel, shape, visible)
    if shape.kv_heads == 1 and shape.v_head_dim <= shape.head_dim:
        yield trial.attention_fault(kernel, shape, visible, is_latent=True)


def _of_scores(shape: Shape, groups: int, width: int) -> Iterator[str | None]:
    program, shape, _ = _listed(shape, groups, width, False)
    assert program.lists is not None
    generator, rows = (
        torch.Generator().manual_seed(0),
        (groups, QUERIES, program.lists.count * width),
    )
    q, k, grad = (
        torch.randn(2, *sizes, generator=generator, device=CPU).to(shape.dtype)
        for sizes in (*shape.sizes[:2], rows)
    )
    exact = shape._replace(dtype=torch.float64, device=CPU, is_cuda=False)
    weights = torch.randn(shape.pairs[:3], generator=generator, device=CPU)
    weight = Table.slot(weights.shape, torch.float32)  # as DSA's indexer has
    score = cast(lookup(table(weight), B, H, Q), torch.float64) * SCORE
    program = replace(program, score=score, learned=frozenset([weight] * shape.needs_grad))

    def results(kernel: Kernel, place: Shape) -> list[Tensor]:
        x, y, upstream = (t.to(place.device, place.dtype) for t in (q, k, grad))
        slots = Slots(place.device, {weight: weights.to(place.device)})
        out = kernel.forward(x, y, y, slots).out
        if not shape.needs_grad:
            return [out]
        grads = kernel.backward(x, y, y, slots, Saved(out, out, upstream.to(out.dtype), None))
        return [out, grads.q, grads.k, grads.tables[weight]]

    got = results(backend.scores(program, shape), shape)
    wanted = results(gathering.Scores(program, exact), exact)
    names = "score", "score's dq", "score's dk", "table's gradient"
    yield trial.mismatch(names, got, wanted, shape.dtype)


def _of_selection(
    shape: Shape, groups: int, block: int, taps: int, forces: bool
) -> Iterator[str | None]:
    """Whole numbers make every sum exact, and many of them equal."""
    shape = shape._replace(kv_len=max(150, 5 * block), scale=1.0)
    generator, pairs = torch.Generator().manual_seed(0), shape.pairs
    q, k = (
        torch.randint(-1, 2, (2, *sizes), generator=generator, device=CPU).to(shape.dtype)
        for sizes in shape.sizes[:2]
    )
    program = Program(Mask(Q * (shape.kv_len // 3) + 2 > K, pairs), apply("relu", SCORE))
    ranking = Ranking(
        3 if block else 40,
        groups,
        Blocks.of(shape.kv_len, None, block) if block else None,
        tuple(1.0 + n % 2 for n in range(taps)),
        Mask(apply("eq", K, Q * 9), pairs) if forces else None,
    )
    selection, device = backend.selection(program, shape, ranking), shape.device
    got = selection.choose(q.to(device), k.to(device), Slots(device))
    on_host = gathering.Sorting(program, shape._replace(device=CPU, is_cuda=False), ranking)
    if not torch.equal(got.cpu(), on_host.choose(q, k, Slots(CPU))):
        yield "it chose other keys than a stable sort"
