"""What a model's position ids say about a row: where its documents start, and how it branches."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from flexattn_zoo.hf.masks import ModelMask
from flexattn_zoo.planning.documents import Boundaries, integers
from flexattn_zoo.variants.algebra import TREE_POSITIONS, Variant
from flexattn_zoo.variants.catalog import block_lists, dense_mask
from flexattn_zoo.variants.catalog.branches import BRANCHING, in_tree
from flexattn_zoo.variants.registry import catalog_terms, in_catalog

_PADDING = 1 << 40  # above every position id
_STATEFUL = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent"}


def why_no_tree(host: Any) -> str | None:
    """What this attention module's model does along the row, whatever the position ids."""
    config = host.config
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    if _STATEFUL & set(kinds or ()):
        return "its recurrent or convolutional layers would run through all the branches"
    if getattr(host, "attn_temperature_tuning", False) and not host.use_rope:
        return (
            "its temperature counts along the row. Load it with attn_temperature_tuning=False, "
            "and give those layers position_temperature(...)"
        )
    return None


def refuse_labels(model: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
    """A hook, since no layer sees them."""
    data = kwargs.get("flex_data")
    if kwargs.get("labels") is not None and isinstance(data, Mapping) and TREE_POSITIONS in data:
        raise ValueError(
            "in a prefix tree a token has one label for each branch, so shifted labels would be "
            "wrong; leave them out, and take the loss from tree.log_probs(logits)"
        )


def along_paths(
    variant: Variant, mask: ModelMask, q: Tensor, data: Mapping[str, Any], obstacle: str | None
) -> Variant:
    """The variant on each sequence, if `data` holds a prefix tree."""
    if TREE_POSITIONS not in data:
        return variant
    if obstacle:
        raise ValueError(f"this model cannot run a prefix tree: {obstacle}")
    depth, ids = integers(TREE_POSITIONS, data[TREE_POSITIONS]), _of_queries(mask, q)
    fits = depth.shape in ((1, mask.end), (len(q), mask.end))  # planning refuses any other
    if fits and ids is not None and ((ids != depth[:, -q.shape[2] :]) & (ids != _PADDING)).any():
        raise ValueError("a prefix tree needs its own positions: position_ids=tree.position_ids")
    return in_tree(variant)


def packed_documents(
    variant: Variant, mask: ModelMask, q: Tensor, cu_seqlens: Tensor | None
) -> Tensor | None:
    """Each token's document, if a row holds several.

    Transformers starts one at every jump in the ids, but only without a cache and a padding mask.
    Branches jump too, so here it takes a return to the lowest id so far.
    """
    batch, _, tokens, _ = q.shape
    if tokens != mask.end:
        return None
    if cu_seqlens is not None:
        return Boundaries.from_cu_seqlens(cu_seqlens, batch * tokens).number.view(batch, tokens)
    if variant.reads_tree:  # which keeps its trees apart, with one kernel for any number of them
        return None
    if (ids := _of_queries(mask, q)) is None:
        return None if mask.documents is None else mask.documents.cpu()
    lowest = ids.cummin(1).values[:, :-1]
    restarts = (ids[:, 1:] <= lowest) & (lowest != _PADDING)
    goes_part_way = ((ids.diff() < 0) & ~restarts).any()
    if mask.documents is not None and goes_part_way and not _may_branch(variant):
        restarts = ids.diff() != 1  # documents at offsets of their own
    numbers = pad(restarts.cumsum(1), (1, 0))
    if catalog_terms(variant, "block_diffusion"):
        lengths = ids.new_zeros(batch, 2 * tokens).scatter_add(1, numbers, (ids != _PADDING).long())
        if lengths[:, ::2].equal(lengths[:, 1::2]):
            numbers //= 2  # each clean copy repeats the ids of its noised one
    return numbers if numbers.any() else None


def branch_positions(
    variant: Variant, mask: ModelMask, q: Tensor, documents: Tensor | None
) -> Tensor | None:
    """Each slot's position in its document, `[batch, slots]`, if the variant's branches fork."""
    if variant.reads_tree or not _may_branch(variant) or (ids := _of_queries(mask, q)) is None:
        return None
    if cached := mask.end - ids.shape[1]:
        first = ids.min(1, keepdim=True).values
        ids = torch.cat([first + torch.arange(-cached, 0), ids], 1)
    documents = torch.zeros_like(ids) if documents is None else documents.cpu().expand_as(ids)
    real = documents >= 0
    if (real & (ids < 0))[:, :cached].any():
        raise ValueError(
            "position_ids go back behind cached tokens, whose own ids are unknown by now, and the "
            "model's window or chunks need them; give all the branches in one call"
        )
    if not ((ids.diff() <= 0) & (documents.diff() == 0) & real[:, 1:]).any():
        return None  # slots say the same, and are quicker to plan and to run by
    return ids - ids.gather(1, Boundaries.from_ids(documents, mask.end).start)


def _may_branch(variant: Variant) -> bool:
    masks = (term.definition for term in variant.terms() if term.kind == "mask")
    return any(m in (*BRANCHING, dense_mask, block_lists) or not in_catalog(m) for m in masks)


def _of_queries(mask: ModelMask, q: Tensor) -> Tensor | None:
    batch, _, tokens, _ = q.shape
    if mask.position_ids is None or mask.position_ids.shape[1:] != (tokens,):
        return None
    mask.position_ids = mask.position_ids.cpu()  # one wait serves all the layers
    ids = mask.position_ids.long().expand(batch, tokens)
    return ids if mask.real is None else ids.masked_fill(~mask.real[:, -tokens:], _PADDING)
