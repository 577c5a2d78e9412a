import gc
import pickle
import tracemalloc

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.data import DataLoader

import flexattn_zoo as fz
from flexattn_zoo.formula.expr import tables_of
from flexattn_zoo.planning import mask as mask_cache
from flexattn_zoo.planning.regions import Sampler
from tests.oracle import dense_attention, indices, make_qkv, same_document
from tests.planning.oracle import assert_same_tiles, tables


@pytest.mark.parametrize("variant", [fz.causal(), fz.sliding_window(1024)], ids=str)
def test_long_plans_are_small_and_shared_by_the_heads(variant):
    fz.plan(variant, 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()
        block_mask = fz.plan(variant, 96_000, batch=4, heads=32).block_mask
        numpy_peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert max(numpy_peak, *(e.cpu_memory_usage for e in profile.events())) < 96_000**2 / 100
    assert block_mask.kv_indices.shape == (1, 1, 750, 749 if variant == fz.causal() else 7)


def test_compact_tables_still_show_every_tile():
    dense = fz.plan(fz.sliding_window(1), 70_000).block_mask.to_dense()
    assert torch.equal(dense[0, 0], torch.eye(547, dtype=torch.int32))


def test_tables_have_the_dimensions_that_the_mask_reads():
    by_head = fz.from_flex(lambda b, h, q, k: q - k < 100 * h)
    by_row = fz.prefix_lm([10, 300])
    shapes = [fz.plan(v, 512, batch=2, heads=3).tiles.shape[:2] for v in (by_head, by_row)]
    assert shapes == [(1, 3), (2, 1)]


def test_dense_masks():
    q, k = indices(700, 900)
    dense = torch.stack([(q - k).abs() < 200, (q // 256 == k // 256) | (k == 899)])[:, None]
    plan = fz.plan(dense, 700, 900, batch=2, heads=4)
    assert_same_tiles(plan, lambda b, h, q, k: dense[b, 0, q, k], batch=2)
    with pytest.raises(TypeError, match="must be boolean"):
        fz.plan(dense.float(), 700, 900, batch=2)


@pytest.mark.parametrize("write", ["tensor", "data", "numpy"])
def test_a_change_in_place_is_never_served_a_stale_plan(write):
    ids = torch.zeros(512, dtype=torch.int64)
    variant = fz.from_flex(lambda b, h, q, k: ids[q] == ids[k])
    before = fz.plan(variant, 512)
    {"tensor": ids, "data": ids.data, "numpy": ids.numpy()}[write][256:] = 1
    assert (before.tiles.count, fz.plan(variant, 512).tiles.count) == (16, 8)
    qkv = make_qkv(512)
    torch.testing.assert_close(fz.attention(*qkv, before), dense_attention(*qkv)[0])


def test_a_plan_holds_one_copy_of_a_table_and_leaves_no_search_behind():
    ids = torch.arange(300) // 70
    mask_cache.forget()
    gc.collect()
    gc.disable()
    try:
        planned = fz.plan(fz.from_flex(lambda b, h, q, k: ids[q] == ids[k]), 300).planned
        assert not any(type(x) is Sampler for x in gc.get_objects())
    finally:
        gc.enable()
    (copy,) = {*tables_of(planned.mask.expr), *tables_of(planned.parts[0].expr)}
    assert copy.static.value.data_ptr() != ids.data_ptr()


def test_the_cache_is_bounded_and_hit_by_equal_masks():
    plans = [fz.plan(fz.sliding_window(size), 256) for size in range(1, 40)]
    assert len(mask_cache._recent) == mask_cache.CACHED_MASKS
    assert fz.plan("sliding_window(39)", 256).tiles is plans[-1].tiles


def plan_in_worker(cuts):
    local = fz.from_flex(lambda b, h, q, k: q - k < 150, lambda s, b, h, q, k: s * 0.5)
    return fz.plan(fz.documents(fz.causal() & local & fz.alibi()), 400, cu_seqlens=cuts)


def test_a_plan_comes_out_of_a_data_loader_worker():
    cuts = [0, 90, 400]
    loader = DataLoader(
        [cuts], batch_size=None, collate_fn=plan_in_worker, num_workers=1, timeout=120
    )
    (plan,) = loader
    qkv, (q, k) = make_qkv(400, heads=1), indices(400)
    visible = same_document(cuts) & (k <= q) & (q - k < 150)
    want, _ = dense_attention(*qkv, visible, lambda s: s * 0.5 - (q - k) / 256)
    torch.testing.assert_close(fz.attention(*qkv, plan.to("cpu")), want)
    assert plan.to("meta").block_mask.kv_indices.is_meta
    assert torch.equal(tables(plan.block_mask), tables(plan_in_worker(cuts).block_mask))


def test_a_plan_that_trains_a_captured_tensor_refuses_to_pickle():
    slope = torch.ones((), requires_grad=True)
    plan = fz.plan(fz.from_flex(score_mod=lambda s, b, h, q, k: s * slope), 8)
    with pytest.raises(TypeError, match="no longer train"):
        pickle.dumps(plan)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_block_mask_and_score_mod_feed_plain_flex_attention(compiled):
    cuts, (q, k) = [0, 100, 384], indices(384)
    plan = fz.plan("documents(sliding_window(200) & alibi())", 384, heads=2, cu_seqlens=cuts)
    qkv = [x.detach() for x in make_qkv(384, dtype=torch.float32)]
    flex = (
        torch.compile(flex_attention, fullgraph=True, dynamic=False) if compiled else flex_attention
    )
    slopes = torch.tensor([2.0**-4, 2.0**-8])[:, None, None]
    visible = same_document(cuts) & (k <= q) & (q - k < 200)
    want, _ = dense_attention(*qkv, visible, lambda s: s - slopes * (q - k))
    torch.testing.assert_close(flex(*qkv, plan.score_mod, plan.block_mask), want)


@pytest.mark.parametrize("text", ["causal() & sinks()", "moba(4, 2)"])
@pytest.mark.parametrize("name", ["block_mask", "score_mod"])
def test_more_than_a_mask_and_a_score_has_no_flex_form(text, name):
    with pytest.raises(ValueError, match="more than a mask"):
        getattr(fz.plan(text, 16), name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"q_len": 0}, "q_len must be between"),
        ({"q_len": 2**40}, "q_len must be between 1 and 67,108,864"),
        ({"q_len": 8.0}, "q_len must be an integer"),
        ({"cu_seqlens": [0, 3, 7]}, "from 0 to the number of keys, 8"),
        ({"cu_seqlens": [1, 8]}, "from 0 to the number of keys"),
        ({"cu_seqlens": [0, 5, 3, 8]}, "3 follows 5"),
        ({"cu_seqlens": [0.0, 8.0]}, "cu_seqlens must hold integers"),
        ({"cu_seqlens": [[0, 8]]}, r"cu_seqlens must be \[0, end"),
        ({"data": {"document_ids": [[0, 0, 1, 1, 0, 0, 2, 2]]}}, "id 0 comes back in row 0"),
        ({"data": {"document_ids": [0] * 8}}, r"must be \[batch, tokens\]"),
        ({"data": {"document_ids": [[0] * 8] * 2}}, "has 2 rows, but the batch has 1"),
        ({"cu_seqlens": [0, 8], "data": {"document_ids": [[0] * 8]}}, "not both"),
        ({"cu_seqlens": [0, 8], "data": {"speaker": torch.ones(1, 8)}}, "reads no data 'speaker'"),
        ({"cu_seqlens": [0, 8], "q_offset": 3}, "check q_offset"),
        ({"q_offset": "start"}, "q_offset must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fz.plan(fz.documents(fz.causal()), **({"q_len": 8} | arguments))
