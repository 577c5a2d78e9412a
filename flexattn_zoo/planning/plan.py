"""A variant planned for one batch, shared by all layers."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from flexattn_zoo._torch import are_transforms_active, tree_map_only, without_dispatch_modes
from flexattn_zoo.formula.expr import SCORE, Expr, K, Q, substitute, tables_of
from flexattn_zoo.formula.tables import is_trainable, lineage, sources_of
from flexattn_zoo.formula.wrappers import Swaps, are_swapped, held_by_plan, plain, swapping
from flexattn_zoo.planning import block_mask, tickets
from flexattn_zoo.planning.clauses import Clause, Traced
from flexattn_zoo.planning.context import Context, QOffset, whole_number
from flexattn_zoo.planning.identity import are_alike, identity
from flexattn_zoo.planning.lists import Lists
from flexattn_zoo.planning.mask import Mask, own_table
from flexattn_zoo.planning.ownership import own_copy
from flexattn_zoo.planning.program import Program, bind, bind_mask, refuse_unread, split
from flexattn_zoo.planning.tiles import Tiles
from flexattn_zoo.variants.algebra import Term, Variant
from flexattn_zoo.variants.registry import in_catalog
from flexattn_zoo.variants.text import as_variant


class Planned:
    """The traced variant and its mask; what a `Plan`'s ticket stands for.

    A clause stays untraced if it waits for something that only the call knows: data, parameters
    or the heads.
    """

    def __init__(self, variant: Variant, context: Context, find_tiles: bool = True) -> None:
        self.variant: Variant | None = variant
        self.text, self.context = str(variant), context
        self.is_made_in_transform = are_swapped()
        self.identity, self.owners = identity(variant), set[Variant]()
        self.data_names, self.param_keys = variant.data_names(), set(variant.params())
        refuse_unread(self.data_names, self.param_keys, context)
        self.parts = [self._traced_if_possible(clause) for clause in split(variant)]
        ready = [p for p in self.parts if isinstance(p, Traced) or not p.missing(context)]
        # Until all its data is there, the mask is only an upper bound.
        self.is_complete = all(p in ready for p in self.parts if p.kind == "mask")
        self.mask = bind_mask(ready, context, self.is_complete)
        if find_tiles:
            self.mask.prepare(for_flex := context.device.type != "cpu")
            _ = for_flex and self.mask.unseen
        self.kernels: dict[Hashable, Any] = {}  # what has been prepared, for each kind of call

    def _traced_if_possible(self, clause: Clause) -> Clause | Traced:
        if clause.kind == "moba" or clause.reads_heads or clause.missing(self.context):
            return replace(clause, variant=own_copy(clause.variant))
        return _with_own_tables(clause.traced(self.context))

    def require_of(self, variant: Variant) -> None:
        """Raise unless it is a plan of that variant, which a module holds."""
        if variant is self.variant or variant in self.owners:
            return
        if variant != self.variant:
            with without_dispatch_modes(), swapping({}, held_by_plan):
                is_comparable = variant.data_names() == self.data_names
                parts = is_comparable and [*map(self._traced_if_possible, split(variant))]
                if not are_alike(parts, self.parts):
                    other = "another function or other tensors of the same name, "
                    raise ValueError(
                        f"this module runs {variant}, but the plan is of "
                        f"{other * (str(variant) == self.text)}{self.text}"
                    )
        self.owners.add(variant)

    def refuse_replaced(self) -> None:
        """Under a transform. `functional_call` may have replaced a tensor that the plan holds."""
        if self.variant is None or self.is_made_in_transform:
            return
        with without_dispatch_modes(), swapping(met := Swaps(), held_by_plan):
            for clause in split(self.variant):
                if not all(in_catalog(term.definition) for term in clause.variant.terms()):
                    self._traced_if_possible(clause)
        if met:
            raise ValueError(
                f"{self.text} now reads another tensor than its plan holds, so that one would get "
                "no derivative. Plan inside the transformed function, or declare it with fz.param"
            )

    @property
    def sees_future(self) -> bool:
        future = self.mask.expr & self.context.localised(Q < K)
        return Mask(future, self.context.shape).tiles.count > 0

    @property
    def lists(self) -> Lists | None:
        """Those that the variant chooses itself."""
        selectors = [part for part in self.parts if part.kind == "moba"]
        return bind(selectors, self.context, self.mask).lists if selectors else None

    @functools.cached_property
    def pairs(self) -> int:
        """How many are visible, over all rows and heads."""
        if lists := self.lists:
            return lists.pairs(self.context) * self.context.heads
        return self.mask.pairs(self.context.batch, self.context.heads)

    @functools.cached_property
    def sources(self) -> list[Tensor]:
        """The captured tensors that are trained, or could come to be."""
        found = [v for v in self.context.data.values() if isinstance(v, Tensor)]
        for part in self.parts:
            if isinstance(part, Clause):
                values = (v for term in part.variant.terms() for v in term.arguments.values())
                found += [v for v in values if isinstance(v, Tensor)]
            elif part.kind != "mask":  # a traced mask holds copies
                found += [s.value for s in sources_of(n.static for n in tables_of(part.expr))]
        return list({id(t): t for t in found if is_trainable(t)}.values())

    @functools.cached_property
    def late(self) -> list[Term]:
        """The user's own functions that are traced at the call."""
        terms = (t for p in self.parts if isinstance(p, Clause) for t in p.variant.terms())
        return [term for term in terms if not in_catalog(term.definition)]

    @property
    def _reads_rows(self) -> bool:
        exprs = [self.mask.expr, *(p.expr for p in self.parts if isinstance(p, Traced))]
        return any("b" in expr.reads for expr in exprs)

    def context_for(self, call: Context) -> Context:
        """`call` holds the sizes, device, data and parameters that attention was called with."""
        planned = self.context
        if (call.q_len, call.kv_len) != (planned.q_len, planned.kv_len):
            raise ValueError(
                f"the plan is for {planned.q_len} queries and {planned.kv_len} keys, but q and k "
                f"have {call.q_len} and {call.kv_len} tokens"
            )
        if planned.batch not in (1, call.batch) and self._reads_rows:
            raise ValueError(f"the plan is for a batch of {planned.batch}, but q has {call.batch}")
        given = {name: getattr(planned, name) for name in ("q_offset", "boundaries", "data")}
        context = replace(call, **given).with_data(call.data)
        refuse_unread(self.data_names, self.param_keys, context)
        context.validate()
        return context

    def bind(self, context: Context) -> Program:
        """`context` comes from `context_for`."""
        parts = [
            _with_own_tables(p.traced(context), captured_only=True)
            if isinstance(p, Clause) and p.kind in ("score", "sinks") and not p.missing(context)
            else p
            for p in self.parts
        ]
        program = bind(parts, context, self._mask_for(context))
        reads_values = not self.is_complete or context.boundaries is not self.context.boundaries
        return replace(program, is_reusable=False) if reads_values else program

    def _mask_for(self, context: Context) -> Mask | None:
        planned, reads = self.context, self.mask.expr.reads
        is_late = any(isinstance(p, Clause) for p in self.parts if p.kind == "mask")
        same_heads = context.heads == context.num_heads == planned.heads
        fits = ("b" not in reads or context.batch == planned.batch) and (
            same_heads or not ("h" in reads or is_late)
        )
        return self.mask if self.is_complete and fits else None

    def __getstate__(self) -> dict[str, Any]:
        if self.sources:
            raise TypeError(
                "this plan captures a tensor that needs gradients, and a pickled copy would no "
                "longer train it; declare it with fz.param or pass it as data= at the call"
            )
        terms = () if self.variant is None else self.variant.terms()
        named = all(term.definition.registered for term in terms)
        variant = self.variant if named else None
        return self.__dict__ | {"kernels": {}, "owners": set(), "variant": variant}

    def __setstate__(self, state: dict[str, Any]) -> None:
        variant = state["variant"]
        vars(self).update(state, identity=None if variant is None else identity(variant))

    def moved(self, device: torch.device) -> Planned:
        moved = object.__new__(Planned)
        moved.__dict__ = self.__dict__ | {"context": replace(self.context, device=device)}
        return moved


