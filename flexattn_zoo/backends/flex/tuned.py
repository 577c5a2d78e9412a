"""The file of kernel settings that `flexattn-zoo bench tune` has measured."""

from __future__ import annotations

import functools
import json
import math
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from flexattn_zoo.backends.flex.promises import CONTIGUOUS, SAFE_ROWS
from flexattn_zoo.storage import cache_folder, write

FORMAT_VERSION = 1
FILE_NAME = "tuning.json"
REACH = 2  # an entry serves lengths within this factor of its own

Settings = dict[str, int]  # flex_attention's kernel options

# The only options that a file may set: others, such as IS_DIVISIBLE, can change results.
SIZES = {
    "forward": ("BLOCK_M", "BLOCK_N", "num_warps", "num_stages"),
    "backward": ("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2", "num_warps", "num_stages"),
}
TMA = "USE_TMA"
SWITCHES = {"forward": (TMA, CONTIGUOUS, SAFE_ROWS), "backward": (TMA, CONTIGUOUS)}


@dataclass(frozen=True)
class Call:
    """`key` tells which kernel runs, and the rest how much work it has."""

    key: dict[str, str]
    q_len: int
    kv_len: int
    tiles_per_row: float


@dataclass(frozen=True)
class Entry:
    call: Call
    settings: Settings  # empty if nothing beat torch's defaults
    variant: str
    ms: float
    default_ms: float

    def is_valid(self) -> bool:
        call, name = self.call, self.call.key["pass"]
        kinds = dict.fromkeys(SIZES[name], int) | dict.fromkeys(SWITCHES[name], bool)
        are_known = all(type(x) is kinds.get(n) for n, x in self.settings.items())
        return are_known and min(call.q_len, call.kv_len) > 0 and call.tiles_per_row >= 0


def path() -> Path:
    return cache_folder() / FILE_NAME


def read(file: Path) -> list[Entry]:
    try:
        content = json.loads(file.read_bytes())
        version = content["format_version"]
        if version == FORMAT_VERSION:
            entries = [Entry(**e | {"call": Call(**e["call"])}) for e in content["entries"]]
            if all(entry.is_valid() for entry in entries):
                return entries
            raise KeyError
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise ValueError(f"cannot read the tuning file {file}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError(f"the tuning file {file} is damaged; mend or delete it") from None
    raise ValueError(
        f"the tuning file {file} has format version {version!r}, and this flexattn-zoo reads "
        f"{FORMAT_VERSION}; upgrade it, or set XDG_CACHE_HOME to another folder"
    )


def store(new: Sequence[Entry]) -> None:
    """Add entries, replacing those for the same calls. The file changes whole or not at all."""
    file, calls = path().resolve(), [entry.call for entry in new]
    entries = [*(entry for entry in read(file) if entry.call not in calls), *new]
    content = {"format_version": FORMAT_VERSION, "entries": [*map(asdict, entries)]}
    file.parent.mkdir(parents=True, exist_ok=True)
    write(file, json.dumps(content, indent=1) + "\n")
    loaded.cache_clear()


@functools.cache
def loaded() -> list[Entry]:
    """Read once, so that tuning elsewhere does not change a running job's kernels."""
    try:
        return read(path())
    except RuntimeError:  # there is no home folder
        return []
    except ValueError as error:
        warnings.warn(f"{error}. Until then flex uses torch's default settings", stacklevel=1)
        return []


def settings_for(call: Call) -> Settings:
    """Those of the nearest entry for the same kernel, if one is in reach."""

    def stretch(other: Call) -> float:
        pairs = (call.q_len, other.q_len), (call.kv_len, other.kv_len)
        return max(max(pair) / min(pair) for pair in pairs)

    def distance(entry: Entry) -> float:
        work = (1 + call.tiles_per_row) / (1 + entry.call.tiles_per_row)
        return math.log(stretch(entry.call)) + abs(math.log(work))

    near = [e for e in loaded() if e.call.key == call.key and stretch(e.call) <= REACH]
    return min(near, key=distance).settings if near else {}
