"""`flexattn-zoo compare`: variants in a pretrained model, and saved training runs."""

import os
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flexattn_zoo.bench.case import one_of
from flexattn_zoo.cli import inputs, output
from flexattn_zoo.cli.common import Imports, RunByDefault, console, friendly
from flexattn_zoo.comparing import summary
from flexattn_zoo.comparing.text import LEAST_CONTEXT, read_text

if TYPE_CHECKING:
    from flexattn_zoo.comparing.run import Run
    from flexattn_zoo.config import Config

QUIET_SECONDS = 30  # the longest that a log goes without a line, between steps

app = typer.Typer(cls=RunByDefault, help="Perplexity, speed and cache size of several variants.")

Plots = Annotated[
    list[Path] | None,
    typer.Option("--plot", metavar="FILE", help="Draw a .pdf, .svg or .png. May be repeated."),
]
Wide = Annotated[bool, typer.Option("--wide", help="Draw across a page, not in one column.")]


def _count(help: str, least: int = 1) -> Any:
    return typer.Option(metavar="N", help=help, min=least)


def run(
    variants: Annotated[
        list[str],
        typer.Argument(
            metavar="VARIANT...",
            help="Expressions, config files or shipped configs. NAME=VARIANT names its row.",
        ),
    ],
    model: Annotated[str, typer.Option(metavar="NAME", help="A hub name, or a folder.")],
    text: Annotated[Path, typer.Option(metavar="FILE", help="UTF-8 text to score.")],
    context: Annotated[
        int | None,
        _count("Tokens in a window: 2048, or all that the model and text have.", LEAST_CONTEXT),
    ] = None,
    stride: Annotated[
        int | None, _count("Tokens from one window to the next; by default they do not overlap.")
    ] = None,
    windows: Annotated[int | None, _count("Score only the first so many windows.")] = None,
    decode: Annotated[int | None, _count("Tokens to decode in timing; 32 by default.")] = None,
    batch: Annotated[int, _count("Rows, for speed and cache size.")] = 1,
    repeats: Annotated[int, _count("Rounds of timing; 0 for none.", 0)] = 5,
    dtype: Annotated[
        str | None, typer.Option(help="By default, bfloat16 on a GPU and float32 elsewhere.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu or cuda; by default, the GPU if there is one.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")
    ] = False,
    imports: Imports = None,
    json: output.Json = None,
    plot: Plots = None,
    wide: Wide = False,
) -> None:
    """Measure variants in a pretrained transformers model, beside its own attention.

    The text is tokenized once and cut into whole windows, each of which begins with the start token
    if the tokenizer adds one. Perplexity is exp of the mean loss. A token is scored once, in the
    first window where another precedes it. Speed and cache size are those of the first window.

    Ctrl-C keeps the finished rows. The exit code is 1 if a row failed.

    \b
    flexattn-zoo compare 'sliding_window(256)' 'Sinks=streaming_llm(4, 252)' \\
        --model HuggingFaceTB/SmolLM2-135M-Instruct --text book.txt --plot figure.pdf
    flexattn-zoo compare show --help
    """
    _check_outputs([text], json, plot, wide)
    content = read_text(text.expanduser())
    configs = _configs(variants, imports, context)

    import torch

    from flexattn_zoo.bench.team import choose_device
    from flexattn_zoo.comparing.pretrained import Pretrained
    from flexattn_zoo.comparing.run import Options, Run

    place = torch.device(choose_device(device and one_of("--device", device, ("cpu", "cuda"))))
    in_dtype = inputs.dtype_of(dtype or ("bfloat16" if place.type == "cuda" else "float32"))
    how = Options(context, stride, windows, decode, batch, repeats, in_dtype, place)
    job = Run(configs, Pretrained(model, trust_remote_code), text, content, how)
    try:
        _measure(job, json)
    except KeyboardInterrupt:
        console(stderr=True).print(f"Interrupted after {len(job.results.rows)} rows.")
        raise typer.Exit(130) from None
    finally:
        if job.results.rows:
            if json:
                job.results.save(json)
            _report(summary.of_comparison(job.results), plot, wide)
    if any(row["status"] == "failed" for row in job.results.rows):
        raise typer.Exit(1)


def show(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...")],
    plot: Plots = None,
    wide: Wide = False,
) -> None:
    """Print and draw a saved comparison, or training runs that --report saved.

    Runs that differ only in their seed share a row, which shows their spread.
    """
    _check_outputs(files, None, plot, wide)
    _report(summary.of_files(files), plot, wide)


def _check_outputs(
    read: list[Path], json: Path | None, plots: list[Path] | None, wide: bool
) -> None:
    if wide and not plots:
        raise ValueError("--wide shapes a figure, so it needs --plot FILE")
    output.check_files(json, None)
    for path in plots or ():
        output.check_picture(path)
    taken = [path.resolve() for path in read]
    for path in filter(None, [json, *(plots or ())]):
        if path.resolve() in taken:
            raise ValueError(f"{path} is named twice, and would be overwritten")
        taken.append(path.resolve())


def _configs(
    sources: list[str], imports: list[Path] | None, context: int | None
) -> "dict[str, Config]":
    from flexattn_zoo.comparing.entrants import BASELINE, refuse_data

    configs: dict[str, Config] = {}
    for name in sources:
        source = name
        if not os.path.isfile(name) and (named := re.fullmatch(r"([^(=]+)=(.+)", name, re.S)):
            name, source = named[1].strip(), named[2].strip()
        config = inputs.config_of(source, imports, context)
        refuse_data(config)
        if name == source and name in {term.name for term in config.variants[0].terms()}:
            name = str(config.variants[0])  # a bare name stands for an example; say which
        if name in (*configs, BASELINE):
            raise ValueError(f"two rows are called {name}; drop one, or write NAME=VARIANT")
        configs[name] = config
    return configs


def _measure(job: "Run", json: Path | None) -> None:
    progress = output.progress()
    errors, task = progress.console, progress.add_task("", total=job.steps)
    last_line, begun = time.monotonic(), 0
    for row in job.rows:
        for note in row["notes"]:
            errors.print(f"Note: {row['name']}: {note}")

    def log(text: str) -> None:
        nonlocal last_line
        last_line = time.monotonic()
        errors.print(f"[{begun}/{job.steps}] {text}")

    def begin(text: str) -> None:
        nonlocal begun
        progress.update(task, description=text, completed=begun, refresh=True)
        begun += 1
        if not errors.is_terminal and time.monotonic() - last_line > QUIET_SECONDS:
            log(text)

    def keep(text: str) -> None:
        if json:
            job.results.save(json)
        log(text)

    with progress:
        job.measure(begin, keep)


def _report(found: summary.Summary, plots: list[Path] | None, wide: bool) -> None:
    console().print(f"{found.caption}\n")
    output.print_sheet(found.sheet())
    for path in plots or ():
        from flexattn_zoo import figures

        figures.save(found.figure(wide), path)


for command in (run, show):
    app.command()(friendly(command))  # type: ignore[arg-type]
