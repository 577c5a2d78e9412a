"""A transformers model keeps every key that its variant reads, or says that it cannot."""

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.hf import with_flex_attention
from tests.test_hf import FAMILIES, K, Q, additive, close, generated, padding, pair, tiny, tokens

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

REPLY, POSITION = torch.tensor([[0, 0, 0, 1, 1, 2, 2]]), torch.tensor([[0, 1, 2, 3, 4, 3, 4]])
PATHS = [0, 1, 2, 3, 4], [0, 1, 2, 5, 6]
NARROW = {name: {"sliding_window": 3} for name in ("mistral", "gemma2", "gpt_oss")}


def separately(model, ids):
    first, second = (model(ids[:, path]).logits for path in PATHS)
    return torch.cat([first, second[:, 3:]], 1)


def sliding_cache(size, kind="DynamicCache", **options):
    config = tiny("mistral", sliding_window=size).config
    return getattr(transformers, kind)(config=config, **options)


@pytest.mark.parametrize("way", ["cache", "no cache", "checkpointing"])
@pytest.mark.parametrize("family", FAMILIES)
def test_replies_give_the_logits_and_gradients_of_separate_runs(family, way):
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0} if family == "gpt2" else {}
    ours, eager = pair("shared_prefix()", family, **NARROW.get(family, no_dropout))
    if way == "checkpointing":
        ours.train().gradient_checkpointing_enable()
    ids, data = tokens(1, 7), {"reply": REPLY}
    found = ours(ids, position_ids=POSITION, flex_data=data, use_cache=way != "no cache").logits
    expected = separately(eager, ids)
    close(found, expected)
    for logits in (found, expected):
        logits.square().mean().backward()
    for name, parameter in eager.named_parameters():
        close(ours.get_parameter(name).grad, parameter.grad)


@pytest.mark.parametrize("told_by", ["positions", "padded", "document_ids"])
@pytest.mark.parametrize("variant", ["shared_prefix()", "documents(shared_prefix())"])
@pytest.mark.parametrize("family", ["mistral", "llama4_text"])
def test_several_prompts_with_their_replies_fit_one_row(family, variant, told_by):
    ours, eager = pair(variant, family, **NARROW.get(family, {}))
    ids, data, options = tokens(1, 14), {"reply": REPLY.repeat(1, 2)}, {}
    positions = POSITION.repeat(1, 2)
    expected = torch.cat([separately(eager, part) for part in ids.split(7, 1)], 1)
    if told_by == "document_ids":
        data["document_ids"] = torch.arange(14)[None] // 7
        positions = positions + 5 * data["document_ids"]  # RoPE sees only their differences
    if told_by == "padded":
        ids, positions, data["reply"], options["attention_mask"] = (
            torch.nn.functional.pad(x, (2, 0))
            for x in (ids, positions, data["reply"], torch.ones_like(ids))
        )
    found = ours(ids, position_ids=positions, flex_data=data, use_cache=False, **options).logits
    close(found[:, -14:], expected)


