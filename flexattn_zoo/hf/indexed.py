"""Models with DeepSeek's sparse attention, whose indexer and mask are tokens x tokens.

Their attention's own `forward` still runs, but on a stand-in for the module, which has `top_k` for
an indexer and leaves MLA's latent unexpanded.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from flexattn_zoo import sparse
from flexattn_zoo.hf.masks import describe_counts
from flexattn_zoo.sparse.methods.dsa import lightning
from flexattn_zoo.sparse.methods.parts import by_indexer, only

# Transformers builds no mask for a kernel with "flash" in its name, which reads the lists itself.
IMPLEMENTATION = "flexattn_zoo_flash_lists"

# Their indexers differ only in RoPE: its function, and whether it turns a head's last channels.
_ROPES = {
    "DeepseekV32Attention": ("apply_rotary_pos_emb", False),
    "AXK2Attention": ("apply_rotary_pos_emb", False),
    "GlmMoeDsaAttention": ("apply_rotary_pos_emb_interleave", False),
    "Dots3NoteTextAttention": ("apply_rotary_pos_emb_interleave", False),
    "HYV4Attention": ("apply_rotary_pos_emb_interleave", True),
    "HYV4VLAttention": ("apply_rotary_pos_emb_interleave", True),
}


def has_indexer(host: nn.Module) -> bool:
    """Or a compressor, or the lists of an earlier layer's indexer."""
    parts = (getattr(host, name, None) for name in ("indexer", "compressor"))
    return any(part is not None for part in parts) or getattr(host, "skip_topk", False)


def refuse_unsupported(host: Any) -> None:
    if not has_indexer(host):
        return
    name = type(host).__name__
    if (rope := _rope_of(host)) is None:
        raise ValueError(
            f"{name} picks or compresses its keys in a way of its own, and of such layers only "
            "DeepSeek-V3.2's kind is supported; keep the model's attention, or write the layer "
            "with fz.sparse"
        )
    needed = {rope[0], "prepare_indexer_keys"}
    called = _source(host.indexer).__code__.co_names if host.indexer else needed
    if not (hasattr(host, "expand_kv") and needed.issubset(called)):
        raise ValueError(
            f"this transformers has another {name} than 5.27 has; install that version"
        )


def _rope_of(host: nn.Module) -> Any:
    """FSDP and the like give a module a class of their own."""
    return next((_ROPES[c.__name__] for c in type(host).__mro__ if c.__name__ in _ROPES), None)


def _source(indexer: nn.Module) -> Any:
    return inspect.unwrap(type(indexer).forward)


@torch.compiler.disable
def forward(host: Any, hidden_states: Tensor, **kwargs: Any) -> Any:
    stand_in = StandIn(host, hidden_states.shape[1], kwargs)
    return type(host).forward(stand_in, hidden_states, **kwargs)


