"""What the commands share: reading variants, printing, and reporting bad input."""

import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, ParamSpec

import typer
from rich.console import Console
from typer.core import TyperGroup

Arguments = ParamSpec("Arguments")

Imports = Annotated[
    list[Path] | None,
    typer.Option(
        "--import",
        metavar="FILE",
        help="A Python file that defines variants of your own. May be repeated.",
    ),
]
Source = Annotated[
    str,
    typer.Argument(
        metavar="VARIANT",
        help="An expression such as 'sliding_window(512) & alibi()', a config file, or the name "
        "of a shipped config.",
    ),
]


class RunByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        is_named = bool(args) and args[0] in self.commands
        return super().parse_args(ctx, args if is_named else ["run", *(args or ["--help"])])


def console(stderr: bool = False) -> Console:
    """Prints text as it is: `[b, q]` and `:x:` in a user's words are not markup."""
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    # A pipe has no width, and rich's guess of 80 would fold the tables.
    width = None if is_terminal or "COLUMNS" in os.environ else 200
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def friendly(command: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """End `command` on bad input with the message alone and exit code 2."""

    @functools.wraps(command)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        try:
            command(*args, **kwargs)
        except BrokenPipeError:
            raise  # `| head` is no error, and typer ends quietly on it
        except (ValueError, TypeError, IndexError, OSError) as error:
            if os.environ.get("FLEXATTN_ZOO_TRACEBACK"):
                raise
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(2) from None

    return guarded


def import_files(paths: Iterable[Path] | None) -> None:
    """Run the user's variant files, each once, even if a config names it too."""
    from flexattn_zoo.config import load_config

    for given in paths or ():
        path = given.expanduser().resolve()
        if path.suffix != ".py" or not path.is_file():
            raise ValueError(f"--import takes a Python file, and {str(given)!r} is not one")
        try:
            load_config({"imports": [path], "variant": "full()"})
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
            place = f"{given}{lines[-1] if lines else ''}"
            raise ValueError(f"{place}: {type(error).__name__}: {error}") from error
