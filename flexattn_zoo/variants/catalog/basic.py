"""The masks of ordinary language models."""

from typing import Annotated

from torch import Tensor

from flexattn_zoo.variants.annotations import Must, Positive, SequenceLength
from flexattn_zoo.variants.catalog.arguments import Count, counts
from flexattn_zoo.variants.definition import entry

Side = Annotated[str, Must(lambda side: side in ("left", "right"), "'left' or 'right'")]


@entry("mask", "full()")
def full(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> bool:
    """Every query sees every key."""
    return True


@entry("mask", "causal()")
def causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """A query sees itself and all earlier keys."""
    return k <= q


@entry("mask", "chunked(64)")
def chunked(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, size: Positive) -> Tensor:
    """Causal attention within fixed chunks of `size` tokens, as in Llama 4's local layers.

    Chunks count from position 0. To start them after left padding, as transformers does, use
    `documents(chunked(size))` and give the padding a negative document id.
    """
    return (k <= q) & (q // size == k // size)


@entry("mask", "prefix_lm(96)")
def prefix_lm(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, length: Count) -> Tensor:
    """The first `length` tokens see each other both ways; the rest is causal.

    `length` is one number, or one for each row; inside `documents(...)`, for each document.
    """
    return (k <= q) | (k < counts("prefix_lm's length", length)[b])


@entry("mask", "block_causal(32)")
def block_causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, size: Positive) -> Tensor:
    """A query sees the whole of its own block of `size` tokens, and all earlier blocks."""
    return k // size <= q // size


@entry("mask", "block_diffusion(16)")
def block_diffusion(
    b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, size: Positive, total: SequenceLength
) -> Tensor:
    """The training mask of block diffusion, over noised tokens and then their clean copies.

    The first half of the sequence, rounded down, is noised. A noised token sees its own noised
    block and the clean blocks before it. The clean half is `block_causal(size)`.
    Source: BD3-LM, arXiv:2503.09573.
    """
    half = total // 2
    q_clean, k_clean = q >= half, k >= half
    q_block, k_block = (q - half * q_clean) // size, (k - half * k_clean) // size
    return ((q_block == k_block) & (q_clean == k_clean)) | (k_clean & (k_block < q_block))


@entry("mask", "causal() & padding(200)")
def padding(
    b: Tensor,
    h: Tensor,
    q: Tensor,
    k: Tensor,
    *,
    valid_length: Count,
    side: Side = "right",
    keys_only: bool = False,
    total: SequenceLength,
) -> Tensor:
    """Only `valid_length` tokens of a row are real; the padding lies on `side`.

    `valid_length` is one number, or one for each row. Padding sees nothing and so outputs 0,
    unless `keys_only`, which suits cross-attention. Left padding does not shift positions;
    `documents(...)` with negative ids for the padding does.
    """
    length = counts("padding's valid_length", valid_length)[b]

    def real(i: Tensor) -> Tensor:
        return i < length if side == "right" else i >= total - length

    return real(k) if keys_only else real(q) & real(k)
