"""A run's rows with what they were measured on, as JSON and CSV files.

A row's fields, beside those that describe its case:

status, reason: "ok", "skipped", "wrong" or "failed", and why.
backend, kernel: The backend that ran, and the kernel that the profiler saw in the forward pass: on
    a GPU the one that took most time, and on a CPU the first.
tuned: For flex, whether a pass ran with tuned settings.
forward_ms, backward_ms, total_ms: Medians, with the plan reused as a model's layers reuse it. Each
    has its `_samples_ms`, and a `_spread_ms`, their interquartile range.
wall_ms: On a GPU, both passes by the wall clock from an idle device, so with the host's time.
host_ms: On a GPU, from an idle device until the call returns; without one, the process's CPU time.
waits: Those in one warm call that `torch.cuda.set_sync_debug_mode` reports, which is not all.
skipped_launches: Triton launches in one warm call without a GPU. A pass with none is wrong.
timed_at: When the timing ended, in UTC; the same in rows that took turns.
plan_ms: `fz.plan` from an empty cache, or the peer's mask building, by the wall clock.
step_ms: Planning and both passes on new documents, by the wall clock. Only this includes the tables
    that a backend derives on a plan's first use.
compile_ms, graphs: The first step less a steady one, and the graphs that it compiled. Inductor's
    disk cache, or an earlier row with the same kernel, shortens it.
recompiles: Graphs compiled while being timed. No target is read against a row that has any.
pairs, tflops: Visible pairs over all rows and heads; 4 x pairs x head size operations forward, and
    10 x backward. `forward_tflops` and `backward_tflops` give them apart.
peak_tflops, peak_share: On a CPU with a C++ compiler, the rate of float32 multiply-adds that stay
    in registers, with our kernel's threads, vectors and flags, timed right after each step; and the
    median of each step's rate over that. A peer that uses bfloat16 units can exceed it.
matmul_tflops, share: The same for torch's matrix product in the row's dtype, which is no limit: on
    AMD's processors it leaves part of the rate unused.
cache_mb: The keys and values that a model holds after its last generated token.
peak_mb: A step's peak above its inputs and its plan, gradients included: allocated memory on a GPU
    and for a layer, and otherwise resident memory, on Linux.
error: The output's largest difference from float64. For a layer, a whole step or a task, the
    largest relative difference from its baseline.
predicted_ms, predicted_ratio, link_gb_s: On several ranks, the cost model's time, that over the
    measured one, and the bandwidth that it was given.
"""

from __future__ import annotations

import csv
import io
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from flexattn_zoo.bench.case import CONTENDERS, LAYER, Row
from flexattn_zoo.storage import write

FORMAT_VERSION = 1


@dataclass
class Results:
    suite: str
    kind: str
    environment: dict[str, Any]
    rows: list[Row] = field(default_factory=list)
    complete: bool = False

    @staticmethod
    def load(path: Path) -> Results:
        try:
            content = json.loads(path.read_bytes())
            version = content.pop("format_version")
            if version == FORMAT_VERSION:
                results = Results(**content)
                required = {"case", "contender", "status", "tokens"}
                is_known = results.kind in (*CONTENDERS, LAYER)
                if is_known and all(required <= row.keys() for row in results.rows):
                    return results
                raise KeyError
        except OSError as error:
            raise ValueError(f"cannot read {path}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise ValueError(f"{path} is not a file that `bench --json` wrote") from None
        raise ValueError(
            f"{path} has format version {version!r}, and this flexattn-zoo reads {FORMAT_VERSION}"
        )

    def add(self, row: Row) -> None:
        self.rows.append({key: _rounded(value) for key, value in row.items()})

    def save_json(self, path: Path) -> None:
        write(path, json.dumps({"format_version": FORMAT_VERSION} | asdict(self), indent=1) + "\n")

    def save_csv(self, path: Path) -> None:
        """Every line carries the environment, so that files can be joined."""
        about = {"format_version": FORMAT_VERSION, "suite": self.suite} | self.environment
        columns = list(dict.fromkeys(key for row in (*self.rows, about) for key in row))
        text = io.StringIO()
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows({k: _cell(v) for k, v in (about | row).items()} for row in self.rows)
        write(path, text.getvalue())


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _cell(value: Any) -> Any:
    if not isinstance(value, list | str):
        return value
    text = value if isinstance(value, str) else " ".join(map(str, value))
    text = "\n".join(text.splitlines())  # the writer leaves a lone carriage return unquoted
    # Spreadsheets run text that starts like a formula.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def check_writable(path: Path) -> None:
    """Fail now rather than after the sweep."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder; name a file")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"cannot write {path}: permission denied")
