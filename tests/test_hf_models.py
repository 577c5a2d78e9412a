"""Encoder-decoder models, images, saved variants and whole graphs, against eager attention."""

import copy
import json

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import flexattn_zoo as fz
from flexattn_zoo import hf
from flexattn_zoo.hf import step, with_flex_attention
from flexattn_zoo.variants import registry
from tests.test_hf import SIZES, K, Q, close, generated, padding, seq2seq, tiny, tokens

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SLOPES = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8])[:, None, None]
CausalLM = transformers.AutoModelForCausalLM


def same_logits_and_gradients(ours, eager, run):
    found = []
    for model in (ours, eager):
        model.zero_grad()
        found.append(run(model))
        found[-1].square().mean().backward()
    close(*found)
    for name, parameter in eager.named_parameters():
        if parameter.grad is not None:
            close(getattr(ours, "_orig_mod", ours).get_parameter(name).grad, parameter.grad)


def biased(model, bias_for):
    """Adds `bias_for(path, q, k)` to the scores of the model's own eager attention."""

    def attend(module, q, k, v, mask, scaling=None, position_bias=None, **_):
        first = 0 if "encoder." in paths[module] else model.decoded - q.shape[2]
        rows, columns = first + torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        scores = q @ k.mT * scaling + bias_for(paths[module], rows, columns)
        scores = sum((x for x in (mask, position_bias) if x is not None), scores)
        return (scores.softmax(3) @ v).transpose(1, 2), None

    paths = {module: path for path, module in model.named_modules()}
    transformers.AttentionInterface.register("biased", attend)
    transformers.AttentionMaskInterface.register("biased", transformers.masking_utils.eager_mask)
    for module in paths:
        if hasattr(module, "config"):
            module.config._attn_implementation = "biased"
    return model


def hiding(allowed):
    return torch.where(allowed, 0, -1e9)


@pytest.mark.parametrize("family", ["t5", "bart", "whisper"])
def test_encoder_decoder_and_cross_attention_each_take_a_variant(family):
    kind = "AutoModelForSpeechSeq2Seq" if family == "whisper" else "AutoModelForSeq2SeqLM"
    eager, target = seq2seq(family, kind), tokens(2, 15)
    source = {"input_ids": tokens(), "attention_mask": padding("right")}
    source = {"input_features": torch.randn(2, 4, 26)} if family == "whisper" else source

    def logits(model):
        return model(**source, decoder_input_ids=target).logits

    ours = with_flex_attention(copy.deepcopy(eager), "causal()")
    same_logits_and_gradients(ours, eager, logits)
    options = {"max_new_tokens": 5, "num_beams": 2}
    assert ours.generate(**source, **options).equal(eager.generate(**source, **options))

    def bias_for(path, q, k):
        if "encoder." in path:
            return hiding((q - k).abs() <= 4)
        is_cross = "EncDec" in path or "encoder_attn" in path
        return -SLOPES * (q - k).abs() if is_cross else hiding(q - k < 3)

    with_flex_attention(
        ours, "sliding_window(3)", encoder="bidirectional_window(4)", cross="alibi()"
    )
    oracle = biased(copy.deepcopy(eager), bias_for)
    oracle.decoded = 15
    same_logits_and_gradients(ours, oracle, logits)
    caches = hf.ShrinkingCache(ours), transformers.DynamicCache()
    cache = transformers.EncoderDecoderCache(*caches)
    with torch.no_grad():
        parts = target.split([12, 1, 2], 1)
        found = [ours(**source, decoder_input_ids=x, cache=cache).logits for x in parts]
    close(torch.cat(found, 1), logits(oracle))
    assert caches[0].layers[0].keys.shape[2] == (15 if family == "t5" else 2)
    ours.set_attn_implementation("sdpa")
    close(logits(ours), logits(eager))


def test_each_part_has_its_own_data_and_saved_parameters(tmp_path):
    model, learns = seq2seq("bart", "AutoModelForSeq2SeqLM"), "causal() & sinks()"
    with_flex_attention(model, learns, encoder="same_expert() & sinks()", cross="sinks()")
    for name, parameter in model.named_parameters():
        if "flex_attention" in name:
            torch.nn.init.normal_(parameter)
    model.save_pretrained(tmp_path)
    loaded = hf.from_pretrained(transformers.AutoModelForSeq2SeqLM, tmp_path)
    data = {"encoder": {"expert": tokens() % 2}}
    options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 3}
    found = loaded.generate(tokens(), flex_data=data, **options)
    expected = model(tokens(), decoder_input_ids=found.sequences[:, :-1], flex_data=data).logits
    close(torch.stack(found.logits, 1), expected)
    with pytest.raises(ValueError, match=r"maps any of \['encoder', 'decoder', 'cross'\]"):
        model(tokens(), flex_data=data["encoder"])


