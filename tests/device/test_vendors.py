"""The vendors' backends on the pretend GPU, whose kernels are stand-ins, against dense float64."""

import contextlib
import functools
import json
import tempfile
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import flexattn_zoo as fz
from flexattn_zoo.runtime import races, trial
from tests import pretend_vendors
from tests.oracle import dense_attention, make_qkv
from tests.pretend_counts import counting
from tests.pretend_gpu import install, launch

pytestmark = pytest.mark.slow
N = 512
IDS = torch.tensor([[0] * 200 + [1] + [2] * 311, [0] * 300 + [1] * 212])
REAL = torch.tensor([[1] * 400 + [0] * 112, [0] * 30 + [1] * 482]).bool()
EXPERT = (torch.arange(N) * 7 % 3).expand(2, N)
MASKS = {
    "causal": lambda b, h, q, k: q >= k,
    "window": lambda b, h, q, k: (q >= k) & (q - k < 100),
    "documents": lambda b, h, q, k: (IDS[b, q] == IDS[b, k]) & (q >= k),
    "both ways": lambda b, h, q, k: (IDS[b, q] == IDS[b, k]) & ((q - k).abs() < 70),
    "ahead": lambda b, h, q, k: (k >= q - 300) & (k < 100),
    "padding": lambda b, h, q, k: REAL[b, q] & REAL[b, k] & (q >= k),
    "prefix": lambda b, h, q, k: (k < 150) | (q >= k),
    "first tokens": lambda b, h, q, k: (q >= k) & ((k < 4) | (q - k < 100)),
    "blocks": lambda b, h, q, k: q // 256 >= k // 256,
    "experts": lambda b, h, q, k: (EXPERT[b, q] == EXPERT[b, k]) & (q >= k),
    "nothing": lambda b, h, q, k: k > q + N,
}
THREE = "causal", "window", "documents"


def errors(name, backend, *, queries=N, extra=None, ranks=None, order="bhsd", lse=False):
    """Each result's error, relative to its largest entry; the libraries that ran; and the costs."""
    device, mask = install(), MASKS[name]
    q, k, v = (x.detach().bfloat16() for x in make_qkv(N, batch=2, heads=4, kv_heads=2, dim=16))
    b, i, j = (
        torch.arange(2)[:, None, None, None],
        torch.arange(N)[-queries:, None],
        torch.arange(N),
    )
    visible, q = mask(b, 0, i, j).expand(2, 1, queries, N), q[:, :, -queries:]
    weights = torch.randn(q.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    logits = torch.arange(4.0) if extra == "sinks()" else None
    exact = [x.double().requires_grad_() for x in (q, k, v)]
    change = (lambda s: 2 * (s / 2).tanh()) if extra == "softcap(2.0)" else None
    wanted = dense_attention(*exact, visible, change, sinks=logits)
    wanted = [wanted[0], *torch.autograd.grad(loss(*wanted[:2], weights, lse), exact)]

    variant = fz.from_flex(mask) & fz.parse(extra or "full()")
    options = {"backend": backend, "return_lse": True}
    options["params"] = None if logits is None else {"sinks_logits": logits.to(device)}
    k, v = (x.masked_fill(~visible.any(2)[..., None], torch.nan) for x in (k, v))
    if ranks:
        plan = fz.parallel.plan(variant, N, dist.get_world_size(), batch=2, layout=ranks[0])
        attend = functools.partial(fz.parallel.attention, exchange=ranks[1], check_ranks=False)
        own = functools.partial(plan.shard, rank=dist.get_rank(), dim=2)
        (q, k, v, weights), wanted = map(own, (q, k, v, weights)), [*map(own, wanted)]
    else:
        plan, attend = fz.plan(variant, queries, N, batch=2, q_offset="end"), fz.attention
    dims = [*map("bhsd".index, order)]
    qkv = [torch.empty_permuted(x.shape, dims, dtype=x.dtype).copy_(x) for x in (q, k, v)]
    qkv, weights = [x.to(device).requires_grad_() for x in qkv], weights.to(device)
    for _ in range(2):
        pretend_vendors.calls.clear()
        with pretend_vendors.installed(backend), counting(large=k.numel()) as counts:
            out, got_lse = attend(*qkv, plan, **options)
            if lse:
                grads = torch.autograd.grad(loss(out, got_lse, weights, lse), qkv)
            else:
                grads = torch.autograd.grad(out, qkv, weights)
    pairs = zip((out, *grads), wanted, strict=True)
    worst = [
        float((x.detach().cpu() - y).abs().max() / y.abs().max().clamp(0.01)) for x, y in pairs
    ]
    return worst, pretend_vendors.calls.copy(), fz.backends.last_used(), counts


def loss(out, lse, weights, with_lse):
    return (out * weights).sum() + (lse.clamp(min=-99).sin().sum() if with_lse else 0)


def case(name, backend, **options):
    return functools.partial(errors, **options), name, backend


def call(function, *args):
    return function(*args)


@contextlib.contextmanager
def new_machine():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict("os.environ", XDG_CACHE_HOME=folder),
        mock.patch.dict(trial._verdicts, clear=True),
    ):
        races.loaded.cache_clear()
        yield
    races.loaded.cache_clear()


def used(text="sliding_window(99)", tokens=N, heads=4, **options):
    qkv = make_qkv(tokens, heads=heads, kv_heads=2, dim=16)
    qkv = (x.detach().to(install(), torch.bfloat16).requires_grad_() for x in qkv)
    fz.attention(*qkv, fz.plan(text, tokens, **options))
    return fz.backends.last_used()


