"""One microbatch as a whole, across context-parallel ranks, and its plans."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import flexattn_zoo as fz
from flexattn_zoo.formula.tables import sent
from flexattn_zoo.parallel import layouts
from flexattn_zoo.planning.tiles import TILE
from flexattn_zoo.variants.algebra import DOCUMENT_IDS
from flexattn_zoo.variants.annotations import TOKEN

DATA = "attention_data"  # among a microbatch's `model_kwargs`
# What a variant may read of every microbatch, and torchtitan's name for it.
STANDARD = {"tokens": "input"} | {name: name for name in ("labels", "positions", "padding_mask")}


@dataclass(eq=False)
class Planner:
    """What a model's layers, its data loaders and its load balancer share."""

    variants: tuple[fz.Variant, ...]  # one for each layer
    heads: int
    ranks: int
    layout: str
    allow_future: bool
    rank: int | None = None  # known from the first microbatch on

    def __deepcopy__(self, memo: dict[int, Any]) -> Planner:
        return self  # torchtitan copies its configs, and its model for each pipeline stage

    def to_dict(self) -> dict[str, Any]:
        """For torchtitan's record of the run."""
        return {"ranks": self.ranks, "layout": self.layout, "allow_future": self.allow_future}

    def data_of(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """What the variants read, as a batch of one row."""
        own = dict(inputs.get(DATA, {}))
        given = {name: inputs[key] for name, key in STANDARD.items() if key in inputs} | own
        data = {}
        for term in (term for variant in self.variants for term in variant.terms()):
            for name in sorted(set(term.unbound) - {DOCUMENT_IDS}):
                if name not in given:
                    raise ValueError(
                        f"{term} reads the data {name!r}, and this microbatch brings only "
                        f"{', '.join(given)}. Have the collator add it, as model_kwargs="
                        f"{{{DATA!r}: {{{name!r}: tensor}}}}, and set the data loaders before "
                        "calling with_flex_attention."
                    )
                has_rows = "row" in (term.definition.parameters[name].layout or TOKEN).axes
                data[name] = torch.as_tensor(given[name])[None] if has_rows else given[name]
        if unread := sorted(own.keys() - data.keys()):
            raise ValueError(
                f"No layer reads {DATA}[{unread[0]!r}]; remove it. Documents begin where "
                "`positions` is 0."
            )
        return data


class Microbatch:
    """The attention metadata of every layer. FSDP2 would copy a dataclass for each."""

    group: ProcessGroup | None = None
    permutation: Tensor | None = None

    def __init__(self, planner: Planner, inputs: Mapping[str, Any], device: str) -> None:
        positions = inputs["positions"].cpu()
        if positions.ndim != 1:
            raise ValueError(f"positions must be [tokens], got shape {list(positions.shape)}")
        self.planner, self.device, self.tokens = planner, device, len(positions)
        starts = (positions[1:] == 0).nonzero()[:, 0] + 1
        self.cu_seqlens = [0, *starts.tolist(), self.tokens]
        self.data = planner.data_of(inputs)
        self._plan(planner.ranks, planner.layout)
        for plan in () if planner.allow_future else dict.fromkeys(self.plans):
            if plan.sees_future:
                raise ValueError(
                    f"{plan.text} lets a token see later ones, which gives its label away. The "
                    "variant replaces torchtitan's causal mask: add `& causal()`, or set "
                    "`allow_future: true` if that is what you want."
                )

    def _plan(self, ranks: int, layout: str | Tensor) -> None:
        variants = self.planner.variants
        options: dict[str, Any] = {"heads": self.planner.heads, "device": self.device}
        options["cu_seqlens"] = self.cu_seqlens
        plans: dict[fz.Variant, Any] = {}
        if ranks == 1:
            for variant in dict.fromkeys(variants):
                data = {n: x for n, x in self.data.items() if n in variant.data_names()}
                plans[variant] = fz.plan(variant, self.tokens, data=data, **options)
        else:
            if layout == "zigzag":  # torchtitan's is of the whole row, not of each document
                layout = layouts.zigzag(self.tokens, ranks).positions
            whole = fz.parallel.plan(
                variants, self.tokens, ranks, layout=layout, data=self.data, **options
            )
            self.positions = whole.layout.positions
            if self.positions.numel() != self.tokens:
                raise ValueError(
                    f"This layout would pad {self.tokens} tokens on {ranks} ranks, and "
                    f"torchtitan cannot. Make a microbatch's tokens a multiple of {TILE * ranks}."
                )
            plans = {v: whole.select(variants.index(v)) for v in dict.fromkeys(variants)}
            if self.planner.rank is not None and ranks == self.planner.ranks:
                for plan in plans.values():
                    plan.for_rank(self.planner.rank)
        self.plans = [plans[variant] for variant in variants]

    def permute(self, device: torch.device) -> Tensor:
        """The plans' layout, as a load balancer gives it."""
        self.permutation = sent(self.positions.view(1, -1), device)
        return self.permutation

    def follow(self, group: ProcessGroup, permutation: Tensor | None) -> None:
        """Take the layout that torchtitan is about to use, which as a rule is the planned one."""
        if permutation is None or permutation is not self.permutation:
            order = torch.arange(self.tokens) if permutation is None else permutation.cpu().long()
            if not torch.equal(layout := order.view(group.size(), -1), self.positions):
                self._plan(group.size(), layout)
        elif len(self.positions) != group.size():
            self._plan(group.size(), self.positions.view(group.size(), -1))
        for plan in dict.fromkeys(self.plans):
            plan.layers[0].compare_next(waits=self.planner.rank is None)
        self.group, self.planner.rank = group, group.rank()
