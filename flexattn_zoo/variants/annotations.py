"""Annotations that say what a variant's keyword parameter holds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from torch import Tensor

__all__ = [
    "PerDocument",
    "PerHead",
    "PerPair",
    "PerPosition",
    "PerQuery",
    "PerRow",
    "PerToken",
    "SequenceLength",
]


@dataclass(frozen=True)
class Layout:
    """What a tensor's leading dimensions count, so that packing and sharding can follow them."""

    axes: tuple[str, ...]
    shape: str

    def axes_of(self, ndim: int) -> tuple[str, ...]:
        if self is PAIR:
            return ("row", *("pair",) * (ndim - 3), "query", "token")
        return self.axes


@dataclass(frozen=True)
class Must:
    """A condition on a number, or on each number of a list."""

    holds: Callable[[Any], bool]
    be: str


TOKEN = Layout(("row", "token"), "[batch, tokens, ...]")
QUERY = Layout(("row", "query"), "[batch, queries, ...]")
HEAD = Layout(("row", "token", "head"), "[batch, tokens, heads]")
PAIR = Layout(("row", "query", "token"), "[batch, ..., queries, keys]")
ROW = Layout(("row",), "[batch, ...]")
DOCUMENT = Layout(("document",), "[documents, ...]")
POSITION = Layout((), "any shape")
LENGTH = Layout((), "a number")
SPAN = Layout((), "a size")
BATCH = Layout((), "a number of rows")

PerToken = Annotated[Tensor, TOKEN]
PerQuery = Annotated[Tensor, QUERY]
PerHead = Annotated[Tensor, HEAD]
PerPair = Annotated[Tensor, PAIR]
PerRow = Annotated[Tensor, ROW]
PerDocument = Annotated[Tensor, DOCUMENT]
PerPosition = Annotated[Tensor, POSITION]
SequenceLength = Annotated[Tensor, LENGTH]
# Exceeds every position and distance. Unlike the length, `int` can read it inside documents(...).
Span = Annotated[Tensor, SPAN]
BatchSize = Annotated[Tensor, BATCH]

Positive = Annotated[int, Must(lambda n: n > 0, "positive")]
NonNegative = Annotated[int, Must(lambda n: n >= 0, "zero or more")]
PositiveFloat = Annotated[float, Must(lambda x: 0 < x < float("inf"), "positive and finite")]
