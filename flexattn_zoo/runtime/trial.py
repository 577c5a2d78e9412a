"""A kind of kernel must equal float64 on a small input before a kind of GPU trusts it."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends import FLEXES, VENDORS
from flexattn_zoo.backends.kernel import Saved, Shape, installed
from flexattn_zoo.formula.expr import SCORE, K, Q, apply, per_index
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.program import Program
from flexattn_zoo.planning.tiles import TILE
from flexattn_zoo.storage import cache_folder

TOKENS, WHOLE_TILES = 400, 384
CAP = 2.0
ROUNDINGS = 4  # of a result's largest entry, by which any may be off
LEAST_TOLERANCE = 4e-3  # which lets float32 products be TensorFloat-32 ones

_verdicts: dict[tuple[Any, ...], str | None] = {}


def failure(name: str, backend: Any, program: Program, shape: Shape) -> str | None:
    """Why that backend is left out here."""
    is_capped = name in VENDORS and program.score is not None  # a build may leave that out
    form = is_capped, shape.heads > shape.kv_heads, *_lengths(name, shape)
    faults = _faults(backend, shape._replace(backend=name), is_capped)
    return judged(name, backend, shape, form, faults)


def judged(
    name: str, backend: Any, shape: Shape, form: tuple[Any, ...], faults: Iterator[str | None]
) -> str | None:
    """The first of `faults`, once for each `form`. Only a pass is kept on disk."""
    kind = (
        name,
        shape.device,
        shape.dtype,
        shape.head_dim,
        shape.v_head_dim,
        shape.needs_grad,
        *form,
    )
    if kind not in _verdicts:
        version = backend.version() if hasattr(backend, "version") else installed("triton")
        gpu = torch.cuda.get_device_name(shape.device)
        text = repr((name, version, gpu, torch.__version__, installed("flexattn-zoo"), *kind[2:]))
        _verdicts[kind] = _verdict(faults, text)
        if _verdicts[kind]:
            warnings.warn(f"backend {name!r} is left out: {_verdicts[kind]}", stacklevel=1)
    return _verdicts[kind]


def _lengths(name: str, shape: Shape) -> tuple[int, int]:
    """Decoding has kernels of its own, and in flex so have whole tiles."""
    if name not in ("flex", *VENDORS):
        return TOKENS, TOKENS
    keys = TOKENS if name != "flex" or (shape.q_len | shape.kv_len) % TILE else WHOLE_TILES
    return 1 if shape.q_len < TILE and not shape.needs_grad else keys, keys


def _verdict(faults: Iterator[str | None], kind: str) -> str | None:
    marker = None
    with contextlib.suppress(OSError, RuntimeError):  # there may be no home folder
        marker = cache_folder() / "trials" / hashlib.sha256(kind.encode()).hexdigest()[:32]
        if marker.exists():
            return None
    try:
        with _torch.own_autograd(), _torch.outside_transforms():
            reason = next(filter(None, faults), None)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a library may raise anything
        reason = f"it raised {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if reason:
        return f"in a trial on this GPU, {reason}"
    if marker:
        with contextlib.suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.write_text(kind)
    return None


def _masks(tokens: int) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each query's first key, and the one after its last."""
    q = torch.arange(tokens, device="cpu")
    start = (q >= 150) * 150 + (q >= 157) * 7
    yield "packed documents", start, q + 1
    yield "a window", start.maximum(q - 16), q + 1
    yield "causal attention", 0 * q, q + 1
    yield "shared keys", 0 * q, torch.where(q < 9, 0, 130 + start)


def _faults(backend: Any, shape: Shape, is_capped: bool) -> Iterator[str | None]:
    # Other head counts than the caller's, or flex would keep its best kernel for these lengths.
    kv_heads = 2 + (shape.kv_heads == 2)
    heads = kv_heads * (1 + (shape.heads > shape.kv_heads))
    sizes = {"batch": 2, "heads": heads, "kv_heads": kv_heads, "num_heads": heads}
    options = {"dropout_p": 0.0, "head_offset": 0, "return_lse": True, "return_max_logits": False}
    q_len, kv_len = _lengths(shape.backend, shape)
    sizes |= {"q_len": q_len, "kv_len": kv_len}
    shape = shape._replace(**sizes, **options, scale=shape.head_dim**-0.5)  # type: ignore[arg-type]
    score = apply("tanh", apply("div", SCORE, CAP)) * CAP if is_capped else None
    for what, *ends in itertools.islice(_masks(kv_len), 1 if shape.backend in FLEXES else None):
        lo, hi = (end[-q_len:] for end in ends)  # only one for flex, since each is a compile
        by_table = (per_index(lo, Q) <= K) & (per_index(hi, Q) > K)
        is_band = what == "causal attention" and shape.backend == "sdpa"  # which reads no table
        program = Program(Mask(K <= Q if is_band else by_table, shape.pairs), score)
        if not backend.refusal(program, shape):
            keys = torch.arange(kv_len, device="cpu")
            visible = (keys >= lo[:, None]) & (keys < hi[:, None])
            fault = attention_fault(backend.prepare(program, shape), shape, visible, is_capped)
            yield fault and f"{fault} on {what}"


def attention_fault(
    kernel: Any, shape: Shape, visible: Tensor, is_capped: bool = False, is_latent: bool = False
) -> str | None:
    """If `is_latent`, V is a view of K."""
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad_out = (
        torch.randn(2, *sizes, generator=generator, device="cpu").to(shape.dtype)
        for sizes in shape.sizes
    )
    v = k[..., : v.shape[3]] if is_latent else v
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    keys, values = (x.repeat_interleave(shape.heads // shape.kv_heads, 1) for x in exact[1:])
    scores = exact[0] @ keys.mT * shape.scale
    weights = ((scores / CAP).tanh() * CAP if is_capped else scores).exp() * visible
    total = weights.sum(3)
    out = weights @ values / total.clamp(min=1e-100)[..., None]
    wanted = [out, total.log(), *torch.autograd.grad(out, exact, grad_out.double())]
    with torch.no_grad():
        q, k, v, grad_out = (x.to(shape.device) for x in (q, k, v, grad_out))
        v = k[..., : v.shape[3]] if is_latent else v
        got = [*kernel.forward(q, k, v, slots := Slots(shape.device))[:2]]
        if shape.needs_grad:
            got += kernel.backward(q, k, v, slots, Saved(got[0], got[1], grad_out, None))[:3]
    return mismatch(("output", "log-sum-exp", "dq", "dk", "dv"), got, wanted, shape.dtype)


@torch.no_grad()
def mismatch(
    names: Sequence[str], got: Sequence[Tensor], wanted: Sequence[Tensor], dtype: torch.dtype
) -> str | None:
    share = max(ROUNDINGS * torch.finfo(dtype).eps, LEAST_TOLERANCE)
    for name, x, y in zip(names, got, wanted, strict=False):
        x, y = (t.cpu().double().masked_fill(t.cpu() == -math.inf, -1) for t in (x, y))
        if not (error := (x - y).abs().max() / y.abs().max()) <= share:
            return f"its {name} was off by {error:.1%}"
    return None
