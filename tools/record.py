"""`make bench`: run the suites, each in a process of its own, and rewrite the page's tables.

python -m tools.record [SUITE...]
"""

import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from flexattn_zoo import shipped
from flexattn_zoo.bench import report, suite
from flexattn_zoo.bench.case import LAYER, Row, one_of
from flexattn_zoo.bench.results import Results
from flexattn_zoo.bench.targets import Target
from flexattn_zoo.cli.common import friendly
from flexattn_zoo.storage import write

_COMPILED = {"contender": "ours compiled"}
_STOCK, _EAGER = {"contender": "stock Megatron"}, {"contender": "ours eager"}
_LAYER_TARGETS = (
    Target("Eager, speed against stock Megatron", "total_ms", _EAGER, _STOCK, True, at_least=3),
    Target(
        "Compiled, speed against stock Megatron", "total_ms", _COMPILED, _STOCK, True, at_least=3
    ),
    Target("Compiled, memory against stock Megatron", "peak_mb", _COMPILED, _STOCK, at_most=0.5),
    Target("Compiled, speed against ours eager", "total_ms", _COMPILED, _EAGER, True, at_least=1),
)
_MARKED = re.compile(r"(<!-- begin (\S+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)


def command(name: str, output: Path) -> list[str]:
    bench, launcher = ["-m", "flexattn_zoo", "bench"], []
    if name == LAYER:
        return [sys.executable, *bench, LAYER, "--repeats", "9", "--json", str(output)]
    if processes := suite.load(name).processes:
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, *launcher, *bench, "--suite", name, "--json", str(output)]


def _saved(path: Path) -> Results | None:
    """A file that this version cannot read must not stop the run that would replace it."""
    try:
        return Results.load(path) if path.is_file() else None
    except ValueError as error:
        typer.echo(f"{error}; its table stays empty until it is measured again", err=True)
        return None


def section(name: str, folder: Path) -> str:
    """A suite's targets beside its measured figures."""
    results, planned = _saved(folder / f"{name}.json"), list[Row]()
    targets: Sequence[Target] = _LAYER_TARGETS
    if name != LAYER:
        chosen = suite.load(name)
        groups = chosen.groups(chosen.device or "cpu", chosen.processes or 1)
        planned = [case.row(c) for group in groups for case in group for c in case.contenders]
        targets = chosen.targets
    if results is None:
        verdicts = [v for target in targets for v in target.verdicts(planned)]
        return f"Not measured.\n\n{report.markdown(report.targets_sheet(verdicts))}\n"
    verdicts = [v for target in targets for v in target.verdicts(results.rows, planned)]
    unfinished = "" if results.complete else " The run was not finished."
    parts = [
        f"Measured on {report.as_markdown(report.describe(results.environment))}.{unfinished}",
        report.markdown(report.targets_sheet(verdicts)) + "\n",
    ]
    return "\n\n".join(parts)


def with_figures(page: str, folder: Path) -> str:
    return _MARKED.sub(lambda found: found[1] + section(found[2], folder) + found[3], page)


def main(
    suites: Annotated[
        list[str] | None, typer.Argument(help="By default all that need no GPU; `none` runs none.")
    ] = None,
    results: Path = Path("benchmarks/results"),
    page: Path = Path("docs/benchmarks.md"),
) -> None:
    """Measure the shipped suites, and rewrite the tables of the page from all saved results."""
    on_cpu = [name for name in shipped.names("benchmarks") if suite.load(name).device != "cuda"]
    known = [*shipped.names("benchmarks"), LAYER, "none"]
    chosen = [one_of("suite", name, known) for name in suites or [*on_cpu, LAYER]]
    write(page, with_figures(page.read_text(encoding="utf-8"), results))  # fail before measuring
    results.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in (name for name in chosen if name != "none"):
        typer.echo(f"\n== {name}")
        started, threads = time.monotonic(), 2 if name == LAYER else suite.load(name).threads
        environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        output = results / f"{name}.json"
        if subprocess.run(command(name, output), env=environment).returncode:
            failed.append(name)
        typer.echo(f"== {name} took {time.monotonic() - started:.0f} s")
        write(page, with_figures(page.read_text(encoding="utf-8"), results))
    if failed:
        typer.echo(f"These failed, and may have left older results: {', '.join(failed)}", err=True)
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(friendly(main))
