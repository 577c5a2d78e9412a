"""A user's function or module with its example inputs, and what it gives for each token."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flexattn_zoo import _torch
from flexattn_zoo.checking.comparing import FLOAT64_FLOOR, FLOOR
from flexattn_zoo.planning.documents import Boundaries, integers
from flexattn_zoo.sparse import Chosen, Pooled, recording
from flexattn_zoo.variants.algebra import DOCUMENT_IDS

CUTS, IDS = "cu_seqlens", f"data[{DOCUMENT_IDS!r}]"
ROUNDINGS = 16  # that a whole layer may be off by, in 16 bits


def _mapped(function: Callable[[str, Any], Any], name: str, value: Any) -> Any:
    if isinstance(value, Pooled | Chosen):
        raise TypeError(
            f"{name} is {type(value).__name__} already, so check cannot change its tokens; pool "
            "and choose inside the function"
        )
    if isinstance(value, Mapping):
        return {key: _mapped(function, f"{name}[{key!r}]", x) for key, x in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, f"{name}[{n}]", x) for n, x in enumerate(value))
    return function(name, value) if isinstance(value, Tensor) else value


class Run(NamedTuple):
    outputs: dict[str, Tensor]
    chosen: dict[str, Any]  # what each top_k returned
    is_random: bool
    eps: float  # of the narrowest dtype that it is seen to use

    def allowed(self, x: Tensor) -> float:
        """The largest difference from `x` that is put down to rounding."""
        if not x.is_floating_point() or not x.numel():
            return 0
        floor = FLOAT64_FLOOR if self.eps < torch.finfo(torch.float32).eps else FLOOR
        return float(x.nan_to_num(0, 0, 0).abs().max()) * max(floor, ROUNDINGS * self.eps)


@dataclass(frozen=True)
class Layer:
    function: Callable[..., Any]
    arguments: dict[str, Any]
    positional: int  # how many of them come first
    tokens: int = 0

    @staticmethod
    def of(function: Any, inputs: Any, keywords: dict[str, Any]) -> Layer:
        if not callable(function):
            raise TypeError(f"inputs are for a function or a module, but got {function!r}")
        if not isinstance(inputs, Tensor | list | tuple | Mapping):
            raise TypeError(
                f"inputs must be a tuple or a dict of the arguments, got {type(inputs).__name__}"
            )
        values = (
            [] if isinstance(inputs, Mapping) else [inputs] if torch.is_tensor(inputs) else inputs
        )
        known = _signature(function).parameters.values()
        names = [p.name for p in known if p.kind <= p.POSITIONAL_OR_KEYWORD]
        names += [f"inputs[{n}]" for n in range(len(names), len(values))]
        given = inputs if isinstance(inputs, Mapping) else dict(zip(names, values, strict=False))
        for name in given.keys() & keywords.keys():
            raise ValueError(f"{name} is among the inputs too; give it once")
        layer = Layer(function, {**given, **keywords}, len(values))
        layer = layer.mapped(lambda _, x: x if isinstance(x, nn.Parameter) else x.detach())
        first = next(iter(layer.tensors.values()), None)
        if first is None or first.ndim < 2 or not first.numel():
            raise ValueError(
                "the first tensor of inputs must hold the tokens, as [batch, heads, tokens, dim] "
                "and [batch, tokens, dim] do"
            )
        has_features = first.is_floating_point()
        layer = replace(layer, tokens=max(first.shape[:-1] if has_features else first.shape))
        varying = (layer.tensors[name].diff(dim=dim).any() for name, dim in layer.dims.items())
        if not any(varying):
            raise ValueError("no leak can show, since all the tokens are alike; give random inputs")
        return layer

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        self.mapped(found.setdefault)
        return found

    @cached_property
    def dims(self) -> dict[str, int]:
        """Where the tokens lie in each input that has them."""
        found = {
            name: self.token_dim(x)
            for name, x in self.tensors.items()
            if not (isinstance(x, nn.Parameter) or name in (CUTS, IDS) or name[:7] == "params[")
        }
        return {name: dim for name, dim in found.items() if dim is not None}

    def token_dim(self, x: Tensor) -> int | None:
        """Features may number as many by chance, so the last one counts only after the batch."""
        batch = len(next(iter(self.tensors.values())))
        may_be_last = not x.is_floating_point() or (x.ndim > 1 and len(x) == batch)
        sizes = list(x.shape if may_be_last else x.shape[:-1])
        return sizes.index(self.tokens) if self.tokens in sizes else None

    @property
    def documents(self) -> Tensor | None:
        """`[batch or 1, tokens]` numbers, with -1 for padding."""
        if self.arguments.get(CUTS) is not None:
            return Boundaries.from_cu_seqlens(self.arguments[CUTS], self.tokens).number
        ids = self.tensors.get(IDS)
        return None if ids is None else Boundaries.from_ids(ids, self.tokens).number

    def takes(self, keyword: str) -> bool:
        known = _signature(self.function).parameters
        return keyword in known or any(p.kind == p.VAR_KEYWORD for p in known.values())

    def given(self, **keywords: Any) -> Layer:
        return replace(self, arguments=self.arguments | keywords)

    def mapped(self, function: Callable[[str, Tensor], Tensor]) -> Layer:
        return self.given(**{n: _mapped(function, n, x) for n, x in self.arguments.items()})

    def in_float64(self) -> Layer:
        is_module = isinstance(self.function, nn.Module)
        function = copy.deepcopy(self.function).double() if is_module else self.function  # type: ignore[attr-defined]

        def wide(_: str, x: Tensor) -> Tensor:
            y = x.double() if x.is_floating_point() else x
            return nn.Parameter(y, False) if isinstance(x, nn.Parameter) else y

        return replace(self.mapped(wide), function=function)

    def until(self, stop: int) -> Layer:
        """With the first tokens alone."""
        dims = self.dims | {IDS: 1}
        layer = self.mapped(lambda name, x: x.narrow(dims[name], 0, stop) if name in dims else x)
        if (cuts := self.arguments.get(CUTS)) is not None:
            kept = integers(CUTS, cuts).clamp(max=stop).unique()
            layer = layer.given(
                cu_seqlens=kept.to(cuts) if torch.is_tensor(cuts) else kept.tolist()
            )
        return replace(layer, tokens=stop)

    def with_others_at(self, positions: Tensor, only: str | None = None) -> Layer:
        """Other tokens' values are valid ones. Signed ones also grow, so as to win a maximum."""
        generator = torch.Generator().manual_seed(0)
        donors = (
            positions
            + torch.randint(1, self.tokens, (self.tokens,), generator=generator)[positions]
        ) % self.tokens

        def changed(name: str, x: Tensor) -> Tensor:
            if name not in self.dims or only not in (None, name):
                return x
            others = x.index_select(self.dims[name], donors.to(x.device))
            is_signed = x.is_floating_point() and (x < 0).any() and (x > 0).any()
            return x.index_copy(
                self.dims[name], positions.to(x.device), 4 * others if is_signed else others
            )

        return self.mapped(changed)

    def run(self) -> Run:
        """With the same random numbers each time, as under activation checkpointing."""
        own = self.mapped(lambda _, x: x if isinstance(x, nn.Parameter) else x.clone())
        items = list(own.arguments.items())
        gpus = list({x.device.index for x in self.tensors.values() if x.is_cuda})

        def states() -> Tensor:
            return torch.cat([torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)])

        with torch.random.fork_rng(gpus), recording() as chosen:
            before = states()
            result = self.function(
                *(x for _, x in items[: self.positional]), **dict(items[self.positional :])
            )
            is_random = not before.equal(states())
        leaves = [x.indices if type(x) is Chosen else x for x in _torch.tree_leaves(result)]
        outputs = {
            f"output {n}" if leaves[1:] else "the output": x
            for n, x in enumerate(leaves)
            if isinstance(x, Tensor)
        }
        lists = {
            f"top_k{f' {n} of {len(chosen)}' * (len(chosen) > 1)} by {x.variant}": x  # type: ignore[attr-defined]
            for n, x in enumerate(chosen, 1)
        }
        used = [*self.tensors.values(), *outputs.values(), *(x.site.call.q for x in lists.values())]  # type: ignore[attr-defined]
        eps = max((torch.finfo(x.dtype).eps for x in used if x.is_floating_point()), default=0)
        return Run(outputs, lists, is_random, eps)


def _signature(function: Any) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except ValueError:  # a built-in has none
        return inspect.Signature()
