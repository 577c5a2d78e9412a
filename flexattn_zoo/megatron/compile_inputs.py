"""The work on a layer's inputs that depends on their values, done before the graph is entered.

The graph then sees no document boundaries: only a plan, and one row of RoPE angles per token.
"""

import copy
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from megatron.core.models.common.embeddings import rope_utils
from torch import Tensor

from flexattn_zoo import _torch

from . import _private
from .compile_standins import Known, StandIn, standing_in
from .cross import Follower

_ROPE_TAKES_LENGTH = "max_seqlen" in inspect.signature(rope_utils.apply_rotary_pos_emb).parameters


def uniform(x: Tensor) -> Tensor:
    """`x` as every layer receives it, so that the first layer needs no graph of its own."""
    if not torch.is_grad_enabled():
        x = x.detach()
    # Not `.contiguous()`: that leaves any stride on a dimension of size 1, and Dynamo guards it.
    packed = tuple(math.prod(x.shape[dim + 1 :]) for dim in range(x.dim()))
    return x if x.stride() == packed else x.clone(memory_format=torch.contiguous_format)


def prepare(attention: Any, x: Tensor, inputs: dict[str, Any]) -> Iterator[StandIn]:
    """Plan this call of `attention`, and rewrite its packed `inputs` as per-token ones."""
    core, config = attention.core_attention, attention.config
    packed = inputs.get("packed_seq_params")
    if not hasattr(core, "prepare"):
        return
    tokens = _tokens(attention, x)
    mask, bias = inputs.get("attention_mask"), inputs.get("attention_bias")
    yield vars(core), "prepared", core.prepare(tokens, x.shape[1], x.device, mask, bias, packed)
    if _is_thd(packed):  # with angles per token, one packed row is an ordinary batch of one
        inputs["packed_seq_params"] = copy.copy(packed)
        inputs["packed_seq_params"].qkv_format = "sbhd"

    if (rotary := getattr(attention, "rotary_pos_emb", None)) is not None:
        # Multi-latent attention has a table of its own, behind a cache that does not trace.
        length = rotary.get_rotary_seq_len(None, None, x, config, packed)
        table = rotary(length, packed_seq=_is_thd(packed))
        angles, *scale = table if isinstance(table, tuple) else (table,)
        angles = per_token(angles, tokens, attention, packed)
        inputs["packed_seq_params"] = None  # given any, it would drop the batch dimension
        if angles.dim() == 3:
            angles = angles.unsqueeze(1)
        known = _KnownAngles((angles, *scale) if scale else angles)
        yield vars(attention)[_torch.CHILDREN], "rotary_pos_emb", known
    elif isinstance(table := inputs.get("rotary_pos_emb"), tuple):
        inputs["rotary_pos_emb"] = tuple(per_token(t, tokens, attention, packed) for t in table)
    else:
        inputs["rotary_pos_emb"] = per_token(table, tokens, attention, packed)


def prepare_cross(layer: Any, x: Tensor, inputs: dict[str, Any]) -> Iterator[StandIn]:
    """Plan `layer`'s cross-attention. Run it after `prepare`, which places the queries."""
    attention: Any = getattr(layer, "cross_attention", None)
    if isinstance(attention, Follower) and inputs.get("context") is not None:
        core, packed = layer.cross_attention.core_attention, attention.leader.latest_queries
        q_len, kv_len = (_tokens(attention, each) for each in (x, inputs["context"]))
        given = inputs.get("context_mask"), None, packed
        step = core.prepare(q_len, x.shape[1], x.device, *given, kv_len=kv_len)
        yield vars(core), "prepared", step


def _tokens(attention: Any, x: Tensor) -> int:
    """How many of them reach the core."""
    return len(x) * (attention.pg_collection.tp.size() if attention.config.sequence_parallel else 1)


def _is_thd(packed: Any) -> bool:
    return packed is not None and packed.qkv_format == "thd"


def per_token(angles: Any, tokens: int, attention: Any, packed: Any) -> Any:
    """The rows of `angles` that Megatron would apply to this rank's packed tokens."""
    if angles is None or not _is_thd(packed):
        return angles
    padded = packed.cu_seqlens_q_padded
    options = {
        "cu_seqlens": packed.cu_seqlens_q if padded is None else padded,
        "cp_group": getattr(packed, "cp_group", None) or attention.pg_collection.cp,
    }
    if _ROPE_TAKES_LENGTH:
        options["max_seqlen"] = packed.max_seqlen_q
    # Releases differ in which rows they pick, so let this one pick, and stop before it rotates.
    with standing_in([(vars(rope_utils), _private.ROTATE, lambda _, rows, **__: rows)]):
        shape_only = angles.new_empty(tokens, 1, angles.shape[-1])  # as wide as the result
        rows = rope_utils.apply_rotary_pos_emb(shape_only, angles, attention.config, **options)
    return rows.unsqueeze(1)


class _KnownAngles(Known):
    def get_rotary_seq_len(self, *_: Any, **__: Any) -> None: ...
