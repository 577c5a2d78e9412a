"""What `with_flex_attention` does to a recipe, and what it refuses."""

import json

import pytest
import torch

import flexattn_zoo as fz

pytest.importorskip("torchtitan", reason="needs the extra `titan`; `.ci/matrix titan` has it")
from tests.titan import recipes  # isort: skip

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.distributed.context_parallel import HeadTailCPLoadBalancer
from torchtitan.models.common.attention import FlexInnerAttention
from torchtitan.models.kimi_k2_7.qk_clip import QKClipFlexInnerAttention

from flexattn_zoo.titan import with_flex_attention

pytestmark = pytest.mark.slow


def first_microbatch(recipe):
    return next(iter(recipe.dataloader.build(dp_world_size=1, dp_rank=0)))


def metadata(recipe, positions):
    return recipe.model.layers[0].attention.inner_attention.build_attention_metadata(positions)


def test_the_stock_recipe_is_left_alone_and_the_new_one_is_recorded():
    stock = recipes.stock("gpt_oss")
    recipe = with_flex_attention(stock, "causal() & sinks()")
    assert type(stock.model.layers[1].attention.inner_attention) is FlexInnerAttention.Config
    layers = json.loads(json.dumps(recipe.to_dict()))["model"]["layers"]
    assert [layer["attention"]["inner_attention"]["text"] for layer in layers] == [
        f"documents(causal() & sliding_window({recipes.WINDOW}))",
        "documents(causal())",
    ]


def test_cuda_graphs_are_turned_off_aloud():
    recipe = recipes.stock()
    recipe.training.disable_cuda_graphs = False
    with pytest.warns(UserWarning, match="disable_cuda_graphs"):
        assert with_flex_attention(recipe, "causal()").training.disable_cuda_graphs


def test_planning_reads_nothing_from_the_device():
    recipe = with_flex_attention(recipes.stock(context_parallel_degree=2), "causal()")
    inputs = first_microbatch(recipe).to_input_dict("meta")  # which has no values to read
    assert metadata(recipe, inputs["positions"]).cu_seqlens == [0, 50, 51, 128]


def test_head_tail_deals_the_tokens_as_torch_does():
    from torch.distributed.tensor.experimental._attention import _HeadTailLoadBalancer

    recipe = recipes.stock(context_parallel_degree=4)
    recipe.parallelism.context_parallel_load_balancer = HeadTailCPLoadBalancer.Config()
    recipe = with_flex_attention(recipe, "causal()")
    balancer = recipe.parallelism.context_parallel_load_balancer.build(
        seq_len=128, attention_metadata=metadata(recipe, recipes.microbatch(0).positions)
    )
    wanted = _HeadTailLoadBalancer(128, 4, "cpu")._generate_indices()
    assert balancer.generate_permutation().tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("family", "attention", "message"),
    [
        ("llama3", {"variant": "causal()", "overlap": True}, "cannot honour .*'overlap'"),
        ("llama3", {"variant": "causal()", "select": "dsa"}, "cannot honour .*'select'"),
        ("llama3", ["causal()", "causal()", "chunked(8)"], r"chunked\(8\) would never run"),
        ("llama3", "alibi()", "see later ones"),
        ("llama3", "causal() & same_expert()", "reads the data .* model_kwargs"),
        ("gpt_oss", "causal() & sinks(1.0)", "sinks of its own"),
    ],
)
def test_a_wrong_config_is_refused(family, attention, message):
    with pytest.raises(ValueError, match=message):
        first_microbatch(with_flex_attention(recipes.stock(family), attention))


def test_the_future_can_be_allowed():
    recipe = with_flex_attention(recipes.stock(), {"variant": fz.full(), "allow_future": True})
    assert metadata(recipe, torch.arange(8)).plans[0].sees_future


def test_what_would_be_lost_is_refused():
    recipe = recipes.stock()
    recipe.dataloader.with_groups = True
    with pytest.raises(ValueError, match=r"No layer reads attention_data\['group'\]"):
        first_microbatch(with_flex_attention(recipe, "causal()"))
    with pytest.raises(ValueError, match="has a variant already"):
        with_flex_attention(with_flex_attention(recipe, "causal()"), "causal()")
    with pytest.raises(TypeError, match=r"takes the Trainer\.Config"):
        with_flex_attention(recipe.model, "causal()")
    recipe.checkpointer = CheckpointManager.Config(last_save_in_hf=True)
    with pytest.raises(ValueError, match="last_save_in_hf"):
        with_flex_attention(recipe, "causal() & sinks()")
    recipe.model.layers[1].attention.inner_attention = QKClipFlexInnerAttention.Config()
    with pytest.raises(ValueError, match="cannot stand for QKClipFlexInnerAttention"):
        with_flex_attention(recipe, "causal()")


def test_a_layout_that_pads_is_refused():
    config = {"variant": "causal()", "layout": "balanced"}
    recipe = with_flex_attention(recipes.stock(context_parallel_degree=2), config)
    with pytest.raises(ValueError, match="a multiple of 256"):
        metadata(recipe, torch.arange(300))
