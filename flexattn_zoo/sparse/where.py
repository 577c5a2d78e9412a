"""Where the tokens of a call lie: the keywords that all the primitives share."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo import _torch, parallel
from flexattn_zoo.parallel import agreement
from flexattn_zoo.parallel.collectives import Ranks
from flexattn_zoo.parallel.layouts import Layout
from flexattn_zoo.parallel.planning import with_data_of
from flexattn_zoo.planning.blocks import Blocks
from flexattn_zoo.planning.context import Context, QOffset, whole_number
from flexattn_zoo.planning.derived import Source, derived
from flexattn_zoo.planning.documents import integers
from flexattn_zoo.planning.plan import Plan, Planned
from flexattn_zoo.runtime.choice import check_name
from flexattn_zoo.runtime.fingerprint import Fingerprint, Opaque
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, TREE_POSITIONS, Documents, Variant
from flexattn_zoo.variants.catalog.branches import in_tree
from flexattn_zoo.variants.text import as_variant

SEQUENCES = 8  # that are remembered, with their kernels, for calls without a plan

primitive = torch.compiler.disable(reason="fz.sparse runs between compiled graphs")


@dataclass(frozen=True, eq=False)
class Sequence(Source):
    """The whole of one batch's tokens. All that is prepared for it lives as long as it."""

    context: Context
    layouts: tuple[Layout, Layout] | None = None  # of the queries and the keys, over the ranks
    agreed: set[Any] = field(default_factory=set)
    kept: WeakSet[Planned] = field(default_factory=WeakSet)  # those that serve many calls

    @derived
    def blocks(self, size: int) -> Blocks:
        return Blocks.of(self.context.kv_len, self.context.boundaries, size)

    @functools.cached_property
    def sharding(self) -> list[bytes]:
        return [x.digest[1] for x in self.layouts or () if x.world_size > 1]

    @derived
    def real_queries(self, batch: int) -> int:
        context = self.context
        if context.boundaries is None or context.queries is not None:
            return batch * context.q_len
        real = context.boundaries.number.take_along_dim(context.q_positions(), 1) >= 0
        return int(real.sum()) * batch // len(real)

    def along_paths(self, variant: Variant) -> Variant:
        """A plan stands for its prefix tree, as for its documents."""
        return in_tree(variant) if TREE_POSITIONS in self.context.data else variant

    def in_documents(self, variant: Variant) -> Variant:
        is_free = self.context.boundaries is None or variant.reads_documents
        return variant if is_free else Documents(variant)

    def planned(self, variant: Variant, batch: int, heads: int, device: torch.device) -> Planned:
        trace = Fingerprint()
        try:
            key = trace.of_variant(variant), *trace.tensors
            # Any other tensor may change unnoticed, or hold a step's autograd graph.
            if all(isinstance(x, torch.nn.Parameter) for x in trace.tensors.values()):
                return self._kept(_Keyed(key, variant), batch, heads, device)
        except Opaque:
            pass
        return self._new(variant, batch, heads, device)

    @derived
    def _kept(self, keyed: _Keyed, batch: int, heads: int, device: torch.device) -> Planned:
        self.kept.add(planned := self._new(keyed.variant, batch, heads, device))
        return planned

    def _new(self, variant: Variant, batch: int, heads: int, device: torch.device) -> Planned:
        variant = self.in_documents(self.along_paths(variant))
        context = replace(self.context, batch=batch, heads=heads, num_heads=heads, device=device)
        with _torch.without_dispatch_modes(), _torch.without_autocast():
            return Planned(variant, with_data_of(variant, context), find_tiles=False)


@dataclass(frozen=True)
class _Keyed:
    key: Hashable
    variant: Variant = field(compare=False)


_of_plans: WeakKeyDictionary[Any, Sequence] = WeakKeyDictionary()


