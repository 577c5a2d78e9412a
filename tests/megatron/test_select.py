"""A config's selectors equal their definitions, however the model is sharded, saved or decoded."""

import functools
import itertools

import pytest
import torch

import flexattn_zoo as fz
from tests.megatron import selectors, variants
from tests.megatron.remote import Lazy, on_ranks
from tests.megatron.test_checkpoints import moved
from tests.megatron.test_parallel import MLA, RECOMPUTE, SP
from tests.sparse import dense

harness, runs = Lazy("tests.megatron.harness"), Lazy("tests.megatron.runs")
fzm, distributed = Lazy("flexattn_zoo.megatron"), Lazy("megatron.core.distributed")
GQA, MQA = {"num_query_groups": 2}, {"num_query_groups": 1}
CORE = {"recompute_granularity": "selective"}
WHOLE, PACKED = (0, 32), (0, 3, 21, 32)


def with_mean_pooling(model):
    """As it was before the harness drew all weights."""
    for name, weight in model.named_parameters():
        if ".pool_" in name:
            weight.data.copy_(torch.eye(len(weight)).repeat(1, 4) / 4)
    return model


def ours(names, layout=None, keys=None, **options):
    return with_mean_pooling(runs.ours(selectors.config(*names, **keys or {}), layout, **options))


@functools.cache
def defined(names, bounds, rows=1, **shape):
    """With each token's auxiliary loss added to the logits'. Also that loss's mean."""
    model, tokens, losses = ours(names, **shape), harness.make_tokens(rows, 32), []
    for layer, name in zip(model.decoder.layers, itertools.cycle(names)):
        if name:
            selectors.Definition(layer.self_attention, name, losses)
    logits = torch.cat(
        [model(tokens[:, a:b], None, None) for a, b in itertools.pairwise(bounds)], 1
    )
    ((logits * runs.weights(tokens)).sum() + sum(losses)).backward()
    layers = sum(name not in (None, "nsa", "hca") for name in (names * 2)[:2])
    mean = sum(losses).detach() / tokens.numel() / max(layers, 1)
    return runs.Result(logits.detach(), harness.whole_gradients(model)), mean


def assert_same(got, expected):
    """The definition of NSA has a plain mean, and so no gradient for the learned one."""
    learned = {name: grad for name, grad in got.gradients.items() if ".pool_" in name}
    assert all(grad.any() for grad in learned.values())
    torch.testing.assert_close(fzm.selector_loss(), expected[1], rtol=1e-4, atol=0)
    runs.assert_same(got, expected[0]._replace(gradients=expected[0].gradients | learned))


def shape_of(options):
    return {name: options[name] for name in (*GQA, *MLA) if name in options}


@on_ranks(4)
@pytest.mark.parametrize(
    ("names", "layout", "options", "bounds"),
    [
        (("dsa", "nsa"), {"tp": 2, "cp": 2}, GQA | SP | RECOMPUTE, PACKED),
        (("minimax", "qsa"), {"tp": 2, "cp": 2}, GQA | CORE, PACKED),
        (("csa", "hca"), {"tp": 2, "cp": 2}, MQA | SP | CORE, PACKED),
        (("csa", "dense dsa"), {"tp": 2, "pp": 2}, GQA | {"variable_seq_lengths": True}, WHOLE),
        (("dsa", "qsa"), {"tp": 2, "cp": 2}, MLA | SP | CORE, PACKED),
        ((None, "own"), {"tp": 2, "cp": 2}, {}, PACKED),
    ],
    ids=str,
)
def test_balanced_shards_equal_the_definitions(names, layout, options, bounds):
    expected = defined(names, bounds, **shape_of(options))
    options = options | {"moe_token_dispatcher_type": "alltoall"}
    model, tokens = (
        ours(names, layout, {"layout": "balanced"}, **options),
        harness.make_tokens(1, 32),
    )
    fzm.selector_loss()
    assert_same(runs.planned_split(model, tokens, cu_seqlens=torch.tensor(bounds)), expected)


