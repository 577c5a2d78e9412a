"""Score changes that depend on how far a key is from the query."""

import torch
from torch import Tensor

from flexattn_zoo.variants.definition import entry


def alibi_slopes(num_heads: int) -> Tensor:
    """The authors' slopes: a geometric series, with every other one of the next to fill up."""
    power = 1 << (num_heads.bit_length() - 1)
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (num_heads - power), 2)]
    return torch.tensor([2 ** (-4 * step / power) for step in steps], dtype=torch.float64)


@entry("score", "causal() & alibi()")
def alibi(
    score: Tensor,
    b: Tensor,
    h: Tensor,
    q: Tensor,
    k: Tensor,
    *,
    slopes: Tensor | None = None,
    num_heads: int,
) -> Tensor:
    """Subtract slope x distance, in both directions (Press et al., 2022). It masks nothing."""
    if slopes is None:
        slopes = alibi_slopes(int(num_heads))
    elif slopes.shape != (int(num_heads),):
        raise ValueError(f"alibi: {int(num_heads)} heads need as many slopes, got {slopes.numel()}")
    return score - slopes[h] * (q - k).abs()
