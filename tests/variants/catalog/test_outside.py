"""The catalog against attention-gym and transformers."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_mask

import flexattn_zoo as fz
from tests.oracle import assert_matches, dense_attention, indices, make_qkv
from tests.variants.examples import seen, weights

masks = pytest.importorskip("attn_gym.masks")
mods = pytest.importorskip("attn_gym.mods")


def theirs(mask_mod, q_len, kv_len=None):
    return create_mask(mask_mod, 1, 1, q_len, kv_len or q_len, "cpu")[0, 0]


def changing(score_mod):
    def change(scores):
        b, h = (torch.arange(n) for n in scores.shape[:2])
        return score_mod(
            scores, b[:, None, None, None], h[:, None, None], *indices(scores.shape[2])
        )

    return change


IS_GLOBAL = torch.isin(torch.arange(150), torch.tensor([0, 77, 149]))
SAME = {
    "causal": (fz.causal(), masks.causal_mask, 150),
    "window": (fz.sliding_window(20), masks.generate_sliding_window(19), 150),
    "dilated": (fz.dilated_window(20, 3), masks.generate_dilated_sliding_window(20, 3), 150),
    "bidirectional": (fz.bidirectional_window(9), masks.generate_dilated_sliding_window(9, 1), 150),
    "prefix": (fz.prefix_lm(33), masks.generate_prefix_lm_mask(33), 150),
    "chunked": (fz.chunked(40), masks.batchify_mask_mod(masks.causal_mask, 40), 150),
    "longformer": (
        fz.longformer(5, IS_GLOBAL[None]),
        masks.generate_global_sliding_window(5, IS_GLOBAL),
        150,
    ),
    "diffusion": (fz.block_diffusion(8), masks.generate_block_diffusion_mask(75, 8), 150),
    "natten": (fz.natten([12, 12], [3, 5]), masks.generate_natten(12, 12, 3, 5), 144),
    "tiled natten": (
        fz.natten([12, 16], [3, 5], tile=[2, 4]),
        masks.generate_tiled_natten(16, 12, 5, 3, 4, 2),
        192,
    ),
    "sta 2-D": (
        fz.sliding_tile([12, 16], [6, 8], [2, 4], text=5),
        masks.generate_sta_mask_mod_2d((12, 16), (6, 8), (2, 4), 5),
        197,
    ),
    "sta 3-D": (
        fz.sliding_tile([4, 6, 8], [3, 4, 6], [1, 2, 2]),
        masks.generate_sta_mask_mod_3d((4, 6, 8), (3, 4, 6), (1, 2, 2)),
        192,
    ),
    "spatial": (
        fz.video_spatial(20, 2, text=7, first_frame=True),
        masks.generate_spatial_head_mask_mod(7, 8, 20, 2, attn_sink=True, round_width=1),
        167,
    ),
    "temporal": (
        fz.video_temporal(20, 2 * 20 // 8 - 1, text=7),
        masks.generate_temporal_head_mask_mod(7, 8, 20, 2),
        167,
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_masks_equal_attention_gyms(name):
    variant, mask_mod, tokens = SAME[name]
    assert torch.equal(seen(variant, tokens)[0, 0], theirs(mask_mod, tokens))


def test_attention_gyms_row_major_natten_is_wrong_on_a_canvas_that_is_not_square():
    assert not theirs(masks.generate_natten(6, 12, 3, 3), 72).diagonal().all()
    its_tiled_one = theirs(masks.generate_tiled_natten(6, 12, 3, 3, 1, 1), 72)
    assert torch.equal(seen(fz.natten([12, 6], 3), 72)[0, 0], its_tiled_one)


def test_documents_equal_attention_gyms():
    cuts = torch.tensor([0, 30, 31, 150])
    mask_mod = masks.generate_doc_mask_mod(masks.generate_prefix_lm_mask(9), cuts)
    ours = seen(fz.documents(fz.prefix_lm(9)), 150, cu_seqlens=cuts)
    assert torch.equal(ours[0, 0], theirs(mask_mod, 150))


def test_shared_prefix_equals_attention_gyms():
    cuts, prompts = torch.tensor([0, 30, 50, 55, 100, 120, 150]), torch.tensor([0, 0, 0, 3, 3, 3])
    reply = (torch.arange(6) - prompts).repeat_interleave(cuts.diff())[None]
    ours = seen(fz.documents(fz.shared_prefix(reply)), 150, cu_seqlens=[0, 55, 150])
    assert torch.equal(
        ours[0, 0], theirs(masks.generate_shared_prefix_mask_mod(cuts, prompts), 150)
    )


def test_drafts_against_a_cache_equal_attention_gyms_tree():
    parents = [-1, 0, 0, 1, 2, 1, 0, 5, 3, 7]
    ancestors = masks.build_tree_ancestor_matrix(parents, "cpu")
    mask_mod = masks.generate_jetspec_tree_causal_mask_mod(125, ancestors)
    ours = seen(fz.speculative_tree(parents, 125), 10, 135, q_offset=125)
    assert torch.equal(ours[0, 0], theirs(mask_mod, 10, 135))


def test_flamingo_equals_attention_gyms_and_needs_no_offset():
    intervals = torch.tensor([[4, 20], [20, 21], [21, 50]])
    latest = torch.tensor([[-1] * 4 + [0] * 16 + [1] + [2] * 29])
    mask_mod = masks.generate_vision_cross_attention_mask_mod(intervals, 48)
    ours = seen(fz.flamingo(48), 50, 144, data={"latest_image": latest})
    assert torch.equal(ours[0, 0], theirs(mask_mod, 50, 144))


def gap(variant, score_mod, heads, causal):
    """The largest difference between our output and that under attention-gym's `score_mod`."""
    qkv, visible = make_qkv(70, heads=heads), torch.ones(70, 70).tril().bool() if causal else None
    ours = fz.attention(*qkv, variant & fz.causal() if causal else variant)
    return (ours - dense_attention(*qkv, visible, changing(score_mod))[0]).abs().max()


