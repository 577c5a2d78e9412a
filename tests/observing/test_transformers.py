"""`output_attentions` and `fz.observe` in transformers, against eager attention's weights."""

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.observing import weights
from tests import test_hf_indexed
from tests.observing.dense import MASKS
from tests.test_hf import close, padding, pair, tokens, transformers

pytestmark = pytest.mark.slow


def attentions(model, ids, mask, **inputs):
    """`[layers, batch, heads, queries, keys]`, with 0 for the padding's own rows."""
    found = model(ids, attention_mask=mask, output_attentions=True, **inputs).attentions
    return torch.stack(found) * mask[:, None, -ids.shape[1] :, None]


@pytest.mark.parametrize(
    ("family", "side"),
    [("llama", "right"), *((f, "left") for f in ("gemma2", "gpt_oss", "gpt2", "deepseek_v32"))],
)
def test_the_weights_and_their_gradients(family, side):
    models = (test_hf_indexed.pair if "deepseek" in family else pair)("causal()", family)
    found = [attentions(model, tokens(), padding(side)) for model in models]
    close(*found)
    for x in found:
        x.square().sum().backward()
    for name, theirs in models[1].named_parameters():
        if theirs.grad is not None:
            close(models[0].get_parameter(name).grad, theirs.grad)


@pytest.mark.parametrize(
    ("family", "side", "cache"),
    [("llama", "right", "dynamic"), ("llama", "left", "static"), ("mistral", "left", "dynamic")],
)
@torch.no_grad()
def test_the_weights_over_a_cache(family, side, cache):
    """A right-padded prompt leaves a gap, and Mistral's cache drops keys."""
    mask, found = torch.cat([padding(side), torch.ones(2, 2, dtype=torch.int64)], 1), []
    for model in pair("causal()", family):
        sizes = {"max_cache_len": 20} if cache == "static" else {}
        past = getattr(transformers, f"{cache.title()}Cache")(config=model.config, **sizes)
        model(tokens(), attention_mask=mask[:, :13], past_key_values=past)
        found.append(attentions(model, tokens(2, 2), mask, past_key_values=past))
    close(*found)


def test_the_config_may_ask_for_them():
    ours, eager = pair("causal()", output_attentions=True)
    close(ours(tokens()).attentions, eager(tokens()).attentions)


def test_too_many_weights_are_refused(monkeypatch):
    monkeypatch.setattr(weights, "MOST_WEIGHTS", 1000)
    with pytest.raises(ValueError, match=r"2 x 4 x 13 x 13.*limit of 1,000.*rows="):
        pair("causal()")[0](tokens(), output_attentions=True)


def test_every_layers_statistics_skip_the_padding():
    (ours, eager), mask = pair("causal()", "gemma2"), padding("left")
    with fz.observe(ours, mass=MASKS) as found:
        ours(tokens(), attention_mask=mask)
    is_first = (mask.cumsum(1) <= 3)[:, None, None]
    for n, (got, p) in enumerate(zip(found, attentions(eager, tokens(), mask), strict=True)):
        assert got.layer == f"model.layers.{n}.self_attn.flex_attention"
        close(got.entropy, -torch.xlogy(p, p).sum((0, 2, 3)) / mask.sum())
        close(got.mass["first"], (p * is_first).sum((0, 2, 3)) / mask.sum())
        close(got.received, p.sum(2))


def test_generating_is_seen_at_true_positions_when_the_cache_drops_keys():
    ours, eager = pair("sliding_window(5)")[0], pair("causal()", "mistral")[1]
    with fz.observe(ours, mass=MASKS) as found:
        ids = ours.generate(tokens(1), max_new_tokens=4, do_sample=False)[:, :-1]
    last = attentions(eager, ids, torch.ones_like(ids))[-1, :, :, -1]
    assert len(found) == 4 * 2 and not found[-1].mass["first"].any()
    close(found[-1].received, last)


@torch.no_grad()
def test_a_compiled_model_with_a_static_cache():
    ours, runs = pair("causal()", num_hidden_layers=1)[0], []
    for model in (ours, torch.compile(ours, backend="eager", fullgraph=True)):
        with fz.observe() as found:
            model(tokens(), past_key_values=transformers.StaticCache(ours.config, 20))
        runs.append([(s.entropy, s.received) for s in found])
    close(*runs)
