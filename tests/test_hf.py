"""Variants inside transformers models, against those models' own eager attention."""

import copy

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.hf import step, with_flex_attention

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.3,  # attention far from uniform, so that a wrong mask shows
}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 3},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {
        "attention_chunk_size": 4,
        "no_rope_layers": [1, 0],
        "num_local_experts": 2,
        "intermediate_size_mlp": 32,
    },
    "gpt2": {"attn_pdrop": 0.0, "scale_attn_by_inverse_layer_idx": True},
}


def tiny(family="llama", kind="AutoModelForCausalLM", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    return getattr(transformers, kind).from_config(config, attn_implementation="eager").eval()


def pair(config, family="llama", **changes):
    eager = tiny(family, **changes)
    return with_flex_attention(copy.deepcopy(eager), config), eager


def tokens(batch=2, length=13):
    return torch.randint(1, 64, (batch, length), generator=torch.Generator().manual_seed(length))


def padding(side, length=13, pads=(0, 3)):
    real = torch.arange(length) >= torch.tensor(pads)[:, None]
    return (real if side == "left" else real.flip(1)).long()


def additive(allowed, bias=0.0):
    return torch.where(allowed, bias, torch.finfo(torch.float32).min).expand(1, 4, -1, -1)


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def generated(model, ids, mask=None, steps=7, **options):
    found = model.generate(
        ids,
        attention_mask=torch.ones_like(ids) if mask is None else mask,
        max_new_tokens=steps,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return torch.stack(found.logits, 1)


def by_position(b, h, q, k):
    """Right only if positions are counted from the first real token."""
    return (k <= q) & ((k % 3 == 0) | (k == q))


BY_POSITION = fz.from_flex(by_position) & fz.alibi()
Q, K = torch.arange(13)[:, None], torch.arange(13)


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_causal_gives_the_models_own_logits_and_gradients(family, side):
    ours, eager = pair("causal()", family)
    mask = padding(side) if side else torch.ones(2, 13, dtype=torch.int64)
    found = [model(tokens(), attention_mask=mask).logits[mask.bool()] for model in (ours, eager)]
    close(*found)
    for logits in found:
        logits.square().mean().backward()
    for name, parameter in eager.named_parameters():
        close(ours.get_parameter(name).grad, parameter.grad)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_matches_eager_on_a_left_padded_batch(family, cache):
    for length in (4, 13):  # shorter and longer than the windows
        arguments = tokens(2, length), padding("left", length)
        close(
            *(
                generated(m, *arguments, cache_implementation=cache)
                for m in pair("causal()", family)
            )
        )


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("variant", [BY_POSITION, "causal() & alibi()"], ids=str)
def test_padded_decoding_equals_each_row_alone_without_a_cache(variant, family, cache):
    model, ids = with_flex_attention(tiny(family), variant), tokens()
    together = generated(model, ids, padding("left"), cache_implementation=cache)
    close(together[:1], generated(model, ids[:1], use_cache=False))
    close(together[1:], generated(model, ids[1:, 3:], use_cache=False))


def test_a_variant_equals_eager_attention_under_the_same_dense_mask():
    ours, eager = pair(BY_POSITION)
    slopes = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8])[:, None, None]
    dense = additive((K <= Q) & ((K % 3 == 0) | (K == Q)), -slopes * (Q - K))
    close(ours(tokens()).logits, eager(tokens(), attention_mask=dense).logits)


def test_a_list_gives_each_layer_its_own_variant():
    ours, _ = pair(["sliding_window(3)", "causal()"], "gemma2", sliding_window=100)
    close(ours(tokens()).logits, tiny("gemma2", sliding_window=3)(tokens()).logits)


