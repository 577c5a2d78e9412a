"""`fz.parallel.plan`."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo._torch import without_dispatch_modes
from flexattn_zoo.backends.kernel import compute_dtype
from flexattn_zoo.formula.expr import K, Q, apply, scalar
from flexattn_zoo.parallel.balancing import balanced
from flexattn_zoo.parallel.heads import shares
from flexattn_zoo.parallel.layouts import KV_LAYOUTS, LAYOUTS, Layout, contiguous, whole, zigzag
from flexattn_zoo.parallel.sharded import Sharded, data_axes, node_routes_of, routes_of
from flexattn_zoo.parallel.tokens import Tokens
from flexattn_zoo.planning import tickets
from flexattn_zoo.planning.context import Context, QOffset, whole_number
from flexattn_zoo.planning.documents import Boundaries
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.plan import Planned, planning_context
from flexattn_zoo.planning.program import refuse_unread
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.registry import suggestion
from flexattn_zoo.variants.text import as_variant


class Plan(Tokens):
    """Which rank holds which tokens, and which keys it needs. Made by `fz.parallel.plan`.

    Its own tokens are the queries; `keys` has the same members for the keys. For several variants,
    work and traffic are sums over them.
    """

    def __init__(self, layers: Sequence[Sharded]) -> None:
        (layout, kv_layout), context = layers[0].layouts, layers[0].planned.context
        super().__init__(layout, context.q_len)
        self.keys = Tokens(kv_layout, context.kv_len)
        self.layers, self.is_single = tuple(layers), len(layers) == 1
        self.ticket, self.sources = tickets.issue(layers[0]), layers[0].sources

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.layers,)

    def select(self, index: int) -> Plan:
        """The plan of one of the variants, on the layout that they share."""
        return Plan([self.layers[index]])

    def for_rank(self, rank: int, ranks_per_node: int = 1) -> Plan:
        """Make that rank's tile tables now, say in a data loader's worker, rather than in its
        first layer. Returns this plan, which pickles with them. For a call with `node_groups`, give
        the size of the first.
        """
        size = self._node_size(ranks_per_node)
        with without_dispatch_modes():
            for layer in self.layers:
                layer.for_node(self._rank(rank) // size, size).prepare()
        return self

    def to(self, device: torch.device | str) -> Plan:
        target = torch.device(device)
        return Plan([replace(layer, planned=layer.planned.moved(target)) for layer in self.layers])

    @property
    def text(self) -> str:
        return ", ".join(layer.planned.text for layer in self.layers)

    @property
    def sees_future(self) -> bool:
        return any(layer.planned.sees_future for layer in self.layers)

    @property
    def work(self) -> list[float]:
        """Each rank's tiles, per batch row and head."""
        return sum(layer.routes.work for layer in self.layers).tolist()  # type: ignore[union-attr]

    @property
    def imbalance(self) -> float:
        """The busiest rank's tiles over the mean."""
        work = self.work
        return max(work) * len(work) / sum(work) if any(work) else 1.0

    @property
    def traffic(self) -> Tensor:
        """Key tokens that travel in a forward pass, `[receiver, sender]`."""
        return torch.as_tensor(sum(layer.routes.traffic for layer in self.layers))

    @property
    def kv_received(self) -> list[int]:
        """Remote key tokens that each rank receives in a forward pass."""
        return self.traffic.sum(1).tolist()

    def bytes_received(
        self,
        heads: int,
        head_dim: int,
        *,
        kv_heads: int | None = None,
        v_head_dim: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        ranks_per_node: int = 1,
    ) -> tuple[list[int], list[int]]:
        """What each rank receives in a forward pass of "needed", for each batch row: from inside
        its node, and from other nodes. `ranks_per_node` is the size of the first of `node_groups`.
        """
        heads, head_dim = whole_number("heads", heads, 1), whole_number("head_dim", head_dim, 1)
        kv_heads = whole_number("kv_heads", heads if kv_heads is None else kv_heads, 1)
        v_dim = whole_number("v_head_dim", head_dim if v_head_dim is None else v_head_dim, 1)
        if heads % kv_heads:
            raise ValueError(f"heads={heads} must be a multiple of kv_heads={kv_heads}")
        size, keys = self._node_size(ranks_per_node), self.keys.layout
        query, key = head_dim * dtype.itemsize, (head_dim + v_dim) * dtype.itemsize
        result = v_dim * dtype.itemsize + compute_dtype(dtype).itemsize  # with the log-sum-exp
        with without_dispatch_modes():
            routes = [node_routes_of(x.routes.mask, *x.layouts, size) for x in self.layers]
        inside, between = [], []
        for node in range(self.world_size // size):
            for own, own_kv, repeats in shares(heads, kv_heads, size):
                per_query = (size - 1) * len(own) * query + (heads - len(own)) * result
                per_key = 0 if keys.is_whole else (size - 1) * len(own_kv) * key
                inside.append(len(routes) * (self.layout.slots * per_query + keys.slots * per_key))
                between.append(sum(int(x.traffic[node].sum()) for x in routes) * len(repeats) * key)
        return inside, between

    def _node_size(self, ranks_per_node: int) -> int:
        size = whole_number("ranks_per_node", ranks_per_node, 1)
        if self.world_size % size:
            raise ValueError(f"ranks_per_node={size} must divide the {self.world_size} ranks")
        return size

    def __repr__(self) -> str:
        sizes = f"{self.seq_len}" + f" x {self.keys.seq_len}" * (self.keys.seq_len != self.seq_len)
        return (
            f"<Plan of {self.text} for {sizes} tokens on {self.world_size} ranks: imbalance "
            f"{self.imbalance:.2f}, at most {max(self.kv_received)} keys received>"
        )

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return importlib.import_module("flexattn_zoo.plots").mimebundle(self)


def plan(
    variant: Variant | str | Sequence[Variant | str],
    seq_len: int,
    world_size: int,
    *,
    layout: str | Tensor = "balanced",
    keys_per_query: int | None = None,
    kv_len: int | None = None,
    kv_layout: str | Tensor | None = None,
    batch: int = 1,
    heads: int = 1,
    q_offset: QOffset = None,
    cu_seqlens: Any = None,
    cu_seqlens_q: Any = None,
    data: Mapping[str, Any] | None = None,
    device: torch.device | str = "cpu",
) -> Plan:
    """Spread one sequence over `world_size` ranks. Each rank gets the same plan on its own.

    `layout` is "balanced", "zigzag" (per document, given `cu_seqlens`), "contiguous", or a
    `[world_size, slots]` tensor of positions. A list of variants shares one layout; `select` gives
    each one's plan. The other keywords are those of `fz.plan`, for the whole sequence.

    `keys_per_query` is for `fz.sparse`, where a query ranks the keys that the variant shows and
    then reads only so many. "balanced" then evens out both kinds of work.

    `kv_layout` is "zigzag", "contiguous", a tensor, or "whole" if every rank holds all keys. By
    default the keys lie with the queries; if `kv_len` or `cu_seqlens_q` sets them apart, they are
    zigzag beside zigzag queries, and otherwise contiguous.
    """
    listed: Any = variant if isinstance(variant, list | tuple) else [variant]
    variants = [as_variant(v) for v in listed]
    if not variants:
        raise ValueError("the list of variants is empty")
    seq_len, world_size = (
        whole_number("seq_len", seq_len, 1),
        whole_number("world_size", world_size, 1),
    )
    with without_dispatch_modes():
        places = q_offset, cu_seqlens, data, device, cu_seqlens_q
        context = planning_context(seq_len, kv_len, batch, heads, *places)
        refuse_unread(set().union(*(v.data_names() for v in variants)), set(), context)
        planned = {
            v: Planned(v, with_data_of(v, context), find_tiles=False)
            for v in dict.fromkeys(variants)
        }
        documents = None if cu_seqlens is None else context.boundaries
        is_self = context.kv_len == seq_len and context.queries is None
        holds_keys = is_self and kv_layout is None
        if layout == "balanced":
            masks = [mask for v in variants for mask in _work(planned[v], keys_per_query)]
            queries = balanced(masks, world_size, holds_keys)
        elif keys_per_query is not None:
            raise ValueError("keys_per_query only steers layout='balanced'")
        else:
            rows = context.queries.rows if context.queries else documents if is_self else None
            queries = _layout("layout", layout, LAYOUTS, seq_len, world_size, rows)
        keys = queries
        if not holds_keys:
            default = "zigzag" if layout == "zigzag" else "contiguous"
            given = default if kv_layout is None else kv_layout
            keys = _layout("kv_layout", given, KV_LAYOUTS, context.kv_len, world_size, documents)
        layers = {
            v: Sharded(p, routes_of(p.mask, queries, keys), data_axes(v))
            for v, p in planned.items()
        }
        return Plan([layers[v] for v in variants])


def _work(planned: Planned, keys_per_query: int | None) -> list[Mask]:
    """Reading a list of n keys costs each query as much as a window of n would."""
    context = planned.context
    if keys_per_query is None and (lists := planned.lists):
        keys_per_query = lists.count * lists.width
    if keys_per_query is None:
        return [planned.mask]
    near = apply("abs", Q - K) < scalar(whole_number("keys_per_query", keys_per_query, 1))
    return [planned.mask, Mask(planned.mask.expr & context.localised(near), context.shape)]


def _layout(
    name: str,
    given: str | Tensor,
    choices: Sequence[str],
    tokens: int,
    world_size: int,
    documents: Boundaries | None,
) -> Layout:
    """One that does not depend on the mask."""
    if isinstance(given, Tensor):
        return Layout.given(name, given, tokens, world_size)
    if given not in choices:
        hint = suggestion(str(given), choices)
        raise ValueError(f"unknown {name} {given!r}{hint} Choose {', '.join(choices)}")
    if given == "zigzag":
        return zigzag(tokens, world_size, documents)
    return (whole if given == "whole" else contiguous)(tokens, world_size)


def with_data_of(variant: Variant, context: Context) -> Context:
    """`context` with just the data that this variant reads."""
    if context.queries is not None and not variant.reads_documents:
        raise ValueError(
            f"cu_seqlens_q places the queries within documents, which {variant} does not read; "
            "wrap it in documents(...)"
        )
    data = {name: x for name, x in context.data.items() if name in variant.data_names()}
    return replace(
        context, data=data, boundaries=context.boundaries if variant.reads_documents else None
    )