@on_ranks(2)
@pytest.mark.parametrize(("rows", "bounds"), [(2, WHOLE), (1, (0, 4, 20, 32))], ids=str)
def test_so_do_the_batches_that_megatron_splits(rows, bounds):
    names, tokens = ("csa", "dense dsa"), harness.make_tokens(rows, 32)
    expected, model = defined(names, bounds, rows, **MQA), ours(names, {"cp": 2}, **MQA)
    fzm.selector_loss()
    assert_same(runs.megatron_split(model, tokens, None if rows > 1 else bounds), expected)


@on_ranks(4)
@pytest.mark.parametrize("is_padded", [False, True], ids=["dense mask", "padded documents"])
def test_choosing_every_key_leaves_the_variant_and_its_parameters(is_padded):
    tokens, select = harness.make_tokens(1, 32), {**selectors.SELECT["dsa"], "count": 32}
    inputs = {"mask": ~dense.tril(32)[None, None] | (torch.arange(32) % 5 == 3)}
    if is_padded:
        real = (torch.arange(32) % 12 < 9)[None]
        inputs = {"bounds": [0, 9, 18, 26], "padded": [0, 12, 24, 32], "real": real}
    variant = fz.sliding_window(13) & fz.alibi() & variants.tuned() & fz.sinks()
    plain, selecting = (
        runs.megatron_split(runs.ours(config, {"tp": 2, "cp": 2}), tokens, **inputs)
        for config in (variant, {"variant": variant, "select": select})
    )
    runs.assert_same(plain, selecting)


@on_ranks(4)
@pytest.mark.parametrize("per_token", [False, True])
def test_under_ddp_the_loss_is_scaled_as_the_main_one(per_token):
    """Two replicas of two context-parallel ranks, three microbatches, and a loss scale of 8."""
    (expected, mean), tokens = defined(("dsa",), WHOLE), harness.make_tokens(1, 32)
    model = ours(("dsa",), {"cp": 2})
    model.config.calculate_per_token_loss = per_token
    model.config.grad_scale_func = lambda loss: torch.tensor([8.0]) * loss
    model.config.finalize_model_grads_func = distributed.finalize_model_grads
    ddp = distributed.DistributedDataParallelConfig()
    wrapped = distributed.DistributedDataParallel(model.config, ddp, model)
    batch = runs.shard_batch(model, tokens)

    def loss(logits):
        return (logits * batch.shard(runs.weights(tokens))).sum(), torch.tensor(16).int(), {}

    fzm.selector_loss()
    runs.get_forward_backward_func()(
        forward_step_func=lambda _, model: (model(**batch.inputs), loss),
        data_iterator=None,
        model=[wrapped],
        num_microbatches=3,
        seq_length=32,
        micro_batch_size=1,
    )
    got = {name: weight.main_grad * 32 / 8 for name, weight in model.named_parameters()}
    assert_same(runs.Result(None, got), (expected, mean))


@on_ranks(4)
def test_parameters_reshard_on_disk_and_start_alike_on_any_layout():
    def build(names, layout):
        return lambda: runs.ours(selectors.config(*names), layout, num_layers=4, **GQA)

    moved(build(("csa", "minimax", None), {"tp": 2, "pp": 2}), build(("csa", "minimax", None), {}))
    moved(build(("csa",), {"tp": 2}), build(("csa",), {"tp": 4}))
    drawn = []
    for tp in (1, 2):
        harness.set_up(tp=tp)
        config = harness.make_config(**GQA)
        spec = runs.with_flex_attention(harness.stock_spec(config), selectors.config("csa", "nsa"))
        torch.manual_seed(0)
        named = harness.GPTModel(config, spec, 64, 32).named_parameters()
        drawn.append({name: harness.joined(x.data, x) for name, x in named if "selector" in name})
    torch.testing.assert_close(*drawn, atol=0, rtol=0)


