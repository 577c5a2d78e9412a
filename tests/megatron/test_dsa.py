"""Megatron's own DSA code is the oracle: of `fz.sparse.dsa`, and of its layers on our kernels."""

import functools
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import flexattn_zoo as fz
from tests.megatron.remote import Lazy, on_ranks
from tests.megatron.test_checkpoints import moved
from tests.megatron.test_select import decoded
from tests.sparse import dense

harness, runs = Lazy("tests.megatron.harness"), Lazy("tests.megatron.runs")
theirs = Lazy("megatron.core.transformer.experimental_attention_variant.dsa")
fzm, dsa = Lazy("flexattn_zoo.megatron"), Lazy("flexattn_zoo.megatron.dsa")
DSA = {
    "multi_latent_attention": True,
    "experimental_attention_variant": "dsa",
    "transformer_impl": "local",
    "qk_layernorm": True,
    "rope_type": "yarn",
    "dsa_indexer_n_heads": 12,  # so that no scores tie at 0, where Megatron's order is arbitrary
    "dsa_indexer_head_dim": 16,
    "dsa_indexer_topk": 6,
    "dsa_indexer_loss_coeff": 0.5,
}


@on_ranks(1)
@pytest.mark.parametrize("loss", ["sparse", "dense"])
def test_the_method_equals_megatrons_functions(loss):
    shapes = (2, 4, 40, 16), (2, 4, 40, 16), (2, 4, 40, 8), (2, 16, 40, 8), (2, 1, 40, 8)
    leaves = dense.randn(*shapes, (2, 40, 16), (2, 4, 40, 8), dtype=torch.float32)
    *leaves, upstream = leaves
    q, k, v = (x.permute(2, 0, 1, 3) for x in leaves[:3])
    scores = dense.lightning(*leaves[3:5], leaves[5] / 4)[:, 0]
    scores = scores.masked_fill(~dense.tril(40), -torch.inf)
    indices, groups = scores.topk(7).indices, SimpleNamespace(tp=torch.distributed.group.WORLD)
    out = theirs.unfused_dsa_fn(q, k, v, indices, 0.3).unflatten(2, (4, 8)).permute(1, 2, 0, 3)
    given = q.detach(), k.detach(), 0.3, 1.0, loss == "sparse", groups
    results = [
        fz.sparse.dsa(*leaves[:5], leaves[5] / 4, 7, loss=loss, scale=0.3),
        (out, theirs.compute_dsa_indexer_loss(scores, indices, *given)),
    ]
    grads = [torch.autograd.grad((out * upstream).sum() + 80 * kl, leaves) for out, kl in results]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(*grads, atol=2e-5, rtol=1e-4)


def build(variant=None, layout=None, **options):
    """With no variant, Megatron's own core."""
    harness.set_up(**layout or {})
    if dsa.IS_SPLIT:
        options["cp_comm_type"] = "all_gather"
    has_ranks = (layout or {}).get("cp")  # 0.16 refuses them, but only under the variant's name
    options |= {"experimental_attention_variant": None} if has_ranks and not dsa.IS_SPLIT else {}
    config = harness.make_config(**DSA | options)
    if variant and config.experimental_attention_variant:
        return harness.make_model(config, fzm.build_layer_spec(config, config=variant))
    spec = harness.stock_spec(config)
    spec.submodules.self_attention = dsa.attention_spec(config)
    return harness.make_model(config, fzm.with_flex_attention(spec, variant) if variant else spec)


def logged():
    values = theirs.DSAIndexerLossLoggingHelper.tracker.pop("values", torch.zeros(2))
    torch.distributed.all_reduce(values)
    return values / torch.distributed.get_world_size()