@pytest.mark.parametrize("family", ["stablelm", "nemotron"])
def test_layers_that_keep_their_keywords_still_hand_over_data_and_boundaries(family):
    ours, eager = pair("shared_prefix()", family)
    ids = tokens(1, 7)
    found = ours(ids, position_ids=POSITION, flex_data={"reply": REPLY}).logits
    close(found, separately(eager, ids))
    with_flex_attention(ours, "causal()")
    expected = torch.cat([eager(part).logits for part in ids.split(4, 1)], 1)
    close(ours(ids, flex_data={"document_ids": torch.arange(7)[None] // 4}).logits, expected)
    close(ours(ids, cu_seq_lens_q=torch.tensor([0, 4, 7])).logits, expected)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_users_own_branches_and_distances_equal_separate_runs(family):
    def replies(b, h, q, k):
        return (k <= q) & ((REPLY[b, k] == 0) | (REPLY[b, q] == REPLY[b, k]))

    def fading(score, b, h, q, k):
        return score - 0.5 * (POSITION[b, q] - POSITION[b, k])

    model, ids = tiny(family, **NARROW.get(family, {})), tokens(1, 7)
    expected = separately(with_flex_attention(model, fz.causal() & fz.alibi([0.5] * 4)), ids)
    with_flex_attention(model, fz.from_flex(replies, fading))
    close(model(ids, position_ids=POSITION, use_cache=False).logits, expected)


@pytest.mark.parametrize("cached", [0, 6])
@pytest.mark.parametrize("family", ["llama", "mistral", "llama4_text"])
def test_drafts_equal_their_own_paths(family, cached):
    ours, eager = pair("speculative_tree([-1, -1, 0, 1, 3], 6)", family, **NARROW.get(family, {}))
    ids, positions = tokens(2, 11), torch.tensor([[0, 1, 2, 3, 4, 5, 6, 6, 7, 7, 8]])
    cache = ours(ids[:, :cached]).cache if cached else None
    options = {"position_ids": positions[:, cached:], "cache": cache, "use_cache": bool(cached)}
    found = ours(ids[:, cached:], **options).logits[:, -5:]
    for path in ([0, 2], [1, 3, 4]):
        alone = torch.cat([ids[:, :6], ids[:, 6:][:, path]], 1)
        close(found[:, path], eager(alone).logits[:, 6:])


def test_a_models_window_cannot_follow_branches_that_are_cached_already():
    model = with_flex_attention(tiny("mistral", sliding_window=3), "speculative_tree([-1, -1], 4)")
    cache = model(tokens(1, 5)).cache
    with pytest.raises(ValueError, match="all the branches in one call"):
        model(tokens(1, 1), position_ids=torch.tensor([[4]]), cache=cache)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("runs", [(4, 4, 2, 2), (8, 4)], ids=["repeated", "running on"])
def test_block_diffusion_keeps_the_clean_copy_in_its_document(runs, use_cache):
    ours, eager = pair({"variant": "block_diffusion(1)", "allow_future": True})
    ids, positions = tokens(1, 12), torch.cat([torch.arange(n) for n in runs])[None]

    def allowed(half):
        same, before = torch.eye(half), torch.ones(half, half).tril(-1)
        return torch.cat([torch.cat([same, before], 1), torch.cat([0 * same, same + before], 1)])

    dense = additive(torch.block_diag(allowed(4), allowed(2)).bool())
    found = ours(ids, position_ids=positions, use_cache=use_cache).logits
    close(found, eager(ids, position_ids=positions, attention_mask=dense).logits)


@pytest.mark.parametrize("positions", [K + 20 * (K > 5), K.clamp(max=6)], ids=["skip", "stand"])
def test_ids_that_never_go_back_start_no_document(positions):
    ours, eager = pair("causal()")
    found = ours(tokens(), position_ids=positions[None], use_cache=False).logits
    close(found, eager(tokens(), position_ids=positions[None], use_cache=True).logits)


def test_documents_at_offsets_of_their_own_stay_apart_as_in_transformers():
    options = {"position_ids": torch.where(K > 5, K - 3, K)[None], "use_cache": False}
    close(*(model(tokens(), **options).logits for model in pair("causal()")))


@pytest.mark.parametrize("family", ["llama", "llama4_text"])
def test_documents_whose_ids_start_above_zero_stay_apart_with_a_cache(family):
    ours, eager = pair("causal()", family)
    found = ours(tokens(), position_ids=(2 + K % 7)[None], use_cache=True).logits
    close(found, torch.cat([eager(part).logits for part in tokens().split(7, 1)], 1))


@pytest.mark.parametrize(
    "variant", ["streaming_llm(4, 4)", "causal()", "sliding_window(9)", "moba(4, 2)"]
)
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_cache_that_drops_keys_which_are_read_is_refused(variant, kind):
    if kind == "dynamic":
        model, cache = tiny(), sliding_cache(8)
    else:
        model, cache = tiny(), sliding_cache(8, "StaticCache", max_cache_len=16)
    with pytest.raises(ValueError, match=r"dropped its first 1 keys.*DynamicCache\(\)"):
        generated(with_flex_attention(model, variant), tokens(2, 6), cache=cache)


def test_the_cache_that_the_error_names_keeps_the_first_tokens():
    ours, eager = pair("streaming_llm(4, 4)", sliding_window=8)
    ids, cache = tokens(), transformers.DynamicCache()
    found = torch.cat([ours(part, cache=cache).logits for part in ids.split([10, 1, 2], 1)], 1)
    close(found, eager(ids, attention_mask=additive((K <= Q) & ((K < 4) | (Q - K < 4)))).logits)


@pytest.mark.parametrize("variant", ["sliding_window(8) & alibi()", "chunked(8)"])
def test_a_cache_may_drop_keys_that_nothing_reads(variant):
    model, inputs = with_flex_attention(tiny(), variant), (tokens(), padding("left"))
    close(generated(model, *inputs, cache=sliding_cache(8)), generated(model, *inputs))


@pytest.mark.parametrize("size", [4, 6])
def test_padding_between_tokens_takes_up_a_sliding_cache(size):
    model, cache = with_flex_attention(tiny(), fz.sliding_window(size)), sliding_cache(7)
    ids, mask = tokens(), torch.cat([padding("right", 9), torch.ones(2, 4, dtype=torch.int64)], 1)

    def run(a, b):
        positions = mask.cumsum(1)[:, a:b] - 1
        return model(ids[:, a:b], mask[:, :b], positions, cache=cache).logits

    run(0, 9)
    if size == 4:
        close(run(9, 13)[1], model(ids[1, mask[1].bool()][None]).logits[0, -4:])
    else:
        with pytest.raises(ValueError, match="dropped its first 3 keys"):
            run(9, 13)


def test_a_models_own_window_never_hides_the_first_tokens_silently():
    expected = with_flex_attention(tiny("mistral", sliding_window=None), "streaming_llm(4, 4)")
    model = with_flex_attention(tiny("mistral", sliding_window=8), "streaming_llm(4, 4)")
    packed = {"position_ids": (K % 8)[None]}  # no document is longer than the window
    close(model(tokens(), **packed).logits, expected(tokens(), **packed).logits)
    with pytest.raises(ValueError, match=r"far keys of streaming_llm.*sliding_window=None"):
        generated(model, tokens(2, 6))
    with pytest.warns(UserWarning, match="far keys of streaming_llm.* in its local layers"):
        with_flex_attention(tiny("gemma2"), "streaming_llm(4, 4)")(tokens())


def test_keys_that_the_mask_does_not_count_are_refused():
    model, cache = with_flex_attention(tiny(), "sliding_window(4)"), sliding_cache(4)
    cache.layers[1] = transformers.DynamicCache(config=model.config).layers[1]
    cache.layers[0].is_sliding = False  # so that it gives both layers' mask its sizes
    model(tokens(), cache=cache)
    with pytest.raises(ValueError, match="layer 1 got 14 keys, but its mask was made for 4"):
        model(tokens(2, 1), cache=cache)
