"""Any variant inside a `transformers` model."""

import importlib
from typing import Any

from flexattn_zoo.hf.model import from_pretrained, with_flex_attention

__all__ = ["ShrinkingCache", "from_pretrained", "with_flex_attention"]


def __getattr__(name: str) -> Any:
    if name == "ShrinkingCache":  # its base class would load transformers
        return importlib.import_module("flexattn_zoo.hf.cache").ShrinkingCache
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
