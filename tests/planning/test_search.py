"""The planner's tiles equal create_block_mask's, and its intervals hold, for random formulas."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flexattn_zoo as fz
from flexattn_zoo.formula.evaluate import evaluate
from flexattn_zoo.formula.expr import apply, variable
from flexattn_zoo.planning import intervals, mask, regions, search
from tests.planning.oracle import assert_same_tiles

_random = torch.Generator().manual_seed(0)
TABLES = {
    "rising": torch.randint(2, (1024,), generator=_random).cumsum(0) // 60,
    "jumbled": torch.randint(-400, 400, (8,), generator=_random).repeat_interleave(128),
    "noise": torch.randint(-3, 4, (1024,), generator=_random, dtype=torch.int32),
    "matrix": torch.randint(-300, 300, (7, 9), generator=_random),
    "cube": torch.randint(500, (2, 2, 1024), generator=_random).sort().values,
    "floats": torch.linspace(-2, 700, 1024),
}
NONZERO = st.sampled_from([-300, -128, -7, -1, 1, 2, 3, 64, 100, 128, 256, 1000]).map(str)
INTEGER_FORMS = [
    *("({0} + {1})", "({0} - {1})", "({0} * {1})", "(-{0})", "{0}.abs()", "(~{0})", "({0} + {2})"),
    *("({0} * {2})", "({0} // {2})", "({0} % {2})", "torch.fmod({0}, {2})", "({2} - {0})"),
    *("({0} // ({1}.abs() % 9 + 1))", "({0} % (-1 - {1}.abs() % 200))", "({0} & {2})"),
    *("torch.div({0}, {2}, rounding_mode='trunc')", "{0}.clamp(-130, 260)", "{0}.clamp(max={2})"),
    *("torch.minimum({0}, {1})", "torch.maximum({0}, {1})", "torch.where({0} > {2}, {0}, {1})"),
    *("({0} >> 7)", "({0} << 29)", "({0} >> ({1} & 7))", "({0} & {1})", "({0} | {1})"),
    *("({0} ^ {1})", "{0}.int().long()", "{0}.to(torch.int8).long()", "({0} > {1}).long()"),
    *("rising[{0} % 1024]", "jumbled[{0}.clamp(-1024, 1023)]", "noise[{0} % 1024].long()"),
    *("matrix[{0} // 128 % 7, {1}.clamp(0, 1100) // 128]", "cube[b, h, {0} % 1024]"),
    *("({0}.clamp(-9999, 9999) * 0.37).floor().long()", "floats[{0} % 1024].long()"),
    "({0} % 4096 + 1).log2().long()",
]
COMPARISONS = [
    *("({0} < {1})", "({0} <= {1})", "({0} == {1})", "({0} != {1})", "({0} > {2})"),
    *("({0} >= {2})", "({0} / {2} < 0.75)", "({0}.float().sqrt() > 11)", "{0}.bool()"),
]


def _forms(forms, operands):
    return st.builds(str.format, st.sampled_from(forms), operands, operands, NONZERO)


LEAVES = st.sampled_from(
    ["q", "k", "(q - k)", "(q - k)", "(q + k)", "(k - 200 * h)", "(q + 77 * b)"]
)
INTEGERS = st.recursive(LEAVES, lambda inner: _forms(INTEGER_FORMS, inner), max_leaves=5)
MASKS = st.recursive(
    _forms(COMPARISONS, INTEGERS),
    lambda inner: _forms(["({0} & {1})", "({0} | {1})", "({0} ^ {1})", "(~{0})"], inner),
    max_leaves=3,
)
LENGTHS = st.sampled_from([1, 127, 128, 129, 256, 384, 500, 640])


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(MASKS, LENGTHS, LENGTHS, st.sampled_from([0, 0, 1, 128, -200, 300, [5, 256]]))
def test_random_masks(text, q_len, kv_len, offset):
    mask_mod = eval(f"lambda b, h, q, k: {text}", {"torch": torch, **TABLES})
    batch, heads = (
        2 if used else 1
        for used in ("b" in text or offset == [5, 256], "* h" in text or "h," in text)
    )
    offsets = torch.tensor(offset).expand(batch)
    plan = fz.plan(
        fz.from_flex(mask_mod), q_len, kv_len, batch=batch, heads=heads, q_offset=offsets
    )
    assert_same_tiles(plan, lambda b, h, q, k: mask_mod(b, h, q + offsets[b], k), batch, heads)


BINARY = [
    *("add", "sub", "mul", "floor_divide", "trunc_divide", "remainder", "fmod", "minimum"),
    *("maximum", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift"),
    *("bitwise_right_shift", "div", "eq", "ne", "lt", "le", "gt", "ge"),
]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8])
@pytest.mark.parametrize("op", [*BINARY, "abs", "neg", "bitwise_not", "sign"])
def test_each_rule_bounds_every_value_and_is_exact_on_points(op, dtype):
    rng = np.random.default_rng(0)
    node = apply(op, *(variable(name, dtype) for name in "qk"[: 1 + (op in BINARY)]))
    lows = rng.integers(-120, 100, (2, 4000)) // rng.choice([1, 16], (2, 4000))
    highs = lows + rng.choice([0, 1, 3, 20], lows.shape)
    with np.errstate(all="ignore"):
        operands = [(a * 1.0, z * 1.0) for a, z in zip(lows, highs, strict=True)]
        low, high = intervals.bound(node, operands[: len(node.args)])
    for _ in range(8):
        x, y = rng.integers(lows, highs + 1)
        valid = (y > 0) & (y < 8) if "shift" in op else y != 0
        point = {"q": torch.tensor(x[valid]), "k": torch.tensor(y[valid])}
        values = evaluate(node, point).double().numpy()
        assert not ((values < low[valid]) | (values > high[valid])).any()
    if dtype == torch.int64:
        assert (low == high)[valid & (lows == highs).all(0)].all()


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, q, k: (k <= q) & ((q - k) % 2048 < 700),
        lambda b, h, q, k: (TABLES["rising"][q // 5] == TABLES["rising"][k // 5]) | (k < 300),
        lambda b, h, q, k: TABLES["jumbled"][(q - k).abs() // 5] > 0,
        lambda b, h, q, k: (q * k != 3001 * 1777) & (q + k > 100),
    ],
)
def test_lengths_that_take_several_levels(mask_mod, monkeypatch):
    monkeypatch.setattr(search, "REGIONS_PER_BATCH", 64)
    assert_same_tiles(fz.plan(fz.from_flex(mask_mod), 4500, 4400, q_offset=0), mask_mod)


@pytest.mark.parametrize("axes", ["bhi", "hbi", "bbi", "hi", "ib", "i", "bh"])
def test_tables_that_are_longer_than_their_indices_reach(axes):
    shape = [600 if axis == "i" else 4 for axis in axes]
    steps = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < 2 / max(shape)
    ids = steps.cumsum(shape.index(max(shape)))

    def mask_mod(b, h, q, k):
        at_q, at_k = (tuple({"b": b, "h": h, "i": i}[axis] for axis in axes) for i in (q, k))
        return (ids[at_q] >= ids[at_k]) & (ids[at_q] % 3 != 1)

    assert_same_tiles(fz.plan(fz.from_flex(mask_mod), 512, batch=3, heads=2), mask_mod, 3, 2)


@pytest.mark.parametrize("compiles", [True, False])
def test_the_exact_step_on_many_tiles(compiles, monkeypatch):
    def sparse_hash(b, h, q, k):
        return (q * 7919 - k * k + h) % 40009 == 0

    if not compiles:
        monkeypatch.setenv("CXX", "")
    counted, count_pairs = [], regions.count_pairs
    monkeypatch.setattr(
        regions, "count_pairs", lambda *x: counted.append(count_pairs(*x)) or counted[-1]
    )
    mask.forget()
    plan = fz.plan(fz.from_flex(sparse_hash), 4400, heads=2)
    assert any(counts is not None for counts in counted) == compiles
    assert_same_tiles(plan, sparse_hash, heads=2)
