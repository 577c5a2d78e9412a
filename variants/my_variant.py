"""A researcher's own variants. A config that lists this file under `imports` can name them."""

import torch
from torch import Tensor

import flexattn_zoo as fz


@fz.mask
def landmarks(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, token: int, tokens: Tensor) -> Tensor:
    """Every earlier occurrence of `token` stays visible, however far back.

    `tokens` has no default and the config leaves it out, so it is data: `shard_batch` gets it.
    """
    return (k <= q) & (tokens[b, k] == token)


@fz.score
def learned_decay(
    score: Tensor,
    b: Tensor,
    h: Tensor,
    q: Tensor,
    k: Tensor,
    *,
    rate: Tensor = fz.param("num_heads", init=1.0, head_dim=0),
) -> Tensor:
    """Each head learns how fast its attention falls with the logarithm of distance."""
    return score - rate[h] * torch.log1p((q - k).abs())
