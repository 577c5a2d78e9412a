"""A case's inputs: its variant, documents, data, parameters and tensors."""

from __future__ import annotations

import itertools
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import flexattn_zoo as fz
from flexattn_zoo import costs
from flexattn_zoo.bench.case import ROW_ZIGZAG, Case, Shape, document_lengths
from flexattn_zoo.bench.data import read_data
from flexattn_zoo.parallel.layouts import zigzag
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.program import Program
from flexattn_zoo.variants import registry
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, Term
from flexattn_zoo.variants.annotations import TOKEN, Layout
from flexattn_zoo.variants.catalog import examples


class Workload:
    """The same on every rank and for every contender."""

    def __init__(self, case: Case, device: torch.device) -> None:
        self.case, self.device, self.variant = case, device, fz.parse(case.variant)
        self.shape, self.dtype = Shape.parse(case.shape), getattr(torch, case.dtype)
        self.for_peers = fz.parse(case.known_as) if case.known_as else self.variant
        self.trains = case.passes != "forward"
        self.sizes = costs.Sizes(case.batch, *self.shape, self.dtype.itemsize, self.trains)
        self.generator = torch.Generator().manual_seed(0)
        self.data = self._data()  # constant, so it goes to the plan
        learned = {name: self.data.pop(name) for name in case.learned if name in self.data}
        self.learned = {name: self._leaf(name, value) for name, value in learned.items()}
        self.params = {
            key: self._leaf(key, self._trained(param.create(self.shape.heads)))
            for key, param in self.variant.params().items()
        }

    def _leaf(self, name: str, value: Any) -> Tensor:
        value = torch.as_tensor(value)
        if not value.is_floating_point():
            raise ValueError(f"the data {name!r} holds {value.dtype}, so it cannot be learned")
        return torch.nn.Parameter(value.to(self.device, torch.float32), self.trains)

    def _trained(self, initial: Tensor) -> Tensor:
        """Many parameters start at 0, where a kernel that ignored them would pass the check."""
        return initial + 0.1 * torch.rand(initial.shape, generator=self.generator)

    def _data(self) -> dict[str, Any]:
        data: dict[str, Any] = {}
        for term in self.variant.terms():
            for name in sorted(set(term.unbound) - {DOCUMENT_IDS} - data.keys()):
                layout = term.definition.parameters[name].layout or TOKEN
                if name in self.case.data:
                    data[name] = self._drawn(name, self.case.data[name], layout)
                else:
                    data[name] = self._sample(term, name)
        return {n: v.to(self.device) if isinstance(v, Tensor) else v for n, v in data.items()}

    def _sample(self, term: Term, name: str) -> Any:
        if registry.in_catalog(term.definition):
            return examples.sample(name, self.case.tokens, self.case.batch, self.shape.heads)
        raise ValueError(
            f"{term.name} reads the data {name!r}; give it as --data FILE, or draw it with "
            f"--data {name}=integers:N or {name}=normal"
        )

    def _drawn(self, name: str, spec: str, layout: Layout) -> Any:
        if Path(spec).suffix or os.path.isfile(spec):
            if name not in (saved := read_data(Path(spec))):
                raise ValueError(f"{spec} holds no {name!r}")
            return saved[name]
        case = self.case
        count = sum(map(len, Batch(self).lengths)) if self.variant.reads_documents else case.batch
        sizes = {"row": case.batch, "head": self.shape.heads, "pair": 1, "document": count}
        size = [sizes.get(axis, case.tokens) for axis in layout.axes_of(4) or ("token",)]
        law, _, limit = spec.partition(":")
        if spec == "normal":
            return torch.randn(size, generator=self.generator)
        if law == "integers" and limit.isdecimal() and 0 < int(limit) < 2**63:
            return torch.randint(int(limit), size, generator=self.generator)
        raise ValueError(f"the data {name!r} must be integers:N, normal or a file, got {spec!r}")

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """q, k, v and the output's gradient."""
        heads, kv_heads, dim, v_dim = self.shape
        generator = torch.Generator(self.device).manual_seed(0)
        options = {"generator": generator, "dtype": self.dtype, "device": self.device}
        sizes = ((heads, dim), (kv_heads, dim), (kv_heads, v_dim), (heads, v_dim))
        batch, tokens = self.case.batch, self.case.tokens
        return tuple(torch.randn(batch, h, tokens, d, **options) for h, d in sizes)  # type: ignore[call-overload]

    @property
    def leaves(self) -> list[Tensor]:
        """What needs gradients besides q, k and v."""
        return [*self.learned.values(), *self.params.values()]


class Batch:
    """A workload with one draw of its documents."""

    def __init__(self, workload: Workload, draw: int = 0) -> None:
        self.workload, case = workload, workload.case
        self.is_packed = workload.variant.reads_documents
        self.lengths = [
            document_lengths(case.documents, case.tokens, draw * case.batch + row)
            if self.is_packed
            else [case.tokens]
            for row in range(case.batch)
        ]
        lengths = torch.tensor(list(itertools.chain(*self.lengths)))
        self.cu_seqlens = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])  # through all rows
        self.longest = int(lengths.max())

    @cached_property
    def document_ids(self) -> Tensor:
        return torch.repeat_interleave(self.cu_seqlens.diff()).view(len(self.lengths), -1)

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """The boundaries and the constant data, as `fz.plan` takes them."""
        data = self.workload.data
        if not self.is_packed:
            return {"data": data}
        if len(self.lengths) == 1:
            return {"data": data, "cu_seqlens": self.cu_seqlens}
        return {"data": data | {DOCUMENT_IDS: self.document_ids}}

    @property
    def sizes(self) -> dict[str, Any]:
        return {"batch": self.workload.case.batch, "heads": self.workload.shape.heads}

    def plan(self) -> fz.Plan:
        work = self.workload
        tokens, keywords = work.case.tokens, self.keywords | self.sizes
        return fz.plan(work.variant, tokens, device=work.device, **keywords)

    def spread(self, ranks: int, **options: Any) -> fz.parallel.Plan:
        work, keywords = self.workload, self.keywords | self.sizes | options
        if options.get("layout") == ROW_ZIGZAG:
            keywords["layout"] = zigzag(work.case.tokens, ranks).positions
        return fz.parallel.plan(work.variant, work.case.tokens, ranks, **keywords)

    @cached_property
    def program(self) -> Program:
        """The traced variant, with its parameters and all its data."""
        work, (batch, heads) = self.workload, self.sizes.values()
        tokens, given = work.case.tokens, {"data": work.learned, "params": work.params}
        call = Context(tokens, tokens, batch, heads, num_heads=heads, device=work.device, **given)  # type: ignore[arg-type]
        planned = self.plan().planned
        return planned.bind(planned.context_for(call))

    @cached_property
    def pairs(self) -> int:
        """The visible pairs, over all rows and heads."""
        if (lists := self.program.lists) is None:
            return self.program.mask.pairs(**self.sizes)
        size, top_k = lists.width, lists.count
        position = torch.cat([torch.arange(n) for row in self.lengths for n in row])
        keys = position % size + 1 + (position // size).clamp(max=top_k - 1) * size
        return int(keys.sum()) * self.workload.shape.heads
