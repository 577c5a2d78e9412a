"""Turn what stops a contender into its row's status, so that the sweep goes on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator

import torch

from flexattn_zoo.bench.case import Row, Skip, Wrong

Say = Callable[[str], None]  # shows what the sweep is doing now


@contextlib.contextmanager
def recorded(row: Row) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        status, reason = _classified(error)
        if status == "failed" and os.environ.get("FLEXATTN_ZOO_TRACEBACK"):
            raise
        row.update(status=status, reason=" ".join(reason.split())[:300])


def _classified(error: Exception) -> tuple[str, str]:
    text = str(error).strip()
    if isinstance(error, Skip | Wrong):
        return "skipped" if isinstance(error, Skip) else "wrong", text
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in text:
        return "skipped", "out of memory"
    if isinstance(error, ValueError) and "cannot run this: " in text:  # one of our backends
        return "skipped", text.partition("cannot run this: ")[2].partition(". backend=")[0]
    return "failed", f"{type(error).__name__}: {text.partition(chr(10))[0]}"
