"""Find a model's attention layers and hand them over."""

from __future__ import annotations

import copy
import functools
import inspect
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from flexattn_zoo.config import ConfigSource, load_config
from flexattn_zoo.hf import indexed
from flexattn_zoo.hf.checkpoint import load_parameters
from flexattn_zoo.hf.layer import FlexLayer
from flexattn_zoo.hf.masks import describe_mask, note_inputs

IMPLEMENTATION = "flexattn_zoo"

# Cross-attention modules share their class with self-attention; only their names differ.
_CROSS = re.compile(r"cross_?att|encoder_att|encoder_decoder_att|EncDecAtt")

Model = TypeVar("Model", bound=nn.Module)


def with_flex_attention(
    model: Model, config: ConfigSource, *, checkpoint: str | os.PathLike[str] | None = None
) -> Model:
    """Make `model` attend by a variant, in place, and return it.

    `config` is a variant, an expression, a list of either that repeats over the layers, a mapping
    or a YAML file's path. The variant replaces the causal mask; the model's padding, window,
    softcap, sinks and dropout still apply. `model(..., flex_data={...})` supplies its data.
    `checkpoint` is a folder from `save_pretrained` that holds the variant's learned parameters.

    Call it again to change the variant, or `model.set_attn_implementation("sdpa")` to go back.
    """
    transformers = _transformers()
    settings = load_config(config)
    settings.refuse(
        "layout", "exchange", "overlap", "compile", "select", host="a transformers model"
    )
    text_config = _text_config(model, transformers)
    found = {path: m for path, m in model.named_modules() if _uses_interface(m, text_config)}
    if not found:
        raise ValueError(
            f"{type(model).__name__} computes attention itself rather than through transformers' "
            "AttentionInterface, so it cannot be given a variant"
        )
    indices = [getattr(module, "layer_idx", None) for module in found.values()]
    layers = [i for i in indices if i is not None] if None not in indices else range(len(found))
    if len(settings.variants) > max(layers) + 1:
        raise ValueError(
            f"the config lists {len(settings.variants)} variants, but the model has only "
            f"{max(layers) + 1} layers"
        )
    replacements = {
        module: FlexLayer(settings, index, module, is_cross=bool(_CROSS.search(path)))
        for index, (path, module) in zip(layers, found.items(), strict=True)
    }
    for module in replacements:
        indexed.refuse_unsupported(module)
    if checkpoint is not None:
        load_parameters(model, replacements, checkpoint)
    transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
    transformers.AttentionInterface.register(indexed.IMPLEMENTATION, indexed.StandIn.attend)
    transformers.AttentionMaskInterface.register(IMPLEMENTATION, describe_mask)
    for path, module in found.items():
        if not hasattr(module, "flex_attention"):
            parent = model.get_submodule(path.rpartition(".")[0])
            parent.register_forward_pre_hook(note_inputs, with_kwargs=True)
            if indexed.has_indexer(module):
                module.forward = functools.partial(_indexed_forward, module, module.forward)
        module.flex_attention = replacements[module]
    if getattr(text_config, "is_encoder_decoder", False):
        text_config = _unshared(model, text_config)
    # The dictionary form leaves the configs of other towers as they are.
    text_config._attn_implementation = {"": IMPLEMENTATION}
    return model


def _transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "flexattn_zoo.hf needs transformers: pip install 'flexattn-zoo[hf]'", name=error.name
        ) from error
    return transformers


def _text_config(model: Any, transformers: Any) -> Any:
    if not isinstance(getattr(model, "config", None), transformers.PreTrainedConfig):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    configs = model.config, model.config.get_text_config()
    flags = ("is_encoder_decoder", "add_cross_attention", "cross_attention_layers")
    is_flagged = any(getattr(config, flag, None) for config in configs for flag in flags)
    if is_flagged and not _is_encoder(model):
        raise ValueError(
            f"{type(model).__name__} has cross-attention, and one variant cannot describe both "
            "that and self-attention; use a decoder-only model, or give model.get_encoder()"
        )
    return configs[1]


def _is_encoder(model: nn.Module) -> bool:
    """An encoder carries the config of the whole model, so that cannot tell."""
    return not any(
        _CROSS.search(path) or "decoder" in path or getattr(module, "is_causal", False)
        for path, module in model.named_modules()
    )


def _unshared(model: nn.Module, config: Any) -> Any:
    """The decoder reads its attention from the same config object, and must keep it."""
    own = copy.deepcopy(config)
    for module in model.modules():
        if getattr(module, "config", None) is config:
            module.config = own
    return own


def _uses_interface(module: nn.Module, config: Any) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    looks_it_up = code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names
    return looks_it_up and getattr(module, "config", None) is config


def _indexed_forward(module: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if module.config._attn_implementation != IMPLEMENTATION:
        return own(*args, **kwargs)
    return indexed.forward(module, *args, **kwargs)


def _attend(module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    layer = getattr(module, "flex_attention", None)
    if not isinstance(layer, FlexLayer):
        raise ValueError(
            f"this {type(module).__name__} has no variant. Call with_flex_attention on its model, "
            "or, if that only shares its config object with another, give it a copy of its own"
        )
    return layer(*args, **kwargs), None
