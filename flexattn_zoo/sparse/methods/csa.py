"""Compressed Sparse Attention and Heavily Compressed Attention (DeepSeek-V4, 2026).

One head is both key and value. The model norms and rotates the entries, by `Pooled.map` and
`Pooled.positions`, and rotates the output back.
"""

import math
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.sparse.attending import attention, merge
from flexattn_zoo.sparse.chosen import Chosen
from flexattn_zoo.sparse.methods.dsa import lightning
from flexattn_zoo.sparse.methods.parts import CAUSAL, by_indexer, loss_of, only, reading
from flexattn_zoo.sparse.pooling import Pooled, pool
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.catalog import sliding_window
from flexattn_zoo.variants.text import as_variant


def compress(
    x: Tensor, gate: Tensor, bias: Tensor, *, overlap: bool = False, **where: Any
) -> Pooled:
    """Sum each block's tokens, weighted in each channel by the softmax of `gate + bias`.

    `bias` is `[block size, channels]`. With `overlap` there are two projections side by side: the
    first half of the channels goes to the next block's entry, and the second to the own block's.
    """
    if gate.shape != x.shape or bias.shape[1:] != x.shape[3:] or x.shape[3] % (1 + overlap):
        shapes = [list(tensor.shape) for tensor in (x, gate, bias)]
        raise ValueError(
            f"x, gate and bias must have equal channels, even for overlap; got {shapes}"
        )
    size = len(bias)

    def weighted_sum(windows: Tensor, valid: Tensor) -> Tensor:
        values, logits = windows.chunk(2, 4)
        logits = logits.to(torch.promote_types(x.dtype, torch.float32)) + bias.repeat(
            1 + overlap, 1
        )
        if overlap:
            values, logits = (
                torch.cat([y.chunk(2, 4)[0][..., :size, :], y.chunk(2, 4)[1][..., size:, :]], 3)
                for y in (values, logits)
            )
        return (values * logits.masked_fill(~valid, -math.inf).softmax(3)).sum(3).to(x.dtype)

    return pool(torch.cat([x, gate], 3), size, weighted_sum, before=size * overlap, **where)


def _with_window(
    q: Tensor,
    kv: Tensor,
    entries: Pooled,
    chosen: Chosen | None,
    variant: Variant | str,
    window: int,
    where: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """The window has the sinks, since it is never empty."""
    near, far = as_variant(variant) & sliding_window(window), only(variant, "mask", "score")
    return merge(
        attention(q, entries, entries, chosen, far, return_lse=True, **reading(far, where)),
        attention(q, kv, kv, None, near, return_lse=True, **where),
    )


def hca(
    q: Tensor,
    kv: Tensor,
    entries: Pooled,
    variant: Variant | str = CAUSAL,
    *,
    window: int = 128,
    scale: float | None = None,
    **where: Any,
) -> Tensor:
    """One softmax over every complete block's entry, a window of tokens and the variant's sinks."""
    return _with_window(q, kv, entries, None, variant, window, where | {"scale": scale})[0]


def csa(
    q: Tensor,
    kv: Tensor,
    entries: Pooled,
    index_q: Tensor,
    index_entries: Pooled,
    weight: Tensor,
    count: int = 512,
    variant: Variant | str = CAUSAL,
    *,
    window: int = 128,
    loss: str | None = "sparse",
    scale: float | None = None,
    **where: Any,
) -> tuple[Tensor, Tensor]:
    """`hca` on the `count` entries that DSA's indexer picks, from entries of its own."""
    ranking = only(variant, "mask") & lightning()
    chosen = by_indexer(index_q, index_entries, ranking, count, where, {"index_weight": weight})
    out, lse = _with_window(q, kv, entries, chosen, variant, window, where | {"scale": scale})
    return out, loss_of(loss, q, entries, lse, chosen, variant, scale=scale, **where)
