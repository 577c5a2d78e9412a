"""Put the variant's core attention into Megatron's layer specs."""

import copy
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from megatron.core.extensions.transformer_engine import HAVE_TE, TEDotProductAttention
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import ModuleSpec, TransformerConfig, build_module
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.transformer_layer import BaseTransformerLayer

from flexattn_zoo.config import ENVIRONMENT_VARIABLE, Config, ConfigSource, load_config

from . import bridge, dsa, mtp, pretrain
from .attention import FlexCoreAttention
from .cross import follow_self_attention
from .guard import Guard
from .hidden import HandsOver
from .mixins import with_mixin
from .selecting import SelectingAttention
from .settings import refuse_unsupported

Spec = TypeVar("Spec")
# All that these do follows from options that `settings` honours.
_PLAIN_CORES = (DotProductAttention, TEDotProductAttention, None)  # None: TE's, where it is missing
_OUR_CORES = (FlexCoreAttention, SelectingAttention, dsa.FlexDSAttention)
_GEMMA3_CORE = "megatron.bridge.models.gemma.gemma3_provider.Gemma3TEDotProductAttention"


def with_flex_attention(
    spec: Spec,
    config: ConfigSource,
    *,
    cross: ConfigSource | None = None,
    kv_layout: str | None = None,
    replace_core: bool = False,
) -> Spec:
    """A copy of a layer, block or hybrid stack spec whose self-attention runs the variant.

    `spec` may also be a Megatron-Bridge provider or model config, which keeps its own spec.
    `config` is a variant, an expression, a mapping or a YAML path. `cross` is the same for those
    layers' cross-attention, which otherwise stays, as state-space and linear-attention layers do.
    With `kv_layout="whole"`, every context-parallel rank passes it the whole context.
    `replace_core` gives up a model's own core attention, which is otherwise an error.
    """
    if kv_layout not in (None, "whole") or (kv_layout and cross is None):
        raise ValueError(
            f"kv_layout is for cross-attention, and may only be 'whole'; got {kv_layout!r} with "
            f"cross={cross!r}. Without it, the context is split as Megatron splits a sequence."
        )
    loaded = load_config(config)
    if bridge.spec_field(spec):
        if cross is not None:
            raise ValueError("cross= needs the spec itself, not a provider or a model config.")
        return _with_own_spec_swapped(spec, bridge.as_text(config), replace_core)
    swap = _Swap(loaded, replace_core, warns=True)
    if cross is None:
        return swap(spec)
    return swap(spec, functools.partial(_swap_cross, swap, load_config(cross), bool(kv_layout)))


def _with_own_spec_swapped(model_config: Any, config: ConfigSource, replace_core: bool) -> Any:
    own = bridge.own_spec(model_config)
    if getattr(own, "func", None) is build_layer_spec and "spec" in own.keywords:
        own = own.keywords["spec"]  # a second variant takes the place of the first
    if bridge.calls_spec_functions(model_config):
        keywords: dict[str, Any] = {"config": config, "replace_core": replace_core}
        swapped = functools.partial(build_layer_spec, spec=own, **keywords)
        return bridge.with_spec(model_config, swapped)
    own = own or bridge.default_spec(model_config)(model_config)
    own = None if own is _stock_stack() else own  # whose parts a checkpoint cannot name
    return bridge.with_spec(model_config, ready_hybrid_spec(own, config, replace_core))