def _with_own_tables(traced: Traced, captured_only: bool = False) -> Traced:
    """A plan's data and arguments are copies already, but only tracing finds what is captured."""

    def owned(expr: Expr) -> Expr:
        live = (n.static for n in tables_of(expr) if n.static.live and traced.kind != "mask")
        for source in lineage(live):
            if not (source.live or captured_only):
                source.own()
        copies = {
            n: own_table(n.static.value)
            for n in tables_of(expr)
            if traced.kind == "mask" or not (n.static.live or (captured_only and n.static.axes))
        }
        return substitute(expr, copies)

    return traced.map(owned)


class Plan:
    """Tile tables for one batch. Made by `fz.plan`; it pickles, and moves with `.to(device)`."""

    def __init__(self, planned: Planned) -> None:
        self.planned = planned
        self.ticket = tickets.issue(planned)
        self.sources = planned.sources
        # Other plans change with each batch, and a CUDA graph of one would never be replayed.
        context = planned.context
        is_fixed = (
            planned.is_complete and not (context.data or planned.late) and context.q_offset is None
        )
        self.fixed_ticket = tickets.on_device(self.ticket, context.device) if is_fixed else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.planned,)

    def to(self, device: torch.device | str) -> Plan:
        """The plan with `.block_mask` and `.score_mod` on `device`; `fz.attention` takes any."""
        return Plan(self.planned.moved(torch.device(device)))

    @property
    def variant(self) -> Variant | None:
        return self.planned.variant

    @property
    def text(self) -> str:
        return self.planned.text

    @property
    def q_len(self) -> int:
        return self.planned.context.q_len

    @property
    def kv_len(self) -> int:
        return self.planned.context.kv_len

    @property
    def device(self) -> torch.device:
        return self.planned.context.device

    @property
    def tiles(self) -> Tiles:
        return self._mask().tiles

    @property
    def sees_future(self) -> bool:
        """Whether any query may see a later key."""
        return self.planned.sees_future

    @property
    def block_mask(self) -> BlockMask:
        """For torch's own `flex_attention`, together with `score_mod`."""
        self._require_plain("block_mask")
        return block_mask.block_mask(self._mask(), self.device)

    @property
    def score_mod(self) -> Callable[..., Tensor]:
        self._require_plain("score_mod")
        planned = self.planned
        score = bind(planned.parts, planned.context, self._mask()).score
        return block_mask.score_mod(SCORE if score is None else score, self.device)

    def _mask(self) -> Mask:
        planned = self.planned
        return planned.mask if planned.is_complete else bind_mask(planned.parts, planned.context)

    def _require_plain(self, wanted: str) -> None:
        for part in self.planned.parts:
            if part.kind in ("sinks", "moba"):
                raise ValueError(
                    f"{part.kind} is more than a mask and a score change, so flex_attention with "
                    f"this plan's {wanted} would leave it out; use fz.attention"
                )

    def __repr__(self) -> str:
        tiles = self.planned.mask.tiles
        return (
            f"<Plan of {self.planned.text} for {self.q_len} x {self.kv_len} tokens: "
            f"{tiles.count - tiles.partial_count} full and {tiles.partial_count} partial tiles>"
        )

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return importlib.import_module("flexattn_zoo.plots").mimebundle(self)


