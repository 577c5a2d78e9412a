"""Attention under `torch.func` and forward mode.

Every tensor that a transform follows becomes an input of one `autograd.Function`. Torch peels the
transforms off those, so each pass gets plain tensors. Forward finds its kernel as an eager call
does, and keeps it for the other passes: by then the user's function may compute something else.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.kernel import Output, Saved
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.formula.wrappers import Swaps, plain, swapping
from flexattn_zoo.runtime.arguments import Call
from flexattn_zoo.runtime.launch import NO_SECOND_DERIVATIVE, NOT_VECTORIZED, Prepared, observers
from flexattn_zoo.runtime.tangents import tangents

Find = Callable[[Call], tuple[Prepared, list[Tensor]]]


def attend(call: Call, find: Find) -> Output:
    """`find` must take whatever is not in the call through `plain`."""
    if observers:
        raise RuntimeError(
            "attention cannot be observed under torch.func or forward mode; observe a plain call"
        )
    is_dense = call.shape.backend == "reference"
    if _torch.are_operators_recorded() and not is_dense:
        raise RuntimeError(
            "torch.func.linearize and functionalize cannot see into fused attention. Use "
            "torch.func.jvp, or backend='reference'"
        )
    call = call._replace(shape=call.shape._replace(return_lse=True))
    swaps: Swaps = {}

    def found() -> tuple[Prepared, list[Tensor], list[Tensor]]:
        with swapping(swaps):
            prepared, inputs = find(_with_plain_tensors(call, *map(_torch.unwrapped, call[:3])))
        originals = {id(alias): x for x, alias in swaps.values()}
        return prepared, inputs, [originals.get(id(x), getattr(x, "original", x)) for x in inputs]

    _, inputs, given = found()
    if is_dense and not any(_torch.is_batched(x) for x, _ in swaps.values()):
        # Now that they are known, trace them as trained ones.
        for alias in [alias for x, alias in swaps.values() if _torch.may_be_differentiated(x)]:
            with _torch.outside_transforms():
                alias.requires_grad_()
        prepared, _, given = found()
        whole = prepared.kernel.differentiable  # type: ignore[attr-defined]
        with _torch.without_autocast():
            return whole.attend(call.q, call.k, call.v, prepared.slots(given, call.seed))
    # Beside those, ordinary autograd follows what is trained, and a plan may hold a stand-in.
    others = {id(x): x for x, _ in swaps.values()}
    others |= {id(x): y for x, y in zip(inputs, given, strict=True) if x.requires_grad}
    tensors = call.q, call.k, call.v, *others.values()
    moving = [*map(_torch.may_be_differentiated, tensors)]
    shape = call.shape._replace(needs_grad=any(moving))
    call = call._replace(q=None, k=None, v=None, shape=shape)  # type: ignore[arg-type]
    _, *output = _Attention.apply(_Job(call, find, list(others), moving[3:]), *tensors)
    return Output(*output)


def _with_plain_tensors(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Call:
    data, params = ({name: plain(x) for name, x in xs.items()} for xs in (call.data, call.params))
    return call._replace(q=q, k=k, v=v, seed=plain(call.seed), data=data, params=params)


@dataclass(frozen=True, eq=False)
class _Job:
    """Its methods take q, k, v and the other inputs, in that order, after their own tensors."""

    call: Call
    find: Find
    ids: list[int]  # of the tensors that the other inputs stand for
    moving: list[bool]  # whether each of those may be differentiated
    # For each sample of vmap: the kernel and its inputs, with ours by their place.
    found: list[tuple[Prepared, list[Tensor | int]]] = field(default_factory=list)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Returns the sample's number first."""
        with _torch.outside_transforms(), torch.enable_grad():
            q, k, v, *others = (x.detach() for x in tensors)
            others = [x.requires_grad_(flag) for x, flag in zip(others, self.moving, strict=True)]
            with swapping({at: (x, x) for at, x in zip(self.ids, others, strict=True)}):
                prepared, inputs = self.find(_with_plain_tensors(self.call, q, k, v))
                places: dict[int, Tensor | int] = {id(x): n for n, x in enumerate(others)}
                self.found.append((prepared, [places.get(id(x), x) for x in map(plain, inputs)]))
            sample = torch.tensor(len(self.found) - 1, device="cpu")
        with self._prepared(sample, tensors, ()) as (prepared, slots, _):
            output = prepared.forward((q, k, v), slots, self.call.order)
        return sample, *(x for x in output if x is not None)

    @contextlib.contextmanager
    def _prepared(
        self, sample: Tensor, tensors: Sequence[Tensor], wanted: Sequence[bool]
    ) -> Iterator[tuple[Prepared, Slots, list[Tensor]]]:
        """The slots are tracked by autograd from the last result, the inputs that are wanted."""
        with _torch.outside_transforms(), _torch.without_autocast():
            (prepared, inputs), others = self.found[int(sample)], _detached(tensors[3:])
            leaves = [x.requires_grad_() for x, flag in zip(others, wanted, strict=False) if flag]
            swaps = {at: (x, x) for at, x in zip(self.ids, others, strict=True)}
            with swapping(swaps), torch.enable_grad():
                given = [others[x] if isinstance(x, int) else x for x in inputs]
                slots = prepared.slots(given, plain(self.call.seed))
            with torch.no_grad():
                yield prepared, slots, leaves

    def backward(self, wanted: Sequence[bool], sample: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        out, lse, grad_out, grad_lse, *qkv = _detached(tensors[:7])
        saved = Saved(out, lse, torch.zeros_like(out) if grad_out is None else grad_out, grad_lse)
        with self._prepared(sample, tensors[4:], wanted) as (prepared, slots, leaves):
            return tuple(prepared.backward(qkv, slots, saved, leaves))

    def jvp(self, sample: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
        """Takes the output, the log-sum-exp, the inputs, and their tangents."""
        if self.call.shape.backend == "reference":
            raise ValueError(
                "in forward mode, backend 'reference' cannot vmap over data or parameters; "
                "backend='auto' can"
            )
        out, lse, *rest = _detached(tensors)
        inputs, given = rest[: len(rest) // 2], rest[len(rest) // 2 :]
        wanted = [d is not None for d in given[3:]]
        with self._prepared(sample, inputs, wanted) as (prepared, slots, leaves):
            with torch.enable_grad():
                tables = {table: slots[table] for table in prepared.learned}
                tables = {table: x for table, x in tables.items() if x.requires_grad}
                of_leaves = [d for d in given[3:] if d is not None]
                moved = dict(
                    zip(tables, _pushed([*tables.values()], leaves, of_leaves), strict=True)
                )
            output = Output(out, lse)
            return tangents(prepared, self.call.shape, slots, inputs[:3], output, given[:3], moved)


def _detached(tensors: Sequence[Tensor | None]) -> list[Any]:
    if any(x is not None and _torch.is_vectorized(x) for x in tensors):
        raise RuntimeError(NOT_VECTORIZED)
    return [None if x is None else x.detach() for x in tensors]


def _pushed(values: list[Tensor], leaves: list[Tensor], of_leaves: list[Tensor]) -> Any:
    """Tangents by two backward passes, since forward mode cannot be nested."""
    if not values:
        return ()
    probes = [torch.zeros_like(x, requires_grad=True) for x in values]
    pulled = torch.autograd.grad(values, leaves, probes, create_graph=True, allow_unused=True)
    pairs = zip(pulled, of_leaves, strict=True)
    total = sum((g * d).sum() for g, d in pairs if g is not None and g.requires_grad)
    return torch.autograd.grad(total + sum(x.sum() * 0 for x in probes), probes)  # type: ignore[arg-type]


class _Pass(torch.autograd.Function):
    """A function of plain tensors, which vmap calls once for each sample."""

    @staticmethod
    @torch.compiler.disable
    def forward(function: Any, *tensors: Any) -> Any:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise RuntimeError(NO_SECOND_DERIVATIVE)

    jvp = backward

    @classmethod
    def vmap(cls, info: Any, dims: Any, first: Any, *tensors: Any) -> Any:
        def sample(n: int) -> Any:
            pairs = zip(tensors, dims[1:], strict=True)
            return cls.apply(first, *(x if dim is None else x.select(dim, n) for x, dim in pairs))

        outputs = tuple(map(torch.stack, zip(*map(sample, range(info.batch_size)), strict=True)))
        return outputs, (0,) * len(outputs)


class _Attention(_Pass):
    @staticmethod
    def forward(job: Any, *tensors: Any) -> Any:
        return job.forward(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.job, ctx.outputs = inputs[0], len(output)
        ctx.save_for_backward(*output[:3], *inputs[1:])
        ctx.save_for_forward(*output[:3], *inputs[1:])
        ctx.mark_non_differentiable(output[0], *output[3:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (sample, out, lse, *inputs), wanted = ctx.saved_tensors, ctx.needs_input_grad[4:]
        function = functools.partial(ctx.job.backward, wanted)
        dq, dk, dv, *more = _Pass.apply(function, sample, out, lse, *grads[1:3], *inputs)
        return None, dq, dk, dv, *[more.pop(0) if flag else None for flag in wanted]

    @staticmethod
    def jvp(ctx: Any, *given: Any) -> Any:
        found = _Pass.apply(ctx.job.jvp, *ctx.saved_tensors, *given[1:])
        return (None, *found, None)[: ctx.outputs]
