"""A training run as a file, which `flexattn-zoo compare show` sets beside others."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from flexattn_zoo import backends
from flexattn_zoo.config import Config


def prepare(path: Path | None) -> None:
    """Fail now rather than after training."""
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not path.exists()
        path.open("a").close()
        if is_new:
            path.unlink(missing_ok=True)  # another rank may have been first


def describe(attention: Config) -> str:
    """All of a config that changes what the model computes."""
    selectors: Iterable[Any] = attention.select
    words = [*map(str, attention.variants), *(f"select {x or 'none'}" for x in selectors)]
    return "; ".join(words) + " (may see the future)" * attention.allow_future


def finish(
    path: Path | None,
    attention: Config,
    seed: int,
    held_out_loss: float,
    steps: list[dict[str, float]],
    device: torch.device,
    settings: dict[str, Any],
) -> None:
    """`settings["data"]` names the held-out text. Runs with equal `settings` share a row."""
    variant = describe(attention)
    print(f"held-out loss {held_out_loss:.4f}  variant {variant}  seed {seed}", flush=True)
    if path:
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        for key in ("backend", "layout", "exchange", "compile", "overlap"):
            if (value := getattr(attention, key)) != getattr(Config, key):
                settings = settings | {key: str(value)}
        run = {"format": 1, "variant": variant, "seed": seed, "held_out_loss": held_out_loss}
        run |= {"settings": settings | {"hardware": hardware}}
        run |= {"backend": backends.last_used(), "steps": steps}
        path.write_text(json.dumps(run, indent=1))
