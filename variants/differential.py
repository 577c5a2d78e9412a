"""Differential attention (Ye et al., 2024): `(softmax(Q1 K1) - lambda * softmax(Q2 K2)) V`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

import flexattn_zoo as fz


class DifferentialAttention(nn.Module):
    """Heads `i` and `i + heads / 2` are a pair, as in DiffLlama. `layer` counts from 0."""

    def __init__(self, head_dim: int, layer: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.lambda_init = 0.8 - 0.6 * math.exp(-0.3 * layer)
        self.lambda_q1, self.lambda_k1, self.lambda_q2, self.lambda_k2 = (
            nn.Parameter(0.1 * torch.randn(head_dim)) for _ in range(4)
        )
        self.norm = nn.RMSNorm(2 * head_dim, eps, elementwise_affine=False)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, variant: Any = "causal()", **options: Any
    ) -> Tensor:
        """Returns `[batch, tokens, heads * head_dim]`."""
        if v.shape[1] % 2:
            raise ValueError(f"heads come in pairs, but k and v have {v.shape[1]}")
        joined = torch.cat(v.chunk(2, 1), 3).repeat(1, 2, 1, 1)  # a pair reads both of its values
        first, second = fz.attention(q, k, joined, variant, **options).chunk(2, 1)
        lambda_1 = (self.lambda_q1 * self.lambda_k1).sum().exp()
        lambda_2 = (self.lambda_q2 * self.lambda_k2).sum().exp()
        out = self.norm(first - (lambda_1 - lambda_2 + self.lambda_init) * second)
        return (1 - self.lambda_init) * out.transpose(1, 2).flatten(2)
