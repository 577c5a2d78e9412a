"""Megatron's own attention options: each is folded into the variant, or refused by name."""

import functools
import math
import warnings
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

import flexattn_zoo as fz
from flexattn_zoo.config import Config, Selection
from flexattn_zoo.sparse.modules import Layer, Selector
from flexattn_zoo.variants.catalog.logits import SINKS
from flexattn_zoo.variants.registry import catalog_terms

_EXCHANGES = {"p2p": "needed", "all_gather": "all_gather", "a2a": "heads", "a2a+p2p": "needed"}
_EXCHANGES["allgather"] = "all_gather"  # as Megatron-LM's flag and Bridge spell it
_FP8 = "attention variants run in 16 or 32 bits. FP8 linear layers need no change"
_REFUSED = {
    "flash_decode": "it calls FlashAttention directly, and would bypass the variant",
    "fp8_dot_product_attention": _FP8,
    "fp8_multi_head_attention": _FP8,
    "use_kitchen_attention": "it selects another core attention",
    "batch_invariant_mode": "the variants' kernels do not promise batch-invariant rounding",
}


@fz.mask
def megatron_window(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, left: int, right: int) -> Tensor:
    """Megatron's `window_size`: both ends are inclusive, and -1 leaves an end open."""
    return ((left < 0) | (q - k <= left)) & ((right < 0) | (k - q <= right))


def refuse_unsupported(megatron: TransformerConfig, config: Config) -> None:
    """Raise for an option that would bypass the variant or change the result."""
    for name, reason in _REFUSED.items():
        if getattr(megatron, name, False):
            raise ValueError(f"Turn off Megatron's {name}: {reason}.")
    kernel = _name(megatron.attention_backend or "auto")
    if kernel == "local":
        raise ValueError(
            "Set Megatron's attention_backend to auto: with 'local', its builders put the stock "
            "core attention in the variant's place."
        )
    picks = [f"attention_backend={kernel}"] if kernel != "auto" else []
    if version := getattr(megatron, "flash_attention_version", None):
        picks.append(f"flash_attention_version={version}")
    if picks and config.backend != "te":
        _note_no_effect(" with ".join(picks))
    if _graphs_capture_attention(megatron):
        raise ValueError(
            f"Megatron's cuda_graph_impl={megatron.cuda_graph_impl!r} would replay one "
            "microbatch's attention plan for all others. Limit the graphs' scope to mlp or moe, "
            "or use `compile: true` in the attention config."
        )
    for pattern, what in ((config.variants, "variants"), (config.select, "entries in `select`")):
        if len(pattern) > megatron.num_layers:
            raise ValueError(
                f"The config's pattern has {len(pattern)} {what} and the model only "
                f"{megatron.num_layers} layers, so some would never run. Shorten the pattern."
            )


def refuse_with_selection(megatron: TransformerConfig, exchange: str, node_groups: Any) -> None:
    for name in ("qk_clip", "log_max_attention_logit", "fused_single_qkv_rope"):
        if getattr(megatron, name, False):
            raise ValueError(f"Turn off Megatron's {name}: layers that choose their keys lack it.")
    if megatron.context_parallel_size > 1 and (exchange == "heads" or node_groups):
        raise ValueError(
            "Layers that choose their keys cannot trade tokens for heads. Remove `exchange: "
            "heads`, and set Megatron's cp_comm_type to p2p or all_gather."
        )


def selector_for(megatron: Any, selection: Any, heads: range, device: Any) -> Selector:
    """Its weights come from the default generator, which tensor-parallel ranks share."""
    sizes = megatron.kv_channels, megatron.kv_channels
    kv_heads = megatron.num_query_groups
    if megatron.multi_latent_attention:
        sizes = megatron.qk_head_dim + megatron.qk_pos_emb_head_dim, megatron.v_head_dim
        kv_heads = megatron.num_attention_heads
    init = megatron.init_method if megatron.perform_initialization else lambda weight: None
    layer = Layer(megatron.hidden_size, *sizes, megatron.num_attention_heads, kv_heads, heads, init)
    with torch.device(device):
        return selection.method(layer, **selection.options)


