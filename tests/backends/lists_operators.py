"""Each operator that is written as Triton, against torch's own. For a launched process."""

import math

import torch
import triton
import triton.language as tl

from flexattn_zoo.backends.lists import formulas, launching
from flexattn_zoo.formula.expr import (
    ROUNDINGS,
    K,
    Q,
    apply,
    cast,
    function,
    node,
    number,
    per_index,
)
from flexattn_zoo.formula.tables import Slots
from tests.interpreter import lists_device

FLOATS = [-math.inf, -90, -2.5, -1.5, -1, -0.5, 0, 0.1, 0.5, 1, 2, 2.5, 7, 1e30, math.inf, math.nan]
N = len(FLOATS)


@triton.jit
def every_pair(out, tables, KNOWN: tl.constexpr, MASK: tl.constexpr, N: tl.constexpr):
    zero, q, k = tl.program_id(0), tl.arange(0, N)[:, None], tl.arange(0, N)[None, :]
    tl.store(out + q * N + k, MASK(tables, KNOWN(tables, zero, zero, q), k))


def computed(root):
    device = torch.device(lists_device())
    out = torch.empty(N, N, dtype=root.dtype, device=device)
    written = formulas.Formulas(formulas.lowered(root, (1, 1, N, N)))
    given = launching.of_formulas(written, Slots(device), out)
    values = [out, given["tables"], given["KNOWN"], given["MASK"], N]
    launching.run(every_pair, (1,), values, {"enable_fp_fusion": False})
    return out.cpu()


def assert_as_torch(forms, left, right, names=None):
    a, b = torch.broadcast_tensors(left[:, None], right)
    x, y = per_index(left, Q), per_index(right, K)
    for op in sorted(names or forms):
        count = 1 + ("{1}" in forms[op])
        root = node(op, [x], (), x.dtype) if op in ROUNDINGS else apply(op, *(x, y)[:count])
        want = function(op)(*(a, b)[:count]).to(root.dtype)
        is_rough = op in (*formulas._LIBRARY, "pow", "atan2", "sigmoid")
        tolerance = {"rtol": 8 * 2**-23, "atol": 1e-37} if is_rough else {"rtol": 0, "atol": 0}
        torch.testing.assert_close(computed(root), want, equal_nan=True, msg=op, **tolerance)


def floats():
    values = torch.tensor(FLOATS)
    names = {op for op in formulas._FLOAT if "bitwise" not in op} - {"remainder"}
    assert_as_torch(formulas._FLOAT, values, values, names)
    assert_as_torch(formulas._FLOAT, values.clamp(-99, 99), values, ["remainder"])


def integers():
    divisions = {"floor_divide", "trunc_divide", "remainder", "fmod"}
    for dtype in (torch.uint8, torch.int8, torch.int32, torch.int64):
        info = torch.iinfo(dtype)
        small = torch.tensor([-100, -7, -6, -2, -1, 0, 1, 2, 5, 6, 7, 8, 31, 64]).to(dtype)
        values = torch.cat([small, torch.tensor([info.min + 1, info.max], dtype=dtype)])
        assert_as_torch(formulas._INTEGER, values, values, formulas._INTEGER.keys() - divisions)
        assert_as_torch(formulas._INTEGER, values, values + (values == 0), divisions)
    at = torch.arange(N) - 4
    powers = apply("pow", Q - 4, 3) + apply("pow", 2, K)
    assert torch.equal(computed(powers), at[:, None] ** 3 + 2 ** (at + 4))


def booleans_casts_and_constants():
    flags = torch.arange(N) % 2 == 0
    logic = {"add", "mul", "minimum", "maximum", "eq", "lt", "ge", "bitwise_xor", "bitwise_not"}
    assert_as_torch(formulas._INTEGER, flags, flags, logic)
    for values in (torch.linspace(-100.2, 100.5, N) * flags, flags, torch.arange(N) * 64):
        for dtype in formulas.TYPES:
            assert torch.equal(computed(cast(per_index(values, Q), dtype))[:, 0], values.to(dtype))
    for value, dtype in ((-(2**63), torch.int64), (0.1, torch.float64), (-math.inf, torch.float32)):
        assert computed(number(value, dtype))[0, 0] == torch.tensor(value, dtype=dtype)
