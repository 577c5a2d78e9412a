"""Models with DeepSeek's sparse attention, against their own eager runs."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import flexattn_zoo as fz
from flexattn_zoo.hf import with_flex_attention
from tests import test_hf
from tests.test_hf import BY_POSITION, K, Q, close, generated, padding, tokens

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

# With 16 index heads no two keys tie at 0, which `torch.topk` would break in a way of its own.
SIZES = {
    "num_key_value_heads": 4,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 4,
    "v_head_dim": 6,
    "head_dim": 4,
    "index_n_heads": 16,
    "index_head_dim": 8,
    "index_topk": 4,
    "mlp_layer_types": ["dense"] * 2,
}
SHARING = {
    "num_hidden_layers": 3,
    "mlp_layer_types": ["dense"] * 3,
    "indexer_types": ["full", "shared", "full"],
}
FAMILIES = {
    "deepseek_v32": {},
    "glm_moe_dsa": SHARING,
    "axk2": {},
    "hy_v4": SHARING,
    "dots3_note_text": {
        "head_dim": 12,
        "layer_types": ["indexed_attention", "sliding_attention"],
        "sliding_window": 5,
    },
}


def tiny(family="deepseek_v32", **changes):
    return test_hf.tiny(family, **SIZES | FAMILIES[family] | changes)


def pair(variant="causal()", family="deepseek_v32", **changes):
    eager = tiny(family, **changes)
    return with_flex_attention(copy.deepcopy(eager), variant), eager


def same_logits_and_gradients(ours, eager, found, expected):
    close(found, expected)
    for logits in (found, expected):
        logits.square().mean().backward()
    for name, parameter in eager.named_parameters():
        close(ours.get_parameter(name).grad, parameter.grad)


@pytest.mark.parametrize(
    ("family", "side", "count"),
    [(family, "left", 4) for family in FAMILIES]
    + [("deepseek_v32", "right", 4), ("deepseek_v32", None, 4), ("deepseek_v32", None, 20)],
)
def test_logits_gradients_and_keys_are_the_models_own(family, side, count):
    models = ours, eager = pair(family=family, index_topk=count)
    assert ours.state_dict().keys() == eager.state_dict().keys()
    mask = padding(side) if side else torch.ones(2, 13, dtype=torch.int64)
    found = (model(tokens(), attention_mask=mask).logits[mask.bool()] for model in models)
    same_logits_and_gradients(*models, *found)


@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens_q"])
@pytest.mark.parametrize("variant", ["causal()", "documents(causal())"])
def test_packed_documents_equal_their_own_runs(variant, told_by):
    (ours, eager), lengths = pair(variant), [5, 1, 7]
    given = {
        "position_ids": torch.cat([torch.arange(n) for n in lengths])[None],
        "cu_seq_lens_q": torch.tensor([0, 5, 6, 13]),
    }
    found = ours(tokens(1), **{told_by: given[told_by]}).logits
    expected = torch.cat([eager(part).logits for part in tokens(1).split(lengths, 1)], 1)
    same_logits_and_gradients(ours, eager, found, expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_activation_checkpointing_changes_nothing(family, reentrant):
    models, mask = pair(family=family), padding("right")
    models[0].train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    found = (model(tokens(), attention_mask=mask).logits[mask.bool()] for model in models)
    same_logits_and_gradients(*models, *found)


def test_the_variants_mask_limits_the_choice_and_its_scores_change_attention(monkeypatch):
    ours, eager = pair(BY_POSITION)
    source = transformers.models.deepseek_v32.modeling_deepseek_v32
    allowed = (K <= Q) & ((K % 3 == 0) | (K == Q))
    bias = -torch.tensor([2**-2, 2**-4, 2**-6, 2**-8])[:, None, None] * (Q - K)
    found = ours(tokens()).logits
    select, attend = source.select_indexer_tokens, source.eager_attention_forward
    monkeypatch.setattr(
        source,
        "select_indexer_tokens",
        lambda scores, *a, **k: select(scores.masked_fill(~allowed, -torch.inf), *a, **k),
    )
    monkeypatch.setattr(
        source,
        "eager_attention_forward",
        lambda module, q, k, v, mask, **o: attend(module, q, k, v, mask + bias, **o),
    )
    same_logits_and_gradients(ours, eager, found, eager(tokens()).logits)


def test_data_and_parameters_reach_attention_as_in_the_dense_model():
    variant, mask = "causal() & same_expert() & forget_gate() & sinks()", padding("left")
    ours = with_flex_attention(tiny(index_topk=13), variant)
    dense = test_hf.tiny("deepseek_v3", **SIZES)
    dense.load_state_dict(tiny().state_dict(), strict=False)
    with_flex_attention(dense, variant)
    gates = [torch.linspace(-1, 0, 104).view(2, 13, 4).requires_grad_() for _ in range(2)]
    found = (
        model(tokens(), mask, flex_data={"expert": tokens() % 2, "log_forget": gate}).logits
        for model, gate in zip((ours, dense), gates, strict=True)
    )
    same_logits_and_gradients(ours, dense, *found)
    close(gates[0].grad, gates[1].grad)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("deepseek_v32", {}),
        ("deepseek_v32", {"cache_implementation": "static"}),
        ("glm_moe_dsa", {"num_beams": 2}),
    ],
)
def test_generate_equals_the_models_own(family, options):
    inputs = tokens(2, 6), padding("left", 6), 4
    close(*(generated(model, *inputs, **options) for model in pair(family=family)))


def test_decoding_under_a_variant_equals_each_rows_full_pass():
    model, ids = with_flex_attention(tiny(), BY_POSITION), tokens()
    mask = torch.cat([padding("right", 9), padding("right", 4, (1, 0))], 1)
    positions, cache = mask.cumsum(1) - 1, transformers.DynamicCache(config=model.config)
    logits = [
        model(ids[:, a:b], mask[:, :b], positions[:, a:b], cache=cache).logits
        for a, b in ((0, 8), (8, 9), (9, 13))
    ]
    for row, real in enumerate(mask.bool()):
        close(torch.cat(logits, 1)[row, real], model(ids[row, real][None]).logits[0])


def test_the_model_goes_back_and_continues_from_the_same_cache():
    (ours, eager), ids, mask = pair(), tokens(), padding("left")
    ours = pickle.loads(pickle.dumps(with_flex_attention(ours, "causal()")))
    cache = ours(ids[:, :9], mask[:, :9]).cache
    with_flex_attention(ours, "sliding_window(2)").set_attn_implementation("sdpa")
    with fz.sparse.recording() as chosen:
        close(ours(ids[:, 9:], mask, cache=cache).logits, eager(ids, mask).logits[:, 9:])
    assert not chosen


class Adapted(nn.Module):
    """As LoRA wraps a layer: `weight` is that of the base alone."""

    def __init__(self, base, dropout):
        super().__init__()
        self.base, self.weight = base, base.weight
        self.extra = nn.Sequential(nn.Dropout(dropout), nn.Linear(10, 56, bias=False))

    def forward(self, x):
        return self.base(x) + self.extra(x)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_an_adapter_on_the_up_projection_counts(dropout):
    eager, found = tiny(), []
    for layer in eager.model.layers:
        layer.self_attn.kv_b_proj = Adapted(layer.self_attn.kv_b_proj, dropout)
    ours = with_flex_attention(copy.deepcopy(eager), "causal()")
    for model in (ours, eager):
        torch.manual_seed(1)
        found.append(model.train()(tokens()).logits)
    same_logits_and_gradients(ours, eager, *found)


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **kwargs or {})
        self.seen |= {tuple(out.shape)} if isinstance(out, torch.Tensor) else set()
        return out


def test_nothing_is_tokens_by_tokens_and_no_head_has_keys_of_its_own():
    found = []
    for model in pair():
        with Shapes() as shapes:
            model(tokens(1, 301)).logits.sum().backward()
        is_square = any(sum(n >= 301 for n in shape) > 1 for shape in shapes.seen)
        found.append((is_square, (301, 56) in shapes.seen))
    assert found == [(False, False), (True, True)]


@pytest.mark.parametrize(
    ("variant", "call", "message"),
    [
        ("alibi()", {}, "allow_future"),
        ("moba(4, 2)", {}, "takes no moba"),
    ],
)
def test_what_cannot_be_honoured_is_refused(variant, call, message):
    with pytest.raises(ValueError, match=message):
        with_flex_attention(tiny(), variant)(tokens(), **call)


@pytest.mark.parametrize(
    "family", ["deepseek_v4", "qwen4_text", "minimax_m3_vl_text", "kolibri1_1"]
)
def test_other_indexers_are_refused_before_the_model_is_changed(family):
    config = transformers.AutoConfig.for_model(family, num_hidden_layers=5)
    if family == "minimax_m3_vl_text":
        config.layer_types = ["indexed_attention"] * 5
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    with pytest.raises(ValueError, match="picks or compresses its keys"):
        with_flex_attention(model, "causal()")
    assert model.config._attn_implementation == "eager"
