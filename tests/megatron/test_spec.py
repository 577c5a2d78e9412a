"""Choosing the variant with no edit to Megatron: specs, spec functions and `--spec`."""

import copy
import functools
import importlib.util
import os
import sys
import tempfile
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import flexattn_zoo.megatron as fzm
from tests.megatron import variants
from tests.megatron.remote import Lazy, on_ranks

harness, runs = Lazy("tests.megatron.harness"), Lazy("tests.megatron.runs")
specs = Lazy("megatron.core.models.gpt.gpt_layer_specs")
spec_utils = Lazy("megatron.core.transformer.spec_utils")
PATTERN = variants.by_layer(variants.window(5), variants.alibi(variants.causal))


@contextmanager
def configured(text="variant:\n- sliding_window(5)\n- causal() & alibi()\n"):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "attention.yaml"
        path.write_text(text)
        with mock.patch.dict(os.environ, FLEXATTN_ZOO_CONFIG=str(path)):
            yield


def assert_runs_the_pattern(model, **options):
    tokens = harness.make_tokens(2, 24)
    got = runs.whole(model, tokens)
    runs.assert_same(got, runs.whole(runs.oracle(PATTERN, **options), tokens))


@on_ranks(1)
def test_the_given_spec_is_left_alone_and_a_swapped_one_can_be_swapped_again():
    harness.set_up()
    config = harness.make_config()
    stock = harness.stock_spec(config)
    before = repr(stock)
    first = fzm.with_flex_attention(stock, "chunked(2)")
    second = fzm.with_flex_attention(first, ["sliding_window(5)", "causal() & alibi()"])
    assert repr(stock) == before
    assert str(runs.cores(harness.make_model(config, first))[1].variant) == "chunked(2)"
    assert_runs_the_pattern(harness.make_model(config, copy.deepcopy(second)))


@on_ranks(1)
def test_a_block_of_dense_and_moe_layers():
    harness.set_up()
    config = harness.make_config(num_moe_experts=4, moe_layer_freq=[0, 1])
    block = specs.get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    tokens, spec = harness.make_tokens(2, 24), fzm.with_flex_attention(block, "causal()")
    model, stock = harness.make_model(config, spec), harness.make_model(config, block)
    assert [type(core).__name__ for core in runs.cores(model)] == ["FlexCoreAttention"] * 2
    runs.assert_same(runs.whole(model, tokens), runs.whole(stock, tokens))


@on_ranks(1)
@pytest.mark.parametrize("name", ["layer_spec", "build_layer_spec"])
@pytest.mark.parametrize(
    "options", [{}, {"num_moe_experts": 4}, {"multi_latent_attention": True}], ids=str
)
def test_the_ready_specs_follow_the_model_s_config(name, options):
    harness.set_up()
    config = harness.make_config(transformer_impl="local", **options)
    with configured():
        spec = spec_utils.import_module(("flexattn_zoo.megatron", name))
        model = harness.make_model(config, spec if name == "layer_spec" else spec(config))
    assert_runs_the_pattern(model, **options)


@on_ranks(4)
def test_the_ready_spec_numbers_layers_across_pipeline_stages():
    harness.set_up(pp=2)
    config = harness.make_config(
        transformer_impl="local", num_layers=4, num_moe_experts=4, moe_layer_freq=[0, 0, 0, 1]
    )
    with configured("variant: [chunked(1), chunked(2), chunked(3)]"):
        model = harness.make_model(config, fzm.layer_spec)
    layers = model.decoder.layers
    got = [(str(x.self_attention.core_attention.variant), type(x.mlp).__name__) for x in layers]
    first = [("chunked(1)", "MLP"), ("chunked(2)", "MLP")]
    assert got == (
        first if model.pre_process else [("chunked(3)", "MLP"), ("chunked(1)", "MoELayer")]
    )


