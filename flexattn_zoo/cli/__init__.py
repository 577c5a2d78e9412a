"""The `flexattn-zoo` command. Each command imports torch only once it runs."""

from typing import Annotated

import typer

from flexattn_zoo import __version__
from flexattn_zoo.cli import bench, compare
from flexattn_zoo.cli.check import check
from flexattn_zoo.cli.common import friendly
from flexattn_zoo.cli.explain import explain
from flexattn_zoo.cli.listing import list_variants
from flexattn_zoo.cli.show import show

__all__ = ["main"]

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"flexattn-zoo {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """List, draw, explain, check, benchmark and compare attention variants."""


app.command("list")(friendly(list_variants))
app.command("show")(friendly(show))
app.command("explain")(friendly(explain))
app.command("check")(friendly(check))
app.add_typer(bench.app, name="bench")
app.add_typer(compare.app, name="compare")


def main() -> None:
    app(prog_name="flexattn-zoo")