_keys_per_query: dict[Selection, int | None] = {}


def keys_per_query(megatron: TransformerConfig, config: Config) -> int | None:
    """The most that a layer chooses. A pipeline stage must know it of other stages' layers too."""
    chosen = [selection for selection in config.select if selection]
    for selection in set(chosen) - _keys_per_query.keys():
        selector = selector_for(megatron, selection, range(megatron.num_attention_heads), "meta")
        _keys_per_query[selection] = selector.keys_per_query
    return max(filter(None, map(_keys_per_query.get, chosen)), default=None)


def _name(choice: Any) -> str:
    """Megatron-Bridge's recipes give an enum's member by its name."""
    return getattr(choice, "name", choice)


@functools.cache  # once, not in every layer
def _note_no_effect(option: str) -> None:
    warnings.warn(
        f"Megatron's {option} picks among TransformerEngine's attention kernels, and has no effect "
        "on the variant's others. The attention config's `backend` chooses those.",
        stacklevel=1,
    )


def offset_for_cross(megatron: TransformerConfig, mask_type: str) -> int | str:
    """Where its first query lies among the keys, as in TransformerEngine."""
    if megatron.window_size:
        raise ValueError(
            "Megatron's window_size would narrow cross-attention too. Leave it unset, and put "
            "sliding_window(...) into the variants that want it."
        )
    return "end" if mask_type.endswith("bottom_right") else 0


def _graphs_capture_attention(megatron: TransformerConfig) -> bool:
    if megatron.cuda_graph_impl in (None, "none"):
        return False
    scopes = getattr(megatron, "cuda_graph_scope", None) or getattr(
        megatron, "cuda_graph_modules", None
    )
    if scopes and not isinstance(scopes, list | tuple):
        scopes = _name(scopes).split(",")
    return not scopes or any(_name(x).startswith(("attn", "full")) for x in scopes)


def warn_of_another_scale(config: Config, scale: float) -> None:
    """A config's `model` only describes, but one who picks it may expect its scale as well."""
    described = config.model.scale if config.model else None
    if described is not None and not math.isclose(described, scale, rel_tol=1e-3):
        warnings.warn(
            f"The attention config describes a model whose scale is {described:.6g}, and this one "
            f"runs with {scale:.6g}. To match it, set Megatron's softmax_scale.",
            stacklevel=2,
        )


def exchange_for(config: Config, cp_comm_type: str | None) -> str:
    """How keys travel. "p2p" is Megatron's default, so it yields to the config's `exchange`."""
    if cp_comm_type in (None, "p2p"):
        return config.exchange or "needed"
    if cp_comm_type not in _EXCHANGES:
        raise ValueError(
            f"Megatron's cp_comm_type={cp_comm_type!r} has no counterpart here; "
            f"use one of {', '.join(_EXCHANGES)}."
        )
    exchange = _EXCHANGES[cp_comm_type]
    if config.exchange not in (None, exchange):
        raise ValueError(
            f"Megatron's cp_comm_type={cp_comm_type!r} means `exchange: {exchange}`, but the "
            f"attention config says `exchange: {config.exchange}`. Remove one."
        )
    return exchange


def node_groups_for(megatron: TransformerConfig, cp_comm_type: str | None, groups: Any) -> Any:
    """Under "a2a+p2p", the groups inside a node and between nodes."""
    if cp_comm_type != "a2a+p2p" or megatron.context_parallel_size == 1:
        return None
    found = getattr(groups, "hcp", None) or ()
    if len(found) != 2:
        raise ValueError(
            f"cp_comm_type='a2a+p2p' needs two hierarchical context-parallel groups, got "
            f"{len(found)}. Pass --hierarchical-context-parallel-sizes RANKS_PER_NODE NODES, or "
            "set pg_collection.hcp."
        )
    return tuple(found)


