"""Hand tensors and formulas to the Triton kernels."""

from __future__ import annotations

import functools
import hashlib
import importlib
import linecache
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import KernelFailure, Shape, dense_strides
from flexattn_zoo.backends.lists import tiles
from flexattn_zoo.backends.lists.formulas import Formulas
from flexattn_zoo.formula.tables import Slots

Arguments = dict[str, Any]


@functools.cache
def _kernels(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(f"flexattn_zoo.backends.lists.kernels.{module}"))


@functools.cache
def _functions(source: str) -> Arguments:
    name = "formulas_" + hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
    file = f"<{name}>"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # Triton reads it
    scope = {**_kernels("common"), **_kernels("operators"), "__name__": name}
    exec(compile(source, file, "exec"), scope)
    return {n.upper(): scope.get(n) for n in ("known", "mask", "change", "keep", "pull")}


def of_formulas(formulas: Formulas, slots: Slots, filler: Tensor) -> Arguments:
    # Triton would compile again for a tuple's member that lies off 16 bytes.
    tables = tuple(
        x.clone() if x.data_ptr() % 16 else x for x in map(slots.__getitem__, formulas.inputs)
    )
    return {"tables": tables or (filler,), **_functions(formulas.source)}


def of_heads(shape: Shape, groups: int, attends: bool) -> Arguments:
    front, back = tiles.halves(shape.head_dim)
    v_size = shape.v_head_dim if attends else shape.head_dim
    return {
        **{"HEADS": shape.heads, "TEAM": tiles.team(shape, groups)},
        **{"PER_KEY": shape.heads // shape.kv_heads, "PER_LIST": shape.heads // groups},
        **{"SIZE": shape.head_dim, "FRONT": front, "BACK": back},
        **{"V_SIZE": v_size, "V_PADDED": tiles.padded(v_size)},
        "ALIGN": math.gcd(shape.head_dim, v_size, 8),
        **{"q_len": shape.q_len, "kv_len": shape.kv_len, "scale": float(shape.scale)},
    }


def of_tile(tile: tiles.Tile, heads: int) -> Arguments:
    sizes = {"ROWS": tile.rows, "TILE_HEADS": min(heads, tile.rows), "KEYS": tile.keys}
    return sizes | {"num_warps": tile.warps, "num_stages": tile.stages}


def of_matrices(align: int, **matrices: Tensor) -> Arguments:
    """Each with its strides. It is copied only if its rows have gaps or are not aligned."""
    found: Arguments = {}
    for name, x in matrices.items():
        strides = [stride * (size > 1) for stride, size in zip(x.stride(), x.shape, strict=True)]
        if (
            strides[3] > 1
            or x.stride(3) == 0
            or x.data_ptr() % 16
            or math.gcd(*strides[:3]) % align
        ):
            x = x.clone(memory_format=torch.contiguous_format)
            strides = list(x.stride())
        found[name] = x
        found[name + "_b"], found[name + "_h"], found[name + "_t"] = (
            n // align for n in strides[:3]
        )
    return found


def laid_out_like(q: Tensor, size: int) -> Tensor:
    order = [*sorted(range(3), key=q.stride().__getitem__, reverse=True), 3]
    return q.new_empty_strided(sizes := (*q.shape[:3], size), dense_strides(sizes, order))


def launch(name: str, grid: tuple[int, ...], arguments: Mapping[str, Any]) -> None:
    """The kernel "module.function" takes what it needs of `arguments`."""
    module, function = name.split(".")
    kernel = _kernels(module)[function]
    values = [arguments[name] for name in kernel.arg_names]
    # Without fused multiply-adds, formulas round as in torch, and sums alike in every lane.
    options = {"num_warps": arguments["num_warps"], "enable_fp_fusion": False}
    from triton import OutOfResources, TritonError

    try:
        try:
            run(kernel, grid, values, options | {"num_stages": arguments["num_stages"]})
        except OutOfResources:  # a formula's own loads were given buffers too
            run(kernel, grid, values, options | {"num_stages": 1})
    except (TritonError, RuntimeError) as error:
        raise KernelFailure(
            f"backend 'lists' could not run its kernel {function!r}: {error}. "
            "backend='tiled' runs every variant, unfused"
        ) from error


def run(kernel: Any, grid: tuple[int, ...], values: list[Any], options: Arguments) -> None:
    device = values[0].device
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        kernel[grid](*values, **options)
