"""`flexattn-zoo bench`: run a sweep, time a layer, tune flex, and read saved results."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flexattn_zoo.bench import case, report, suite
from flexattn_zoo.bench.results import Results
from flexattn_zoo.cli import output, sweeps
from flexattn_zoo.cli.common import RunByDefault, console, friendly
from flexattn_zoo.cli.sweeps import Texts, option, several

if TYPE_CHECKING:
    from flexattn_zoo.bench.sweep import Sweep


app = typer.Typer(cls=RunByDefault, help="Check and time variants beside other kernels.")


Figure = Annotated[str | None, option("--figure", "FIELD", "Such as forward_ms or tflops.")]


@sweeps.with_options
def run(
    options: sweeps.Options,
    backend: Annotated[Texts, several("--backend", case.BACKENDS)] = None,
    peer: Annotated[Texts, several("--peer", (*case.PEERS, "none"))] = None,
    layout: Annotated[Texts, several("--layout", case.RANK_LAYOUTS, "Under torchrun.")] = None,
    exchange: Annotated[Texts, several("--exchange", case.EXCHANGES, "Under torchrun.")] = None,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Also time whole steps, each planned on new documents.")
    ] = False,
    device: Annotated[str | None, option("--device", "NAME", "cpu or cuda.")] = None,
    threads: Annotated[int | None, option("--threads", "N", "Threads in each process.")] = None,
    json: output.Json = None,
    csv: output.Csv = None,
) -> None:
    """Check, then time, every combination of variants, sizes and contenders.

    Options that take several values may be repeated, or given a list: --tokens 2048,8192. With
    --suite, they replace the suite's own settings. The exit code is 1 if a row is wrong or failed.

    \b
    flexattn-zoo bench 'sliding_window(512) & alibi()' --tokens 2048,8192
    flexattn-zoo bench --suite sparse --json sparse.json
    flexattn-zoo bench show | compare | plot | layer | tune --help
    """
    chosen = options.load(fresh=fresh or None)
    output.check_files(json, csv)
    for key, value in {"device": device, "threads": threads}.items():
        if value not in (None, getattr(chosen, key)):
            chosen = replace(chosen, targets=(), **{key: value})  # type: ignore[arg-type]
    if backend or peer or layout or exchange:
        contenders = _contenders(chosen.device, backend, peer, layout, exchange)
        chosen = chosen.with_settings({"contenders": contenders})
    sweep = options.prepare(chosen)
    if os.environ.get("RANK", "0") != "0":
        sweep.run()
    else:
        _run_and_report(sweep, json, csv)


def _contenders(
    device: str | None, backend: Texts, peer: Texts, layout: Texts, exchange: Texts
) -> list[str]:
    """Each flag replaces its own part of the defaults."""
    from flexattn_zoo.bench import team

    def given(what: str, values: Texts, known: tuple[str, ...]) -> list[str]:
        return [case.one_of(what, name, known) for name in sweeps.split(values)]

    processes = team.launched_processes()
    defaults = suite.default_contenders("attention", team.choose_device(device), processes)
    peers = given("peer", peer, (*case.PEERS, "none")) or [n for n in defaults if n in case.PEERS]
    layouts = given("layout", layout, case.RANK_LAYOUTS)
    exchanges = given("exchange", exchange, case.EXCHANGES)
    if (layouts or exchanges) and processes == 1:
        raise ValueError(
            "--layout and --exchange need several ranks: run `torchrun --nproc-per-node 2 -m "
            "flexattn_zoo bench ...`"
        )
    pairs = [f"{a}/{b}" for a in layouts or case.RANK_LAYOUTS for b in exchanges or case.EXCHANGES]
    backends = given("backend", backend, case.BACKENDS) or ["auto"]
    return [*backends, *(n for n in peers if n != "none"), *(pairs if processes > 1 else ())]


def _run_and_report(sweep: "Sweep", json: Path | None, csv: Path | None) -> None:
    results, progress = sweep.results, output.progress()
    errors = progress.console
    task = progress.add_task("", total=len(sweep.groups))

    keys = dict.fromkeys(["case", *report.varying(sweep.planned)[:-1]])

    def after_group() -> None:
        output.save(results, json, csv)
        progress.advance(task)
        if not errors.is_terminal:
            done = f"{progress.tasks[0].completed:.0f}/{len(sweep.groups)}"
            errors.print(f"[{done}] {report.label(results.rows[-1], keys)}")

    try:
        with progress:
            sweep.run(
                lambda text: progress.update(task, description=text, refresh=True), after_group
            )
    except KeyboardInterrupt:
        output.save(results, json, csv)
        errors.print(f"Interrupted after {len(results.rows)} rows.")
        raise typer.Exit(130) from None
    finally:
        if results.rows:
            output.print_results(results)
    verdicts = [v for t in sweep.suite.targets for v in t.verdicts(results.rows, sweep.planned)]
    if any(verdict.met is not None for verdict in verdicts):
        output.print_sheet(report.targets_sheet(verdicts))
    output.exit_on_faults(results)


def show(file: Path) -> None:
    """Print a result file's table."""
    output.print_results(Results.load(file))