ARGUMENTS = """
    --num-layers 2 --hidden-size 64 --ffn-hidden-size 64 --num-attention-heads 4 --seq-length 24
    --max-position-embeddings 24 --micro-batch-size 2 --position-embedding-type rope
    --tokenizer-type NullTokenizer --vocab-size 64 --padded-vocab-size 64 --disable-bias-linear
    --untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
    --transformer-impl local --use-cpu-initialization --no-persist-layer-norm --no-rope-fusion
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-bias-gelu-fusion
"""


def built_from_the_command_line(name, *arguments):
    """By Megatron-LM's own parser and builder: from its wheel, or a checkout on the import path."""
    if importlib.util.find_spec("megatron.training") is None:
        pytest.skip("this Megatron-Core ships no argument parser")
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training import argument_utils, global_vars
    from megatron.training.arguments import parse_args, validate_args

    argv = ["pretrain", *ARGUMENTS.split(), "--spec", "flexattn_zoo.megatron", name, *arguments]
    ranks = {"WORLD_SIZE": str(torch.distributed.get_world_size())}
    with configured(), mock.patch.object(sys, "argv", argv), mock.patch.dict(os.environ, ranks):
        args = validate_args(parse_args())
        harness.set_up(pp=args.pipeline_model_parallel_size)
        if hasattr(argument_utils, "gpt_config_from_args"):
            from megatron.training.models.gpt import GPTModelBuilder

            builder = GPTModelBuilder(argument_utils.gpt_config_from_args(args))
            model = builder.build_model(ProcessGroupCollection.use_mpu_process_groups())
        elif name == "layer_spec":
            import gpt_builders

            from flexattn_zoo.megatron.mtp import repair_gpt_builder

            repair_gpt_builder(gpt_builders)
            ends = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
            with mock.patch.object(global_vars, "_GLOBAL_ARGS", args):
                model = gpt_builders.gpt_builder(args, *ends)
        else:
            pytest.skip("this Megatron-LM calls no spec function")
    harness.fill(model)
    return model


def variants_in(module):
    """A stock core has no variant, so it fails here."""
    return [str(m.core_attention.variant) for m in module.modules() if hasattr(m, "core_attention")]


@on_ranks(1)
@pytest.mark.parametrize("name", ["layer_spec", "build_layer_spec"])
def test_the_spec_flag_through_megatron_s_own_parser_and_builder(name):
    assert_runs_the_pattern(built_from_the_command_line(name))


MOE = "--num-experts 2 --moe-token-dispatcher-type alltoall"


@on_ranks(4)
@pytest.mark.parametrize("name", ["layer_spec", "build_layer_spec"])
@pytest.mark.parametrize("layout", ["Et|tmL", "Ett|mL"])
@pytest.mark.parametrize("experts", ["", MOE])
def test_megatron_s_builders_give_multi_token_prediction_the_variant(name, layout, experts):
    stages = "--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout"
    model = built_from_the_command_line(
        name, *f"--mtp-num-layers 1 {stages} {layout} {experts}".split()
    )
    assert len(variants_in(model.decoder)) == layout.split("|")[model.post_process].count("t")
    if model.post_process:
        assert variants_in(model.mtp) == ["sliding_window(5)"]
        assert any("router" in key for key in model.mtp.state_dict()) == bool(experts)


def with_mtp(config, spec, mtp_layer):
    block = specs.get_gpt_mtp_block_spec(config, mtp_layer, use_transformer_engine=False)
    return harness.make_model(config, spec, mtp_block_spec=block, parallel_output=True)


def trained_once(model):
    tokens = harness.make_tokens(2, 24)
    labels = {"labels": tokens.roll(-1, 1), "loss_mask": torch.ones(2, 24)}
    loss = model(tokens, torch.arange(24).expand(2, -1), None, **labels)
    loss.mean().backward()
    return runs.Result(loss.detach(), harness.whole_gradients(model))


