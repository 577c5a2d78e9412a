"""Attention as one custom operator, opaque to torch.compile and to selective checkpointing.

The operator's ticket stands for a `Runner`. In eager mode that is a job, bound beforehand. Under
torch.compile it is a plan, which is bound inside the operator, out of the compiler's sight.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.job import Job, Options
from flexattn_zoo.backends.problem import Grads, Rows, Upstream, compute_dtype
from flexattn_zoo.formula.expr import tables_of
from flexattn_zoo.formula.tables import Table
from flexattn_zoo.planning import tickets
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.plan import Planned


class Runner(Protocol):
    @property
    def inputs(self) -> tuple[Table, ...]: ...

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Rows: ...

    def backward(self, q: Tensor, k: Tensor, v: Tensor, up: Upstream) -> Grads: ...


class Call(NamedTuple):
    """What a plan is bound to."""

    q: Tensor
    k: Tensor
    v: Tensor
    options: Options
    seed: int | Tensor | None
    data: Mapping[str, Any]
    params: Mapping[str, Tensor]
    stand_ins: Mapping[int, Tensor] = {}
    extras: Sequence[str] = ()  # for whoever made the plan

    def context(self) -> Context:
        batch, heads, q_len, _ = self.q.shape
        placed = self.options.head_offset, self.options.num_heads or heads
        sizes = q_len, self.k.shape[2], batch, heads, *placed
        return Context(*sizes, data=self.data, params=self.params, device=self.q.device)


def bind_plan(planned: Any, call: Call) -> tuple[Any, list[Tensor]]:
    """The runner for this call, and the values of its inputs."""
    if not isinstance(planned, Planned):
        return planned.runner(call)
    binding = planned.bind(call.context())
    job, values = Job.of(binding, call.q.shape[3], call.options, call.seed, call.stand_ins)
    return job.on(call.options.backend, call.q, call.k, call.v), values


def run(runner: Runner, q: Tensor, k: Tensor, v: Tensor, values: list[Tensor]) -> Rows:
    """In eager mode."""
    ticket = tickets.issue(_Bound(runner))
    rows = Rows(*_attention(q, k, v, values, ticket, None, None, 0.0, [], ""))
    node: Any = rows.out.grad_fn
    if node is not None:
        # Offloading saved tensors would keep only a copy of the ticket.
        node.metadata["ticket"] = ticket
    return rows


def run_traced(ticket: Tensor, sources: list[Tensor], call: Call) -> Rows:
    """Under torch.compile."""
    named = {**call.data, **call.params}
    inputs = [*sources, *(torch.as_tensor(value) for value in named.values())]
    options, seed = call.options, call.seed
    numbers = [options.head_offset, options.num_heads or 0, *map(int, options[5:])]
    numbers += [int(torch.is_grad_enabled() and t.requires_grad) for t in inputs]
    lists = ([options.backend], list(call.data), list(call.params), list(call.extras))
    words = ";".join([",".join(items) for items in lists])
    seed = torch.tensor(seed) if isinstance(seed, int) else seed
    q, k, v, scale, dropout_p = call.q, call.k, call.v, options.scale, options.dropout_p
    return Rows(*_attention(q, k, v, inputs, ticket, seed, scale, dropout_p, numbers, words))


class _Bound(NamedTuple):
    runner: Runner


def _resolve(
    qkv: Sequence[Tensor], inputs: list[Tensor], ticket: Tensor, *packed: Any
) -> tuple[Runner, list[Tensor], list[Tensor] | None]:
    """Undo `run` or `run_traced`: the runner, its inputs' values, and the leaves behind those."""
    holder = tickets.redeem(ticket)
    if isinstance(holder, _Bound):
        return holder.runner, inputs, None
    seed, scale, dropout_p, numbers, words = packed
    (backend,), data, params, extras = ([*filter(None, w.split(","))] for w in words.split(";"))
    placed = numbers[0], numbers[1] or None
    options = Options(scale, dropout_p, *placed, backend, *map(bool, numbers[2:5]))
    leaves = [t.detach().requires_grad_(bool(f)) for t, f in zip(inputs, numbers[5:], strict=True)]
    rest = iter(leaves)
    stand_ins = {id(source): next(rest) for source in holder.sources}
    named = [{name: next(rest) for name in names} for names in (data, params)]
    with torch.set_grad_enabled(any(numbers[5:])):
        call = Call(*qkv, options, seed, *named, stand_ins, extras)  # type: ignore[call-arg, arg-type]
        runner, values = bind_plan(holder, call)
    _refuse_hidden_sources(runner, [*holder.sources, *leaves])
    return runner, values, leaves


