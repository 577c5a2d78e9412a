"""The methods under context parallelism. Each rank compares its shard with the dense definition."""

import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import flexattn_zoo as fz
from flexattn_zoo.backends.tiled.native.select import Bisecting
from flexattn_zoo.parallel.collectives import Pending, Ranks
from tests.oracle import dense_attention, indices, make_qkv
from tests.ranks import launch
from tests.sparse import dense
from tests.sparse.cases import IDS, METHODS, WHOLE

pytestmark = pytest.mark.slow
sparse = fz.sparse
RANKS, TOKENS = 3, IDS.shape[1]


def plan_of(layout, is_packed, tokens=TOKENS):
    if layout == "scattered":  # every block crosses ranks, and the shards end in padding
        order = torch.randperm(tokens, generator=torch.Generator().manual_seed(0))
        owner = order % 7 % RANKS
        rows = [(owner == rank).nonzero()[:, 0] for rank in range(RANKS)]
        layout = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    variant, data = ("documents()", {"document_ids": IDS}) if is_packed else ("full()", None)
    return fz.parallel.plan(variant, tokens, RANKS, layout=layout, batch=2, data=data)


def own(plan, x):
    return plan.shard(x, dist.get_rank(), x.ndim - 2)


def summed(x):
    dist.all_reduce(x := x.detach().clone())
    return x


def equals_the_definition(name, layout, is_packed, tokens=TOKENS):
    method, plan = METHODS[name], plan_of(layout, is_packed, tokens)
    leaves, count = method.inputs(2, tokens), len(method.shapes)
    want, want_loss = method.expected((IDS if is_packed else WHOLE)[:, :tokens], *leaves)
    weights = dense.randn(want.shape, seed=1)[0].detach()
    wanted = torch.autograd.grad((want * weights).sum() + want_loss, leaves, materialize_grads=True)

    shards = [own(plan, x.detach()).requires_grad_() for x in leaves[:count]] + leaves[count:]
    with sparse.recording() as found:
        out, loss = method.ours(*shards, plan=plan)
    grads = torch.autograd.grad((out * own(plan, weights)).sum() + loss, shards)
    got = [out, summed(loss), *grads[:count], *map(summed, grads[count:])]
    expected = [own(plan, want), want_loss, *(own(plan, x) for x in wanted[:count])]
    torch.testing.assert_close(got, [*expected, *wanted[count:]], rtol=0, atol=1e-10)
    return len(found)


def same_choices(name, layout):
    """In float32, with few distinct numbers, so that many scores tie or nearly do."""
    method, plan = METHODS[name], plan_of(layout, True)
    leaves = [(x.detach() * 1.5).round() / 3 for x in method.inputs(2, TOKENS, torch.float32)]
    count = len(method.shapes)
    with sparse.recording() as found:
        method.ours(*leaves, data={"document_ids": IDS})
        method.ours(*(own(plan, x) for x in leaves[:count]), *leaves[count:], plan=plan)
    alone, sharded = (chosen.indices for chosen in found)
    return torch.equal(
        sharded, alone if name == "vsa" else plan.shard(alone, dist.get_rank(), 2, -1)
    )


def own_lists_with_a_learned_bias():
    plan, (i, j) = plan_of("scattered", False), indices(TOKENS)
    lists = dense.randn((2, 2, TOKENS, TOKENS))[0].argsort()[..., :9]
    visible = dense.per_head(dense.as_mask(lists, TOKENS), 4) & (j <= i) & (i - j < 40)
    leaves = make_qkv(TOKENS, batch=2, heads=4, kv_heads=2)
    gate, sinks = dense.randn((2, TOKENS, 4), (4,), seed=2)
    total = gate.cumsum(1).mT
    bias = total[..., None] - total[:, :, None]
    want = dense_attention(*leaves, visible, lambda s: s + bias, sinks=sinks)[0]
    wanted = torch.autograd.grad(want.square().sum(), [*leaves, gate, sinks])
    shards = [own(plan, x.detach()).requires_grad_() for x in (*leaves, gate)]
    out = sparse.attention(
        *shards[:3], plan.shard(lists, dist.get_rank(), 2, -1),
        fz.sliding_window(40) & fz.forget_gate() & fz.sinks(),
        data={"log_forget": shards[3]}, params={"sinks_logits": sinks}, plan=plan,
    )  # fmt: skip
    *grads, d_sinks = torch.autograd.grad(out.square().sum(), [*shards, sinks])
    expected = [own(plan, x) for x in (want, *wanted[:4])]
    torch.testing.assert_close([out, *grads, summed(d_sinks)], [*expected, wanted[4]])


