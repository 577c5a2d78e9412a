"""Attention that a router directs."""

from torch import Tensor

from flexattn_zoo.variants.annotations import PerToken, Positive
from flexattn_zoo.variants.definition import entry


@entry("mask", "causal() & same_expert()")
def same_expert(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, expert: PerToken) -> Tensor:
    """A token sees the tokens routed to its own expert; join it with `causal()` for a decoder."""
    return expert[b, q] == expert[b, k]


@entry("moba", "moba(32, 3)")
def moba(*, block_size: Positive, top_k: Positive) -> None:
    """Mixture of Block Attention (Lu et al., 2025), which is causal.

    Each query and head attends to its own block of keys, and to the `top_k - 1` earlier blocks
    whose mean key has the largest float32 dot product with it. Ties go to the earlier block.
    """
