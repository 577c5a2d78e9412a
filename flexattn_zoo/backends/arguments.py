"""Check attention's tensors and options before any kernel sees them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.backends.choice import check_name
from flexattn_zoo.backends.job import Options
from flexattn_zoo.backends.operators import Call
from flexattn_zoo.backends.problem import Rows

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    seed: int | Tensor | None,
    data: Mapping[str, Any] | None,
    params: Mapping[str, Tensor] | None,
) -> Call:
    """With autocast applied and a dropout seed drawn."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.ndim != 4 or x.numel() == 0:
            raise ValueError(
                f"{name} must be [batch, heads, tokens, dim] and not empty, got {list(x.shape)}"
            )
        if x.dtype not in DTYPES:
            raise TypeError(f"{name} must be float64, float32, bfloat16 or float16, got {x.dtype}")
        if x.device != q.device:
            raise ValueError(f"{name} must be on q's device, {q.device}, but is on {x.device}")
    if q.device.type != "meta" and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = [x if x.dtype == torch.float64 else x.to(dtype) for x in (q, k, v)]
    _check_together(q, k, v)
    _check_options(options, q.shape[1])
    for name, given in (("data", data), ("params", params)):
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"{name} must map names to tensors, got {type(given).__name__}")
    needs_grad = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    options = Options(*options[:-1], needs_grad)  # type: ignore[call-arg, arg-type]
    return Call(q, k, v, options, _seed(seed, options.dropout_p), data or {}, params or {})


def _check_together(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"v must have k's batch, heads and tokens, {list(k.shape[:3])}, got {list(v.shape[:3])}"
        )
    if k.shape[0] != q.shape[0]:
        raise ValueError(f"k must have q's batch size, {q.shape[0]}, got {k.shape[0]}")
    if k.shape[3] != q.shape[3]:
        raise ValueError(f"k must have q's head size, {q.shape[3]}, got {k.shape[3]}")
    if q.shape[1] % k.shape[1]:
        raise ValueError(
            f"q's {q.shape[1]} heads must be a multiple of k's {k.shape[1]} heads; tensors are "
            "[batch, heads, tokens, dim]"
        )


def _check_options(options: Options, heads: int) -> None:
    scale, p, offset, total = options[:4]
    check_name(options.backend)
    if scale is not None and not (isinstance(scale, (int, float)) and abs(scale) < math.inf):
        raise ValueError(f"scale must be a finite number or None, got {scale!r}")
    if not (isinstance(p, (int, float)) and 0 <= p < 1):
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {p!r}")
    if not isinstance(offset, int) or not (total is None or isinstance(total, int)):
        raise TypeError(f"head_offset and num_heads must be integers, got {offset!r} and {total!r}")
    if offset < 0 or offset + heads > (heads if total is None else total):
        raise ValueError(
            f"q's {heads} heads from head_offset={offset} on must lie within the model's "
            f"num_heads, got num_heads={total}"
        )


def _seed(seed: int | Tensor | None, dropout_p: float) -> int | Tensor | None:
    is_tensor = isinstance(seed, Tensor) and seed.numel() == 1 and not seed.is_floating_point()
    if not (seed is None or is_tensor or isinstance(seed, int)):
        raise TypeError(f"dropout_seed must be an integer or a tensor of one, got {seed!r}")
    if not dropout_p:
        return None
    # From the CPU generator, which checkpointing rewinds, so recomputation repeats the draw.
    return torch.randint(2**62, (), device="cpu") if seed is None else seed


def results(rows: Rows, options: Options) -> Any:
    found: list[Any] = [rows.out]
    if options.return_lse:
        found.append(rows.lse)
    if options.return_max_logits:
        assert rows.peak is not None
        found.append(rows.peak.amax((0, 2)))
    return tuple(found) if len(found) > 1 else rows.out
