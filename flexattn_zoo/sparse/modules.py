"""`Selector`: a method together with its parameters, which a config's `select` names."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from flexattn_zoo.sparse.methods.csa import compress, csa, hca
from flexattn_zoo.sparse.methods.dsa import dsa
from flexattn_zoo.sparse.methods.minimax import minimax
from flexattn_zoo.sparse.methods.nsa import nsa
from flexattn_zoo.sparse.methods.parts import only
from flexattn_zoo.sparse.methods.qsa import qsa
from flexattn_zoo.sparse.pooling import Pooled, mean, pool
from flexattn_zoo.variants.algebra import Variant

Size = Annotated[int, "positive"]
Weight = Annotated[float, "not negative"]
Heads = int | Literal["q", "kv"]

selectors: dict[str, type["Selector"]] = {}


@dataclass(frozen=True)
class Layer:
    """The attention layer that a selector is built for."""

    hidden_size: int
    head_dim: int
    v_head_dim: int
    num_heads: int
    num_kv_heads: int
    heads: range  # of the queries, on this tensor-parallel rank
    init: Callable[[Tensor], Any]

    def projection(self, dim: int, heads: Heads = 1) -> "Projection":
        """From hidden states to `[batch, heads, tokens, dim]`.

        With "q" or "kv" it has this rank's heads of q or of k. A number is whole on every rank.
        """
        if heads in ("q", "kv"):
            total = self.num_heads if heads == "q" else self.num_kv_heads
            first, last = (self.heads[at] * total // self.num_heads for at in (0, -1))
            return Projection(self, dim, total, range(first, last + 1))
        if not isinstance(heads, int):
            raise ValueError(f"heads must be a number, 'q' or 'kv', got {heads!r}")
        return Projection(self, dim, heads, range(heads))

    def require_whole_groups(self, method: str) -> None:
        if len(self.heads) % (self.num_heads // self.num_kv_heads):
            raise ValueError(
                f"{method} chooses for each key head, so the tensor-parallel size must divide the "
                f"{self.num_kv_heads} key heads (num_query_groups)"
            )


class Projection(nn.Module):
    def __init__(self, layer: Layer, dim: int, heads: int, own: range) -> None:
        super().__init__()
        # Drawn whole, so that all ranks use their generators alike, whatever their number.
        layer.init(whole := torch.empty(heads * dim, layer.hidden_size))
        self.dim, self.rows = dim, slice(own.start * dim, own.stop * dim)
        self.is_split = len(own) * layer.num_heads == heads * len(layer.heads)
        self.weight = nn.Parameter(whole[self.rows].clone() if self.is_split else whole)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight if self.is_split else self.weight[self.rows]
        return nn.functional.linear(x, weight).unflatten(2, (-1, self.dim)).transpose(1, 2)


@dataclass
class Call:
    """What a host tells a selector of one call."""

    variant: Variant
    where: dict[str, Any]  # the keywords of `pool`, and of `top_k` on an indexer's heads
    options: dict[str, Any]  # those of whatever reads the layer's own q and k
    cached: Callable[[Tensor], Tensor]  # puts the earlier tokens' in front, when decoding
    angles: Tensor | None  # RoPE's, `[batch, 1, queries, pairs]`
    is_interleaved: bool
    is_training: bool
    _of_blocks: dict[int, Tensor] = field(default_factory=dict)

    @property
    def mask(self) -> Variant:
        return only(self.variant, "mask")

    def rotate(self, x: Any, back: bool = False) -> Any:
        """The layer's RoPE on this call's tokens, or on pooled entries at their first token."""
        if self.angles is None:
            return x
        if not isinstance(x, Pooled):
            return _rotated(x, -self.angles if back else self.angles, self.is_interleaved)
        if x.size not in self._of_blocks:
            firsts = pool(self.cached(self.angles), x.size, _first, partial=True, **self.where)
            self._of_blocks[x.size] = firsts.values
        angles = self._of_blocks[x.size]
        return x.map(lambda y: _rotated(y, -angles if back else angles, self.is_interleaved))


def _first(windows: Tensor, valid: Tensor) -> Tensor:
    return windows[:, :, :, 0]


def _rotated(x: Tensor, angles: Tensor, is_interleaved: bool) -> Tensor:
    """A head that is narrower than the layer's RoPE takes every n-th of its frequencies."""
    pairs = min(x.shape[3] // 2, angles.shape[3])
    angles = angles[..., :: angles.shape[3] // pairs][..., :pairs]
    cos, sin, dim = angles.cos().to(x.dtype), angles.sin().to(x.dtype), 3 + is_interleaved
    a, b = x[..., : 2 * pairs].unflatten(3, (-1, 2) if is_interleaved else (2, -1)).unbind(dim)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim).flatten(3)
    return torch.cat([turned, x[..., 2 * pairs :]], 3)


class Selector(nn.Module):
    """Attention with learned selection, and its parameters. A config names a subclass.

    It is built as `cls(layer, **options)`. `forward(x, q, k, v, call)` gets the hidden states,
    `[batch, tokens, hidden]`, and returns attention's output, or that and an auxiliary loss.
    """

    keys_per_query: int | None = None  # about how many each reads; it balances ranks
    _takes_latent: ClassVar[bool] = False  # MLA's, in place of its heads' keys and values

    def __init_subclass__(cls, name: str | None = None) -> None:
        name = name or cls.__name__
        if name in selectors and selectors[name].__module__ == __name__ != cls.__module__:
            raise ValueError(f"{name!r} is the name of a built-in selector; give yours another")
        if not name.startswith("_"):
            selectors[name] = cls


class DSA(Selector, name="dsa"):
    _takes_latent = True

    def __init__(
        self,
        layer: Layer,
        count: Size = 2048,
        heads: Size = 64,
        dim: Size = 128,
        loss: Literal["sparse", "dense"] = "sparse",
        loss_weight: Weight = 1.0,
    ) -> None:
        super().__init__()
        self.count, self.loss, self.loss_weight = count, loss, loss_weight
        self.query, self.weights = layer.projection(dim, heads), layer.projection(heads)
        self.key, self.key_norm = layer.projection(dim), nn.LayerNorm(dim)
        self.keys_per_query = count

    def forward(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Any:
        x = x.detach()
        index_q, index_k = call.rotate(self.query(x)), call.rotate(self.key_norm(self.key(x)))
        weight = self.weights(x)[:, 0] * index_q.shape[1] ** -0.5
        out, loss = dsa(
            q, k, v, index_q, call.cached(index_k), weight, self.count, call.variant,
            loss=self.loss if call.is_training else None, **call.options,
        )  # fmt: skip
        return out, self.loss_weight * loss


class MiniMax(Selector, name="minimax"):
    def __init__(
        self,
        layer: Layer,
        count: Size = 16,
        block: Size = 128,
        dim: Size = 128,
        loss_weight: Weight = 1.0,
    ) -> None:
        super().__init__()
        layer.require_whole_groups("minimax")
        self.count, self.block, self.loss_weight = count, block, loss_weight
        self.query, self.query_norm = layer.projection(dim, "kv"), _norm(dim)
        self.key, self.key_norm = layer.projection(dim), _norm(dim)
        self.keys_per_query = count * block

    def forward(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Any:
        x = x.detach()
        index_q = call.rotate(self.query_norm(self.query(x)))
        index_k = call.cached(call.rotate(self.key_norm(self.key(x))))
        out, loss = minimax(
            q, k, v, index_q, index_k, self.count, call.variant, block=self.block,
            loss="sparse" if call.is_training else None, **call.options | {"head_group": None},
        )  # fmt: skip
        return out, self.loss_weight * loss


class QSA(Selector, name="qsa"):
    _takes_latent = True

    def __init__(
        self,
        layer: Layer,
        count: Size = 512,
        block: Size = 4,
        heads: Size = 4,
        dim: Size = 128,
        loss_weight: Weight = 1.0,
    ) -> None:
        super().__init__()
        self.count, self.block, self.loss_weight = count, block, loss_weight
        self.query, self.query_norm = layer.projection(dim, heads), _norm(dim)
        self.key, self.key_norm = layer.projection(dim), _norm(dim)
        self.keys_per_query = count * block

    def forward(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Any:
        x = x.detach()
        index_q = call.rotate(self.query_norm(self.query(x)))
        index_k = pool(call.cached(self.key(x)), self.block, **call.where)
        out, loss = qsa(
            q, k, v, index_q, call.rotate(index_k.map(self.key_norm)), self.count, call.variant,
            loss="sparse" if call.is_training else None, **call.options,
        )  # fmt: skip
        return out, self.loss_weight * loss


class NSA(Selector, name="nsa"):
    def __init__(
        self,
        layer: Layer,
        count: Size = 16,
        block: Size = 64,
        window: Size = 512,
        stride: Size | None = None,
    ) -> None:
        super().__init__()
        layer.require_whole_groups("nsa")
        if count < 3 or block % (stride or block):
            raise ValueError(
                "nsa always reads 3 blocks, so count must be at least that, and stride must divide "
                f"block; got count={count}, block={block} and stride={stride}"
            )
        self.sizes: dict[str, Any] = {"block": block, "window": window, "stride": stride}
        self.count, self.gates = count, layer.projection(3, "q")
        self.pool_k, self.pool_v = (
            _LearnedMean(2 * stride, dim) if stride else mean
            for dim in (layer.head_dim, layer.v_head_dim)
        )
        self.keys_per_query = count * block + window

    def forward(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Any:
        options: dict[str, Any] = call.options | self.sizes | {"head_group": None}
        return nsa(
            q, k, v, self.gates(x).sigmoid(), self.count, call.variant,
            reduce_k=self.pool_k, reduce_v=self.pool_v, **options,
        )  # fmt: skip


class _LearnedMean(nn.Module):
    def __init__(self, tokens: int, dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.eye(dim).repeat(1, tokens) / tokens)

    def forward(self, windows: Tensor, valid: Tensor) -> Tensor:
        return nn.functional.linear(windows.flatten(3), self.weight)


class HCA(Selector, name="hca"):
    """The layer's k is both key and value, and its v is what the entries are made of."""

    def __init__(self, layer: Layer, block: Size = 128, window: Size = 128) -> None:
        super().__init__()
        self.entries = _Compressor(layer, _one_size(layer), "kv", block, overlap=False)
        self.window = self.keys_per_query = window

    def forward(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Any:
        out = hca(q, k, self.entries(x, v, call), call.variant, window=self.window, **call.options)
        return call.rotate(out, back=True)


class CSA(Selector, name="csa"):
    def __init__(
        self,
        layer: Layer,
        count: Size = 512,
        block: Size = 4,
        window: Size = 128,
        heads: Size = 64,
        dim: Size = 128,
        loss: Literal["sparse", "dense"] = "sparse",
        loss_weight: Weight = 1.0,
    ) -> None:
        super().__init__()
        self.count, self.window, self.loss, self.loss_weight = count, window, loss, loss_weight
        self.entries = _Compressor(layer, _one_size(layer), "kv", block, overlap=True)
        self.query, self.weights = layer.projection(dim, heads), layer.projection(heads)
        self.key, self.index_entries = layer.projection(dim), _Compressor(layer, dim, 1, block)
        self.keys_per_query = count + window

    def forward(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Any:
        entries, x = self.entries(x, v, call), x.detach()
        index_q = call.rotate(self.query(x))
        index_k = self.index_entries(x, call.cached(self.key(x)), call)
        weight = self.weights(x)[:, 0] * index_q.shape[1] ** -0.5
        out, loss = csa(
            q, k, entries, index_q, index_k, weight, self.count, call.variant, window=self.window,
            loss=self.loss if call.is_training else None, **call.options,
        )  # fmt: skip
        return call.rotate(out, back=True), self.loss_weight * loss


class _Compressor(nn.Module):
    def __init__(
        self, layer: Layer, dim: int, heads: Heads, block: int, overlap: bool = True
    ) -> None:
        super().__init__()
        self.ahead = layer.projection(dim, heads) if overlap else None  # for the next block's entry
        self.gate, self.norm = layer.projection(dim * (1 + overlap), heads), _norm(dim)
        self.bias = nn.Parameter(torch.zeros(block, dim * (1 + overlap)))

    def forward(self, x: Tensor, values: Tensor, call: Call) -> Pooled:
        if self.ahead:
            values = torch.cat([call.cached(self.ahead(x)), values], 3)
        gate = call.cached(self.gate(x))
        entries = compress(values, gate, self.bias, overlap=bool(self.ahead), **call.where)
        return call.rotate(entries.map(self.norm))


def _norm(dim: int) -> nn.Module:
    return nn.RMSNorm(dim, 1e-6)  # by default eps follows the dtype


def _one_size(layer: Layer) -> int:
    if layer.head_dim != layer.v_head_dim:
        raise ValueError(
            "in csa and hca one head is both key and value, but this layer's have sizes "
            f"{layer.head_dim} and {layer.v_head_dim}; turn off multi-latent attention"
        )
    return layer.head_dim
