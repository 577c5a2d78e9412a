"""Every private or unstable torchtitan name that this package relies on, each with its reason."""

from importlib import metadata
from typing import Any

import torch

RELEASE, OLDEST_TORCH = "0.4.", "2.15"


def require_torchtitan() -> None:
    """Its releases change the plug-in point, and do not say which torch they need."""
    try:
        found = metadata.version("torchtitan")
    except metadata.PackageNotFoundError:
        found = None
    if not (found and found.startswith(RELEASE) and torch.__version__ >= f"{OLDEST_TORCH}.0.dev0"):
        raise ImportError(
            f"flexattn_zoo.titan needs torchtitan {RELEASE}x and torch {OLDEST_TORCH} or later, "
            f"and found {f'torchtitan {found}' if found else 'no torchtitan'} and torch "
            f"{torch.__version__}. Run: pip install 'flexattn-zoo[titan]' 'torch>={OLDEST_TORCH}'"
        )


def class_of(config: Any) -> type:
    """What a config builds. Its own type does not tell, since LoRA freezes by subclassing it."""
    return config._owner


def traces_whole_steps(config: Any) -> bool:
    """GraphTrainer is an experiment, and costly to import."""
    return any(kind.__name__ == "GraphTrainer" for kind in class_of(config).__mro__)
