"""The methods against transformers' layers, on those layers' own weights.

Indexers with a ReLU have 16 heads here, so that no keys tie at 0: `torch.topk` takes any of those.
"""

import pytest
import torch

import flexattn_zoo as fz
from tests.layers import assert_same_layer, heads, inputs, one_layer, window_mask

pytestmark = pytest.mark.slow

sparse = fz.sparse
# No length is a multiple of a block of 4. The last has no complete one.
each_size = pytest.mark.parametrize(
    ("tokens", "count"), [(23, 3), (23, 30), (3, 3)], ids=["few", "beyond the keys", "short"]
)


def counts(tokens):
    """What these layers take for a mask: the running number of real tokens."""
    return torch.arange(tokens + 1).repeat(2, 1)


def joined(out):
    return out.transpose(1, 2).flatten(2)


def as_sets(indices):
    return [set(row) - {-1} for row in indices.flatten(0, -2).tolist()]


@each_size
def test_dsa_equals_deepseek_v32(tokens, count):
    source, layer, rope = one_layer(
        "deepseek_v32", "DeepseekV32",
        num_key_value_heads=4, q_lora_rank=12, kv_lora_rank=10, qk_nope_head_dim=8,
        qk_rope_head_dim=4, v_head_dim=6, index_n_heads=16, index_head_dim=8, index_topk=count,
    )  # fmt: skip
    (x, positions), indexer = inputs(tokens), layer.indexer
    angles, low = rope(x, positions), layer.q_a_layernorm(layer.q_a_proj(x))

    q, (latent, k_rot) = heads(layer.q_b_proj(low), 12), layer.kv_a_proj_with_mqa(x).split(10, 2)
    q_rot, k_rot = source.apply_rotary_pos_emb_interleave(q[..., 8:], k_rot[:, None], *angles)
    q = torch.cat([q[..., :8], q_rot], 3)
    k, v = layer.expand_kv(layer.kv_a_layernorm(latent)[:, None], k_rot)
    index = heads(indexer.wq_b(low), 8), heads(indexer.k_norm(indexer.wk(x)), 8)
    turned = source.apply_rotary_pos_emb(*(y[..., :4] for y in index), *angles)
    index = (torch.cat([a, y[..., 4:]], 3) for a, y in zip(turned, index, strict=True))
    with sparse.recording() as chosen:
        out, _ = sparse.dsa(q, k, v, *index, indexer.weights_proj(x) / 4, count, loss=None)

    assert as_sets(chosen[0].indices) == as_sets(indexer(x, low, angles, counts(tokens)))
    assert_same_layer(layer.o_proj(joined(out)), layer(x, angles, counts(tokens))[0], x, layer)


@pytest.mark.parametrize(
    ("tokens", "count"), [(23, 3), (23, 30), (3, 3), (23, None), (3, None)], ids=str
)
def test_csa_and_hca_equal_deepseek_v4(tokens, count):
    kind = "compressed_sparse_attention" if count else "heavily_compressed_attention"
    source, layer, rope = one_layer(
        "deepseek_v4", "DeepseekV4",
        layer_types=[kind] * 2, compress_rates={kind: 4 if count else 5}, sliding_window=6,
        head_dim=16, partial_rotary_factor=0.25, q_lora_rank=12, o_groups=2, o_lora_rank=8,
        index_n_heads=16, index_head_dim=8, index_topk=count or 1,
    )  # fmt: skip
    x, positions = inputs(tokens)
    angles, low = rope(x, positions, "compress"), layer.q_a_norm(layer.q_a_proj(x))

    def rotated(y, at=positions):
        return source.apply_rotary_pos_emb(y, *rope(y, at, "compress"))

    def entries(owner):
        projected = owner.kv_proj(x)[:, None], owner.gate_proj(x)[:, None]
        pooled = sparse.compress(*projected, owner.position_bias, overlap=bool(count))
        return pooled.map(lambda y: rotated(owner.kv_norm(y), pooled.positions))

    q = rotated(layer.q_b_norm(heads(layer.q_b_proj(low), 16)))
    operands = q, rotated(layer.kv_norm(layer.kv_proj(x))[:, None]), entries(layer.compressor)
    variant = fz.causal() & fz.sinks(logits=layer.sinks)
    if indexer := layer.compressor.indexer:
        index_q, weight = rotated(heads(indexer.q_b_proj(low), 8)), indexer.scorer.weights_proj(x)
        index = index_q, entries(indexer), weight / 4
        with sparse.recording() as chosen:
            out, _ = sparse.csa(*operands, *index, count, variant, window=6, loss=None)
        assert as_sets(chosen[0].indices) == as_sets(indexer(x, low, positions, counts(tokens)))
    else:
        out = sparse.hca(*operands, variant, window=6)
    out = layer.o_a_proj(joined(rotated(out, -positions)).unflatten(2, (2, -1))).flatten(2)

    masks = {"sliding_attention": window_mask(tokens, 6), "compression": counts(tokens)}
    expected = layer(x, {"compress": angles}, positions, masks)[0]
    assert_same_layer(layer.o_b_proj(out), expected, x, layer)


