"""What `shard_batch` needs of a prefix tree, and the way back from a rank's logits."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.config import Config
from flexattn_zoo.formula.tables import sent
from flexattn_zoo.planning.documents import integers
from flexattn_zoo.trees import PackedTree
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, TREE_POSITIONS

from .microbatch import Microbatch


def tree_positions(data: Mapping[str, Any], given: Tensor | None, obstacle: str | None) -> Tensor:
    """RoPE's, whether the tree came packed or as data."""
    if obstacle:
        raise ValueError(
            f"A prefix tree cannot run with {obstacle}, which needs Megatron's own positions. "
            "Pack the sequences apart, with cu_seqlens."
        )
    depth = integers(TREE_POSITIONS, data[TREE_POSITIONS])
    if given is not None and not all(map(torch.equal, given.cpu().long(), cycle(depth))):
        raise ValueError(f"A prefix tree's position_ids are its {TREE_POSITIONS}; leave them out.")
    return depth


def refuse_beside_tree(**given: Any) -> None:
    for name in (name for name, value in given.items() if value is not None):
        raise ValueError(
            f"A prefix tree takes no {name}. It has its own positions and boundaries, and a label "
            "for each branch: compute the loss from batch.log_probs(model(**batch.inputs))."
        )


def tree_row(tree: PackedTree, model: torch.nn.Module) -> tuple[Tensor, Tensor]:
    """Its tokens, and 0 at its padding, on the model's device."""
    ids, device = tree.input_ids, next(model.parameters()).device
    real = torch.zeros(ids.shape, device=ids.device).index_fill_(1, torch.cat(tree.indices), 1)
    return sent(ids, device), sent(real, device)


def tree_data(tree: PackedTree, data: Mapping[str, Any], config: Config) -> dict[str, Any]:
    """Trees never see each other, so for a variant that asks, the row is one document."""
    asks = any(variant.reads_documents for variant in config.variants)
    one = {DOCUMENT_IDS: torch.zeros_like(tree.data[TREE_POSITIONS])} if asks else {}
    return {**one, **data, **tree.data}


def tree_log_probs(
    tree: PackedTree, model: Any, microbatch: Microbatch, logits: Tensor
) -> tuple[Tensor, ...]:
    is_split = isinstance(logits, Tensor) and logits.shape[-1] < model.vocab_size
    return tree.log_probs(
        logits,
        positions=None if microbatch.group is None else microbatch.own,
        group=microbatch.group,
        vocab_group=model.pg_collection.tp if is_split else None,
    )
