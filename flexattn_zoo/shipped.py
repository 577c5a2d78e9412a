"""The configs and benchmark suites that come with the package, in a checkout or in the wheel."""

import difflib
import os
from pathlib import Path
from typing import Literal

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
