"""The configs and benchmark suites that come with the package, in a checkout or in the wheel."""

import difflib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from flexattn_zoo.config import Config

Kind = Literal["variants", "benchmarks"]

_PACKAGE = Path(__file__).resolve().parent
_NOUNS = {"variants": "config", "benchmarks": "suite"}


def folder(kind: Kind) -> Path:
    installed = _PACKAGE / "_shipped" / kind
    return installed if installed.is_dir() else _PACKAGE.parent / kind


def names(kind: Kind) -> list[str]:
    return sorted(path.stem for path in folder(kind).glob("*.yaml"))


def find(kind: Kind, name: str) -> Path:
    """The file at the path `name`, or else the shipped one of that name."""
    if os.path.isfile(own := os.path.expanduser(name)):
        return Path(own)
    stem, known = name.removeprefix(f"{kind}/").removesuffix(".yaml"), names(kind)
    if stem in known:
        return folder(kind) / f"{stem}.yaml"
    close = difflib.get_close_matches(stem, known, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"the shipped ones are {', '.join(known)}"
    raise ValueError(f"{name!r} is neither a file nor a shipped {_NOUNS[kind]}; {hint}")


def config(source: str) -> "Config":
    """The config of an expression, a config file or a shipped config's name."""
    from flexattn_zoo.config import load_config
    from flexattn_zoo.variants import registry

    if source.endswith(".py"):
        raise ValueError(
            f"{source} is a Python file: give it as --import {source}, with an expression that "
            "calls one of its variants"
        )
    is_file = os.path.isfile(source) or source in names("variants")
    if not is_file and ("(" in source or not source.strip() or source in registry.factories):
        return load_config(source)
    found = load_config(find("variants", source))
    found.refuse("select", host="this command, which has no model to learn a selection in,")
    return found
