"""Random formulas against plain torch: as traced, and in the CPU kernel."""

import functools
from unittest import mock

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.backends.tiled.native import calls
from flexattn_zoo.formula.evaluate import evaluate, grid
from tests.backends.cases import drawn_formula
from tests.formula import drawn


@pytest.mark.parametrize("first", range(0, 120, 40))
def test_the_trace_has_torchs_values_and_slopes(first):
    scores = torch.linspace(-2, 2, 18, dtype=torch.float64).view(1, 2, 3, 3).requires_grad_()
    for seed in range(first, first + 40):
        change, weights = drawn.draw(seed), drawn.weights()
        variant = fz.from_flex(score_mod=functools.partial(change, weights))
        planned = fz.plan(variant, drawn.N, heads=2).planned
        got = evaluate(
            planned.bind(planned.context).score,
            grid(scores.shape, scores.device) | {"score": scores},
        )
        want = drawn.pair_by_pair(change, weights, scores)
        slopes = (
            torch.autograd.grad(x.sum(), [scores, weights], materialize_grads=True)
            for x in (got, want)
        )
        (ours, theirs), where = slopes, f"seed {seed}: {{}}".format
        torch.testing.assert_close([got, ours[0]], [want, theirs[0]], msg=where)
        # Plain torch rounds a gradient that passes through half precision.
        torch.testing.assert_close(ours[1], theirs[1], rtol=2**-7, atol=2**-7, msg=where)


@pytest.mark.slow
def test_in_the_cpu_kernel():
    with mock.patch.object(calls, "run", wraps=calls.run) as launches:
        for seed in range(200, 210):
            drawn_formula("tiled", {"dtype": torch.float32}, seed, smooth=drawn.SMOOTH[:7])
    assert launches.call_count >= 10
