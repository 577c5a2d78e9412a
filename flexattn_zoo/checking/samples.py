"""The inputs that a variant is tried on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.planning.context import whole_number
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, TREE_POSITIONS, Term, Variant
from flexattn_zoo.variants.annotations import TOKEN, Layout
from flexattn_zoo.variants.catalog import examples
from flexattn_zoo.variants.registry import suggestion

LENGTHS = (1, 127, 129, 256, 321)  # around the 128-token tiles
MAX_PAIRS = 1 << 26

Data = Mapping[str, Any] | Callable[[int], Mapping[str, Any]]


def layout_of(term: Term, name: str) -> Layout | None:
    """Data is per token unless it is annotated; an argument is only what it is annotated as."""
    return term.definition.parameters[name].layout or (TOKEN if name in term.unbound else None)


def axes_of(layout: Layout | None, value: Any) -> tuple[str, ...]:
    ndim = getattr(value, "ndim", 0)
    return layout.axes_of(ndim)[:ndim] if layout and ndim else ()


def tokens_of(value: Tensor, axes: Sequence[str], start: int, stop: int) -> Tensor:
    for dim, axis in enumerate(axes):
        if axis in ("token", "query") and value.shape[dim] > 1:
            value = value.narrow(dim, start, stop - start)
    return value


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    tensor = torch.as_tensor(value)
    return torch.as_tensor(value, dtype=torch.float64) if tensor.is_floating_point() else tensor


@dataclass(frozen=True)
class Sample:
    """All floating tensors but the masks' data are float64, and hold values that float32 holds."""

    variant: Variant
    q: Tensor
    k: Tensor
    v: Tensor
    upstream: Tensor
    data: dict[str, Any]
    params: dict[str, Tensor]

    @property
    def tokens(self) -> int:
        return self.k.shape[2]

    @property
    def learned_data(self) -> list[str]:
        read = {n for term in self.variant.terms() if term.kind != "mask" for n in term.unbound}
        floats = (
            n for n, x in self.data.items() if isinstance(x, Tensor) and x.is_floating_point()
        )
        return [name for name in floats if name in read]

    def leaves(self) -> dict[str, Tensor]:
        found = {"q": self.q, "k": self.k, "v": self.v} | self.params
        return found | {f"data[{name!r}]": self.data[name] for name in self.learned_data}

    def cast(self, dtype: torch.dtype, device: torch.device, grad: bool = True) -> Sample:
        def leaf(x: Tensor, least: torch.dtype = dtype) -> Tensor:
            return x.detach().to(device, torch.promote_types(dtype, least)).requires_grad_(grad)

        data = {n: x.to(device) if isinstance(x, Tensor) else x for n, x in self.data.items()}
        data |= {name: leaf(data[name], torch.float32) for name in self.learned_data}
        params = {key: leaf(x, torch.float32) for key, x in self.params.items()}
        qkv = (leaf(x) for x in (self.q, self.k, self.v))
        return Sample(self.variant, *qkv, self.upstream.to(device, dtype), data, params)  # type: ignore[call-arg, arg-type]

    def with_others_at(self, changed: Tensor, seed: int) -> Sample:
        """With other q, k, v and per-token data where `changed`, `[batch or 1, tokens]`."""
        generator = torch.Generator().manual_seed(seed)
        donors = torch.randint(self.tokens, (self.tokens,), generator=generator)

        def mixed(x: Tensor) -> Tensor:
            where = changed.all(0, keepdim=True) if len(x) == 1 else changed
            return x[:, donors].where(where.to(x.device)[(..., *[None] * (x.ndim - 2))], x)

        data, layouts = dict(self.data), _layouts(self.variant)
        for name in data.keys() - {DOCUMENT_IDS, TREE_POSITIONS}:
            axes = axes_of(layouts[name], data[name])
            if axes[1:2] in (("token",), ("query",)) and "token" not in axes[2:]:
                data[name] = mixed(data[name])
        q, k, v = (mixed(x.transpose(1, 2)).transpose(1, 2) for x in (self.q, self.k, self.v))
        return replace(self, q=q, k=k, v=v, data=data)


def _layouts(variant: Variant) -> dict[str, Layout | None]:
    found = {name: layout_of(term, name) for term in variant.terms() for name in term.unbound}
    return found | {DOCUMENT_IDS: TOKEN}


def _sizes(tensors: Sequence[tuple[Any, tuple[str, ...]]], *wanted: str) -> Iterator[int]:
    for value, axes in tensors:
        sizes = zip(axes, getattr(value, "shape", ()), strict=False)
        yield from (size for axis, size in sizes if axis in wanted and size > 1)


