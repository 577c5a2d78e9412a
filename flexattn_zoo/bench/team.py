"""The processes that torchrun started, or this one alone."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

TIMEOUT = timedelta(minutes=5)  # for a rank whose peer failed inside an exchange


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None  # a gloo group, whose waiting keeps no GPU busy

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(self.control)

    def gather(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, self.control)
        return values


def launched_processes() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def choose_device(wanted: str | None) -> str:
    gpus, needed = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if wanted == "cuda" and gpus < needed:
        raise ValueError(f"the device cuda needs {needed} GPU(s), and torch sees {gpus}")
    return wanted or ("cuda" if gpus >= needed else "cpu")


@contextlib.contextmanager
def assemble(device_type: str) -> Iterator[Team]:
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    if launched_processes() == 1:
        yield Team(device)
        return
    dist.init_process_group("nccl" if device_type == "cuda" else "gloo", timeout=TIMEOUT)
    yield Team(device, dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
    dist.destroy_process_group()  # not after an error: it would wait for the other ranks