def test_a_right_padded_prompt_continues_as_if_unpadded():
    model, ids = with_flex_attention(tiny(), BY_POSITION), tokens()
    mask = torch.cat([padding("right", 9), padding("right", 4, (1, 0))], 1)
    positions = mask.cumsum(1) - 1
    cache = transformers.DynamicCache(config=model.config)
    logits = [
        model(
            ids[:, a:b], attention_mask=mask[:, :b], position_ids=positions[:, a:b], cache=cache
        ).logits
        for a, b in ((0, 9), (9, 13))
    ]
    for row, real in enumerate(mask.bool()):
        close(torch.cat(logits, 1)[row, real], model(ids[row, real][None]).logits[0])


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.parametrize("told_by", ["positions", "positions, cached", "cu_seq_lens", "flex_data"])
def test_packed_documents_equal_their_own_runs(family, told_by):
    model, ids, lengths = with_flex_attention(tiny(family), BY_POSITION), tokens(1), [4, 1, 8]
    cuts = torch.tensor([0, 4, 5, 13])
    options = {
        "cu_seq_lens": {"cu_seq_lens_q": cuts, "cu_seq_lens_k": cuts},
        "flex_data": {"flex_data": {"document_ids": torch.repeat_interleave(cuts.diff())[None]}},
    }.get(told_by, {"position_ids": torch.cat([torch.arange(n) for n in lengths])[None]})
    packed = model(ids, use_cache="cached" in told_by, **options).logits
    close(packed, torch.cat([model(part).logits for part in ids.split(lengths, 1)], 1))


def test_a_variant_that_reads_boundaries_may_cross_them_but_sees_no_padding():
    ours, eager = pair(fz.documents(fz.causal()) | fz.sliding_window(3))
    ids, real = torch.tensor([[0] * 6 + [1] * 7]), K >= 2
    dense = additive((K <= Q) & ((ids == ids.T) | (Q - K < 3)) & real)
    found = ours(tokens(1), attention_mask=real[None], flex_data={"document_ids": ids}).logits
    close(found[:, 2:], eager(tokens(1), attention_mask=dense).logits[:, 2:])


def test_data_reaches_the_layers_that_read_it():
    ours, eager = pair("causal() & same_expert()")
    expert = (K % 3)[None]
    dense = additive((K <= Q) & (expert == expert.T))
    found = ours(tokens(1), flex_data={"expert": expert}).logits
    close(found, eager(tokens(1), attention_mask=dense).logits)
    with pytest.raises(ValueError, match=r"no layer reads flex_data\['experts'\]"):
        ours(tokens(1), flex_data={"expert": expert, "experts": expert})
    with pytest.raises(ValueError, match=r"flex_data=\{'expert'"):
        ours(tokens(1))


def test_a_4d_mask_intersects_with_the_variant():
    ours, eager = pair("sliding_window(4)")
    allowed, bias = (K % 2 == 0) | (K == Q), torch.randn(13, 13)
    both = allowed & (K <= Q) & (Q - K < 4)
    for given, added in ((allowed[None, None], 0.0), (additive(allowed, bias), bias)):
        expected = eager(tokens(), attention_mask=additive(both, added)).logits
        close(ours(tokens(), attention_mask=given).logits, expected)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_encoders_keep_their_own_windows(family):
    changes = {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2}
    mask = padding("right")
    models = pair("full()", family, kind="AutoModel", **changes)
    close(*(m(tokens(), attention_mask=mask).last_hidden_state[mask.bool()] for m in models))


@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_and_parameters_repeat_under_checkpointing(reentrant):
    model = with_flex_attention(tiny(attention_dropout=0.5), "causal() & sinks()")
    unchanged = model(tokens()).logits
    checkpointed = copy.deepcopy(model.train())
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (model, checkpointed):
        torch.manual_seed(1)
        found = each(tokens(), attention_mask=padding("right"), labels=tokens())
        found.loss.backward()
    assert not torch.allclose(found.logits[0], unchanged[0], atol=0.1)
    for name, parameter in model.named_parameters():
        assert parameter.grad.any()
        close(checkpointed.get_parameter(name).grad, parameter.grad)


