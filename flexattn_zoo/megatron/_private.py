"""Every private Megatron-Core name that this package relies on, each with its reason.

Megatron is imported inside the functions: `on_cpu` loads this module first.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

Patch = tuple[Any, str, Any]  # (owner, attribute, new value)


def cpu_rng_patches() -> Iterator[Patch]:
    """Let Megatron's own RNG tracker drive the CPU generator, so recomputation stays exact."""
    random = import_module("megatron.core.tensor_parallel.random")
    yield random, "_get_cuda_rng_state", lambda *_, **__: torch.get_rng_state()
    yield random, "_set_cuda_rng_state", lambda state, *_, **__: torch.set_rng_state(state)


def missing_te_patches() -> Iterator[Patch]:
    """Names that Megatron reads but leaves undefined, or not a class, without TE."""
    moe_utils = import_module("megatron.core.transformer.moe.moe_utils")
    if not hasattr(moe_utils, "te_general_gemm"):
        yield moe_utils, "te_general_gemm", None
    mla = import_module("megatron.core.transformer.multi_latent_attention")
    inference = import_module("megatron.core.tensor_parallel.inference_layers")
    for module, name in (
        (mla, "TELinear"),
        (mla, "QuantizedTensor"),
        (inference, "InferenceColumnParallelLinear"),
        (inference, "InferenceLayerNormColumnParallelLinear"),
    ):
        if not isinstance(getattr(module, name, type), type):
            yield module, name, type(name, (), {})


def modules_that_name_cuda() -> list[ModuleType]:
    """The modules on the training path that allocate with a literal `device="cuda"`."""
    names = (
        "dist_checkpointing.exchange_utils",
        "distributed.param_and_grad_buffer",
        "models.common.embeddings.rope_utils",
        "models.common.embeddings.rotary_pos_embedding",
        "optimizer.clip_grads",
        "optimizer.optimizer",
        "pipeline_parallel.schedules",
        "transformer.moe.moe_utils",
        "transformer.moe.token_dispatcher",
        "transformer.utils",
        "utils",
    )
    return [import_module(f"megatron.core.{name}") for name in names]


# In `megatron.training.initialize`: it runs nvcc, beside building the datasets' helpers.
BUILD_EXTENSIONS = "_compile_dependencies"
# A layer's input norm, attention and residual: what stays one graph when the MLP is an MoE.
ATTENTION_HALF = "_forward_attention"
# Selective recomputation of the core attention; it calls `.item()`, which does not trace.
RECOMPUTE_CORE = "_checkpointed_attention_forward"
# Puts K and V into the cache, and returns the queries' RoPE angles. The core sees neither.
USE_CACHE = "_adjust_key_value_for_inference"
# The RoPE of DSA's indexer; on 0.16 its only caller goes on to score all pairs.
ROTATE_INDEX = "_apply_rope"
# The last step of packed RoPE in `rope_utils`, which receives one row of angles per token.
ROTATE = "_apply_rotary_pos_emb_bshd"


def fsdp_shards_gradient(parameter: Any) -> bool:
    """Whether Megatron-FSDP's `main_grad` is scratch memory, new in each backward pass.

    Its `overwrite_main_grad` does not tell: that is also set where the buffer sums microbatches.
    """
    return hasattr(parameter, "get_main_grad") and parameter._gbuf.is_data_distributed


def waits_for_parameters(hook: Any) -> bool:
    """Whether `hook` is one that `overlap_param_gather` or Megatron-FSDP puts on every module."""
    name = getattr(hook, "__qualname__", "")
    return "._make_forward_pre_hook." in name or name.endswith("._pre_forward_param_unshard")


def profiling_stand_ins() -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Silence the NVTX ranges and telemetry spans inside a layer, which cannot sit in a graph."""
    yield vars(import_module("megatron.core.utils")), "_nvtx_enabled", False
    layer = vars(import_module("megatron.core.transformer.transformer_layer"))
    if "_otel_managed_span" in layer:
        yield layer, "_otel_managed_span", _no_span


def _no_span(*_: Any, **__: Any) -> Any:
    return nullcontext()
