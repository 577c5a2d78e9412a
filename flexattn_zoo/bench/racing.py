"""Time every exact backend on a case's kernel calls, so that `auto` can take the fastest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from flexattn_zoo.backends.kernel import Kernel, Saved, Shape
from flexattn_zoo.bench import report, timing
from flexattn_zoo.bench.case import Case, Row, Skip
from flexattn_zoo.bench.outcome import recorded
from flexattn_zoo.bench.team import Team
from flexattn_zoo.bench.tuning import require_agreement
from flexattn_zoo.bench.workload import Batch, Workload
from flexattn_zoo.formula.tables import Slots
from flexattn_zoo.parallel.balancing import balanced
from flexattn_zoo.parallel.routes import Piece, Routes
from flexattn_zoo.parallel.stages import Stages
from flexattn_zoo.planning.program import Program
from flexattn_zoo.runtime import choice, races
from flexattn_zoo.runtime.arguments import checked_call
from flexattn_zoo.runtime.build import build
from flexattn_zoo.runtime.preparing import on_plan


def race(case: Case, team: Team, ranks: int, queries: int | None) -> Iterator[report.Sheet]:
    """One rank's calls among `ranks`, or the call of the last `queries`. Each is stored at once."""
    work = Workload(case, team.device)
    heads, kv_heads, dim, v_dim = work.shape
    like = {"dtype": work.dtype, "device": team.device, "requires_grad": work.trains}
    q, k, v = (
        torch.empty(case.batch, n, case.tokens, size, **like)  # type: ignore[call-overload]
        for n, size in ((heads, dim), (kv_heads, dim), (kv_heads, v_dim))
    )
    call = checked_call(q, k, v, data=work.learned, params=work.params)
    prepared, inputs = on_plan(Batch(work).plan().planned, call)
    program, slots = replace(prepared.program, sinks=None), prepared.slots(inputs, None)
    if program.lists is not None:  # its calls depend on q and k
        return
    seen = []
    for part, shape in _parts(program, call.shape, ranks, queries):
        if (described := races.described(part, shape)) not in seen:
            seen.append(described)
            rows = _timed(part, shape, slots, timing.Clock(team), case.repeats)
            times = {name: row["pass_ms"] for name, row in rows.items() if "pass_ms" in row}
            if times:
                races.store([replace(described, ms=times)])
            note = f"auto takes {min(times, key=times.__getitem__)}." if times else "None ran."
            cells = [
                [name, report.time_of(row, "pass"), ""]
                if name in times
                else [name, "", f"{row['status']}: {row['reason']}"]
                for name, row in rows.items()
            ]
            about = f"{shape.q_len:,} queries on {shape.kv_len:,} keys, {described.key['mask']}: "
            yield report.Sheet(["backend", "ms", ""], cells, [about + note])


def _parts(
    program: Program, shape: Shape, ranks: int, queries: int | None
) -> list[tuple[Program, Shape]]:
    if ranks > 1:
        layout = balanced([program.mask], ranks)
        routes = Routes(program.mask, layout, layout)
        pieces = Stages(routes, int(routes.traffic.sum(1).argmax())).pieces
        return [piece.of_call(replace(program, is_scattered=True), shape) for piece in pieces]
    if queries is None:
        return [(program, shape)]
    tokens = torch.arange(shape.kv_len)
    piece = Piece.of(program.mask, tokens[-queries:], None, tokens)
    assert piece is not None
    return [piece.of_call(program, shape)]


def _timed(
    program: Program, shape: Shape, slots: Slots, clock: timing.Clock, repeats: int
) -> dict[str, Row]:
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad_out = (
        torch.randn(shape.batch, *sizes, generator=generator).to(shape.device, shape.dtype)
        for sizes in shape.sizes
    )
    kernels, rows, expected = dict[str, Kernel](), dict[str, Row](), list[Tensor]()

    @torch.no_grad()
    def run(name: str) -> list[Tensor]:
        out, lse, _ = kernels[name].forward(q, k, v, slots)
        if lse is None or not shape.needs_grad:
            return [out]
        return [out, *kernels[name].backward(q, k, v, slots, Saved(out, lse, grad_out, None))[:3]]

    # Flex comes first: it takes any formula, and the others must agree with it on every row.
    for name in sorted(choice.preferences(program, shape)[:-1], key="flex".__ne__):
        with recorded(rows.setdefault(name, {"status": "ok"})):
            if reason := choice.reason_against(name, program, shape):
                raise Skip(reason)
            kernels[name] = build(program, shape._replace(backend=name))
            results = run(name)
            expected = expected or results
            for what, x, y in zip(
                ("the output", "dq", "dk", "dv"), results, expected, strict=False
            ):
                require_agreement(what, x, y)
    running = [name for name, row in rows.items() if row["status"] == "ok"]

    def turn(number: int, repeat: int) -> None:
        clock.on_device(number, lambda: run(running[number]))

    samples = clock.take_turns(range(len(running)), repeats, turn)
    for number, name in enumerate(running):
        rows[name] |= timing.summary("pass", samples[number])
    return rows
