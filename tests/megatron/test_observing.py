"""On four ranks, `fz.observe` gives one process's statistics. These share Megatron's launch."""

import math

import pytest
import torch
import torch.distributed as dist

import flexattn_zoo as fz
from tests.megatron import variants
from tests.megatron.remote import Lazy, on_ranks
from tests.observing.dense import assert_same, drawn, expected, moba_visible, observing, scores_of

harness, runs = Lazy("tests.megatron.harness"), Lazy("tests.megatron.runs")
TOKENS, SINKS = 50, torch.tensor([-1.0, 0.0, 1.0, 2.0])  # so that shards are padded
QUERY, KEY = torch.arange(TOKENS)[:, None], torch.arange(TOKENS)


@on_ranks(4)
@pytest.mark.parametrize("exchange", ["needed", "all_gather", "heads", "nodes"])
@pytest.mark.parametrize("kind", ["documents", "moba", "whole keys"])
def test_every_exchange(kind, exchange):
    (q, k, v), rank, start = drawn(TOKENS, batch=1), dist.get_rank(), 0 * KEY
    options = {"exchange": exchange, "return_max_logits": True}
    if exchange == "nodes":
        groups = [harness.group_of(ranks) for ranks in ((0, 1), (2, 3), (0, 2), (1, 3))]
        options = {"node_groups": (groups[rank // 2], groups[2 + rank % 2])}
    if kind == "documents":
        variant, where, start = (
            fz.documents(fz.causal()),
            {"cu_seqlens": [0, 9, 50]},
            9 * (KEY >= 9),
        )
        visible = (start[:, None] == start) & KEY.le(QUERY)
    elif kind == "moba":
        variant, where, visible = fz.moba(8, 2), {}, moba_visible(q, k, 8, 2)
    else:
        variant, where, visible = fz.causal(), {"kv_layout": "whole"}, KEY.le(QUERY)
    plan = fz.parallel.plan(variant & fz.sinks(SINKS), TOKENS, 4, heads=4, layout="zigzag", **where)
    shards = plan.shard(q, rank, 2), plan.keys.shard(k, rank, 2), plan.keys.shard(v, rank, 2)
    with observing() as found:
        fz.parallel.attention(*shards, plan, **options)
    assert_same(*found, expected(scores_of(q, k).where(visible, -math.inf), SINKS, start=start))


@on_ranks(4)
def test_chosen_keys():
    (q, k, v), rank = drawn(TOKENS, batch=1), dist.get_rank()
    plan = fz.parallel.plan("causal()", TOKENS, 4, layout="zigzag")
    shards = [plan.shard(x, rank, 2) for x in (q, k, v)]
    with observing() as found:
        chosen = fz.sparse.top_k(*shards[:2], "causal()", 6, groups=4, plan=plan)
        fz.sparse.attention(*shards, chosen, "causal()", plan=plan)
    logits = scores_of(q, k).where(KEY.le(QUERY), -math.inf)
    assert_same(*found, expected(logits.where(logits >= logits.topk(6)[0][..., -1:], -math.inf)))


@on_ranks(4)
def test_a_head_group_of_replicas_is_refused():
    with pytest.raises(ValueError, match="4 ranks of 4"), fz.observe(head_group=dist.group.WORLD):
        fz.attention(*drawn(9), "causal()")


@on_ranks(4)
@pytest.mark.parametrize("joins_heads", [True, False])
def test_a_model_under_tensor_and_context_parallelism_and_recomputation(joins_heads):
    tokens = harness.make_tokens(2, 32)
    oracle = runs.oracle(variants.everything, variants.EVERYTHING_SHAPES)
    result = runs.whole(oracle, tokens)
    recompute = {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}
    model = runs.ours(variants.EVERYTHING, {"tp": 2, "cp": 2}, **recompute)
    group = harness.parallel_state.get_tensor_model_parallel_group()
    with observing(model, per_query=False, head_group=group if joins_heads else None) as found:
        got = runs.megatron_split(model, tokens)
    runs.assert_same(got, result)
    heads = range(4) if joins_heads else range(2 * group.rank(), 2 * group.rank() + 2)
    for n, (own, core) in enumerate(zip(found, runs.cores(oracle), strict=True)):
        assert (own.layer, own.heads) == (
            f"decoder.layers.{n}.self_attention.core_attention",
            heads,
        )
        assert_same(own, expected(core.scores.detach()[:, heads], core.softmax_offset[heads]), 1e-4)


@on_ranks(4)
def test_a_prefix_tree():
    tree = fz.pack_tree([[1] * 9 + [n] * 11 for n in range(3)], length=TOKENS)
    qkv, rank = drawn(TOKENS, batch=1), dist.get_rank()
    plan = fz.parallel.plan(tree.variant, TOKENS, 4, layout="zigzag", data=tree.data)
    with observing() as found:
        fz.attention(*qkv, tree.variant, data=tree.data)
        fz.parallel.attention(*(plan.shard(x, rank, 2) for x in qkv), plan)
    one, names = found[0], ("entropy", "distance", "received", "map", "weights")
    want = {name: getattr(one, name) for name in names} | one.mass
    assert_same(found[1], {name: x.double() for name, x in want.items()})
