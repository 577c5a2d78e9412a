"""Check a traced formula against the user's own function, run in plain torch at a few pairs.

This happens once for each function and shape of formula, so a new microbatch only looks it up.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from flexattn_zoo import _torch
from flexattn_zoo.formula.evaluate import Formula, run
from flexattn_zoo.formula.expr import Expr, tables_of
from flexattn_zoo.formula.refusals import TraceError, first_line, quote, user_line
from flexattn_zoo.formula.tables import Slots, Table, is_trainable, lineage, sources_of
from flexattn_zoo.formula.trace import Entry, tensors_in
from flexattn_zoo.formula.wrappers import plain
from flexattn_zoo.planning.context import Context
from flexattn_zoo.variants.algebra import Term
from flexattn_zoo.variants.definition import INDICES

PAIRS = 12
MOST_COPIED = 1 << 20  # elements; a larger table's slopes are not compared
MOST_REMEMBERED = 4096

_proved: set[Any] = set()


class Subject(NamedTuple):
    term: Term
    context: Context
    packed: bool
    score_dtype: torch.dtype
    keywords: Callable[[], Mapping[str, Any]]
    retrace: Callable[[list[Entry]], Any]


class _Pair(NamedTuple):
    indices: dict[str, Any]  # into the call's tensors
    given: dict[str, Any]  # as the function counts
    document: tuple[int, int, int] | None  # its number, start and end
    path: Tensor | None = None  # in a prefix tree, the tokens up to the query


def prove(formula: Expr, subject: Subject) -> None:
    function, context = subject.term.definition.function, subject.context
    steps = [(s.op, s.args, s.dtype) for s in Formula(formula).steps]
    bounds = context.boundaries if subject.packed else None
    has_short_document = bounds and bool((bounds.end[:, 0] < context.kv_len).any())
    is_tree = context.paths is not None
    key = getattr(function, "__code__", type(function)), has_short_document, is_tree, *steps
    if key in _proved:
        return
    keywords = subject.keywords()
    given = [x for x in keywords.values() if isinstance(x, Table)]
    tables = lineage([*given, *(n.static for n in tables_of(formula))])
    device = next((t.value.device for t in tables if not t.value.is_cpu), torch.device("cpu"))
    is_graphed = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if device.type == "meta" or is_graphed or any(_is_displaced(t, context) for t in given):
        return
    context.validate()
    autocast = torch.autocast(device.type, enabled=torch.is_autocast_enabled(device.type))
    with _torch.own_autograd(), autocast:
        _Trial(subject, keywords, tables, device).compare(formula)
    if len(_proved) >= MOST_REMEMBERED:
        _proved.clear()
    _proved.add(key)


def _is_displaced(source: Table, context: Context) -> bool:
    """Whether it holds only this call's queries or heads, which the function cannot know."""
    sizes = dict(zip(source.axes or (), source.value.shape, strict=False))
    is_moved = context.q_offset is not None or context.queries is not None
    by_query = is_moved and sizes.get("query") == context.q_len
    return by_query or sizes.get("pair") == context.heads != context.num_heads


def _pairs(context: Context, packed: bool) -> Iterator[_Pair]:
    """The first pair, then pairs on, near and far from the diagonal."""
    rng, positions = np.random.default_rng(0), context.q_positions()
    for n in range(PAIRS):
        b, h, row = (int(rng.integers(size)) if n else 0 for size in context.shape[:3])
        q, document, start, end = int(positions[b % len(positions), row]), None, 0, context.kv_len
        if packed and (bounds := context.boundaries):
            bounds, at = (bounds.queries.keys, row) if bounds.queries else (bounds, q)
            columns = bounds.number, bounds.start, bounds.end
            number, start, end = (int(x[b % len(x), at]) for x in columns)
            document = number, start, end
        if start < end and context.paths is not None:
            path = torch.from_numpy(context.paths.path_to(b, q))
            q, score = len(path) - 1, float(rng.normal(scale=2))
            k = (0, q, max(q - 1, 0), int(rng.integers(q + 1)))[min(n % 6, 3)]
            given = {"b": b, "h": h + context.head_offset, "q": q, "k": k, "score": score}
            yield _Pair({"b": b, "h": h, "q": row, "k": int(path[k])}, given, document, path)
        elif start < end:
            k = (start, q, q - 1, q + 1, end - 1, int(rng.integers(start, end)))[min(n % 8, 5)]
            k, score = min(max(k, start), end - 1), float(rng.normal(scale=2))
            given = {"b": b, "h": h + context.head_offset, "q": q - start, "k": k - start}
            yield _Pair({"b": b, "h": h, "q": row, "k": k}, given | {"score": score}, document)


