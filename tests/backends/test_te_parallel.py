"""The te backend on two ranks: under our context parallelism, and inside Megatron."""

import importlib
import importlib.util

import pytest
import torch
import torch.distributed as dist

import flexattn_zoo as fz
from tests import ranks
from tests.oracle import assert_matches, dense_attention, indices, make_qkv, same_document
from tests.te_on_cpu import IS_NATIVE, IS_THERE, te_device

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not IS_THERE, reason="needs TransformerEngine; `make install` fetches it"),
]

N, CUTS = 44, [0, 12, 44]
Q, K = indices(N)
SLOPES = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8])[:, None, None]


def inputs():
    return make_qkv(N, heads=4, kv_heads=2, dim=32, dtype=torch.float16, device=te_device())


class Shared(torch.autograd.Function):
    """A tensor that all ranks hold: their gradients add up."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)
        return grad


def on_all_ranks(plan, q, k, v, **options):
    """The whole output, from each rank's shard of the whole inputs."""
    rank = dist.get_rank()
    shards = (plan.shard(Shared.apply(x), rank, 2) for x in (q, k, v))
    own = fz.parallel.attention(*shards, plan, exchange="heads", backend="te", **options)
    assert fz.backends.last_used() == "te"
    parts = [torch.empty_like(own) for _ in range(2)]
    dist.all_gather(parts, own.detach())
    parts[rank] = own
    return plan.restore(parts, 2)


def alibi_keeps_each_heads_slope():
    plan = fz.parallel.plan("sliding_window(9) & alibi()", N, 2, layout="zigzag")
    visible, bias = (K <= Q) & (Q - K < 9), SLOPES * (K - Q)
    assert_matches(
        lambda *x: on_all_ranks(plan, *x),
        lambda *x: dense_attention(*x, visible, lambda s: s + bias.to(s))[0],
        inputs(),
    )


def sinks_learn_in_packed_documents():
    plan = fz.parallel.plan("documents(causal()) & sinks()", N, 2, cu_seqlens=CUTS, layout="zigzag")
    qkv, visible = inputs(), (K <= Q) & same_document(CUTS)
    assert_matches(
        lambda q, k, v, s: on_all_ranks(plan, q, k, v, params={"sinks_logits": Shared.apply(s)}),
        lambda q, k, v, s: dense_attention(q, k, v, visible, sinks=s)[0],
        [*qkv, torch.arange(4).to(qkv[0]).requires_grad_()],
    )


def backward_repeats_the_dropout():
    """With one-hot values the output is the dropped weights, which give dV."""
    plan, (q, k, _) = fz.parallel.plan("causal()", N, 2), inputs()
    q, k = (x[:, :1].expand(-1, 2, -1, -1).repeat(1, 1, 1, 2) for x in (q, k))
    v = torch.eye(N, 64).to(q).repeat(1, 2, 1, 1).requires_grad_()
    weights = on_all_ranks(plan, q, k, v, dropout_p=0.5)
    weights.sum().backward()
    torch.testing.assert_close(v.grad[..., 0], weights.sum(2)[..., :N], atol=0.02, rtol=0.01)
    assert not weights[0, 0].equal(weights[0, 1]), "the two ranks drew alike"


def other_exchanges_name_the_way_out():
    plan = fz.parallel.plan("causal()", N, 2)
    shards = [plan.shard(x, dist.get_rank(), 2) for x in inputs()]
    try:
        fz.parallel.attention(*shards, plan, backend="te")
    except ValueError as error:
        assert "exchange='heads'" in str(error)
    else:
        raise AssertionError("it ran")


def in_megatron(layout):
    runs = importlib.import_module("tests.megatron.runs")  # before TE, which it must not find
    te_device()

    def rule(module, scores, i, j):
        return (scores - SLOPES * (i - j)).masked_fill((j > i) | (i - j >= 9), -torch.inf)

    tokens = runs.harness.make_tokens(2, 32)
    expected = runs.whole(runs.oracle(rule), tokens)
    config = {"variant": "sliding_window(9) & alibi()", "backend": "te"}
    model = runs.ours(config | ({"exchange": "heads"} if "cp" in layout else {}), layout)
    for layer in model.decoder.layers:  # 16 bits around the attention alone, for a tight bound
        core = layer.self_attention.core_attention
        core.register_forward_pre_hook(lambda _, x: (*(t.half() for t in x[:3]), *x[3:]))
        core.register_forward_hook(lambda _, x, out: out.float())
    found = runs.megatron_split(model, tokens)
    assert fz.backends.last_used() == "te"
    pairs = [(found.gradients[name], grad) for name, grad in expected.gradients.items()]
    for ours, theirs in [(found.logits, expected.logits), *pairs]:
        assert (ours - theirs).abs().max() < 8 * torch.finfo(torch.float16).eps * theirs.abs().max()


OURS = [
    alibi_keeps_each_heads_slope,
    sinks_learn_in_packed_documents,
    backward_repeats_the_dropout,
    other_exchanges_name_the_way_out,
]
LAYOUTS = {"tp": {"tp": 2}, "cp": {"cp": 2}}
HAS_MEGATRON = bool(importlib.util.find_spec("megatron")) and not IS_NATIVE


@pytest.fixture(scope="module")
def outcomes():
    if IS_NATIVE and torch.cuda.device_count() < 2:
        pytest.skip("native TransformerEngine needs a GPU for each of two ranks")
    cases = {name: (in_megatron, layout) for name, layout in LAYOUTS.items() if HAS_MEGATRON}
    cases |= {function.__name__: (function,) for function in OURS}
    return ranks.launch(2, cases, backend="nccl" if IS_NATIVE else "gloo")


@pytest.mark.cuda
@pytest.mark.parametrize("name", [function.__name__ for function in OURS])
def test_the_heads_exchange(outcomes, name):
    assert outcomes[name] == [None, None]


@pytest.mark.skipif(not HAS_MEGATRON, reason="needs Megatron-Core, and TransformerEngine on CPU")
@pytest.mark.parametrize("name", LAYOUTS)
def test_megatron_with_backend_te_equals_dense_attention(outcomes, name):
    assert outcomes[name] == [None, None]
