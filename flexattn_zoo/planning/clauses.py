"""Take a variant apart into what `&` joins, and trace each part."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from flexattn_zoo.formula.dtypes import smoothed
from flexattn_zoo.formula.expr import SCORE, TRUE, B, Expr, H, K, Q, cast, number, tables_of
from flexattn_zoo.formula.refusals import TraceError, first_line, quote
from flexattn_zoo.formula.tables import lineage
from flexattn_zoo.formula.trace import Entry, Trace, trace
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.proof import Subject, prove
from flexattn_zoo.planning.scopes import PATH_LENGTH, DocumentScope, PathScope, RowScope
from flexattn_zoo.variants.algebra import (
    DOCUMENT_IDS,
    TREE_POSITIONS,
    Both,
    Documents,
    Either,
    Not,
    Term,
    Variant,
)
from flexattn_zoo.variants.annotations import BATCH, LENGTH, POSITION, SPAN, TOKEN
from flexattn_zoo.variants.catalog.branches import prefix_tree
from flexattn_zoo.variants.definition import INDICES
from flexattn_zoo.variants.registry import in_catalog


@dataclass(frozen=True, eq=False)
class Traced:
    kind: str
    expr: Expr
    in_float32: Expr | None = None  # of a function that asks for the score's dtype

    def for_dtype(self, dtype: torch.dtype) -> Expr:
        return self.expr if dtype == torch.float64 else self.in_float32 or self.expr

    def map(self, function: Callable[[Expr], Expr]) -> Traced:
        return Traced(self.kind, function(self.expr), self.in_float32 and function(self.in_float32))


@dataclass(frozen=True, eq=False)
class Clause:
    """One term, or masks joined by `|` and `~`."""

    variant: Variant
    packed: bool
    in_tree: bool = False

    @property
    def kind(self) -> str:
        return self.variant.kind if isinstance(self.variant, Term) else "mask"

    def missing(self, context: Context) -> set[str]:
        """The data and parameters that it needs and `context` lacks."""
        data = self.variant.data_names() | ({DOCUMENT_IDS} if self.packed else set())
        data |= {TREE_POSITIONS} if self.in_tree else set()
        return (data - set(context.data)) | (set(self.variant.params()) - set(context.params))

    @property
    def reads_heads(self) -> bool:
        """Whether its trace depends on the number of heads or on how they are sharded."""
        return any(
            name == "num_heads"
            or (p.layout is not None and p.layout.axes[-1:] == ("head",))
            or (p.layout is not None and "query" in p.layout.axes)
            for term in self.variant.terms()
            for name, p in term.definition.parameters.items()
        )

    def traced(self, context: Context) -> Traced:
        if isinstance(self.variant, Term):
            return _trace_term(self.variant, context, self.packed)
        return Traced(self.kind, _trace(self.variant, context, self.packed))


def clauses(variant: Variant, packed: bool = False) -> Iterator[Clause]:
    if isinstance(variant, Both):
        for member in variant.members:
            yield from clauses(member, packed)
    elif isinstance(variant, Documents) and variant.inner is not None:
        yield Clause(Documents(None), packed=False)
        yield from clauses(variant.inner, packed=True)
    else:
        yield Clause(variant, packed)


def _trace(variant: Variant, context: Context, packed: bool) -> Expr:
    if isinstance(variant, Term):
        return _trace_term(variant, context, packed).expr
    inner = [_trace(v, context, packed or isinstance(variant, Documents)) for v in variant.operands]
    if isinstance(variant, Not):
        return ~inner[0]
    if isinstance(variant, Either):
        return functools.reduce(Expr.__or__, inner)
    if isinstance(variant, Documents):
        assert context.boundaries is not None
        inner.insert(0, context.boundaries.same_document)
    return functools.reduce(Expr.__and__, inner, TRUE)


def _trace_term(term: Term, context: Context, packed: bool) -> Traced:
    if term.definition is prefix_tree and context.paths:
        return Traced("mask", context.paths.before_end(Q, K))  # `bind_mask` hides later keys
    if term.kind == "mask" and context.inputs:  # its tiles follow from the values as they are now
        context = replace(context, inputs={})
    try:
        expr, asks_dtype = _formula(term, context, packed, torch.float64)
    except RuntimeError as error:  # some operators take only one dtype, and flex gives float32
        if term.kind != "score" or "double" not in str(error).lower():
            raise
        expr, asks_dtype = _formula(term, context, packed, torch.float32).result, False
    is_twofold = asks_dtype and term.kind == "score"
    in_float32 = _formula(term, context, packed, torch.float32).result if is_twofold else None
    return Traced(term.kind, expr, in_float32)


def _scope(context: Context, packed: bool) -> RowScope:
    boundaries = context.boundaries if packed else None
    if context.paths is not None:
        return PathScope(context, context.paths, boundaries)
    return RowScope(context) if boundaries is None else DocumentScope(context, boundaries)


def _formula(term: Term, context: Context, packed: bool, score_dtype: torch.dtype) -> Trace:
    scope, definition = _scope(context, packed), term.definition
    indices = {"score": cast(SCORE, score_dtype), "b": B, "h": H, "q": scope.q, "k": scope.k}
    given = [indices[i] for i in INDICES[term.kind]]

    def keywords() -> dict[str, Any]:
        return {name: _keyword(term, name, context, packed) for name in definition.parameters}

    def run(log: list[Entry] | None = None) -> Trace:
        is_score = term.kind != "mask"
        return trace(definition.function, given, keywords(), scope, context.inputs, is_score, log)

    if is_ours := in_catalog(definition):
        scope.length = None
    try:
        traced = run()
    except Exception:
        if not scope.gave_length:
            raise
        scope.length = None  # it needs a plain number, and the proof tells if the row's will do
        traced = run()
    result = scope.finished(_checked_result(term, traced.result))
    if not is_ours:
        prove(result, Subject(term, context, packed, score_dtype, keywords, run))
    if term.kind != "mask":
        for source in lineage(n.static for n in tables_of(result)):
            if source.recipe is not None:
                source.value = torch.empty_like(source.value, device="meta")
    return Trace(smoothed(result), traced.asks_dtype and not is_ours)


def _keyword(term: Term, name: str, context: Context, packed: bool) -> Any:
    layout, arguments = term.definition.parameters[name].layout, term.arguments
    label = f"{term.name}'s {name}"
    value: Any
    if name in term.learnable:
        declared, key = term.learnable[name], term.param_key(name)
        value, expected = context.params[key], declared.shape_for(context.num_heads, context.heads)
        if value.shape != expected:
            raise ValueError(f"params[{key!r}] must be {list(expected)}, got {list(value.shape)}")
        return context.table(label, value, POSITION, packed, declared.head_dim)
    if name in arguments:
        value = arguments[name]
    elif name == "num_heads":
        value = context.num_heads
    elif layout is LENGTH:
        if context.paths is not None:
            return PATH_LENGTH
        if packed and context.boundaries is not None:
            return context.boundaries.end_of(Q) - context.boundaries.start_of(Q)
        value = context.kv_len
    elif layout is SPAN:
        value = context.span(packed)
    elif layout is BATCH:
        value = context.batch
    else:
        value, label = context.data[name], f"data[{name!r}]"
        if layout is None and np.ndim(value):
            layout = TOKEN
    if value is None or isinstance(value, bool | str):
        return value
    return context.table(label, value, layout, packed)


def _checked_result(term: Term, result: Any) -> Expr:
    if term.kind == "mask":
        result = number(result, torch.bool) if isinstance(result, bool) else result
        if isinstance(result, Expr) and result.dtype == torch.bool:
            return result
        fix = "one boolean; end it with a comparison, such as `... > 0`, or with `.bool()`"
    else:
        if isinstance(result, Expr | int | float) and getattr(result, "dtype", None) != torch.bool:
            return cast(result, torch.float64)
        fix = "one number, the new score; a function that returns booleans is a mask"
    got = result.dtype if isinstance(result, Expr) else getattr(result, "shape", repr(result))
    where = quote(first_line(term.definition.function))
    raise TraceError(f"the {term.kind} {term.name} returned {got}, but must return {fix}.{where}")