class _Swap:
    """Puts one config into specs. It stays with them, for the model's MTP layers."""

    def __init__(self, config: Config, replace_core: bool = False, warns: bool = False) -> None:
        self.config, self.replace_core, self.warns = config, replace_core, warns
        pretrain.attach(config)

    def __call__(self, spec: Any, finish: Callable[[list[ModuleSpec]], None] | None = None) -> Any:
        # A hybrid stack lists every kind of layer, so one of them may fail only if it is built.
        is_stack = hasattr(getattr(spec, "submodules", None), "mamba_layer")
        layers = list[ModuleSpec]()
        result = _copy_with(spec, functools.partial(self.layer, is_stack=is_stack), layers)
        if not layers and getattr(spec, "layer_specs", None) != []:  # a stage may have no layers
            raise ValueError(
                "with_flex_attention found no self-attention with a core attention in this "
                f"{type(spec).__name__}. Give it a ModuleSpec of a layer, block or hybrid stack, "
                "TransformerBlockSubmodules or a provider; call a spec function first."
            )
        if finish and layers:
            finish(layers)
        for part in (result, *layers):
            if dataclasses.is_dataclass(part):
                mtp.pass_on(part, self.mtp_block)
        return result

    def layer(self, layer: ModuleSpec, is_stack: bool = False) -> ModuleSpec:
        attention = layer.submodules.self_attention
        core = _core_class(attention)
        is_experimental = "experimental_attention_variant" in str(getattr(core, "__module__", ""))
        if is_experimental and core is not dsa.DSAttention:
            return _refused(
                layer,
                f"{core.__name__} chooses its own keys and cannot run a variant. Turn off "
                "experimental_attention_variant, or take such layers out of the hybrid pattern",
            )
        try:
            _swap_core(attention, self.replace_core, attention_config=self.config)
        except ValueError as error:
            if not is_stack:
                raise
            return _refused(layer, str(error))
        if self.config.overlap:
            layer = import_module(f"{__package__}.overlap").with_overlap(layer, self.config.overlap)
        if self.config.compile:
            layer = import_module(f"{__package__}.compile").with_compile(layer)
        return layer

    def mtp_block(self, spec: Any) -> Any:
        def unless_swapped(layer: ModuleSpec) -> ModuleSpec:
            if _core_class(layer.submodules.self_attention) in _OUR_CORES:
                return layer
            if self.warns:
                warnings.warn(
                    "The multi-token prediction layers' spec has no variant, so they take the "
                    "decoder's. To give them another, call with_flex_attention on that spec.",
                    stacklevel=1,
                )
            return self.layer(layer)

        return _copy_with(spec, unless_swapped, [])


def _copy_with(node: Any, swap: Callable[[Any], ModuleSpec], swapped: list[ModuleSpec]) -> Any:
    """Copy the tree of specs and submodules. Classes and functions are its leaves."""
    if type(node) in (list, tuple):
        return type(node)(_copy_with(child, swap, swapped) for child in node)
    if type(node) is dict:
        return {key: _copy_with(child, swap, swapped) for key, child in node.items()}
    if isinstance(node, type | Config) or not dataclasses.is_dataclass(node):
        return node
    node = copy.copy(node)
    getattr(node, "__dict__", {}).pop(bridge.SAVED_AS, None)  # it describes the original
    for field in dataclasses.fields(node):
        object.__setattr__(node, field.name, _copy_with(getattr(node, field.name), swap, swapped))
    attention = getattr(getattr(node, "submodules", None), "self_attention", None)
    if not _has_core(attention):
        return node
    swapped.append(swap(node))
    return swapped[-1]


def _has_core(attention: Any) -> bool:
    return hasattr(getattr(attention, "submodules", None), "core_attention")


def _core_class(attention: ModuleSpec) -> Any:
    core = attention.submodules.core_attention
    return core.module if isinstance(core, ModuleSpec) else getattr(core, "func", core)


def _swap_core(attention: ModuleSpec, replace_core: bool, **params: Any) -> None:
    core, kind = attention.submodules.core_attention, _core_class(attention)
    bound = dict(getattr(core, "params", None) or getattr(core, "keywords", {}))
    if "attention_dropout" in bound:
        params["attention_dropout"] = bound.pop("attention_dropout")
    if kind in _OUR_CORES:
        params |= {name: bound[name] for name in ("replaces_te", "indexer") if name in bound}
    elif kind is dsa.DSAttention:
        params["indexer"] = core.submodules.indexer
    else:
        name = f"{kind.__module__}.{kind.__name__}" if hasattr(kind, "__name__") else repr(kind)
        if not replace_core and (bound or not (kind in _PLAIN_CORES or name == _GEMMA3_CORE)):
            raise ValueError(
                f"The spec has a core attention of its own, {name}{bound or ''}, and whatever that "
                "adds to plain attention would be lost. Say it in the variant or in Megatron's "
                "options, and pass replace_core=True"
            )
        bases = getattr(kind, "__mro__", ())
        params["replaces_te"] = any(base.__name__ == "TEDotProductAttention" for base in bases)
    ours = SelectingAttention if params["attention_config"].select else FlexCoreAttention
    ours = dsa.FlexDSAttention if "indexer" in params else ours
    attention.submodules.core_attention = ModuleSpec(ours, params=params)
    if ours is not FlexCoreAttention:
        attention.module = with_mixin(attention.module, HandsOver)
    attention.module = with_mixin(attention.module, Guard)


