"""Count tiles' visible pairs with compiled code, for masks that defeat the interval rules."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.formula.evaluate import Step, index, run
from flexattn_zoo.planning.tiles import TILE

COMPILE_AFTER_SECONDS = 4.0


class Counter:
    """It compiles once the time spent on its formula without it would have paid for that."""

    def __init__(self, steps: tuple[Step, ...]) -> None:
        self.steps, self.seconds_without, self.failed = steps, 0.0, False

    @property
    def is_worthwhile(self) -> bool:
        return self.seconds_without >= COMPILE_AFTER_SECONDS and not self.failed

    def __call__(self, tables: list[Tensor], sides: list[Tensor]) -> Tensor | None:
        """None if it cannot be compiled, say for want of a C++ compiler."""
        try:
            return self._kernel(*(_torch.vary(t, range(t.ndim)) for t in tables), *sides)
        except _torch.compile_errors():
            self.failed = True
            return None

    @functools.cached_property
    def _kernel(self) -> Callable[..., Tensor]:
        tables = sum(step.op == "table" for step in self.steps)

        def count(*tensors: Tensor) -> Tensor:
            sides = {f"side{i}": t for i, t in enumerate(tensors[tables:])}
            visible = run(self.steps, tensors[:tables], sides, index)
            return visible.expand(-1, TILE, TILE).sum((1, 2), dtype=torch.int32)

        return _torch.compile_apart(count, self.steps)


counter_for = functools.lru_cache(maxsize=64)(Counter)
