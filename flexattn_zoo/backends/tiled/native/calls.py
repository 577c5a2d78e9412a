"""Build the C++ kernel, and lay out what it is called with."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo import compiler
from flexattn_zoo.formula.cpp import TYPES, pointers
from flexattn_zoo.formula.operators import Unsupported
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.tiles import TILE

ROWS = 32  # as in block.h


class Hook(ctypes.Structure):
    _fields_ = (("function", ctypes.c_void_p), ("tables", ctypes.c_void_p))


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Call(ctypes.Structure):
    """`Call` in kernel.cpp."""

    _fields_ = (
        *fields(ctypes.c_int64, "batch heads kv_heads q_len kv_len size v_size"),
        *fields(ctypes.c_int64, "padded_size padded_v_size"),
        *fields(ctypes.c_int64, "mask_batch mask_heads threads parts totals_size"),
        *fields(ctypes.c_double, "scale boost"),
        *fields(ctypes.c_void_p, "first_run runs bits q k v out lse max_logits grad_out grad_lse"),
        *fields(ctypes.c_void_p, "dq dk dv totals"),
        *fields(Hook, "change gradient keep"),
    )


@functools.cache
def sources(dtype: torch.dtype, *names: str) -> str:
    files = (Path(__file__).with_name(name).read_text() for name in names)
    return "\n".join([f"using real = {TYPES[dtype]}; constexpr int TILE = {TILE};", *files])


def built(source: str, options: tuple[str, ...]) -> ctypes.CDLL:
    library = compiler.library(source, options)
    if library is None:
        raise Unsupported("no compiler")
    return library


def kernel(dtype: torch.dtype, files: str = "kernel.cpp", header: str = "block.h") -> ctypes.CDLL:
    source = sources(dtype, header, "hook.h", "vectors.h", *files.split())
    return built(source, ("-ffp-contract=fast",))


def dense(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).resolve_neg().contiguous() if x.is_floating_point() else x


def run(
    function: Any, call: Any, tensors: Mapping[str, Tensor], hooks: Mapping[str, Any], slots: Slots
) -> None:
    for name, x in tensors.items():
        setattr(call, name, x.data_ptr())
    # The slots keep the tensors alive, and this keeps the arrays that point to them.
    tables = {name: pointers([slots[t] for t in hook.tables]) for name, hook in hooks.items()}
    for name, array in tables.items():
        setattr(call, name, Hook(hooks[name].function, ctypes.addressof(array)))
    with torch.profiler.record_function("flexattn_zoo::cpu_kernel"):
        function(ctypes.byref(call))
