"""Flex's real Triton kernels on our tables: natively on a GPU, otherwise under the interpreter.

`make gpu-check` limits a file's time, which goes into compiling, so the cases lie in several.
"""

import pytest
import torch

import flexattn_zoo as fz
from tests.backends import cases, flex_cases
from tests.oracle import dense_attention, indices, make_qkv

pytestmark = pytest.mark.slow

CASES = {case.__name__: case for case in cases.GENERAL if case not in flex_cases.OF_SHAPES}


@pytest.fixture(scope="module")
def outcomes():
    listed = {name: (flex_cases.general, case, torch.float32, {}) for name, case in CASES.items()}
    return flex_cases.run(listed | {"moba": (flex_cases.moba,)})


@pytest.mark.cuda
@pytest.mark.parametrize("name", CASES)
def test_matches_dense_attention(outcomes, name):
    assert outcomes[name] == ["flex"]


@pytest.mark.cuda
def test_moba(outcomes):
    assert outcomes["moba"] == [None]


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
