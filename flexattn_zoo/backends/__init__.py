"""The kernels. Nothing here knows of ranks; `kernel` says what a backend is."""

from __future__ import annotations

VENDORS = ("fa2", "fa3", "fa4", "cudnn")
FLEXES = ("flex", "flex_flash")
STAGED = (*VENDORS, "flex_flash")  # on many ranks, `auto` asks these for each stage
NAMES = (*FLEXES, "tiled", "sdpa", "te", "reference", *VENDORS, "lists")
CUDA_ONLY = (*STAGED, "lists")

__all__ = ["NAMES", "last_used"]

_last: str | None = None


def last_used() -> str | None:
    """The backend that ran last in this process."""
    return _last


def note_use(name: str) -> None:
    global _last
    _last = name