@on_ranks(1)
@pytest.mark.parametrize("name", ["layer_spec", "build_layer_spec", "with_flex_attention"])
@pytest.mark.parametrize("mtp_from", ["stock", "decoder"])  # builders do the one or the other
def test_multi_token_prediction_equals_the_oracle(name, mtp_from):
    harness.set_up()
    config = harness.make_config(transformer_impl="local", mtp_num_layers=2)
    core = runs.ModuleSpec(runs.DenseAttention, params={"rule": PATTERN, "shapes": {}})
    stock, dense = harness.stock_spec(config), with_core(config, core)
    with configured(), warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        spec = getattr(fzm, name)
        if name == "build_layer_spec":
            spec = spec(config)
        elif name == "with_flex_attention":
            spec = spec(stock, os.environ["FLEXATTN_ZOO_CONFIG"])
        model = with_mtp(config, spec, stock if mtp_from == "stock" else spec)
    is_told = any("take the decoder's" in str(notice.message) for notice in notices)
    assert is_told == ((name, mtp_from) == ("with_flex_attention", "stock"))
    runs.assert_same(trained_once(model), trained_once(with_mtp(config, dense, dense)))


@on_ranks(4)
def test_a_stage_with_only_multi_token_prediction_has_the_variant():
    harness.set_up(pp=2)
    config = harness.make_config(
        transformer_impl="local", mtp_num_layers=1, pipeline_model_parallel_layout="Ett|mL"
    )
    with configured():
        for spec in (fzm.layer_spec, fzm.build_layer_spec(config)):
            model = with_mtp(config, spec, harness.stock_spec(config))
            assert variants_in(model)[0] == "sliding_window(5)"
            assert len(variants_in(model)) == (1 if model.post_process else 2)


@on_ranks(1)
def test_multi_token_prediction_keeps_a_variant_of_its_own_and_other_models_stay_stock():
    harness.set_up()
    config = harness.make_config(mtp_num_layers=1)
    stock = harness.stock_spec(config)
    spec = fzm.with_flex_attention(stock, "chunked(2)")
    own = fzm.with_flex_attention(stock, {"variant": "chunked(3)", "compile": True})
    assert variants_in(with_mtp(config, spec, own)) == ["chunked(2)", "chunked(2)", "chunked(3)"]
    assert "FlexCoreAttention" not in repr(with_mtp(config, stock, stock))


def with_core(config, core):
    spec = harness.stock_spec(config)
    spec.submodules.self_attention.submodules.core_attention = core
    return spec


@on_ranks(1)
def test_a_foreign_core_is_replaced_only_on_request():
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    class Doubled(DotProductAttention):
        def forward(self, *args, **options):
            return 2 * super().forward(*args, **options)

    harness.set_up()
    config, pattern = harness.make_config(), ["sliding_window(5)", "causal() & alibi()"]
    for core, name in [
        (Doubled, "Doubled"),
        (runs.ModuleSpec(runs.DenseAttention), "DenseAttention"),
        (functools.partial(DotProductAttention, k_channels=3), "k_channels"),
    ]:
        spec = with_core(config, core)
        with pytest.raises(ValueError, match=f"{name}.*replace_core=True"):
            fzm.with_flex_attention(spec, pattern)
        with pytest.raises(ValueError, match=f"{name}.*replace_core=True"):
            fzm.build_layer_spec(config, config=pattern, spec=spec)
    spec = fzm.with_flex_attention(spec, pattern, replace_core=True)
    assert_runs_the_pattern(harness.make_model(config, spec))

    spec = with_core(config, functools.partial(DotProductAttention, attention_dropout=0.25))
    model = harness.make_model(config, fzm.with_flex_attention(spec, "causal()"))
    assert runs.cores(model)[0].dropout_p == 0.25


