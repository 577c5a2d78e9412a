"""Local attention in text, alone or with a few distant keys."""

from typing import Annotated, Any

import torch
from torch import Tensor

from flexattn_zoo.variants.annotations import Must, NonNegative, PerToken, Positive, SequenceLength
from flexattn_zoo.variants.catalog.arguments import flags
from flexattn_zoo.variants.definition import entry

Odd = Annotated[int, Must(lambda n: n > 0 and n % 2 == 1, "positive and odd")]
Few = Annotated[int, Must(lambda n: 0 <= n <= 32, "between 0 and 32")]
Seed = Annotated[int, Must(lambda n: 0 <= n < 2**32, "between 0 and 2**32 - 1")]

DRAWS_PERIOD = 1024  # query blocks this far apart share their random numbers


def within(a: Tensor, b: Tensor, radius: Any) -> Tensor:
    """|a - b| <= radius, as two comparisons, in which the planner recognises a band."""
    return (a - b <= radius) & (b - a <= radius)


@entry("mask", "sliding_window(64)")
def sliding_window(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, size: Positive) -> Tensor:
    """A query sees the last `size` keys, its own included, as in Mistral.

    attention-gym and FlashAttention count the earlier keys only: their window is `size - 1`.
    """
    return (k <= q) & (q - k < size)


@entry("mask", "bidirectional_window(32)")
def bidirectional_window(
    b: Tensor,
    h: Tensor,
    q: Tensor,
    k: Tensor,
    *,
    left: NonNegative,
    right: NonNegative | None = None,
) -> Tensor:
    """A query sees itself, `left` earlier keys and `right` later ones, by default as many.

    This is FlashAttention's and TransformerEngine's `window_size=(left, right)`.
    """
    return (q - k <= left) & (k - q <= (left if right is None else right))


@entry("mask", "dilated_window(64, 4)")
def dilated_window(
    b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, radius: NonNegative, dilation: Positive
) -> Tensor:
    """A query sees every `dilation`-th key up to `radius` positions away, on both sides.

    `radius` counts positions, not keys, as in attention-gym. Join `causal()` for a decoder.
    """
    return within(q, k, radius) & (q % dilation == k % dilation)


@entry("mask", "streaming_llm(4, 64)")
def streaming_llm(
    b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, first: NonNegative, size: Positive
) -> Tensor:
    """The `first` tokens stay visible beside `sliding_window(size)`, as in StreamingLLM.

    Positions remain those of the text, not of a rolling cache. For a learned sink, see `sinks`.
    Source: StreamingLLM, arXiv:2309.17453.
    """
    return (k <= q) & ((k < first) | (q - k < size))


@entry("mask", "longformer(32)")
def longformer(
    b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, radius: NonNegative, is_global: PerToken
) -> Tensor:
    """A window of `radius` keys on each side, and global tokens that see and are seen by all.

    `is_global` is `[batch, tokens]`. Global tokens use the same Q, K and V as the others, where
    the model gives them their own. Source: Longformer, arXiv:2004.05150.
    """
    is_global = flags("longformer's is_global", is_global)
    return within(q, k, radius) | is_global[b, q] | is_global[b, k]


@entry("mask", "bigbird(16)")
def bigbird(
    b: Tensor,
    h: Tensor,
    q: Tensor,
    k: Tensor,
    *,
    size: Positive,
    window_blocks: Odd = 3,
    global_blocks: NonNegative = 2,
    random_blocks: Few = 3,
    seed: Seed = 0,
    total: SequenceLength,
    num_heads: int,
) -> Tensor:
    """BigBird's window, global and random blocks of `size` tokens, in both directions.

    The first `global_blocks` see and are seen by all. Any other block sees the `window_blocks`
    around it and `random_blocks` more, one from each equal share of the rest. The draw depends
    only on the seed, the head and the length. It is not that of transformers' BigBird, whose
    global blocks are the first and the last. Each count of random blocks has its own kernel.
    Source: BigBird, arXiv:2007.14062.
    """
    row, column, count = q // size, k // size, (total + size - 1) // size
    low = (row - window_blocks // 2).clamp(min=global_blocks)
    high = (row + window_blocks // 2 + 1).clamp(max=count)
    visible = (row < global_blocks) | (column < global_blocks) | ((low <= column) & (column < high))

    shape = (int(num_heads), DRAWS_PERIOD, int(random_blocks))
    generator = torch.Generator("cpu").manual_seed(int(seed))
    draws = torch.randint(1 << 30, shape, generator=generator, device="cpu")
    rest = count - global_blocks - (high - low)
    for n in range(shape[2]):
        start, end = rest * n // shape[2], rest * (n + 1) // shape[2]
        block = global_blocks + start + draws[h, row % DRAWS_PERIOD, n] % (end - start).clamp(min=1)
        visible = visible | (column == torch.where(block < low, block, block + high - low))
    return visible


@entry("mask", "sparse_strided(16)")
def sparse_strided(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, stride: Positive) -> Tensor:
    """The Sparse Transformer's strided pattern: the last `stride` keys, and every `stride`-th.

    It is causal, and merges the two steps that OpenAI's sparse_attention calls local and strided.
    Source: Sparse Transformer, arXiv:1904.10509.
    """
    return (k <= q) & ((q - k < stride) | (q % stride == k % stride))


def _check_summary(stride: int, summary: int) -> None:
    if summary > stride:
        raise ValueError(f"sparse_fixed: summary must be at most stride={stride}, got {summary}")


@entry("mask", "sparse_fixed(32, 4)", _check_summary)
def sparse_fixed(
    b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, stride: Positive, summary: Positive
) -> Tensor:
    """The Sparse Transformer's fixed pattern: a query's own block, and the ends of earlier ones.

    It is causal. Blocks hold `stride` tokens, and the last `summary` of each stay visible to all
    heads alike, as with `num_verts=1` in OpenAI's sparse_attention.
    Source: Sparse Transformer, arXiv:1904.10509.
    """
    return (k <= q) & ((q // stride == k // stride) | (k % stride >= stride - summary))
