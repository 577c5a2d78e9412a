"""Each primitive alone: ties, users' own lists, variants on lists, and bad input."""

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.backends import inverted
from tests.oracle import assert_matches, dense_attention, indices, make_qkv, same_document
from tests.sparse import dense

sparse = fz.sparse
N = 150
Q, K = indices(N)
CAUSAL = Q >= K


@pytest.fixture(params=["C++", "torch"])
def kernels(request, monkeypatch):
    """`where` for a sequence whose kernels are not yet prepared."""
    if request.param == "torch":
        monkeypatch.setenv("CXX", "")
    return {"plan": fz.plan("full()", N, batch=2)}


def listed(mask, count):
    """Rising, and with -1 last."""
    keys = torch.where(mask, torch.arange(mask.shape[-1]), 2**30)
    keys = torch.nn.functional.pad(keys, (0, count), value=2**30).sort().values[..., :count]
    return keys.masked_fill(keys == 2**30, -1).int()


def whole_numbers(*shapes):
    return [x.detach().round().float() for x in dense.randn(*shapes)]


@pytest.mark.parametrize("count", [1, 7, 70, 200])
def test_ties_go_to_the_lower_index(kernels, count):
    q, k = whole_numbers((2, 4, N, 4), (2, 1, N, 4))
    scores = dense.dots(q, k).unflatten(1, (2, 2)).sum(2)
    chosen = sparse.top_k(q, k, fz.causal(), count, groups=2, **kernels)
    assert torch.equal(chosen.indices, listed(dense.best(scores, CAUSAL, count), count))
    at = chosen.indices.long()
    assert torch.equal(chosen.scores, scores.gather(3, at.clamp(0)).masked_fill(at < 0, -torch.inf))


