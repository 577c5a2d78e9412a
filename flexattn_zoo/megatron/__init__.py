"""Attention variants inside Megatron-Core, with no edit to Megatron."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .batch import ShardedBatch as ShardedBatch
    from .batch import shard_batch as shard_batch
    from .compile import CompileError as CompileError
    from .compile import compile_layers as compile_layers
    from .cpu import on_cpu as on_cpu
    from .losses import selector_loss as selector_loss
    from .spec import build_layer_spec as build_layer_spec
    from .spec import with_flex_attention as with_flex_attention

# Loaded on first use, so that `on_cpu()` can be entered before Megatron is imported.
_HOMES = {
    "CompileError": "compile",
    "ShardedBatch": "batch",
    "build_layer_spec": "spec",
    "compile_layers": "compile",
    "on_cpu": "cpu",
    "selector_loss": "losses",
    "shard_batch": "batch",
    "with_flex_attention": "spec",
}
# For `--spec flexattn_zoo.megatron NAME`. They read $FLEXATTN_ZOO_CONFIG, so `*` leaves them out.
_READY_SPECS = ("layer_spec", "hybrid_spec", "given_spec")


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return list(_HOMES)
    if name in _READY_SPECS:
        value = getattr(import_module(f"{__name__}.spec"), f"ready_{name}")()
    elif name in _HOMES:
        value = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value  # Megatron-Core 0.16 looks a spec up in vars(module)
    return value
