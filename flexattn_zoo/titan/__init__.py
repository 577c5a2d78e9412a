"""Attention variants inside torchtitan, with no edit to torchtitan."""

from flexattn_zoo.titan._private import require_torchtitan

require_torchtitan()

from flexattn_zoo.titan.recipe import with_flex_attention  # noqa: E402

__all__ = ["with_flex_attention"]
