"""Changes to the logits that do not depend on distance."""

import torch
from torch import Tensor

from flexattn_zoo.variants.annotations import PositiveFloat
from flexattn_zoo.variants.definition import entry
from flexattn_zoo.variants.params import param


@entry("score", "softcap(2.0)")
def softcap(
    score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, cap: PositiveFloat
) -> Tensor:
    """Squash the scaled scores into (-cap, cap), as in Gemma 2."""
    return cap * torch.tanh(score / cap)


@entry("sinks", "causal() & sinks()")
def sinks(
    h: Tensor, *, logits: Tensor = param("num_heads", 0.0, head_dim=0), num_heads: int
) -> Tensor:
    """One logit per head joins the softmax and carries no value, as in gpt-oss.

    It is learned, from 0, unless `logits` gives one number or one for each of the model's heads.
    """
    if logits.shape not in ((), (int(num_heads),)):
        raise ValueError(f"sinks: {int(num_heads)} heads need as many logits, got {logits.numel()}")
    return logits[h] if logits.ndim else logits