def test_gemma_3_sees_its_images_whole():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 8}
    config = transformers.Gemma3Config(
        text_config=SIZES
        | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
        vision_config=vision | {"num_attention_heads": 2, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=63,
    )
    torch.manual_seed(0)
    eager = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation="eager"
    )
    torch.nn.init.normal_(eager.eval().model.multi_modal_projector.mm_input_projection_weight)
    ours = with_flex_attention(copy.deepcopy(eager), "causal()")
    assert ours.config.vision_config._attn_implementation == "eager"
    image = torch.stack([(K // 4 == 0) | (K // 4 == 2), (K >= 5) & (K < 9)])
    ids, mask = torch.where(image, 63, tokens() % 63), padding("left")
    inputs = {"pixel_values": torch.randn(3, 3, 8, 8), "token_type_ids": image.long()}

    def logits(model):
        return model(ids, attention_mask=mask, **inputs).logits[mask.bool()]

    same_logits_and_gradients(ours, eager, logits)
    close(*(generated(model, ids, mask, 4, **inputs) for model in (ours, eager)))
    with_flex_attention(ours, "sliding_window(2) & alibi()")
    together = (image[:, :, None] & image[:, None] & ((Q - K).abs() < 4))[:, None]

    def bias_for(path, q, k):
        is_text = "language_model" in path
        return hiding((q - k < 2) | together) - SLOPES * (q - k).abs() if is_text else 0

    for layer in eager.model.language_model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, kwargs: (
                args,
                kwargs
                | {"attention_mask": kwargs["attention_mask"] + bias_for("language_model", Q, K)},
            ),
            with_kwargs=True,
        )
    same_logits_and_gradients(ours, eager, logits)
    with pytest.raises(ValueError, match="allow_future"):
        logits(with_flex_attention(ours, "alibi()"))


def test_one_call_restores_the_variant_and_its_parameters(tmp_path):
    config = {"variant": ["prefix_lm(3) & t5_bias()", "causal()"], "allow_future": True}
    model = with_flex_attention(tiny(tie_word_embeddings=True), config)
    torch.nn.init.normal_(model.model.layers[0].self_attn.flex_attention.t5_bias_table)
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    loaded = hf.from_pretrained(CausalLM, tmp_path)
    close(loaded(tokens()).logits, model(tokens()).logits)
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


@pytest.mark.parametrize("most", ["10KB", "1GB"])
def test_parameters_come_from_the_same_files_as_the_other_weights(tmp_path, most):
    model, expected = with_flex_attention(tiny(), "causal() & sinks()"), {}
    for tag in (None, "ema", "tuned"):  # the first would delete the others' shards
        torch.nn.init.normal_(model.model.layers[0].self_attn.flex_attention.sinks_logits)
        model.save_pretrained(tmp_path, variant=tag, max_shard_size=most)
        expected[tag] = model(tokens()).logits
    for tag, logits in expected.items():
        close(hf.from_pretrained(CausalLM, tmp_path, variant=tag)(tokens()).logits, logits)


def test_a_variant_that_cannot_be_restored_says_why(tmp_path, monkeypatch):
    def refused(message):
        with pytest.raises(ValueError, match=message):
            hf.from_pretrained(CausalLM, tmp_path)

    model = tiny()
    model.save_pretrained(tmp_path)
    refused("saved without a variant")
    with_flex_attention(model, fz.from_flex(lambda b, h, q, k: k <= q)).save_pretrained(tmp_path)
    refused("<lambda>.*could not be saved")
    with monkeypatch.context() as patch:
        patch.setattr(registry, "factories", dict(registry.factories))

        @fz.mask
        def only_mine(b, h, q, k):
            return k <= q

        with_flex_attention(model, only_mine()).save_pretrained(tmp_path)
    refused("unknown variant 'only_mine'")
    stored = json.loads((tmp_path / "config.json").read_text())
    stored["flexattn_zoo"]["variant"]["imports"] = ["this"]
    (tmp_path / "config.json").write_text(json.dumps(stored))
    refused("not as it was saved")


@pytest.mark.parametrize(("family", "checkpointing"), [("llama", False), ("gemma2", True)])
def test_one_whole_graph_serves_new_padding_and_documents(family, checkpointing, monkeypatch):
    if family == "gemma2" and torch.__version__ < "2.14":
        pytest.skip("Dynamo cannot yet read the closure that holds a model's window")
    variant = "sliding_window(4) & t5_bias() & sinks()" + " & forget_gate()" * checkpointing
    model = with_flex_attention(tiny(family), variant).train()
    eager, counter = (
        copy.deepcopy(model),
        CompileCounterWithBackend("aot_eager" if checkpointing else "eager"),
    )
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        # The package `kernels`, if installed, sets a variable in each attention module.
        monkeypatch.setattr(
            torch._dynamo.config, "skip_fwd_side_effects_in_bwd_under_checkpoint", True
        )
    torch.compiler.reset()
    compiled, planned = torch.compile(model, fullgraph=True, backend=counter), []
    monkeypatch.setattr(step, "plan", lambda *a, **k: planned.append(a[0]) or fz.plan(*a, **k))
    batches = [
        (padding("left"), K),
        (padding("right"), K % 5),
        (padding("left", pads=(0, 0)), K % 7),
    ]
    for mask, positions in (
        batches if checkpointing else [*batches, (padding("left") * (K != 6), K)]
    ):
        gates = [torch.full((2, 13, 4), -0.3, requires_grad=True) for _ in range(2)]

        def logits(m, mask=mask, positions=positions, gates=gates):
            data = {"log_forget": gates[m is eager]} if checkpointing else {}
            where = {"attention_mask": mask, "position_ids": positions[None].clone()}
            return m(tokens(), **where, flex_data=data, use_cache=False).logits

        planned.clear()
        same_logits_and_gradients(compiled, eager, logits)
        assert len(planned) == (4 if family == "gemma2" else 2)  # each kind of layer, in each model
        if checkpointing:
            close(gates[0].grad, gates[1].grad)
    assert counter.frame_count == 1
