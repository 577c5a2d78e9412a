"""Find the kernel that was prepared for a call like this one, or prepare it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.backends.kernel import Prepare, Shape
from flexattn_zoo.formula.expr import SCORE, tables_of
from flexattn_zoo.formula.refusals import TraceError
from flexattn_zoo.formula.tables import Table, is_trainable, lineage, sources_of, upload
from flexattn_zoo.formula.wrappers import are_swapped
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.plan import Planned
from flexattn_zoo.planning.program import Program
from flexattn_zoo.runtime import dropout
from flexattn_zoo.runtime.arguments import Call
from flexattn_zoo.runtime.build import build
from flexattn_zoo.runtime.fingerprint import Fingerprint, Opaque, described
from flexattn_zoo.runtime.launch import Prepared

# For one plan, and for all calls without one.
MOST_KERNELS = 256
MOST_BYTES = 256 << 20  # of their scores' constants

Kernels = MutableMapping[Hashable, Prepared | None]  # None: it must be prepared for each call


def on_plan(
    planned: Planned, call: Call, make: Prepare = build, route: Hashable = None
) -> tuple[Prepared, list[Tensor]]:
    """The kernel and its inputs. `route` tells what `make` depends on."""
    named, trace = (*call.data.items(), *call.params.items()), Fingerprint()
    late: list[Any] | None
    try:
        late = [trace.of(term.definition.function, term.kind == "mask") for term in planned.late]
    except Opaque:
        # Such a function is traced once if the call brings nothing, and otherwise in each call.
        late, trace = None if named or planned.sources or are_swapped() else [], Fingerprint()
    key: Hashable = None
    if planned.is_complete and late is not None:
        with contextlib.suppress(Opaque):
            key = call.shape, route, len(call.data), *[(n, described(x)) for n, x in named], *late
    captured = [*trace.tensors.values()]
    return find(planned.kernels, key, call, planned.context_for, planned.bind, make, captured)


def find(
    kernels: Kernels,
    key: Hashable,
    call: Call,
    context_for: Callable[[Context], Context],
    bind: Callable[[Context], Program],
    make: Prepare = build,
    captured: Sequence[Tensor] = (),
) -> tuple[Prepared, list[Tensor]]:
    """Calls with one `key` differ only in the values of their tensors, `captured` included.

    With no key, or if the program depends on those values, it is traced for this call alone.
    """
    named = (*call.data.values(), *call.params.values())
    tensors = [*(x for x in named if isinstance(x, Tensor)), *captured]
    if not torch.is_inference_mode_enabled():  # autograd would refuse to save these
        tensors = [x.clone() if x.is_inference() else x for x in tensors]
    key = key and (key, torch.is_grad_enabled())
    prepared = kernels.get(key)
    if prepared is None or prepared.trains != _trains(prepared.captured):
        with _torch.without_dispatch_modes(), torch.autocast(call.q.device.type, enabled=False):
            prepared = None
            if key and kernels.get(key, True):
                prepared = call.aside(_for_any_values, call, context_for, bind, make, captured)
                _keep(kernels, key, prepared)
            if prepared is None:
                context = context_for(call.context())
                program = replace(bind(context), is_reusable=False)
                prepared = _prepared(program, context, call, [], make)
    return prepared, prepared.inputs(tensors, call.stand_ins)


def _keep(kernels: Kernels, key: Hashable, new: Prepared | None) -> None:
    """Make room, oldest first. What the new kernel shares with others counts for nothing."""
    own, total = new.constants if new else set(), 0
    for count, (old, prepared) in enumerate(reversed(list(kernels.items()))):
        total += sum(x.nbytes for x in prepared.constants - own) if prepared else 0
        if count >= MOST_KERNELS or total > MOST_BYTES:
            kernels.pop(old, None)
    kernels[key] = new


def _trains(captured: Sequence[Table]) -> list[bool]:
    return [table.value.requires_grad for table in captured]


def _for_any_values(
    call: Call,
    context_for: Callable[[Context], Context],
    bind: Callable[[Context], Program],
    make: Prepare,
    captured: Sequence[Tensor],
) -> Prepared | None:
    """Trace with a live table for each of the call's tensors."""
    originals: list[Tensor] = []
    inputs: dict[int, Table] = {}

    def lifted(x: Any, is_captured: bool = False) -> Any:
        if not isinstance(x, Tensor):
            return x
        originals.append(x)
        # An alias tells an argument from the same tensor in a closure, or under another name.
        alias = x.detach().requires_grad_(is_trainable(x) and x.is_floating_point())
        inputs[id(x if is_captured else alias)] = Table(alias, live=True)
        return alias

    data, params = ({name: lifted(x) for name, x in xs.items()} for xs in (call.data, call.params))
    for x in captured:
        lifted(x, is_captured=True)
    if call.shape.backend == "te" and any(x.ndim < 2 and not is_trainable(x) for x in originals):
        return None  # TE takes a cap or ALiBi's slopes as numbers
    context = context_for(replace(call.context(), data=data, params=params, inputs=inputs))
    try:
        program = bind(context)
    except TraceError:  # such as `.item()` of call-time data; a real fault will be raised again
        if not inputs:
            raise
        return None
    if not program.is_reusable:
        return None
    for table, x in zip(inputs.values(), originals, strict=True):  # the kernel must not keep these
        table.value = torch.empty_like(x, device="meta", requires_grad=x.requires_grad)
    return _prepared(program, context, call, list(inputs.values()), make)


def _prepared(
    program: Program, context: Context, call: Call, inputs: list[Table], make: Prepare
) -> Prepared:
    sources = sources_of(program.slots)
    given = {table: inputs.index(table) for table in sources if table in inputs}
    captured = [table for table in sources if table not in inputs]
    program, shape = for_call(program, context, call.shape)
    kernel = make(program, shape)
    upload([*kernel.tables, *program.slots], shape.device)
    # Only a plan has its own copy of these.
    read = [] if program.is_reusable else [n.static for n in tables_of(program.score or SCORE)]
    constants = (t.value for t in lineage([*read, *program.slots]) if not t.live)
    watched = [x for x in constants if not x.is_inference()]
    data = {name: x for name, x in context.data.items() if name not in call.data}
    bound = program, replace(context, data=data, params={}, inputs={})
    return Prepared(kernel, *bound, shape.device, given, captured, _trains(captured), watched)


def for_call(program: Program, context: Context, shape: Shape) -> tuple[Program, Shape]:
    """With dropout, and with the tables that need gradients."""
    sources = sources_of(program.slots) if torch.is_grad_enabled() else []
    trained = {table for table in sources if table.value.requires_grad}
    learned = frozenset(table for table in program.slots if table.has_gradient(trained))
    program = replace(program, learned=learned)
    program = dropout.added(program, shape, context) if shape.dropout_p else program
    return program, shape._replace(needs_grad=bool(shape.needs_grad or trained))
