"""Every private Megatron-Core name that this package relies on, each with its reason.

Megatron is imported inside the functions: `on_cpu` loads this module first.
"""

from collections.abc import Iterator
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
    for name in ("TELinear", "QuantizedTensor"):
        if not isinstance(getattr(mla, name, type), type):
            yield mla, name, type(name, (), {})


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
