"""The parts that are neither pytest nor a command of ours.

python -m tools.gpu_check.worker backend|case|race FILE ARGUMENT...
"""

import functools
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from flexattn_zoo.bench import attention, racing, suite, team
from flexattn_zoo.bench.case import Case, Row, Wrong
from flexattn_zoo.bench.contenders import Backend, Inputs
from flexattn_zoo.bench.outcome import recorded
from flexattn_zoo.bench.sweep import Sweep
from flexattn_zoo.bench.verify import Oracle
from flexattn_zoo.bench.workload import Batch, Workload
from flexattn_zoo.cli.common import import_files
from flexattn_zoo.runtime import races
from flexattn_zoo.storage import cache_folder, write
from tools.gpu_check import selection
from tools.gpu_check.jobs import wait_for_turn

RANKS = 8
# Each backend takes some of these. Sinks and a prefix go through the log-sum-exp.
CHECKS = (
    ("documents(causal())", "8/2x128", "bfloat16"),
    ("causal()", "8/2x128", "bfloat16"),
    ("sliding_window(300) & sinks()", "8/2x128", "bfloat16"),
    ("prefix_lm(300)", "8/2x128", "bfloat16"),
    ("documents(causal() & softcap(2.0))", "8/2x128", "bfloat16"),
    ("documents(causal())", "4x64", "float16"),
)


def _step(case: Case, name: str, device: torch.device) -> str | None:
    """Check the output and all gradients, and return the backend that ran."""
    batch = Batch(Workload(case, device))
    contender, oracle = Backend(batch.workload, name), Oracle(batch)
    oracle.check(Inputs(contender).step(contender.plan(batch), oracle.grad_out))
    return contender.backend()


def backend(name: str, device: torch.device, tokens: int = 2000) -> Iterator[Row]:
    """It needs an empty cache folder, where a trial that was passed then leaves its mark."""
    for variant, shape, dtype in CHECKS:
        row: Row = {"case": f"{variant}, {shape}, {dtype}", "status": "ok"}
        with recorded(row):
            _step(Case("attention", "", variant, (), tokens, 2, shape, dtype), name, device)
        if "in a trial" in row.get("reason", ""):
            row |= {"status": "failed", "trial": "failed"}
        elif any(cache_folder().glob("trials/*")):
            row["trial"] = "passed"
        yield row


def race(case: Case, alone: team.Team, ranks: int = RANKS) -> Iterator[Row]:
    """On one rank, where `auto` must then follow it, and for one rank's calls among several."""
    for count in (1, ranks):
        for sheet in racing.race(case, alone, count, None):
            about = f"{case.name} on {count} rank{'s' * (count > 1)}, {sheet.notes[0]}"
            times = ", ".join(f"{name} {ms}" for name, ms, _ in sheet.lines if ms)
            yield {"case": about, "status": "ok" if times else "failed", "ms": times}
            for name, _, fault in sheet.lines:
                status, _, reason = fault.partition(": ")
                if status in ("wrong", "failed"):
                    yield {"case": f"{name} in {about}", "status": status, "reason": reason}
        if count == 1:
            row: Row = {"case": "auto after the race", "status": "ok"}
            with recorded(row):
                ms, used = races.read()[-1].ms, _step(case, "auto", alone.device)
                if used != min(ms, key=ms.__getitem__):
                    raise Wrong(f"it took {used}, where the times were {ms}")
            yield row


@functools.cache
def _take_turn() -> None:
    torch.cuda.empty_cache()
    wait_for_turn()


def main(kind: str, file: str, *words: str) -> None:
    if kind == "backend":
        device = torch.device(words[1])
        rows = (
            selection.rows(device, _take_turn) if words[0] == "lists" else backend(words[0], device)
        )
        return _save(rows, Path(file))
    chosen = suite.load(words[0])
    import_files(chosen.imports)
    sweep = Sweep(chosen, [words[1]])
    if kind == "race":
        with team.assemble(sweep.device) as alone:
            return _save(race(sweep.groups[0][0], alone), Path(file))
    sweep.run(
        lambda text: _take_turn() if text == attention.READY else print(text, flush=True),
        lambda: sweep.results.save_json(Path(file)),
    )


def _save(rows: Iterator[Row], file: Path) -> None:
    """After each row, since the process may be stopped."""
    done = []
    for row in rows:
        done.append(row)
        write(file, json.dumps(done))
    write(file, json.dumps(done))  # with what was added to them since


if __name__ == "__main__":
    main(*sys.argv[1:])
