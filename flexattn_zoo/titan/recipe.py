"""`with_flex_attention`: rewrite a torchtitan trainer's config."""

import copy
import functools
import math
import operator
import warnings
from dataclasses import fields, replace
from typing import Any

import spmd_types as spmd
from torchtitan.distributed.context_parallel import (
    HeadTailCPLoadBalancer,
    PTRRFlexAttentionCPLoadBalancer,
)
from torchtitan.models.base.sharding import ShardingConfig
from torchtitan.models.common import attention as stock
from torchtitan.models.common.attention import cp_attention, cp_mla
from torchtitan.models.common.decoder import Decoder
from torchtitan.models.common.decoder_sharding import (
    dense_param_placement,
    mla_kv_projection_sharding_config,
)
from torchtitan.models.gpt_oss.model import GptOssAttention
from torchtitan.trainer import Trainer

import flexattn_zoo as fz
from flexattn_zoo.config import Config, ConfigSource, load_config

from ._private import class_of, traces_whole_steps
from .attention import CPLatentAttention, CPVariantAttention, PlannedLayout, VariantAttention
from .loading import with_planning
from .microbatch import Planner

# By exact class: a subclass, such as Kimi's QK clipping, does more than a variant would.
_REPLACEABLE = (
    stock.FlexInnerAttention,
    stock.SlidingWindowFlexInnerAttention,
    stock.VarlenInnerAttention,
    cp_attention.AllGatherKVFlexInnerAttention,
    cp_attention.AllGatherKVSlidingWindowFlexInnerAttention,
    cp_attention.UlyssesFlexInnerAttention,
    cp_attention.UlyssesSlidingWindowFlexInnerAttention,
    cp_attention.UlyssesVarlenInnerAttention,
)
_LATENT = (stock.MLAAttention, cp_mla.AllGatherKVMLAFlexAttention, cp_mla.UlyssesMLAAttention)
_LAYOUTS = {HeadTailCPLoadBalancer: "zigzag", PTRRFlexAttentionCPLoadBalancer: "balanced"}


def with_flex_attention(recipe: Trainer.Config, attention: ConfigSource) -> Trainer.Config:
    """A copy of a torchtitan `recipe` whose decoder layers run a variant. Call it last.

    `attention` is a variant, an expression, a list of them that repeats over the layers, or a
    config as a mapping or a file. A variant replaces the causal mask and runs inside each packed
    document. A layer keeps its own window, and gpt-oss its own sinks, which stand for `sinks()`.
    Linear-attention layers and vision encoders stay as they are.

    A variant may read the data `tokens`, `labels`, `positions` and `padding_mask`, and whatever a
    microbatch has in `model_kwargs["attention_data"]`: host tensors, with no batch dimension.

    Under context parallelism, the config's `layout` takes the place of the recipe's load balancer.
    Without one, no balancer means "contiguous", head-tail "zigzag", and PTRR "balanced". The
    default `exchange` is "heads" in a Ulysses recipe, and otherwise "needed".
    """
    config = load_config(attention)
    config.refuse("compile", "overlap", "select", host="torchtitan")
    _require_supported(recipe)
    recipe = copy.deepcopy(recipe)
    layers = _softmax_layers(recipe.model, config)
    variants = tuple(_variant(config.variant_for(n), x.attention) for n, x in layers.items())
    if any(v.params() for v in variants) and getattr(recipe.checkpointer, "last_save_in_hf", False):
        raise ValueError(
            "checkpointer.last_save_in_hf would leave out the variant's learned parameters, for "
            "which that format has no names. Turn it off."
        )
    ranks = recipe.parallelism.context_parallel_degree
    heads = next(iter(layers.values())).attention.n_heads
    planner = Planner(variants, heads, ranks, _layout(recipe, config), config.allow_future)
    for layer, variant in zip(layers.values(), variants, strict=True):
        _warn_of_another_scale(layer.attention, config)
        # Layers of one variant share an index, and so one compiled graph.
        inner = _inner(layer.attention, planner, variants.index(variant), config)
        layer.attention = copy.copy(layer.attention)
        layer.attention.inner_attention = inner
    if ranks > 1:
        balancer = None if planner.layout == "contiguous" else PlannedLayout()
        recipe.parallelism.context_parallel_load_balancer = balancer
    for reader in filter(None, (recipe, recipe.validator)):
        reader.dataloader = with_planning(reader.dataloader, planner)
    if not recipe.training.disable_cuda_graphs:
        warnings.warn(
            "Setting training.disable_cuda_graphs: a graph of the whole step would replay one "
            "microbatch's attention plan for all others. Set it yourself to silence this.",
            stacklevel=2,
        )
        recipe.training.disable_cuda_graphs = True
    recipe.__post_init__()
    return recipe


