"""The files that `compare --json` and the trainers' `--report` write."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from flexattn_zoo.bench.case import Row
from flexattn_zoo.storage import write

FORMAT_VERSION = 1
RUN_FORMAT = 1


@dataclass
class Comparison:
    """Within a format version, keys are only ever added.

    Each row has `name`, `variants` (the layers' cycle; none for the baseline, which is first),
    `status`, `untrained` and `notes`. One that is not "ok" has a `reason`. The others have `loss`
    (nats a token), `perplexity`, `cache_bytes` and, with a sample from each finished round,
    `prefill_tokens_per_second` and `decode_tokens_per_second`.
    """

    settings: dict[str, Any]
    environment: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    complete: bool = False

    def save(self, path: Path) -> None:
        content = {"format_version": FORMAT_VERSION, "kind": "pretrained"} | asdict(self)
        write(path, json.dumps(content, indent=1) + "\n")


def load(path: Path) -> Comparison | dict[str, Any]:
    """A comparison, or a training run."""
    try:
        content = json.loads(path.read_bytes())
        is_run = "format" in content
        version = content["format" if is_run else "format_version"]
        if version == (known := RUN_FORMAT if is_run else FORMAT_VERSION):
            if is_run:
                return content
            if content["kind"] != "pretrained":
                raise KeyError
            return Comparison(
                *(content[k] for k in ("settings", "environment", "rows", "complete"))
            )
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError(
            f"{path} is not a file that `compare --json` or a trainer's `--report` wrote"
        ) from None
    raise ValueError(f"{path} has format version {version!r}, and this flexattn-zoo reads {known}")
