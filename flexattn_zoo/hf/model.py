"""Find a model's attention layers and hand them over."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from flexattn_zoo.config import Config, ConfigSource, load_config
from flexattn_zoo.hf import checkpoint as checkpoints
from flexattn_zoo.hf import generation, indexed
from flexattn_zoo.hf.handle import Handle, describe_mask, note_decoded, note_inputs
from flexattn_zoo.hf.layer import FlexLayer
from flexattn_zoo.hf.shards import Shard
from flexattn_zoo.hf.site import Site

IMPLEMENTATION = "flexattn_zoo"

Model = TypeVar("Model", bound=nn.Module)


def with_flex_attention(
    model: Model,
    config: ConfigSource,
    *,
    encoder: ConfigSource | None = None,
    cross: ConfigSource | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> Model:
    """Make `model` attend by a variant, in place, and return it.

    `config` is a variant, an expression, a list of either that repeats over the layers, a mapping
    or a YAML file's path. The variant replaces the causal mask; the model's padding, window,
    softcap, sinks and dropout still apply. `model(..., flex_data={...})` supplies its data.
    `checkpoint` is a folder from `save_pretrained` that holds the variant's learned parameters.

    In an encoder-decoder model `config` is for the decoder's self-attention. `encoder` and `cross`
    are for the other two, which otherwise see all their keys.

    Call it again to change the variant, or `model.set_attn_implementation("sdpa")` to go back.
    """
    given = {"variant": config, "encoder": encoder, "cross": cross}
    settings = {name: load_config(x) for name, x in given.items() if x is not None}
    return _installed(model, settings, None if checkpoint is None else checkpoints.read(checkpoint))


def from_pretrained(model_class: Any, name: str | os.PathLike[str], **options: Any) -> Any:
    """`model_class.from_pretrained(name, **options)`, with the saved variant and its parameters.

    A variant of your own must be registered first, by importing its file.
    """
    transformers = _transformers()
    if not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"model_class must be one like AutoModelForCausalLM, got {model_class!r}")
    place = checkpoints.place_of(options)
    stored = transformers.PreTrainedConfig.get_config_dict(name, **place)[0]
    settings = checkpoints.settings_from(stored.get(checkpoints.KEY), name)
    learns = any(variant.params() for each in settings.values() for variant in each.variants)
    saved = checkpoints.read(name, options) if learns else None
    loaded = model_class.from_pretrained(name, **options)
    _installed(loaded[0] if isinstance(loaded, tuple) else loaded, settings, saved)
    return loaded


def _installed(model: Any, settings: dict[str, Config], saved: checkpoints.Saved | None) -> Any:
    transformers = _transformers()
    if not isinstance(getattr(model, "config", None), transformers.PreTrainedConfig):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    for each in settings.values():
        each.refuse(
            "layout", "exchange", "overlap", "compile", "select", host="a transformers model"
        )
    hosts = _hosts(model, "encoder" in settings)
    layers = _layers(model, hosts, settings)
    for host in layers:
        indexed.refuse_unsupported(host)
    if saved is not None:
        checkpoints.load_parameters(model, layers, saved)
    transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
    transformers.AttentionInterface.register(indexed.IMPLEMENTATION, indexed.StandIn.attend)
    transformers.AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
    for path, host in hosts.items():
        if not hasattr(host, "flex_is_cross"):
            _hook(model, path, host)
        if host in layers:
            host.flex_attention = layer = layers[host]
            if shard := Shard.of(host):
                layer.agree(shard)
        elif hasattr(host, "flex_attention"):
            del host.flex_attention
    if getattr(model.config, "is_encoder_decoder", False) and not _has_both(model):
        _unshare(model)
    for host in hosts.values():
        # The dictionary form leaves the configs of other towers as they are.
        host.config._attn_implementation = {"": IMPLEMENTATION}
    if _has_both(model):
        model.config._attn_implementation = {"": IMPLEMENTATION}
    setattr(model.config, checkpoints.KEY, checkpoints.stored(settings))
    for module in model.modules():  # an adapter's wrapper leaves generating to the model inside
        if isinstance(module, transformers.GenerationMixin) and generation.is_on(module):
            generation.install(module)
    return model


def _hook(model: nn.Module, path: str, host: Any) -> None:
    host.flex_is_cross = checkpoints.is_cross(path)
    if host.flex_is_cross:
        host.register_forward_pre_hook(note_decoded, with_kwargs=True)
    parent = model.get_submodule(path.rpartition(".")[0])
    parent.register_forward_pre_hook(note_inputs, with_kwargs=True)
    if indexed.has_indexer(host):
        host.forward = functools.partial(_indexed_forward, host, host.forward)


def _has_both(model: Any) -> bool:
    """An encoder or a decoder carries the config of the whole model, so that cannot tell."""
    if not getattr(model.config, "is_encoder_decoder", False):
        return False
    encoder, decoder = model.get_encoder(), model.get_decoder()
    return model is not encoder and model is not decoder and encoder is not decoder


def _hosts(model: Any, with_encoder: bool) -> dict[str, Any]:
    """The attention modules that read our masks from now on, by their paths."""
    configs = [model.config.get_text_config()]
    if _has_both(model):
        encoder = model.get_encoder()
        with_encoder |= any(hasattr(module, "flex_attention") for module in encoder.modules())
        configs = [model.get_decoder().config, *[encoder.config] * with_encoder]
    elif getattr(model.config, "is_encoder_decoder", False):
        configs = [model.config]
    modules = model.named_modules()
    hosts = {path: m for path, m in modules if any(_uses_interface(m, c) for c in configs)}
    if not hosts:
        raise ValueError(
            f"{type(model).__name__} computes attention itself rather than through transformers' "
            "AttentionInterface, so it cannot be given a variant"
        )
    if getattr(configs[0], "cross_attention_layers", None):
        raise ValueError(
            f"{type(model).__name__} has layers of cross-attention alone, with masks of their "
            "own, which are not supported"
        )
    return hosts


def _layers(model: Any, hosts: dict[str, Any], settings: dict[str, Config]) -> dict[Any, FlexLayer]:
    in_encoder = set(model.get_encoder().modules()) if _has_both(model) else set()
    groups: dict[str, list[Any]] = {}
    for path, host in hosts.items():
        name = "encoder" if host in in_encoder else "variant"
        groups.setdefault("cross" if checkpoints.is_cross(path) else name, []).append(host)
    for name in settings.keys() - groups.keys():
        raise ValueError(f"{name}= was given, but {type(model).__name__} has no such attention")
    parts = {"encoder": "encoder", "variant": "decoder", "cross": "cross"}
    named = [
        parts[name] for name in parts if name in settings and (in_encoder or "cross" in settings)
    ]
    if "encoder" in groups:  # it shares its config, and so its kind of mask, with the decoder
        settings = {"encoder": load_config("full()")} | settings
    layers = {}
    for name, each in settings.items():
        indices: Any = [getattr(host, "layer_idx", None) for host in groups[name]]
        indices = range(len(indices)) if None in indices else indices
        if len(each.variants) > max(indices) + 1:
            raise ValueError(
                f"the config lists {len(each.variants)} variants, but the model has only "
                f"{max(indices) + 1} layers"
            )
        joined: dict[Any, Any] = {}
        for index, host in zip(indices, groups[name], strict=True):
            is_causal = getattr(host, "is_causal", False)
            site = Site(each, index, parts[name], _heads(host, index), is_causal, named, joined)
            layers[host] = FlexLayer(site, host)
    return layers


def _heads(host: Any, index: int) -> int:
    config = host.config
    if hasattr(config, "decoder_attention_heads"):
        return host.num_heads  # the config's own number is the encoder's
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[index]
    return config.num_attention_heads


def _transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "flexattn_zoo.hf needs transformers: pip install 'flexattn-zoo[hf]'", name=error.name
        ) from error
    return transformers


def _unshare(model: Any) -> None:
    """The other half of the model reads its attention from the same config, and must keep it."""
    shared, own = model.config, copy.deepcopy(model.config)
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = own


def _uses_interface(module: nn.Module, config: Any) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    looks_it_up = code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names
    return looks_it_up and getattr(module, "config", None) is config


def _indexed_forward(module: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if module.config._attn_implementation != IMPLEMENTATION:
        return own(*args, **kwargs)
    return indexed.forward(module, *args, **kwargs)


def _attend(module: nn.Module, query: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    layer = getattr(module, "flex_attention", None)
    if isinstance(layer, FlexLayer):
        layer.find_shard(module, query)
        kwargs.setdefault("output_attentions", _collects_weights(module))
        return layer(query, *args, **kwargs)
    if getattr(module, "flex_is_cross", False):
        return _unchanged(module, query, *args, **kwargs)
    raise ValueError(
        f"this {type(module).__name__} has no variant. Call with_flex_attention on its model, "
        "or, if that only shares its config object with another, give it a copy of its own"
    )


def _collects_weights(module: Any) -> bool:
    """GPT-2 keeps `output_attentions` from its layers, so only transformers' collector knows."""
    if module.config.output_attentions or torch.compiler.is_compiling():
        return module.config.output_attentions
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collector = getattr(capturing, "_active_collector", None)
    return collector is not None and "attentions" in (collector.get() or ())


def _unchanged(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **kwargs: Any) -> Any:
    """Cross-attention that has no variant."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if isinstance(mask, Handle):
        mask = None if mask.padding is None else mask.padding[:, None, None].to(torch.bool)
    if kwargs.get("softcap") is None:
        return sdpa_attention_forward(module, q, k, v, mask, **kwargs | {"is_causal": False})
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_zeros(mask.shape).masked_fill(~mask, torch.finfo(q.dtype).min)
    eager = inspect.unwrap(type(module).forward).__globals__["eager_attention_forward"]
    return eager(module, q, k, v, mask, **kwargs)
