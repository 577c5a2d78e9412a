"""The shrinking cache gives what a full one gives, and holds only what can still be seen."""

import copy
import pickle

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo import hf
from flexattn_zoo.hf import step, with_flex_attention
from tests.test_hf import additive, close, generated, padding, tiny, tokens

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def run(model, ids, mask=None, steps=9, **options):
    mask = torch.ones_like(ids) if mask is None else mask
    options |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    if "cache" not in options:
        options["cache"] = hf.ShrinkingCache(model)
    return model.generate(ids, attention_mask=mask, max_new_tokens=steps, **options)


def held(cache):
    return [layer.keys.shape[2] for layer in cache.layers]


def whole(model, found, mask, **options):
    """The same tokens in one planned pass with no cache."""
    ids, steps = found.sequences[:, :-1], len(found.logits)
    mask = torch.nn.functional.pad(mask, (0, steps - 1), value=1)
    where = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    return model(ids, use_cache=False, **where, **options).logits[:, -steps:]


def thirds(b, h, q, k):
    return (k <= q) & ((k % 3 == 0) | (k == q))


@pytest.mark.parametrize(
    ("family", "config", "keys"),
    [
        ("llama", "streaming_llm(2, 4) & alibi()", [8, 8]),  # each row has first tokens of its own
        ("llama", ["sliding_window(3)", "causal()"], [3, 21]),
        ("llama", "per_head(sliding_window(2), sliding_window(5)) & t5_bias() & sinks()", [5, 5]),
        ("llama", "documents(chunked(4)) & kerple_log()", [2, 2]),
        ("llama", fz.from_flex(thirds), [8, 8]),
        ("llama", {"variant": "streaming_llm(2, 4)", "backend": "reference"}, [8, 8]),
        ("llama", "moba(4, 2)", [21, 21]),
        ("gpt2", "sliding_window(3) & position_temperature(4)", [3, 3]),
        ("gemma2", "causal()", [5, 21]),
        ("gpt_oss", "sliding_window(4)", [4, 4]),
        ("llama4_text", "causal()", [2, 21]),
    ],
    ids=str,
)
def test_generate_drops_keys_and_changes_nothing(family, config, keys):
    model, mask = with_flex_attention(tiny(family), config), padding("left")
    for name, parameter in model.named_parameters():
        if "flex_attention" in name:
            torch.nn.init.uniform_(parameter, 0.1, 1)
    found = run(model, tokens(), mask)
    close(torch.stack(found.logits, 1), whole(model, found, mask))
    assert held(found.cache) == keys and found.cache.get_seq_length() == 21


@pytest.mark.parametrize(("compiles", "keys"), [(False, [3, 3]), (True, [4, 14])])
def test_generates_own_cache_shrinks_and_if_compiled_still_slides(compiles, keys):
    if compiles and torch.__version__ < "2.14":
        pytest.skip("Dynamo cannot yet read the closure that holds a model's window")
    model, caches = with_flex_attention(tiny("gemma2"), "sliding_window(3)"), []
    options = {"attention_mask": padding("left"), "max_new_tokens": 2}
    expected = model.generate(tokens(), use_cache=False, **options)
    if compiles:
        torch.compiler.reset()
        model.forward = torch.compile(model.forward, backend="eager", fullgraph=True, dynamic=False)
    model.register_forward_hook(lambda _, __, output: caches.append(output.cache))
    assert model.generate(tokens(), **options).equal(expected)
    assert held(caches[-1]) == keys


def test_a_cache_that_generate_hands_back_can_be_cropped_and_read():
    model = with_flex_attention(tiny(), "sliding_window(3)")
    found = run(model, tokens(), cache=None)
    assert held(found.cache) == [21, 21]
    found.cache.crop(-6)
    for cache in (transformers.DynamicCache(found.cache), found.cache):
        close(model(found.sequences[:, 15:16], cache=cache).logits[:, 0], found.logits[3])
    sliding = with_flex_attention(tiny("gemma2"), "sliding_window(3)")
    assert held(run(sliding, tokens(), cache=None).cache) == [4, 21]


