"""The variants and the data that `show`, `explain` and `check` work on."""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from flexattn_zoo.cli.common import console, load

if TYPE_CHECKING:
    from flexattn_zoo.config import Config
    from flexattn_zoo.variants.algebra import Variant

Documents = Annotated[
    str | None,
    typer.Option(metavar="N,N,...", help="The lengths of the packed documents."),
]
DataFile = Annotated[
    Path | None,
    typer.Option(
        "--data",
        metavar="FILE",
        help="A dict of tensors, saved with torch.save: the data that the variant reads. The "
        "catalog's own data has samples.",
    ),
]
Heads = Annotated[
    int | None, typer.Option(min=1, help="The model's query heads: the config's, or else 8.")
]


def config_of(source: str, imports: Iterable[Path] | None) -> "Config":
    """As `load`, where a catalog entry's bare name stands for its example."""
    from flexattn_zoo.variants import catalog, registry

    return load(registry.find(source).example if source in catalog.__all__ else source, imports)


def numbers(option: str, text: str) -> list[int]:
    try:
        return [int(word) for word in text.split(",")]
    except ValueError:
        raise ValueError(f"{option} takes integers such as 300,500, got {text!r}") from None


def tensors(option: str, path: Path | None) -> dict[str, Any]:
    import torch

    if path is None:
        return {}
    try:
        found = torch.load(path.expanduser(), map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError):
        found = None
    if not isinstance(found, dict):
        raise ValueError(f"{option} takes a dict of tensors saved with torch.save; {path} is none")
    return found


def boundaries(documents: str | None, tokens: int | None) -> list[int] | None:
    if documents is None:
        return None
    cuts = [0]
    for length in numbers("--documents", documents):
        if length < 0:
            raise ValueError(f"--documents takes lengths, and {length} is negative")
        cuts.append(cuts[-1] + length)
    if tokens not in (None, cuts[-1]):
        raise ValueError(f"--documents adds up to {cuts[-1]:,} tokens, but there are {tokens:,}")
    return cuts


def refuse_unread(
    variants: "list[Variant]", cu_seqlens: list[int] | None, data: dict[str, Any]
) -> None:
    if cu_seqlens is not None and not any(variant.reads_documents for variant in variants):
        raise ValueError("--documents was given, but no variant reads them; use documents(...)")
    for name in sorted(set(data).difference(*(v.data_names() for v in variants)), key=str):
        raise ValueError(f"--data holds {name!r}, which no variant reads")


def keywords(
    variants: "Iterable[Variant]",
    tokens: int,
    batch: int,
    heads: int,
    cu_seqlens: list[int] | None,
    data: dict[str, Any],
) -> "dict[Variant, dict[str, Any]]":
    """Each distinct variant's `cu_seqlens` and `data`, with samples for what is missing."""
    from flexattn_zoo.plots.samples import missing_data

    variants, data = list(dict.fromkeys(variants)), dict(data)
    refuse_unread(variants, cu_seqlens, data)
    for variant in variants:
        given = {*data, *(["document_ids"] if cu_seqlens else [])}
        try:
            sampled = missing_data(variant, given, tokens, batch, heads)
        except ValueError as error:
            raise ValueError(f"{error}; give it with --data FILE") from None
        for name in sampled:
            option = "--documents" if name == "document_ids" else "--data"
            console(stderr=True).print(f"Using a sample of {name}; {option} gives your own.")
        data |= sampled
    return {
        variant: {
            "cu_seqlens": cu_seqlens if variant.reads_documents else None,
            "data": {name: x for name, x in data.items() if name in variant.data_names()},
        }
        for variant in variants
    }
