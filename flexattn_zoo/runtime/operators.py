"""Attention as one custom operator, opaque to torch.compile and to selective checkpointing.

The operator's ticket stands for a plan under torch.compile, which then finds its kernel inside the
operator, out of the compiler's sight. In eager mode it stands for a prepared kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.kernel import Output, Saved, compute_dtype
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning import tickets
from flexattn_zoo.planning.plan import Planned
from flexattn_zoo.runtime.arguments import Call, shape_of
from flexattn_zoo.runtime.build import Chosen
from flexattn_zoo.runtime.launch import (
    NO_SECOND_DERIVATIVE,
    Launch,
    Prepared,
    fresh,
    observers,
    strides_for,
)
from flexattn_zoo.runtime.preparing import on_plan

OWNER = "<module>"  # among the parameters, the ticket of the variant that the plan must be of


def launch(prepared: Prepared, inputs: list[Tensor], call: Call) -> Output:
    """In eager mode, which takes the operator only if something is there to see it."""
    q, k, v, kernel = call.q, call.k, call.v, prepared.kernel
    for observer in observers:
        observer(prepared, inputs, call)
    if isinstance(kernel, Chosen) and (whole := kernel.differentiable):
        with _torch.without_autocast():
            return whole.attend(q, k, v, prepared.slots(inputs, call.seed))
    if not _torch.is_watched(q):
        return Output(*Launch.apply(prepared, call.order, call.seed, q, k, v, *inputs))
    ticket, words = tickets.issue(prepared), f",{call.order};"
    output = Output(*_attention(q, k, v, inputs, ticket, call.seed, None, 0.0, [0], words))
    node: Any = output.out.grad_fn
    if node is not None:
        # Offloading saved tensors would keep only a copy of the ticket.
        node.metadata["ticket"] = ticket
    return output


def launch_traced(plan: Any, call: Call, fixed_ticket: Tensor | None = None) -> Output:
    """Under torch.compile. With a `fixed_ticket`, CUDA graphs may take the operator in."""
    named = [*call.data.values(), *call.params.values()]
    inputs, shape = [*plan.sources, *(torch.as_tensor(value) for value in named)], call.shape
    flags = [shape.return_lse, shape.return_max_logits, shape.needs_grad]
    flags += [torch.is_grad_enabled() and t.requires_grad for t in inputs]
    numbers = [shape.head_offset, shape.num_heads, *map(int, flags)]
    lists = ([shape.backend, call.order], list(call.data), list(call.params), list(call.extras))
    words = ";".join([",".join(items) for items in lists])
    packed = call.seed, shape.scale, shape.dropout_p, numbers, words
    # A graph would replay what the host holds now, and freeze a kernel that is prepared per call.
    others = [x for x in (*inputs, call.seed, fixed_ticket) if x is not None]
    is_fixed = fixed_ticket is not None and all(x.device == shape.device for x in others)
    if is_fixed and not call.data and shape.backend in ("auto", "flex", "sdpa"):
        return Output(*_fixed_attention(call.q, call.k, call.v, inputs, fixed_ticket, *packed))
    return Output(*_attention(call.q, call.k, call.v, inputs, plan.ticket, *packed))


def _resolve(
    qkv: Sequence[Tensor], inputs: list[Tensor], ticket: Tensor, seed: Tensor | None, *packed: Any
) -> tuple[Prepared, Slots, list[Tensor]]:
    """Undo `launch` or `launch_traced`. The slots are tracked by autograd from the last result."""
    holder, (scale, dropout_p, numbers, words) = tickets.redeem(ticket), packed
    if isinstance(holder, Prepared):
        prepared, given = holder, inputs
    else:
        (backend, *_), *lists = ([*filter(None, w.split(","))] for w in words.split(";"))
        inputs = [
            x.detach().requires_grad_(bool(f)) for x, f in zip(inputs, numbers[5:], strict=True)
        ]
        rest, options = iter(inputs), (scale, dropout_p, *numbers[:2], backend, *numbers[2:5])
        stand_ins = {id(source): next(rest) for source in holder.sources}
        data, params = ({name: next(rest) for name in names} for names in lists[:2])
        if OWNER in params:
            getattr(holder, "planned", holder).require_of(tickets.redeem(params.pop(OWNER)))
        call = Call(*qkv, shape_of(*qkv, *options), seed, data, params)  # type: ignore[call-arg, arg-type]
        call = call._replace(extras=lists[2], stand_ins=stand_ins, may_be_graphed=not ticket.is_cpu)
        with torch.set_grad_enabled(any(numbers[5:])):
            if isinstance(holder, Planned):
                prepared, given = on_plan(holder, call)
            else:
                prepared, given, call = holder.find_traced(call)
        _refuse_hidden_sources(given, [*inputs, *call.data.values()])
        for observer in observers:
            observer(prepared, given, call)
        seed = call.seed
    slots = prepared.slots(given, seed)
    slots.may_be_kept = ticket.is_cpu
    return prepared, slots, inputs


def _refuse_hidden_sources(read: list[Tensor], known: list[Tensor]) -> None:
    for source in read:
        if source.requires_grad and not any(source is x for x in known):
            raise ValueError(
                "under torch.compile, a function that reads call-time data, num_heads or an "
                "fz.param cannot also capture a tensor that needs gradients; pass it as an argument"
            )


def _order(words: str) -> str:
    return words.partition(";")[0].partition(",")[2]


def _like(x: Tensor, sizes: Sequence[int], order: str) -> Tensor:
    return x.new_empty_strided(sizes, strides_for.__wrapped__(sizes, order))


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    inputs: list[Tensor],
    ticket: Tensor,
    seed: Tensor | None,
    scale: float | None,
    dropout_p: float,
    numbers: list[int],
    words: str,
) -> tuple[Tensor, Tensor, Tensor]:
    with _torch.ordinary_torch():
        q, k, v, *inputs = (x.detach() for x in (q, k, v, *inputs))
        packed = seed, scale, dropout_p, numbers, words
        prepared, slots, _ = _resolve((q, k, v), inputs, ticket, *packed)
        out, *statistics = prepared.forward((q, k, v), slots, _order(words))
        dtype = compute_dtype(q.dtype)
        lse, max_logits = (
            q.new_empty(q.shape[:3], dtype=dtype) if x is None else x for x in statistics
        )
        return out, lse, max_logits


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty(q.shape[:3], dtype=compute_dtype(q.dtype))
    return _like(q, (*q.shape[:3], v.shape[3]), _order(rest[-1])), lse, torch.empty_like(lse)


def _backward(
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    wanted: list[bool],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    inputs: list[Tensor],
    ticket: Tensor,
    seed: Tensor | None,
    scale: float | None,
    dropout_p: float,
    numbers: list[int],
    words: str,
) -> list[Tensor]:
    with _torch.ordinary_torch():
        q, k, v, out, lse = (x.detach() for x in (q, k, v, out, lse))
        inputs = [x.detach().requires_grad_(flag) for x, flag in zip(inputs, wanted, strict=True)]
        with torch.enable_grad():
            packed = seed, scale, dropout_p, numbers, words
            prepared, slots, inputs = _resolve((q, k, v), inputs, ticket, *packed)
        leaves, apart = [x for x in inputs if x.requires_grad], dict[Any, Tensor]()
        grads = prepared.backward((q, k, v), slots, Saved(out, lse, grad_out, grad_lse), leaves)
        for at, grad in enumerate(grads):
            grad = grad.clone() if grad.untyped_storage() in apart else grad
            grad = fresh(grad, _order(words) if at < 3 else "")
            apart[grad.untyped_storage()] = grad
        return list(apart.values())


def _fake_backward(*args: Any) -> list[Tensor]:
    (wanted, *qkv, inputs), order = args[4:9], _order(args[-1])
    chosen = [t.new_empty(t.shape) for t, flag in zip(inputs, wanted, strict=True) if flag]
    return [*(_like(t, t.shape, order) for t in qkv), *chosen]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    q, k, v, tensors, ticket, seed, *ctx.packed = inputs
    ctx.wanted = [t.requires_grad for t in tensors]
    ctx.save_for_backward(*output[:2], q, k, v, ticket, seed, *tensors)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _refuse_second_derivative(ctx: Any, *grads: Any) -> Any:
    raise RuntimeError(NO_SECOND_DERIVATIVE)


def _define(overload: str, tags: tuple[torch.Tag, ...]) -> Any:
    forward, backward = (
        torch.library.custom_op(f"flexattn_zoo::{name}{overload}", f, mutates_args=(), tags=tags)
        for name, f in (("attention", _forward), ("attention_backward", _backward))
    )

    def differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> Any:
        out, lse, q, k, v, ticket, seed, *tensors = ctx.saved_tensors
        grad_out = torch.zeros_like(out) if grad_out is None else grad_out
        dq, dk, dv, *more = backward(
            out, lse, grad_out, grad_lse, ctx.wanted, q, k, v, tensors, ticket, seed, *ctx.packed
        )
        rest = iter(more)
        return dq, dk, dv, [next(rest) if flag else None for flag in ctx.wanted], *[None] * 6

    forward.register_fake(_fake_forward)
    backward.register_fake(_fake_backward)
    forward.register_autograd(differentiate, setup_context=_save)
    backward.register_autograd(_refuse_second_derivative)
    return forward


_attention = _define("", (torch.Tag.cudagraph_unsafe,))
_fixed_attention = _define("_fixed", ())
