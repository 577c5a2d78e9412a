"""`fz.check` of functions and modules made of `fz.sparse`'s primitives."""

import re

import pytest
import torch
from torch import nn

import flexattn_zoo as fz
from flexattn_zoo.sparse.methods.dsa import lightning
from tests.sparse import dense
from tests.sparse.cases import IDS, METHODS

sparse, CAUSAL = fz.sparse, fz.causal()
TOKENS, BLOCK = 72, 8
QKV = dense.randn(*[(2, 2, TOKENS, 16)] * 3, dtype=torch.float32)


def check(function, inputs=QKV, **keywords):
    return fz.check(function, inputs=inputs, **{"backends": ()} | keywords)


def named(finding):
    """The token that leaks, and the query that it reaches."""
    assert finding.status == "FAIL", finding
    return [int(re.search(rf"{word} (\d+)", finding.message)[1]) for word in ("token", "query")]


@pytest.mark.parametrize(
    "name", [n if n == "dsa" else pytest.param(n, marks=pytest.mark.slow) for n in METHODS]
)
def test_no_false_alarm_on_the_published_methods(name):
    method, keywords = METHODS[name], {"forbid": "documents"} if name == "vsa" else {}
    report = fz.check(method.ours, inputs=method.inputs(1, 100, torch.float32), **keywords)
    others = {f.topic: f.status for f in report.findings if f.status != "pass"}
    expected = {"vsa": {"future": "note", "decoding": "skip"}}
    expected["dsa, more than there are"] = {"lists": "note"}
    assert others == expected.get(name, {}), report


def test_vsa_fails_unless_it_may_see_the_future():
    assert check(METHODS["vsa"].ours, METHODS["vsa"].inputs(1, 70))["future"].status == "FAIL"


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("nsa", torch.float32), ("dsa", torch.bfloat16)])
def test_no_false_alarm_with_given_documents_and_padding(name, dtype):
    inputs = METHODS[name].inputs(*IDS.shape, dtype)
    report = fz.check(METHODS[name].ours, inputs=inputs, data={"document_ids": IDS})
    assert {finding.status for finding in report.findings} == {"pass"}, report


@fz.mask
def begun_blocks(b, h, q, k):
    return k // BLOCK <= q // BLOCK


@fz.mask
def next_at_37(b, h, q, k):
    return (k <= q) | ((q == 37) & (k == 38))


@fz.mask
def opening(b, h, q, k):
    return k < 4


def unfinished_blocks_shown(q, k, v):
    keys, values = (sparse.pool(x, BLOCK, partial=True) for x in (k, v))
    return sparse.attention(q, keys, values, None, begun_blocks())


def pooled_by_reshape(q, k, v):
    keys = k.unflatten(2, (-1, BLOCK)).mean(3).repeat_interleave(BLOCK, 2)
    return fz.attention(q, keys, v, CAUSAL)


def softmax_before_the_mask(q, k, v):
    weight = (q @ k.mT).softmax(3).tril().sum(3).mT.detach()
    ranking = CAUSAL & lightning()
    chosen = sparse.top_k(q, k, ranking, 4, data={"index_weight": weight})
    return sparse.attention(q, k, v, chosen, CAUSAL)


