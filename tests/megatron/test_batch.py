"""`shard_batch` on one rank. test_parallel.py has it under context parallelism."""

import itertools

import pytest
import torch

import flexattn_zoo as fz
from tests.megatron import variants
from tests.megatron.remote import Lazy, on_ranks

harness, runs = Lazy("tests.megatron.harness"), Lazy("tests.megatron.runs")


@on_ranks(1)
@pytest.mark.parametrize("kind", ["rope", "learned_absolute", "mla"])
def test_rows_with_their_own_documents_equal_separate_runs(kind):
    options = {"model_options": {"position_embedding_type": kind}}
    options = {"multi_latent_attention": True} if kind == "mla" else options
    tokens, spans = harness.make_tokens(2, 12), [[(0, 5), (5, 12)], [(2, 9)]]
    ids = torch.tensor([[0] * 5 + [1] * 7, [-1] * 2 + [0] * 7 + [-1] * 3])
    oracle, model = runs.oracle(variants.causal, **options), runs.ours("causal()", **options)
    batch = runs.shard_batch(model, tokens, data={"document_ids": ids})
    assert torch.equal(batch.loss_mask, (ids >= 0).float())
    got = model(**batch.inputs) * batch.loss_mask[..., None]
    for row in range(2):
        expected = runs.apart(oracle, tokens[row : row + 1], spans[row]).logits
        torch.testing.assert_close(got[row : row + 1], expected, atol=1e-4, rtol=1e-4)


@on_ranks(1)
@pytest.mark.parametrize("rows", [1, 2])
def test_mla_gets_its_positions_in_the_shape_it_expects(rows):
    tokens = harness.make_tokens(rows, 12)
    expected = runs.whole(runs.oracle(variants.causal, multi_latent_attention=True), tokens)
    model = runs.ours("causal()", multi_latent_attention=True)
    runs.assert_same(runs.planned_split(model, tokens), expected)
    model.zero_grad()
    runs.assert_same(runs.whole(model, tokens), expected)  # ordinary batches still work


@on_ranks(1)
def test_labels_give_the_loss_and_padding_is_masked():
    model, tokens = runs.ours("causal()"), harness.make_tokens(1, 8)
    bounds = {"cu_seqlens": torch.tensor([0, 3, 5]), "cu_seqlens_padded": torch.tensor([0, 4, 8])}
    weights = torch.arange(1.0, 9.0)[None]
    batch = runs.shard_batch(model, tokens, labels=tokens, loss_mask=weights, **bounds)
    assert batch.loss_mask.tolist() == [[1, 2, 3, 0, 5, 6, 0, 0]]
    assert batch.inputs["position_ids"][batch.loss_mask > 0].tolist() == [0, 1, 2, 0, 1]
    logits = runs.apart(runs.oracle(variants.causal), tokens, [(0, 3), (4, 6)]).logits
    expected = torch.nn.functional.cross_entropy(logits[0], tokens[0], reduction="none")
    torch.testing.assert_close(model(**batch.inputs) * batch.loss_mask, expected * batch.loss_mask)


@on_ranks(1)
def test_multi_token_prediction_gets_megatron_s_own_packed_format():
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec

    harness.set_up()
    config, tokens, bounds = (
        harness.make_config(mtp_num_layers=1),
        harness.make_tokens(1, 12),
        [0, 5, 12],
    )
    spec = runs.with_flex_attention(harness.stock_spec(config), "sliding_window(3)")
    model = harness.make_model(
        config,
        spec,
        parallel_output=True,
        mtp_block_spec=get_gpt_mtp_block_spec(config, spec, False),
    )

    def gradients(**inputs):
        model.zero_grad()
        model(**inputs).sum().backward()
        return runs.Result(None, harness.whole_gradients(model))

    batch = runs.shard_batch(model, tokens, labels=tokens, cu_seqlens=torch.tensor(bounds))
    positions = torch.cat([torch.arange(b - a) for a, b in itertools.pairwise(bounds)])[None]
    expected = gradients(
        input_ids=tokens,
        position_ids=positions,
        attention_mask=None,
        labels=tokens,
        loss_mask=torch.ones(1, 12),
        packed_seq_params=runs.packed(bounds),
    )
    runs.assert_same(gradients(**batch.inputs), expected)
    with pytest.raises(ValueError, match="With multi-token prediction, shard_batch takes only"):
        runs.shard_batch(model, tokens, position_ids=positions)


@on_ranks(1)
def test_bad_arguments_are_named():
    model = runs.ours([fz.causal(), fz.causal() & variants.same_speaker()])
    tokens = harness.make_tokens(2, 8)
    for arguments, cause in [
        ({"data": {"speakers": tokens}}, "No layer reads the data 'speakers'.*'speaker'"),
        ({"labels": tokens[:, :4]}, "labels must have the shape of input_ids"),
        ({"position_ids": tokens - 64}, "position_ids must be integers from 0"),
        ({"cu_seqlens": torch.tensor([0, 8])}, "one packed row"),
        ({"cu_seqlens_padded": torch.tensor([0, 8])}, "needs cu_seqlens"),
        ({"config": "causal()"}, "differs from the one the model was built with"),
    ]:
        with pytest.raises(ValueError, match=cause):
            runs.shard_batch(model, tokens, **arguments)
    with pytest.raises(ValueError, match="speaker"):
        model(**runs.shard_batch(model, tokens).inputs)
    with pytest.raises(ValueError, match="found no variant in this model"):
        runs.shard_batch(runs.stock(), tokens)


@on_ranks(1)
def test_a_batch_never_runs_with_the_wrong_positions_on_another_model():
    tokens = harness.make_tokens(1, 8)
    batch, other = runs.shard_batch(runs.ours("causal()"), tokens), runs.ours("causal()")
    with pytest.raises(ValueError, match="shard_batch for another model"):
        other(**batch.inputs)
