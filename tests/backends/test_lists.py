"""Our Triton kernels for lists of keys, against dense attention and a stable sort.

The interpreter pays for each query, so most cases have a few at the end of many keys.
"""

import importlib
import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import flexattn_zoo as fz
from flexattn_zoo.backends.lists import selecting, tiles
from tests.backends import cases
from tests.interpreter import ENVIRONMENT, lists_device
from tests.oracle import assert_matches, dense_attention, indices, make_qkv, with_gradients
from tests.ranks import launch
from tests.sparse.cases import METHODS

sparse, OURS = fz.sparse, {"backend": "lists"}


def qkv(*lengths, dtype=torch.float32, **sizes):
    return make_qkv(*lengths, **sizes, dtype=dtype, device=lists_device())


def drawn(*sizes, seed=0):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(seed)).to(lists_device())


def any_lists(rows, count, among, keys, block=1):
    """Lists in no order with -1 among them, and `[*rows, keys]`: which keys are on each."""
    lists = drawn(*rows, among + 1).argsort()[..., :count] - 1
    is_listed = (lists[..., None].cpu() == torch.arange(keys) // block).any(3)
    return sparse.Chosen(lists, block), is_listed


def everything_at_once():
    """Uneven heads and sizes, a mask by head, tables of each kind, dropout and the log-sum-exp."""
    (q, k), h = indices(2, 150, 148), torch.arange(6)[:, None, None]
    chosen, listed = any_lists((2, 2, 2), 90, 150, 150)
    visible = listed.repeat_interleave(3, 1) & (k <= q) & ((k - q) % 5 != h)
    keep = cases.kept_pairs((2, 6, 2, 150), 0.25, 7, q_offset=148)
    tables = [drawn(*sizes, seed=1).requires_grad_() for sizes in ((6, 40), (2, 150), (6,))]

    def ours(*x):
        def change(s, b, h, q, k):
            return x[5][h] * (s + x[3][h, (k - q) // 4]).tanh() + x[4][b, k]

        variant = fz.causal() & fz.from_flex(lambda b, h, q, k: (k - q) % 5 != h, change)
        options = {"dropout_p": 0.25, "dropout_seed": 7, "q_offset": "end", "return_lse": True}
        return sparse.attention(*x[:3], chosen, variant, **options, **OURS)

    def dense(*x):
        def change(s):
            return x[5][:, None, None] * (s + x[3][:, (k - q) // 4]).tanh() + x[4][:, None, None]

        return dense_attention(*x[:3], visible, change, keep=keep.to(x[0]) / 0.75)

    leaves = [*qkv(2, 150, batch=2, heads=6, kv_heads=2, dim=40, v_dim=20), *tables]
    with mock.patch.object(tiles, "capability", lambda _: (8, 0)):  # the other cases get an H100's
        assert_matches(ours, dense, leaves)


def the_latent_form():
    """DeepSeek's heads in bfloat16, with values that are a view of the keys."""
    chosen, listed = any_lists((1, 1, 1), 40, 70, 70)
    assert_matches(
        lambda q, k: sparse.attention(q, k, k[..., :512], chosen, fz.full(), **OURS),
        lambda q, k: dense_attention(q, k, k[..., :512], listed)[0],
        qkv(1, 70, heads=128, kv_heads=1, dim=576, dtype=torch.bfloat16)[:2],
    )


def blocks_strides_and_sinks():
    """In float16, with tokens outermost in q, gaps in k's rows, and v off its alignment."""
    (q, k), (chosen, listed) = indices(2, 100, 98), any_lists((1, 1, 2), 4, 5, 100, block=24)
    sinks, options = drawn(2), {"q_offset": "end", "return_max_logits": True}

    def ours(x, y, z):
        x, y = x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3), y.mT.contiguous().mT
        out, largest = sparse.attention(
            *(x, y, F.pad(z, (1, 0))[..., 1:], chosen, fz.causal() & fz.sinks()),
            **{"params": {"sinks_logits": sinks}, **options, **OURS},
        )
        scores = (x.float() @ y.float().mT / 4).cpu().masked_fill(~listed | (k > q), -math.inf)
        torch.testing.assert_close(largest.cpu(), scores.amax((0, 2, 3)))
        return out

    assert_matches(
        ours,
        lambda *x: dense_attention(*x, listed & (k <= q), sinks=sinks)[0],
        qkv(2, 100, kv_heads=1, dtype=torch.float16),
    )


def nan_in_what_is_hidden():
    """Every key is listed, and a query that sees none has NaN in its gradient too."""
    (q, k), h = indices(3, 9), torch.arange(2)[:, None, None]
    chosen = torch.arange(9, device=lists_device()).expand(1, 1, 3, 9)
    for mask in (lambda b, h, q, k: k < 3 * q, lambda b, h, q, k: k < 3 * q - 3 * h):
        visible, leaves = mask(0, h, q, k).expand(1, 2, 3, 9), qkv(3, 9, kv_heads=1)
        sees, seen = (x.to(chosen.device) for x in (visible.any(3), visible.any(2).any(1)))
        spoilt = [
            x.detach().where(is_real[..., None], math.nan).requires_grad_()
            for x, is_real in zip(leaves, (sees, seen, seen), strict=True)
        ]
        out = sparse.attention(*spoilt, chosen, fz.from_flex(mask), q_offset=0, **OURS)
        want, grad = dense_attention(*leaves, visible)[0], drawn(*out.shape)
        got = torch.autograd.grad(out, spoilt, grad.where(sees[..., None], math.nan))
        torch.testing.assert_close((out, got), (want, torch.autograd.grad(want, leaves, grad)))


def deterministic_sums():
    """The queries' order is that of the programs, and so of their atomic additions."""
    (x, y, z), table = qkv(5, 20, heads=1), drawn(20).requires_grad_()
    grad = drawn(1, 1, 5, 16) * 10.0 ** torch.arange(-9, -4).to(x)[:, None]
    chosen, variant = torch.arange(20).to(x.device).expand(1, 1, 5, 20), by_key(table)

    def gradients(order):
        out = sparse.attention(x[:, :, order], y, z, chosen, variant, **OURS)
        return torch.autograd.grad(out, (y, z, table), grad[:, :, order])

    torch.use_deterministic_algorithms(True)
    try:
        first, second = gradients([0, 1, 2, 3, 4]), gradients([4, 2, 3, 0, 1])
    finally:
        torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    out = dense_attention(x, y, z, None, lambda s: s + table)[0]
    want = torch.autograd.grad(out, (y, z, table), grad)
    torch.testing.assert_close([1e5 * g for g in first], [1e5 * g for g in want])


def by_key(table):
    return fz.from_flex(None, lambda s, b, h, q, k: s + table[k])


def activations():
    """One for each head, on whole scores, which meet their kinks."""
    functions = [F.gelu, F.silu, F.softplus, F.elu, F.relu6, F.leaky_relu, F.mish, torch.atan]
    functions += [lambda s: F.gelu(s, approximate="tanh"), lambda s: F.softplus(s, 2, 5)]
    x, y = torch.ones(1, 10, 1, 1), torch.arange(-8.0, 8).view(1, 1, 16, 1)

    def change(s, b, h, q, k):
        return sum(torch.where(h == n, f(s), 0) for n, f in enumerate(functions))

    assert_matches(
        lambda *x: sparse.top_k(*x, fz.from_flex(None, change), 16, **OURS).scores,
        lambda x, y: sum(f((x @ y.mT)[:, n : n + 1]) for n, f in enumerate(functions)),
        [z.to(lists_device()).requires_grad_() for z in (x, y)],
    )


def probabilities_over_several_key_heads():
    (q, k), h = indices(2, 80, 78), torch.arange(6)[:, None, None]
    chosen, listed = any_lists((1, 1, 2), 70, 80, 80)
    variant, at = fz.from_flex(lambda b, h, q, k: (q + k) % 8 > h), chosen.indices.long()

    def dense(x, y, lse):
        weights = (x @ y.repeat_interleave(3, 1).mT / 4 - lse[..., None]).exp()
        weights = (weights * (listed & ((q + k) % 8 > h)).to(x)).mean(1, keepdim=True)
        return weights.gather(3, at.clamp(min=0)) * (at >= 0)

    assert_matches(
        lambda *x: sparse.probabilities(*x, chosen, variant, q_offset="end", **OURS),
        dense,
        [*qkv(2, 80, heads=6, kv_heads=2)[:2], (drawn(1, 6, 2) + 3).requires_grad_()],
    )


def best(scores, count):
    """Rising, with -1 last. A forced key has 1e100."""
    values, at = (x[..., :count] for x in scores.cpu().sort(descending=True, stable=True))
    at = at.masked_fill(values == -math.inf, 10**9).sort().values
    return F.pad(at.masked_fill(at == 10**9, -1), (0, count - at.shape[-1]), value=-1).int()


def whole_numbers(*sizes, seed=0):
    return drawn(*sizes, seed=seed).round()


@fz.score
def lightning(s, b, h, q, k, *, weight: fz.PerQuery):
    return weight[b, q, h] * s.relu()


def deepseeks_indexer():
    """Whole numbers are exact, and some tie at the cut. A query alone makes the same choice."""
    x, y = (whole_numbers(1, *sizes).bfloat16() for sizes in ((64, 3, 128), (1, 4200, 128)))
    weight, (q, k) = whole_numbers(1, 3, 64), indices(3, 4200, 4197)
    scores = ((x.double() @ y.double().mT).relu() * weight.mT[..., None]).sum(1, keepdim=True)
    want = best(scores.cpu().masked_fill(k > q, -math.inf), 2048)
    for first in (0, 2):
        where = {"data": {"weight": weight[:, first:]}, "q_offset": "end", "scale": 1.0, **OURS}
        got = sparse.top_k(x[:, :, first:], y, fz.causal() & lightning(), 2048, **where)
        assert torch.equal(got.indices.cpu(), want[:, :, first:])


def special_scores():
    table = torch.tensor([-0.0, 1e-40, 0, -math.inf, 3e38, math.inf, -1, math.nan, -0.0, -3e38])
    x, y, there = *qkv(1, 10, heads=1)[:2], table.to(lists_device())
    variant = fz.from_flex(None, lambda s, b, h, q, k: torch.where(s == s, there[k], s))
    order = [5, 7, 4, 1, 0, 2, 8, 6, 9]
    for count in (1, 2, 5, 6, 10):
        got = sparse.top_k(x, y, variant, count, **OURS).indices.flatten().tolist()
        assert got == sorted(order[:count]) + [-1] * (count - 9)


def blocks_taps_and_forced_keys():
    """Two groups that each span two key heads, with masks by head."""
    x, y = whole_numbers(1, 12, 3, 16), whole_numbers(1, 4, 300, 16, seed=1)
    (q, k), h = indices(3, 300, 297), torch.arange(12)[:, None, None]

    def shown(b, h, q, k):
        return (k <= q) & (k > 140) & (k % 7 > h % 6)

    def always(b, h, q, k):
        return (k == q - 250) & (h == 7)

    def of_blocks(x, size, fill):
        return F.pad(x, (0, 20 + size - 40), value=fill).unfold(-1, size, 40)

    visible = shown(0, h, q, k).unflatten(0, (2, 6))
    scores = (x @ y.repeat_interleave(3, 1).mT).cpu().double().view(2, 6, 3, 300)
    scores, seen = (scores * visible).sum(1), visible.any(1)
    forced = of_blocks(always(0, h, q, k).unflatten(0, (2, 6)).any(1), 40, False).any(-1)
    taps = torch.arange(50.0) % 3 - 1
    by_taps = (
        (of_blocks(scores, 50, 0) * taps).sum(-1).where(of_blocks(seen, 50, 0).any(-1), -math.inf)
    )
    by_most = of_blocks(scores.where(seen, -math.inf), 40, -math.inf).amax(-1)
    for weights, ranks in ((None, by_most), (taps.tolist(), by_taps)):
        options = {"groups": 2, "block": 40, "taps": weights, "always": fz.from_flex(always)}
        got = sparse.top_k(x, y, fz.from_flex(shown), 3, scale=1.0, q_offset=297, **options, **OURS)
        assert torch.equal(got.indices[0].cpu(), best(ranks.masked_fill(forced, 1e100), 3))


def strips_and_documents():
    ids = torch.tensor([[0] * 130 + [1] * 25 + [-1] * 5])
    x, y, (q, k) = whole_numbers(1, 2, 160, 16), whole_numbers(1, 1, 160, 16), indices(160)
    visible = (ids == ids.T) & (ids >= 0) & (k <= q)
    with mock.patch.object(selecting, "SCRATCH", 1):
        where = {"data": {"document_ids": ids}, "groups": 2, "scale": 1.0, **OURS}
        got = sparse.top_k(x, y, fz.documents(fz.causal()), 70, **where).indices
    assert torch.equal(got.cpu(), best((x @ y.mT).cpu().where(visible, -math.inf), 70))


def queries_that_share_their_lists():
    """VSA, with a document that ends inside a cube, and padding."""
    ids, method = torch.tensor([[0] * 5 + [-1] * 2 + [1] * 70]), METHODS["vsa"]
    leaves = [x.detach().to(lists_device()).requires_grad_() for x in method.inputs(1, 77)]
    leaves = [x.detach().float().requires_grad_() for x in leaves]
    got = with_gradients(method.ours(*leaves, data={"document_ids": ids}, **OURS), leaves)
    on_host = [x.detach().cpu().requires_grad_() for x in leaves]
    want = with_gradients(method.expected(ids, *on_host), on_host)
    torch.testing.assert_close(got, want, check_device=False)


def moba():
    def attend(backend):
        return lambda *x: fz.attention(*x, fz.moba(8, 3), q_offset="end", backend=backend)

    assert_matches(attend("lists"), attend("reference"), qkv(2, 41, kv_heads=1))


def refusals():
    x, y, z = qkv(2, 4)
    rare = fz.from_flex(None, lambda s, b, h, q, k: s.erfinv())
    with pytest.raises(ValueError, match="only lists of chosen keys"):
        fz.attention(x, y, z, fz.full(), **OURS)
    with pytest.raises(ValueError, match=r"cannot write `erfinv`.*'tiled'"):
        sparse.top_k(x, y, rare, 2, **OURS)
    with pytest.raises(ValueError, match="no float64"):
        sparse.top_k(x.double(), y.double(), fz.full(), 2, **OURS)


def operators(name):
    getattr(importlib.import_module("tests.backends.lists_operators"), name)()


KERNELS = [everything_at_once, the_latent_form, blocks_strides_and_sinks, nan_in_what_is_hidden]
KERNELS += [deterministic_sums, probabilities_over_several_key_heads, deepseeks_indexer]
KERNELS += [special_scores, blocks_taps_and_forced_keys, strips_and_documents]
KERNELS += [queries_that_share_their_lists, moba, activations, refusals]
CASES = {case.__name__: (case,) for case in KERNELS}
CASES |= {
    name: (operators, name) for name in ("floats", "integers", "booleans_casts_and_constants")
}


@pytest.fixture(scope="module")
def outcomes():
    return launch(1, CASES, env=ENVIRONMENT, backend=None)


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize("case", CASES)
def test_it_matches(outcomes, case):
    assert outcomes[case] == [None]
