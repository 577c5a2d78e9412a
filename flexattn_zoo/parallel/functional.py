"""`fz.parallel.attention`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flexattn_zoo._torch import without_dispatch_modes
from flexattn_zoo.backends import operators
from flexattn_zoo.backends.arguments import checked_call, results
from flexattn_zoo.backends.job import Options
from flexattn_zoo.backends.operators import Call
from flexattn_zoo.parallel import agreement
from flexattn_zoo.parallel.collectives import Ranks
from flexattn_zoo.parallel.planning import Plan


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    group: dist.ProcessGroup | None = None,
    *,
    exchange: str = "needed",
    check_ranks: bool = True,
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
    """`fz.attention` on this rank's shard. Every rank of `group` must call it, and its backward.

    Args:
        exchange: "needed" sends only the keys a rank reads, behind its compute; "all_gather" sends
            all keys; "heads" trades tokens for heads.
        check_ranks: Compare the ranks' plans and arguments first, so that a mismatch raises on
            all of them rather than hanging. On GPUs that makes the host wait for the device.
        data: Per-token data is this rank's shard, and its gradient comes back summed.
        params: Each rank gets its own part of their gradient; sum it over the group, as a
            data-parallel wrapper does.
    """
    options = Options(
        scale, dropout_p, head_offset, num_heads, backend, return_lse, return_max_logits
    )
    arguments = (q, k, v, options, dropout_seed, data, params)
    if torch.compiler.is_compiling():
        name = [] if group is None else [group.group_name]
        flags = [
            "checked" if check_ranks else "trusted",
            "drawn" if dropout_seed is None else "given",
        ]
        call = Call(*_checked(plan, *arguments)[:7], {}, [exchange, *flags, *name])  # type: ignore[call-arg, arg-type]
        return results(operators.run_traced(plan.ticket, plan.sources, call), options)
    ranks = Ranks.of(group)
    try:
        call = _checked(plan, *arguments)
    except (TypeError, ValueError):
        if check_ranks:
            agreement.report_failure(ranks)
        raise
    with torch.autocast(call.q.device.type, enabled=False):
        with without_dispatch_modes():
            drawn = dropout_seed is None
            runner, values = plan.layers[0].exchange(call, ranks, exchange, check_ranks, drawn)
        return results(operators.run(runner, call.q, call.k, call.v, values), options)


def _checked(plan: Plan, *arguments: Any) -> Call:
    if not isinstance(plan, Plan):
        raise TypeError(f"plan must come from fz.parallel.plan, got {type(plan).__name__}")
    if not plan.is_single:
        raise ValueError("this plan is of several variants; pass this layer's, plan.select(index)")
    return checked_call(*arguments)
