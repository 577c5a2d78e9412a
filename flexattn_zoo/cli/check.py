"""`flexattn-zoo check`."""

import runpy
from pathlib import Path
from typing import Annotated, Any

import typer

from flexattn_zoo.cli import inputs
from flexattn_zoo.cli.common import Imports, Source, import_files


def check(
    source: Source,
    tokens: Annotated[
        str | None,
        typer.Option(
            "--tokens", "-n", metavar="N,N,...", help="The lengths; by default, 1 to 321."
        ),
    ] = None,
    forbid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="WHAT",
            help="Fail on future, documents or empty_rows, not just note it. May be repeated.",
        ),
    ] = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Compare only this backend. May be repeated."),
    ] = None,
    ranks: Annotated[int, typer.Option(min=1, help="Context-parallel ranks.")] = 2,
    documents: inputs.Documents = None,
    data: inputs.DataFile = None,
    batch: Annotated[int | None, typer.Option(min=1, help="Rows: the data's, or else 2.")] = None,
    heads: Annotated[int, typer.Option(min=1, help="Query heads.")] = 4,
    dtype: Annotated[
        str | None, typer.Option(help="By default, bfloat16 on a GPU and float32 elsewhere.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="By default, the GPU if there is one.")] = None,
    imports: Imports = None,
) -> None:
    """Compare every backend with float64, and look for leaks. Exits with 1 if anything fails.

    FILE.py:NAME checks that function instead, on the arguments in --data.
    """
    import flexattn_zoo as fz

    in_dtype = None if dtype is None else inputs.dtype_of(dtype)
    lengths = None if tokens is None else inputs.numbers("--tokens", tokens)
    longest = max(lengths or [0])
    given, cuts = inputs.tensors(data), inputs.boundaries(documents, longest)
    subjects: dict[Any, dict[str, Any]]
    if (function := source.rpartition(":"))[0].endswith(".py"):
        if not given:
            raise ValueError("a function needs its arguments by name; give them with --data FILE")
        import_files(imports)
        subjects = {_defined(*function[::2]): {"inputs": given, "cu_seqlens": cuts}}
    else:
        variants = inputs.config_of(source, imports, longest).variants
        inputs.refuse_unread(variants, cuts, given)
        subjects = {variant: inputs.read_by(variant, cuts, given) for variant in variants}
    all_ok = True
    for n, (subject, keywords) in enumerate(subjects.items()):
        report = fz.check(
            subject,
            lengths,
            **keywords,
            forbid=forbid or None,
            batch=batch,
            heads=heads,
            dtype=in_dtype,
            device=device,
            backends=backend or fz.backends.NAMES,
            ranks=ranks,
        )
        typer.echo(f"\n\n{report}" if n else report)
        all_ok &= report.ok
    if not all_ok:
        raise typer.Exit(1)


def _defined(file: str, name: str) -> Any:
    names = runpy.run_path(str(Path(file).expanduser()))
    if name not in names:
        raise ValueError(f"{file} defines no {name!r}")
    return names[name]
