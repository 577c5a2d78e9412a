"""Lists of keys from torch's operators, on any device, a strip of queries at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import (
    Grads,
    Kernel,
    Output,
    Saved,
    Selection,
    Shape,
    add_tables,
    compute_dtype,
)
from flexattn_zoo.backends.merging import share
from flexattn_zoo.formula.evaluate import Formula, grid, index, run
from flexattn_zoo.formula.expr import SCORE, with_dtype
from flexattn_zoo.formula.tables import Slots, Table
from flexattn_zoo.planning.blocks import Blocks
from flexattn_zoo.planning.lists import Ranking
from flexattn_zoo.planning.program import Program
from flexattn_zoo.planning.tiles import TILE

ELEMENTS_PER_STRIP = {"cpu": 1 << 22, None: 1 << 26}  # elsewhere each strip costs launches


class Strips:
    """A program's formulas on some queries, at any keys."""

    def __init__(self, program: Program, shape: Shape) -> None:
        self.program, self.shape, self.dtype = program, shape, compute_dtype(shape.dtype)
        self.mask = Formula(program.mask.expr)
        self.keep = None if program.keep is None else Formula(program.keep)
        self.score = Formula(with_dtype(program.score or SCORE, torch.float64, self.dtype))
        formulas = filter(None, (self.mask, self.score, self.keep))
        self.tables = [n.static for formula in formulas for n in formula.tables]
        self.learned = [table for table in program.slots if table in program.learned]

    def rows(self, elements_per_head: int) -> Iterator[slice]:
        batch, heads, q_len, _ = self.shape.pairs
        most = ELEMENTS_PER_STRIP.get(self.shape.device.type, ELEMENTS_PER_STRIP[None])
        step = max(most // (batch * heads * elements_per_head), 1)
        return (slice(first, min(first + step, q_len)) for first in range(0, q_len, step))

    def spans(self, ranking: Ranking) -> list[tuple[slice, slice]]:
        """Strips of queries, each with a span that holds all of its candidate keys."""
        reach, found = ranking.reach(self.program.mask), []
        for rows in self.rows(self.shape.kv_len):
            lo, hi = reach[:, rows.start // TILE : -(-rows.stop // TILE)].reshape(-1, 2).T
            first = int(lo[lo < hi].min(initial=self.shape.kv_len - 1))
            found.append((rows, slice(first, int(hi.max(initial=first + 1)))))
        return found

    def indices(self, rows: slice, keys: Tensor | slice) -> dict[str, Tensor]:
        b, h, q, k = grid(self.shape.pairs, self.shape.device).values()
        k = k[..., keys] if isinstance(keys, slice) else keys
        return {"b": b, "h": h, "q": q[:, :, rows], "k": k}

    @staticmethod
    def value(formula: Formula, at: dict[str, Tensor], slots: Slots) -> Tensor:
        tensors = [slots[n.static].to(n.dtype) for n in formula.tables]
        return run(formula.steps, tensors, at, index)

    def products(self, q: Tensor, k: Tensor) -> Tensor:
        """Of all these queries with all these keys."""
        stacked = q.to(self.dtype).reshape(*k.shape[:2], -1, q.shape[3])
        return (stacked @ k.to(self.dtype).mT).view(*q.shape[:3], -1)

    def logits(self, dots: Tensor, at: dict[str, Tensor], visible: Tensor, slots: Slots) -> Tensor:
        """The changed scores, which are garbage where hidden; no gradient passes there."""

        def gather(source: Tensor, indices: Sequence[Tensor]) -> Tensor:
            values = index(source, indices)
            return values.where(visible, values.detach()) if values.requires_grad else values

        tensors = [slots[n.static].to(n.dtype) for n in self.score.tables]
        scores = (dots.where(visible, 0) if dots.requires_grad else dots) * self.shape.scale
        return run(self.score.steps, tensors, at | {"score": scores}, gather)

    def tracked(self, slots: Slots) -> tuple[Slots, list[Tensor]]:
        """With a leaf for each learned table."""
        leaves = [slots[table].detach().requires_grad_() for table in self.learned]
        return Slots(slots.device, slots | dict(zip(self.learned, leaves, strict=True))), leaves


def summed(logits: Tensor, visible: Tensor, groups: int) -> Tensor:
    """Over those heads of each group that see the key; -inf if none does."""
    logits, visible = (x.unflatten(1, (groups, -1)) for x in (logits, visible.expand_as(logits)))
    return logits.where(visible, 0).sum(2).where(visible.any(2), -math.inf)


class _Strip:
    """Some queries with their listed keys, `[batch, heads, queries, keys]`."""

    def __init__(self, strips: Strips, rows: slice, keys: Tensor, slots: Slots) -> None:
        self.strips, self.rows, shape = strips, rows, strips.shape
        keys = keys[:, :, rows].long().repeat_interleave(shape.heads // keys.shape[1], 1)
        self.at = strips.indices(rows, keys.clamp(min=0))
        self.visible = strips.value(strips.mask, self.at, slots) & (keys >= 0)
        self.place = self.at["b"], self.at["h"] // (shape.heads // shape.kv_heads), self.at["k"]

    def queries(self, x: Tensor) -> Tensor:
        return x[:, :, self.rows].to(self.strips.dtype).where(self.visible.any(3, keepdim=True), 0)

    def keys(self, x: Tensor) -> Tensor:
        return x[self.place].to(self.strips.dtype).where(self.visible[..., None], 0)

    def logits(self, queries: Tensor, keys: Tensor, slots: Slots) -> Tensor:
        dots = (keys @ queries[..., None])[..., 0]
        return self.strips.logits(dots, self.at, self.visible, slots).where(self.visible, -math.inf)

    def kept(self, slots: Slots) -> Tensor | float:
        if self.strips.keep is None:
            return 1.0
        keep = self.strips.value(self.strips.keep, self.at, slots)
        return keep.to(self.strips.dtype) / (1 - self.strips.shape.dropout_p)


class _Listed(Kernel):
    def __init__(self, program: Program, shape: Shape) -> None:
        assert program.lists is not None
        self.lists, self.strips = program.lists, Strips(program, shape)
        self.tables = [*self.strips.tables, *self.lists.tables]

    def _strips(self, q: Tensor, k: Tensor, slots: Slots) -> Iterator[_Strip]:
        keys, shape = self.lists.keys(q, k, slots), self.strips.shape
        for rows in self.strips.rows(keys.shape[3] * max(shape.head_dim, shape.v_head_dim)):
            yield _Strip(self.strips, rows, keys, slots)

    def _pull(
        self, strip: _Strip, logits: Tensor, v: Tensor, slots: Slots, saved: Saved, dv: Tensor
    ) -> Tensor:
        """The logits' gradient. Adds to `dv`."""
        raise NotImplementedError

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        dq, dk, dv = (torch.zeros_like(x, dtype=self.strips.dtype) for x in (q, k, v))
        (tracked, leaves), tables = self.strips.tracked(slots), dict[Table, Tensor]()
        for strip in self._strips(q, k, slots):
            own = [x.detach().requires_grad_() for x in (strip.queries(q), strip.keys(k))]
            with torch.enable_grad():
                logits = strip.logits(own[0], own[1], tracked)
            pull = self._pull(strip, logits.detach(), v, slots, saved, dv)
            grads = torch.autograd.grad(logits, own + leaves, pull, materialize_grads=True)
            dq[:, :, strip.rows] = grads[0]
            dk.index_put_(strip.place, grads[1], accumulate=True)
            add_tables(tables, dict(zip(self.strips.learned, grads[2:], strict=True)))
        return Grads(dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), tables)


class Attention(_Listed):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        parts = []
        for strip in self._strips(q, k, slots):
            logits = strip.logits(strip.queries(q), strip.keys(k), slots)
            lse = logits.logsumexp(3)
            weights = share(logits, lse[..., None]) * strip.kept(slots)
            parts.append(((weights[..., None, :] @ strip.keys(v))[..., 0, :], lse, logits.amax(3)))
        out, lse, largest = (torch.cat(column, 2) for column in zip(*parts, strict=True))
        return Output(
            out.to(q.dtype), lse, largest if self.strips.shape.return_max_logits else None
        )

    def _pull(
        self, strip: _Strip, logits: Tensor, v: Tensor, slots: Slots, saved: Saved, dv: Tensor
    ) -> Tensor:
        grad_out, kept = strip.queries(saved.grad_out), strip.kept(slots)
        weights = share(logits, saved.lse[:, :, strip.rows, None])
        delta = (grad_out * strip.queries(saved.out)).sum(3, keepdim=True)
        if saved.grad_lse is not None:
            delta -= strip.queries(saved.grad_lse[..., None])
        pushed = (weights * kept)[..., None] * grad_out[..., None, :]
        dv.index_put_(strip.place, pushed, accumulate=True)
        return weights * ((strip.keys(v) @ grad_out[..., None])[..., 0] * kept - delta)


class Scores(_Listed):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        parts = (
            summed(s.logits(s.queries(q), s.keys(k), slots), s.visible, self.lists.groups)
            for s in self._strips(q, k, slots)
        )
        return Output(torch.cat(list(parts), 2))

    def _pull(
        self, strip: _Strip, logits: Tensor, v: Tensor, slots: Slots, saved: Saved, dv: Tensor
    ) -> Tensor:
        grad = saved.grad_out[:, :, strip.rows]
        return grad.repeat_interleave(logits.shape[1] // grad.shape[1], 1)


class Sorting(Selection):
    """In float64, whose last bits, which vary with the strip's shape, are then rounded away."""

    def __init__(self, program: Program, shape: Shape, ranking: Ranking) -> None:
        exact = torch.float32 if shape.device.type == "mps" else torch.float64
        self.ranking, self.strips = ranking, Strips(program, shape._replace(dtype=exact))
        self.always = ranking.always and Formula(ranking.always.expr)
        self.spans, self.scored = self.strips.spans(ranking), ranking.scored
        self.taps = Table(torch.tensor(ranking.taps, dtype=exact, device="cpu"))
        self.tables = [*self.strips.tables, self.taps]
        self.tables += [n.static for n in self.always.tables] if self.always else []
        for blocks in filter(None, (ranking.blocks, self.scored)):
            self.tables += blocks.tables

    def choose(self, q: Tensor, k: Tensor, slots: Slots) -> Tensor:
        strips, (count, groups, blocks, *_), parts = self.strips, self.ranking, []
        k, most = k.to(strips.dtype), torch.finfo(torch.float32).max
        for rows, keys in self.spans:
            at = strips.indices(rows, keys)
            visible, dots = (
                strips.value(strips.mask, at, slots),
                strips.products(q[:, :, rows], k[:, :, keys]),
            )
            scores = summed(strips.logits(dots, at, visible, slots), visible, groups)
            scores = self._of_blocks(scores, keys, slots) if blocks else scores
            scores = scores.float().nan_to_num(most, most, -math.inf) + 0.0  # no -0.0 either
            if self.always:
                forced = strips.value(self.always, at, slots).expand_as(dots)
                forced = forced.unflatten(1, (groups, -1)).any(2)
                forced = _members(forced, blocks, keys, False).any(4) if blocks else forced
                scores = scores.masked_fill(forced, math.inf)
            values, best = (x[..., :count] for x in scores.sort(descending=True, stable=True))
            none = k.shape[2] + 1
            best = (best + (0 if blocks else keys.start)).masked_fill(values == -math.inf, none)
            best = best.int().sort().values
            best = best.masked_fill(best == none, -1)
            parts.append(torch.nn.functional.pad(best, (0, count - best.shape[3]), value=-1))
        return torch.cat(parts, 2) if parts[1:] else parts[0]

    def _of_blocks(self, scores: Tensor, keys: slice, slots: Slots) -> Tensor:
        assert self.scored is not None
        members = _members(scores, self.scored, keys, -math.inf)
        return reduced(members, slots[self.taps] if self.ranking.taps else None)


def _members(x: Tensor, blocks: Blocks, keys: slice, fill: float) -> Tensor:
    """`[batch, groups, queries, blocks, size]`, from the values at a span of keys."""
    every = torch.arange(blocks.count, dtype=torch.int32, device=x.device).expand(len(x), 1, 1, -1)
    at = blocks.members(every).long() - keys.start
    inside = at.clamp(0, x.shape[3] - 1)
    return (
        x.take_along_dim(inside, 3).masked_fill(inside != at, fill).unflatten(3, (-1, blocks.size))
    )


def reduced(members: Tensor, taps: Tensor | None) -> Tensor:
    """A block's score from its keys', which lie in the last dimension."""
    if taps is None:
        return members.max(-1).values
    hidden = members == -math.inf
    return (members.masked_fill(hidden, 0) * taps).sum(-1).masked_fill(hidden.all(-1), -math.inf)