def _swap_cross(swap: _Swap, cross: Config, has_whole_keys: bool, layers: list[ModuleSpec]) -> None:
    cross.refuse("layout", "compile", "overlap", host="cross=, which follows its layer's config,")
    cross.refuse("select", host="cross-attention")
    cross = dataclasses.replace(cross, layout=swap.config.layout)
    layers = [x for x in layers if _has_core(getattr(x.submodules, "cross_attention", None))]
    if not layers:
        raise ValueError("cross= was given, but no layer of this spec has a cross-attention.")
    for layer in layers:
        params = {"attention_config": cross, "has_whole_keys": has_whole_keys}
        _swap_core(layer.submodules.cross_attention, swap.replace_core, **params)
        follow_self_attention(layer)


def _refused(layer: ModuleSpec, reason: str) -> ModuleSpec:
    layer.submodules.self_attention = ModuleSpec(_Refused, {"reason": reason})
    return layer


class _Refused:
    def __init__(self, *args: Any, reason: str, **kwargs: Any) -> None:
        raise ValueError(reason)


def config_from_environment() -> Config:
    source = os.environ.get(ENVIRONMENT_VARIABLE)
    if not source:
        raise ValueError(
            f"Set {ENVIRONMENT_VARIABLE} to an attention config file, or to an expression "
            "such as 'sliding_window(1024)'."
        )
    return _first_equal(load_config(source))


@functools.lru_cache(maxsize=1)
def _first_equal(config: Config) -> Config:
    """A model's layers know one another by sharing the very same config."""
    return config


def build_layer_spec(
    model_config: Any,
    vp_stage: int | None = None,
    pp_rank: int | None = None,
    *,
    config: ConfigSource | None = None,
    spec: Any = ...,
    replace_core: bool = False,
) -> Any:
    """The spec that the model would have had, with the variant in it.

    This is the function form that model builders and Megatron-Bridge call. `model_config` is
    their config or a `TransformerConfig`; `config` defaults to $FLEXATTN_ZOO_CONFIG. `spec` is
    the spec or spec function that this one took the place of.
    """
    loaded = config_from_environment() if config is None else load_config(config)
    megatron = getattr(model_config, "transformer", model_config)
    refuse_unsupported(megatron, loaded)
    spec = bridge.replaced_spec(model_config) if spec is ... else spec
    spec = spec or bridge.default_spec(model_config)
    spec = bridge.resolve(spec, model_config, vp_stage=vp_stage, pp_rank=pp_rank)
    if spec is None:
        spec = _stock_block(megatron, vp_stage, pp_rank)
        alike = all(layer is spec.layer_specs[0] for layer in spec.layer_specs)
        if megatron.num_moe_experts is None and alike and spec.layer_specs:
            spec = spec.layer_specs[0]
    return _Swap(loaded, replace_core)(spec)


