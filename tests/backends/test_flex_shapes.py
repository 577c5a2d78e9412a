"""Flex's real Triton kernels on odd lengths, head sizes, dtypes and memory layouts."""

import pytest
import torch

from flexattn_zoo.backends.flex import layouts
from tests.backends import cases, flex_cases

ON_GPU = torch.cuda.is_available()
# The interpreter takes about a second for 100,000 pairs.
SMALLER = {} if ON_GPU else {cases.causal_alibi: {"lengths": (1, 127, 129)}}
CASES = {c.__name__: (c, torch.float32, SMALLER.get(c, {})) for c in flex_cases.OF_SHAPES}
CASES["hosts_layouts"] = (flex_cases.hosts_layouts, torch.float32, {})
# NumPy, and so the interpreter, has no bfloat16.
for half in (torch.float16, torch.bfloat16)[: 1 + ON_GPU]:
    CASES[str(half)] = (cases.packed_window, half, {})


@pytest.fixture(scope="module")
def outcomes():
    return flex_cases.run({name: (flex_cases.general, *case) for name, case in CASES.items()})


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("name", CASES)
def test_matches_dense_attention(outcomes, name):
    assert outcomes[name] == ["flex"]


@pytest.mark.parametrize("order", layouts.ORDERS)
def test_a_hosts_layout_is_not_copied_for_triton(order):
    x = flex_cases.stored_as(torch.randn(2, 3, 5, 16), order)
    given, found = layouts.laid_out(x, triton=True)
    assert (given.data_ptr(), given.stride(), found) == (x.data_ptr(), x.stride(), order)
    assert layouts.laid_out(x, triton=False)[0].is_contiguous()


def test_other_layouts_come_to_one():
    plain = torch.randn(1, 3, 5, 16)
    for x in (
        plain.mT.contiguous().mT,
        plain.repeat(1, 1, 1, 2)[..., :16],
        plain[:, :1].expand_as(plain),
        plain.as_strided(plain.shape, (7, 80, 16, 1)),
        torch.randn(1 + plain.numel())[1:].view_as(plain),
    ):
        given, order = layouts.laid_out(x, triton=True)
        assert torch.equal(given, x) and given.data_ptr() % 16 == 0
        assert (given.stride(), order) == (plain.stride(), layouts.PLAIN)
