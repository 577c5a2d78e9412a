"""`fz.parallel.attention`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.parallel import agreement
from flexattn_zoo.parallel.collectives import Ranks
from flexattn_zoo.parallel.nodes import require_pair
from flexattn_zoo.parallel.planning import Plan
from flexattn_zoo.runtime import operators
from flexattn_zoo.runtime.arguments import Call, checked_call, pooled_among, results


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    group: dist.ProcessGroup | None = None,
    *,
    exchange: str = "needed",
    node_groups: Sequence[dist.ProcessGroup] | None = None,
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
        node_groups: This rank's groups inside its node and between nodes. A node's ranks then
            trade tokens for heads, and `exchange` runs between the nodes alone.
        check_ranks: Compare the ranks' plans and arguments first, so that a mismatch raises on
            all of them rather than hanging. On GPUs the host waits for the answer only in a
            plan's first call of each kind; later the device asserts it.
        data: Per-token data is this rank's shard, and its gradient comes back summed.
        params: Each rank gets its own part of their gradient; sum it over the group, as a
            data-parallel wrapper does.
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

    def checked() -> Call:
        if not isinstance(plan, Plan):
            raise TypeError(f"plan must come from fz.parallel.plan, got {type(plan).__name__}")
        if not plan.is_single:
            raise ValueError(
                "this plan is of several variants; pass this layer's, plan.select(index)"
            )
        if node_groups is not None:
            require_pair(node_groups)
        return checked_call(q, k, v, **options)

    if pooled := pooled_among(q, k, v):
        if exchange != "needed" or node_groups is not None:
            raise ValueError(
                "pooled keys are on every rank, so they take no exchange or node_groups"
            )
        return pooled.attended(q, k, v, plan, group=group, check_ranks=check_ranks, **options)
    try:
        call = checked()
    except (TypeError, ValueError):
        if check_ranks and not torch.compiler.is_compiling():
            agreement.report_failure(Ranks.of(group))
        raise
    return attend(call, plan, group, exchange, check_ranks, dropout_seed is None, node_groups)


def attend(
    call: Call,
    plan: Plan,
    group: Any,
    exchange: str,
    check: bool = False,
    seed_is_drawn: bool = False,
    node_groups: Sequence[Any] | None = None,
) -> Any:
    if _torch.are_transforms_active():
        raise ValueError(
            "context parallelism supports neither torch.func nor forward mode, since they do not "
            "follow what travels between ranks; use torch.autograd.grad, or fz.attention"
        )
    if torch.compiler.is_compiling():
        flags = ["checked" if check else "trusted", "drawn" if seed_is_drawn else "given"]
        groups = [*(node_groups or []), *([] if group is None else [group])]
        extras = [exchange, *flags, *[x.group_name for x in groups]]
        return results(operators.launch_traced(plan, Call(*call[:8], extras)), call.shape)  # type: ignore[call-arg, arg-type]
    found = plan.layers[0].find(call, Ranks.of(group), exchange, check, seed_is_drawn, node_groups)
    return results(operators.launch(*found), call.shape)
