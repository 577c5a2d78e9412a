"""Plan each microbatch as it leaves the data loader.

torchtitan shows an attention only the positions, and those on the GPU. Here all of the microbatch
is still on the host, and the GPU is busy with the step before.
"""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TrainingMicrobatch
from torchtitan.tools import utils

from .microbatch import DATA, Microbatch, Planner

_RIDER = "flexattn_zoo_microbatch"  # an attribute of the positions


def microbatch_of(positions: Tensor, planner: Planner) -> Microbatch:
    """Positions that come from another loader are fetched from the device."""
    found = getattr(positions, _RIDER, None)
    if found is not None and found.planner is planner:
        return found
    return Microbatch(planner, {"positions": positions}, positions.device.type)


def with_planning(loader: BaseDataLoader.Config, planner: Planner) -> BaseDataLoader.Config:
    """A subclass, since the trainer and the validator read and replace its fields."""

    class Config(type(loader)):  # type: ignore[misc]
        def build(self, **kwargs: Any) -> BaseDataLoader:
            return _Loader(super().build(**kwargs), planner)

    return Config(**{f.name: getattr(loader, f.name) for f in fields(loader) if f.init})


class _Loader(BaseDataLoader):
    def __init__(self, inner: BaseDataLoader, planner: Planner) -> None:
        self.inner, self.planner = inner, planner
        self.max_num_documents = inner.max_num_documents

    def __iter__(self) -> Iterator[TrainingMicrobatch]:
        return (_Planned(microbatch, self.planner) for microbatch in self.inner)

    def state_dict(self) -> dict[str, Any]:
        return self.inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.inner.load_state_dict(state_dict)

    def close(self) -> None:
        self.inner.close()


class _Planned(TrainingMicrobatch):
    def __init__(self, inner: TrainingMicrobatch, planner: Planner) -> None:
        self.inner = inner
        self.microbatch = Microbatch(planner, inner.as_input_dict(), utils.device_type)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def as_input_dict(self) -> dict[str, Any]:
        return self._for_model(self.inner.as_input_dict())

    def to_input_dict(self, device: torch.device | str, **options: Any) -> dict[str, Any]:
        return self._for_model(self.inner.to_input_dict(device, **options))

    def _for_model(self, inputs: dict[str, Any]) -> dict[str, Any]:
        positions = inputs["positions"].detach()  # the loader may hand its own out again
        setattr(positions, _RIDER, self.microbatch)
        return {name: x for name, x in inputs.items() if name != DATA} | {"positions": positions}
