"""Attention that a router directs."""

from torch import Tensor

from flexattn_zoo.variants.annotations import PerToken, Positive
from flexattn_zoo.variants.catalog.arguments import flags, labels
from flexattn_zoo.variants.definition import entry


@entry("mask", "causal() & same_expert()")
def same_expert(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, expert: PerToken) -> Tensor:
    """A token sees the tokens routed to its own expert; join it with `causal()` for a decoder.

    `expert` is `[batch, tokens]` and may change every step. Scattered tokens are sorted by expert
    inside the call and put back; other masks and score changes still see their own positions.
    """
    expert = labels("same_expert's expert", expert)
    return expert[b, q] == expert[b, k]


@entry("mask", "causal() & routed_subset()")
def routed_subset(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, selected: PerToken) -> Tensor:
    """Only the selected tokens see each other, as in Mixture-of-Depths; the others output 0.

    `selected` is `[batch, tokens]`. Like `same_expert`, it gathers them inside the call, while
    `causal()`, windows and ALiBi go by their original positions.
    """
    selected = flags("routed_subset's selected", selected)
    return (selected[b, q] == selected[b, k]) & selected[b, q]  # the equality has them regrouped


@entry("moba", "moba(32, 3)")
def moba(*, block_size: Positive, top_k: Positive) -> None:
    """Mixture of Block Attention (Lu et al., 2025), which is causal.

    Each query and head attends to its own block of keys, and to the `top_k - 1` earlier blocks
    whose mean key has the largest float32 dot product with it. Ties go to the earlier block.
    Blocks restart in each document. It joins only with `documents`, score changes and `sinks`.
    """
