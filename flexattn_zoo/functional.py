"""`fz.attention`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo._torch import without_dispatch_modes
from flexattn_zoo.backends import operators
from flexattn_zoo.backends.arguments import checked_call, results
from flexattn_zoo.backends.job import Job, Options
from flexattn_zoo.backends.operators import Call
from flexattn_zoo.backends.problem import Rows
from flexattn_zoo.planning.binding import Binding, bind, refuse_unread, split
from flexattn_zoo.planning.context import MAX_TOKENS, QOffset, whole_number
from flexattn_zoo.planning.plan import Plan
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
        data: The variant's unbound keyword parameters.
        params: Its learnable tensors, by key; `fz.Attention` keeps them for you.
        scale: Multiplies q @ k before any score change; 1 / sqrt(dim) by default.
        dropout_p: The share of attention weights dropped after the softmax.
        dropout_seed: Fixes the draw, which otherwise comes from torch's CPU generator.
        head_offset: The index of q's first head in a tensor-parallel model.
        num_heads: That model's head count.
        backend: "auto", "flex", "tiled", "sdpa", "te" or "reference".
        return_lse: Also return each row's natural log-sum-exp, `[batch, heads, queries]`.
        return_max_logits: Also return each head's largest visible logit, `[heads]`.

    A row with no visible key has output 0 and log-sum-exp -inf.
    """
    options = Options(
        scale, dropout_p, head_offset, num_heads, backend, return_lse, return_max_logits
    )
    call = checked_call(q, k, v, options, dropout_seed, data, params)
    if isinstance(variant_or_plan, Plan):
        if q_offset is not None or cu_seqlens is not None:
            raise ValueError("with a plan, give q_offset and cu_seqlens to fz.plan instead")
        if torch.compiler.is_compiling():
            plan = variant_or_plan
            return results(operators.run_traced(plan.ticket, plan.sources, call), options)
    return results(_eagerly(call, variant_or_plan, q_offset, cu_seqlens), options)


def bind_call(call: Call, variant_or_plan: Any, q_offset: QOffset, cu_seqlens: Any) -> Binding:
    if isinstance(variant_or_plan, Plan):
        return variant_or_plan.planned.bind(call.context())
    if hasattr(variant_or_plan, "world_size"):
        raise TypeError("a context-parallel plan goes to fz.parallel.attention")
    variant, context = as_variant(variant_or_plan), replace(call.context(), data={})
    whole_number("the number of tokens", max(context.q_len, context.kv_len), 1, MAX_TOKENS)
    context = context.with_offset(q_offset).with_data(call.data, cu_seqlens)
    refuse_unread(variant.data_names(), set(variant.params()), context)
    return bind(variant, split(variant), context)


@torch.compiler.disable(reason="give fz.attention an fz.plan to trace it whole")
def _eagerly(call: Call, variant_or_plan: Any, q_offset: QOffset, cu_seqlens: Any) -> Rows:
    q, k, v, options = call[:4]
    with torch.autocast(q.device.type, enabled=False):
        with without_dispatch_modes():
            binding = bind_call(call, variant_or_plan, q_offset, cu_seqlens)
            job, values = Job.of(binding, q.shape[3], options, call.seed)
            job = job.on(options.backend, q, k, v)
        if job.kernel(q) is None:
            return job.attend(q, k, v, values)
        return operators.run(job, q, k, v, values)
