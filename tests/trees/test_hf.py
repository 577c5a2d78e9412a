"""A transformers model gives a tree the losses and gradients of separate runs."""

import copy

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.hf import with_flex_attention
from tests.test_hf import close, pair, tiny
from tests.trees.samples import loss_of, plain_log_probs, rollouts

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def assert_as_apart(ours, apart, **options):
    sequences = rollouts()
    tree = fz.pack_tree(sequences, multiple_of=16)
    inputs = {"position_ids": tree.position_ids, "flex_data": tree.data}
    got = tree.log_probs(ours(tree.input_ids, **inputs, **options).logits)
    want = [plain_log_probs(apart(torch.tensor([ids])).logits[0], ids) for ids in sequences]
    close(torch.cat(got), torch.cat(want))
    for log_probs in (got, want):
        loss_of(log_probs).backward()
    for name, parameter in apart.named_parameters():
        if parameter.grad is not None:
            close(ours.get_parameter(name).grad, parameter.grad)


@pytest.mark.parametrize(
    ("family", "config", "way"),
    [
        ("llama", {}, "cache"),
        ("mistral", {"sliding_window": 5}, "no cache"),
        ("mistral", {"sliding_window": 5}, "checkpointing"),
        ("gemma2", {"sliding_window": 5}, "cache"),
        ("gpt2", {}, "no cache"),
        ("llama4_text", {"attn_temperature_tuning": False}, "no cache"),
    ],
)
def test_the_models_own_attention(family, config, way):
    ours, eager = pair("causal()", family, **config)
    if way == "checkpointing":
        ours.train().gradient_checkpointing_enable()
    assert_as_apart(ours, eager, use_cache=way == "cache")


@pytest.mark.parametrize("text", ["streaming_llm(2, 4) & alibi()", "documents(chunked(4))"])
def test_any_variant_follows_the_paths(text):
    ours = with_flex_attention(tiny("llama"), text)
    assert_as_apart(ours, copy.deepcopy(ours))


def test_what_would_count_along_the_row_is_refused():
    tree, model = fz.pack_tree(rollouts()), with_flex_attention(tiny("llama"), "causal()")
    with pytest.raises(ValueError, match="one label for each branch"):
        model(tree.input_ids, labels=tree.input_ids, flex_data=tree.data)
    with pytest.raises(ValueError, match=r"position_ids=tree\.position_ids"):
        model(tree.input_ids, flex_data=tree.data)
    hybrid = tiny("lfm2", layer_types=["conv", "full_attention"])
    for model, reason in ((hybrid, "convolutional"), (tiny("llama4_text"), "temperature")):
        with pytest.raises(ValueError, match=f"cannot run a prefix tree: .*{reason}"):
            with_flex_attention(model, "causal()")
            model(tree.input_ids, position_ids=tree.position_ids, flex_data=tree.data)


def test_far_keys_are_lost_only_on_a_path_longer_than_the_models_window():
    longest = max(map(len, rollouts()))
    ours = with_flex_attention(tiny("mistral", sliding_window=longest), "streaming_llm(2, 3)")
    assert_as_apart(ours, copy.deepcopy(ours))
    with pytest.raises(ValueError, match="hide the far keys"):
        narrow = tiny("mistral", sliding_window=longest - 1)
        assert_as_apart(with_flex_attention(narrow, "streaming_llm(2, 3)"), None)


def test_a_branch_that_forks_behind_a_sliding_cache_is_refused():
    model, ids = with_flex_attention(tiny("mistral"), "causal()"), torch.arange(14)[None]
    cache, depth = (
        transformers.DynamicCache(config=model.config),
        torch.tensor([[*range(12), 8, 9]]),
    )
    model(ids[:, :12], cache=cache)
    inputs = {"position_ids": depth[:, 12:], "flex_data": {"tree_position_ids": depth}}
    with pytest.raises(ValueError, match="has dropped its first 8 keys"):
        model(ids[:, 12:], cache=cache, **inputs)
