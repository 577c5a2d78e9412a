"""Flex's real Triton kernels on our tables: natively on a GPU, otherwise under the interpreter."""

import pytest
import torch

import flexattn_zoo as fz
from tests import interpreter
from tests.backends import cases, flex_cases
from tests.oracle import dense_attention, indices, make_qkv
from tests.ranks import launch

pytestmark = pytest.mark.slow

ON_GPU = torch.cuda.is_available()
# The interpreter takes about a second for 100,000 pairs.
SMALLER = {} if ON_GPU else {cases.causal_alibi: {"lengths": (1, 127, 129)}}
GENERAL = {case.__name__: (case, torch.float32, SMALLER.get(case, {})) for case in cases.GENERAL}
# NumPy, and so the interpreter, has no bfloat16.
for half in (torch.float16, torch.bfloat16)[: 1 + ON_GPU]:
    GENERAL[str(half)] = (cases.packed_window, half, {})
OTHERS = [
    flex_cases.moba,
    flex_cases.new_lengths_and_boundaries,
    flex_cases.closures_and_decoding_steps,
    flex_cases.twelve_variants,
    flex_cases.inside_a_compiled_function,
]


@pytest.fixture(scope="module")
def outcomes():
    listed = {name: (flex_cases.general, *case) for name, case in GENERAL.items()}
    listed |= {case.__name__: (case,) for case in OTHERS}
    return launch(1, listed, env=interpreter.ENVIRONMENT, backend=None, timeout=850)


@pytest.mark.cuda
@pytest.mark.parametrize("name", GENERAL)
def test_matches_dense_attention(outcomes, name):
    assert outcomes[name] == ["flex"]


@pytest.mark.cuda
def test_moba(outcomes):
    assert outcomes["moba"] == [None]


@pytest.mark.cuda
def test_lengths_batches_windows_and_boundaries_share_three_kernels(outcomes):
    assert sum(outcomes["new_lengths_and_boundaries"][0]) <= 3


@pytest.mark.cuda
def test_a_closures_number_compiles_twice_and_an_offset_never(outcomes):
    assert outcomes["closures_and_decoding_steps"] == [[1, 1, 0, 0]]


@pytest.mark.cuda
def test_the_twelfth_variant_is_still_compiled(outcomes):
    assert outcomes["twelve_variants"] == [[1] * 12]


@pytest.mark.cuda
def test_inside_a_compiled_function(outcomes):
    assert outcomes["inside_a_compiled_function"] == ["flex"]


def test_torchs_cpu_kernel_infers_but_does_not_train():
    for n in (200, 300):
        qkv, (q, k) = make_qkv(n, kv_heads=1, dtype=torch.float32), indices(n)
        variant = fz.sliding_window(150) & fz.alibi()
        with torch.no_grad():
            got = fz.attention(*qkv, variant, backend="flex")
        visible = (k <= q) & (q - k < 150)
        want, _ = dense_attention(*qkv, visible, lambda s, d=q - k: s - cases.slopes(2, s) * d)
        torch.testing.assert_close(got, want)
    with pytest.raises(ValueError, match="no backward pass"):
        fz.attention(*qkv, variant, backend="flex")
