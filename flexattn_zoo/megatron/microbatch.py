"""One microbatch as a whole, across context-parallel ranks, and its plans."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import flexattn_zoo as fz
from flexattn_zoo.parallel.layouts import Layout
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, TREE_POSITIONS, Term
from flexattn_zoo.variants.catalog.branches import in_tree
from flexattn_zoo.variants.registry import in_catalog


@dataclass(eq=False)
class Microbatch:
    """Everything that plans depend on. All layers share it, so each variant is planned once."""

    rows: int
    heads: int
    q_len: int
    kv_len: int
    device: torch.device
    group: ProcessGroup | None = None  # None without context parallelism
    positions: Tensor | None = None  # [ranks, tokens]: the layout, where there is a group
    kv_positions: Tensor | None = None  # the keys' layout, if they have one of their own
    has_whole_keys: bool = False  # on every rank
    q_offset: int | str | None = None
    cu_seqlens: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    data: Mapping[str, Any] = field(default_factory=dict)
    is_packed: bool = True  # given documents, whether every variant keeps within them
    allowed: Tensor | None = None  # Megatron's dense mask, inverted
    causal_mask: bool = False  # the dense mask hides every later key
    plans: dict[fz.Variant, Any] = field(default_factory=dict)
    _sees_future: dict[fz.Variant, bool] = field(default_factory=dict)
    _readers: set[int] = field(default_factory=set)

    @cached_property
    def layout(self) -> Layout | None:
        return None if self.positions is None else Layout(self.positions)

    @property
    def own(self) -> Tensor:
        """The positions of this rank's tokens."""
        if self.positions is None or self.group is None:
            return torch.arange(self.q_len)
        return self.positions[self.group.rank()]

    def note_reader(self, reader: object) -> None:
        """Like batches share one object, but a plan's copy of what it captured lasts one pass."""
        if id(reader) in self._readers:
            self._readers.clear()
            for known in (self.plans, self._sees_future):
                for variant in [*filter(may_change, known)]:
                    del known[variant]
        self._readers.add(id(reader))

    def within_documents(self, variant: fz.Variant) -> fz.Variant:
        """And along the paths, if the batch is a prefix tree."""
        variant = in_tree(variant) if TREE_POSITIONS in self.data else variant
        packed = self.is_packed and DOCUMENT_IDS in self.data_names
        return fz.documents(variant) if packed and not variant.reads_documents else variant

    @property
    def data_names(self) -> set[str]:
        return {*self.data, *([] if self.cu_seqlens is None else [DOCUMENT_IDS])}

    def require_data(self, variant: fz.Variant) -> None:
        if missing := sorted(variant.data_names() - self.data_names):
            bounds = f"the documents' boundaries (cu_seqlens or {DOCUMENT_IDS!r})"
            names = (bounds if name == DOCUMENT_IDS else f"the data {name!r}" for name in missing)
            raise ValueError(
                f"{variant} reads {' and '.join(names)}, which this batch does not bring. Make "
                "the batch with flexattn_zoo.megatron.shard_batch. Megatron-LM's pretrain_gpt.py "
                "needs no such call."
            )

    def plan_options(self, *variants: fz.Variant) -> dict[str, Any]:
        """The keywords that plan these variants for this microbatch."""
        names = set().union(*(variant.data_names() for variant in variants))
        given = {**self.data, **({} if self.allowed is None else {"allowed": self.allowed})}
        return {
            "batch": self.rows,
            "heads": self.heads,
            "kv_len": self.kv_len,
            "q_offset": self.q_offset,
            "cu_seqlens": self.cu_seqlens,
            "cu_seqlens_q": self.cu_seqlens_q,
            "data": {name: value for name, value in given.items() if name in names},
            "device": self.device,
        }

    def plan(self, variant: fz.Variant) -> Any:
        if variant not in self.plans:
            options = self.plan_options(variant)
            plan: fz.Plan | fz.parallel.Plan
            if self.positions is None:
                plan = fz.plan(variant, self.q_len, **options)
            else:
                options["layout"] = self.positions
                options["kv_layout"] = "whole" if self.has_whole_keys else self.kv_positions
                plan = fz.parallel.plan(variant, self.q_len, len(self.positions), **options)
            self.plans[variant] = plan
        return self.plans[variant]

    def sees_future(self, variant: fz.Variant) -> bool:
        if variant not in self._sees_future:
            self._sees_future[variant] = self.plan(variant).sees_future
        return self._sees_future[variant]

    def keys_per_query(self, plan: Any) -> float:
        """The mean, over all rows and heads."""
        planned = plan.planned if self.positions is None else plan.layers[0].planned
        return planned.pairs / (self.rows * self.heads * self.q_len)


def may_change(variant: fz.Variant) -> bool:
    """Whether it reads anything that its user could refill or rebind between batches."""
    return any(map(_may_change, variant.terms()))


def _may_change(term: Term) -> bool:
    if any(isinstance(value, Tensor) for value in term.arguments.values()):
        return True
    if in_catalog(term.definition):
        return False
    function = term.definition.function
    if not inspect.isfunction(function) or function.__defaults__:
        return True
    captured = inspect.getclosurevars(function)
    return not all(map(inspect.ismodule, {**captured.globals, **captured.nonlocals}.values()))
