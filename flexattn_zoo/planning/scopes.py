"""Where a traced function's lookups land: in a whole row, one document of it, or one path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from flexattn_zoo._torch import OpOverload
from flexattn_zoo.formula import linear
from flexattn_zoo.formula.evaluate import grid
from flexattn_zoo.formula.expr import B, Expr, K, Q, apply, scalar, substitute, tables_of, variable
from flexattn_zoo.formula.meanings import Scope
from flexattn_zoo.formula.operators import name_of
from flexattn_zoo.formula.refusals import refuse
from flexattn_zoo.formula.tables import Table
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.documents import QUERY_ROW, Boundaries
from flexattn_zoo.planning.paths import Paths
from flexattn_zoo.planning.regions import CPU, per_token

PATH_LENGTH = variable("path_length")  # no formula may keep it, as a prefix has many


def _simplified(index: Expr) -> Expr:
    return linear.total(linear.terms(index))


class RowScope(Scope):
    def __init__(self, context: Context) -> None:
        self.context, self.q, self.k = context, Q, K

    def index(self, source: Table, indices: Sequence[Expr]) -> list[Expr]:
        context, moved = self.context, list(indices)
        for dim, (axis, size) in enumerate(
            zip(source.axes or (), source.value.shape, strict=False)
        ):
            is_by_position = moved[dim].reads & {"q", QUERY_ROW.static} == {"q"}
            if axis == "query" and size == context.q_len and is_by_position:
                moved[dim] = _simplified(moved[dim] - Q + QUERY_ROW)
            if axis == "pair" and len(moved) == 4 and size == context.heads != context.num_heads:
                moved[dim] = moved[dim] - scalar(context.head_offset)
        return super().index(source, moved)

    def finished(self, formula: Expr) -> Expr:
        return formula


class PartScope(RowScope):
    """The function counts positions in a part of the row; its data spans the whole row."""

    place: str
    parts: str
    way_out = ""
    along: Boundaries | Paths

    def refuse_captured(self, source: Table, indices: Sequence[Expr]) -> None:
        if source.axes is None and any(map(self._is_position, indices)):
            raise refuse(
                f"{self.place}, a captured tensor indexed by q or k could mean the position in "
                f"the {self.parts[:-1]} or in the row. Make it a keyword parameter annotated "
                f"fz.PerToken ([batch, tokens]) or fz.PerPosition{self.way_out}"
            )

    def _is_position(self, index: Expr) -> bool:
        while index.op == "cast":
            index = index.args[0]
        weights = {n: w for n, w in linear.terms(index).items() if n.reads}
        return weights in (linear.terms(self.q), linear.terms(self.k))

    def mixing(self, operator: OpOverload, source: Table, dim: Any) -> Callable[..., Any]:
        if name_of(operator) == "cumsum" and dim == 1 and (source.axes or ())[1:2] == ("token",):
            return self.along.cumsum
        raise refuse(
            f"{self.place}, `{name_of(operator)}` would mix the data of different {self.parts}. "
            "Pointwise operators, `cumsum(1)` and operators on later dimensions keep them apart; "
            "compute anything else beforehand"
        )


class DocumentScope(PartScope):
    place, parts, way_out = (
        "inside documents(...)",
        "documents",
        ", or move it out of documents(...)",
    )

    def __init__(self, context: Context, boundaries: Boundaries) -> None:
        super().__init__(context)
        self.along = self.boundaries = boundaries
        self.q, self.k = Q - boundaries.start_of(Q), K - boundaries.start_of(K)
        self.length = boundaries.end_of(Q) - boundaries.start_of(Q)

    def index(self, source: Table, indices: Sequence[Expr]) -> list[Expr]:
        moved, queries = list(indices), self.boundaries.queries
        self.refuse_captured(source, indices)
        for dim, (axis, size) in enumerate(
            zip(source.axes or (), source.value.shape, strict=False)
        ):
            at = moved[dim]
            if axis == "query" and queries and size == self.context.q_len:
                own = QUERY_ROW - queries.rows.start_of(QUERY_ROW)
                at = _simplified(at - self.q + own) if "q" in at.reads else at
                moved[dim] = self._within(at, queries.rows, QUERY_ROW, size)
            elif axis in ("token", "query"):
                token = K if at.reads & {"q", "k"} == {"k"} else Q
                moved[dim] = self._within(at, self.boundaries, token, size)
            elif axis == "document":
                moved[dim] = substitute(at, {B: self.boundaries.number_of(Q)})
        return super().index(source, moved)

    def _within(self, index: Expr, bounds: Boundaries, token: Expr, size: int) -> Expr:
        """As on the document's own data: negative from its end, and out of range beyond it."""
        start = bounds.start_of(token)
        plain = _simplified(index + start)
        if plain is token and not (token is Q and bounds.queries):
            return plain
        length = bounds.end_of(token) - start
        is_beyond = (index >= length) | (index + length < 0)
        is_pair = "k" in index.reads and token is not K
        is_real = self.boundaries.same_document if is_pair else length >= 1
        inside = start + index % apply("maximum", length, 1)
        return apply("where", is_beyond & is_real, scalar(size), inside)

    def finished(self, formula: Expr) -> Expr:
        return self.boundaries.without_offsets(formula)


class PathScope(PartScope):
    """`documents` are given inside `documents(...)`, for data that has an entry for each."""

    place, parts = "in a prefix tree", "sequences"

    def __init__(self, context: Context, paths: Paths, documents: Boundaries | None) -> None:
        super().__init__(context)
        self.along = self.paths = paths
        self.q, self.k, self.length = paths.depth_of(Q), paths.depth_of(K), PATH_LENGTH
        self.documents = documents

    def index(self, source: Table, indices: Sequence[Expr]) -> list[Expr]:
        self.refuse_captured(source, indices)
        moved, axes = list(indices), zip(source.axes or (), source.value.shape, strict=False)
        for dim, (axis, size) in enumerate(axes):
            if axis in ("token", "query") and size > 1:
                moved[dim] = self._token_at(moved[dim])
            elif axis == "document" and self.documents:
                moved[dim] = substitute(moved[dim], {B: self.documents.number_of(Q)})
        return super().index(source, moved)

    def _token_at(self, position: Expr) -> Expr:
        token, own = (K, self.k) if "k" in position.reads else (Q, self.q)
        if _simplified(position) is own:
            return token
        is_fixed = not any(n.static.live for n in tables_of(position))
        if is_fixed and position.reads <= {"b", token.static}:
            rows, tokens = self.context.batch, self.context.kv_len
            depth = per_token(position, grid((rows, 1, tokens, tokens), CPU))[:, 0]
            if np.all((depth >= 0) & (depth <= self.paths.depth)):
                return self.paths.ancestor_of(token, depth)
        raise refuse(
            "in a prefix tree, what follows a token differs between branches. Read per-token data "
            "at q, at k, or at a fixed position from 0 up to one of them, such as "
            "`(k - 1).clamp(min=0)`; compute anything else beforehand"
        )

    def finished(self, formula: Expr) -> Expr:
        if PATH_LENGTH.static in formula.reads:
            raise refuse(
                "in a prefix tree, a shared token lies in sequences of several lengths, so no term "
                "can read the length; pack such sequences with documents(...) instead"
            )
        return self.paths.by_slots(formula)
