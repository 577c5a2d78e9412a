"""Keep the log-sum-exp small where a huge bias, such as -1e9, lies on all of a row.

Beside that bias, rounding would leave nothing of the log of the row's sum, by which kernels are
merged and from which backward takes its weights. Subtracting the row's largest bias from its
changed scores is exact, and is what plain softmax does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.kernel import Grads, Kernel, Output, Prepare, Saved, Shape, compute_dtype
from flexattn_zoo.formula.evaluate import Formula, Step, index, run
from flexattn_zoo.formula.expr import (
    CLAMPS,
    ROUNDINGS,
    B,
    Expr,
    H,
    Q,
    apply,
    cast,
    lookup,
    node,
    number,
    per_index,
    substitute,
    table,
    walk,
    with_dtype,
)
from flexattn_zoo.formula.tables import Slots, Table, widened
from flexattn_zoo.formula.varying import with_varying_numbers_as_inputs
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.program import Program
from flexattn_zoo.planning.tiles import TILE

HUGE = 1024
PAIRS_PER_STEP = {False: 1 << 22, True: 1 << 30}  # as tensors, and in one fused launch
_PASSING = {
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "cast",
    "where",
    "maximum",
    "minimum",
    *CLAMPS,
    *ROUNDINGS,
}


def huge_bias(score: Expr) -> Expr | None:
    """What the score change makes of a score of 0, if that could be huge. It reads no values that
    lie on a GPU, so a tensor that could be an additive mask counts as one.
    """
    bias = _bias(score)
    return bias if bias and any(map(_could_be_a_mask, _doubtful(bias))) else None


def is_moderate(score: Expr) -> bool:
    """Whether it has nothing that could make a score huge."""
    grows = any(n.op.startswith(("exp", "pow", "recip", "sinh", "cosh")) for n in walk(score))
    return not (grows or any(_doubtful(score)))


def _bias(score: Expr) -> Expr | None:
    """None for 0, and for whatever the score itself decides."""
    found: dict[Expr, Expr | None] = {}
    for n in walk(score, stop=lambda n: "score" not in n.reads):
        args = [found.get(a) for a in n.args]
        decider = n.args[:1] if n.op == "where" else n.args[1:] if n.op == "div" else ()
        is_zero = not (all(args) if n.op in ("mul", "div") else any(args))
        if "score" not in n.reads:
            found[n] = n
        elif n.op in _PASSING and not (is_zero or any("score" in a.reads for a in decider)):
            given = (new or number(0, old.dtype) for new, old in zip(args, n.args, strict=True))
            found[n] = node(n.op, given, n.static, n.dtype)
    return found.get(score)


def _doubtful(root: Expr) -> Iterator[Expr]:
    """Its numbers and lookups that are huge or unknown, without those in indices and conditions."""
    nodes = walk(root, stop=lambda n: n.op == "lookup" or n.dtype == torch.bool)
    for n in nodes:
        least = HUGE if n.dtype.is_floating_point else HUGE**2  # integers are mostly positions
        if n.op in ("number", "literal"):
            if isinstance(n.static, int | float) and least <= abs(n.static) < math.inf:
                yield n
        elif n.op == "table" or (n.op == "lookup" and n.dtype.is_floating_point):
            source = n.args[0] if n.args else n
            sides = [other.reads & {"q", "k"} for other in nodes if other.args[:1] == (source,)]
            is_difference = {"q"} in sides and {"k"} in sides  # as of forget gates
            is_known = not source.static.live and source.static.value.is_cpu
            if not (is_difference or (is_known and max(map(abs, source.static.extremes)) < least)):
                yield n


def _could_be_a_mask(term: Expr) -> bool:
    """Slopes and tables by distance are none, unless they are known to be huge."""
    if term.op != "lookup" or (not term.args[0].static.live and term.args[0].static.value.is_cpu):
        return True
    return term.reads != {"h"} and not any({"q", "k"} <= at.reads for at in term.args[1:])


class Centred(Kernel):
    """`positions` are those of the call's queries, if it has only some; -1 is padding."""

    def __init__(
        self, bias: Expr, positions: Tensor | None, program: Program, shape: Shape, prepare: Prepare
    ) -> None:
        assert program.score is not None
        self.program, self.shape, self.dtype = program, shape, compute_dtype(shape.dtype)
        mask, slot = program.mask, Q
        if positions is not None:
            moves, real = {Q: per_index(positions.clamp(min=0), Q)}, positions >= 0
            slot_of = positions.new_zeros(mask.shape[2])
            slot_of[positions[real]] = real.nonzero()[:, 0]
            bias, slot = substitute(bias, moves), per_index(slot_of, Q)
            mask = Mask(substitute(mask.expr, moves), (*shape.pairs[:3], mask.shape[3]))
        if program.lists:  # a query may not choose the keys that the bias favours
            bias = apply("minimum", bias, 0)
        visible = apply("where", mask.expr, with_dtype(bias, torch.float64, self.dtype), -math.inf)
        if program.sinks:
            visible = apply("maximum", visible, cast(lookup(table(program.sinks), H), self.dtype))
        self.formula, reads = Formula(with_varying_numbers_as_inputs(visible)), visible.reads
        self.lanes = [n if name in reads else 1 for name, n in zip("bh", shape.pairs, strict=False)]
        self.strips = list(_strips(mask, math.prod(self.lanes), _torch.has_triton(shape.device)))
        self.indices = Table(torch.arange(max(*shape.pairs, mask.shape[3]), device="cpu"))

        self.shift = Table.slot([*self.lanes, shape.q_len], self.dtype, is_saved=True)
        self.lse = Table.slot(shape.pairs[:3], self.dtype, is_saved=True)
        self.sinks = program.sinks and Table.slot(self.shift.value.shape, self.dtype)
        learned = frozenset(
            self.sinks if self.sinks and t is program.sinks else t for t in program.learned
        )
        score = program.score - per_index(self.shift, B, H, slot)
        self.kernel = prepare(
            replace(program, score=score, sinks=self.sinks, learned=learned), shape
        )  # type: ignore[arg-type]
        self.inputs = [  # a dense bias in half precision is widened as it is read
            n.static.dense(
                x.dtype if x.ndim and x.dtype in (torch.half, torch.bfloat16) else n.dtype
            )
            for n, x in ((n, n.static.value) for n in self.formula.tables)
        ]
        self.tables = [*self.kernel.tables, *self.inputs, self.indices]

    def _shift(self, slots: Slots) -> Tensor:
        at, tables = slots[self.indices], [slots[t].detach() for t in self.inputs]
        lanes, largest = [at[:n] for n in self.lanes], _largest(self.formula.steps)
        parts = [largest(*lanes, at[rows], at[keys], *tables)[0] for rows, keys in self.strips]
        return torch.cat(parts, 2) if parts[1:] else parts[0]

    def _fill(self, slots: Slots) -> Tensor:
        if self.shift not in slots:
            slots[self.shift] = self._shift(slots)
        if self.sinks and self.program.sinks:
            sinks = slots[self.program.sinks].detach().to(self.dtype)
            slots[self.sinks] = sinks[:, None] - slots[self.shift]
        return slots[self.shift]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        shift = self._fill(slots)
        out, lse, max_logits = self.kernel.forward(q, k, v, slots)
        if self.shape.return_lse and lse is not None:
            slots[self.lse], lse = lse, lse + shift
        return Output(out, lse, None if max_logits is None else max_logits + shift)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        self._fill(slots)
        if self.shape.return_lse:  # the caller's has the shift in it
            if self.lse not in slots:
                self.forward(q, k, v, slots)
            saved = saved._replace(lse=slots[self.lse])
        grads = self.kernel.backward(q, k, v, slots, saved)
        if self.program.sinks and self.sinks in grads.tables:
            grads.tables[self.program.sinks] = grads.tables.pop(self.sinks)
        return grads