def test_learnable_parameters_are_saved_and_outlive_a_change_of_mask():
    model = with_flex_attention(tiny().to(torch.bfloat16), "causal() & sinks()")
    key = "model.layers.1.self_attn.flex_attention.sinks_logits"
    learned = model.get_parameter(key)
    assert key in model.state_dict() and learned.dtype == torch.bfloat16
    assert with_flex_attention(model, "sliding_window(4) & sinks()").get_parameter(key) is learned
    assert model(tokens()).logits.isfinite().all()
    assert key not in with_flex_attention(model, "causal()").state_dict()


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("gemma2", "causal() & softcap(1.0)"),
        ("gpt_oss", "causal() & sinks()"),
        ("mistral", "sliding_window(5)"),
    ],
)
def test_what_both_ask_for_applies_once(family, variant):
    ours, eager = pair(variant, family)
    assert ours.state_dict().keys() == eager.state_dict().keys()
    close(ours(tokens()).logits, eager(tokens()).logits)


def test_layers_share_one_plan_per_variant(monkeypatch):
    planned = []
    monkeypatch.setattr(step, "plan", lambda *a, **k: planned.append(a[0]) or fz.plan(*a, **k))
    model = with_flex_attention(tiny(num_hidden_layers=6), ["chunked(4)", "causal()"]).train()
    model.gradient_checkpointing_enable()
    model(tokens(), labels=tokens()).loss.backward()
    assert planned == [fz.chunked(4), fz.causal()]


def test_seeing_the_future_must_be_asked_for():
    with pytest.raises(ValueError, match="allow_future"):
        with_flex_attention(tiny(), "prefix_lm(5)")(tokens())
    ours, eager = pair({"variant": "prefix_lm(5)", "allow_future": True})
    dense = additive((K <= Q) | (K < 5))
    close(ours(tokens()).logits, eager(tokens(), attention_mask=dense).logits)


def test_the_model_can_go_back_and_be_compiled():
    ours, eager = pair("sliding_window(2)")
    close(torch.compile(ours, backend="aot_eager")(tokens()).logits, ours(tokens()).logits)
    ours.set_attn_implementation("sdpa")
    close(ours(tokens()).logits, eager(tokens()).logits)


@pytest.mark.parametrize(
    ("family", "config", "call", "message"),
    [
        ("gemma2", "causal() & softcap(2.0)", {}, "caps its scores at 1.0"),
        ("gpt_oss", "causal() & sinks(logits=0.5)", {}, "sinks of its own"),
        ("llama4_text", "causal() & position_temperature(4)", {}, "apply twice"),
        ("mistral", "sliding_window(6)", {}, "window of 5 keys"),
        ("mistral", "causal()", {"attention_mask": (K != 4).expand(2, 13)}, "pad on the left"),
        ("llama", ["causal()"] * 3, {}, "only 2 layers"),
        ("llama", {"variant": "causal()", "layout": "balanced"}, {}, "'layout'"),
        ("bloom", "causal()", {}, "AttentionInterface"),
    ],
)
def test_what_cannot_be_honoured_is_refused(family, config, call, message):
    with pytest.raises(ValueError, match=message):
        with_flex_attention(tiny(family), config)(tokens(), **call)


def test_unknown_inputs_are_refused():
    with pytest.raises(ValueError, match="cross= was given, but LlamaForCausalLM has no such"):
        with_flex_attention(tiny(), "causal()", cross="full()")
    with pytest.raises(TypeError, match="transformers model"):
        with_flex_attention(torch.nn.Linear(1, 1), "causal()")