class _Plain(TorchFunctionMode):
    """Plain torch, but on copies of what the function captures, and with lookups that copy."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.eps = device, torch.finfo(torch.float64).eps
        self.own: dict[int, tuple[Any, Tensor]] = {}  # holding a tensor keeps its id from reuse
        self.leaves: list[Tensor] = []
        self.log: list[Entry] | None = None
        self.draws = False

    def stand_in(self, x: Tensor) -> Tensor:
        if id(x := plain(x)) not in self.own:
            is_small = x.numel() <= MOST_COPIED
            copy = self.adopt(x.detach().to(self.device, copy=is_small))
            if is_small and is_trainable(x) and x.is_floating_point():
                self.leaves.append(copy.requires_grad_())
            self.own[id(x)] = x, copy
        return self.own[id(x)][1]

    def adopt(self, x: Tensor) -> Tensor:
        self.own[id(x)] = x, x if x.device == self.device else x.to(self.device)
        if x.is_floating_point():
            self.eps = max(self.eps, torch.finfo(x.dtype).eps)
        return self.own[id(x)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _torch.tree_map_only(Tensor, self.stand_in, (args, kwargs or {}))
        before = (
            [] if self.log is None else [x.clone() for x in tensors_in((*args, *kwargs.values()))]
        )
        self.draws |= "generator" in kwargs
        result = func(*args, **kwargs)
        if func is Tensor.__getitem__ and tensors_in(args[1:]):
            result = result.clone()
        made = [*map(self.adopt, tensors_in(result))]
        if self.log is not None:
            self.log.append(Entry(user_line(__file__), before, [x.clone() for x in made]))
        return result


class _Trial:
    def __init__(
        self,
        subject: Subject,
        keywords: Mapping[str, Any],
        tables: Sequence[Table],
        device: torch.device,
    ) -> None:
        self.subject, self.keywords, self.mode = subject, keywords, _Plain(device)
        self.slots = Slots(device)
        self.read(tables)
        for captured, source in subject.context.inputs.items():
            if source in self.slots:
                self.mode.own[captured] = None, self.slots[source]

    def read(self, tables: Iterable[Table]) -> None:
        """Have the formula read the same copies as the function."""
        self.slots.update((t, self.mode.stand_in(t.value)) for t in sources_of(tables))

    def compare(self, formula: Expr) -> None:
        for pair in _pairs(self.subject.context, self.subject.packed):
            like = {"dtype": self.subject.score_dtype, "device": self.mode.device}
            score = torch.tensor(pair.given["score"], **like, requires_grad=True)  # type: ignore[arg-type]
            if (wanted := self.call(pair, score)) is None:  # as float32 layers do on a float64
                score = score.detach().float().requires_grad_()
                wanted = self.call(pair, score)
            if wanted is None or not (found := self.difference(formula, wanted, pair, score)):
                continue
            again = self.call(pair, score, log := list[Entry]())
            # A function that keeps state, such as a generator's, has no one true value.
            if again is None or self.mode.draws or not _are_close(again, wanted, 0):
                return
            if (line := self.culprit(log, pair, score)) is not None:
                term = self.subject.term
                at = ", ".join(f"{name}={pair.given[name]:.6g}" for name in INDICES[term.kind])
                alone = " on that document's data alone" * (pair.document is not None)
                alone = alone if pair.path is None else " on that sequence's data alone"
                raise TraceError(
                    f"a kernel would not compute what {term.name} does{alone}: at {at}, {found}. "
                    f"Write this line another way.{quote(line)}"
                )

    def call(self, pair: _Pair, score: Tensor, log: list[Entry] | None = None) -> Tensor | None:
        """None if it fails here, as it may where a mask hides the pair."""
        mode, term = self.mode, self.subject.term
        indices = (pair.given[name] for name in INDICES[term.kind])
        args = [score.clone() if isinstance(i, float) else torch.tensor(i) for i in indices]
        given = {name: self.argument(x, pair) for name, x in self.keywords.items()}
        mode.log = log
        args, given = _torch.tree_map_only(Tensor, mode.adopt, (args, given))
        try:
            with torch.set_grad_enabled(term.kind != "mask"), mode:
                result = term.definition.function(*args, **given)
        except Exception:
            return None
        exact = torch.float64 if isinstance(result, float) else None
        result = result if isinstance(result, Tensor) else torch.tensor(result, dtype=exact)
        return mode.stand_in(result).clone()

    def argument(self, value: Any, pair: _Pair) -> Any:
        if not isinstance(value, Table | Expr):
            return value
        number, start, end = pair.document or (0, 0, 0)
        tokens = slice(start, end) if pair.path is None else pair.path
        if isinstance(value, Expr):  # the length
            return torch.tensor(end - start if pair.path is None else len(pair.path))
        x = self.slots[value] if value.live else self.mode.stand_in(value.value)
        is_part = pair.document or pair.path is not None
        for dim, axis in enumerate((value.axes or ()) if is_part else ()):
            if axis in ("token", "query") and x.shape[dim] > 1:
                x = x[(slice(None),) * dim + (tokens,)]
            elif axis == "document" and pair.document:
                x = x[number % len(x)].expand(self.subject.context.batch, *x.shape[1:])
        return x.clone() if value.is_number else x

    def evaluate(self, formula: Expr, pair: _Pair, score: Tensor) -> Tensor | None:
        """None at an index out of range, which planning reports if the pair is visible."""
        steps = Formula(self.subject.context.localised(formula))
        self.read(n.static for n in steps.tables)
        tensors = [self.slots[n.static].to(n.dtype) for n in steps.tables]
        variables = {name: torch.tensor(i, device=score.device) for name, i in pair.indices.items()}
        try:
            return run(steps.steps, tensors, variables | {"score": score}, _element)
        except IndexError:
            return None

    def difference(self, formula: Expr, wanted: Tensor, pair: _Pair, score: Tensor) -> str:
        if (got := self.evaluate(formula, pair, score)) is None:
            return ""
        tolerance = math.sqrt(self.mode.eps)
        if not _are_close(got, wanted, tolerance):
            return f"the function gives {wanted.item():.6g}, and its trace {got.item():.6g}"
        leaves = [score, *self.mode.leaves]
        try:
            slopes = _slopes(wanted, leaves)
        except RuntimeError:  # autograd cannot follow some changes in place, but the trace can
            return ""
        for ours, theirs in zip(_slopes(got, leaves), slopes, strict=True):
            ours = ours.where(theirs.isfinite(), theirs)
            if wanted.isfinite() and not _are_close(ours, theirs, tolerance):
                at = (ours - theirs).abs().nan_to_num(math.inf).argmax()
                pairs = theirs.flatten()[at].item(), ours.flatten()[at].item()
                return "the function has the slope {:.6g}, and its trace {:.6g}".format(*pairs)
        return ""

    def culprit(self, log: list[Entry], pair: _Pair, score: Tensor) -> str | None:
        """The first line that differs. None if it only magnified a difference in rounding."""
        self.subject.retrace(traced := list[Entry]())

        def matched(vectors: Sequence[Any], tensors: Sequence[Tensor]) -> list[tuple[Expr, Tensor]]:
            pairs = zip(vectors, tensors, strict=False)
            alike = [(a, x) for a, x in pairs if a is not None and a.shape == x.shape]
            return [both for a, x in alike for both in zip(a.flat, x.flatten(), strict=True)]

        for ours, theirs in zip(traced, log, strict=False):
            inputs = matched(ours.inputs, theirs.inputs)
            if any(self.difference(*both, pair, score) for both in inputs):
                return ours.line
            if any(self.difference(*x, pair, score) for x in matched(ours.outputs, theirs.outputs)):
                values = ((self.evaluate(e, pair, score), x) for e, x in inputs)
                is_exact = all(got is None or _are_close(got, x, 0) for got, x in values)
                return ours.line if is_exact else None
        return first_line(self.subject.term.definition.function)


def _element(source: Tensor, indices: Sequence[Tensor]) -> Tensor:
    return source[tuple(map(int, indices))]


def _are_close(a: Tensor, b: Tensor, tolerance: float) -> bool:
    if not (a.is_floating_point() or b.is_floating_point()):
        return torch.equal(a.long().flatten(), b.long().flatten())
    return torch.allclose(a.double(), b.double(), tolerance, tolerance, equal_nan=True)


def _slopes(x: Tensor, leaves: Sequence[Tensor]) -> Sequence[Tensor]:
    if not x.requires_grad:
        return [*map(torch.zeros_like, leaves)]
    grads = torch.autograd.grad(x.sum(), leaves, retain_graph=True, materialize_grads=True)
    return [grad.to_dense() for grad in grads]
