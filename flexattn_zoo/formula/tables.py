"""The tensors that a formula reads, and their values in one call."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexattn_zoo import _torch

ALIGNMENT = 256  # bytes between uploaded tables, as between torch's own allocations
_UNSIGNED = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}


def widened(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which kernels hold such values."""
    if dtype.is_floating_point and dtype.itemsize < 4:
        return torch.float32
    return _UNSIGNED.get(dtype, dtype)


def is_trainable(tensor: Tensor) -> bool:
    return tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)


class Recipe(NamedTuple):
    """`function(*args)`, with each `Table` among the arguments replaced by its value."""

    function: Callable[..., Any]
    args: Sequence[Any]
    output: int | None = None  # which of several results
    detaches: bool = False


@dataclass(eq=False)
class Table:
    """A tensor, and what its leading dimensions count.

    A table is constant, or it is live: each call reads it anew, from the call's arguments, from a
    trained tensor, or by its recipe. Only a trained tensor's `value` is then more than a shape.
    """

    value: Tensor
    axes: tuple[str, ...] | None = None  # None: captured, so its meaning is unknown
    live: bool = False
    recipe: Recipe | None = None
    bounds: tuple[float, float] | None = None  # of a live table, where they are known
    is_saved: bool = False  # for backward in eager mode, being small and costly to compute
    is_number: bool = False  # the user gave a number, so `x += q` changes nothing of theirs
    _copies: dict[tuple[torch.device, torch.dtype], Tensor] = field(default_factory=dict)
    _dense: dict[torch.dtype, Table] = field(default_factory=dict)

    @staticmethod
    def slot(
        shape: Sequence[int], dtype: torch.dtype, recipe: Recipe | None = None, **more: Any
    ) -> Table:
        """A live table. Without a recipe, someone puts its value into the call's `Slots`."""
        return Table(torch.empty(shape, dtype=dtype, device="meta"), None, True, recipe, **more)

    def map(self, function: Callable[[Tensor], Tensor]) -> Table:
        """`function` of this table: now if it is constant, and in each call if it is live."""
        if not self.live:
            with torch.inference_mode(False):
                return Table(function(self.value))
        like = function(torch.empty_like(self.value, device="meta"))
        recipe = Recipe(function, (self,), detaches=function is torch.detach)
        return Table(like.detach(), self.axes, True, recipe, self.bounds)

    def dense(self, dtype: torch.dtype) -> Table:
        """As a kernel reads it."""
        if self.live:  # not kept here, where the cycle would hold a trained tensor's graph
            return self.map(functools.partial(_dense, self.value.shape, dtype))
        if self.value.dtype != dtype and dtype not in self._dense:
            self._dense[dtype] = self.map(lambda x: x.to(dtype))
        return self._dense.get(dtype, self)

    def own(self) -> None:
        """Go on with a copy of a constant, which whoever gave it cannot change."""
        with torch.inference_mode(False):
            self.value, self._copies = self.value.clone(), {}

    def at(self, device: torch.device) -> Tensor:
        """A constant's value on `device`, where it is sent without waiting if it is not there."""
        if (found := self._copies.get((device, self.value.dtype))) is not None:
            return found
        upload([self], device)
        return self.on(device, self.value.dtype)

    def on(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """A constant's value, copied once."""
        if (device, dtype) not in self._copies:
            # The copy may outlive these modes, and be trained with.
            with torch.inference_mode(False), _torch.outside_transforms():
                copy = self.value.detach().to(device, dtype, copy=self.value.is_inference())
                self._copies[device, dtype] = copy.contiguous()
        return self._copies[device, dtype]

    @property
    def trained(self) -> bool:
        """Whether it derives from a tensor that needs gradients, or could come to."""
        return self.live and any(is_trainable(source.value) for source in sources_of([self]))

    def has_gradient(self, sources: Collection[Table]) -> bool:
        """Whether one can flow from it to any of `sources`."""

        def passes(table: Table) -> bool:
            return table.value.is_floating_point() and not (table.recipe and table.recipe.detaches)

        return any(table in sources for table in lineage([self], passes))

    @functools.cached_property
    def extremes(self) -> tuple[float, float]:
        low, high = torch.aminmax(self.value.detach().to(widened(self.value.dtype)))
        return float(low), float(high)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.live:
            raise TypeError(
                "this plan captures a tensor that needs gradients, and a pickled copy would no "
                "longer train it; declare it with fz.param or pass it as data= at the call"
            )
        return Table, (self.value, self.axes)


def _dense(shape: torch.Size, dtype: torch.dtype, x: Tensor) -> Tensor:
    if x.shape != shape:  # a kernel would read past its end
        raise ValueError(
            f"a tensor that the variant reads had the shape {list(shape)} when it was planned, and "
            f"now has {list(x.shape)}; make a new plan"
        )
    return x.to(dtype).contiguous()


def _tables_in(args: Any) -> Iterator[Table]:
    for item in args:
        if isinstance(item, list | tuple):
            yield from _tables_in(item)
        elif isinstance(item, Table):
            yield item


def lineage(tables: Iterable[Table], follows: Callable[[Table], bool] = bool) -> list[Table]:
    """These tables, and all that their recipes read."""
    found: dict[Table, None] = {}
    pending = list(tables)[::-1]
    while pending:
        if (table := pending.pop()) not in found:
            found[table] = None
            pending += _tables_in(table.recipe.args) if table.recipe and follows(table) else ()
    return list(found)


def sources_of(tables: Iterable[Table]) -> list[Table]:
    """The live tables that the others derive from."""
    return [table for table in lineage(tables) if table.live and table.recipe is None]


class Slots(dict[Table, Tensor]):
    """The value of each table in one call. A recipe runs when its table is first read."""

    may_be_kept = True  # whether a kernel may hold memory from the call until its backward

    meanwhile: Callable[[], None] | None = None  # work that fills a slot, and can hide a transfer

    def __init__(self, device: torch.device, given: Mapping[Table, Tensor] | Any = ()) -> None:
        super().__init__(given)
        self.device = device

    def __missing__(self, table: Table) -> Tensor:
        if not table.live:
            return table.at(self.device)
        if table.recipe is None:
            value = table.value.to(self.device)
        else:
            function, args, output, _ = table.recipe
            value = function(*[self[x] if type(x) is Table else self._filled(x) for x in args])
            value = value if output is None else value[output]
        self[table] = value
        return value

    def catch_up(self) -> None:
        work, self.meanwhile = self.meanwhile, None
        if work is not None:
            work()

    def of(self, table: Table | None) -> Tensor | None:
        return None if table is None else self[table]

    def _filled(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [self._filled(x) for x in item]
        return self[item] if isinstance(item, Table) else item


def sent(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)` for a constant, which unlike that does not wait for a GPU."""
    return Table(x).at(device)


@torch.inference_mode(False)
def upload(tables: Iterable[Table], device: torch.device) -> None:
    """Send the constants among these and behind them to `device`, in one copy that never waits."""
    missing = [
        table
        for table in lineage(tables)
        if not table.live and table.value.is_cpu and table.value.numel()
        if device.type != "cpu" and (device, table.value.dtype) not in table._copies
    ]
    if not missing:
        return
    sizes = (-(-table.value.nbytes // ALIGNMENT) * ALIGNMENT for table in missing)
    *starts, total = itertools.accumulate(sizes, initial=0)

    def views(buffer: Tensor) -> Iterator[Tensor]:
        for start, like in zip(starts, (table.value for table in missing), strict=True):
            yield buffer[start : start + like.nbytes].view(like.dtype).view(like.shape)

    can_pin = device.type not in ("meta", "mps")
    staged = torch.empty(total, dtype=torch.uint8, device="cpu", pin_memory=can_pin)
    for table, view in zip(missing, views(staged), strict=True):
        view.copy_(table.value.detach())
    for table, view in zip(missing, views(staged.to(device, non_blocking=True)), strict=True):
        table._copies[device, view.dtype] = view