@functools.cache
def megatrons(bounds, rows=1, **options):
    """Each document alone, with the sum of its tokens' losses. Also each layer's mean loss."""
    model, tokens, parts, mean = build(**options), harness.make_tokens(rows, 32), [], 0
    logged()
    for start, end in itertools.pairwise(bounds):
        count = rows * (end - start)
        theirs.DSAIndexerLossAutoScaler.set_loss_scale(torch.tensor([float(count)]))
        with mock.patch(f"{theirs.DSAIndexer.__module__}.rotate_activation", lambda x: x):
            parts.append(model(tokens[:, start:end], None, None))
        (parts[-1] * runs.weights(tokens)[:, start:end]).sum().backward()
        mean += logged() * count / tokens.numel()
    return runs.Result(torch.cat(parts, 1).detach(), harness.whole_gradients(model)), mean


SPARSE, PER_TOKEN = {"dsa_indexer_use_sparse_loss": True}, {"calculate_per_token_loss": True}


@on_ranks(1)
@pytest.mark.parametrize(
    "options", [{}, SPARSE | {"q_lora_rank": None, "qk_layernorm": False}], ids=str
)
def test_a_layer_equals_megatrons(options):
    (expected, mean), model = (
        megatrons((0, 32), 2, **options),
        build("causal()", **options | PER_TOKEN),
    )
    with (
        fz.sparse.recording() as chosen,
        mock.patch.object(fz.sparse, "dsa", wraps=fz.sparse.dsa) as spy,
    ):
        got = runs.megatron_split(model, harness.make_tokens(2, 32))
    runs.assert_same(got, expected)
    torch.testing.assert_close(logged(), mean, rtol=1e-4, atol=0)
    assert len(chosen) == 2 and spy.call_args.args[1].shape == (2, 1, 32, 16 + 8)  # the latent


@on_ranks(4)
@pytest.mark.parametrize("options", [{}, SPARSE], ids=str)
def test_so_it_does_sharded_packed_and_recomputed(options):
    (expected, mean), layout = megatrons((0, 4, 20, 32), **options), {"tp": 2, "cp": 2}
    options = (
        options | PER_TOKEN | {"sequence_parallel": True, "recompute_granularity": "selective"}
    )
    model = build("causal()", layout, **options)
    got = runs.megatron_split(model, harness.make_tokens(1, 32), [0, 4, 20, 32])
    torch.testing.assert_close(logged(), mean, rtol=1e-4, atol=0)
    runs.assert_same(got, expected)


@on_ranks(1)
def test_the_latents_weight_keeps_its_gradient_where_linears_accumulate():
    from megatron.core import distributed

    from tests.megatron.test_compile_accumulation import apex_stand_in

    with apex_stand_in():
        expected, _ = megatrons((0, 32), 2)
        model = build("causal()", **PER_TOKEN, gradient_accumulation_fusion=True)
        wrapped = distributed.DistributedDataParallel(  # its hooks live only as long as it
            model.config, distributed.DistributedDataParallelConfig(), model
        )
        runs.megatron_split(model, harness.make_tokens(2, 32))
    logged()
    got = {name: weight.main_grad for name, weight in wrapped.module.named_parameters()}
    runs.assert_same(runs.Result(None, got), expected)
    # Megatron-FSDP drops the ordinary gradient of a weight that is marked so.
    assert not model.decoder.layers[
        0
    ].self_attention.linear_kv_up_proj.weight.grad_added_to_main_grad


@on_ranks(2)
def test_checkpoints_go_both_ways():
    sharded = functools.partial(build, "causal()", {"tp": 2}, sequence_parallel=True)
    moved(build, sharded)
    moved(sharded, build)


@on_ranks(1)
def test_decoding_equals_the_whole_pass():
    if dsa.IS_SPLIT:
        pytest.skip("this Megatron's absorbed MLA refuses to decode")
    model, row = build("causal()").eval(), harness.make_tokens(2, 21)
    with torch.no_grad():
        torch.testing.assert_close(decoded(model, row), model(row, None, None), atol=1e-4, rtol=0)


@on_ranks(1)
def test_a_second_selector_and_other_kinds_of_indexer_are_refused():
    with pytest.raises(ValueError, match="gives it a selector too"):
        build({"variant": "causal()", "select": "nsa"})
    if dsa.IS_SPLIT:
        with pytest.raises(ValueError, match="only with dsa_indexer_topk_freq=1"):
            build("causal()", dsa_indexer_topk_freq=2)
