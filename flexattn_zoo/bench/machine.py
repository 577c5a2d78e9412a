"""The hardware and versions that a result was measured on, and its memory."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import gc
import importlib.metadata
import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from flexattn_zoo import __version__

_PACKAGES = (
    *("triton", "transformer-engine", "megatron-core"),
    *("flash-attn", "flash-attn-4", "attn-gym"),
)


def _entry(file: str, key: str) -> str | None:
    try:
        found = re.search(rf"^{key}\s*:\s*(.+)$", Path(file).read_text(), re.MULTILINE)
    except OSError:
        return None
    return found and found[1]


def _bytes(file: str, key: str) -> int | None:
    text = _entry(file, key)
    return int(text.split()[0]) * 1024 if text else None


def environment(device: torch.device, processes: int, *packages: str) -> dict[str, Any]:
    cpu = _entry("/proc/cpuinfo", "model name") or platform.processor() or platform.machine()
    found = {
        "date": datetime.date.today().isoformat(),
        "device": device.type,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "cpu": cpu,
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "processes": processes,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "flexattn-zoo": __version__,
        "torch": str(torch.__version__),
    }
    if device.type == "cuda":
        found |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    for name in (*_PACKAGES, *packages):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def quiet_profiler() -> None:
    """Or it announces every start and stop."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free = _bytes("/proc/meminfo", "MemAvailable")
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())  # a container's
    except (OSError, ValueError):
        return free
    return min(free or limit, limit - (_bytes("/proc/self/status", "VmRSS") or 0))


def peak_bytes(action: Callable[[], Any], device: torch.device) -> int | None:
    """The most memory that `action` holds at once, above what was held before it.

    On a CPU that is the process's resident memory, which only Linux can measure this way.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        return torch.cuda.max_memory_allocated(device) - before
    try:
        ctypes.CDLL(None).malloc_trim(0)  # or freed pages would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        resident = _bytes("/proc/self/status", "VmRSS")
    except (OSError, AttributeError, TypeError):
        resident = None
    action()  # in any case: other ranks may be waiting in it
    peak = _bytes("/proc/self/status", "VmHWM")
    return None if resident is None or peak is None else max(peak - resident, 0)
