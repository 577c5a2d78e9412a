"""A prefix tree gives the losses and gradients of separate runs, however the model is sharded."""

import functools

import pytest
import torch

import flexattn_zoo as fz
from tests.megatron.remote import Lazy, on_ranks
from tests.trees.samples import loss_of, plain_log_probs, rollouts

harness, runs = Lazy("tests.megatron.harness"), Lazy("tests.megatron.runs")
WINDOW = {"window_size": (6, 0), "window_attn_skip_freq": 2}
RECOMPUTE = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}
SLOPES = [0.5, 0.25, 0.1, 0.0]
VARIANT = f"causal() & alibi({SLOPES})"


def rule(core, scores, i, j):
    hidden = (j > i) | ((i - j > 6) & (core.layer == 0))
    return (scores - torch.tensor(SLOPES)[:, None, None] * (i - j)).masked_fill(hidden, -torch.inf)


@functools.cache
def apart(unit):
    model, found = runs.oracle(rule), []
    for ids in rollouts(unit):
        logits = model(torch.tensor([ids]), torch.arange(len(ids))[None], None)
        found.append(plain_log_probs(logits[0], ids))
    loss_of(found).backward()
    return runs.Result(torch.cat(found).detach(), harness.whole_gradients(model))


@on_ranks(4)
@pytest.mark.parametrize(
    ("layout", "attention", "options", "unit"),
    [
        ({}, f"documents({VARIANT})", {}, 3),
        ({"tp": 2}, VARIANT, {"parallel_output": False}, 3),
        ({"cp": 4}, VARIANT, RECOMPUTE, 3),
        ({"cp": 2}, VARIANT, {"cp_comm_type": "a2a"}, 3),
        (
            {"tp": 2, "cp": 2},
            {"variant": VARIANT, "layout": "balanced"},
            {"sequence_parallel": True},
            19,
        ),
    ],
    ids=str,
)
def test_a_tree_equals_separate_runs(layout, attention, options, unit):
    expected, options = apart(unit), WINDOW | options
    split = {"parallel_output": options.pop("parallel_output", True)}
    model = runs.ours(attention, layout, split, **options)
    batch = runs.shard_batch(model, fz.pack_tree(rollouts(unit)))
    log_probs = batch.log_probs(model(**batch.inputs))
    loss_of(log_probs).backward()
    runs.assert_same(runs.Result(torch.cat(log_probs), harness.whole_gradients(model)), expected)


@on_ranks(4)
@pytest.mark.parametrize("per_token", [False, True])
def test_through_megatrons_pipeline_and_ddp(per_token):
    from megatron.core import distributed

    expected = apart(3)
    harness.set_up(cp=2, pp=2)
    config = harness.make_config(
        calculate_per_token_loss=per_token,
        finalize_model_grads_func=distributed.finalize_model_grads,
        **WINDOW,
    )
    spec = runs.with_flex_attention(harness.stock_spec(config), VARIANT)
    model = harness.make_model(config, spec, parallel_output=True)
    count = [torch.tensor(int(model.pg_collection.cp.rank() == 0))] if per_token else []

    def forward_step(_, model):
        batch = runs.shard_batch(model, fz.pack_tree(rollouts(), length=64))
        return model(**batch.inputs), lambda logits: (loss_of(batch.log_probs(logits)), *count, {})

    ddp = distributed.DistributedDataParallelConfig()
    runs.get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=[distributed.DistributedDataParallel(config, ddp, model)],
        num_microbatches=1,
        seq_length=64,
        micro_batch_size=1,
    )
    gradients = {name: x.main_grad for name, x in harness.whole_names(model).items()}
    runs.assert_same(runs.Result(None, gradients), expected)


@on_ranks(4)
def test_padding_is_masked_and_labels_are_refused():
    model, tree = runs.ours("causal()"), fz.pack_tree([[1, 2], [1, 3]], length=4)
    assert runs.shard_batch(model, tree).loss_mask.tolist() == [[1, 1, 1, 0]]
    with pytest.raises(ValueError, match="takes no labels"):
        runs.shard_batch(model, tree, labels=tree.input_ids)
    with pytest.raises(ValueError, match="pack_tree"):
        runs.shard_batch(model, tree.input_ids).log_probs(torch.zeros(1, 4, 64))


@on_ranks(4)
def test_trees_given_as_data_bring_their_positions():
    model, rows = runs.ours("causal()"), ([[1, 2], [1, 3, 4]], [[1, 2, 3], [1, 2, 4]])
    ids, depth = (
        torch.cat([getattr(fz.pack_tree(x), name) for x in rows])
        for name in ("input_ids", "position_ids")
    )
    data = {"tree_position_ids": depth}
    for given in (None, depth):
        batch = runs.shard_batch(model, ids, data=data, position_ids=given)
        assert batch.inputs["position_ids"].tolist() == [[0, 1, 1, 2], [0, 1, 2, 2]]
    with pytest.raises(ValueError, match="leave them out"):
        runs.shard_batch(model, ids, data=data, position_ids=torch.arange(4).expand(2, -1))
