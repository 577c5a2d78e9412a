"""What a selector needs of Megatron's attention module, which gives its core only Q, K and V."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import _private
from .compile_inputs import per_token
from .microbatch import Microbatch
from .overlap_linear import is_linear, stock_only_options

_rows_of_tables: WeakKeyDictionary[Microbatch, dict[int, Tensor]] = WeakKeyDictionary()


@dataclass
class Hidden:
    """Of one call of `attention`. Under sequence parallelism the tensors are this rank's part."""

    attention: Any
    x: Tensor  # `[tokens, batch, hidden]`, normed
    q_latent: Tensor | None = None  # MLA's
    kv_latent: Tensor | None = None
    context: Any = None  # when decoding
    table: Tensor | None = None  # of RoPE's angles

    def latent(self) -> tuple[Tensor, Tensor] | None:
        """MLA's, and the weight that expands it, unless that linear is more than a product."""
        linear: Any = getattr(self.attention, "linear_kv_up_proj", None)
        if self.kv_latent is None or not is_linear(linear) or stock_only_options(linear):
            return None
        return normed(linear, self.kv_latent), linear.weight

    def angles(self, tokens: int, packed: Any, microbatch: Microbatch) -> tuple[Any, float]:
        """Those that rotate this call's queries, `[tokens, batch or 1, 1, dim]`; YaRN's scale."""
        attention, table, scale = self.attention, self.table, 1.0
        is_thd = getattr(packed, "qkv_format", None) == "thd"
        if (rotary := getattr(attention, "rotary_pos_emb", None)) is not None:  # MLA's own
            length = rotary.get_rotary_seq_len(self.context, None, self.x, attention.config, packed)
            table = rotary(length, packed_seq=is_thd)
            table, scale = table if isinstance(table, tuple) else (table, 1.0)
            table = table[self.context.sequence_len_offset if self.context else 0 :]
        if table is None:
            return None, scale
        if not is_thd:
            return table[:tokens, None] if table.dim() == 3 else table[:tokens], scale
        known = _rows_of_tables.setdefault(microbatch, {})  # to find them may wait for the device
        if len(table) not in known:
            unfused = SimpleNamespace(**vars(attention) | {"config": copy.copy(attention.config)})
            unfused.config.apply_rope_fusion = False
            rows = torch.arange(len(table), device=table.device).view(-1, 1, 1, 1)
            known[len(table)] = per_token(rows, tokens, unfused, packed).flatten()
        return table[known[len(table)]], scale

    def cache(self) -> Callable[[Tensor], Tensor]:
        """For one pass. It lies beside the keys and values, so that beam search reorders it too."""
        context, calls = self.context, itertools.count()
        if context is None:
            return lambda x: x

        def cached(x: Tensor) -> Tensor:
            key, x = (self.attention.layer_number, next(calls)), x.permute(2, 0, 1, 3)
            if key not in context.key_value_memory_dict:
                sizes = context.max_sequence_length, context.max_batch_size, *x.shape[2:]
                context.key_value_memory_dict[key] = x.new_empty(sizes), x.new_empty(*sizes[:2], 0)
            start, row = context.sequence_len_offset, context.batch_size_offset
            memory = context.key_value_memory_dict[key][0][: start + len(x), row : row + x.shape[1]]
            memory[start:] = x
            return memory.permute(1, 2, 0, 3)

        return cached


def share_weight(linear: Any) -> None:
    """If it added its own gradient to `main_grad`, the wrappers would drop that of other uses."""
    if is_linear(linear) and not stock_only_options(linear):
        linear.gradient_accumulation_fusion = linear.fuse_wgrad_accumulation = False
        if hasattr(linear, "projection"):
            linear.projection = linear.projection._replace(accumulates=False)


def normed(linear: nn.Module | None, x: Tensor) -> Tensor:
    """`x` as the product in `linear` reads it: TransformerEngine folds the norm into the linear."""
    for part in linear.modules() if linear else ():
        if (weight := getattr(part, "layer_norm_weight", None)) is not None:
            config: Any = part.config
            weight = weight + 1 if config.layernorm_zero_centered_gamma else weight
            x, eps = x.to(weight.dtype), config.layernorm_epsilon
            if config.normalization == "RMSNorm":
                return F.rms_norm(x, weight.shape, weight, eps)
            return F.layer_norm(x, weight.shape, weight, part.get_parameter("layer_norm_bias"), eps)
    return x


class HandsOver:
    """A mixin of the attention module."""

    def __init__(self: Any, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if getattr(core := self.core_attention, "selects", False):
            core.join(self)

    def get_query_key_value_tensors(
        self: Any, hidden_states: Tensor, *args: Any, **options: Any
    ) -> Any:
        found = super().get_query_key_value_tensors(hidden_states, *args, **options)  # type: ignore[misc]
        if self.core_attention.selects:
            first = getattr(self, "linear_qkv", None) or getattr(self, "linear_qkv_down_proj", None)
            # MLA adds its latents to q, k and v; once absorbed, the queries' latent to q and k.
            latents = (found[3:] or found[2:]) if hasattr(self, "linear_kv_up_proj") else ()
            self.core_attention.hidden = Hidden(self, normed(first, hidden_states), *latents)
        return found


def _note_cache_and_angles(self: Any, inference_context: Any, *args: Any, **options: Any) -> Any:
    found = getattr(super(HandsOver, self), _private.USE_CACHE)(inference_context, *args, **options)
    if self.core_attention.selects:
        hidden = self.core_attention.hidden
        hidden.context, hidden.table = inference_context, found[3] and found[3][0]
    return found


setattr(HandsOver, _private.USE_CACHE, _note_cache_and_angles)
