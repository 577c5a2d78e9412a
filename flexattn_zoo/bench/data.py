"""Read the tensors that a user saved, for every command that takes a file of them."""

from pathlib import Path
from typing import Any


def read_data(path: Path) -> dict[str, Any]:
    """A dict written by `torch.save`, on the CPU. Loading it runs no code."""
    import torch

    try:
        stream = path.expanduser().open("rb")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    with stream:
        try:
            found = torch.load(stream, map_location="cpu", weights_only=True)
        except Exception:  # torch raises many kinds for a file that is not its own
            found = None
    if not (isinstance(found, dict) and all(isinstance(name, str) for name in found)):
        raise ValueError(f"{path} must hold a dict of tensors by name, saved with torch.save")
    return {name: x.detach() if isinstance(x, torch.Tensor) else x for name, x in found.items()}
