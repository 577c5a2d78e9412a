"""The tiled passes as one C++ kernel for the CPU, built on first use.

Both raise `Unsupported`, before any work is done, where the matrix products must take over.
"""

from __future__ import annotations

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.backends.problem import Grads, Problem, Rows, Upstream, compute_dtype
from flexattn_zoo.backends.tiled.native import calls, hooks, tiles
from flexattn_zoo.formula.operators import Unsupported
from flexattn_zoo.planning.tiles import TILE, tile_count

LEAST_QUERIES = 16  # the kernel's vectors run across queries
WIDEST_VECTOR = 16
SPARE_ELEMENTS = 1 << 24  # for copies of the keys' gradients, however small the queries are
MOST_TOTALS = 1 << 25  # table gradients, of which each thread has its own


class _Launch:
    def __init__(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> None:
        if not q.is_cpu or q.shape[2] < LEAST_QUERIES or not (q.numel() and v.numel()):
            raise Unsupported("not the kernel's shape")
        self.dtype, shape = compute_dtype(q.dtype), (*q.shape[:3], k.shape[2])
        is_in_place = q.dtype == self.dtype and k.is_contiguous() and v.is_contiguous()
        reads_few_keys = problem.mask.tiles.count * 4 * TILE < k.shape[2] * problem.mask.tiles.rows
        if q.shape[2] < TILE and reads_few_keys and not is_in_place:
            raise Unsupported("copying the cache would take longer than attending to it")
        # The kernel checks no index, so a caller's slip must stop here.
        assert k.shape == (len(q), *v.shape[1:3], q.shape[3]) and len(v) == len(q)
        assert problem.mask.shape[2:] == shape[2:] and q.shape[1] % k.shape[1] == 0
        self.library, self.tensors = calls.kernel(self.dtype), tiles.packed(problem.mask)
        self.score = problem.score and hooks.lowered(problem.score, shape, self.dtype)
        keep = problem.keep and hooks.lowered(problem.keep, shape, self.dtype)
        formulas = {"change": self.score, "keep": keep}
        self.hooks = {name: hooks.value(f, self.dtype) for name, f in formulas.items() if f}
        self.call = calls.Call(
            *(len(q), q.shape[1], k.shape[1], q.shape[2], k.shape[2], k.shape[3], v.shape[3]),
            *(-(-x.shape[3] // WIDEST_VECTOR) * WIDEST_VECTOR for x in (k, v)),
            *problem.mask.tiles.shape[:2],
            threads=torch.get_num_threads(),
            scale=problem.scale,
            boost=1 / (1 - problem.dropout_p) if keep else 1,
        )

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device="cpu")

    def run(self, function: Any, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> None:
        dense = {name: x.to(self.dtype).resolve_neg().contiguous() for name, x in inputs.items()}
        for name, x in (self.tensors | dense | outputs).items():
            setattr(self.call, name, x.data_ptr())
        for name, compiled in self.hooks.items():
            setattr(self.call, name, compiled.hook)
        with torch.profiler.record_function("flexattn_zoo::cpu_kernel"):
            function(ctypes.byref(self.call))


def forward(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Rows:
    launch = _Launch(q, k, v, problem)
    out = launch.empty(*q.shape[:3], v.shape[3])
    lse, peak = launch.empty(*q.shape[:3]), launch.empty(*q.shape[:3])
    inputs = {"q": q, "k": k, "v": v}
    launch.run(launch.library.forward, inputs, {"out": out, "lse": lse, "peak": peak})
    return Rows(out.to(q.dtype), lse, peak if problem.wants_peak else None)


def _parts(q: Tensor, k: Tensor, threads: int) -> int:
    """How many tasks share a key head's queries, so that few heads still busy every thread.

    Each has its own copy of the keys' gradients, so memory limits them too.
    """
    lanes = len(k) * k.shape[1]
    wanted = min(threads // math.gcd(lanes, threads), -(-2 * threads // lanes))
    room = max(SPARE_ELEMENTS, 2 * q.numel()) // k.numel()
    return max(1, min(wanted, room, tile_count(q.shape[2])))


def backward(q: Tensor, k: Tensor, v: Tensor, problem: Problem, up: Upstream) -> Grads:
    launch = _Launch(q, k, v, problem)
    call = launch.call
    gradient = launch.score and hooks.Gradient(launch.score, problem.learned, launch.dtype)
    if gradient:
        launch.hooks["gradient"], call.totals_size = gradient.compiled, gradient.size
    if call.threads * call.totals_size > MOST_TOTALS:
        raise Unsupported("too large a learned table")
    call.parts = _parts(q, k, call.threads)
    outputs = {
        "dq": launch.empty(*q.shape),
        "dk": launch.empty(call.parts, *k.shape[:3], call.padded_size),
        "dv": launch.empty(call.parts, *v.shape[:3], call.padded_v_size),
        "totals": torch.zeros(call.threads, call.totals_size, dtype=torch.float64, device="cpu"),
    }
    given = {name: x for name, x in up._asdict().items() if x is not None}
    assert all(x.shape == (*q.shape[:3], v.shape[3])[: x.ndim] for x in given.values())
    launch.run(launch.library.backward, {"q": q, "k": k, "v": v} | given, outputs)
    dq, dk, dv, totals = outputs.values()
    dk, dv = (
        (parts.sum(0) if call.parts > 1 else parts[0])[..., : x.shape[3]].to(q.dtype).contiguous()
        for parts, x in ((dk, k), (dv, v))
    )
    tables = gradient.by_table(totals.sum(0).to(launch.dtype)) if gradient else {}
    return Grads(dq.to(q.dtype), dk, dv, tables)