def planning_context(
    q_len: int,
    kv_len: int | None,
    batch: int,
    heads: int,
    q_offset: QOffset,
    cu_seqlens: Any,
    data: Mapping[str, Any] | None,
    device: torch.device | str,
    cu_seqlens_q: Any = None,
) -> Context:
    """`fz.plan`'s arguments, checked, with a copy of the data."""
    q_len = whole_number("q_len", q_len, 1)
    kv_len = q_len if kv_len is None else whole_number("kv_len", kv_len, 1)
    batch, heads = whole_number("batch", batch, 1), whole_number("heads", heads, 1)
    context = Context(q_len, kv_len, batch, heads, num_heads=heads, device=torch.device(device))
    context = context.placed(q_offset, data, cu_seqlens, cu_seqlens_q)
    return replace(context, data={name: own_copy(v) for name, v in context.data.items()})


def plan(
    variant: Variant | str | Tensor,
    q_len: int,
    kv_len: int | None = None,
    *,
    batch: int = 1,
    heads: int = 1,
    q_offset: QOffset = None,
    cu_seqlens: Any = None,
    cu_seqlens_q: Any = None,
    data: Mapping[str, Any] | None = None,
    device: torch.device | str = "cpu",
) -> Plan:
    """Find the tiles of `variant` that hold work, once for all the layers that share it.

    `batch` and `heads` (the whole model's) matter where the variant reads them. The plan keeps its
    own copy of the tensors it reads, except of those that a score change trains.
    """
    places = q_offset, cu_seqlens, data, device, cu_seqlens_q
    with without_dispatch_modes(), contextlib.ExitStack() as stack:
        if are_transforms_active():
            stack.enter_context(swapping({}, held_by_plan))
            places = tree_map_only(Tensor, plain, places)
        context = planning_context(q_len, kv_len, batch, heads, *places)
        return Plan(Planned(as_variant(variant), context))