def _stock_block(megatron: TransformerConfig, vp_stage: int | None, pp_rank: int | None) -> Any:
    use_te = megatron.transformer_impl == "transformer_engine"
    if megatron.transformer_impl == "inference_optimized":
        raise ValueError("transformer_impl='inference_optimized' needs with_flex_attention(spec).")
    if use_te and not HAVE_TE:
        raise ValueError(
            "transformer_impl is 'transformer_engine', which Megatron could not import. "
            "Install flexattn-zoo[te], or pass --transformer-impl local."
        )
    if megatron.heterogeneous_block_specs:
        specs = import_module("megatron.core.models.gpt.heterogeneous.heterogeneous_layer_specs")
        return specs.get_gpt_heterogeneous_layer_spec(megatron, use_te, vp_stage, pp_rank)
    if megatron.experimental_attention_variant == "dsa" and not (use_te and dsa.IS_SPLIT):
        plain = copy.copy(megatron)
        plain.experimental_attention_variant = None
        block = _stock_block(plain, vp_stage, pp_rank)
        for layer in block.layer_specs:
            layer.submodules.self_attention = dsa.attention_spec(megatron)
        return block
    if megatron.experimental_attention_variant is not None:
        specs = import_module(
            "megatron.core.models.gpt.experimental_attention_variant_module_specs"
        )
        build = specs.get_transformer_block_with_experimental_attention_variant_spec
        return build(megatron, vp_stage, pp_rank)
    return gpt_layer_specs.get_gpt_decoder_block_spec(
        megatron, **_layer_options(megatron), vp_stage=vp_stage, pp_rank=pp_rank
    )


def _layer_options(megatron: TransformerConfig) -> dict[str, Any]:
    return {
        "use_transformer_engine": megatron.transformer_impl == "transformer_engine",
        "normalization": megatron.normalization,
        "qk_l2_norm": getattr(megatron, "qk_l2_norm", False),
    }


class LayerForConfig(BaseTransformerLayer):
    """Builds the layer that the model's config calls for: local or TE, dense, MoE or MLA.

    A spec named by `--spec` exists before the config does, so it cannot make that choice itself.
    Checkpoints name this class, and Megatron-Bridge loads no name with a leading underscore.
    """

    def __new__(cls, config: TransformerConfig, layer_number: int, **options: Any) -> Any:
        groups = options.get("pg_collection")
        block = _stock_block(config, options.get("vp_stage"), groups.pp.rank() if groups else None)
        swap = _Swap(config_from_environment())
        spec = _copy_with(block.layer_specs[layer_number - 1], swap.layer, [])
        return build_module(spec, config=config, layer_number=layer_number, **options)

    @staticmethod
    def last_spec(config: TransformerConfig, vp_stage: int | None, pp_rank: int | None) -> Any:
        """The stock spec that MTP layers follow: the stage's last layer, or else the model's."""
        return (
            _stock_block(config, vp_stage, pp_rank).layer_specs
            or gpt_layer_specs.get_gpt_decoder_layer_specs(config, **_layer_options(config))
        )[-1]


def _mtp_from_environment(spec: Any) -> Any:
    return _Swap(config_from_environment()).mtp_block(spec)


def ready_layer_spec() -> ModuleSpec:
    pretrain.attach(config_from_environment())  # also on a stage that builds no layer
    spec = ModuleSpec(LayerForConfig)
    mtp.pass_on(spec, _mtp_from_environment)
    return spec


def ready_given_spec() -> Any:
    """The launcher's. A spec whose module puts in a variant by itself stays as it is."""
    module, name = pretrain.given_spec
    spec = getattr(import_module(module), name)
    if callable(spec) and not isinstance(spec, ModuleSpec):
        return functools.partial(build_layer_spec, spec=spec)
    return spec if hasattr(spec, "swap_mtp") else _Swap(config_from_environment())(spec)


def ready_hybrid_spec(
    stack: ModuleSpec | None = None, config: ConfigSource | None = None, replace_core: bool = False
) -> ModuleSpec:
    source = config_from_environment() if config is None else config
    spec = with_flex_attention(stack or _stock_stack(), source, replace_core=replace_core)
    bridge.save_as_call(spec, ready_hybrid_spec, stack, config, replace_core)
    return spec


def _stock_stack() -> ModuleSpec:
    try:
        return import_module("megatron.core.models.hybrid.hybrid_layer_specs").hybrid_stack_spec
    except ModuleNotFoundError:  # its name in Megatron-Core 0.16
        return import_module("megatron.core.models.mamba.mamba_layer_specs").mamba_stack_spec