@on_ranks(1)
@pytest.mark.parametrize(
    ("members", "local"),
    [
        ({}, [1, 1, 1]),
        ({"window_attn_skip_freq": 2}, [1, 0, 1]),
        ({"window_attn_skip_freq": ["full_attention", *["sliding_attention"] * 2]}, [0, 1, 1]),
        ({"interleaved_attn_pattern": (1, 2)}, [1, 0, 0]),
        ({"interleaved_attn_pattern": [*["full_attention"] * 2, "sliding_attention"]}, [0, 0, 1]),
        ({"interleaved_attn_pattern": (2, 1), "is_vision_language": True}, [0, 0, 0]),
        ({"hybrid_attention_pattern": [0, 1, 0]}, [0, 1, 0]),
    ],
    ids=str,
)
def test_an_int_window_counts_keys_and_follows_the_provider_s_pattern(members, local):
    harness.set_up()
    config = harness.make_config(num_layers=3)
    vars(config).update(members, window_size=5)
    spec = fzm.with_flex_attention(harness.stock_spec(config), "causal()")
    expected = ["causal() & sliding_window(5)" if x else "causal()" for x in local]
    assert variants_in(harness.make_model(config, spec)) == expected


@on_ranks(1)
def test_a_choice_among_te_s_kernels_gets_one_notice():
    from megatron.core.transformer.enums import AttnBackend

    from flexattn_zoo.config import load_config
    from flexattn_zoo.megatron.settings import refuse_unsupported

    def notices(attention="causal()", **members):
        config = harness.make_config()
        vars(config).update(members)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                refuse_unsupported(config, load_config(attention))
        return [str(notice.message).split()[1] for notice in caught]

    harness.set_up()
    assert notices(attention_backend=None) == notices(attention_backend="auto") == []
    assert notices({"variant": "causal()", "backend": "te"}, attention_backend="fused") == []
    assert notices(attention_backend=AttnBackend.fused) == ["attention_backend=fused"]
    assert notices(attention_backend="unfused") == ["attention_backend=unfused"]
    assert notices(flash_attention_version=3) == ["flash_attention_version=3"]
    with pytest.raises(ValueError, match="with 'local'"):
        notices(attention_backend="local")
    assert notices(cuda_graph_impl="local", cuda_graph_scope=["moe_router", "moe_preprocess"]) == []
    for scope in ("full", "full_iteration", ["mlp", "attn"], []):
        with pytest.raises(ValueError, match="cuda_graph_impl"):
            notices(cuda_graph_impl="local", cuda_graph_scope=scope)


@on_ranks(1)
def test_a_core_that_is_replaced_behind_our_back_is_noticed():
    harness.set_up()
    config = harness.make_config()
    stock = harness.stock_spec(config)
    spec = fzm.with_flex_attention(stock, "sliding_window(5)")
    # What the builders do under attention_backend=local.
    stock_core = stock.submodules.self_attention.submodules.core_attention
    spec.submodules.self_attention.submodules.core_attention = stock_core
    with pytest.raises(ValueError, match="attention_backend=local"):
        harness.make_model(config, spec)


def hybrid_model(attention, positions="rope", **options):
    """Attention and MLP layers in Megatron's hybrid stack; its Mamba layers need CUDA."""
    config = harness.make_config(num_layers=4, is_hybrid_model=True, **options)
    if importlib.util.find_spec("megatron.core.models.hybrid"):
        from megatron.core.models.hybrid.hybrid_layer_specs import hybrid_stack_spec as stack
        from megatron.core.models.hybrid.hybrid_model import HybridModel as Model

        pattern = {"hybrid_layer_pattern": "*-*-" + "/*-" * (config.mtp_num_layers or 0)}
    else:
        from megatron.core.models.mamba import MambaModel as Model
        from megatron.core.models.mamba.mamba_layer_specs import mamba_stack_spec as stack

        pattern = {"hybrid_override_pattern": "*-*-", "hybrid_attention_ratio": 0.5}
        pattern["hybrid_mlp_ratio"] = 0.5
    stack = copy.copy(stack)
    stack.submodules = parts = copy.copy(stack.submodules)
    parts.attention_layer, parts.mlp_layer = harness.stock_spec(config), copy.copy(parts.mlp_layer)
    parts.mlp_layer.submodules = copy.copy(parts.mlp_layer.submodules)
    parts.mlp_layer.submodules.mlp = parts.attention_layer.submodules.mlp
    stack.params = {} if hasattr(parts, "final_norm") else {"post_layer_norm": False}
    if hasattr(parts, "final_norm"):
        parts.final_norm = parts.attention_layer.submodules.input_layernorm
    if config.mtp_num_layers:
        parts.mtp_block_spec = specs.get_gpt_mtp_block_spec(config, parts.attention_layer, False)
        parts.mtp_block_spec.layer_specs[0].submodules.mtp_model_layer = None  # the pattern's
    parts.mamba_layer = with_core(config, runs.DenseAttention)  # foreign, but never built
    stack = fzm.with_flex_attention(stack, attention) if attention else stack
    model = Model(config, stack, harness.VOCAB, 64, position_embedding_type=positions, **pattern)
    harness.fill(model)
    return model


