"""What runs in place of one layer's attention function."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flexattn_zoo import sparse
from flexattn_zoo.config import Config
from flexattn_zoo.functional import attend
from flexattn_zoo.hf import combine
from flexattn_zoo.hf.masks import ModelMask
from flexattn_zoo.hf.positions import along_paths, packed_documents, why_no_tree
from flexattn_zoo.hf.step import Step, plan_step
from flexattn_zoo.runtime.arguments import checked_call
from flexattn_zoo.variants import catalog
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, TREE_POSITIONS, Variant
from flexattn_zoo.variants.registry import suggestion


class FlexLayer(nn.Module):
    """A child of the model's attention module, which owns the variant's learnable parameters."""

    def __init__(self, settings: Config, index: int, host: Any, is_cross: bool) -> None:
        super().__init__()
        self.settings, self.index, self.is_cross = settings, index, is_cross
        self.variant = settings.variant_for(index)
        combine.refuse_second_temperature(self.variant, host)
        config = host.config
        if getattr(config, "is_heterogeneous", False):
            config = config.per_layer_config[index]
        self.heads = config.num_attention_heads
        self.is_causal = getattr(host, "is_causal", False)
        self.why_no_tree = why_no_tree(host)
        self.host_words = _words_in(inspect.unwrap(type(host).forward).__code__.co_consts)
        has_sinks = "s_aux" in self.host_words and getattr(host, "sinks", None) is not None
        like = next((p for p in host.parameters() if p.is_floating_point()), torch.empty(0))
        before = getattr(host, "flex_attention", None)
        for key, declared in self.variant.params().items():
            if key == combine.SINKS and has_sinks:
                continue
            initial, trained = declared.create(self.heads).to(like), getattr(before, key, None)
            fits = trained is not None and trained.shape == initial.shape
            self.register_parameter(key, trained if fits else nn.Parameter(initial))

    def extra_repr(self) -> str:
        return str(self.variant)

    @torch.compiler.disable
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: ModelMask | Tensor | None = None,
        *,
        dropout: float = 0.0,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        position_bias: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        cu_seq_lens_k: Tensor | None = None,
        is_causal: bool | None = None,
        flex_data: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Tensor:
        """From `[batch, heads, tokens, dim]` to `[batch, tokens, heads, dim]`."""
        self._refuse_unknown(query, options)
        params = {name: getattr(self, name, None) for name in self.variant.params()}
        variant = combine.with_softcap(self.variant, softcap)
        if s_aux is not None:
            variant, params[combine.SINKS] = combine.with_sinks(variant), s_aux
        mask = self._described(attention_mask, query, key, is_causal)
        given = combine.dense_terms(attention_mask) if isinstance(attention_mask, Tensor) else []
        if position_bias is not None:
            given.append(catalog.bias(_over_all_slots(position_bias, mask)))
        inputs = {"position_ids": position_ids, "cu_seq_lens_q": cu_seq_lens_q} | mask.layer_inputs
        inputs |= {} if flex_data is None else {"flex_data": flex_data}
        step = self.step(variant, given, mask, query, inputs, isinstance(attention_mask, Tensor))
        qkv = step.queries(query), step.keys(key), step.keys(value)
        keywords: dict[str, Any] = {
            "params": params,
            "scale": None if scaling is None else float(scaling),
            "dropout_p": dropout,
            "backend": self.settings.backend,
        }
        if mask.chosen is None:
            out = attend(checked_call(*qkv, order="bshd", **keywords), step.plan)
        else:
            out = sparse.attention(*qkv, mask.chosen, step.variant, plan=step.plan, **keywords)
        return step.output(out).transpose(1, 2).contiguous()

    def step(
        self,
        variant: Variant,
        given: Sequence[Variant],
        mask: ModelMask,
        query: Tensor,
        inputs: Mapping[str, Any],
        has_4d_mask: bool = False,
    ) -> Step:
        """Planned by the first layer that asks in a pass. `inputs` are the model's keywords."""
        cached = (variant, *given)
        if cached not in mask.prepared:
            data = self._own_data(inputs.get("flex_data", {}))
            ids = data.pop(DOCUMENT_IDS, None)
            if mask.position_ids is None:
                mask.position_ids = inputs.get("position_ids")
            variant = along_paths(variant, mask, query, data, self.why_no_tree)
            if ids is None:
                ids = packed_documents(variant, mask, query, inputs.get("cu_seq_lens_q"))
            step = plan_step(variant, given, mask, query, ids, data)
            if not has_4d_mask:  # whoever passes one has replaced the causal mask already
                self._refuse_future(step, mask)
            mask.prepared[cached] = step
        return mask.prepared[cached]

    def _described(
        self, mask: Any, query: Tensor, key: Tensor, is_causal: bool | None
    ) -> ModelMask:
        if isinstance(mask, ModelMask):
            if not mask.end - mask.first_key <= key.shape[2] <= (mask.most_keys or mask.end):
                raise ValueError(
                    f"layer {self.index} got {key.shape[2]} keys, but its mask was made for "
                    f"{mask.end - mask.first_key}; this kind of cache is not supported"
                )
            return mask
        if not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 4)):
            raise TypeError("attention_mask must be a 2-D padding mask or a 4-D tensor")
        if query.shape[2] != key.shape[2]:
            raise ValueError(
                f"where {query.shape[2]} queries lie among {key.shape[2]} keys is unknown with a "
                "4-D attention_mask or a paged cache; use a 2-D mask and a dynamic or static cache"
            )
        is_causal = self.is_causal if is_causal is None else is_causal
        return ModelMask(0, key.shape[2], is_causal=is_causal)

    def _own_data(self, data: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(data, Mapping):
            raise TypeError(f"flex_data must map names to tensors, got {type(data).__name__}")
        optional = {DOCUMENT_IDS, TREE_POSITIONS}
        known = optional.union(*(variant.data_names() for variant in self.settings.variants))
        for name in data.keys() - known:
            raise ValueError(f"no layer reads flex_data[{name!r}]{suggestion(str(name), known)}")
        names = self.variant.data_names()
        for name in names - data.keys() - {DOCUMENT_IDS}:
            raise ValueError(f"{self.variant} needs model(..., flex_data={{{name!r}: tensor}})")
        return {name: value for name, value in data.items() if name in names | optional}

    def _refuse_future(self, step: Step, mask: ModelMask) -> None:
        is_guarded = mask.is_causal and step.plan.q_len > 1
        if is_guarded and not self.settings.allow_future and step.plan.sees_future:
            raise ValueError(
                f"{self.variant} replaces the model's causal mask, and lets tokens see later ones. "
                "Join it with causal(), or pass {'variant': ..., 'allow_future': True}"
            )

    def _refuse_unknown(self, query: Tensor, options: Mapping[str, Any]) -> None:
        if self.is_cross:
            raise ValueError(
                "one variant cannot describe both self-attention and cross-attention; call the "
                "model without encoder_hidden_states"
            )
        if options.get("output_attentions"):
            raise ValueError(
                "output_attentions needs the weights, which fused attention never holds; use "
                "model.set_attn_implementation('eager')"
            )
        # The rest of `options` merely passes through the model on its way to the loss.
        for name in options.keys() & self.host_words:
            if isinstance(options[name], Tensor):
                raise ValueError(f"the model's attention takes {name!r}, which is not supported")
        if query.shape[1] != self.heads and not combine.is_same_for_all_heads(self.variant):
            raise ValueError(
                f"layer {self.index} runs {query.shape[1]} of the model's {self.heads} heads, as "
                f"under tensor parallelism, and does not say which; {self.variant} may need to know"
            )


def _words_in(constants: Any) -> frozenset[str]:
    """The strings among a function's constants, which include the keywords that it passes."""
    if isinstance(constants, tuple):
        return frozenset().union(*map(_words_in, constants))
    return frozenset([constants] if isinstance(constants, str) else [])


def _over_all_slots(bias: Tensor, mask: ModelMask) -> Tensor:
    bias = bias[..., : mask.end - mask.first_key]
    return nn.functional.pad(bias, (mask.first_key, 0)) if mask.first_key else bias