@each_size
def test_qsa_equals_qwen4(tokens, count):
    source, layer, rope = one_layer(
        "qwen4_text", "Qwen4Text",
        num_key_value_heads=2, head_dim=8, indexer_n_heads=16, indexer_head_dim=8,
        indexer_budget=4 * count,
    )  # fmt: skip
    (x, positions), indexer = inputs(tokens), layer.indexer
    angles = rope(x, positions)

    def rotated(y, at=positions):
        return source.apply_rotary_pos_emb(y, None, *rope(y, at))

    q, gate = heads(layer.q_proj(x), 16).chunk(2, 3)
    k, v = heads(layer.k_proj(x), 8), heads(layer.v_proj(x), 8)
    index_q, index_k = heads(indexer.index_qk_proj(x), 8).split(16, 1)
    pooled = sparse.pool(index_k, 4)
    with sparse.recording() as chosen:
        out, _ = sparse.qsa(
            rotated(layer.q_norm(q)), rotated(layer.k_norm(k)), v,
            rotated(indexer.q_layernorm(index_q)),
            pooled.map(lambda y: rotated(indexer.k_layernorm(y), pooled.positions)),
            count, gate=gate, loss=None,
        )  # fmt: skip

    in_blocks = indexer(x, angles, counts(tokens))[..., : 4 * count]  # the unfinished one follows
    assert as_sets(chosen[0].indices) == as_sets(in_blocks // 4)
    assert_same_layer(layer.o_proj(joined(out)), layer(x, angles, counts(tokens))[0], x, layer)


@each_size
def test_minimax_equals_minimax_m3(tokens, count):
    source, layer, rope = one_layer(
        "minimax_m3_vl_text", "MiniMaxM3VL",
        layer_types=["indexed_attention"] * 2, num_key_value_heads=2, head_dim=8, rotary_dim=4,
        index_n_heads=2, index_head_dim=8, index_block_size=4, index_topk_blocks=count,
    )  # fmt: skip
    x, positions = inputs(tokens)
    angles = rope(x, positions)

    def queries_and_keys(owner):
        q, k = owner.q_norm(heads(owner.q_proj(x), 8)), owner.k_norm(heads(owner.k_proj(x), 8))
        return source.apply_rotary_pos_emb(q, k, *angles)

    operands = *queries_and_keys(layer), heads(layer.v_proj(x), 8), *queries_and_keys(layer.indexer)
    with sparse.recording() as chosen:
        out, _ = sparse.minimax(*operands, count, block=4, loss=None)

    assert as_sets(chosen[0].indices) == as_sets(layer.indexer(x, angles, counts(tokens))[0])
    assert_same_layer(layer.o_proj(joined(out)), layer(x, angles, counts(tokens))[0], x, layer)
