"""Plan a microbatch once, and take this rank's part of it."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from megatron.core.transformer.transformer_block import TransformerBlock
from megatron.core.utils import get_attr_wrapped_model
from torch import Tensor
from torch.distributed import ProcessGroup

import flexattn_zoo as fz
from flexattn_zoo.config import Config, ConfigSource, load_config
from flexattn_zoo.formula.tables import sent
from flexattn_zoo.trees import PackedTree
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, TREE_POSITIONS

from . import settings
from .attention import FlexCoreAttention
from .boundaries import megatron_positions, on_host, read_boundaries
from .inputs import PlannedSeqParams
from .microbatch import Microbatch
from .rope import RopePositions, follow_positions
from .trees import refuse_beside_tree, tree_data, tree_log_probs, tree_positions, tree_row


@dataclass(frozen=True, eq=False)
class ShardedBatch:
    """One rank's part of a microbatch: call `model(**batch.inputs)`."""

    inputs: dict[str, Any]
    loss_mask: Tensor  # [batch, tokens], 0 on all padding
    positions: Tensor  # [tokens]: each token's index in the whole row, -1 for added padding
    _log_probs: Callable[[Tensor], tuple[Tensor, ...]] | None = field(default=None, repr=False)

    def shard(self, x: Tensor, dim: int = 1, fill: float = 0) -> Tensor:
        """This rank's tokens of any other tensor that spans the row."""
        return take(x, self.positions, dim, fill)

    def log_probs(self, logits: Tensor) -> tuple[Tensor, ...]:
        """`PackedTree.log_probs`, from the model's output on every TP and CP rank.

        Each rank gets all of them, and computes the whole loss. Give Megatron's schedule
        `(loss, report)`; with `calculate_per_token_loss`, count the tokens on one CP rank only.
        """
        if self._log_probs is None:
            raise ValueError("log_probs is for shard_batch(model, fz.pack_tree(sequences)).")
        return self._log_probs(logits)


def shard_batch(
    model: Any,
    input_ids: Tensor | PackedTree,
    *,
    labels: Tensor | None = None,
    loss_mask: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_padded: Tensor | None = None,
    data: Mapping[str, Any] | None = None,
    position_ids: Tensor | None = None,
    cp_group: ProcessGroup | None = None,
    config: ConfigSource | None = None,
) -> ShardedBatch:
    """Plan a whole `[batch, tokens]` microbatch for `model`, and return this rank's part.

    Every TP, CP and pipeline rank passes the same arguments; nothing is communicated. RoPE follows
    `position_ids`, which by default restart in each document. `cp_group` overrides the model's
    group for this microbatch. `config` is needed only on a pipeline stage with no attention layer.

    Given an `fz.pack_tree`, every layer runs its variant along the tree's paths. With sequence
    parallelism and no context parallelism, pack it to a `multiple_of` the TP size.
    """
    model = get_attr_wrapped_model(model, "decoder", return_model_obj=True)
    megatron, attention = model.config, _attention_config(model, config)
    tree = None
    if isinstance(input_ids, PackedTree):
        tree, given = input_ids, {"labels": labels, "loss_mask": loss_mask}
        refuse_beside_tree(**given, position_ids=position_ids, cu_seqlens=cu_seqlens)
        input_ids, loss_mask = tree_row(tree, model)
        data = tree_data(tree, data or {}, attention)
    _check_shapes(input_ids, labels=labels, loss_mask=loss_mask, position_ids=position_ids)
    rows, length, device = *input_ids.shape, input_ids.device
    cu_seqlens, cu_seqlens_padded = on_host([cu_seqlens, cu_seqlens_padded])
    group = cp_group or model.pg_collection.cp
    group = group if group is not None and group.size() > 1 else None
    microbatch = Microbatch(
        rows, megatron.num_attention_heads, length, length, device, group,
        **_documents_and_data(input_ids, cu_seqlens, cu_seqlens_padded, data or {}),
    )  # fmt: skip
    variants = [*map(microbatch.within_documents, layer_variants(megatron, attention))]
    _check_all_is_read(data or {}, variants)

    layout: str | Tensor
    layout, native_layout = settings.layout_for(megatron, attention)
    slots = cu_seqlens if cu_seqlens_padded is None else cu_seqlens_padded
    bounds = sorted({0, length, *([] if slots is None else torch.as_tensor(slots).tolist())})
    reason = why_megatron_must_know_the_layout(model)
    if TREE_POSITIONS in microbatch.data:
        position_ids = tree_positions(microbatch.data, position_ids, reason)
    if reason == "mrope":
        raise ValueError("shard_batch does not support mrope; use Megatron's own batch splitter.")
    if reason:
        own_layout = group is None or layout == native_layout
        if not own_layout or position_ids is not None or rows > 1 or DOCUMENT_IDS in (data or {}):
            raise ValueError(
                f"With {reason}, shard_batch takes only what Megatron's packed format can say: "
                f"one row, documents as cu_seqlens, `layout: {native_layout}` and no position_ids."
            )
        layout = megatron_positions(native_layout, bounds, group.size()) if group else layout
    plan_layers(microbatch, variants, layout, megatron, attention)
    positions = microbatch.own

    in_document, is_real = positions_in_documents(microbatch)
    position_ids = (in_document if position_ids is None else position_ids.cpu()).expand(rows, -1)
    if reason:
        fields = packed_format(bounds, device)
    else:
        fields = following_positions(model, position_ids, positions, device)
    if cp_group is not None:
        fields |= {"cp_group": cp_group, "local_cp_size": cp_group.size()}
    position_ids = sent(take(position_ids, positions), device)
    positions, is_real = sent(positions, device), sent(is_real, device).expand(rows, -1)
    loss_mask = take(is_real.float() if loss_mask is None else loss_mask * is_real, positions)
    inputs = {
        "input_ids": take(input_ids, positions),
        "position_ids": position_ids,
        "attention_mask": None,
        "packed_seq_params": PlannedSeqParams(microbatch=microbatch, **fields),
    }
    if labels is not None:
        inputs["labels"] = take(labels, positions)
    if megatron.mtp_num_layers:
        inputs["loss_mask"] = loss_mask
    log_probs = functools.partial(tree_log_probs, tree, model, microbatch) if tree else None
    return ShardedBatch(inputs, loss_mask, positions, log_probs)