def _require_supported(recipe: Any) -> None:
    if not isinstance(recipe, Trainer.Config) or not isinstance(recipe.model, Decoder.Config):
        given = getattr(recipe, "model", recipe)
        raise TypeError(
            "with_flex_attention takes the Trainer.Config of a decoder, as a torchtitan recipe "
            f"returns it, got {type(recipe).__qualname__}"
            + f" of a {type(given).__qualname__}"
            * (given is not recipe)
        )
    if traces_whole_steps(recipe):
        raise ValueError(
            "GraphTrainer traces one step and replays it, but each microbatch has an attention "
            "plan of its own. Use Trainer."
        )


def _softmax_layers(model: Decoder.Config, config: Config) -> dict[int, Any]:
    """By their number, and each a config of its own."""
    layers = []
    for group in (model.layers, getattr(model, "mtp_layers", None) or []):
        group[:] = map(copy.copy, group)
        layers += group
    found = {
        number: layer
        for number, layer in enumerate(layers)
        if not isinstance(layer.attention, stock.LinearAttention.Config)
    }
    used = {config.variant_for(number) for number in found}
    for variant in config.variants:
        if variant not in used:
            raise ValueError(
                f"{variant} would never run: the pattern of {len(config.variants)} repeats over "
                f"all layers, and softmax attention is in layers {list(found)}."
            )
    return found


def _core(attention: Any) -> Any:
    """The config that a variant takes the place of."""
    inner = attention.inner_attention
    inner = inner.inner_attention if class_of(inner) in _LATENT else inner
    if isinstance(inner, VariantAttention.Config | CPLatentAttention.Config):
        raise ValueError("This recipe has a variant already; start from the stock one.")
    if class_of(inner) not in _REPLACEABLE:
        raise ValueError(
            f"A variant cannot stand for {class_of(inner).__name__}, which is more than flex or "
            "varlen attention. To do without it, put a FlexInnerAttention.Config in its place."
        )
    return inner


def _variant(variant: fz.Variant, attention: Any) -> fz.Variant:
    if isinstance(attention, GptOssAttention.Config):
        parts = [part for part in variant.parts if part != fz.sinks()]
        variant = functools.reduce(operator.and_, parts or [fz.full()])
        if any(term.kind == "sinks" for term in variant.terms()):
            raise ValueError(f"gpt-oss has sinks of its own; remove those of {variant}.")
    window = getattr(_core(attention), "window_size", (-1, 0))
    left, right = (window - 1, 0) if isinstance(window, int) else window
    if right != 0 and (left, right) != (-1, -1):
        raise ValueError(f"Put window_size={window} into the variant, and leave the layer's unset.")
    variant = variant if left < 0 else variant & fz.sliding_window(left + 1)
    return variant if variant.reads_documents else fz.documents(variant)


def _inner(attention: Any, planner: Planner, index: int, config: Config) -> Any:
    outer, core, variant = attention.inner_attention, _core(attention), planner.variants[index]
    sharding = core.sharding_config
    if variant.params():
        # As for a QK norm, FSDP2 sums the gradient of one that all heads share.
        states = {
            key: dense_param_placement(tp=spmd.R if p.head_dim is None else spmd.S(p.head_dim))
            for key, p in variant.params().items()
        }
        sharding = replace(sharding or ShardingConfig(), state_shardings=states)
    is_ulysses = issubclass(class_of(outer), cp_attention.Ulysses)
    ours = (VariantAttention if planner.ranks == 1 else CPVariantAttention).Config(
        planner=planner,
        index=index,
        text=str(variant),
        num_heads=attention.n_heads,
        backend=config.backend,
        exchange=config.exchange or ("heads" if is_ulysses else "needed"),
        sharding_config=sharding,
    )
    if outer is core:
        return ours
    kept = {f.name: getattr(outer, f.name) for f in fields(stock.MLAAttention.Config)}
    by_tokens = mla_kv_projection_sharding_config(cp=spmd.S(0))
    kept |= {"inner_attention": ours, "wkv_b": replace(outer.wkv_b, sharding_config=by_tokens)}
    return (stock.MLAAttention if planner.ranks == 1 else CPLatentAttention).Config(**kept)


def _layout(recipe: Trainer.Config, config: Config) -> str:
    balancer = recipe.parallelism.context_parallel_load_balancer
    if config.layout or balancer is None:
        return config.layout or "contiguous"
    if class_of(balancer) not in _LAYOUTS:
        raise ValueError(
            f"{class_of(balancer).__name__} cannot balance a variant. Give the attention config a "
            "`layout`; `balanced` follows the mask."
        )
    return _LAYOUTS[class_of(balancer)]


def _warn_of_another_scale(attention: Any, config: Config) -> None:
    """A config's `model` only describes, but one who picks it may expect its scale as well."""
    if config.model and (described := config.model.scale):
        if (scale := attention.softmax_scale) is None:
            scale = (attention.head_dim or attention.dim // attention.n_heads) ** -0.5
        if not math.isclose(described, scale, rel_tol=1e-3):
            warnings.warn(
                f"The attention config describes a model whose scale is {described:.6g}, and this "
                f"one runs with {scale:.6g}.",
                stacklevel=3,
            )
