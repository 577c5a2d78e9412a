"""`fz.attention`."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.kernel import Output
from flexattn_zoo.formula.wrappers import plain
from flexattn_zoo.planning.context import QOffset
from flexattn_zoo.planning.plan import Plan
from flexattn_zoo.runtime import operators, transforms, unplanned
from flexattn_zoo.runtime.arguments import Call, checked_call, pooled_among, results
from flexattn_zoo.runtime.preparing import on_plan
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.text import as_variant


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variant_or_plan: Variant | Plan | str | Tensor,
    *,
    q_offset: QOffset = None,
    cu_seqlens: Any = None,
    cu_seqlens_q: Any = None,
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
) -> Any:
    """Attention under a variant, on `[batch, heads, tokens, dim]` tensors.

    Args:
        variant_or_plan: A variant, its expression, a dense boolean mask or an `fz.plan`. Only a
            plan can be traced by `torch.compile(fullgraph=True)`.
        q_offset: The first query's position among the keys: a number, one per row, or "end".
        cu_seqlens: The boundaries of packed documents, `[0, ..., tokens]`.
        cu_seqlens_q: The queries' own boundaries; `q_offset` then counts within each document.
        data: The variant's unbound keyword parameters.
        params: Its learnable tensors, by key; `fz.Attention` keeps them for you.
        scale: Multiplies q @ k before any score change; 1 / sqrt(dim) by default.
        dropout_p: The share of attention weights dropped after the softmax.
        dropout_seed: Fixes the draw, which otherwise comes from torch's CPU generator.
        head_offset: The index of q's first head in a tensor-parallel model.
        num_heads: That model's head count.
        backend: "auto", or one of `fz.backends.NAMES`.
        return_lse: Also return each row's natural log-sum-exp, `[batch, heads, queries]`.
        return_max_logits: Also return each head's largest visible logit, `[heads]`.

    A row with no visible key has output 0 and log-sum-exp -inf.
    """
    options: dict[str, Any] = {
        "data": data,
        "params": params,
        "scale": scale,
        "dropout_p": dropout_p,
        "dropout_seed": dropout_seed,
        "head_offset": head_offset,
        "num_heads": num_heads,
        "backend": backend,
        "return_lse": return_lse,
        "return_max_logits": return_max_logits,
    }
    if pooled := pooled_among(q, k, v):
        options |= {"q_offset": q_offset, "cu_seqlens": cu_seqlens, "cu_seqlens_q": cu_seqlens_q}
        return pooled.attended(q, k, v, variant_or_plan, **options)
    call = checked_call(q, k, v, **options)
    if not isinstance(variant_or_plan, Plan):
        places = q_offset, cu_seqlens, cu_seqlens_q
        return results(_without_plan(call, variant_or_plan, places), call.shape)
    if q_offset is not None or cu_seqlens is not None or cu_seqlens_q is not None:
        raise ValueError("with a plan, give q_offset and cu_seqlens to fz.plan instead")
    return attend(call, variant_or_plan)


def attend(call: Call, plan: Plan) -> Any:
    if torch.compiler.is_compiling() and not _torch.are_transforms_active():
        return results(operators.launch_traced(plan, call, plan.fixed_ticket), call.shape)
    return results(_on_plan(call, plan), call.shape)


@torch.compiler.disable
def _on_plan(call: Call, plan: Plan) -> Output:
    if _torch.are_transforms_active():
        plan.planned.refuse_replaced()
        return transforms.attend(call, functools.partial(on_plan, plan.planned))
    return operators.launch(*on_plan(plan.planned, call), call)


@torch.compiler.disable(reason="give fz.attention an fz.plan to trace it whole")
def _without_plan(call: Call, variant: Any, places: unplanned.Places) -> Output:
    if hasattr(variant, "world_size"):
        raise TypeError("a context-parallel plan goes to fz.parallel.attention")
    variant, reads = as_variant(variant), unplanned.Reads()
    if _torch.are_transforms_active():
        return transforms.attend(
            call,
            lambda call: unplanned.without_plan(variant, call, tuple(map(plain, places)), reads),
        )
    found = unplanned.without_plan(variant, call, places, reads)
    output = operators.launch(*found, call)
    reads.hand_on(output.out)
    return output
