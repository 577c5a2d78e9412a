"""Flex's FLASH backend on the pretend GPU, where it is a stand-in, against dense float64."""

import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import flexattn_zoo as fz
from flexattn_zoo.backends import flex_flash
from flexattn_zoo.backends.flex_flash.formulas import lowered
from flexattn_zoo.backends.kernel import KernelFailure
from flexattn_zoo.formula.evaluate import grid, index, run
from flexattn_zoo.formula.expr import K, Q, per_index
from flexattn_zoo.runtime import trial
from tests import pretend_flash
from tests.device.test_vendors import assert_right, errors
from tests.oracle import dense_attention, make_qkv
from tests.pretend_gpu import install, launch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < flex_flash.LEAST_TORCH, reason="torch is too old"),
]
N, CAP = 300, "softcap(2.0)"


def on_flash(major, name, backend, options):
    with pretend_flash.installed(major), mock.patch.object(trial, "failure", lambda *_: None):
        pretend_flash.calls.clear()
        return errors(name, backend, **options), sum(pretend_flash.calls)


def one_rank_cannot_compile():
    with (
        pretend_flash.installed(broken=lambda backward: backward and dist.get_rank() == 1),
        mock.patch.object(trial, "failure", lambda *_: None),
        warnings.catch_warnings(record=True, action="always") as said,
    ):
        outcome = errors("documents", "auto", extra=CAP, ranks=("zigzag", "all_gather"))
        return outcome, any("FLASH" in str(warning.message) for warning in said)


def attend(variant="causal() & alibi()", tokens=N, dim=16, v_dim=None, **options):
    dtype = options.pop("dtype", torch.bfloat16)
    qkv = make_qkv(tokens, heads=4, kv_heads=2, dim=dim, v_dim=v_dim, dtype=dtype)
    qkv = [x.detach().to(install()).requires_grad_() for x in qkv]
    return qkv, fz.attention(*qkv, variant, **options)


def falls_to_triton(in_backward):
    """The first call's gradients, whose forward pass may have been FLASH's."""
    text = f"sliding_window({50 + in_backward}) & {CAP}"
    with (
        pretend_flash.installed(broken=lambda backward: backward == in_backward),
        mock.patch.object(trial, "failure", lambda *_: None),
        warnings.catch_warnings(record=True, action="always") as said,
    ):
        qkv, out = attend(text)
        got = torch.autograd.grad(out.sum(), qkv)
        pretend_flash.calls.clear()
        attend(text, N + 1)[1].sum().backward()
        later = fz.backends.last_used(), len(pretend_flash.calls)
        with pytest.raises(KernelFailure, match="FLASH backend could not be compiled"):
            attend(text, backend="flex_flash")[1].sum().backward()
    exact = [x.detach().cpu().double().requires_grad_() for x in qkv]
    visible = torch.ones(N, N).tril().triu(-49 - in_backward).bool()
    out = dense_attention(*exact, visible, lambda s: 2 * (s / 2).tanh())[0]
    pairs = zip(got, torch.autograd.grad(out.sum(), exact), strict=True)
    worst = max(float((x.cpu() - y).abs().max() / y.abs().max()) for x, y in pairs)
    return worst, [str(warning.message) for warning in said], later


def rounded(score, b, h, q, k):
    return score + ((q - k) / 3).round()


def learned():
    return {"variant": "bias()", "data": {"values": torch.zeros(1, 1, N, N, requires_grad=True)}}


REFUSED = {
    "float16 or bfloat16": lambda: {"dtype": torch.float32},
    "multiples of 8": lambda: {"dim": 20},
    "up to 128": lambda: {"dim": 136},
    "one head size": lambda: {"v_dim": 32},
    "learned table": learned,
    "largest logits": lambda: {"return_max_logits": True},
    "deterministic": dict,
    "which keys were chosen": lambda: {"variant": "moba(64, 2)"},
    "cannot write `round`": lambda: {"variant": fz.from_flex(None, rounded)},
    "compute capability": dict,
}


def refused(reason):
    """What `auto` takes instead."""
    with (
        pretend_flash.installed(8 if reason == "compute capability" else 9),
        mock.patch.object(trial, "failure", lambda *_: None),
        mock.patch("torch.are_deterministic_algorithms_enabled", lambda: reason == "deterministic"),
    ):
        with pytest.raises(ValueError, match=reason):
            attend(**REFUSED[reason](), backend="flex_flash")
        attend(**REFUSED[reason]())
        return fz.backends.last_used()


