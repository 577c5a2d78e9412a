"""Store a variant in a model's config, and read it back with its learned parameters."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flexattn_zoo.config import Config, load_config
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.text import parse

KEY = "flexattn_zoo"  # in config.json
_PLACE = ("cache_dir", "local_files_only", "revision", "subfolder", "token")  # of a download
_OPTIONS = ("backend", "allow_future")

# Cross-attention modules share their class with self-attention; only their names differ.
_CROSS = re.compile(r"cross_?att|encoder_att|encoder_decoder_att|EncDecAtt")


class Saved(NamedTuple):
    name: str | os.PathLike[str]
    parameters: dict[str, Tensor]


def is_cross(path: str) -> bool:
    return bool(_CROSS.search(path))


def stored(settings: Mapping[str, Config]) -> dict[str, Any]:
    """A variant that text cannot spell is only named, so that saving the weights still works."""
    found = {}
    for name, config in settings.items():
        key = "variant" if all(map(_has_text, config.variants)) else "unsaved"
        options = {option: getattr(config, option) for option in _OPTIONS}
        found[name] = {key: [str(variant) for variant in config.variants], **options}
    return found


def _has_text(variant: Variant) -> bool:
    with contextlib.suppress(ValueError):
        return parse(str(variant)) == variant
    return False


def settings_from(entry: Any, name: str | os.PathLike[str]) -> dict[str, Config]:
    """Only expressions are read: a config's `imports` and paths would run what a folder names."""
    way_out = (
        "load the model as usual, then call with_flex_attention(model, variant, checkpoint=...)"
    )
    if entry is None:
        raise ValueError(f"{name} was saved without a variant; {way_out}")
    settings = {}
    parts: Any = entry if isinstance(entry, dict) and "variant" in entry else {None: None}
    for part, config in parts.items():
        if isinstance(config, dict) and "unsaved" in config:
            raise ValueError(
                f"the variant of {name}, {config['unsaved']}, could not be saved, since it holds "
                f"a tensor or a function that fz.mask or fz.score has not registered; {way_out}"
            )
        is_known = isinstance(config, dict) and config.keys() <= {"variant", *_OPTIONS}
        if part not in ("variant", "encoder", "cross") or not is_known:
            raise ValueError(f"{KEY} in the config of {name} is not as it was saved; {way_out}")
        try:
            settings[part] = load_config(config)
        except ValueError as error:
            raise ValueError(f"cannot restore the variant of {name}: {error}") from None
    return settings


def read(name: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Saved:
    """From a folder; with the `options` of `from_pretrained`, also from the hub."""
    from safetensors import safe_open

    folder, files = Path(name).expanduser(), []
    if folder.is_dir():
        with contextlib.suppress(OSError):
            files = _weights(str(folder), options or {})
    elif options is not None:
        files = _weights(str(name), options)
    if not files:
        raise ValueError(f"checkpoint must be a folder that save_pretrained wrote, got {name}")
    saved: dict[str, Tensor] = {}
    for file in files:
        with safe_open(file, "pt") as tensors:
            keys = tensors.keys()
            saved |= {key: tensors.get_tensor(key) for key in keys if ".flex_attention." in key}
    return Saved(name, saved)


def place_of(options: Mapping[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in _PLACE if key in options}


def _weights(name: str, options: Mapping[str, Any]) -> list[Path]:
    """The files that transformers loads. Others may lie beside them, such as `variant="ema"`'s."""
    from transformers.utils import cached_file

    def fetched(file: str) -> Path:
        return Path(cached_file(name, file, **place_of(options)) or "")

    tag = "" if options.get("variant") is None else f".{options['variant']}"
    try:
        return [fetched(f"model{tag}.safetensors")]
    except OSError:
        index = json.loads(fetched(f"model.safetensors.index{tag}.json").read_text())
        return [fetched(file) for file in sorted(set(index["weight_map"].values()))]


def load_parameters(model: nn.Module, layers: Mapping[Any, Any], checkpoint: Saved) -> None:
    """Fill `layers`, which are about to become children of the attention modules that key them."""
    has_parts = any(layer.site.parts for layer in layers.values())
    saved = {_place(key, has_parts): x for key, x in checkpoint.parameters.items()}
    wanted = {
        _place(f"{path}.{name}", has_parts): parameter
        for path, module in model.named_modules()
        if module in layers
        for name, parameter in layers[module].named_parameters()
    }
    for place in sorted(saved.keys() | wanted.keys()):
        theirs, ours = (list(x[place].shape) if place in x else "absent" for x in (saved, wanted))
        if theirs != ours:
            raise ValueError(
                f"{place} is {theirs} in {checkpoint.name} and {ours} in the variant; give the "
                "variant that the model was saved with"
            )
    with torch.no_grad():
        for place, parameter in wanted.items():
            parameter.copy_(saved[place])


def _place(key: str, has_parts: bool) -> str:
    """The rest of a key depends on the model's head, and may be renamed when it is saved."""
    part = "cross " if is_cross(key) else "encoder " * (has_parts and "decoder" not in key)
    return f"{key.rpartition('.')[2]} of {part}layer " + ".".join(re.findall(r"\b\d+\b", key))
