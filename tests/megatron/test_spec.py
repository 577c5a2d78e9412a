"""Choosing the variant with no edit to Megatron: specs, spec functions and `--spec`."""

import copy
import importlib.util
import os
import sys
import tempfile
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


def built_from_the_command_line(*arguments):
    if importlib.util.find_spec("megatron.training") is None:
        pytest.skip("this Megatron-Core ships no argument parser")
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.training.argument_utils import gpt_config_from_args
    from megatron.training.arguments import parse_args, validate_args
    from megatron.training.models.gpt import GPTModelBuilder

    harness.set_up()
    with configured(), mock.patch.object(sys, "argv", ["pretrain", *ARGUMENTS.split(), *arguments]):
        builder = GPTModelBuilder(gpt_config_from_args(validate_args(parse_args())))
        model = builder.build_model(ProcessGroupCollection.use_mpu_process_groups())
    harness.fill(model)
    return model


@on_ranks(1)
@pytest.mark.parametrize("name", ["layer_spec", "build_layer_spec"])
def test_the_spec_flag_through_megatron_s_own_parser_and_builder(name):
    assert_runs_the_pattern(built_from_the_command_line("--spec", "flexattn_zoo.megatron", name))


@on_ranks(1)
def test_the_spec_function_reaches_multi_token_prediction_layers():
    flags = "--spec", "flexattn_zoo.megatron", "build_layer_spec", "--mtp-num-layers", "1"
    modules = built_from_the_command_line(*flags).modules()
    cores = [type(m.core_attention).__name__ for m in modules if hasattr(m, "core_attention")]
    assert cores == ["FlexCoreAttention"] * 3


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

        pattern = {"hybrid_layer_pattern": "*-*-"}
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
    stack.params = {"post_layer_norm": False} if "hybrid_mlp_ratio" in pattern else {}
    if hasattr(parts, "final_norm"):
        parts.final_norm = parts.attention_layer.submodules.input_layernorm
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
def test_the_ready_hybrid_spec_swaps_attention_and_refuses_layers_that_choose_their_own_keys():
    with configured():
        parts = spec_utils.import_module(("flexattn_zoo.megatron", "hybrid_spec")).submodules
    core = parts.attention_layer.submodules.self_attention.submodules.core_attention
    assert str(core.params["attention_config"].variant_for(0)) == "sliding_window(5)"
    if hasattr(parts, "dsa_layer"):
        with pytest.raises(ValueError, match="DSAttention chooses its own keys"):
            parts.dsa_layer.submodules.self_attention(config=None, layer_number=1)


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