class StandIn:
    """The attention module during one call, with three of its parts replaced."""

    config = SimpleNamespace(_attn_implementation=IMPLEMENTATION)

    def __init__(self, host: Any, q_length: int, inputs: dict[str, Any]) -> None:
        self.host, self.layer = host, host.flex_attention
        self.mask = describe_counts(inputs["attention_mask"], q_length)
        self.inputs = {name: x for name, x in inputs.items() if x is not None}
        self.up: Tensor | None = None  # [rank, heads, channels of a key and a value]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.host, name)

    def expand_kv(self, latent: Tensor, k_rot: Tensor) -> tuple[Tensor, Tensor]:
        """One key head for all query heads, which is what makes lists fast on a GPU."""
        host, rank = self.host, latent.shape[3]
        if any(isinstance(m, nn.Dropout) and m.training and m.p for m in host.kv_b_proj.modules()):
            return host.expand_kv(latent, k_rot)  # an adapter's, which differs from token to token
        # Unlike `weight`, this has an adapter's share and a quantised layer's scales in it.
        up = host.kv_b_proj(torch.eye(rank, dtype=latent.dtype, device=latent.device)[None])[0]
        up = up.unflatten(1, (-1, host.qk_nope_head_dim + host.v_head_dim))
        if up.shape[1] != host.num_heads:
            return host.expand_kv(latent, k_rot)  # which sums the latent's gradient over the ranks
        self.up, key = up, torch.cat([latent, k_rot], 3)
        return key, key[..., :rank]

    @property
    def indexer(self) -> Callable[..., Tensor] | None:
        return self.host.indexer and self._choose

    def _choose(
        self,
        hidden_states: Tensor,
        q_resid: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor,
        cache: Any,
        **_: Any,
    ) -> Tensor:
        indexer, layer, mask = self.host.indexer, self.layer, self.mask
        q, k, weight = _projected(self.host, hidden_states, q_resid, position_embeddings)
        if cache is not None:
            k = _with_cached(indexer, k, cache, attention_mask, mask.end, mask.real is not None)
        like_query = hidden_states[:, None].expand(-1, layer.site.heads, -1, -1)
        step = layer.site.step(layer.variant, (), mask, like_query, self.inputs)
        ranking = only(step.variant, "mask") & lightning()
        where = {
            "plan": step.plan,
            "params": dict(layer.named_parameters()),
            "backend": layer.site.settings.backend,
        }
        data = {"index_weight": step.queries(weight[:, None])[:, 0]}
        q, k = step.queries(q), step.keys(k[:, None])
        mask.chosen = by_indexer(q, k, ranking, indexer.index_topk, where, data)
        return mask.chosen.indices

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, _: None, *, indices: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        """Our entry in transformers' `AttentionInterface`."""
        mask, plain = self.mask, self.host.qk_nope_head_dim
        if mask.chosen is None or mask.chosen.indices is not indices:
            mask.chosen = sparse.Chosen(indices)  # an earlier layer's, as recomputation brings them
        options["position_ids"] = self.inputs.get("position_ids")
        options.setdefault("output_attentions", self.host.config.output_attentions)
        self.layer.find_shard(self.host, q)
        if self.up is None:
            return self.layer(q, k, v, mask, **options)
        absorbed = torch.einsum("bhtd,rhd->bhtr", q[..., :plain], self.up[..., :plain])
        out, weights = self.layer(torch.cat([absorbed, q[..., plain:]], 3), k, v, mask, **options)
        return torch.einsum("bthr,rhd->bthd", out, self.up[..., plain:]), weights


@torch.no_grad()
def _projected(
    host: Any, x: Tensor, q_resid: Tensor, angles: tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """The indexer's queries `[batch, heads, tokens, dim]`, its keys and its heads' weights."""
    indexer, (rope, is_last) = host.indexer, _rope_of(host)
    q = indexer.wq_b(q_resid).unflatten(2, (indexer.n_heads, -1))
    k = indexer.k_norm(indexer.wk(x).to(indexer.k_norm.weight.dtype)).to(x.dtype)[:, :, None]
    size = indexer.qk_rope_head_dim
    at = slice(-size, None) if is_last else slice(size)
    rotate = _source(indexer).__globals__[rope]
    q[..., at], k[..., at] = rotate(q[..., at], k[..., at], *angles, unsqueeze_dim=2)
    weight = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype)).float()
    return q.transpose(1, 2), k[:, :, 0], weight * indexer.n_heads**-0.5


def _with_cached(
    indexer: Any, k: Tensor, cache: Any, counts: Tensor, end: int, is_padded: bool
) -> Tensor:
    """Every slot's index key. The cache stays in the model's own form, which omits padding."""
    compact = _source(indexer).__globals__["prepare_indexer_keys"](k, counts)
    kept = cache.update_compressed_states(compact, indexer.layer_idx, counts, k.shape[1])
    if k.shape[1] == end:
        return k
    if not is_padded:
        return kept
    return kept.take_along_dim((counts[:, -end:, None] - 1).clamp(min=0), 1)
