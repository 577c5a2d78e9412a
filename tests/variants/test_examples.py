"""The layers in `variants/`, against the models that use them."""

import runpy
from pathlib import Path

import pytest
import torch
from torch.func import functional_call

from tests.layers import HIDDEN, assert_same_layer, heads, inputs, one_layer, window_mask

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[2] / "variants"
each_mask = pytest.mark.parametrize(("given", "window"), [((), 13), (("sliding_window(4)",), 4)])


def example(file, name):
    return runpy.run_path(str(FOLDER / file))[name]


@each_mask
def test_gated_attention_equals_qwen3_nexts(given, window):
    source, layer, rope = one_layer("qwen3_next", "Qwen3Next", num_key_value_heads=2, head_dim=16)
    x, positions = inputs(13)
    angles = rope(x, positions)
    # The model keeps each head's gate beside its query.
    for_q, for_gate = (w.flatten(0, 1) for w in layer.q_proj.weight.view(4, 32, -1).chunk(2, 1))
    q, k, v = (heads(y, 16) for y in (x @ for_q.T, layer.k_proj(x), layer.v_proj(x)))
    q, k = source.apply_rotary_pos_emb(layer.q_norm(q), layer.k_norm(k), *angles)
    gated = example("gated.py", "GatedAttention")(HIDDEN, 4, 16)
    out = functional_call(gated, {"gate.weight": for_gate}, (x, q, k, v, *given))
    assert_same_layer(layer.o_proj(out), layer(x, angles, window_mask(13, window))[0], x, layer)


@each_mask
@pytest.mark.parametrize("kv_heads", [4, 8])
def test_differential_attention_equals_diffllamas(kv_heads, given, window):
    sizes = {"num_attention_heads": 8, "num_key_value_heads": kv_heads, "head_dim": 8}
    source, layer, rope = one_layer("diffllama", "DiffLlama", **sizes)
    x, positions = inputs(13)
    angles = rope(x, positions)
    q, k, v = (heads(project(x), 8) for project in (layer.q_proj, layer.k_proj, layer.v_proj))
    q, k = source.apply_rotary_pos_emb(q, k, *angles)
    differential = example("differential.py", "DifferentialAttention")(8, layer=1)
    lambdas = dict(layer.named_parameters(recurse=False))
    out = functional_call(differential, lambdas, (q, k, v, *given), strict=True)
    assert_same_layer(layer.o_proj(out), layer(x, angles, window_mask(13, window))[0], x, layer)


def test_differential_attention_needs_pairs_of_heads():
    with pytest.raises(ValueError, match="in pairs"):
        example("differential.py", "DifferentialAttention")(8, 0)(*torch.randn(3, 1, 3, 5, 8))
