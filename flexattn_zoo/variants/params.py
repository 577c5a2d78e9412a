"""Learnable tensors that a variant declares and a module owns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

Init = float | Tensor | Callable[[Tensor], Any]


@dataclass(frozen=True)
class Param:
    shape: tuple[int | str, ...]
    init: Init
    head_dim: int | None

    def sized(self, arguments: Mapping[str, Any]) -> Param:
        """With the sizes that name one of the variant's arguments filled in."""
        sizes = [arguments.get(n, n) if isinstance(n, str) else n for n in self.shape]
        for size in sizes:
            if size != "num_heads" and not isinstance(size, int):
                raise ValueError(
                    f"fz.param's shape {self.shape} may hold integers, 'num_heads' and the names "
                    f"of integer arguments, but has {size!r}"
                )
        return replace(self, shape=tuple(sizes))

    def shape_for(self, num_heads: int, heads: int | None = None) -> tuple[int, ...]:
        """The shape in a model of `num_heads` heads, or in a shard that holds `heads` of them."""
        shape = [num_heads if isinstance(n, str) else n for n in self.shape]
        if self.head_dim is not None:
            if shape[self.head_dim] != num_heads:
                raise ValueError(
                    f"fz.param of shape {self.shape} has {shape[self.head_dim]} entries along "
                    f"head_dim={self.head_dim}, but the model has {num_heads} heads"
                )
            shape[self.head_dim] = heads or num_heads
        return tuple(shape)

    def create(self, num_heads: int, head_offset: int = 0, heads: int | None = None) -> Tensor:
        """A shard's initial value: a slice of the whole, so that sharding does not change it."""
        whole = torch.zeros(self.shape_for(num_heads))
        with torch.no_grad():
            value = self.init(whole) if callable(self.init) else self.init
            if value is not None:
                whole.copy_(torch.as_tensor(value))
        if self.head_dim is None:
            return whole
        return whole.narrow(self.head_dim, head_offset, heads or num_heads).clone()


def param(shape: int | str | Sequence[int | str], init: Init, head_dim: int | None = None) -> Any:
    """As a keyword parameter's default, declare a learnable tensor.

    A size is an integer, `"num_heads"` or the name of one of the variant's integer arguments.
    `init` is a number, a tensor, or a function that fills or maps a tensor of that shape, such as
    `torch.nn.init.normal_`. Tensor parallelism shards the parameter along `head_dim`.
    """
    sizes = (shape,) if isinstance(shape, int | str) else tuple(shape)
    if not all(isinstance(n, str) or (isinstance(n, int) and n > 0) for n in sizes):
        raise ValueError(f"fz.param's shape must hold positive integers or names, got {shape!r}")
    if not (callable(init) or isinstance(init, int | float | Tensor)):
        raise TypeError(f"fz.param's init must be a number, a tensor or a function, got {init!r}")
    if head_dim is not None and not -len(sizes) <= head_dim < len(sizes):
        raise ValueError(f"fz.param's head_dim={head_dim} is not a dimension of shape {sizes}")
    return Param(sizes, init, None if head_dim is None else head_dim % len(sizes))