class Sampler:
    """Fits the lengths and the batch to whatever tensors the user has given."""

    def __init__(
        self,
        variant: Variant,
        lengths: int | Sequence[int] | None,
        batch: int | None,
        sizes: tuple[int, int, int],
        data: Data,
        params: Mapping[str, Tensor],
    ) -> None:
        self.variant, self.sizes, self.data, self.params = variant, sizes, data, params
        for key in params.keys() - variant.params().keys():
            raise ValueError(f"the variant has no learnable parameter {key!r}")
        if lengths is not None:
            listed = lengths if isinstance(lengths, Sequence) else [lengths]
            lengths = sorted({whole_number("a length", n, 1) for n in listed})
            if not lengths:
                raise ValueError("lengths is empty; give at least one")
        bound = [
            (tensor := as_tensor(value), axes_of(layout_of(term, name), tensor))
            for term in variant.terms()
            for name, value in term.arguments.items()
            if isinstance(value, Tensor | tuple) and layout_of(term, name)
        ]
        first = self._given((lengths or LENGTHS)[-1])
        given = [(x, axes_of(_layouts(variant)[name], x)) for name, x in first.items()]
        by_row = ("row",) if variant.reads_documents else ("row", "document")
        rows = max(_sizes(bound + given, *by_row), default=2)
        self.batch = rows if batch is None else whole_number("batch", batch, 1)
        self.given_length = (
            None if callable(data) else max(_sizes(given, "token", "query"), default=None)
        )
        self.lengths = lengths or self._fitting(bound, given)
        if self.given_length and self.lengths[-1] > self.given_length:
            raise ValueError(
                f"the data has {self.given_length} tokens, too few for a length of "
                f"{self.lengths[-1]}; give a function, data=lambda tokens: {{...}}"
            )
        if (pairs := self.batch * sizes[0] * self.lengths[-1] ** 2) > MAX_PAIRS:
            raise ValueError(
                f"the check holds all {pairs:,} scores in float64, and stops at {MAX_PAIRS:,}; "
                "use shorter lengths, or a smaller batch or fewer heads"
            )

    def _fitting(self, bound: list[Any], given: list[Any]) -> list[int]:
        if fixed := max(_sizes(bound, "token", "query"), default=None):
            return [fixed]
        if self.given_length is None:
            return list(LENGTHS)
        if self.variant.reads_documents and any(_sizes(bound + given, "document")):
            return [self.given_length]  # fewer tokens would hold fewer documents
        shorter = [n for n in LENGTHS if n < self.given_length]
        is_affordable = self.batch * self.sizes[0] * self.given_length**2 <= MAX_PAIRS // 8
        return [*shorter, self.given_length] if is_affordable or not shorter else shorter

    def _given(self, tokens: int) -> dict[str, Any]:
        data = self.data(tokens) if callable(self.data) else self.data
        if not isinstance(data, Mapping):
            raise TypeError(
                "data must map names to tensors, or be a function of the length that returns such "
                f"a mapping, got {type(data).__name__}"
            )
        names = self.variant.data_names()
        for name in data.keys() - names:
            hint = (
                "; wrap it in documents(...)"
                if name == DOCUMENT_IDS
                else suggestion(str(name), names)
            )
            raise ValueError(f"the variant reads no data {name!r}{hint}")
        is_static = bool | str | None
        return {
            n: x if isinstance(x, is_static) else as_tensor(x).detach() for n, x in data.items()
        }

    def draw(self, tokens: int, seed: int = 0) -> Sample:
        (heads, kv_heads, size), data = self.sizes, self._given(tokens)
        if self.given_length:
            layouts = _layouts(self.variant)
            data = {n: tokens_of(x, axes_of(layouts[n], x), 0, tokens) for n, x in data.items()}
        for name in sorted(self.variant.data_names() - data.keys()):
            try:
                data[name] = examples.sample(name, tokens, self.batch, heads, seed)
            except ValueError:
                raise ValueError(
                    f"{self.variant} reads the data {name!r}: pass data={{{name!r}: tensor}}, or a "
                    "function of the length that returns that"
                ) from None
        generator = torch.Generator().manual_seed(seed + tokens)
        q, k, v, upstream = (  # every dtype holds these values, so one oracle serves them all
            torch.randn(self.batch, n, tokens, size, generator=generator).bfloat16().half().double()
            for n in (heads, kv_heads, kv_heads, heads)
        )
        sample = Sample(self.variant, q, k, v, upstream, data, self._params(generator))
        rounded = {name: data[name].float().double() for name in sample.learned_data}
        return replace(sample, data=data | rounded)

    def _params(self, generator: torch.Generator) -> dict[str, Tensor]:
        """Near their initial values, but without the zeros and ties that would hide a mistake."""
        found = {}
        for key, declared in self.variant.params().items():
            with torch.random.fork_rng(devices=[]):
                torch.set_rng_state(generator.get_state())
                initial = declared.create(self.sizes[0])
            noise = torch.rand(initial.shape, generator=generator) - 0.5
            found[key] = torch.where(initial == 0, 2 * noise, initial * (1 + noise / 2))
        return {key: x.detach().float().double() for key, x in (found | dict(self.params)).items()}
