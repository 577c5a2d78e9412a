"""One thing to measure, and the short texts that describe its inputs."""

from __future__ import annotations

import difflib
import itertools
import math
import random
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Row = dict[str, Any]

LARGEST = 1 << 26
BACKENDS = (
    *("auto", "flex", "flex_flash", "tiled", "sdpa", "te", "reference", "lists"),
    *("fa2", "fa3", "fa4", "cudnn"),
)
PEERS = (
    "sdpa-default",
    "sdpa-cudnn",
    "sdpa-flash",
    "sdpa-dense",
    "varlen",
    "te-fused",
    "stock-flex",
    "stock-flex-tuned",
)
LAYOUTS = ("balanced", "zigzag", "contiguous")
ROW_ZIGZAG = "megatron-row"  # zigzag over the whole row; `zigzag` is Megatron's per document
RANK_LAYOUTS = (*LAYOUTS, ROW_ZIGZAG)
EXCHANGES = ("needed", "all_gather", "heads")
BALANCERS = ("torch-head-tail", "torch-per-document", "torch-ptrr")
PLANNERS = ("plan", "plan+block_mask", "create_block_mask")
CALLS = tuple(way + more for way in ("plan", "no-plan") for more in ("", "+scale", "+dropout"))
DTYPES = ("float32", "bfloat16", "float16")
PASSES = ("train", "forward", "step")

CONTENDERS = {
    "attention": (*BACKENDS, *PEERS, *(f"{a}/{b}" for a in RANK_LAYOUTS for b in EXCHANGES)),
    "planner": PLANNERS,
    "layouts": (*LAYOUTS, *BALANCERS),
    "host": ("stock-flex", *CALLS, "parallel", "parallel.plan"),
    "tasks": (*BACKENDS, "sdpa-default", "dense-mask"),
}
LAYER = "layer"  # the one kind of benchmark that is a command rather than a suite file
# What tells a row from the others of its suite, and what else describes its inputs.
IDENTITY = ("case", "tokens", "batch", "shape", "dtype", "passes", "ranks", "contender")
INPUTS = ("variant", "documents", "fresh", "data", "learned", "packs", "experts", "compiler")
FIGURES = (
    *(f"{name}_ms" for name in ("compile", "plan", "forward", "backward", "total", "step")),
    *("wall_ms", "peak_tflops", "peak_share"),
    *("predicted_ms", "predicted_ratio", "link_gb_s"),
    "cache_mb",
    *("host_ms", "waits", "skipped_launches"),
    *("tflops", "forward_tflops", "backward_tflops", "matmul_tflops", "share", "pairs"),
    *("peak_mb", "error", "graphs", "imbalance", "worst_imbalance", "traffic", "worst_plan_ms"),
)


def one_of(what: str, value: Any, known: Collection[str]) -> str:
    if isinstance(value, str) and value in known:
        return value
    close = difflib.get_close_matches(str(value).lower(), known, n=1)
    hint = f"did you mean {close[0]!r}? " if close else ""
    raise ValueError(f"unknown {what} {value!r}; {hint}The choices are {', '.join(known)}.")


def positive(what: str, value: Any) -> int:
    if type(value) is not int or not 1 <= value <= LARGEST:
        raise ValueError(f"{what} must be an integer from 1 to {LARGEST:,}, got {value!r}")
    return value


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    v_dim: int

    @staticmethod
    def parse(text: Any) -> Shape:
        size = r"([1-9]\d*)(?:/([1-9]\d*))?"
        if not (found := re.fullmatch(f"{size}x{size}", str(text))):
            raise ValueError(
                "a shape is HEADS[/KV_HEADS]xSIZE[/V_SIZE], such as 8x64, 32/8x128 or "
                f"128x192/128, got {text!r}"
            )
        heads, kv_heads, dim, v_dim = found.groups()
        if int(heads) % int(kv_heads or heads):
            raise ValueError(f"in the shape {text}, {kv_heads} must divide the {heads} heads")
        return Shape(int(heads), int(kv_heads or heads), int(dim), int(v_dim or dim))

    def __str__(self) -> str:
        heads = f"{self.heads}" + f"/{self.kv_heads}" * (self.kv_heads != self.heads)
        return f"{heads}x{self.dim}" + f"/{self.v_dim}" * (self.v_dim != self.dim)


