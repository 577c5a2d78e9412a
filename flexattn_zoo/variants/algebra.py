"""Variants as immutable values, and the operators that combine them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from flexattn_zoo.variants.params import Param

MAX_TERMS = 256
MAX_NESTING = 32
DOCUMENT_IDS = "document_ids"
TREE_POSITIONS = "tree_position_ids"


class Variant:
    """A mask, a score change, or a combination of them. `str` gives what `fz.parse` reads."""

    @property
    def operands(self) -> tuple[Variant, ...]:
        return ()

    @property
    def parts(self) -> tuple[Variant, ...]:
        """The operands of a top-level `&`; otherwise the variant itself."""
        return self.operands if isinstance(self, Both) else (self,)

    def walk(self) -> Iterator[Variant]:
        yield self
        for operand in self.operands:
            yield from operand.walk()

    def terms(self) -> Iterator[Term]:
        return (v for v in self.walk() if isinstance(v, Term))

    def data_names(self) -> set[str]:
        """What it reads from `data=`, the document boundaries included."""
        names = {name for term in self.terms() for name in term.unbound}
        packed = any(isinstance(v, Documents) for v in self.walk())
        return names | {DOCUMENT_IDS} if packed else names

    @property
    def reads_documents(self) -> bool:
        return DOCUMENT_IDS in self.data_names()

    @property
    def reads_tree(self) -> bool:
        return TREE_POSITIONS in self.data_names()

    def params(self) -> dict[str, Param]:
        """Its learnable parameters, by the key that they are saved under."""
        owners: dict[str, Term] = {}
        found = {}
        for term in self.terms():
            for name, declared in term.learnable.items():
                key = term.param_key(name)
                if owners.setdefault(key, term) != term:
                    raise ValueError(
                        f"{owners[key]} and {term} would both be saved as {key!r}; define one of "
                        "them under another name"
                    )
                found[key] = declared
        return dict(sorted(found.items()))

    def __and__(self, other: Variant) -> Variant:
        for one, rest in ((self, _operand("&", other)), (other, self)):
            for term in one.terms():
                if term.definition.when_joined is not None:
                    term.definition.when_joined(term, rest)
        return Both(self.parts + other.parts)

    def __or__(self, other: Variant) -> Variant:
        sides = (pure_mask("`|`", v) for v in (self, _operand("|", other)))
        return Either(sum((v.operands if isinstance(v, Either) else (v,) for v in sides), ()))

    def __invert__(self) -> Variant:
        return Not(pure_mask("`~`", self))

    def __bool__(self) -> bool:
        raise TypeError("a variant has no truth value: write `a & b`, `a | b` and `~a`")

    def __post_init__(self) -> None:
        if sum(1 for _ in self.terms()) > MAX_TERMS or _nesting(self) > MAX_NESTING:
            raise ValueError(
                f"a variant may have {MAX_TERMS} terms, nested {MAX_NESTING} deep; write one mask "
                "that looks the cases up in a tensor"
            )

    def __repr__(self) -> str:
        return str(self)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        # Looked up late: only Jupyter asks, and pictures sit on top of everything else.
        return importlib.import_module("flexattn_zoo.plots").mimebundle(self)


def _nesting(variant: Variant) -> int:
    return 1 + max(map(_nesting, variant.operands), default=0)


def _operand(operator: str, value: Any) -> Variant:
    if not isinstance(value, Variant):
        raise TypeError(f"`{operator}` combines variants, but {describe_non_variant(value)}")
    return value


def describe_non_variant(value: Any) -> str:
    name = getattr(value, "__name__", "")
    if hasattr(value, "example"):
        return f"got {name} itself; call it, as in {name}()"
    if callable(value):
        return f"got the plain function {name}; wrap it with fz.from_flex, fz.mask or fz.score"
    return f"got {type(value).__name__}"


def pure_mask(taker: str, variant: Variant) -> Variant:
    for term in variant.terms():
        if term.kind != "mask":
            raise TypeError(f"{taker} takes masks, and {term} is not one; join it with `&`")
    return variant


class Defined(Protocol):
    """What a term reads of the `Definition` that made it."""

    function: Callable[..., Any]
    name: str
    kind: str
    registered: bool
    parameters: dict[str, Any]
    defaults: dict[str, Any]
    when_joined: Callable[[Term, Variant], None] | None


@dataclass(frozen=True, repr=False, eq=False)
class Term(Variant):
    """One function with its arguments. Tensor arguments compare by identity."""

    definition: Defined
    bound: tuple[tuple[str, Any], ...] = ()

    @property
    def name(self) -> str:
        return self.definition.name

    @property
    def kind(self) -> str:
        return self.definition.kind

    @property
    def arguments(self) -> dict[str, Any]:
        """Given arguments and defaults."""
        return self.definition.defaults | dict(self.bound)

    @property
    def unbound(self) -> list[str]:
        given = self.arguments
        return [n for n, p in self.definition.parameters.items() if n not in given and p.is_data]

    @property
    def learnable(self) -> dict[str, Param]:
        given = self.arguments
        return {name: v.sized(given) for name, v in given.items() if isinstance(v, Param)}

    def param_key(self, name: str) -> str:
        return f"{self.name}_{name}"

    def _key(self) -> tuple[Any, ...]:
        given = sorted(self.arguments.items())
        values = ((n, id(v) if isinstance(v, Tensor) else v, type(v)) for n, v in given)
        return self.definition.function, self.kind, *values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def __str__(self) -> str:
        if not self.definition.registered:
            return f"from_flex({self.kind}_mod=<{self.name}>)"
        shown, by_position, given = [], True, dict(self.bound)
        for name, parameter in self.definition.parameters.items():
            by_position &= name in given and parameter.is_data
            if name in given:
                shown.append(("" if by_position else f"{name}=") + _literal(given[name]))
        return f"{self.name}({', '.join(shown)})"


def _literal(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"<tensor {list(value.shape)}>"
    return f"[{', '.join(map(_literal, value))}]" if isinstance(value, tuple) else repr(value)


@dataclass(frozen=True, repr=False)
class Both(Variant):
    members: tuple[Variant, ...]

    @property
    def operands(self) -> tuple[Variant, ...]:
        return self.members

    def __str__(self) -> str:
        return " & ".join(f"({v})" if isinstance(v, Either) else str(v) for v in self.members)


@dataclass(frozen=True, repr=False)
class Either(Variant):
    members: tuple[Variant, ...]

    @property
    def operands(self) -> tuple[Variant, ...]:
        return self.members

    def __str__(self) -> str:
        return " | ".join(f"({v})" if isinstance(v, Both) else str(v) for v in self.members)


@dataclass(frozen=True, repr=False)
class Not(Variant):
    inner: Variant

    @property
    def operands(self) -> tuple[Variant, ...]:
        return (self.inner,)

    def __str__(self) -> str:
        return f"~({self.inner})" if isinstance(self.inner, Both | Either) else f"~{self.inner}"


@dataclass(frozen=True, repr=False)
class Documents(Variant):
    inner: Variant | None

    @property
    def operands(self) -> tuple[Variant, ...]:
        return () if self.inner is None else (self.inner,)

    def __str__(self) -> str:
        return f"documents({'' if self.inner is None else self.inner})"