def take(x: Tensor, positions: Tensor, dim: int = 1, fill: float = 0) -> Tensor:
    positions = positions.to(x.device)
    is_padding = (positions < 0).view(-1, *[1] * (x.dim() - dim % x.dim() - 1))
    return x.index_select(dim, positions.clamp(min=0)).masked_fill(is_padding, fill)


def layer_variants(megatron: Any, config: Config) -> list[fz.Variant]:
    return [settings.layer_variant(megatron, config, n + 1) for n in range(megatron.num_layers)]


def attention_config_of(model: torch.nn.Module) -> Config | None:
    cores = (m for m in model.modules() if isinstance(m, FlexCoreAttention))
    return next((core.attention_config for core in cores if core.cross is None), None)


def _attention_config(model: torch.nn.Module, given: ConfigSource | None) -> Config:
    own = attention_config_of(model)
    config = own if given is None else load_config(given)
    if config is None:
        raise ValueError(
            "shard_batch found no variant in this model. Build it from with_flex_attention(spec, "
            "config); on a pipeline stage with no attention layer, pass config= here."
        )
    if own not in (None, config):
        raise ValueError("shard_batch's config= differs from the one the model was built with.")
    return config


def _check_shapes(input_ids: Tensor, **others: Tensor | None) -> None:
    if input_ids.dim() != 2:
        raise ValueError(f"input_ids must be [batch, tokens], got {list(input_ids.shape)}.")
    for name, tensor in others.items():
        if tensor is not None and tensor.shape != input_ids.shape:
            raise ValueError(
                f"{name} must have the shape of input_ids, {list(input_ids.shape)}, got "
                f"{list(tensor.shape)}. shard_batch takes whole rows, not this rank's part."
            )
    ids = others["position_ids"]
    if ids is not None and (ids.is_floating_point() or ids.min() < 0):
        raise ValueError("position_ids must be integers from 0 up.")


def _documents_and_data(
    input_ids: Tensor, cu_seqlens: Tensor | None, padded: Tensor | None, data: Mapping[str, Any]
) -> dict[str, Any]:
    if cu_seqlens is None:
        if padded is not None:
            raise ValueError("cu_seqlens_padded needs cu_seqlens, the documents' real lengths.")
        return {"data": data}
    if len(input_ids) != 1 or DOCUMENT_IDS in data:
        raise ValueError(
            "cu_seqlens describes one packed row. For several rows give "
            f"data={{{DOCUMENT_IDS!r}: ids}} instead, and never both."
        )
    fields = read_boundaries(cu_seqlens, padded, input_ids.shape[1])
    return fields | {"data": {**data, **fields.get("data", {})}}


def _check_all_is_read(data: Mapping[str, Any], variants: list[fz.Variant]) -> None:
    read = set().union(*(variant.data_names() for variant in variants))
    if unread := sorted(set(data) - read - {DOCUMENT_IDS}):
        raise ValueError(
            f"No layer reads the data {', '.join(map(repr, unread))}; the model's variants read "
            f"{', '.join(map(repr, sorted(read))) or 'none'}."
        )


