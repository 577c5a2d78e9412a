"""What a program computes, as numbers that are equal in every process that has the same one."""

from __future__ import annotations

import functools
import types
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo import _torch
from flexattn_zoo.formula.evaluate import Formula
from flexattn_zoo.formula.expr import SCORE, tables_of
from flexattn_zoo.formula.tables import Table, is_trainable, lineage
from flexattn_zoo.planning.derived import derived
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.program import Program

WORDS_PER_STEP = 1 << 22
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_ODD = 0x2545F4914F6CDD1D


def of_text(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def of_tensors(tensors: Iterable[Tensor]) -> int | Tensor:
    """Of their bits. If some are on a GPU it is computed and left there, so that nothing waits."""
    total, done, sums = 0, 0, []
    with _torch.without_dispatch_modes(), torch.inference_mode(False):
        for tensor in tensors:
            words = tensor.detach().reshape(-1).view(_WORDS.get(tensor.itemsize, torch.int64))
            if words.is_cpu:
                total = zlib.crc32(words.contiguous().numpy().data, total)
                continue
            for part in words.split(WORDS_PER_STEP):
                mixed = torch.arange(done, done := done + len(part), device=part.device)
                mixed.mul_(_ODD).add_(part)
                # Products wrap around. Without the shifts, two changes could cancel.
                mixed.bitwise_xor_(mixed >> 31).mul_(_ODD).bitwise_xor_(mixed >> 29)
                sums.append(mixed.sum())
        return sum(sums, total)


@derived
def of_mask(mask: Mask) -> int:
    """Of the tensors and numbers that it reads."""
    return int(of_tensors(n.static.value for n in tables_of(mask.expr)))


def _tables(program: Program) -> list[Table]:
    """All that it reads besides the mask's, down to what recipes are made from."""
    read = [n.static for expr in (program.score, program.keep) for n in tables_of(expr or SCORE)]
    blocks = program.lists.tables if program.lists else []
    return lineage([*read, *blocks, *filter(None, [program.sinks])])


def of_constants(program: Program, data: Mapping[str, Any], captured: list[Tensor]) -> int | Tensor:
    """Of those that its mask does not read, and of the `captured` tensors behind live tables."""
    constants = [table.value for table in _tables(program) if not table.live]
    if given := [x for _, x in sorted(data.items()) if _is_gpu_float(x) and not is_trainable(x)]:
        # A GPU's `cumsum` rounds differently from run to run, so the data stands for its sums.
        lengths = set(program.mask.shape[2:])
        constants = [x for x in constants if not (_is_gpu_float(x) and lengths & set(x.shape))]
    return of_tensors([*constants, *given, *(x for x in captured if not is_trainable(x))])


def _is_gpu_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and not x.is_cpu


def of_structure(program: Program) -> int:
    """Of its formulas, and of how it computes each live table."""
    numbers = {table: n for n, table in enumerate(_tables(program))}
    formulas = [expr and Formula(expr) for expr in (program.mask.expr, program.score)]
    recipes = [(table.value.shape, table.recipe) for table in numbers]
    count = program.lists and program.lists.count
    return of_text(_plain([formulas, recipes, program.sinks, count], numbers))


def _plain(value: Any, numbers: Mapping[Table, int]) -> Any:
    """`value` without addresses and devices, in which the ranks differ."""
    match value:
        case None | int() | float() | str() | torch.dtype():
            return value
        case Table():
            return "table", numbers.get(value)
        case Formula():
            return value.steps
        case list() | tuple():
            return [_plain(item, numbers) for item in value]
        case functools.partial():
            return _plain([value.func, value.args, *value.keywords.items()], numbers)
        case types.FunctionType():
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return value.__qualname__, _plain(cells, numbers)
    return getattr(value, "__name__", type(value).__name__)
