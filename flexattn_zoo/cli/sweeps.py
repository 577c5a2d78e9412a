"""The options that say which cases to measure, for `bench run` and `bench tune`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flexattn_zoo import shipped
from flexattn_zoo.bench import case, suite
from flexattn_zoo.bench.data import read_data
from flexattn_zoo.cli.common import Imports, import_files

if TYPE_CHECKING:
    from flexattn_zoo.bench.sweep import Sweep

Texts = list[str] | None


def option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


def several(flag: str, metavar: str, choices: tuple[str, ...], text: str = "") -> Any:
    return option(flag, metavar, f"{text} Any of {', '.join(choices)}.".strip())


_SUITES = ", ".join(shipped.names("benchmarks"))
Variants = Annotated[
    Texts,
    typer.Argument(metavar="VARIANT", help="Expressions, config files or shipped configs' names."),
]
SuiteName = Annotated[str | None, option("--suite", "NAME", f"A suite file, or one of {_SUITES}.")]
Only = Annotated[Texts, option("--only", "CASE", "Just this case of the suite.")]
Tokens = Annotated[
    Texts, typer.Option("--tokens", "-n", metavar="N", help="The documents' length, or else 4096.")
]
Batch = Annotated[Texts, option("--batch", "N", "Rows in a batch. [default: 1]")]
Shape = Annotated[
    Texts, option("--shape", "H[/KV]xD[/DV]", "Heads and their size. [default: 8x64]")
]
Dtype = Annotated[Texts, several("--dtype", "NAME", case.DTYPES)]
Passes = Annotated[Texts, several("--passes", "NAME", case.PASSES)]
Data = Annotated[
    Texts,
    option("--data", "DATA", "NAME=integers:N, NAME=normal, or a file with a dict of tensors."),
]
Learned = Annotated[Texts, option("--learned", "NAME", "Data that needs gradients.")]
Repeats = Annotated[int | None, option("--repeats", "N", "[default: 5, or 20 on a GPU]")]


def split(values: Texts) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",")]


def _integers(flag: str, values: Texts) -> list[int]:
    try:
        return [int(text) for text in split(values)]
    except ValueError:
        raise ValueError(f"{flag} takes integers, such as 2048,8192, got {values}") from None


def _data(texts: Texts) -> dict[str, str] | None:
    """By name, how to draw it or the file that holds it."""
    data = {}
    for text in texts or ():
        if "=" in text and not os.path.isfile(text):
            name, _, law = text.partition("=")
            data[name] = law
        else:
            data |= dict.fromkeys(read_data(Path(text)), text)
    return data or None


def load(suite_name: str | None, **options: Any) -> suite.Suite:
    """The named suite, or an empty one, with the options that were given as its settings."""
    if not (suite_name or options["variants"]):
        raise ValueError("give a variant, such as 'causal()', or --suite NAME")
    options |= {name: _integers(f"--{name}", options[name]) for name in ("tokens", "batch")}
    options |= {name: split(options[name]) for name in ("shape", "dtype", "passes", "learned")}
    options["data"], documents = _data(options["data"]), options["documents"]
    is_open = documents and not (options["tokens"] or suite_name)
    if is_open and (lengths := case.listed_lengths(documents)):
        options["tokens"] = sum(lengths)
    chosen = suite.load(suite_name) if suite_name else suite.Suite("", ({},))
    return chosen.with_settings({k: v for k, v in options.items() if v not in (None, [])})


def prepare(chosen: suite.Suite, only: Texts, imports: Imports, documents: str | None) -> "Sweep":
    from flexattn_zoo.bench.sweep import Sweep

    import_files([*chosen.imports, *(imports or ())])
    sweep = Sweep(chosen, only or ())
    if documents and not any("documents" in row for row in sweep.planned):
        raise ValueError("--documents has no effect: wrap a variant in documents(...)")
    return sweep