def test_zeros_of_either_sign_tie_and_minus_infinity_is_never_chosen(kernels):
    table = torch.tensor([-0.0, 0.0, -torch.inf, -0.0, -1.0] * (N // 5))
    ranking = fz.from_flex(score_mod=lambda s, b, h, q, k: table[k])
    q, k, _ = make_qkv(N, batch=2, heads=1, dtype=torch.float32)
    assert sparse.top_k(q, k, ranking, 4, **kernels).indices[1, 0, 9].tolist() == [0, 1, 3, 5]
    assert (sparse.top_k(q, k, ranking, N, **kernels).indices >= 0).sum(3).eq(120).all()


@pytest.mark.parametrize("taps", [None, [1, 2, 0, -1, 3, 1]])
def test_a_block_scores_by_its_visible_keys_alone(kernels, taps):
    q, k = whole_numbers((2, 1, N, 4), (2, 1, N, 4))
    scores = dense.dots(q, k)
    if taps:
        padded = torch.nn.functional.pad(scores * CAUSAL, (0, 4))
        scores = padded.unfold(3, 6, 4) @ torch.tensor(taps).float()
    else:
        scores = dense.in_blocks(scores.masked_fill(~CAUSAL, -torch.inf), 4, -torch.inf).amax(4)
    blocks = torch.arange(38)
    want = dense.best(scores, blocks <= Q // 4, 5, (blocks == 0) & (Q >= 0))
    first = fz.from_flex(lambda b, h, q, k: k == 0)
    chosen = sparse.top_k(q, k, fz.causal(), 5, block=4, taps=taps, always=first, **kernels)
    assert torch.equal(chosen.indices, listed(want, 5))
    assert chosen.bounds[0, -1].tolist() == [148, 150]


def own_lists(block, count=4):
    """In no order, with -1 anywhere, and with an empty one. Also as a mask for four heads."""
    blocks = -(-N // block)
    lists = dense.randn((2, 2, N, blocks + 2), seed=3)[0].argsort()[..., :count]
    lists = lists.masked_fill((lists >= blocks) | (Q == 77), -1)
    shown = dense.per_token(dense.as_mask(lists, blocks), block, N)
    return sparse.Chosen(lists, block), dense.per_head(shown, 4)


@pytest.mark.parametrize("block", [1, 4, 32])
def test_attention_over_a_users_lists_under_a_variant(kernels, block, monkeypatch):
    monkeypatch.setattr(inverted, "MOST_ELEMENTS", 2 * 4 * N * 24 * 3)  # blocks take two calls
    chosen, shown = own_lists(block)

    def ours(q, k, v, table, sinks):
        bias = fz.from_flex(score_mod=lambda s, b, h, q, k: s + table[h, (q - k) % 8])
        variant = fz.causal() & fz.softcap(2.0) & bias & fz.sinks(sinks)
        return sparse.attention(q, k, v, chosen, variant, scale=0.4, **kernels)

    def want(q, k, v, table, sinks):
        change = lambda s: 2 * (s / 2).tanh() + table[:, (Q - K) % 8]  # noqa: E731
        return dense_attention(q, k, v, shown & CAUSAL, change, scale=0.4, sinks=sinks)[0]

    qkv = make_qkv(N, batch=2, heads=4, kv_heads=2, dim=20, v_dim=24)
    assert_matches(ours, want, [*qkv, *dense.randn((4, 8), (4,))])


@pytest.mark.parametrize("block", [1, 32])
def test_dropout_draws_what_dense_attention_draws(kernels, block):
    (chosen, shown), draws = own_lists(block), {"dropout_p": 0.3, "dropout_seed": 5}
    assert_matches(
        lambda *x: sparse.attention(*x, chosen, fz.full(), **draws, return_lse=True, **kernels),
        lambda *x: fz.attention(*x, fz.dense_mask(shown), **draws, return_lse=True),
        make_qkv(N, batch=2, heads=4),
    )


@pytest.mark.parametrize(("block", "groups"), [(1, 2), (4, 4)])
def test_probabilities_and_their_gradients(kernels, block, groups):
    chosen, shown = own_lists(block)

    def ours(q, k, v):
        lse = sparse.attention(q, k, v, chosen, fz.causal(), return_lse=True, **kernels)[1]
        return sparse.probabilities(q, k, lse, chosen, fz.causal(), groups=groups, **kernels)

    def want(q, k, v):
        eye = torch.eye(N, dtype=q.dtype).expand(2, 2, N, N)
        p = dense_attention(q, k, eye, shown & CAUSAL)[0].unflatten(1, (groups, -1)).mean(2)
        at = dense.per_head(chosen.indices, groups).long()
        return dense.in_blocks(p, block).sum(4).gather(3, at.clamp(0)) * (at >= 0)

    assert_matches(ours, want, make_qkv(N, batch=2, heads=4, kv_heads=2))


def test_merge_is_one_softmax_even_where_every_part_is_empty():
    near = fz.from_flex(lambda b, h, q, k: (k < q) & (q - k < 9))
    far = fz.from_flex(lambda b, h, q, k: q - k >= 9)
    assert_matches(
        lambda *x: sparse.merge(*(fz.attention(*x, v, return_lse=True) for v in (near, far))),
        lambda *x: dense_attention(*x, Q > K),
        make_qkv(N),
    )


def test_pooled_keys_go_to_fz_attention_and_restart_in_each_document():
    cuts, ends = [0, 3, 13, 21], torch.tensor([6, 10, 16, 20])  # of the complete blocks of 4

    def ours(q, k, v):
        keys, values = (sparse.pool(x, 4, cu_seqlens=cuts) for x in (k, v))
        assert keys.positions.tolist() == [[0, 0, 4, 8, 0, 4]]
        return fz.attention(q, keys, values, fz.documents(fz.causal()), cu_seqlens=cuts)

    def want(q, k, v):
        keys, values = (x[:, :, ends[:, None] - torch.arange(4)].mean(3) for x in (k, v))
        return dense_attention(q, keys, values, (same_document(cuts) & dense.tril(21))[:, ends])[0]

    assert_matches(ours, want, make_qkv(21))


def test_a_variant_that_reads_the_documents_means_what_it_does_to_fz_attention():
    variant = (fz.documents(fz.causal()) | fz.sliding_window(3)) & fz.chunked(9) & fz.alibi()
    every = torch.arange(21).expand(1, 1, 21, 21)
    assert_matches(
        lambda *x: sparse.attention(*x, every, variant, cu_seqlens=[0, 5, 21]),
        lambda *x: fz.attention(*x, variant, cu_seqlens=[0, 5, 21]),
        make_qkv(21),
    )


def test_a_tensor_changed_before_its_scores_are_read_is_an_error():
    q, k, _ = (x.detach() for x in make_qkv(8))
    chosen = sparse.top_k(q, k, fz.causal(), 2)
    k.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        chosen.scores  # noqa: B018


def test_scores_read_the_closure_as_top_k_found_it():
    (q, k, _), found = make_qkv(8, heads=1), []
    for gain in dense.randn((), ()):
        ranking = fz.from_flex(score_mod=lambda s, b, h, q, k: s * gain)  # noqa: B023
        found.append((sparse.top_k(q, k, ranking, 8), gain))
    for chosen, own in found:
        torch.testing.assert_close(chosen.scores, dense.dots(q, k) * own)


def test_short_documents_take_no_room_in_pooling():
    sizes = []
    cuts = [0, *range(70, 200, 2)]
    pooled = sparse.pool(
        torch.ones(1, 1, 198, 4),
        64,
        lambda x, _: sizes.append(x.shape) or x.sum(3),
        cu_seqlens=cuts,
    )
    assert sizes == [(1, 1, 1, 64, 4)]
    assert pooled.values[0, 0, :, 0].tolist() == [64] + [0] * 65


def edited():
    chosen = sparse.top_k(X, X, "causal()", 2)
    chosen.indices[..., 1] = 0
    return chosen


X = torch.zeros(1, 2, 8, 4)
BY_HEAD = fz.from_flex(lambda b, h, q, k: k <= q - h)
LIST = torch.zeros(1, 1, 8, 1, dtype=torch.int64)


def attend(chosen, k=X, **where):
    return sparse.attention(X, k, k, chosen, fz.causal(), **where)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: attend(LIST.repeat(1, 1, 1, 2)), "twice"),
        (lambda: attend(LIST + 8), "out of range: there are 8 keys"),
        (lambda: attend(LIST + 2**32), "out of range"),
        (lambda: attend(LIST - 2), "out of range"),
        (lambda: attend(sparse.Chosen(LIST + 2, 4)), "there are 2 blocks"),
        (lambda: attend(LIST.float()), "int32 or int64"),
        (lambda: attend(LIST[0]), r"\[batch, groups, queries, count\]"),
        (lambda: attend(LIST[:, :, :7]), r"must be \[1, groups, 8, count\]"),
        (lambda: attend(None, sparse.pool(X, 2), cu_seqlens=[0, 3, 8]), "other documents"),
        (lambda: attend(sparse.top_k(X, X, "causal()", 2), sparse.pool(X, 2)), "single tokens"),
        (lambda: attend(LIST, cu_seqlen=[0, 8]), "cu_seqlen"),
        (lambda: attend(LIST, data={"unread": X}), "unread"),
        (lambda: attend(LIST, backend="sdpa"), "'sdpa' cannot run this"),
        (lambda: sparse.top_k(X, X, "causal()", 0), "count"),
        (lambda: sparse.top_k(X, X, "causal()", 2, groups=3), "must divide"),
        (lambda: sparse.top_k(X, X, "sinks()", 2), "takes no sinks"),
        (lambda: sparse.top_k(X, X, "causal()", 2, block=4, taps=[1]), "one for each"),
        (lambda: sparse.top_k(X[:, :, :1], X, "causal()", 2), "q_offset"),
        (lambda: sparse.pool(X, 2, lambda x, valid: x), "drop dimension 3"),
        (lambda: sparse.pool(X[0], 2), r"\[batch, heads, tokens, dim\]"),
        (lambda: sparse.minimax(X, X, X, X, X, 2, BY_HEAD), "cannot differ by head"),
        (lambda: sparse.minimax(X, X, X, X[:, :1], X), "each of k's 2 heads"),
        (lambda: attend(edited()), "twice"),
        (
            lambda: attend(sparse.top_k(X, X, "causal()", 2), cu_seqlens=[0, 3, 8]),
            "other documents",
        ),
        (lambda: sparse.top_k(X, sparse.pool(X, 2), fz.padding(5, "left"), 2), "left padding"),
        (lambda: sparse.merge(X, X), "return_lse=True"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        call()