def listed_lengths(spec: str) -> list[int]:
    """The lengths in a text such as `300,700`; none if it is a law to draw them from."""
    words = [word.strip() for word in spec.split(",")]
    lengths = [int(word) for word in words] if all(map(str.isdecimal, words)) else []
    return lengths if any(lengths) else []


def document_lengths(spec: str, tokens: int, seed: int) -> list[int]:
    """Lengths that sum to `tokens`: listed ones repeat, and the last document is cut short."""
    if listed := listed_lengths(spec):
        return listed if sum(listed) == tokens else _cut(itertools.cycle(listed), tokens)
    rng, (law, *texts) = random.Random(seed), spec.split(":")
    try:
        numbers = [float(text) for text in texts]
    except ValueError:
        numbers = []
    is_uniform = law == "uniform" and len(numbers) == 2 and 1 <= numbers[0] <= numbers[1]
    is_lognormal = law == "lognormal" and len(numbers) == 3 and numbers[1] <= 10
    if not ((is_uniform or is_lognormal) and all(0 < n < math.inf for n in numbers)):
        raise ValueError(
            "documents are lengths such as 300,700, uniform:SHORTEST:LONGEST or "
            f"lognormal:MEDIAN:SIGMA:LONGEST, got {spec!r}"
        )

    def draw() -> float:
        if is_uniform:
            return rng.uniform(*numbers)
        return min(rng.lognormvariate(math.log(numbers[0]), numbers[1]), numbers[2])

    return _cut((max(round(draw()), 1) for _ in itertools.count()), tokens)


def _cut(endless: Iterator[int], tokens: int) -> list[int]:
    lengths = []
    while tokens:
        lengths.append(min(next(endless), tokens))
        tokens -= lengths[-1]
    return lengths


@dataclass(frozen=True)
class Case:
    kind: str
    name: str
    variant: str
    contenders: tuple[str, ...]
    tokens: int = 4096
    batch: int = 1
    shape: str = "8x64"
    dtype: str = "float32"
    passes: str = "train"
    ranks: int = 1
    documents: str = "uniform:500:1100"
    packed: bool = False  # whether the variant reads them; known once it has been parsed
    packs: int = 1  # how many draws of the documents a layout is judged on
    fresh: bool = False  # also time whole steps, each on new documents
    data: Mapping[str, str] = field(default_factory=dict)
    learned: tuple[str, ...] = ()  # data that needs gradients
    memory: bool = True
    repeats: int = 5
    known_as: str | None = None  # the same variant in the catalog's words, which peers need

    def row(self, contender: str) -> Row:
        """The contender's row, before anything is measured."""
        row: Row = {"case": self.name, "contender": contender, "status": "ok"}
        row |= {"variant": self.variant, "tokens": self.tokens}
        if self.packed:
            row["documents"] = self.documents
        if self.data:
            row["data"] = " ".join(f"{name}={spec}" for name, spec in self.data.items())
        if self.learned:
            row["learned"] = " ".join(self.learned)
        if self.kind == "layouts":
            return row | {"ranks": self.ranks, "packs": self.packs}
        if self.kind != "planner":
            row |= {"batch": self.batch, "shape": self.shape, "dtype": self.dtype}
            row |= {"passes": self.passes, "fresh": self.fresh or self.passes == "step"}
            row["ranks"] = self.ranks if "/" in contender or "parallel" in contender else 1
        return row


class Skip(Exception):
    """The contender cannot run this case; the message says why."""


class Wrong(Exception):
    """The contender ran, and its result is not the right one."""
