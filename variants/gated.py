"""Gated attention (Qiu et al., 2025), as in Qwen3-Next: `Y * sigmoid(X W)`."""

from typing import Any

from torch import Tensor, nn

import flexattn_zoo as fz


class GatedAttention(nn.Module):
    """Each token gates every channel of every head, before the output's projection."""

    def __init__(self, hidden_size: int, heads: int, head_dim: int) -> None:
        super().__init__()
        self.gate = nn.Linear(hidden_size, heads * head_dim, bias=False)

    def forward(
        self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, variant: Any = "causal()", **options: Any
    ) -> Tensor:
        """`x` is the layer's input. Returns `[batch, tokens, heads * head_dim]`."""
        y = fz.attention(q, k, v, variant, **options)
        return y.transpose(1, 2).flatten(2) * self.gate(x).sigmoid()
