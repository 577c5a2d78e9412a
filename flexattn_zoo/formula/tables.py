"""The tensors that a formula reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo._torch import tree_leaves, tree_map_only


def is_trainable(tensor: Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


@dataclass(eq=False)
class Table:
    """A tensor, what its leading dimensions count, and how to compute it again.

    A table is live if it needs gradients or derives from a tensor that does. A plan outlives
    optimizer steps, so it recomputes live tables from their sources at each call.
    """

    value: Tensor
    axes: tuple[str, ...] | None = None  # None: captured, so its meaning is unknown
    live: bool = False
    recipe: tuple[Callable[..., Any], Any, Any, int] | None = None  # f, args, kwargs, output
    _copies: dict[tuple[torch.device, torch.dtype], Tensor] = field(default_factory=dict)

    def on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """The value as a kernel reads it."""
        if self.value.requires_grad and torch.is_grad_enabled():
            return self.value.to(device, dtype).contiguous()
        if (device, dtype) not in self._copies:
            with torch.inference_mode(False):  # the copy may outlive that mode and be trained with
                copy = self.value.detach().to(device, dtype, copy=self.value.is_inference())
                self._copies[device, dtype] = copy.contiguous()
        return self._copies[device, dtype]

    @functools.cached_property
    def extremes(self) -> tuple[float, float]:
        low, high = torch.aminmax(self.value.detach())
        return float(low), float(high)

    @functools.cached_property
    def as_vector(self) -> Table:
        return Table(self.value.reshape(1))

    @property
    def detached(self) -> Table:
        """Follows this live table's value, but passes no gradient to it."""
        return Table(self.value.detach(), self.axes, True, (torch.detach, (self,), {}, 0))

    def sources(self) -> list[Tensor]:
        """The user's tensors that a live table derives from."""
        if self.recipe is None:
            return [self.value] if self.live else []
        inputs = (t for t in tree_leaves(self.recipe[1:3]) if isinstance(t, Table))
        return list({id(s): s for t in inputs for s in t.sources()}.values())

    def current(self, stand_ins: Mapping[int, Tensor]) -> Tensor:
        """The value now, tracked by autograd. `stand_ins` replaces sources, by their `id`."""
        if self.recipe is None:
            return stand_ins.get(id(self.value), self.value)
        function, args, kwargs, output = self.recipe
        args, kwargs = tree_map_only(Table, lambda t: t.current(stand_ins), (args, kwargs))
        return tree_leaves(function(*args, **kwargs))[output]

    def __reduce__(self) -> tuple[Any, ...]:
        if self.live:
            raise TypeError(
                "this plan captures a tensor that needs gradients, and a pickled copy would no "
                "longer train it; declare it with fz.param or pass it as data= at the call"
            )
        return Table, (self.value, self.axes)