def compare(before: Path, after: Path, figure: Figure = None) -> None:
    """Set two result files side by side, row by row."""
    output.print_sheet(report.comparison(Results.load(before), Results.load(after), figure))


def plot(
    file: Path,
    picture: Annotated[Path, typer.Argument(help="A .png, .svg or .pdf file.")],
    figure: Figure = None,
) -> None:
    """Draw a result file on one scale: curves over the length if it was swept, bars otherwise."""
    from flexattn_zoo import figures
    from flexattn_zoo.bench.plot import draw

    output.check_picture(picture)
    figures.save(draw(Results.load(file), figure), picture)


def _count(help: str, least: int = 1) -> Any:
    return typer.Option(metavar="N", help=help, min=least)


def layer(
    tokens: Annotated[
        int, typer.Option("--tokens", "-n", metavar="N", min=2, help="The sequence length.")
    ] = 4096,
    hidden: Annotated[int, _count("Hidden size.")] = 512,
    heads: Annotated[int, _count("Attention heads.")] = 8,
    window: Annotated[int, _count("Keys in the sliding window.")] = 512,
    experts: Annotated[int, _count("Experts in an MoE; 0 for one SwiGLU.", 0)] = 0,
    repeats: Annotated[int, _count("Timed steps of each contender.")] = 7,
    compiler: Annotated[
        str, typer.Option(metavar="NAME", help="torch.compile's backend.")
    ] = "inductor",
    json: output.Json = None,
    csv: output.Csv = None,
) -> None:
    """Step time, peak memory and graph count of one Megatron layer, eager and compiled.

    The exit code is 1 if a layer's result differs from stock Megatron's.
    """
    from flexattn_zoo.bench.layer import Settings, measure

    output.check_files(json, csv)
    results = measure(Settings(tokens, hidden, heads, window, experts, repeats, compiler))
    if os.environ.get("RANK", "0") == "0":
        output.save(results, json, csv)
        output.print_results(results)
        output.exit_on_faults(results)


@sweeps.with_options
def tune(
    options: sweeps.Options,
    ranks: Annotated[int, _count("Race one rank's calls among so many context-parallel ones.")] = 1,
    queries: Annotated[int | None, _count("Race the last so many tokens, as in decoding.")] = None,
) -> None:
    """Try settings for the flex backend on this GPU, then race all the exact backends.

    Later processes use the fastest unasked. The exit code is 1 if a pass could not be tuned.

    \b
    flexattn-zoo bench tune 'sliding_window(1024)' --tokens 16384 --shape 32/8x128
    """
    from flexattn_zoo.backends.flex import tuned
    from flexattn_zoo.bench import racing, team, tuning
    from flexattn_zoo.runtime import races

    sweep = options.prepare(options.load(contenders=["flex"]))
    cases, all_tuned = [case for group in sweep.groups for case in group], True
    if queries and ranks > 1:
        raise ValueError("give --ranks or --queries, not both")
    tuning.check_ready(cases, sweep.device)
    races.read()
    with team.assemble(sweep.device) as alone:
        is_whole = ranks == 1 and not queries  # flex's settings serve only such calls
        for search in tuning.tune(cases * is_whole, alone, console(stderr=True).print):
            console().print(search.title, style="bold")
            output.print_sheet(search.sheet())
            all_tuned &= search.winner is not None
        for each in cases if sweep.device == "cuda" else ():
            console().print(f"{each.name}, {each.shape}, {each.dtype}: backends", style="bold")
            for sheet in racing.race(each, alone, ranks, queries):
                output.print_sheet(sheet)
    console().print(f"The tuning file is {tuned.path()}, with {races.path().name} beside it")
    if not all_tuned:
        raise typer.Exit(1)


_COMMANDS: list[Callable[..., None]] = [run, show, compare, plot, layer, tune]
for command in _COMMANDS:
    app.command()(friendly(command))
