"""The shipped configs of real models, against the eager attention of tiny random ones.

The windows keep their real sizes: a random KV cache puts the tokens where the first one ends.
"""

import copy
import inspect
from pathlib import Path

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.config import load_config

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

FOLDER = Path(__file__).parents[2] / "variants"
TOKENS = 24
YARN = {
    "rope_type": "yarn",
    "factor": 40.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096,
}
GEMMA_3_27B = {
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
    "query_pre_attn_scalar": 168,
}
# The model type, where the published model differs from its defaults, and the cached tokens.
MODELS = {
    "mistral": ("mistral", {}, 4090),
    "mixtral": ("mixtral", {}, 4090),
    "gpt_oss": ("gpt_oss", {}, 120),
    "llama4": ("llama4_text", {}, 8180),
    "deepseek_v3": ("deepseek_v3", {"rope_parameters": YARN, "max_position_embeddings": 163840}, 0),
    "gemma2": ("gemma2", {}, 4090),
    "gemma3": ("gemma3_text", GEMMA_3_27B, 1015),
    "bloom": ("bloom", {"n_head": 112, "hidden_size": 14336, "n_layer": 70}, 0),
}
# The comparison must notice a size that is one off, or a term that is missing.
MISTAKES = {
    "(4096)": "(4097)",
    "(1024)": "(1025)",
    "(128)": "(129)",
    "(8192)": "(8193)",
    "(8192,": "(8193,",
    " & softcap(50.0)": "",
}
TINY = {
    "vocab_size": 32,
    "hidden_size": 40,
    "intermediate_size": 8,
    "intermediate_size_mlp": 8,
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
    "initializer_range": 0.2,
}


def published(name, **changes):
    model_type, settings, _ = MODELS[name]
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings) | changes)


def tiny(name, config):
    """Two groups of heads of the real size, and one layer more than the pattern has."""
    shape, real = config.model, published(name)
    sizes = {key: value for key, value in TINY.items() if hasattr(real, key)}
    sizes |= {"num_attention_heads": 2 * shape.heads // shape.kv_heads, "num_key_value_heads": 2}
    sizes |= {} if name == "deepseek_v3" else {"head_dim": shape.head_dim}
    torch.manual_seed(0)
    settings = published(name, **sizes, num_hidden_layers=len(config.variants) + 1)
    return transformers.AutoModel.from_config(settings, attn_implementation="eager").eval()


def run(model, cached=0):
    """The last hidden states, and the gradients of the input and of any sinks."""
    generator, settings = torch.Generator().manual_seed(1), model.config
    sharpness = 3 if getattr(settings, "attn_logit_softcapping", None) else 1  # to reach the cap
    cache = transformers.DynamicCache() if cached else None
    for layer in range(settings.num_hidden_layers if cached else 0):
        k, v = torch.randn(2, 1, 2, cached, settings.head_dim, generator=generator)
        cache.update(k * sharpness, v, layer)
    x, weights = torch.randn(2, 1, TOKENS, settings.hidden_size, generator=generator)
    leaves = [x.requires_grad_(), *(p for key, p in model.named_parameters() if "sinks" in key)]
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    out = model(inputs_embeds=x, use_cache=bool(cached), **{keyword: cache}).last_hidden_state
    return [out.detach(), *torch.autograd.grad(out, leaves, weights)]


def error(got, want):
    return max((a - b).abs().max() / b.abs().max() for a, b in zip(got, want, strict=True))


def run_with(model, variant_for, scale, cached):
    """Only Q, K, V and the sinks come from the model: not its mask, scale, cap or temperature."""

    def attend(module, q, k, v, *_, **__):
        variant = variant_for(module.layer_idx)
        params = {"sinks_logits": module.sinks} if variant.params() else None
        out = fz.attention(q, k, v, variant, q_offset="end", scale=scale, params=params)
        return out.transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("config_under_test", attend)
    model.set_attn_implementation("config_under_test")
    for layer in model.layers:
        layer.self_attn.attn_temperature_tuning = False
    return run(model, cached)


def test_every_config_of_a_real_model_is_listed():
    assert {path.stem for path in FOLDER.glob("*.yaml") if "\nmodel:" in path.read_text()} == set(
        MODELS
    )


@pytest.mark.parametrize("name", MODELS)
def test_sizes_and_layer_pattern_are_the_published_ones(name):
    config, real = load_config(FOLDER / f"{name}.yaml"), published(name)
    shape, heads = config.model, real.num_attention_heads
    assert (shape.heads, shape.layers) == (heads, real.num_hidden_layers)
    assert shape.kv_heads == getattr(real, "num_key_value_heads", heads)
    sizes = (getattr(real, key, None) for key in ("qk_head_dim", "head_dim"))
    assert shape.head_dim == next(filter(None, sizes), real.hidden_size // heads)
    assert shape.v_head_dim == getattr(real, "v_head_dim", None)
    masks = {"full": "causal", "sliding": "sliding_window", "chunked": "chunked"}
    for layer, kind in enumerate(getattr(real, "layer_types", None) or []):
        assert config.variant_for(layer).parts[0].name == masks[kind.removesuffix("_attention")]


@pytest.mark.parametrize("name", sorted(set(MODELS) - {"bloom"}))
def test_equals_eager_attention(name):
    config, cached = load_config(FOLDER / f"{name}.yaml"), MODELS[name][2]
    model, scale = tiny(name, config), config.model.scale
    want = run(model, cached)
    assert error(run_with(model, config.variant_for, scale, cached), want) < 1e-4

    for old, new in MISTAKES.items():
        if old in str(config.variants):
            wrong = load_config([str(variant).replace(old, new) for variant in config.variants])
            assert error(run_with(model, wrong.variant_for, scale, cached), want) > 1e-3, old


def test_bloom_equals_eager_attention():
    """BLOOM has no attention interface, so hooks swap what reaches its output projection."""
    config = load_config(FOLDER / "bloom.yaml")
    torch.manual_seed(0)
    settings = published("bloom", hidden_size=112 * 4, n_layer=2, vocab_size=32)
    model = transformers.AutoModel.from_config(settings).eval()
    want, projected = run(model), []

    def attend(_, __):
        q, k, v = projected.pop().unflatten(2, (112, 3, 4)).transpose(1, 2).unbind(3)
        return fz.attention(q, k, v, config.variant_for(0)).transpose(1, 2).flatten(2)

    for layer in (block.self_attention for block in model.h):
        layer.query_key_value.register_forward_hook(lambda _, __, out: projected.append(out))
        layer.dense.register_forward_pre_hook(attend)
    assert error(run(model), want) < 1e-5
    assert not projected
