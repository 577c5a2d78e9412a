"""The masks of ordinary language models."""

from torch import Tensor

from flexattn_zoo.variants.annotations import PerDocument, Positive
from flexattn_zoo.variants.definition import entry


@entry("mask", "full()")
def full(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> bool:
    """Every query sees every key."""
    return True


@entry("mask", "causal()")
def causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """A query sees itself and all earlier keys."""
    return k <= q


@entry("mask", "sliding_window(64)")
def sliding_window(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, size: Positive) -> Tensor:
    """A query sees the last `size` keys, its own included, as in Mistral."""
    return (k <= q) & (q - k < size)


@entry("mask", "chunked(64)")
def chunked(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, size: Positive) -> Tensor:
    """Causal attention within fixed chunks of `size` tokens, as in Llama 4's local layers."""
    return (k <= q) & (q // size == k // size)


@entry("mask", "prefix_lm(96)")
def prefix_lm(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, length: PerDocument) -> Tensor:
    """The first `length` tokens see each other both ways; the rest is causal."""
    return (k <= q) | (k < length[b])