@on_ranks(4)
def test_a_hybrid_stack_equals_stock_attention_under_context_parallelism():
    tokens = harness.make_tokens(1, 32)
    harness.set_up()
    expected = runs.apart(hybrid_model(None), tokens, [(0, 8), (8, 32)])
    harness.set_up(cp=2)
    model = hybrid_model("causal()", calculate_per_token_loss=True)
    got = runs.planned_split(model, tokens, cu_seqlens=torch.tensor([0, 8, 32]))
    runs.assert_same(got, expected)
    with pytest.raises(ValueError, match=r"With a hybrid model.*layout: zigzag"):
        runs.shard_batch(hybrid_model({"variant": "causal()", "layout": "balanced"}), tokens)


@on_ranks(1)
def test_a_hybrid_stack_s_multi_token_prediction_has_the_variant():
    if not importlib.util.find_spec("megatron.core.models.hybrid"):
        pytest.skip("this Megatron-Core's hybrid stack has no multi-token prediction")
    harness.set_up()
    model = hybrid_model(["chunked(1)", "chunked(2)", "chunked(3)"], mtp_num_layers=1)
    assert variants_in(model) == ["chunked(1)", "chunked(3)", "chunked(1)"]


@on_ranks(4)
def test_megatron_s_contiguous_layout():
    if not hasattr(harness.TransformerConfig, "attention_cp_layout"):
        pytest.skip("this Megatron-Core has no attention_cp_layout")
    tokens, attention = harness.make_tokens(2, 32), "causal() & alibi()"
    harness.set_up()
    expected = runs.whole(hybrid_model(attention, "none"), tokens)
    harness.set_up(cp=4)
    layouts = {"attention_cp_layout": "contiguous", "linear_cp_layout": "contiguous"}
    model = hybrid_model(attention, "none", calculate_per_token_loss=True, **layouts)
    mine = torch.arange(32).chunk(4)[torch.distributed.get_rank()]
    inputs = {"input_ids": tokens[:, mine], "position_ids": None, "attention_mask": None}
    runs.assert_same(runs.scheduled(model, tokens, inputs, mine, torch.ones(2, 8)), expected)


@on_ranks(1)
def test_the_ready_hybrid_spec_swaps_attention_and_dsa_layers():
    with configured():
        parts = spec_utils.import_module(("flexattn_zoo.megatron", "hybrid_spec")).submodules
    core = parts.attention_layer.submodules.self_attention.submodules.core_attention
    assert str(core.params["attention_config"].variant_for(0)) == "sliding_window(5)"
    if hasattr(parts, "dsa_layer"):
        core = parts.dsa_layer.submodules.self_attention.submodules.core_attention
        assert core.module.__name__ == "FlexDSAttention"


@on_ranks(1)
def test_mistakes_in_choosing_a_spec_are_named():
    harness.set_up()
    with pytest.raises(ValueError, match="call a spec function first"):
        fzm.with_flex_attention(specs.get_gpt_layer_local_spec, "causal()")
    with (
        mock.patch.dict(os.environ, FLEXATTN_ZOO_CONFIG=""),
        pytest.raises(ValueError, match="Set FLEXATTN_ZOO_CONFIG"),
    ):
        fzm.build_layer_spec(harness.make_config())
    with pytest.raises(ValueError, match="--transformer-impl local"):
        fzm.build_layer_spec(harness.make_config(), config="causal()")
