"""A planned variant on a layout, and how one call on it becomes an exchange."""

from __future__ import annotations

import functools
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.kernel import Grads, Kernel, Output, Prepare, Saved, Shape
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.parallel import agreement, checksums
from flexattn_zoo.parallel.collectives import Ranks, gather_tokens
from flexattn_zoo.parallel.heads import Heads
from flexattn_zoo.parallel.keys import AllGather, AtOnce, Staged
from flexattn_zoo.parallel.layouts import Layout
from flexattn_zoo.parallel.nodes import Levels, between_nodes, inside_node
from flexattn_zoo.parallel.routes import Routes
from flexattn_zoo.parallel.stages import Stages
from flexattn_zoo.planning.derived import derived
from flexattn_zoo.planning.lists import Lists
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.plan import Planned
from flexattn_zoo.planning.program import Program
from flexattn_zoo.runtime.arguments import Call
from flexattn_zoo.runtime.build import build
from flexattn_zoo.runtime.launch import Prepared
from flexattn_zoo.runtime.preparing import on_plan
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, Variant
from flexattn_zoo.variants.annotations import PAIR, TOKEN
from flexattn_zoo.variants.registry import suggestion

EXCHANGES = ("needed", "all_gather", "heads")


class Axis(NamedTuple):
    """How a tensor is sharded."""

    dim: int | None  # None if every rank has it all
    of_queries: bool = False  # or else like the keys


class Exchange(NamedTuple):
    """Where a call's tokens lie, and how any program on the whole sequence becomes its kernel."""

    ranks: Ranks
    layout: Layout
    kv_layout: Layout
    prepare: Prepare


def data_axes(variant: Variant) -> dict[str, Axis]:
    axes = {DOCUMENT_IDS: Axis(1)}
    for term in variant.terms():
        for name in term.unbound:
            layout = term.definition.parameters[name].layout or TOKEN
            has_tokens = bool({"token", "query"} & set(layout.axes))
            dim = -2 if layout is PAIR else 1 if has_tokens else None
            axes[name] = Axis(dim, "query" in layout.axes)
    return axes


def token_dims(variant: Variant) -> dict[str, int | None]:
    return {name: axis.dim for name, axis in data_axes(variant).items()}


@derived
def routes_of(mask: Mask, layout: Layout, kv_layout: Layout) -> Routes:
    return Routes(mask, layout, kv_layout)


@derived
def node_routes_of(mask: Mask, layout: Layout, kv_layout: Layout, ranks_per_node: int) -> Routes:
    queries = between_nodes(layout, ranks_per_node)
    keys = queries if kv_layout is layout else between_nodes(kv_layout, ranks_per_node)
    return routes_of(mask, queries, keys)


@derived
def _stages_of(mask: Mask, layout: Layout, kv_layout: Layout, node: int, size: int) -> Stages:
    return Stages(node_routes_of(mask, layout, kv_layout, size), node)