def why_megatron_must_know_the_layout(model: Any) -> str | None:
    """Parts of a model, besides attention and plain RoPE, that depend on the tokens' order."""
    megatron = model.config
    if getattr(model, "position_embedding_type", None) == "mrope":
        return "mrope"
    if megatron.experimental_attention_variant == "dsa":
        return "Megatron's DSA layers"
    if not isinstance(model.decoder, TransformerBlock) or megatron.experimental_attention_variant:
        return "a hybrid model"
    if megatron.mtp_num_layers:
        return "multi-token prediction"
    if megatron.multi_latent_attention and megatron.apply_rope_fusion:
        return "MLA under apply_rope_fusion"
    return None


def plan_layers(
    microbatch: Microbatch,
    variants: list[fz.Variant],
    layout: Any,
    megatron: Any,
    config: Config,
    pads: bool = True,
) -> None:
    """Plan every layer's variant on one layout. Unless it `pads`, the ranks must divide the row."""
    group, length, distinct = microbatch.group, microbatch.q_len, dict.fromkeys(variants)
    for variant in distinct:
        microbatch.require_data(variant)
    if group is None:
        for variant in distinct:
            microbatch.plan(variant)
        return
    options = microbatch.plan_options(*distinct)
    is_balanced = isinstance(layout, str) and layout == "balanced"
    keys = settings.keys_per_query(megatron, config) if is_balanced else None
    plan = fz.parallel.plan(
        variants, length, group.size(), layout=layout, keys_per_query=keys, **options
    )
    positions = torch.stack([plan.positions(rank) for rank in range(group.size())]).cpu()
    shards = megatron.tensor_model_parallel_size if megatron.sequence_parallel else 1
    slots = positions.shape[1]
    if pads:
        positions = torch.nn.functional.pad(positions, (0, -slots % shards), value=-1)
    elif positions.numel() != length:  # each rank's share then ends inside a tile
        positions = positions[positions >= 0].view(len(positions), -1).sort().values
    if positions.shape[1] != slots:
        plan = fz.parallel.plan(variants, length, group.size(), layout=positions, **options)
    fixed_shapes = megatron.pipeline_model_parallel_size > 1 and not megatron.variable_seq_lengths
    if fixed_shapes and positions.numel() != length:
        raise ValueError(
            f"This layout pads {length} tokens to {positions.numel()}, and the pipeline expects a "
            "fixed length. Set variable_seq_lengths=True, or pad the rows yourself."
        )
    microbatch.positions = positions
    microbatch.plans.update({variant: plan.select(variants.index(variant)) for variant in distinct})


def positions_in_documents(microbatch: Microbatch) -> tuple[Tensor, Tensor]:
    """Each token's index in its document, and whether it is not padding; `[1 or batch, tokens]`."""
    index = torch.arange(microbatch.q_len)[None]
    if microbatch.cu_seqlens is not None:
        ids = torch.searchsorted(microbatch.cu_seqlens, index, right=True)
    else:
        ids = microbatch.data.get(DOCUMENT_IDS, torch.zeros_like(index)).cpu()
    starts = torch.where(ids != ids.roll(1, 1), index, 0).cummax(1).values
    return index - starts, ids >= 0


def following_positions(
    model: Any, position_ids: Tensor, positions: Tensor, device: torch.device
) -> dict[str, Any]:
    """The carrier's fields under which Megatron treats the shard as an ordinary short batch."""
    megatron, rows = model.config, len(position_ids)
    has_rope = follow_positions(model)
    if (position_ids == position_ids[:1]).all():
        position_ids = position_ids[:1]
    elif has_rope and megatron.apply_rope_fusion:
        raise ValueError(
            f"Fused RoPE takes one row of positions, and these {rows} rows differ. "
            "Pack them into one row, or turn off apply_rope_fusion."
        )
    ids = sent(take(position_ids, positions).T.long(), device)
    if megatron.multi_latent_attention and rows == 1:
        ids = ids[:, 0]
    # A power of two, so that Megatron's cache of tables is hit.
    rope = RopePositions(ids, table_length=1 << int(position_ids.max()).bit_length())
    return {"qkv_format": "sbhd", "max_seqlen_q": rope, "max_seqlen_kv": rope}


def packed_format(bounds: list[int], device: torch.device) -> dict[str, Any]:
    """The carrier's fields for Megatron's own packed format."""
    slots = sent(torch.tensor(bounds, dtype=torch.int32), device)
    longest = max(end - start for start, end in itertools.pairwise(bounds))
    # From this, newer releases derive where Mamba's state restarts.
    total = {"total_tokens": bounds[-1]} if hasattr(PlannedSeqParams, "total_tokens") else {}
    return total | {
        "qkv_format": "thd",
        "cu_seqlens_q": slots,
        "cu_seqlens_kv": slots,
        "max_seqlen_q": longest,
        "max_seqlen_kv": longest,
    }
