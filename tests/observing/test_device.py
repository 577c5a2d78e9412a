"""On the pretend GPU: the right figures from the fused kernels, and no wait for the device."""

import math

import pytest
import torch

import flexattn_zoo as fz
from tests.observing.dense import assert_same, drawn, expected, moba_visible, observing, scores_of
from tests.pretend_counts import counting
from tests.pretend_gpu import install, launch

pytestmark = pytest.mark.slow

TOKENS, SINKS = 160, torch.tensor([-1.0, 0.0, 1.0, 2.0])
KINDS = ("window", "moba")


def observed(kind):
    device, (q, k, v) = install(), drawn(TOKENS, batch=1)
    back, logits = torch.arange(TOKENS)[:, None] - torch.arange(TOKENS), scores_of(q, k)
    if kind == "moba":
        variant, visible = fz.moba(32, 3), moba_visible(q, k, 32, 3)
    else:
        variant, visible = fz.sliding_window(40) & fz.softcap(2.0), (back >= 0) & (back < 40)
        logits = 2 * (logits / 2).tanh()
    plan = fz.plan(variant & fz.sinks(SINKS), TOKENS, heads=4, device=device)
    qkv = [x.to(device) for x in (q, k, v)]
    for _ in range(2):
        with counting() as counts, observing() as found:
            fz.attention(*qkv, plan)
    assert_same(*found, expected(logits.where(visible, -math.inf), SINKS))
    return counts, fz.backends.last_used()


@pytest.fixture(scope="module")
def outcomes():
    return launch(1, {kind: (observed, kind) for kind in KINDS}, backend=None)


@pytest.mark.parametrize("kind", KINDS)
def test_a_warm_call_never_waits(outcomes, kind):
    counts, backend = outcomes[kind][0]
    counts.assert_at_most(waits=0, uploads=1)  # the chosen rows
    assert backend == "flex"