@on_ranks(1)
def test_selectors_train_in_a_frozen_model_under_recomputation():
    expected, model = defined(("dsa",), WHOLE)[0].gradients, ours(("dsa",), **CORE)
    for name, weight in model.named_parameters():
        weight.requires_grad_("selector" in name)
    model(harness.make_tokens(1, 32), None, None).sum().backward()
    fzm.selector_loss()
    got = {name: weight.grad for name, weight in model.named_parameters() if "selector" in name}
    torch.testing.assert_close(got, {name: expected[name] for name in got}, rtol=1e-3, atol=1e-5)


def decoded(model, row):
    """Its rows change places on the way, as in beam search."""
    from megatron.core.inference.contexts import StaticInferenceContext

    context, steps, order = StaticInferenceContext(2, 32), [], [0, 1]
    getattr(context, "config", context).materialize_only_last_token_logits = False
    for start, end in itertools.pairwise([0, 3, 19, 20, 21]):
        inputs = {"inference_context": context, "runtime_gather_output": True}
        steps.append(model(row[order, start:end], None, None, **inputs)[order])
        context.sequence_len_offset, order = end, order[::-1]
        context.swap_key_value_dict([1, 0])
    return torch.cat(steps, 1)


@on_ranks(1)
@pytest.mark.parametrize(
    ("names", "options"),
    [(("dsa", "qsa"), MLA), (("minimax", "nsa"), GQA), (("csa", "hca"), MQA), (("own", "dsa"), {})],
    ids=str,
)
def test_decoding_equals_the_whole_pass(names, options):
    model = runs.ours(selectors.config(*names), **options).eval()
    with torch.no_grad():
        row = harness.make_tokens(2, 21)
        torch.testing.assert_close(decoded(model, row), model(row, None, None), atol=1e-4, rtol=0)


@on_ranks(1)
def test_a_norm_inside_the_linear_also_applies_to_the_selector():
    """TransformerEngine's spec has it there; its linears cannot run without a GPU."""
    expected, model = defined(("nsa", "dsa"), WHOLE), ours(("nsa", "dsa"))
    for layer in model.decoder.layers:
        norm, linear = layer.input_layernorm, layer.self_attention.linear_qkv
        linear.layer_norm_weight, linear.layer_norm_bias = norm.weight, norm.bias
        linear.register_forward_pre_hook(lambda _, x, stock=norm.forward: stock(*x))
        norm.forward = lambda x: x
    fzm.selector_loss()
    assert_same(runs.megatron_split(model, harness.make_tokens(1, 32)), expected)


@on_ranks(1)
def test_compiling_leaves_the_selecting_attention_outside_the_graphs():
    expected, model = defined((None, "dsa"), WHOLE), ours((None, "dsa"))
    compiled = fzm.compile_layers(model, backend="eager")
    fzm.selector_loss()
    assert_same(runs.megatron_split(model, harness.make_tokens(1, 32)), expected)
    assert compiled.graphs == 3  # the first layer, and the second's norms and MLP


class Wrong(fz.sparse.Selector):
    def __init__(self, layer):
        super().__init__()

    def forward(self, x, q, k, v, call):
        return x


@on_ranks(2)
def test_what_a_selector_cannot_honour_is_refused():
    for names, layout, options, cause in [
        (["dsa"], {}, {"attention_dropout": 0.1}, "Set attention_dropout to 0"),
        (["dsa"], {}, {"qk_clip": True}, "Turn off Megatron's qk_clip"),
        (["dsa"], {"cp": 2}, {"cp_comm_type": "a2a"}, "cannot trade tokens for heads"),
        (["dsa"] * 3, {}, {}, "3 entries in `select` and the model only 2 layers"),
        (["nsa"], {"tp": 2}, MQA, "must divide the 1 key heads"),
        (["hca"], {}, MLA, "one head is both key and value"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ours(names, layout, **options)
    model = runs.ours({"variant": "causal()", "select": "Wrong"})
    with pytest.raises(ValueError, match=r"Wrong must return attention's output, \[1, 4, 8, 16\]"):
        model(harness.make_tokens(1, 8), None, None)
