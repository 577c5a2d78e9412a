"""Name the variant in a checkpoint, beside its tensors and their keys, and compare on loading."""

import ast
import contextlib
import inspect
import textwrap
import warnings
import zlib
from typing import Any

from flexattn_zoo.config import Config
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.registry import in_catalog

KEY = "flexattn_zoo_variants"
_STOCK = ["causal()"]


def described(config: Config) -> list[str]:
    select = ", ".join(str(selection or "none") for selection in config.select)
    return [*map(_described, config.variants), *([f"select {select}"] if select else [])]


def _described(variant: Variant) -> str:
    """With a checksum of the user's own functions, in which comments and spacing do not count."""
    code = ""
    for term in variant.terms():
        if not in_catalog(term.definition):
            with contextlib.suppress(OSError, TypeError, SyntaxError):  # no source of its own
                source = textwrap.dedent(inspect.getsource(term.definition.function))
                code += ast.unparse(ast.parse(source))
    return f"{variant} [code {zlib.crc32(code.encode()):08x}]" if code else str(variant)


def note(metadata: dict[str, Any], prefix: str, config: Config) -> None:
    """Trainers save the metadata that they give a model's `sharded_state_dict`, and give it back
    when they load.
    """
    stack, current = prefix.partition("layers.")[0], described(config)
    compare(metadata.setdefault(KEY, {}).setdefault(stack, current), current)


def compare(saved: list[str] | None, current: list[str] | None) -> None:
    if (saved or _STOCK) != (current or _STOCK):
        before, now = ("; ".join(x or ["none, so stock attention"]) for x in (saved, current))
        warnings.warn(
            f"\n{'*' * 80}\nTHIS RUN'S ATTENTION IS NOT THE CHECKPOINT'S.\n"
            f"  The checkpoint's variant: {before}\n  This run's variant:       {now}\n"
            f"If you meant to resume, stop and restore the attention config.\n{'*' * 80}",
            stacklevel=1,  # one place, so that Python shows it once
        )