def test_a_loop_of_ones_own_equals_eager_attention_in_constant_memory():
    eager, ids = tiny(), tokens(1, 80)
    model = with_flex_attention(copy.deepcopy(eager), "streaming_llm(2, 4)")
    cache, logits, sizes = hf.ShrinkingCache(model), [], []
    for part in ids.split([9, 1, 1, 3, 40, 26], 1):
        with torch.no_grad():
            logits.append(model(part, cache=cache).logits)
        sizes.append(cache.nbytes // (2 * 2 * 2 * 8 * 4))
        cache = pickle.loads(pickle.dumps(cache))
    q, k = torch.arange(80)[:, None], torch.arange(80)
    dense = additive((k <= q) & ((k < 2) | (q - k < 4)))
    close(torch.cat(logits, 1), eager(ids, attention_mask=dense).logits)
    assert sizes == [5, 6, 6, 5, 5, 5]


def test_decoding_plans_nothing(monkeypatch):
    planned = []
    monkeypatch.setattr(step, "plan", lambda *a, **k: planned.append(a[0]) or fz.plan(*a, **k))
    run(with_flex_attention(tiny(), "streaming_llm(2, 4) & alibi()"), tokens(), padding("left"))
    assert len(planned) == 1


@pytest.mark.parametrize("way", ["beams", "assistant", "lookup", "chunks"])
def test_other_ways_to_generate_give_a_full_caches_tokens(way):
    model = with_flex_attention(tiny(), "streaming_llm(2, 4) & alibi()")
    ids, mask = tokens(), padding("left")
    if way in ("assistant", "lookup"):
        ids, mask = tokens(1, 4).repeat(1, 3), None
    options = {
        "beams": {"num_beams": 3},
        "assistant": {"assistant_model": with_flex_attention(tiny(), "streaming_llm(2, 3)")},
        "lookup": {"prompt_lookup_num_tokens": 3},
        "chunks": {"prefill_chunk_size": 2},
    }[way]
    found = run(model, ids, mask, 12, **options)
    plain = {"num_beams": 3} if way == "beams" else {}
    expected = run(model, ids, mask, 12, cache=transformers.DynamicCache(), **plain)
    assert found.sequences.equal(expected.sequences)
    assert max(held(found.cache)) <= 8 and held(expected.cache)[0] > 20


def test_a_returned_cache_continues_after_a_padded_turn():
    model = with_flex_attention(tiny(), "streaming_llm(2, 4) & alibi()")
    first = run(model, tokens(), padding("left"), 3)
    ids = torch.cat([first.sequences, tokens(2, 4)], 1)
    mask = torch.cat([padding("left", 16), padding("left", 4, (2, 0))], 1)
    found = generated(model, ids, mask, 4, cache=first.cache)
    for row, real in enumerate(mask.bool()):
        close(found[row], generated(model, ids[row, real][None], steps=4, use_cache=False)[0])


def test_dropped_keys_are_never_missed_silently():
    size = [3]
    window = fz.from_flex(lambda b, h, q, k: (k <= q) & (q - k < size[0]))
    model = with_flex_attention(tiny(), window)
    found = run(model, tokens(), steps=2)

    def go_on(**inputs):
        with torch.no_grad():
            return model(tokens(2, 1), cache=copy.deepcopy(found.cache), **inputs)

    go_on()
    with pytest.raises(ValueError, match="cannot crop to 9 tokens"):
        found.cache.crop(-5)
    with pytest.raises(ValueError, match="another variant or other padding"):
        go_on(attention_mask=(torch.arange(15) != 13).expand(2, 15))
    size[0] = 6
    with pytest.raises(ValueError, match="another variant"):
        run(model, found.sequences, cache=found.cache)
    found = run(model, tokens(), steps=2)
    with_flex_attention(model, "causal()")
    with pytest.raises(ValueError, match="another variant"):
        go_on()
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="attends without one"):
        go_on()
    assert type(run(model, tokens(), cache=None).cache) is transformers.DynamicCache


def test_generate_extends_its_data_to_new_tokens_and_to_beams():
    model, mask = with_flex_attention(tiny(), "sliding_window(6) & same_expert()"), padding("left")
    expert = tokens(2, 15) % 2  # two more than the prompt, and then the last repeats
    found = run(model, tokens(), mask, 5, flex_data={"expert": expert})
    data = {"expert": expert[:, [*range(15), 14, 14]]}
    close(torch.stack(found.logits, 1), whole(model, found, mask, flex_data=data))
    assert held(found.cache) == [6, 6]
    beams = run(model, tokens(), mask, 3, num_beams=2, flex_data={"expert": expert})
    alone = run(model, tokens()[1:, 3:], None, 3, num_beams=2, flex_data={"expert": expert[1:, 3:]})
    assert beams.sequences[1, 3:].equal(alone.sequences[0])
    with pytest.raises(ValueError, match="covers 9 tokens, and must cover the prompt's 13"):
        run(model, tokens(), flex_data={"expert": expert[:, :9]})