@dataclass(frozen=True, eq=False)
class Sharded:
    """What a parallel plan's ticket stands for."""

    planned: Planned
    routes: Routes
    axes: dict[str, Axis]
    stages: dict[tuple[int, int], Stages] = field(default_factory=dict)  # pickled with the plan
    agreed: set[tuple[Ranks, str]] = field(default_factory=set)  # calls that need no more waits
    due: list[bool] = field(default_factory=list)  # see `compare_next`
    claims: MutableMapping[Prepared, dict[str, Any]] = field(default_factory=WeakKeyDictionary)
    lists: Lists | None = None  # of chosen keys

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharded, (self.planned, self.routes, self.axes, self.stages)

    @property
    def sources(self) -> list[Tensor]:
        return self.planned.sources

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        """Of the queries and of the keys."""
        return self.routes.layout, self.routes.kv_layout

    def for_node(self, node: int, size: int) -> Stages:
        """Without `node_groups`, each rank is a node of size 1."""
        if (node, size) not in self.stages:
            self.stages[node, size] = _stages_of(self.routes.mask, *self.layouts, node, size)
        return self.stages[node, size]

    def compare_next(self, waits: bool) -> None:
        """Have the ranks compare the next call. An argument would cost a second compiled graph."""
        self.due[:] = [waits]

    def find_traced(self, call: Call) -> tuple[Prepared, list[Tensor], Call]:
        """Under torch.compile, where the group and the options arrive as words."""
        exchange, check, drawn, *names = call.extras
        groups = [_torch.process_group(name) for name in names]
        ranks = Ranks.of(groups.pop() if len(groups) % 2 else None)
        return self.find(
            call, ranks, exchange, check == "checked", drawn == "drawn", groups or None
        )

    def find(
        self,
        call: Call,
        ranks: Ranks,
        exchange: str,
        check: bool,
        seed_is_drawn: bool,
        node_groups: Sequence[Any] | None,
    ) -> tuple[Prepared, list[Tensor], Call]:
        """The kernel, its inputs, and the call with whole data and the ranks' common seed."""
        seed = call.seed if check else None  # a host that uses `compare_next` keeps its own seeds
        due = self.due.pop() if self.due else None
        check = (check or due is not None) and ranks.size > 1
        text, (*_, q_len, kv_len) = self.planned.text, self.planned.context.shape
        try:
            self._validate(call, ranks, exchange)
            levels = None if node_groups is None else _levels(node_groups, ranks, exchange)
            way = f"{exchange}, in nodes of {levels.inside.size}" if levels else exchange
            claims, data = self._call_claims(call, way) if check else {}, dict(call.data)
            waits = (kind := (ranks, repr(claims))) not in self.agreed and due is not False
            if (sharded := self._sharded_data(call)) and check:
                agreement.agree(ranks, text, claims, waits)
            for name, (dim, layout) in sharded.items():
                data[name] = gather_tokens(data[name].to(call.q.device), dim, ranks, layout)
            make: Prepare = functools.partial(self._build, ranks, exchange, levels)
            shape = call.shape._replace(q_len=q_len, kv_len=kv_len)
            sharing = Exchange(ranks, *self.layouts, make)
            whole = call._replace(shape=shape, data=data, exchange=sharing)
            make = (
                functools.partial(_Largest, ranks, make) if call.shape.return_max_logits else make
            )
            route = ranks, exchange, levels, self.lists
            prepared, inputs = on_plan(self.planned, whole, make, route)
            claims |= self._program_claims(prepared, inputs, whole) if check else {}
        except agreement.Disagreement:
            raise
        except Exception:  # a user's function may raise anything
            if check:
                agreement.report_failure(ranks)
            raise
        if check:
            first = agreement.agree(ranks, text, claims, waits, seed, seed_is_drawn)
            self.agreed.add(kind)
            whole = whole._replace(seed=first) if seed_is_drawn and seed is not None else whole
        return prepared, inputs, whole

    def _build(
        self, ranks: Ranks, exchange: str, levels: Levels | None, program: Program, shape: Shape
    ) -> Kernel:
        program = replace(program, lists=self.lists or program.lists)
        if exchange == "heads" or (levels and levels.between.size == 1):
            return Heads(*self.layouts, ranks, program, shape, build)
        if levels is None or levels.inside.size == 1:
            return self._among(ranks, 1, exchange, program, shape)
        (inside, between), (layout, kv_layout) = levels, self.layouts
        queries = inside_node(layout, inside.size, between.rank)
        keys = queries if kv_layout is layout else inside_node(kv_layout, inside.size, between.rank)
        outer = functools.partial(self._among, between, inside.size, exchange)
        return Heads(queries, keys, inside, program, shape, outer)

    def _among(
        self, nodes: Ranks, size: int, exchange: str, program: Program, shape: Shape
    ) -> Kernel:
        """The kernel that moves keys between nodes of `size` ranks."""
        if program.mask is self.routes.mask:
            stages = self.for_node(nodes.rank, size)
        else:
            stages = _stages_of(program.mask, *self.layouts, nodes.rank, size)
        shard = shape._replace(q_len=len(stages.shard), kv_len=stages.routes.kv_layout.slots)
        wrapper = functools.partial(_exchange, exchange, stages, nodes)
        return build(replace(program, is_scattered=True), shard, wrapper, stages.shard)

    def _sharded_data(self, call: Call) -> dict[str, tuple[int, Layout]]:
        found = {}
        for name, value in call.data.items():
            dim, of_queries = self.axes.get(name, Axis(None))
            if dim is not None and isinstance(value, Tensor) and value.ndim:
                found[name] = dim, self.routes.layout if of_queries else self.routes.kv_layout
                if dim < 0 and value.ndim >= 2 and value.shape[dim] == 1 != call.q.shape[2]:
                    del found[name]  # broadcast over the queries
        return found

    def _validate(self, call: Call, ranks: Ranks, exchange: str) -> None:
        layout, kv_layout = self.layouts
        if exchange not in EXCHANGES:
            hint = suggestion(str(exchange), EXCHANGES)
            raise ValueError(f"unknown exchange {exchange!r}{hint} Choose {', '.join(EXCHANGES)}")
        if ranks.size != layout.world_size:
            raise ValueError(
                f"the plan is for {layout.world_size} ranks, but the group has {ranks.size}"
                + ("; call torch.distributed.init_process_group" if ranks.group is None else "")
            )
        shards = {"q": (call.q, 2, layout), "k": (call.k, 2, kv_layout)}
        shards |= {
            f"data[{n!r}]": (call.data[n], *at) for n, at in self._sharded_data(call).items()
        }
        for name, (x, dim, own) in shards.items():
            if x.ndim < 2 or x.shape[dim] != own.slots:
                raise ValueError(
                    f"{name} must be this rank's shard, with {own.slots} tokens in dimension "
                    f"{dim}, got shape {list(x.shape)}; use "
                    f"plan.{'' if own is layout else 'keys.'}shard(x, rank, {dim})"
                    + ("; fz.parallel.plan takes kv_len= and kv_layout=" if name == "k" else "")
                )

    def _program_claims(
        self, prepared: Prepared, inputs: list[Tensor], call: Call
    ) -> dict[str, Any]:
        """Only the program shows all that the variant does: some of it is traced at the call."""
        if prepared not in self.claims:
            # Among the call's tensors, the captured ones come after its data and parameters.
            named = sum(isinstance(x, Tensor) for x in (*call.data.values(), *call.params.values()))
            read = zip(inputs, prepared.given.values(), strict=False)
            captured, program = [x for x, at in read if at >= named], prepared.program
            data = {**self.planned.context.data, **({} if program.is_reusable else call.data)}
            self.claims[prepared] = {
                agreement.VARIANT: f"checksum {checksums.of_structure(program)}",
                agreement.MASK: f"checksum {checksums.of_mask(program.mask)}",
                agreement.SCORES: checksums.of_constants(program, data, captured),
            }
        return self.claims[prepared]

    def _call_claims(self, call: Call, exchange: str) -> dict[str, Any]:
        given, shape = sorted({**call.data, **call.params}.items()), call.shape
        options = "scale dropout_p head_offset num_heads backend return_lse return_max_logits"
        return {
            agreement.LENGTH: "{} queries and {} keys".format(*self.planned.context.shape[2:]),
            agreement.MASK: f"checksum {checksums.of_mask(self.planned.mask)}",
            agreement.LAYOUT: [f"checksum {x.digest[1].hex()[:8]}" for x in self.layouts],
            agreement.TENSORS: [_describe(x) for x in call[:3]] + [bool(shape.needs_grad)],
            agreement.OPTIONS: (exchange, {name: getattr(shape, name) for name in options.split()}),
            agreement.INPUTS: [
                (n, _describe(x), getattr(x, "requires_grad", None)) for n, x in given
            ],
        }


