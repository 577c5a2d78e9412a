"""Print and save a benchmark's results."""

import itertools
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from flexattn_zoo.bench import report
from flexattn_zoo.bench.case import one_of
from flexattn_zoo.bench.results import Results, check_writable
from flexattn_zoo.cli.common import console

Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Save the results.")]
Csv = Annotated[
    Path | None, typer.Option("--csv", metavar="FILE", help="Save the rows as a table.")
]


def check_files(json: Path | None, csv: Path | None) -> None:
    if json and csv and json.resolve() == csv.resolve():
        raise ValueError("--json and --csv name the same file")
    for path in filter(None, (json, csv)):
        check_writable(path)


def check_picture(path: Path) -> None:
    one_of("picture format", path.suffix.lower(), (".png", ".svg", ".pdf"))
    check_writable(path)


def progress() -> Progress:
    """A bar, if there is a terminal to show it."""
    errors = console(stderr=True)
    doing = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
    columns = (BarColumn(16), MofNCompleteColumn(), TimeElapsedColumn(), doing)
    # Redrawn only between measurements: a refreshing thread would disturb them.
    options = {"auto_refresh": False, "transient": True, "disable": not errors.is_terminal}
    return Progress(*columns, console=errors, **options)  # type: ignore[arg-type]


def save(results: Results, json: Path | None, csv: Path | None) -> None:
    if json and results.rows:
        results.save_json(json)
    if csv and results.rows:
        results.save_csv(csv)


def print_sheet(sheet: report.Sheet) -> None:
    table, out = Table(box=None, pad_edge=False), console()
    for heading in sheet.headings:
        table.add_column(heading, overflow="fold", no_wrap=heading == "contender")
    for line in sheet.lines:
        table.add_row(*line)
    out.print(table)
    out.print("\n".join(["", *sheet.notes, ""]) if sheet.notes else "")


def print_results(results: Results) -> None:
    unfinished = "" if results.complete else " (the sweep was not finished)"
    console().print(f"{report.describe(results.environment)}{unfinished}\n")
    sheet = report.rows_sheet(results.rows)
    columns = zip(sheet.headings, *sheet.lines, strict=True)
    if sum(2 + max(map(len, column)) for column in columns) <= console().width:
        print_sheet(sheet)
        return
    for name, rows in itertools.groupby(results.rows, lambda row: row["case"]):
        console().print(name, style="bold")
        print_sheet(report.rows_sheet(list(rows)))


def exit_on_faults(results: Results) -> None:
    if any(row["status"] in ("wrong", "failed") for row in results.rows):
        raise typer.Exit(1)
