"""What a variant is traced against: sizes, positions, boundaries, data and parameters."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo._torch import tree_leaves
from flexattn_zoo.formula.expr import B, Expr, H, Q, per_index, scalar, substitute
from flexattn_zoo.formula.tables import Recipe, Table, is_trainable
from flexattn_zoo.formula.wrappers import plain
from flexattn_zoo.planning.documents import QUERY_ROW, Boundaries, Queries, integers
from flexattn_zoo.planning.paths import Paths
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, TREE_POSITIONS
from flexattn_zoo.variants.annotations import HEAD, PAIR, Layout

MAX_TOKENS = 1 << 26
QOffset = int | str | Tensor | None


def whole_number(name: str, value: Any, least: int, most: int = MAX_TOKENS) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be between {least} and {most:,}, got {value}")
    return int(value)


@dataclass(frozen=True, eq=False)
class Context:
    q_len: int
    kv_len: int
    batch: int = 1
    heads: int = 1
    head_offset: int = 0
    num_heads: int = 1
    q_offset: Tensor | None = None  # 0-dim, or one per row
    boundaries: Boundaries | None = None
    data: Mapping[str, Any] = field(default_factory=dict)
    params: Mapping[str, Tensor] = field(default_factory=dict)
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    inputs: Mapping[int, Table] = field(default_factory=dict)  # what stands for a tensor, by `id`
    dtype: torch.dtype = torch.float32  # of q, k and v

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.q_len, self.kv_len

    @property
    def queries(self) -> Queries | None:
        return self.boundaries.queries if self.boundaries else None

    @functools.cached_property
    def paths(self) -> Paths | None:
        """In a prefix tree, where every term counts along them."""
        if TREE_POSITIONS not in self.data:
            return None
        paths = Paths(plain(self.data[TREE_POSITIONS]), self.batch, self.kv_len)
        if self.boundaries is not None:
            paths.require_whole_trees(self.boundaries)
        self.require_offset(reads_positions=True)
        if (positions := self.q_positions()).min() < 0 or positions.max() >= self.kv_len:
            raise ValueError("some queries lie outside the prefix tree's keys; check q_offset")
        return paths

    def placed(
        self, q_offset: QOffset, data: Mapping[str, Any] | None, cu_seqlens: Any, cu_seqlens_q: Any
    ) -> Context:
        """With all that says where the queries and the keys lie."""
        if cu_seqlens_q is None:
            return self.with_offset(q_offset).with_data(data, cu_seqlens)
        if cu_seqlens is None:
            raise ValueError("cu_seqlens_q needs the keys' boundaries too; pass cu_seqlens=")
        context = self.with_data(data, cu_seqlens)
        # Which offset is meant is checked here; "end" differs by document.
        offsets = self.with_offset(q_offset).q_offset
        queries = Queries.of(
            (cu_seqlens_q, self.q_len),
            (cu_seqlens, self.kv_len),
            "end" if isinstance(q_offset, str) else offsets,
        )
        assert context.boundaries is not None
        return replace(context, boundaries=replace(context.boundaries, queries=queries))

    def with_offset(self, q_offset: QOffset) -> Context:
        if q_offset is None:
            return self
        if isinstance(q_offset, str) and q_offset != "end":
            raise ValueError(f"q_offset must be an integer, a tensor or 'end', got {q_offset!r}")
        offset = self.kv_len - self.q_len if isinstance(q_offset, str) else q_offset
        offsets = integers("q_offset", offset).clone()
        if offsets.ndim > 1 or not offsets.numel():
            raise ValueError(f"q_offset must be one number or [batch], got {list(offsets.shape)}")
        if offsets.abs().max() > MAX_TOKENS:
            raise ValueError(f"q_offset must be within {MAX_TOKENS:,} of zero")
        return replace(self, q_offset=offsets.reshape(()) if offsets.numel() == 1 else offsets)

    def with_data(self, data: Mapping[str, Any] | None, cu_seqlens: Any = None) -> Context:
        if data is not None and not isinstance(data, Mapping):
            raise TypeError(f"data must map names to tensors, got {type(data).__name__}")
        data, boundaries = dict(data or {}), self.boundaries
        for name in data.keys() & self.data.keys():
            raise ValueError(f"data {name!r} was given to the plan already; give it in one place")
        if cu_seqlens is not None:
            if DOCUMENT_IDS in data:
                raise ValueError("give cu_seqlens or data={'document_ids': ...}, not both")
            boundaries = Boundaries.from_cu_seqlens(cu_seqlens, self.kv_len)
            data[DOCUMENT_IDS] = boundaries.number
        elif DOCUMENT_IDS in data:
            boundaries = Boundaries.from_ids(data[DOCUMENT_IDS], self.kv_len)
        return replace(self, data={**self.data, **data}, boundaries=boundaries)

    def validate(self) -> None:
        for name, rows in (
            ("q_offset", 1 if self.q_offset is None else self.q_offset.numel()),
            (DOCUMENT_IDS, 1 if self.boundaries is None else len(self.boundaries.start)),
        ):
            if rows not in (1, self.batch):
                raise ValueError(f"{name} has {rows} rows, but the batch has {self.batch}")
        if self.boundaries is not None and self.queries is None:
            positions = self.q_positions()
            if positions.min() < 0 or positions.max() >= self.kv_len:
                raise ValueError(
                    f"document boundaries span the {self.kv_len} keys, but the queries lie at "
                    f"positions {int(positions.min())} to {int(positions.max())}; check q_offset, "
                    "or give the queries boundaries of their own with cu_seqlens_q"
                )

    def q_positions(self) -> Tensor:
        """`[batch or 1, queries]`."""
        rows = torch.arange(self.q_len, device="cpu")[None]
        if self.queries is not None:
            return rows + self.queries.shift
        return rows if self.q_offset is None else self.q_offset.view(-1, 1) + rows

    def span(self, packed: bool) -> int:
        """A bound on every position and every distance, within a document if `packed`."""
        if packed and self.boundaries is not None:
            longest = max(1, int((self.boundaries.end - self.boundaries.start).max()))
            if self.queries is None:
                return longest
            keys, positions = self.queries.keys, self.q_positions()
            reach = keys.end.maximum(positions + 1) - keys.start.minimum(positions)
            return max(longest, int(reach.max()))
        positions = self.q_positions()
        return max(self.kv_len, int(positions.max()) + 1) - min(0, int(positions.min()))

    @functools.cached_property
    def _moves(self) -> dict[Expr, Expr]:
        moves = {QUERY_ROW: Q}
        if self.heads != self.num_heads:
            moves[H] = H + scalar(self.head_offset)
        # A KV cache's first step, at offset 0, should use the same kernel as the later ones.
        if self.q_offset is not None and (self.q_len != self.kv_len or self.q_offset.any()):
            offset = self.q_offset
            moves[Q] = Q + (per_index(offset, B) if offset.ndim else scalar(int(offset)))
        if self.queries is not None:
            moves[Q] = Q + per_index(self.queries.shift[0], Q)
        return moves

    def localised(self, root: Expr) -> Expr:
        """From global positions and heads to the indices of this call's tensors."""
        return substitute(root, {v: to for v, to in self._moves.items() if v.static in root.reads})

    def require_offset(self, reads_positions: bool) -> None:
        if self.queries is not None:
            if reads_positions and not self.queries.is_aligned:
                raise ValueError(
                    "q_offset is needed: the variant reads positions, and a document's queries "
                    "could lie anywhere among its keys. Pass q_offset='end' if they are its last "
                    "tokens (chunked prefill), q_offset=0 if its first, or one offset per document"
                )
        elif reads_positions and self.q_offset is None and self.q_len != self.kv_len:
            raise ValueError(
                f"q_offset is needed: the variant reads positions, and {self.q_len} queries could "
                f"lie anywhere among {self.kv_len} keys. Pass q_offset='end' if they are the last "
                "tokens (a KV cache), q_offset=0 if they are the first, or one offset per row"
            )

    def table(
        self,
        name: str,
        value: Any,
        layout: Layout | None,
        packed: bool,
        head_dim: int | None = None,
    ) -> Table:
        """An argument, data or a parameter as the traced function receives it."""
        if isinstance(value := plain(value), Tensor):
            tensor = value
        elif any(isinstance(x, Tensor) and is_trainable(x) for x in tree_leaves(value)):
            raise TypeError(f"{name} lists tensors that need gradients; join them with torch.stack")
        else:
            try:
                tensor = torch.as_tensor(value, device="cpu")
                if tensor.is_floating_point():
                    tensor = torch.as_tensor(value, dtype=torch.float64, device="cpu")
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(f"{name} must be a tensor or numbers, got {value!r}") from None
        axes = None if layout is None and isinstance(value, Tensor) and value.ndim else ()
        shape = tensor.shape
        if layout is not None and layout.axes:
            shape = shape or torch.Size([1] * len(layout.axes))
            axes = layout.axes_of(len(shape))  # type: ignore[assignment]
            self._check_shape(name, shape, layout, packed)
        head_dim = 2 if layout is HEAD else head_dim

        after = self.num_heads - self.heads - self.head_offset
        is_shard = head_dim is not None and shape[head_dim] == self.heads != self.num_heads
        padding = (head_dim, self.head_offset, after) if is_shard else None
        placed = functools.partial(_placed, shape=shape, padding=padding)
        source = self.inputs.get(id(tensor))
        if source is None and not is_trainable(tensor):
            return Table(placed(tensor), axes, is_number=isinstance(value, int | float))
        recipe = Recipe(placed, [source or Table(tensor, live=True)])
        return Table(placed(tensor.detach()), axes, live=True, recipe=recipe)

    def _check_shape(self, name: str, shape: torch.Size, layout: Layout, packed: bool) -> None:
        axes = layout.axes_of(len(shape))
        from_start = not self.queries and (self.q_offset is None or not self.q_offset.any())
        documents = self.boundaries.count if packed and self.boundaries else self.batch
        allowed = {
            "row": {1, self.batch},
            "document": {1, documents},
            "token": {
                self.kv_len,
                self.q_len if from_start and layout is not PAIR else self.kv_len,
            },
            "query": {self.q_len, self.kv_len},
            "head": {self.heads, self.num_heads},
        }
        if layout is PAIR:
            allowed |= {axis: allowed[axis] | {1} for axis in ("query", "token")}
            if len(shape) == 4:
                allowed["pair"] = {1, self.heads, self.num_heads}
        sizes = zip(axes, shape, strict=False)
        if len(shape) < len(axes) or any(n not in allowed.get(a, {n}) for a, n in sizes):
            is_of_queries = axes[1:2] == ("token",) and tuple(shape[1:2]) == (self.q_len,)
            is_of_queries &= self.q_len != self.kv_len
            raise ValueError(
                f"{name} must be {layout.shape}, got shape {list(shape)} for "
                f"batch={self.batch}, heads={self.heads}, {self.q_len} queries, {self.kv_len} keys"
                + (f" and {documents} documents" if "document" in axes else "")
                + ("; annotate data of the queries alone as fz.PerQuery" if is_of_queries else "")
            )


def _placed(x: Tensor, shape: torch.Size, padding: tuple[Any, int, int] | None) -> Tensor:
    """A shard among the model's heads has NaN around it, so that reading another's is loud."""
    x = x if x.shape == shape else x.reshape(shape)
    if padding is None:
        return x
    dim, *margins = padding
    fill = torch.nan if x.is_floating_point() else 0
    return torch.nn.functional.pad(x, [0, 0] * (x.ndim - 1 - dim) + margins, value=fill)
