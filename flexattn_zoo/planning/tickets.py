"""Pass a Python object through a custom operator, as a tensor that stands for it.

To torch.compile a ticket is one more input, so a new plan needs no new graph.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor


class _Stub(np.ndarray):
    """The ticket's memory. It holds the object, which thus lives while any alias of it does."""

    holder: Any


_serials = itertools.count(1)
_stubs: weakref.WeakValueDictionary[int, _Stub] = weakref.WeakValueDictionary()


def issue(holder: Any) -> Tensor:
    """`holder` must not keep its own ticket: the garbage collector cannot see that cycle."""
    stub = np.array([next(_serials)], dtype=np.int64).view(_Stub)
    stub.holder = holder
    _stubs[int(stub[0])] = stub
    with torch.inference_mode(False):
        return torch.from_numpy(stub)


def redeem(ticket: Tensor) -> Any:
    stub = _stubs.get(int(ticket))
    if stub is None:
        raise RuntimeError(
            "the attention plan was freed before its backward pass, which can happen when saved "
            "tensors are offloaded; keep a reference to the plan until backward has run"
        )
    return stub.holder
