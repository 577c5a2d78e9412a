"""Stack a backend's kernel and the wrappers that give it what it lacks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from flexattn_zoo import backends
from flexattn_zoo.backends.autograd import Differentiable
from flexattn_zoo.backends.inverted import Inverted
from flexattn_zoo.backends.kernel import Grads, Kernel, KernelFailure, Output, Prepare, Saved, Shape
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.planning.program import Program
from flexattn_zoo.runtime import choice, moba
from flexattn_zoo.runtime.blanking import blanked
from flexattn_zoo.runtime.centring import Centred, Checked, huge_bias, is_moderate
from flexattn_zoo.runtime.dropout import Dropout
from flexattn_zoo.runtime.fallback import Fallback, FlashOrTriton
from flexattn_zoo.runtime.regroup import Regrouping
from flexattn_zoo.runtime.sinks import Sinks

Wrapper = Callable[[Program, Shape, Prepare], Kernel]


def build(
    program: Program, shape: Shape, exchange: Wrapper | None = None, positions: Tensor | None = None
) -> Kernel:
    """`exchange` splits the program over several kernels, for the queries at `positions`."""
    name = choice.choose(program, shape)
    is_default = shape.backend == "auto" and name in backends.FLEXES
    may_switch = is_default and bool(exchange)
    chosen = shape._replace(backend=name, may_switch=may_switch, may_fall_back=is_default)
    kernel: Kernel = Chosen(program, chosen, exchange, positions)
    if is_default:
        again = functools.partial(build, exchange=exchange, positions=positions)
        kernel = Fallback(kernel, program, shape, again)
    return kernel


def _stack(program: Program, shape: Shape, exchange: Wrapper | None = None) -> Kernel:
    """Outermost first. Each wrapper takes its part out of the program, and asks for the rest."""
    backend = choice.backend(shape.backend)
    if program.sinks and "sinks" not in backend.NATIVE:
        return Sinks(program, shape, functools.partial(_stack, exchange=exchange))
    if exchange is not None:
        return exchange(program, shape, _stack)
    if program.lists and program.lists.indices is None:
        program = replace(program, lists=moba.choosing(program.lists, shape))
    if program.lists and "lists" not in backend.NATIVE:
        return Inverted(program, shape, _stack)
    if shape.may_switch:
        part = shape._replace(backend=choice.for_part(program, shape), may_switch=False)
        return Noted(part.backend, _stack(program, part))
    has_order = "regrouping" in backend.NATIVE or (
        "ranges" in backend.NATIVE and program.mask.ranges
    )
    if not (has_order or program.lists) and program.mask.regrouped:
        return Regrouping(program, shape, _stack)
    if any(program.unseen) and "blanking" not in backend.NATIVE:
        return blanked(program, shape, _stack)
    if program.keep and "dropout" not in backend.NATIVE:
        return Dropout(program, shape, _stack)
    if shape.backend == "flex_flash" and shape.may_fall_back:
        return FlashOrTriton(program, shape, backend.prepare, _on_triton)
    return backend.prepare(program, shape)


def _on_triton(program: Program, shape: Shape) -> Kernel:
    if reason := choice.reason_against("flex", program, shape):
        raise KernelFailure(reason)
    return Noted("flex", choice.backend("flex").prepare(program, shape._replace(backend="flex")))


class Noted(Kernel):
    """Tells `last_used` its backend."""

    def __init__(self, name: str, kernel: Kernel) -> None:
        self.name, self.kernel, self.tables = name, kernel, kernel.tables

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        backends.note_use(self.name)
        return self.kernel.forward(q, k, v, slots)

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        backends.note_use(self.name)
        return self.kernel.backward(q, k, v, slots, saved)


class Chosen(Noted):
    """The whole stack on one backend."""

    def __init__(
        self, program: Program, shape: Shape, exchange: Wrapper | None, positions: Tensor | None
    ) -> None:
        if "blanking" not in choice.backend(shape.backend).NATIVE:
            program = replace(program, unseen=program.mask.unseen)
        stack: Prepare = functools.partial(_stack, exchange=exchange)
        if program.score and shape.backend not in ("reference", "te"):  # they take any bias
            drops_apart = program.keep and shape.backend != "tiled"
            merges = exchange or program.sinks or program.lists or drops_apart
            if merges and not is_moderate(program.score):
                stack = functools.partial(Checked, prepare=stack)
            if bias := huge_bias(program.score):
                stack = functools.partial(Centred, bias, positions, prepare=stack)
        super().__init__(shape.backend, stack(program, shape))

    @property
    def differentiable(self) -> Differentiable | None:
        backends.note_use(self.name)
        return self.kernel if isinstance(self.kernel, Differentiable) else None
