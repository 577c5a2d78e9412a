"""The layer benchmark's command. It loads torch only once it runs."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table


def _table(result: dict[str, Any]) -> Table:
    title = "One layer, forward and backward, on {name}".format(**result["hardware"])
    skipped = "; ".join(f"{name}: {reason}" for name, reason in result["skipped"].items())
    columns = ("", "ms", "speedup", "peak MiB", "of stock", "graphs", "error")
    table = Table(*columns, title=title, caption=skipped and f"Skipped. {skipped}")
    for row in result["results"]:
        table.add_row(
            row["name"],
            f"{row['median_seconds'] * 1e3:.1f}",
            f"{row['speedup']:.2f}x",
            f"{row['peak_bytes'] / 2**20:.1f}",
            f"{row['memory_ratio']:.2f}",
            str(row["graphs"] or "-"),
            f"{row['error']:.0e}",
        )
    return table


def _count(help: str, least: int = 1) -> Any:
    return typer.Option(help=help, min=least)


def layer(
    tokens: Annotated[int, _count("Tokens in the sequence.", 2)] = 4096,
    hidden: Annotated[int, _count("Hidden size.")] = 512,
    heads: Annotated[int, _count("Attention heads.")] = 8,
    window: Annotated[int, _count("Keys in the sliding window.")] = 512,
    experts: Annotated[int, _count("Experts in an MoE; 0 for one SwiGLU.", 0)] = 0,
    rounds: Annotated[int, _count("Timed steps of each contender.")] = 7,
    compiler: Annotated[str, typer.Option(help="torch.compile's backend.")] = "inductor",
    output: Annotated[
        Path | None, typer.Option("--json", help="Write the result here.", dir_okay=False)
    ] = None,
) -> None:
    """Step time, peak memory and graph count of one Megatron layer, eager and compiled."""
    from .layer import Settings, check, run

    settings = Settings(tokens, hidden, heads, window, experts, rounds, compiler)
    try:
        if output and not output.parent.is_dir():
            raise ValueError(f"the folder {output.parent} does not exist")
        check(settings)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    result = run(settings)
    if os.environ.get("RANK", "0") == "0":
        Console().print(_table(result))
        if output:
            output.write_text(json.dumps(result, indent=2) + "\n")