def maximum_before_the_mask(q, k, v):
    scores = (q @ k.mT).unflatten(3, (-1, BLOCK)).amax(4)
    is_begun = torch.arange(TOKENS // BLOCK) * BLOCK <= torch.arange(TOKENS)[:, None]
    best = scores.masked_fill(~is_begun, -torch.inf).topk(2).indices
    return sparse.attention(q, k, v, sparse.Chosen(best, BLOCK), CAUSAL)


def maximum_over_begun_blocks(q, k, v):
    chosen = sparse.top_k(q, k, begun_blocks(), 2, block=BLOCK, groups=2)
    return sparse.attention(q, k, v, chosen, CAUSAL)


def own_list(q, k, v):
    around = (torch.arange(TOKENS)[:, None] + torch.arange(-1, 2)) % TOKENS
    around[0, 0] = -1
    return sparse.attention(q, k, v, around.expand(2, 1, -1, -1), fz.full())


def pooled_queries(q, k, v):
    chosen = sparse.top_k(sparse.pool(q, BLOCK), k, CAUSAL, 4)
    return sparse.attention(q, k, v, chosen, CAUSAL)


@pytest.mark.parametrize(
    ("function", "cause", "reach"),
    [
        (unfinished_blocks_shown, "of v changes the output", BLOCK),
        (pooled_by_reshape, "of k changes the output", BLOCK),
        (softmax_before_the_mask, "of k changes the list of top_k by causal() & ", TOKENS),
        (maximum_before_the_mask, "of k changes the output", BLOCK),
        (maximum_over_begun_blocks, "of k changes the list of top_k by begun_blocks()", BLOCK),
        (own_list, "of k or v changes the output", 2),
        (pooled_queries, "of q changes the output", BLOCK),
    ],
)
def test_it_names_the_later_token_that_leaks(function, cause, reach):
    report = check(function)
    token, query = named(report["future"])
    assert cause in report["future"].message and 0 < token - query < reach and not report.ok


@pytest.mark.parametrize(("ranking", "leak"), [(fz.full(), None), (next_at_37(), [38, 37])])
def test_causal_attention_does_not_excuse_the_ranking(ranking, leak):
    def select(q, k, v):
        sparse.top_k(q, k, CAUSAL, 4)
        return sparse.attention(q, k, v, sparse.top_k(q, k, ranking, 38), CAUSAL)

    finding = check(select)["future"]
    token, query = named(finding)
    assert finding.message.startswith(f"top_k 2 of 2 by {ranking} chooses") and token > query
    assert leak in (None, [token, query])


def test_a_pooled_block_that_is_ranked_before_its_end():
    finding = check(lambda q, k: sparse.top_k(q, sparse.pool(k, BLOCK), begun_blocks(), 2), QKV[:2])
    assert named(finding["future"]) == [BLOCK - 1, 0]


def test_a_leak_only_across_the_edge_of_a_block():
    def select(q, k, v):
        out = sparse.attention(q, k, v, sparse.top_k(q, k, CAUSAL, 2, block=23), CAUSAL)
        return out + v.roll(-1, 2) * (torch.arange(TOKENS) % 23 == 22)[:, None]

    assert named(check(select)["future"]) == [69, 68]


def test_a_later_key_that_is_forced_and_then_hidden_is_no_leak():
    def select(q, k, v):
        return sparse.attention(q, k, v, sparse.top_k(q, k, CAUSAL, 8, always=opening()), CAUSAL)

    assert check(select).ok


def test_unfinished_blocks_under_a_causal_mask_break_decoding():
    def coarse(q, k, v):
        keys, values = (sparse.pool(x, BLOCK, partial=True) for x in (k, v))
        return fz.attention(q, keys, values, CAUSAL)

    report = check(coarse)
    assert report["future"].status == "pass" and report["decoding"].status == "FAIL"


@pytest.mark.parametrize("given", [{}, {"cu_seqlens": [0, 30, TOKENS]}], ids=["sampled", "given"])
def test_a_top_k_that_lacks_the_boundaries(given):
    def select(q, k, v, **where):
        return sparse.attention(q, k, v, sparse.top_k(q, k, CAUSAL, 4).indices, CAUSAL, **where)

    report = check(select, **given)
    token, query = named(report["documents"])
    start = int(re.search(r"is tokens (\d+)", report["documents"].message)[1])
    assert token < start <= query and "the list of top_k" in report["documents"].message
    assert report["future"].status == "pass" and check(select, forbid="future", **given).ok


def test_a_leak_from_padding_in_the_second_row():
    ids = torch.tensor([[0] * TOKENS, [-1] * 5 + [0] * (TOKENS - 5)])
    report = check(lambda x, data: x.cumsum(2), QKV[0], data={"document_ids": ids})
    assert named(report["documents"]) == [0, 5] and "(row 1)" in report["documents"].message


def test_documents_are_required_only_of_what_takes_them_or_on_request():
    assert check(lambda x: x, QKV[0])["documents"].status == "skip"
    assert check(lambda x: x, QKV[0], forbid="documents")["documents"].status == "FAIL"


class Selector(nn.Module):
    """Takes `[tokens, batch, width]`, as in Megatron."""

    def __init__(self, loss=True, drift=0.0):
        super().__init__()
        self.project, self.index, self.drop = nn.Linear(8, 24), nn.Linear(8, 16), nn.Dropout(0.3)
        self.loss, self.drift = loss, drift
        self.register_buffer("shift", torch.zeros(8))

    def forward(self, x, **where):
        x = x.transpose(0, 1)[:, None]
        self.shift += self.drift
        q, k, v = self.project(self.drop(x)).chunk(3, 3)
        chosen = sparse.top_k(*self.index(x + self.shift).chunk(2, 3), CAUSAL, 4, **where)
        out, lse = sparse.attention(q, k, v, chosen, CAUSAL, return_lse=True, **where)
        return out, self.loss and sparse.indexer_loss(q, k, lse, chosen, CAUSAL, **where)


def test_a_module_with_dropout_passes_and_is_left_as_it_was():
    module, x = Selector(), torch.randn(40, 2, 8)
    state = torch.get_rng_state()
    report = fz.check(module, inputs=x)
    assert report.ok and report["documents"].status == report["finite"].status == "pass"
    assert (report.variant, report.setting) == ("Selector", "40 tokens in x, on cpu")
    assert all(p.grad is None and p.dtype == torch.float32 for p in module.parameters())
    assert state.equal(torch.get_rng_state())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_that_cancels_and_a_wider_output_are_no_alarm(dtype):
    def select(q, k, v, bias, **where):
        chosen = sparse.top_k(q, k, CAUSAL, 16, **where)
        return sparse.attention(q, k + bias, v, chosen, CAUSAL, **where).float()

    report = fz.check(select, inputs=dense.randn(*[(2, 4, 300, 32)] * 3, (32,), dtype=dtype))
    assert report.ok and report["auto"].status == "pass", report


def test_an_indexer_without_its_loss_is_noted():
    finding = check(Selector(loss=False).eval(), torch.randn(40, 2, 8))["finite"]
    assert finding.status == "note" and "index.weight, index.bias;" in finding.message


def test_state_that_changes_the_choice_fails_recomputation_and_is_put_back():
    module = Selector(drift=1.0)
    finding = check(module, torch.randn(40, 2, 8))["recomputation"]
    assert finding.status == "FAIL" and finding.message.startswith("top_k by causal()")
    assert not module.shift.any()


def test_captured_float32_weights_and_as_many_features_as_tokens():
    project, gain = nn.Linear(16, 16), torch.randn(3, 16)
    report = check(lambda x, gain: project(x).cumsum(1) * gain[0], (torch.randn(2, 16, 16), gain))
    assert report.ok and report.setting.startswith("16 tokens in x,")
    assert not check(lambda x: project(x).flip(1), torch.randn(2, 16, 16)).ok


def test_a_loss_that_is_nan_at_an_unfilled_list():
    def loss(q, k):
        return (0 * sparse.top_k(q, k, CAUSAL, 4).scores.log_softmax(3)).sum()

    assert "the output is not finite" in check(loss, QKV[:2])["finite"].message


def test_an_error_is_reported_with_the_users_line():
    assert "lambda x: x.view(5, 7)" in check(lambda x: x.view(5, 7), QKV[0])["finite"].message


@pytest.mark.parametrize("wrong", ["gradient of v", "other keys"])
def test_a_backend_that_differs_from_the_reference(wrong):
    def select(q, k, v, backend="auto"):
        if backend == "tiled" and wrong == "gradient of v":
            v = 1.01 * v - 0.01 * v.detach()
        sign = -1 if backend == "tiled" and wrong == "other keys" else 1
        chosen = sparse.top_k(sign * q, k, CAUSAL, 4)
        return sparse.attention(q, k, v, chosen, CAUSAL, backend=backend)

    report = check(select, backends=["tiled", "auto", "fa3"])
    assert report["tiled"].status == "FAIL" and wrong in report["tiled"].message
    assert (report["auto"].status, report["fa3"].status) == ("pass", "skip")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fz.check(own_list), "needs inputs="),
        (lambda: check("causal()"), "a variant's are drawn"),
        (lambda: check(own_list, heads=8), "heads is for variants"),
        (lambda: check(own_list, forbid="empty_rows"), "unknown 'empty_rows'"),
        (lambda: check(own_list, backends="tiled"), "takes backend="),
        (lambda: check(own_list, [torch.ones(2, 2, 9, 4)] * 3), "tokens are alike"),
        (lambda: check(own_list, [3]), "must hold the tokens"),
        (lambda: check(own_list, [QKV[0], sparse.pool(QKV[1], 4)]), "k is Pooled already"),
        (lambda: check(torch.sum, QKV[0]), "returns no tensor with the 72"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