def test_smollm2_gives_the_logits_and_text_of_its_eager_attention():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    prompts = ["The capital of France is", "Once upon a time, in a land far away, there"]
    batch = tokenizer(prompts, return_tensors="pt", padding=True)

    @torch.no_grad()
    def run():
        text = tokenizer.batch_decode(model.generate(**batch, max_new_tokens=8, do_sample=False))
        return model(**batch).logits[batch.attention_mask.bool()], text

    logits, text = run()
    with_flex_attention(model, fz.causal())
    our_logits, our_text = run()
    assert our_text == text and "Paris" in text[0]
    torch.testing.assert_close(our_logits, logits, atol=1e-3, rtol=0)
    with_flex_attention(model, fz.sliding_window(2))
    assert run()[1] != text


@pytest.mark.parametrize(
    ("family", "shard_size"),
    [("llama", "1GB"), ("llama", "10KB"), ("gpt2", "1GB"), ("mixtral", "1GB")],
)
def test_a_saved_model_with_tied_weights_resumes(tmp_path, family, shard_size):
    variant = "causal() & sinks() & t5_bias()"
    model = with_flex_attention(tiny(family, tie_word_embeddings=True), variant)
    for name, parameter in model.named_parameters():
        if "flex_attention" in name:
            torch.nn.init.normal_(parameter)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    resumed = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with_flex_attention(resumed, variant, checkpoint=tmp_path)
    close(resumed(tokens()).logits, model(tokens()).logits)


@pytest.mark.parametrize(
    ("variant", "folder", "message"),
    [
        ("causal()", "", r"t5_bias_table of layer 0 is \[4, 32\] in .* and absent in the variant"),
        ("t5_bias(8)", "", r"is \[4, 32\] in .* and \[4, 8\] in the variant"),
        ("t5_bias() & sinks()", "", "sinks_logits of layer 0 is absent"),
        ("t5_bias()", "elsewhere", "a folder that save_pretrained wrote"),
    ],
)
def test_a_checkpoint_of_other_parameters_is_refused(tmp_path, variant, folder, message):
    with_flex_attention(tiny(), "t5_bias()").save_pretrained(tmp_path)
    model = tiny()
    with pytest.raises(ValueError, match=message):
        with_flex_attention(model, variant, checkpoint=tmp_path / folder)
    assert model.config._attn_implementation == "eager"


def seq2seq(family, kind="AutoModel"):
    sizes = {"vocab_size": 64, "d_model": 32, "pad_token_id": 0, "init_std": 0.3}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 32}
    if family == "t5":
        sizes = {"vocab_size": 64, "d_model": 32, "d_ff": 32, "num_heads": 4, "num_layers": 2}
    if family == "whisper":
        sizes |= {"num_mel_bins": 4, "max_source_positions": 13, "begin_suppress_tokens": None}
    sizes |= {"decoder_start_token_id": 1, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes)
    return getattr(transformers, kind).from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize("family", ["bart", "t5"])
def test_an_encoder_takes_a_variant_and_its_decoder_stays_as_it_is(family):
    eager = seq2seq(family)
    ours, mask = copy.deepcopy(eager), padding("right")
    with_flex_attention(ours.get_encoder(), "bidirectional_window(2)")
    dense = additive((Q - K).abs() <= 2).masked_fill(mask[:, None, None] == 0, -1e9)
    encoded = eager.get_encoder()(tokens(), attention_mask=dense)
    inputs = {"attention_mask": mask, "decoder_input_ids": tokens(2, 5)}
    expected = eager(encoder_outputs=encoded, **inputs)
    close(ours(tokens(), **inputs).last_hidden_state, expected.last_hidden_state)


def test_a_decoder_alone_works_with_and_without_an_encoders_states():
    eager = seq2seq("bart", "AutoModelForCausalLM")
    ours = with_flex_attention(copy.deepcopy(eager), "causal()")
    close(ours(tokens()).logits, eager(tokens()).logits)
    inputs = {"encoder_hidden_states": torch.randn(2, 9, 32), "use_cache": False}
    close(ours(tokens(), **inputs).logits, eager(tokens(), **inputs).logits)