def garbage_in_the_other_half_of_a_tile():
    q, k, v = make_qkv(256, dtype=torch.bfloat16)
    q = q.index_fill(2, torch.arange(128, 256), torch.nan)
    qkv = [x.detach().to(install()).requires_grad_() for x in (q, k, v)]
    with pretend_flash.installed(10):
        out = fz.attention(*qkv, fz.from_flex(lambda b, h, q, k: q < 128), backend="flex_flash")
        return [bool(x.isfinite().all()) for x in (out, *torch.autograd.grad(out.sum(), qkv))]


def preferred():
    calls = {"tokens": 200}, {"variant": "sliding_window(99)"}, {"tokens": 100}, {"dropout_p": 0.1}
    with pretend_flash.installed():
        return [attend(**options) and fz.backends.last_used() for options in calls]


ONE_RANK = {
    "documents": (9, "documents", "auto", {"extra": CAP, "order": "sbhd"}),
    "empty rows": (9, "padding", "auto", {"extra": CAP, "lse": True}),
    "regrouped": (9, "experts", "flex_flash", {}),
    "decoding": (9, "window", "flex_flash", {"queries": 1}),
    "sinks on sm_100": (10, "first tokens", "flex_flash", {"extra": "sinks()", "lse": True}),
    "three rows on sm_100": (10, "documents", "auto", {"extra": CAP, "queries": 300}),
}
TWO_RANKS = {
    "needed": (9, "documents", "flex_flash", {"ranks": ("zigzag", "needed"), "lse": True}),
    "all_gather": (9, "causal", "auto", {"extra": CAP, "ranks": ("zigzag", "all_gather")}),
    "heads": (9, "window", "auto", {"extra": CAP, "ranks": ("zigzag", "heads")}),
    "sinks": (10, "prefix", "flex_flash", {"extra": "sinks()", "ranks": ("balanced", "needed")}),
}


@pytest.fixture(scope="module")
def one_rank():
    cases = {name: (on_flash, *x) for name, x in ONE_RANK.items()}
    cases |= {reason: (refused, reason) for reason in REFUSED} | {"preferred": (preferred,)}
    cases |= {in_backward: (falls_to_triton, in_backward) for in_backward in (False, True)}
    cases["garbage"] = (garbage_in_the_other_half_of_a_tile,)
    return launch(1, cases, backend=None)


@pytest.fixture(scope="module")
def two_ranks():
    cases = {name: (on_flash, *x) for name, x in TWO_RANKS.items()}
    return launch(2, cases | {"failure": (one_rank_cannot_compile,)})


@pytest.mark.parametrize("name", [*ONE_RANK, *TWO_RANKS])
def test_results_and_gradients(request, name):
    launched = request.getfixturevalue("one_rank" if name in ONE_RANK else "two_ranks")
    for outcome, backward_passes in launched[name]:
        assert_right(outcome)
        assert backward_passes >= 2


@pytest.mark.parametrize("reason", REFUSED)
def test_what_it_refuses_goes_to_triton(one_rank, reason):
    assert one_rank[reason] == ["flex"]


def test_padding_is_blanked_for_taller_tiles(one_rank):
    assert one_rank["garbage"] == [[True] * 4]


def test_auto_takes_it_after_the_vendors_and_where_it_pays(one_rank):
    assert one_rank["preferred"] == [["flex_flash", "fa2", "flex", "flex"]]


@pytest.mark.parametrize("in_backward", [False, True])
def test_auto_falls_to_triton_and_says_so_once(one_rank, in_backward):
    worst, (said,), later = one_rank[in_backward][0]
    assert worst < 3 * torch.finfo(torch.bfloat16).eps and later == ("flex", 0)
    assert said.startswith("using backend 'flex'") and "NameError" in said


def test_one_rank_falls_to_triton_alone(two_ranks):
    for rank, (outcome, said) in enumerate(two_ranks["failure"]):
        assert all(error < 3 * torch.finfo(torch.bfloat16).eps for error in outcome[0])
        assert said == (rank == 1)


def test_lookups_stay_in_range_beyond_the_last_query():
    starts = per_index(torch.arange(N) // 2, Q)
    formula = lowered(per_index(torch.arange(N), starts) <= K, (1, 1, N, N), pads_queries=True)
    cpu = torch.device("cpu")
    visible = run(formula.steps, formula.tensors(cpu), grid((1, 1, 384, N), cpu), index)
    assert torch.equal(visible[0, 0, :N], torch.arange(N)[:, None] // 2 <= torch.arange(N))