class Checked(Kernel):
    """Refuses what merging has got wrong, where the bias could not be told from the score."""

    def __init__(self, program: Program, shape: Shape, prepare: Prepare) -> None:
        self.kernel = prepare(program, shape)
        self.tables = self.kernel.tables

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        output = self.kernel.forward(q, k, v, slots)
        assert output.lse is not None
        require_digits(output.lse)
        return output

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        return self.kernel.backward(q, k, v, slots, saved)


@_torch.fused
def _has_digits(lse: Tensor) -> tuple[Tensor]:
    return (lse.nan_to_num(0, 0, 0).abs().amax() < 1 / 16 / torch.finfo(lse.dtype).eps,)


def require_digits(lse: Tensor) -> None:
    _torch.assert_without_waiting(
        _has_digits(lse)[0],
        "a query's scores are so huge, such as -1e9, that the parts of its softmax cannot be "
        "joined. Hide its pairs with a mask or with -inf",
    )


def _strips(mask: Mask, lanes: int, is_fused: bool) -> Iterator[tuple[slice, slice]]:
    """Runs of queries, each with the span of the keys that it sees."""
    tiles, (q_len, kv_len) = mask.tiles, mask.shape[2:]
    step = max(PAIRS_PER_STEP[is_fused] // (lanes * kv_len * TILE), 1)
    strips = tiles.row % tiles.shape[2] // step
    for strip, first in enumerate(range(0, q_len, step * TILE)):
        start = int(tiles.start[strips == strip].min(initial=tiles.shape[3] - 1))
        stop = int(tiles.stop[strips == strip].max(initial=start + 1))
        rows = slice(first, min(first + step * TILE, q_len))
        yield rows, slice(start * TILE, min(stop * TILE, kv_len))


@functools.lru_cache(maxsize=256)
def _largest(steps: tuple[Step, ...]) -> Callable[..., Sequence[Tensor]]:
    def largest(*tensors: Tensor) -> tuple[Tensor]:
        axes = {name: tensors[dim].view(-1, *[1] * (3 - dim)) for dim, name in enumerate("bhqk")}
        values = run(steps, tensors[4:], axes, lambda x, at: index(x, at).to(widened(x.dtype)))
        top = (values.amax(-1) if values.ndim else values).nan_to_num(0, 0, 0)
        return (
            top.where(top.abs() >= HUGE, 0).expand(*(x.shape[0] for x in tensors[:3])).contiguous(),
        )

    return _torch.fused(largest, steps)