def _content(name: str, value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    array = integers(name, value).numpy()
    return array.shape, array.tobytes()


@functools.lru_cache(maxsize=SEQUENCES)
def _unplanned(q_len: int, kv_len: int, *contents: Any) -> Sequence:
    with torch.inference_mode(False):
        q_offset, cu_seqlens, cu_seqlens_q, ids = (
            torch.tensor(np.frombuffer(x[1], np.int64).reshape(x[0]), device="cpu")
            if isinstance(x, tuple)
            else x
            for x in contents
        )
        data = {} if ids is None else {DOCUMENT_IDS: ids}
        context = Context(q_len, whole_number("the number of tokens", kv_len, 1))
        return Sequence(context.placed(q_offset, data, cu_seqlens, cu_seqlens_q))


@dataclass(frozen=True, kw_only=True)
class Where:
    q_offset: QOffset = None
    cu_seqlens: Any = None
    cu_seqlens_q: Any = None
    data: Mapping[str, Any] | None = None
    params: Mapping[str, Tensor] | None = None
    plan: Plan | parallel.Plan | None = None
    group: Any = None
    check_ranks: bool = True
    head_offset: int = 0
    num_heads: int | None = None
    head_group: Any = None
    backend: str = "auto"

    def __post_init__(self) -> None:
        check_name(self.backend)
        if _torch.are_transforms_active():
            raise ValueError("fz.sparse supports neither torch.func nor forward mode; use autograd")
        if self.data is not None and not isinstance(self.data, Mapping):
            raise TypeError(f"data must map names to tensors, got {type(self.data).__name__}")
        if self.group is not None and not isinstance(self.plan, parallel.Plan):
            raise ValueError("group needs the layout of its ranks; pass plan=fz.parallel.plan(...)")
        if self.plan is None:
            return
        if not isinstance(self.plan, Plan | parallel.Plan):
            raise TypeError(f"plan must come from fz.plan or fz.parallel.plan, got {self.plan!r}")
        if any(x is not None for x in self._places.values()):
            raise ValueError("with a plan, give q_offset and the documents to the plan instead")
        if isinstance(self.plan, parallel.Plan) and not self.plan.is_single:
            raise ValueError("this plan is of several variants; pass this layer's, plan.select(i)")

    @property
    def _places(self) -> dict[str, Any]:
        given = {name: getattr(self, name) for name in ("q_offset", "cu_seqlens", "cu_seqlens_q")}
        return given | {DOCUMENT_IDS: (self.data or {}).get(DOCUMENT_IDS)}

    @property
    def own_data(self) -> dict[str, Any]:
        return {name: x for name, x in (self.data or {}).items() if name != DOCUMENT_IDS}

    @functools.cached_property
    def ranks(self) -> Ranks:
        if not isinstance(self.plan, parallel.Plan):
            return Ranks(None, 0, 1)
        ranks = Ranks.of(self.group)
        if ranks.size != self.plan.world_size:
            raise ValueError(
                f"the plan is for {self.plan.world_size} ranks, but the group has {ranks.size}"
            )
        return ranks

    def sequence(self, q_len: int | None, kv_len: int) -> Sequence:
        """For a plan, its own. With no `q_len`, only the keys matter."""
        with _torch.without_dispatch_modes():
            if self.plan is None:
                contents = [_content(name, x) for name, x in self._places.items()]
                if q_len is None:
                    q_len, contents[0], contents[2] = kv_len, None, None
                return _unplanned(q_len, kv_len, *contents)
        holder: Any = self.plan.planned if isinstance(self.plan, Plan) else self.plan.layers[0]
        if holder not in _of_plans:
            context = getattr(holder, "planned", holder).context
            _of_plans[holder] = Sequence(context, getattr(holder, "layouts", None))
        return _of_plans[holder]

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        """Around checks that come before `agree`, where the other ranks would wait in vain."""
        try:
            yield
        except Exception:
            if self.ranks.size > 1 and self.check_ranks:
                agreement.report_failure(self.ranks)
            raise

    def agree(self, sequence: Sequence, what: str, options: Any, *tensors: Tensor) -> None:
        """Before the ranks exchange anything, so that a mismatch raises rather than hangs."""
        if self.ranks.size == 1 or not self.check_ranks or sequence.layouts is None:
            return
        context = sequence.context
        claims = {
            agreement.LENGTH: f"{context.q_len} queries and {context.kv_len} keys",
            agreement.VARIANT: what,
            agreement.MASK: f"checksum {sequence.blocks(context.kv_len).digest[2].hex()[:8]}",
            agreement.LAYOUT: [f"checksum {x.digest[1].hex()[:8]}" for x in sequence.layouts],
            agreement.TENSORS: [
                (list(x.shape), x.dtype, x.requires_grad and torch.is_grad_enabled())
                for x in tensors
            ],
            agreement.OPTIONS: options,
        }
        kind = self.ranks, repr(claims)
        with _torch.without_dispatch_modes():
            agreement.agree(self.ranks, what, claims, kind not in sequence.agreed)
        sequence.agreed.add(kind)


def checked_variant(name: str, given: Any, *refused: str) -> Variant:
    variant = as_variant(given)
    for term in variant.terms():
        if term.kind in refused:
            raise ValueError(f"{name} takes no {term}; remove it from {variant}")
    return variant


def require_tokens(name: str, x: Tensor, dim: int, tokens: int, is_shard: bool) -> None:
    if x.ndim <= dim or x.shape[dim] != tokens:
        whose = "this rank's shard" if is_shard else "the plan's sequence"
        raise ValueError(
            f"{name} must have the {tokens} tokens of {whose} in dimension {dim}, got shape "
            f"{list(x.shape)}"
        )
