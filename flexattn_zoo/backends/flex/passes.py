"""Compile and call flex_attention's forward and backward kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.flex import forms, settings, tuned
from flexattn_zoo.backends.flex.layouts import Order, laid_out
from flexattn_zoo.backends.problem import Grads, KernelFailure, Problem, Rows, Upstream, add_tables
from flexattn_zoo.formula.evaluate import Formula, Step, index, run
from flexattn_zoo.formula.expr import SCORE, scalar, substitute, with_dtype
from flexattn_zoo.formula.tabulate import tabulated
from flexattn_zoo.formula.varying import with_varying_numbers_as_inputs
from flexattn_zoo.planning.block_mask import assemble, flex_tables
from flexattn_zoo.planning.mask import Mask, in_int32


class Signature(NamedTuple):
    """Everything that is compiled into a kernel."""

    mask: tuple[Step, ...]
    score: tuple[Step, ...]
    learned: tuple[bool, ...]  # for each of the score's tables
    scale: float
    options: tuple[tuple[str, Any], ...]
    tuning: tuple[tuple[str, Any], ...]
    sizes: tuple[Any, ...]  # device, dtype, head counts and head sizes
    orders: tuple[Order, ...]
    backward: bool


class _Compiled:
    """The first lengths get a kernel of their own, which is the faster one; the others share."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self.first_lengths = signature, None

        def flex(*tensors: Tensor) -> Any:
            return _body(signature, tensors)

        self.call = _torch.compile_apart(flex, signature)

    def __call__(self, per_token: list[Tensor], tables: list[Tensor], buffers: list[Tensor]) -> Any:
        lengths = (len(per_token[0]), per_token[0].shape[2], per_token[1].shape[2])
        self.first_lengths = self.first_lengths or lengths  # type: ignore[assignment]
        varying = () if lengths == self.first_lengths else (0, 2)
        triton = _torch.has_triton(per_token[0].device)  # C++ is not told the buffers' sizes
        inputs = [
            *(_torch.vary(t, varying) for t in per_token),
            *(_torch.vary(t, [*varying, *range(3, t.ndim)]) for t in tables),
            *(_torch.vary(t, range(t.ndim * triton)) for t in buffers),
        ]
        try:
            return self.call(*inputs)
        except _torch.compile_errors() as error:
            reason = str(error).strip().splitlines()[0]
            if self.signature.tuning:
                reason += f". Its settings were tuned; delete {tuned.path()} for torch's defaults"
            raise KernelFailure(f"flex_attention could not be compiled: {reason}") from error


_compiled = functools.lru_cache(maxsize=None)(_Compiled)


def _mods(signature: Signature) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def mask_mod(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *tables: Tensor) -> Tensor:
        return run(signature.mask, tables, {"b": b, "h": h, "q": q, "k": k}, index)

    def score_mod(
        score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor, *tables: Tensor
    ) -> Tensor:
        variables = {"score": score, "b": b, "h": h, "q": q, "k": k}
        return run(signature.score, tables, variables, _torch.flex_index)

    return mask_mod, score_mod


def _body(signature: Signature, tensors: Sequence[Tensor]) -> Any:
    (saved, tables), count = ((7, 8) if signature.backward else (3, 4)), len(signature.learned)
    qkv, buffers = tensors[:3], tuple(tensors[saved + tables :])
    mask_mod, score_mod = _mods(signature)
    lists = [*tensors[saved : saved + tables], *[None] * (8 - tables)]
    block_mask = assemble((qkv[0].shape[2], qkv[1].shape[2]), lists, mask_mod)
    common = (score_mod, block_mask, signature.scale, (buffers[:count], buffers[count:]))
    options = dict(signature.options + signature.tuning)
    if signature.backward:
        return _torch.flex_backward(qkv, tensors[3:7], *common, signature.learned, options)
    return _torch.flex_forward(qkv, *common, options)


def _mask_formula(mask: Mask, device: torch.device) -> Formula:
    def make() -> Formula:
        general = with_varying_numbers_as_inputs(mask.expr)
        narrow = in_int32(forms.with_scalars_as_lookups(general), mask.shape)
        return Formula(tabulated(narrow, mask.shape, device))

    return mask.memo(("flex formula", device), make)


def _call(
    q: Tensor, k: Tensor, v: Tensor, problem: Problem, up: Upstream | None
) -> tuple[Any, Any]:
    """The kernel's results, and the original of each learned table in the order of those."""
    shape, device, backward = (*q.shape[:3], k.shape[2]), q.device, up is not None
    change, scale = with_varying_numbers_as_inputs(problem.score or SCORE), q.shape[3] ** -0.5
    if not math.isclose(problem.scale, scale, rel_tol=1e-9):
        # The kernel's own scale is compiled in, so any other arrives as an input.
        change = substitute(change, {SCORE: SCORE * scalar(problem.scale / scale, torch.float64)})
    change = forms.with_scalars_as_lookups(change)
    learned = problem.learned if backward else frozenset()
    change, originals = forms.with_one_lookup_per_learned_table(change, learned, shape)
    change = in_int32(with_dtype(change, torch.float64, torch.float32), shape)
    score, mask = Formula(tabulated(change, shape, device)), _mask_formula(problem.mask, device)
    triton = _torch.has_triton(device)  # otherwise it is torch's C++ kernel
    options = {"OUTPUT_LOGSUMEXP": triton, "OUTPUT_MAX": problem.wants_peak and not backward}
    tuning = settings.chosen(q, k, v, problem, backward) if triton else {}
    given = (q, k, v) if up is None else (q, k, v, up.out, up.grad_out)
    (q, k, v, *saved), orders = zip(*(laid_out(x, triton) for x in given), strict=True)
    signature = Signature(
        mask.steps,
        score.steps,
        tuple(n.static in originals for n in score.tables),
        scale,
        tuple(options.items()),
        tuple(sorted(tuning.items())),
        (device, q.dtype, q.shape[1], k.shape[1], q.shape[3], v.shape[3]),
        orders,
        backward,
    )
    tables = flex_tables(problem.mask, device, transposed=False, wide=not triton)
    if up is not None:
        grad_lse = torch.zeros_like(up.lse) if up.grad_lse is None else up.grad_lse
        grad_lse = grad_lse.masked_fill(up.lse == -torch.inf, 0)
        saved = [saved[0], up.lse.contiguous(), saved[1], grad_lse.contiguous()]
        tables = tables + flex_tables(problem.mask, device, transposed=True)
    buffers = score.tensors(device) + mask.tensors(device)
    results = _compiled(signature)([q, k, v, *saved], tables, buffers)
    return results, [originals[n.static] for n in score.tables if n.static in originals]


class Flex:
    def forward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> Rows:
        (out, *statistics), _ = _call(q, k, v, problem, None)
        lse, peak = statistics or (None, None)
        return Rows(out[..., : v.shape[3]], lse, peak if problem.wants_peak else None)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem, up: Upstream) -> Grads:
        (dq, dk, dv, *grads), originals = _call(q, k, v, problem, up)
        tables: dict[Any, Tensor] = {}
        for source, grad in zip(originals, grads, strict=True):
            add_tables(tables, {source: grad.sum_to_size(source.value.shape)})
        return Grads(dq[..., : q.shape[3]], dk[..., : k.shape[3]], dv[..., : v.shape[3]], tables)