def layout_for(megatron: TransformerConfig, config: Config) -> tuple[str, str]:
    """The layout that the config asks for, and the one in which Megatron splits its batches."""
    native = getattr(megatron, "attention_cp_layout", "zigzag")
    if native != "zigzag" and config.layout not in (None, native):
        raise ValueError(
            f"Megatron's attention_cp_layout={native!r} and the attention config's "
            f"`layout: {config.layout}` disagree. Remove one."
        )
    return config.layout or native, native


def layer_variant(megatron: TransformerConfig, config: Config, layer_number: int) -> fz.Variant:
    """A layer's variant with Megatron's window, softcap and sinks, each applied once."""
    variant = config.variant_for(layer_number - 1)
    variant = _with_window(variant, megatron, layer_number)
    variant = _with_softcap(variant, getattr(megatron, "attn_logit_softcapping", None))
    return _with_sinks(variant, megatron.softmax_type)


def _disagreement(option: str, variant: fz.Variant) -> ValueError:
    return ValueError(
        f"Megatron's {option} disagrees with the variant {variant}. "
        "Make them agree, or set it in one place only."
    )


def _has_window(megatron: TransformerConfig, index: int) -> tuple[bool, str]:
    """Whether the layer, counted from 0, has the window, and the option that says so.

    Megatron-Bridge's providers have patterns of their own, which their cores would have read.
    """
    names = "interleaved_attn_pattern", "hybrid_attention_pattern"  # Gemma 3 and 4; MiMo
    own = [name for name in names if getattr(megatron, name, None)]
    name = own[0] if own and megatron.window_attn_skip_freq is None else "window_attn_skip_freq"
    pattern = getattr(megatron, name)
    option = f"{name}={pattern}"
    if name == names[0] and getattr(megatron, "is_vision_language", False):
        return False, "is_vision_language=True"  # the model's attention_bias holds the window
    if pattern is None or isinstance(pattern, int):
        return pattern is None or (index + 1) % pattern != 0, option
    if name == names[0] and not isinstance(pattern[0], str):
        local, full = pattern
        return index % (local + full) < local, option
    kind = pattern[index]
    return kind == "sliding_attention" if isinstance(kind, str) else bool(kind), option


def _with_window(variant: fz.Variant, megatron: TransformerConfig, layer_number: int) -> fz.Variant:
    window = megatron.window_size
    if not window:
        return variant
    left, right = (window - 1, 0) if isinstance(window, int) else window  # Bridge counts keys
    sizes = [term.arguments["size"] for term in catalog_terms(variant, "sliding_window")]
    has_window, option = _has_window(megatron, layer_number - 1)
    if not has_window:
        if sizes:
            raise _disagreement(f"{option}, which gives layer {layer_number} no window,", variant)
        return variant
    if sizes:
        if right != 0 or any(size != left + 1 for size in sizes):
            option = f"window_size={window}, in which (n - 1, 0) is sliding_window(n),"
            raise _disagreement(option, variant)
        return variant
    if left >= 0 and right == 0:
        return variant & fz.sliding_window(left + 1)
    return variant & megatron_window(left=left, right=right)


def _with_softcap(variant: fz.Variant, cap: float | None) -> fz.Variant:
    if cap is None:
        return variant
    caps = [term.arguments["cap"] for term in catalog_terms(variant, "softcap")]
    if any(own != cap for own in caps):
        raise _disagreement(f"attn_logit_softcapping={cap}", variant)
    # First, as in TransformerEngine: biases are added to the capped score.
    return variant if caps else fz.softcap(cap) & variant


def _with_sinks(variant: fz.Variant, softmax_type: str) -> fz.Variant:
    if softmax_type == "vanilla":
        return variant
    if softmax_type not in ("off-by-one", "learnable"):
        raise ValueError(f"Megatron's softmax_type={softmax_type!r} is not supported.")
    if not any(term.kind == "sinks" for term in variant.terms()):
        return variant & fz.sinks()
    if softmax_type != "learnable" or SINKS not in variant.params():
        raise _disagreement(f"softmax_type={softmax_type!r}", variant)
    return variant