class _Largest(Kernel):
    """Gives each head's largest logit over all ranks, in the place of every query's own."""

    def __init__(self, ranks: Ranks, prepare: Prepare, program: Program, shape: Shape) -> None:
        self.ranks, self.kernel = ranks, prepare(program, shape)
        self.tables = self.kernel.tables

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        out, lse, max_logits = self.kernel.forward(q, k, v, slots)
        assert max_logits is not None
        per_head = self.ranks.all_gather(max_logits.amax((0, 2))[None]).amax(0)
        return Output(out, lse, per_head[:, None].expand_as(max_logits))

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        return self.kernel.backward(q, k, v, slots, saved)


def _levels(node_groups: Sequence[Any], ranks: Ranks, exchange: str) -> Levels:
    if exchange == "heads":
        raise ValueError(
            "with node_groups, heads are traded inside a node, and `exchange` is how keys travel "
            "between nodes: choose needed or all_gather, or leave node_groups out"
        )
    return Levels.of(node_groups, ranks)


def _exchange(
    name: str, stages: Stages, ranks: Ranks, program: Program, shape: Shape, prepare: Prepare
) -> Kernel:
    splits = program.lists is None and shape.backend != "reference"
    kind = AllGather if name == "all_gather" else Staged if splits else AtOnce
    if stages.routes.kv_layout.is_whole:
        kind = Staged  # whose local stage is then the only one
    return kind(stages, ranks, program, shape, prepare)


def _describe(x: Any) -> Any:
    return (list(x.shape), x.dtype) if isinstance(x, Tensor) else x
