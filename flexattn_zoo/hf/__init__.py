"""Any variant inside a `transformers` model."""

from flexattn_zoo.hf.model import with_flex_attention

__all__ = ["with_flex_attention"]
