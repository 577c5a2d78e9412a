"""`flexattn-zoo list`."""

import inspect
from typing import Annotated, Any

import typer
from rich.table import Table

from flexattn_zoo import shipped
from flexattn_zoo.cli.common import Imports, console, import_files


def list_variants(
    word: Annotated[
        str | None,
        typer.Argument(help="Show only variants that mention this word, with their whole text."),
    ] = None,
    imports: Imports = None,
) -> None:
    """List the catalog, each variant with an example, and the shipped configs."""
    from flexattn_zoo.variants import catalog, registry  # noqa: F401 (importing registers)

    import_files(imports)
    table = Table(box=None, pad_edge=False, leading=1 if word else 0)
    for heading in ("variant", "example", "meaning"):
        table.add_column(heading, overflow="fold")
    for name, factory in sorted(registry.factories.items()):
        text = inspect.cleandoc(factory.__doc__ or "")
        if word and word.lower() not in f"{name} {text}".lower():
            continue
        paragraphs = [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]
        meaning = "\n".join(paragraphs) if word else paragraphs[0]
        table.add_row(name, factory.example or _signature(name, factory), meaning)
    if word and not table.row_count:
        hint = registry.suggestion(word, registry.factories)
        raise ValueError(f"no variant mentions {word!r}{hint}")
    console().print(table)
    if not word:
        console().print(f"\nConfigs, usable by name: {', '.join(shipped.names('variants'))}")


def _signature(name: str, factory: Any) -> str:
    return f"{name}({', '.join(inspect.signature(factory).parameters)})"