def batched_decoding():
    q, k, v = (x.detach().to(install(), torch.bfloat16) for x in make_qkv(1, N, batch=2))
    found = []
    for offset in (torch.tensor([300, 400]), 400):
        fz.attention(q, k, v, fz.sliding_window(64), q_offset=offset)
        found.append(fz.backends.last_used())
    return found


def a_wrong_kernel_is_left_out():
    right = pretend_vendors._backward

    def one_key_too_many(library, grad_out, qkv, out, lse, packing, window, *rest):
        window = window[0] + (library == "fa3" and window[0] > 0), window[1]
        return right(library, grad_out, qkv, out, lse, packing, window, *rest)

    with new_machine(), pretend_vendors.installed("fa3"):
        with (
            mock.patch.object(pretend_vendors, "_backward", one_key_too_many),
            warnings.catch_warnings(record=True, action="always") as said,
        ):
            instead = used()
        trial._verdicts.clear()
        mended = used()
        trial._verdicts.clear()
        pretend_vendors.calls.clear()
        return instead, str(said[0].message), mended, used(), len(pretend_vendors.calls)


def auto_follows_a_race():
    from flexattn_zoo.bench import racing
    from flexattn_zoo.bench.case import Case
    from flexattn_zoo.bench.team import Team

    with new_machine():
        sizes = {"tokens": N, "shape": "4/2x16", "dtype": "bfloat16", "repeats": 3}
        window, alone = Case("attention", "", "sliding_window(99)", (), **sizes), Team(install())
        for options in [(1, None), (1, 1), (2, None)]:
            sheets = [*racing.race(window, alone, *options)]
        stored = json.loads(races.path().read_text())
        raced = [set(race["ms"]) for race in stored["races"]]
        for race in stored["races"]:
            race["ms"] = {"flex": 1.0, "fa2": 2.0}
        races.path().write_text(json.dumps(stored))
        races.loaded.cache_clear()
        alike = used("sliding_window(120)", heads=2), used(q_offset=0)
        return len(sheets), raced, alike, used("documents(causal())", cu_seqlens=[0, 9, 100, N])


ONE_RANK = {(name, "fa2"): case(name, "fa2") for name in MASKS}
ONE_RANK |= {(name, "auto"): case(name, "auto") for name in THREE}
ONE_RANK |= {(name, "cudnn"): case(name, "cudnn") for name in ("causal", "documents", "blocks")}
for library in ("fa3", "fa4"):
    ONE_RANK |= {(name, library): case(name, library) for name in (*THREE, "ahead")}
    ONE_RANK["softcap", library] = case("window", library, extra="softcap(2.0)")
ONE_RANK |= {
    ("sinks", "fa2"): case("documents", "fa2", extra="sinks()"),
    ("lse", "fa2"): case("first tokens", "fa2", lse=True),
    ("decoding", "fa2"): case("window", "fa2", queries=1),
    ("prefill", "fa2"): case("documents", "fa2", queries=250),
    ("by token", "fa2"): case("documents", "fa2", order="bshd"),
    ("megatron", "fa2"): case("window", "fa2", order="sbhd"),
}
WAYS = ("balanced", "needed"), ("zigzag", "needed"), ("zigzag", "all_gather"), ("zigzag", "heads")
THREE_RANKS = {(name, *way): case(name, "auto", ranks=way) for name in THREE for way in WAYS}
THREE_RANKS["sinks", *WAYS[0]] = case("first tokens", "fa2", ranks=WAYS[0], extra="sinks()")


@pytest.fixture(scope="module")
def one_rank():
    others = {"trial": (a_wrong_kernel_is_left_out,), "race": (auto_follows_a_race,)}
    others["decoding"] = (batched_decoding,)
    return launch(1, {name: (call, *x) for name, x in ONE_RANK.items()} | others, backend=None)


@pytest.fixture(scope="module")
def three_ranks():
    return launch(3, {name: (call, *x) for name, x in THREE_RANKS.items()})


def assert_right(outcome):
    worst, _, _, counts = outcome
    assert all(error < 3 * torch.finfo(torch.bfloat16).eps for error in worst), worst
    counts.assert_at_most(waits=0, uploads=0)


@pytest.mark.parametrize("name", ONE_RANK, ids="-".join)
def test_on_one_rank(one_rank, name):
    if name[1] == "cudnn" and torch.__version__ < "2.14":
        pytest.skip("backend cudnn needs torch 2.14")
    assert_right(outcome := one_rank[name][0])
    assert outcome[2] == name[1] or (name[1] == "auto" and outcome[2] in ("fa2", "cudnn"))


@pytest.mark.parametrize("name", [("window", "fa2"), ("causal", "fa3")])
def test_a_plain_call_is_one_launch_each_way(one_rank, name):
    one_rank[name][0][3].assert_at_most(launches=4, copies=0)


@pytest.mark.parametrize("name", THREE_RANKS, ids="-".join)
def test_every_rank_runs_its_stages_on_a_vendors_kernel(three_ranks, name):
    for outcome in three_ranks[name]:
        assert_right(outcome)
        assert outcome[1] or outcome[2] == "cudnn"


def test_a_kernel_that_fails_its_trial_is_reported_and_left_out(one_rank):
    instead, said, mended, later, calls = one_rank["trial"][0]
    assert instead == "fa2" and "'fa3' is left out" in said and "on a window" in said
    assert mended == later == "fa3" and calls == 1  # a later process needs no trial


def test_decoding_never_copies_the_cache(one_rank):
    assert one_rank["decoding"] == [["flex", "fa2"]]


def test_auto_follows_a_race(one_rank):
    stages, raced, alike, other = one_rank["race"][0]
    assert stages >= 2 and all({"flex", "fa2"} <= names for names in raced)
    assert alike == ("flex", "flex") and other != "flex"
