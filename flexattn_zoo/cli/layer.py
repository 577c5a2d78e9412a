"""`flexattn-zoo bench layer`."""

import os
from typing import Annotated, Any

import typer

from flexattn_zoo.cli import output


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
    from flexattn_zoo.bench.layer import Settings, check, run

    output.check_files(json, csv)
    settings = Settings(tokens, hidden, heads, window, experts, repeats, compiler)
    check(settings)
    results = run(settings)
    if os.environ.get("RANK", "0") == "0":
        output.save(results, json, csv)
        output.print_results(results)
        output.exit_on_faults(results)
