"""Check attention's tensors and options before any kernel sees them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import Output, Shape
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.lists import Lists
from flexattn_zoo.runtime.choice import check_name

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)

T = TypeVar("T")


class Call(NamedTuple):
    """Attention's arguments, checked."""

    q: Tensor
    k: Tensor
    v: Tensor
    shape: Shape
    seed: Tensor | None
    data: Mapping[str, Any]
    params: Mapping[str, Tensor]
    order: str = "bhsd"  # of the output's dimensions in memory
    extras: Sequence[str] = ()  # under torch.compile, for whoever made the plan
    stand_ins: Mapping[int, Tensor] = {}  # there too, for the plan's trained tensors, by `id`
    may_be_graphed: bool = False  # by torch.compile's CUDA graphs
    # For an observer, what went into the kernel beside its program:
    exchange: Any = None  # under context parallelism
    lists: Lists | None = None  # that fz.sparse chose
    is_pooled: bool = False

    def context(self) -> Context:
        batch, heads, q_len, kv_len = self.shape.pairs
        sizes = q_len, kv_len, batch, heads, self.shape.head_offset, self.shape.num_heads
        given = self.data, self.params, self.shape.device
        return Context(*sizes, None, None, *given, dtype=self.shape.dtype)

    def aside(self, function: Callable[..., T], *args: Any) -> T:
        """For what outlives the call. All that this thread allocates may be a CUDA graph's."""
        if not self.may_be_graphed or self.q.device.type != "cuda":
            return function(*args)
        stream, is_training = torch.cuda.current_stream(self.q.device), torch.is_grad_enabled()

        def run() -> T:
            with torch.cuda.device(stream.device), torch.cuda.stream(stream):
                return torch.set_grad_enabled(is_training)(function)(*args)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(run).result()


def shape_of(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    dropout_p: float = 0.0,
    head_offset: int = 0,
    num_heads: int | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    return_max_logits: bool = False,
    needs_grad: bool = False,
) -> Shape:
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, v_head_dim) = q.shape, v.shape
    sizes = batch, heads, q_len, kv_len, kv_heads, head_dim, v_head_dim
    scale = 1 / math.sqrt(head_dim) if scale is None else scale
    options = scale, dropout_p, head_offset, num_heads or heads, backend
    flags = bool(return_lse), bool(return_max_logits), bool(needs_grad)
    is_strict = not torch.compiler.is_compiling() and torch.are_deterministic_algorithms_enabled()
    return Shape(*sizes, q.dtype, q.device, q.is_cuda, *options, *flags, is_strict)


def pooled_among(*operands: Any) -> Any:
    """One that `fz.sparse.pool` made, if any."""
    for x in operands:
        if not isinstance(x, Tensor) and hasattr(x, "attended"):
            return x
    return None


def checked_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    data: Mapping[str, Any] | None = None,
    params: Mapping[str, Tensor] | None = None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | Tensor | None = None,
    head_offset: int = 0,
    num_heads: int | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    return_max_logits: bool = False,
    order: str = "bhsd",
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
    if k.shape[0] != q.shape[0]:
        k, v = k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    check_name(backend)
    _check_options(scale, dropout_p, head_offset, num_heads, q.shape[1])
    for name, given in (("data", data), ("params", params)):
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"{name} must map names to tensors, got {type(given).__name__}")
    needs_grad = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    options = scale, dropout_p, head_offset, num_heads, backend, return_lse, return_max_logits
    shape, seed = shape_of(q, k, v, *options, needs_grad), _seed(dropout_seed, dropout_p, q)
    return Call(q, k, v, shape, seed, data or {}, params or {}, order)


def _check_together(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"v must have k's batch, heads and tokens, {list(k.shape[:3])}, got {list(v.shape[:3])}"
        )
    if k.shape[0] != q.shape[0] and k.shape[0] != 1:
        raise ValueError(f"k must have q's batch size, {q.shape[0]}, or 1, got {k.shape[0]}")
    if k.shape[3] != q.shape[3]:
        raise ValueError(f"k must have q's head size, {q.shape[3]}, got {k.shape[3]}")
    if q.shape[1] % k.shape[1]:
        raise ValueError(
            f"q's {q.shape[1]} heads must be a multiple of k's {k.shape[1]} heads; tensors are "
            "[batch, heads, tokens, dim]"
        )


def _check_options(scale: Any, p: Any, offset: Any, total: Any, heads: int) -> None:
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


def _seed(seed: int | Tensor | None, dropout_p: float, q: Tensor) -> Tensor | None:
    is_tensor = isinstance(seed, Tensor) and seed.numel() == 1 and not seed.is_floating_point()
    if not (seed is None or is_tensor or isinstance(seed, int)):
        raise TypeError(f"dropout_seed must be an integer or a tensor of one, got {seed!r}")
    if not dropout_p:
        return None
    if isinstance(seed, Tensor):
        return seed.detach().to(torch.int64, copy=True).reshape(())
    if seed is not None:
        fits = -(2**63) <= seed < 2**63
        return torch.tensor(int(seed) if fits else (seed + 2**63) % 2**64 - 2**63, device="cpu")
    # From the CPU generator, which checkpointing rewinds, so recomputation repeats the draw. A
    # CUDA graph would replay that draw, but moves the device's generator on.
    return torch.randint(2**62, (), device=q.device if is_captured(q) else "cpu")


def is_captured(q: Tensor) -> bool:
    is_eager = not torch.compiler.is_compiling()
    return is_eager and q.device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def results(output: Output, shape: Shape) -> Any:
    found: list[Any] = [output.out]
    if shape.return_lse:
        found.append(output.lse)
    if shape.return_max_logits:
        assert output.max_logits is not None
        found.append(output.max_logits.amax((0, 2)))
    return tuple(found) if len(found) > 1 else output.out
