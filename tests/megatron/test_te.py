"""Megatron with TransformerEngine's real Python code in view, which needs a process of its own.

TE's linear layers need its native core, so models that run have local ones around the attention.
"""

import copy
import tempfile

import pytest
import torch

from tests import te_on_cpu
from tests.megatron import variants
from tests.megatron.remote import Lazy
from tests.ranks import launch

harness, runs = Lazy("tests.megatron.harness"), Lazy("tests.megatron.runs")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        te_on_cpu.IS_NATIVE or not te_on_cpu.IS_THERE, reason="needs TE's Python wheel alone"
    ),
]
HALF = {"bf16": True, "params_dtype": torch.bfloat16}


def start():
    te_on_cpu.te_device()
    harness.set_up()
    from megatron.core.transformer import torch_norm, transformer_block

    transformer_block.LayerNormImpl = torch_norm.WrappedTorchNorm


def te_specs_change_only_in_their_core():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec

    from flexattn_zoo.megatron import build_layer_spec

    for options in ({}, {"num_experts": 4}, {"multi_latent_attention": True}):
        stock = get_gpt_layer_with_transformer_engine_spec(**options)
        spec = runs.with_flex_attention(stock, "causal()")
        ours, theirs = (s.submodules.self_attention.submodules for s in (spec, stock))
        assert theirs.core_attention.__name__ == "TEDotProductAttention"
        assert ours.core_attention.module.__name__ == "FlexCoreAttention"
        assert vars(ours) | {"core_attention": None} == vars(theirs) | {"core_attention": None}
        assert spec.submodules.mlp == stock.submodules.mlp
    parts = build_layer_spec(harness.make_config(), config="causal()").submodules.self_attention
    assert parts.submodules.linear_qkv.__name__ == "TELayerNormColumnParallelLinear"
    assert parts.submodules.core_attention.module.__name__ == "FlexCoreAttention"


def te_and_ours(**options):
    from megatron.core.extensions.transformer_engine import TEDotProductAttention

    config = harness.make_config(**options)
    spec = copy.deepcopy(harness.stock_spec(config))
    spec.submodules.self_attention.submodules.core_attention = TEDotProductAttention
    ours = runs.with_flex_attention(spec, {"variant": "causal()", "backend": "tiled"})
    return harness.make_model(config, spec), harness.make_model(config, ours)


def te_checkpoints_load_into_ours_and_back():
    from megatron.core import dist_checkpointing

    metadata = {"dp_cp_group": torch.distributed.group.WORLD}
    for softmax_type in ("vanilla", "learnable"):
        te, ours = te_and_ours(softmax_type=softmax_type)
        assert "decoder.layers.0.self_attention.core_attention._extra_state" in te.state_dict()
        expected = copy.deepcopy(dict(te.named_parameters()))
        for source, target in ((te, ours), (ours, te)):
            with tempfile.TemporaryDirectory() as folder:
                dist_checkpointing.save(source.sharded_state_dict(metadata=metadata), folder)
                wanted = target.sharded_state_dict(metadata=metadata)
                on_disk = dist_checkpointing.load(wanted, folder, strict="raise_all")
            for state in (copy.deepcopy(on_disk), source.state_dict()):
                for weight in target.parameters():
                    weight.data.zero_()
                target.load_state_dict(state)
                torch.testing.assert_close(dict(target.named_parameters()), expected)


def ours_gives_the_results_of_megatron_s_te_core():
    tokens, bias = harness.make_tokens(2, 24), torch.linspace(0, 99, 4 * 24 * 24).sin()
    cases = [{}, {"window_size": (4, 0), "softmax_type": "learnable"}]
    if hasattr(harness.TransformerConfig, "attn_logit_softcapping"):
        cases.append({"attn_logit_softcapping": 1.5})
    inputs = {"extra_block_kwargs": {"attention_bias": bias.view(1, 4, 24, 24)}}
    for options in cases:
        te, ours = te_and_ours(**options)
        runs.assert_same(runs.whole(ours, tokens, **inputs), runs.whole(te, tokens, **inputs))


def backend_te_runs_inside_megatron():
    from flexattn_zoo import backends

    config = {"variant": "sliding_window(5) & alibi()", "backend": "te"}
    core = runs.cores(runs.ours(config, **HALF))[0]
    oracle = runs.cores(runs.oracle(variants.alibi(variants.window(5))))[0]
    inputs = [torch.randn(24, 1, 4, 16).bfloat16() for _ in "qkv"]
    got = core(*(x[:, 0] for x in inputs), packed_seq_params=runs.packed([0, 10, 24]))
    assert backends.last_used() == "te"
    parts = (slice(10), slice(10, 24))
    expected = torch.cat([oracle(*(x[part].float() for x in inputs), None) for part in parts])
    torch.testing.assert_close(got, expected[:, 0].bfloat16())
    refusing = runs.cores(runs.ours(config | {"variant": variants.reach_by_head()}, **HALF))[0]
    with pytest.raises(ValueError, match="backend 'te' cannot run"):
        refusing(*inputs)


CASES = [
    te_specs_change_only_in_their_core,
    te_checkpoints_load_into_ours_and_back,
    ours_gives_the_results_of_megatron_s_te_core,
    backend_te_runs_inside_megatron,
]


@pytest.fixture(scope="module")
def outcomes():
    return launch(1, {case.__name__: (case,) for case in (start, *CASES)})


@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_with_transformer_engine(outcomes, case):
    assert outcomes["start"] == outcomes[case] == [None]
