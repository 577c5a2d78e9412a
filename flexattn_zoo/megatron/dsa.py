"""Megatron's own DeepSeek Sparse Attention layers, with their indexer, on `fz.sparse`."""

import copy
import inspect
from importlib import import_module
from typing import Any

import torch
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.transformer import ModuleSpec, build_module
from megatron.core.transformer.experimental_attention_variant.dsa import (
    DSAIndexer,
    DSAIndexerLossLoggingHelper,
    DSAttention,
)
from megatron.core.transformer.utils import sharded_state_dict_default
from torch import Tensor, nn

from flexattn_zoo import sparse
from flexattn_zoo.sparse.modules import Call

from . import _private
from .hidden import Hidden
from .selecting import SelectingAttention

__all__ = ["DSAttention", "FlexDSAttention", "attention_spec"]

# Options of later releases, each with the one value that runs here.
_ONLY = {
    "dsa_indexer_topk_freq": 1,
    "dsa_indexer_kpool": 1,
    "dsa_indexer_scoring_relu": True,
    "dsa_indexer_mode": "standard",
    "dsa_kernel_backend": "none",
}
IS_SPLIT = hasattr(DSAIndexer, "forward_before_topk")  # 0.16 has its dense scores in one method
_LOG = DSAIndexerLossLoggingHelper.save_loss_to_tracker
_LOGS_RAW_LOSS = "raw_loss" in inspect.signature(_LOG).parameters


class FlexDSAttention(SelectingAttention):
    """Takes the place of `DSAttention`, which has no dropout either."""

    takes_latent = True

    def __init__(self, *, indexer: ModuleSpec, config: Any, **options: Any) -> None:
        if options["attention_config"].selection_for(options["layer_number"] - 1):
            raise ValueError(
                f"Layer {options['layer_number']} is one of Megatron's DSA layers, and the config "
                "gives it a selector too. Remove `select`, or experimental_attention_variant."
            )
        for name, value in _ONLY.items():
            if getattr(config, name, value) != value:
                raise ValueError(
                    f"Megatron's DSA layers run a variant only with {name}={value!r}, not with "
                    f"{getattr(config, name)!r}."
                )
        super().__init__(config=config, **options | {"attention_dropout": 0.0})
        self.selects, self.reads_at_most = True, config.dsa_indexer_topk
        self.indexer = build_module(indexer, config=config, pg_collection=options["pg_collection"])
        # Rotating both index queries and keys changes no score; it serves FP8 kernels.
        self.indexer.config = copy.copy(config)
        self.indexer.config.dsa_indexer_rotate_activation = False
        for parameter in self.indexer.parameters():  # every rank has all of its gradient
            parameter.average_gradients_across_tp_domain, parameter.sequence_parallel = True, False

    def _select(  # type: ignore[override]
        self,
        x: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        call: Call,
        hidden: Hidden,
        rope: tuple[Tensor, float],
        packed: Any,
    ) -> tuple[Tensor, Tensor | None]:
        config, indexer = self.config, self.indexer
        assert hidden.q_latent is not None
        x, q_latent = x.detach(), hidden.q_latent.detach()
        if IS_SPLIT and hidden.context is None:
            index_q, index_k, weight = indexer.forward_before_topk(x, q_latent, packed)
            index_k, weight = index_k[:, :, None], weight.float() / indexer.softmax_scale
        else:
            x, q_latent = (self._whole(y).transpose(0, 1) for y in (x, q_latent))
            index_q = indexer.linear_wq_b(q_latent)[0].unflatten(2, (indexer.index_n_heads, -1))
            index_k = indexer.k_norm(indexer.linear_wk(x)[0])[:, :, None]
            rotate = getattr(indexer, _private.ROTATE_INDEX)
            index_q, index_k = rotate(index_q, *rope), rotate(index_k, *rope)
            weight = indexer.linear_weights_proj(x)[0].float() * indexer.index_n_heads**-0.5
        trains = call.is_training and index_q.requires_grad
        is_dense = config.dsa_indexer_loss_coeff and not config.dsa_indexer_use_sparse_loss
        kind = "dense" if is_dense else "sparse"  # a weight of 0 still gives DDP its gradients
        index_q, index_k = (y.permute(1, 2, 0, 3) for y in (index_q, index_k))
        out, loss = sparse.dsa(
            q, k, v, index_q, call.cached(index_k), weight.transpose(0, 1), indexer.index_topk,
            call.variant, loss=kind if trains else None, **call.options,
        )  # fmt: skip
        return out, loss * (config.dsa_indexer_loss_coeff or 0.0) if trains else None

    def _log(self, group: Any, share: Tensor) -> None:
        if weight := self.config.dsa_indexer_loss_coeff:
            loss = share if group is None else share * group.size()
            raw = {"raw_loss": loss / weight} if _LOGS_RAW_LOSS else {}
            _LOG(loss, self.layer_number, self.config.num_layers, avg_group=group, **raw)

    def backward_dw(self) -> None:
        """Megatron calls it where linears put off their weights' gradients."""
        self.indexer.backward_dw()

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: dict | None = None
    ) -> dict[str, Any]:
        own = super().sharded_state_dict(prefix, sharded_offsets, metadata)
        given = f"{prefix}indexer.", sharded_offsets, metadata, self.tp_group
        return own | sharded_state_dict_default(self.indexer, *given)


class WholeLinear(nn.Linear):
    """TransformerEngine's duplicated linear, which the local layers lack."""

    def __init__(
        self, inputs: int, outputs: int, *, config: Any, init_method: Any, **_: Any
    ) -> None:
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        super().__init__(inputs, outputs, False, device, config.params_dtype)
        if config.perform_initialization:
            init_method(self.weight)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return super().forward(x), None


class _Local(LocalSpecProvider):
    def linear(self) -> type:
        return self.column_parallel_linear()  # for MLA's own, as in the local spec

    column_parallel_layer_norm_linear = linear


def attention_spec(config: Any) -> ModuleSpec:
    """Megatron's spec of a DSA layer's self-attention, where its block builder cannot get at it:
    on 0.16, and with local layers.
    """
    specs = import_module("megatron.core.models.gpt.experimental_attention_variant_module_specs")
    if config.transformer_impl == "transformer_engine":
        provider = import_module("megatron.core.extensions.transformer_engine_spec_provider")
        return specs.get_dsa_module_spec_for_backend(config, provider.TESpecProvider())
    backend = _Local()
    spec = specs.get_dsa_module_spec_for_backend(config, backend)
    parts, indexer = spec.submodules, spec.submodules.core_attention.submodules.indexer.submodules
    indexer.linear_wq_b = indexer.linear_wk = indexer.linear_weights_proj = WholeLinear
    if config.qk_layernorm:  # 0.16 counts on linears that hold the norm
        is_rms = config.normalization == "RMSNorm"
        parts.q_layernorm = parts.kv_layernorm = backend.layer_norm(is_rms, for_qk=True)
    return spec
