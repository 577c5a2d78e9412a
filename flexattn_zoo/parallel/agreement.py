"""Make sure that the ranks are about to run the same thing, since otherwise they would hang."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from flexattn_zoo.formula.evaluate import Formula
from flexattn_zoo.formula.expr import Expr
from flexattn_zoo.parallel.collectives import Ranks
from flexattn_zoo.planning.mask import Mask

TOPICS = (
    "the variant",
    "the sequence length",
    "the document boundaries, or other data that the mask reads",
    "the layout",
    "the shapes or dtype of q, k and v, or whether they need gradients",
    "the exchange, or an option such as scale, dropout_p or dropout_seed",
    "the data or parameters given at the call",
)
VARIANT, LENGTH, MASK, LAYOUT, TENSORS, OPTIONS, INPUTS = TOPICS


def structure(root: Expr | None) -> int:
    return 0 if root is None else zlib.crc32(repr(Formula(root).steps).encode())


def contents(mask: Mask) -> int:
    def checksum() -> int:
        total = 0
        for tensor in Formula(mask.expr).tensors(torch.device("cpu")):
            total = zlib.crc32(tensor.numpy().tobytes(), total)
        return total

    return mask.memo("checksum", checksum)


def _device(ranks: Ranks) -> torch.device:
    """By the group's devices, not its name: one made without a backend is NCCL only on GPUs."""
    if ranks.size == 1 or "cpu:" in dist.get_backend_config(ranks.group):
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _share(ranks: Ranks, failed: bool, seed: int, claims: Mapping[str, Any]) -> list[list[int]]:
    """The message has one size whatever it says, so any two of them match up."""
    sums = [zlib.crc32(repr(claims.get(topic)).encode()) for topic in TOPICS]
    return ranks.all_gather(torch.tensor([[failed, seed, *sums]], device=_device(ranks))).tolist()


def report_failure(ranks: Ranks) -> None:
    """Take this rank's turn at `agree`, to tell the others that it has raised."""
    _share(ranks, True, 0, {})


class Disagreement(ValueError):
    """Raised on every rank at once."""


def agree(ranks: Ranks, claims: Mapping[str, Any], seed: int = 0) -> int:
    """Raise on every rank unless all make the same claims. Returns the first rank's seed."""
    failed, seeds, *columns = zip(*_share(ranks, False, seed, claims), strict=True)
    if any(failed):
        culprits = [rank for rank, flag in enumerate(failed) if flag]
        raise Disagreement(
            f"context-parallel attention failed on ranks {culprits}; see their error"
        )
    for topic, column in zip(TOPICS, columns, strict=True):
        if others := [rank for rank, claim in enumerate(column) if claim != column[0]]:
            raise Disagreement(
                f"ranks {others} disagree with rank 0 on {topic}. Every rank must make the same "
                f"plan and the same call; rank {ranks.rank} has {claims.get(topic)}"
            )
    return seeds[0]
