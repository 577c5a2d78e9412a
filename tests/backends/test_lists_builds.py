"""What backend `lists` compiles, by Triton's own launcher and compiler. tests/builds has more."""

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.backends.kernel import KernelFailure
from flexattn_zoo.backends.lists import launching
from tests.machine_code import building_lists

triton, pytestmark = pytest.importorskip("triton"), pytest.mark.slow
sparse = fz.sparse


def drawn(*sizes):
    return torch.randn(1, *sizes, dtype=torch.bfloat16, requires_grad=True)


def dsa(queries, keys, **where):
    q, index_q, k = drawn(4, queries, 24), drawn(2, queries, 16), drawn(1, keys, 24)
    out, loss = sparse.dsa(q, k, k, index_q, drawn(1, keys, 16), drawn(queries, 2), 32, **where)
    (out.sum() + loss).backward()


def nsa(queries, keys, **where):
    q, k, v = drawn(4, queries, 16), drawn(2, keys, 16), drawn(2, keys, 16)
    sparse.nsa(q, k, v, drawn(4, queries, 3), 4, block=16, stride=4, **where).sum().backward()


CUTS = ([0, 50, 100], [0, 1, 17], [0, 256], [0, 3, 64, 65, 300])
OFFSETS = (5, 99), (1, 100), (1, 128), (16, 17), (1, 512)
# The first two steps may compile: one query, and an unfinished pooled block, have their own form.
STEPS = {
    "lengths": [(n, n, {}) for n in (100, 17, 100, 256, 16, 301)],
    "documents": [(cuts[-1], cuts[-1], {"cu_seqlens": cuts}) for cuts in CUTS],
    "offsets": [(*lengths, {"q_offset": "end"}) for lengths in OFFSETS],
}


@pytest.mark.parametrize("method", [dsa, nsa])
@pytest.mark.parametrize("kind", STEPS)
def test_new_choices_and_these_bring_no_compile(method, kind):
    with building_lists((9, 0), keep=None) as built:
        counts = []
        for queries, keys, where in STEPS[kind]:
            method(queries, keys, backend="lists", **where)
            counts.append(len(built))
    assert {"score", "pick", "forward", "backward"} <= dict(built).keys()
    assert set(counts[1:]) == {counts[1]}, (counts, built)


def test_a_kernel_is_built_for_sm_90():
    q, k, lists = drawn(4, 8, 32), drawn(1, 8, 32), torch.arange(3).expand(1, 1, 8, 3)
    with building_lists((9, 0)) as built, torch.no_grad():
        sparse.attention(q, k, k, lists, fz.causal() & fz.softcap(5.0), backend="lists")
    ((name, kernel),) = built
    assert name == "forward" and kernel.has_async_copies and kernel.loops and not kernel.spilled


def test_a_kernel_that_does_not_fit_gives_up_its_buffers_and_then_says_so(monkeypatch):
    def run(kernel, grid, values, options):
        stages.append(options["num_stages"])
        raise triton.OutOfResources(2, 1, "shared memory")

    stages, x = [], drawn(1, 4, 16)
    with building_lists((9, 0), keep=None), monkeypatch.context() as patch:
        patch.setattr(launching, "run", run)
        with pytest.raises(KernelFailure, match=r"(?s)shared memory.*'tiled'"):
            sparse.top_k(x, x, fz.full(), 2, backend="lists")
    assert stages == [3, 1]
