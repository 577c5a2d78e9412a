"""A primitive's operands, and the kernels of a variant on them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.kernel import Shape
from flexattn_zoo.formula.expr import B, Expr, K, Q, all_of, per_index, substitute
from flexattn_zoo.parallel.collectives import gather_tokens
from flexattn_zoo.parallel.sharded import Axis, data_axes
from flexattn_zoo.planning.blocks import constant
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.plan import Planned
from flexattn_zoo.planning.program import Program
from flexattn_zoo.runtime.arguments import checked_call
from flexattn_zoo.runtime.launch import Prepared
from flexattn_zoo.runtime.preparing import on_plan
from flexattn_zoo.sparse.pooling import Entries, Pooled, require_blocks
from flexattn_zoo.sparse.where import Where, require_tokens
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.registry import catalog_terms

Operand = Tensor | Pooled


class View(NamedTuple):
    """What a kernel's queries and keys are, if not all the tokens in order."""

    queries: Entries | None
    keys: Entries | None
    rank: int | None  # whose shard the queries are


class Site:
    """The queries stay where they are. After `gathered`, every rank has all the keys."""

    def __init__(
        self,
        where: dict[str, Any],
        q: Operand,
        k: Operand,
        v: Operand | None = None,
        **options: Any,
    ) -> None:
        self.where, self._planned = Where(**where), dict[Variant, Planned]()
        with self.where.reporting():
            self._place(q, k, v, options)

    def _place(self, q: Operand, k: Operand, v: Operand | None, options: dict[str, Any]) -> None:
        place, has_values = self.where, v is not None
        queries, keys, values = (
            x.entries if isinstance(x, Pooled) else None for x in (q, k, k if v is None else v)
        )
        if keys != values:
            raise ValueError("k and v must both be tokens, or both be pooled over the same blocks")
        q, k, v = (x.values if isinstance(x, Pooled) else x for x in (q, k, k if v is None else v))
        names = "params", "head_offset", "num_heads", "backend"
        options |= {name: getattr(place, name) for name in names}
        call = checked_call(q, k, v, data=place.own_data, **options)
        self.call = call if has_values else call._replace(v=call.k)  # autocast makes two copies
        lengths = (side.tokens if side else x.shape[2] for side, x in ((queries, q), (keys, k)))
        self.sequence = sequence = place.sequence(*lengths)
        context, layouts = sequence.context, sequence.layouts
        self.view = View(queries, keys, place.ranks.rank if layouts and not queries else None)
        for at, (name, x, entries) in enumerate((("q", q, queries), ("k", k, keys))):
            if entries:
                require_blocks(sequence, entries.blocks, f"{name} was pooled")
            else:
                tokens = layouts[at].slots if layouts else context.shape[2 + at]
                require_tokens(name, x, 2, tokens, bool(layouts))
        if queries and (context.q_len != context.kv_len or context.q_positions()[:, 0].any()):
            raise ValueError("pooled queries must span the same tokens as the keys, from offset 0")
        if queries and len(set(sequence.sharding)) > 1:
            raise ValueError("pooled queries must lie with the keys; leave kv_layout out")

    def planned(self, variant: Variant) -> Planned:
        """Once, so that a later call reads the same closures."""
        if variant not in self._planned:
            paddings = catalog_terms(variant, "padding") if self.view.keys else []
            if any(term.arguments.get("side") == "left" for term in paddings):
                raise ValueError(
                    "left padding would be pooled with real tokens; use negative document_ids"
                )
            shape = self.call.shape
            found = self.sequence.planned(variant, shape.batch, shape.num_heads, shape.device)
            self._planned[variant] = found
        return self._planned[variant]

    @property
    def positions(self) -> np.ndarray:
        """Of this call's queries among all queries, if they are tokens; -1 is padding."""
        if self.sequence.layouts is None or self.view.rank is None:
            return np.arange(self.sequence.context.q_len)[None]
        return self.sequence.layouts[0].positions[self.view.rank].numpy()[None]

    def gathered(self, what: str, *variants: Variant) -> Site:
        """With all ranks' keys, and all their data that these variants read."""
        call, ranks, layouts = self.call, self.where.ranks, self.sequence.layouts
        if layouts is None:
            return self
        given = [x for _, x in sorted(call.data.items()) if isinstance(x, Tensor)]
        what += f" under {' and '.join(map(str, variants))}"
        self.where.agree(self.sequence, what, None, *call[:3], *given)
        axes, data = {n: a for v in variants for n, a in data_axes(v).items()}, dict(call.data)
        for name, x in sorted(call.data.items()):
            dim, of_queries = axes.get(name, Axis(None))
            if dim is not None and isinstance(x, Tensor) and x.ndim:
                layout, dim = layouts[not of_queries], dim % x.ndim
                require_tokens(f"data[{name!r}]", x, dim, layout.slots, True)
                data[name] = gather_tokens(x.to(call.q.device), dim, ranks, layout)
        k, v = call.k, call.v
        if self.view.keys is None:
            k = gather_tokens(call.k, 2, ranks, layouts[1])
            v = k if call.v is call.k else gather_tokens(call.v, 2, ranks, layouts[1])
        site = copy.copy(self)
        site.call = call._replace(k=k, v=v, data=data, shape=call.shape._replace(kv_len=k.shape[2]))
        return site

    def reading(self, variant: Variant, other: Variant | None) -> Site:
        """Without the data and the parameters that only the `other` variant reads."""
        if other is None:
            return self
        names = other.data_names() - variant.data_names()
        keys = other.params().keys() - variant.params().keys()
        data = {name: x for name, x in self.call.data.items() if name not in names}
        params = {key: x for key, x in self.call.params.items() if key not in keys}
        site = copy.copy(self)
        site.call = self.call._replace(data=data, params=params)
        return site

    def prepare(
        self,
        variant: Variant,
        make: Callable[..., Any],
        *args: Hashable,
        unfinished: bool = False,
    ) -> tuple[Prepared, list[Tensor]]:
        """`make(program, shape, *args)` as the kernel, over this call's own indices."""
        if self.sequence.along_paths(variant).reads_tree and (self.view.queries or self.view.keys):
            raise ValueError(
                "pooled tokens cannot be used in a prefix tree, since their blocks would mix its "
                "branches; pack the sequences with documents(...) instead"
            )
        call, context, local = self.call, self.sequence.context, self.call.shape
        planned = self.planned(variant)

        def placed(program: Program, shape: Shape) -> Any:
            shape = shape._replace(q_len=local.q_len, kv_len=local.kv_len)
            return make(self._moved(program, shape, unfinished), shape, *args)

        whole = call._replace(shape=local._replace(q_len=context.q_len, kv_len=context.kv_len))
        with _torch.without_dispatch_modes():
            return on_plan(planned, whole, placed, (self.view, unfinished, make, *args))

    def _moved(self, program: Program, shape: Shape, unfinished: bool) -> Program:
        queries, keys, rank = self.view
        sides: dict[Expr, tuple[np.ndarray, np.ndarray]] = {}
        if rank is not None:
            sides[Q] = self.positions.clip(0), self.positions >= 0
        elif queries:
            sides[Q] = queries.positions, queries.shown()
        if keys:
            sides[K] = keys.positions, keys.shown(unfinished)
        if not sides:
            return program
        moves = {index: per_index(constant(at), B, index) for index, (at, _) in sides.items()}
        # With documents it is asked in any case, so that new ones bring no new formula.
        is_packed = self.sequence.context.boundaries is not None
        real = (
            per_index(constant(x), B, i) for i, (_, x) in sides.items() if is_packed or not x.all()
        )
        mask = all_of([substitute(program.mask.expr, moves), *real])
        return program.moved(moves, Mask(mask, shape.pairs))
