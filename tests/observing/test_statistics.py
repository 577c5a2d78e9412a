"""The figures of one call, against a dense softmax."""

import math

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.observing import softmax
from tests.observing.dense import assert_same, drawn, expected, moba_visible, observing, scores_of
from tests.trees.samples import rollouts

pytestmark = pytest.mark.slow  # each score change is built as C++

HIDDEN, TOKENS = -math.inf, 150
QUERY, KEY = torch.arange(TOKENS)[:, None], torch.arange(TOKENS)
SINKS = torch.tensor([-30.0, 0.0, 2.0, 9.0])


@pytest.mark.parametrize("per_query", [True, False])
@pytest.mark.parametrize("backend", ["auto", "reference", "sdpa"])
def test_causal_with_grouped_heads(backend, per_query):
    q, k, v = drawn(TOKENS)
    with observing(per_query=per_query) as found:
        fz.attention(q, k, v, "causal()", backend=backend)
    assert found[0].entropy.shape == ((2, 4, TOKENS) if per_query else (4,))
    assert_same(*found, expected(scores_of(q, k).masked_fill(KEY > QUERY, HIDDEN)))


@pytest.mark.parametrize("per_query", [True, False])
def test_documents_with_sinks_dropout_and_padding_that_holds_nan(per_query):
    q, k, v = drawn(TOKENS)
    ids = torch.stack([(KEY >= 40).long(), (KEY >= 30).long() - 1])
    start = torch.stack([40 * (KEY >= 40), 30 + 0 * KEY])[:, None, None]
    visible = (ids[:, None, :, None] == ids[:, None, None]) & (ids[:, None, None] >= 0)
    want = expected(scores_of(q, k).masked_fill(~visible, HIDDEN), SINKS, start=start)
    q[1, :, :30] = k[1, :, :30] = math.nan
    plan = fz.plan(fz.documents() & fz.sinks(), TOKENS, batch=2, data={"document_ids": ids})
    with observing(per_query=per_query) as found:
        fz.attention(q, k, v, plan, params={"sinks_logits": SINKS}, dropout_p=0.5)
    assert_same(*found, want)


def test_a_cache_with_an_offset_for_each_row():
    (q, k, v), offsets = drawn(9, TOKENS), torch.tensor([-3, 130])
    i = QUERY[:9] + offsets[:, None, None, None]
    with observing(bins=200) as found:  # more than there are tokens, and than one pass takes
        fz.attention(q, k, v, "sliding_window(40)", q_offset=offsets)
    logits = scores_of(q, k).masked_fill((i < KEY) | (i - KEY >= 40), HIDDEN)
    assert_same(*found, expected(logits, offset=offsets[:, None, None, None], bins=200))


def test_a_parameter_and_data_are_read_in_each_call_on_a_shard_of_the_heads():
    def tilted(score, b, h, q, k, *, gate, gain=fz.param(("num_heads",), 1.0, head_dim=0)):
        return score * gain[h] + gate[b, k] * h

    q, k, v = drawn(12)
    module = fz.Attention(fz.score(tilted)(), 4, head_offset=4, num_heads=8)
    for gain, gate in zip((0.5, 2), torch.rand(2, 2, 12), strict=True):
        module.tilted_gain.data.fill_(gain)
        with observing() as found:
            module(q, k, v, data={"gate": gate})
        bias = gate[:, None, None] * torch.arange(4, 8)[:, None, None]
        assert_same(*found, expected(scores_of(q, k) * gain + bias))
    assert found[0].heads == range(4, 8)


def test_a_huge_bias_on_whole_rows_and_on_all_of_a_mask():
    q, k, v = drawn(12)
    bias = torch.where(KEY[:12].le(QUERY[:12]) & (KEY[:12] >= 4), 0, torch.finfo().min)
    with observing() as found:
        fz.attention(q, k, v, fz.bias(bias[None, None]))
    assert_same(*found, expected(scores_of(q, k).float() + bias))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_moba(backend):
    q, k, v = drawn(TOKENS)
    with observing() as found:
        fz.attention(q, k, v, fz.moba(16, 3) & fz.sinks(SINKS), backend=backend)
    logits = scores_of(q, k).masked_fill(~moba_visible(q, k, 16, 3), HIDDEN)
    assert_same(*found, expected(logits, SINKS))


def test_chosen_keys():
    q, k, v = drawn(TOKENS)
    lists = torch.rand(2, 2, TOKENS, TOKENS).topk(20).indices
    with observing() as found:
        fz.sparse.attention(q, k, v, lists, "causal()")
    listed = (lists[..., None] == KEY).any(3).repeat_interleave(2, 1)
    assert_same(*found, expected(scores_of(q, k).masked_fill(~listed | (KEY > QUERY), HIDDEN)))


@pytest.mark.parametrize("is_planned", [True, False])
@pytest.mark.parametrize("rows", [1, 2])
def test_a_prefix_tree_counts_along_its_paths_and_leaves_out_its_padding(rows, is_planned):
    (q, k, v), variant = drawn(60, batch=rows), fz.prefix_tree(fz.causal())
    trees = [fz.pack_tree(rollouts(unit), length=60) for unit in (3, 2)[:rows]]
    data = {"tree_position_ids": torch.cat([tree.position_ids for tree in trees])}
    with observing() as found:
        if is_planned:
            fz.attention(q, k, v, fz.plan(variant, 60, batch=rows, data=data))
        else:
            fz.attention(q, k, v, variant, data=data)
    got = {"entropy": found[0].entropy, "distance": found[0].distance, **found[0].mass}
    for row, tree in enumerate(trees):
        paths = [path for path in tree.indices if len(path) > 1]
        end = int(torch.cat(paths).max()) + 1
        assert got["entropy"][row, :, end:].isnan().all() and end < 55
        assert not found[0].received[row, :, end:].any()
        for path in paths:
            scores, n = scores_of(q[row, None][:, :, path], k[row, None][:, :, path]), len(path)
            want = expected(scores.masked_fill(KEY[:n] > QUERY[:n], HIDDEN))
            for name, x in got.items():
                torch.testing.assert_close(x[row, :, path], want[name][0].float())


def test_bfloat16_keeps_float32s_digits_at_128k_keys():
    q, k, v = drawn(6, 1 << 17, batch=1, heads=1, kv_heads=1, dtype=torch.bfloat16)
    with observing(bins=None) as found:
        fz.attention(q, k, v, "full()", q_offset=100_000)
    want = expected(scores_of(q, k), offset=100_000)
    assert_same(*found, {name: x for name, x in want.items() if name != "map"})


def test_cross_attention_has_no_distance():
    with fz.observe() as found:
        fz.attention(*drawn(3, 9), "full()")
    assert found[0].distance is None and found[0].entropy.isfinite().all()


def test_a_nan_is_not_averaged_away():
    q, k, v = drawn(12)
    q[0, 1, 4] = math.nan
    with fz.observe() as found:
        fz.attention(q, k, v, "causal()")
    for x in (found[0].entropy, found[0].distance, found[0].received.sum((0, 2))):
        assert x.isnan().tolist() == [False, True, False, False]


def test_later_calls_prepare_nothing(monkeypatch):
    qkv, plan = drawn(12), fz.plan("causal()", 12)
    with observing():
        fz.attention(*qkv, plan)
    monkeypatch.setattr(softmax, "build", None)
    with observing() as found:
        fz.attention(*qkv, plan)
    assert len(found) == 1
