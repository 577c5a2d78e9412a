"""Attention variants inside Megatron-Core, with no edit to Megatron."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .cpu import on_cpu

# Loaded on first use, so that `on_cpu()` can be entered before Megatron is imported.
_HOMES = {"on_cpu": "cpu"}

__all__ = ["on_cpu"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