def test_attention_gyms_alibi_agrees_only_if_causal_and_for_a_power_of_two():
    assert gap(fz.alibi(), mods.generate_alibi_bias(8), 8, causal=True) < 1e-6
    assert gap(fz.alibi(), mods.generate_alibi_bias(12), 12, causal=True) > 0.1
    assert gap(fz.alibi(), mods.generate_alibi_bias(8), 8, causal=False) > 0.1


def test_softcap_and_sandwich_equal_attention_gyms():
    assert gap(fz.softcap(2), mods.generate_tanh_softcap(2), 2, causal=False) < 1e-12
    # Its table is float32, with entries up to 64.
    assert gap(fz.sandwich(), mods.generate_sandwich_bias(6, 70), 6, causal=False) < 1e-4


def test_graph_distance_equals_attention_gyms():
    from attn_gym.mods import graphormer

    generator = torch.Generator().manual_seed(0)
    edges = torch.rand(2, 40, 40, generator=generator) < 0.03
    hops = graphormer.shortest_path_distances(edges | edges.mT, max_distance=4)
    table = torch.randn(2, 6, generator=generator, dtype=torch.float64, requires_grad=True)

    def dense(q, k, v, table):
        score_mod = graphormer.generate_graphormer_spatial_bias(table, hops)
        return dense_attention(q, k, v, change=changing(score_mod))[0]

    for given in (hops, hops.masked_fill(hops == 5, -1).to(torch.int8)):

        def ours(q, k, v, table, given=given):
            return fz.attention(q, k, v, fz.graph_distance(6, given, table=table))

        assert_matches(ours, dense, [*make_qkv(40, batch=2), table])


@pytest.mark.slow
@pytest.mark.parametrize("heads", [1, 6, 12, 16, 112])
def test_alibi_equals_blooms(heads):
    bloom = pytest.importorskip("transformers.models.bloom.modeling_bloom")
    by_key = bloom.build_alibi_tensor(torch.ones(1, 9), heads, torch.float64)
    ours = weights(fz.alibi(), 1, 9, heads=heads, q_offset="end")
    torch.testing.assert_close(ours[0], by_key.softmax(-1), rtol=1e-4, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("decoder", [False, True])
@pytest.mark.parametrize(("buckets", "max_distance"), [(32, 128), (16, 64), (64, 200), (9, 20)])
def test_t5_bias_equals_transformers(decoder, buckets, max_distance):
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5")
    sizes = {"d_model": 8, "d_kv": 4, "num_heads": 2, "relative_attention_num_buckets": buckets}
    config = t5.T5Config(**sizes, relative_attention_max_distance=max_distance, is_decoder=decoder)
    torch.manual_seed(0)
    layer = t5.T5Attention(config, has_relative_attention_bias=True, layer_idx=0).double()
    table = layer.relative_attention_bias.weight.T
    ours = weights(fz.t5_bias(buckets, max_distance, not decoder, table), 260, heads=2)
    torch.testing.assert_close(ours, layer.compute_bias(260, 260).softmax(-1))


@pytest.mark.slow
def test_image_spans_equal_gemma_3s_masks():
    gemma = pytest.importorskip("transformers.models.gemma3.modeling_gemma3")
    config = gemma.Gemma3TextConfig(sliding_window=16, attn_implementation="sdpa")
    is_image = torch.tensor([[0] * 20 + [1] * 12 + [0] + [1] * 12 + [0] * 15])
    image = gemma.get_block_sequence_ids_for_mask(is_image)
    made = gemma.create_masks_for_vision_model(
        config, torch.zeros(1, 60, 1), None, None, None, image
    )
    spans = fz.image_spans(image)
    assert torch.equal(seen(spans, 60), made["full_attention"])
    assert torch.equal(seen(spans & fz.bidirectional_window(15), 60), made["sliding_attention"])


@pytest.mark.slow
def test_chunks_after_left_padding_equal_llama_4s_mask():
    transformers = pytest.importorskip("transformers")
    from transformers.masking_utils import create_chunked_causal_mask

    config = transformers.Llama4TextConfig(attention_chunk_size=3, attn_implementation="sdpa")
    real = torch.tensor([[0, 0, 1, 1, 1, 1, 1, 1], [1] * 8])
    made = create_chunked_causal_mask(config, torch.zeros(2, 8, 1), real, None)
    ours = seen(fz.documents(fz.chunked(3)), 8, batch=2, data={"document_ids": real - 1})
    assert torch.equal(ours, made)