def order_of_events():
    method, plan, events = METHODS["dsa"], plan_of("zigzag", False), []
    shards = [own(plan, x.detach()) for x in method.inputs(2, TOKENS)]

    def noting(kind, name):
        function = getattr(kind, name)
        return mock.patch.object(kind, name, lambda *x: events.append(name) or function(*x))

    method.ours(*shards, plan=plan)
    with noting(Ranks, "start_all_to_all"), noting(Pending, "wait"), noting(Bisecting, "choose"):
        method.ours(*shards, plan=plan)
    return events


def ranks_that_disagree():
    x, rank = torch.zeros(2, 1, 50, 8), dist.get_rank()
    plan = plan_of("contiguous", False)
    with pytest.raises(ValueError, match="an option"):
        sparse.pool(x, 4 + rank, plan=plan)
    with pytest.raises(ValueError, match="variant"):
        sparse.top_k(x, x, fz.sliding_window(4 + rank), 2, plan=plan)
    with pytest.raises(ValueError, match="failed on ranks" if rank else "50 tokens of this rank's"):
        sparse.top_k(x[:, :, : 49 + rank], x, "causal()", 2, plan=plan)
    with pytest.raises(ValueError, match="give top_k the same plan"):
        sparse.attention(x, x, x, sparse.top_k(x, x, "causal()", 2), "causal()", plan=plan)
    apart = fz.parallel.plan("full()", TOKENS, RANKS, layout="zigzag", kv_layout="contiguous")
    with pytest.raises(ValueError, match="leave kv_layout out"):
        sparse.vsa(x, x, x, x, 2, cube=5, plan=apart)


def keeps_no_steps_graph():
    plan, x = plan_of("contiguous", False), torch.zeros(2, 1, 50, 8)
    slopes = torch.ones(1, requires_grad=True) * 2
    chosen = sparse.top_k(x, x, "causal()", 2, plan=plan)
    sparse.attention(x, x, x, chosen, fz.causal() & fz.alibi(slopes), plan=plan)
    watched = weakref.ref(slopes)
    del slopes
    gc.collect()
    assert watched() is None


SETTINGS = [("zigzag", False), ("scattered", True)]
DEFINITIONS = [(name, *x) for name, x in itertools.product(METHODS, SETTINGS)]
DEFINITIONS += [(name, "balanced", False, 2) for name in ("dsa", "nsa", "csa")]  # an empty rank
CHOOSERS = ["dsa", "nsa", "nsa, overlapping", "csa", "qsa", "minimax", "vsa"]


@pytest.fixture(scope="module")
def outcomes():
    cases = {case: (equals_the_definition, *case) for case in DEFINITIONS}
    cases |= {name: (same_choices, name, "scattered") for name in CHOOSERS}
    others = (
        own_lists_with_a_learned_bias,
        order_of_events,
        ranks_that_disagree,
        keeps_no_steps_graph,
    )
    return launch(RANKS, cases | {f.__name__: (f,) for f in others})


@pytest.mark.parametrize("case", DEFINITIONS, ids=str)
def test_outputs_losses_and_gradients_equal_the_definition(outcomes, case):
    assert outcomes[case] == [case[0] != "hca"] * RANKS


@pytest.mark.parametrize("name", CHOOSERS)
def test_the_choices_are_those_of_one_process(outcomes, name):
    assert outcomes[name] == [True] * RANKS


@pytest.mark.parametrize(
    "name", ["own_lists_with_a_learned_bias", "ranks_that_disagree", "keeps_no_steps_graph"]
)
def test_what_the_ranks_assert_themselves(outcomes, name):
    assert outcomes[name] == [None] * RANKS


def test_the_keys_travel_during_selection(outcomes):
    for events in outcomes["order_of_events"]:
        at = events.index("choose")
        assert events[at - 1 : at + 2] == ["start_all_to_all", "choose", "wait"]


def test_the_balanced_layout_evens_out_ranking_and_reading():
    tokens, count = 16384, 1024
    cuts = torch.tensor([0, 10240, 11264, 12288, 13312, 14336, 15360, tokens])
    seen = torch.arange(tokens) - cuts[:-1].repeat_interleave(cuts.diff()) + 1

    def imbalance(work, **options):
        plan = fz.parallel.plan("documents(causal())", tokens, 4, cu_seqlens=cuts, **options)
        totals = torch.stack([plan.shard(work, rank, 0).sum() for rank in range(4)])
        return totals.max() / totals.float().mean()

    assert imbalance(seen, keys_per_query=count) < 1.05
    assert imbalance(seen.clamp(max=count), keys_per_query=count) < 1.05