def _refuse_hidden_sources(runner: Any, known: list[Tensor]) -> None:
    binding = runner.binding
    tables = [n.static for e in (binding.score, binding.sinks) if e for n in tables_of(e)]
    for source in (s for t in tables for s in t.sources()):
        is_known = any(source is t for t in known) or any(
            source is t for t in binding.context.data.values()
        )
        if source.requires_grad and not is_known:
            raise ValueError(
                "under torch.compile, a function that reads call-time data, num_heads or an "
                "fz.param cannot also capture a tensor that needs gradients; pass it as an argument"
            )


@torch.library.custom_op(
    "flexattn_zoo::attention", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _attention(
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
        q, k, v = (x.detach() for x in (q, k, v))
        runner, _, _ = _resolve((q, k, v), inputs, ticket, seed, scale, dropout_p, numbers, words)
        out, *statistics = runner.forward(q, k, v)
        blank = q.shape[:3]
        lse, peak = (
            q.new_zeros(blank, dtype=compute_dtype(q.dtype)) if x is None else _fresh(x)
            for x in statistics
        )
        return _fresh(out), lse, peak


def _fresh(x: Tensor) -> Tensor:
    """Laid out as the fake implementation promises, and no view of anything."""
    is_plain = x.is_contiguous() and not x.storage_offset()
    return (
        (x if is_plain else x.clone(memory_format=torch.contiguous_format))
        .view(-1)
        .view(x.shape)
        .data
    )


@_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    lse = q.new_empty(q.shape[:3], dtype=compute_dtype(q.dtype))
    return q.new_empty(*q.shape[:3], v.shape[3]), lse, torch.empty_like(lse)


@torch.library.custom_op(
    "flexattn_zoo::attention_backward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _attention_backward(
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
        packed = seed, scale, dropout_p, numbers, words
        runner, values, leaves = _resolve((q, k, v), inputs, ticket, *packed)
        grads = runner.backward(q, k, v, Upstream(out, lse, grad_out, grad_lse))
        if leaves is None:
            chosen = [i for i, flag in enumerate(wanted) if flag]
            more = [_grad_of(grads, runner.inputs[i], values[i]) for i in chosen]
        else:
            more = _through_binding(grads, runner, values, [t for t in leaves if t.requires_grad])
        return [_fresh(g) for g in (*grads[:3], *more)]


def _grad_of(grads: Grads, source: Table, value: Tensor) -> Tensor:
    return grads.tables[source].to(value) if source in grads.tables else torch.zeros_like(value)


def _through_binding(
    grads: Grads, runner: Runner, values: list[Tensor], leaves: list[Tensor]
) -> list[Tensor]:
    pairs = [(s, x) for s, x in zip(runner.inputs, values, strict=True) if x.requires_grad]
    if not pairs:
        return [torch.zeros_like(leaf) for leaf in leaves]
    outputs, upstream = [x for _, x in pairs], [_grad_of(grads, *pair) for pair in pairs]
    found = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)
    return [g.clone() for g in found]  # autograd may return one tensor for two leaves


@_attention_backward.register_fake
def _(*args: Any) -> list[Tensor]:
    wanted, q, k, v, inputs = args[4:9]
    chosen = [t for t, flag in zip(inputs, wanted, strict=True) if flag]
    return [t.new_empty(t.shape) for t in (q, k, v, *chosen)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    q, k, v, tensors, ticket, seed, *ctx.packed = inputs
    ctx.wanted = [t.requires_grad for t in tensors]
    ctx.save_for_backward(*output[:2], q, k, v, ticket, seed, *tensors)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _backward(
    ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any
) -> tuple[Any, ...]:
    out, lse, q, k, v, ticket, seed, *tensors = ctx.saved_tensors
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    dq, dk, dv, *more = _attention_backward(
        out, lse, grad_out, grad_lse, ctx.wanted, q, k, v, tensors, ticket, seed, *ctx.packed
    )
    rest = iter(more)
    numbers: Any = None if ctx.packed[2] else []  # torch takes an empty list for a list of tensors
    tensor_grads = [next(rest) if flag else None for flag in ctx.wanted]
    return dq, dk, dv, tensor_grads, None, None, None, None, numbers, None


_attention.register_autograd(_backward, setup_context=_save)
