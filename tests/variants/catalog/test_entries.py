"""What holds for every entry of the catalog."""

import pickle

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.variants import catalog, registry
from flexattn_zoo.variants.catalog.examples import example, sample
from tests.oracle import assert_matches, make_qkv
from tests.variants.examples import comparison, trained

each_entry = pytest.mark.parametrize("name", catalog.__all__)

# Other arguments than the examples': sizes that divide nothing, and every option.
OTHERS = [
    "bidirectional_window(5, right=0)",
    "bidirectional_window(0, right=40)",
    "dilated_window(50, 7) & causal()",
    "streaming_llm(0, 1)",
    "prefix_lm([0, 140])",
    "padding([131, 0])",
    "padding([10, 200], side='left') & sliding_window(4)",
    "padding([3, 100], keys_only=True)",
    "block_diffusion(7)",
    "bigbird(9, window_blocks=1, global_blocks=0, random_blocks=2, seed=7)",
    "bigbird(20, window_blocks=5, global_blocks=1, random_blocks=0)",
    "sparse_strided(1)",
    "sparse_fixed(11, 11)",
    "speculative_tree([[-1, -1, 1, 0, 2], [-1, 0, 1, 1, 0]], [0, 125])",
    "flamingo(20, all_previous=True)",
    "video_spatial(11, 1, text=3, first_frame=True)",
    "video_temporal(11, 0)",
    "natten([131], 8)",
    "natten([-1, 4, 6], [3, 2, 5], tile=[1, 2, 3])",
    "natten([12, 12], [4, 7], tile=[4, 3])",
    "sliding_tile([4, 4, 8], [2, 4, 4], 2, text=3)",
    "sliding_tile([-1, 12], [6, 6], [2, 3], text=11)",
    "per_head(chunked(9), ~causal(), chunked(9))",
    "~on_heads([1, 2]) | block_causal(5)",
    "block_lists(50, [[[[0], [1], [9]]], [[[2], [-1], [1]]]])",
    "alibi([0.5, 0, -0.01, 2])",
    "softcap(3.0) & alibi() & softcap(7.0)",
    "t5_bias(buckets=9, max_distance=21, bidirectional=False)",
    "kerple_log(weight=1.5, rate=[0.01, 0.1, 1, 10])",
    "kerple_power(exponent=2)",
    "sandwich(6)",
    "position_temperature(5, strength=-0.2)",
    "sliding_window(9) & sinks(logits=[-1, 0, 1, 5])",
    "sliding_window(40) & same_expert() & alibi()",
    "sliding_window(40) & routed_subset() & forget_gate()",
]


def packed_ids(tokens):
    ids = sample("document_ids", tokens, batch=2)
    ids[0, :3] = ids[1, -5:] = -1
    ids[1, 0] = 9  # a document of one token
    return ids


def test_every_registered_entry_is_exported():
    listed = {name for name, f in registry.factories.items() if registry.in_catalog(f)}
    assert listed == set(catalog.__all__) <= set(fz.__all__)


@each_entry
def test_has_a_docstring_and_an_example_that_round_trips(name):
    factory = getattr(fz, name)
    assert factory.__doc__.splitlines()[0].endswith(".")
    assert f"{name}(" in factory.example
    variant = fz.parse(factory.example)
    assert variant == example(name)[0] == fz.parse(str(variant))
    assert pickle.loads(pickle.dumps(variant)) == variant


@each_entry
@pytest.mark.parametrize("tokens", [1, 161])
def test_matches_its_oracle(name, tokens):
    variant, data = example(name, tokens, batch=2)
    assert_matches(*comparison(variant, data, tokens, backend="tiled"))


@pytest.mark.parametrize("text", OTHERS)
def test_other_arguments_match_the_oracle(text):
    variant = fz.parse(text)
    assert fz.parse(str(variant)) == variant
    data = {name: sample(name, 131, batch=2) for name in variant.data_names()}
    assert_matches(*comparison(variant, data, 131, backend="tiled"))


@pytest.mark.parametrize("name", sorted(set(catalog.__all__) - {"documents", "prefix_tree"}))
def test_inside_documents_equals_separate_runs(name):
    ids = packed_ids(150)
    ids[0, 3:120] = 0
    variant, data = example(name, 120)[0], example(name, 150, batch=2)[1]
    data["document_ids"] = ids
    assert_matches(*comparison(fz.documents(variant), data, 150, backend="tiled"))


@each_entry
def test_a_planned_shard_of_heads_equals_its_part_of_the_whole(name):
    variant, data = example(name, 70)
    params, (q, k, v) = trained(variant, 4), make_qkv(70, heads=4)
    whole = fz.attention(q, k, v, variant, data=data, params=params)
    plan = pickle.loads(pickle.dumps(fz.plan(variant, 70, heads=4, data=data)))
    params = {key: x[2:] for key, x in params.items()}
    shard = (x[:, 2:] for x in (q, k, v))
    out = fz.attention(*shard, plan, params=params, head_offset=2, num_heads=4)
    torch.testing.assert_close(out, whole[:, 2:], rtol=0, atol=1e-12)


@each_entry
def test_the_last_queries_alone_equal_their_rows_of_the_full_pass(name):
    variant, data = example(name, 140)
    call = {"data": data, "params": trained(variant, 4)}
    q, k, v = make_qkv(140, heads=4)
    last = fz.attention(q[:, :, -3:], k, v, variant, q_offset="end", **call)
    whole = fz.attention(q, k, v, variant, **call)
    torch.testing.assert_close(last, whole[:, :, -3:], rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sliding_window(0)", "size must be positive"),
        ("bidirectional_window(3, right=-1)", "right must be zero or more"),
        ("dilated_window(4, 0)", "dilation must be positive"),
        ("streaming_llm(4)", "streaming_llm needs size"),
        ("prefix_lm(-1)", "length must be an integer, 0 or more"),
        ("prefix_lm([3, 1.5])", "length must be an integer"),
        ("padding(3, side='both')", "'left' or 'right'"),
        ("block_diffusion(2.5)", "size must be an integer"),
        ("bigbird(16, window_blocks=2)", "positive and odd"),
        ("bigbird(16, random_blocks=1000)", "between 0 and 32"),
        ("bigbird(16, seed=-1)", "seed must be between"),
        ("sparse_fixed(8, 9)", "at most stride=8"),
        ("speculative_tree([0, 0], 4)", "node 0 must have an earlier node"),
        ("speculative_tree([-1, 2, 0], 4)", "node 1 must have an earlier node"),
        ("speculative_tree(3, 4)", r"\[nodes\] or \[batch, nodes\]"),
        ("speculative_tree([[-1], [-1, 0]], 4)", "equally long"),
        ("natten([4, -1], 3)", "only the first may be -1"),
        ("natten([], 3)", "1 to 3 positive sizes"),
        ("natten([2, 2, 2, 2], 1)", "1 to 3 positive sizes"),
        ("natten([4, 4], [3, 3, 3])", "one for each dimension"),
        ("natten([4, 4], 5)", "must fit in canvas"),
        ("natten([4, 6], 3, tile=4)", "must divide canvas"),
        ("sliding_tile([8, 8], 6, 4)", "must divide kernel"),
        ("on_heads([2], period=2)", "must be below"),
        ("per_head()", "needs masks"),
        ("per_head([causal(), full()])", "one mask an argument"),
        ("per_head(causal() & alibi(), full())", r"alibi\(\) is not one"),
        ("block_lists(4, [[0], [-2]])", "-1 or more"),
        ("block_lists(4, [[0], [0, 1]])", "equally long"),
        ("alibi([1, inf])", "slopes must be finite"),
        ("softcap(0)", "positive and finite"),
        ("t5_bias(buckets=2)", "2 buckets or more"),
        ("t5_bias(max_distance=8)", "max_distance above"),
        ("kerple_log(rate=0)", "0.01 or more"),
        ("kerple_power(exponent=2.5)", "between 0.01 and 2"),
        ("sandwich(7)", "positive and even"),
        ("position_temperature(8, strength=inf)", "strength must be finite"),
        ("sinks(logits=inf)", "logits must be finite"),
        ("moba(32, 0)", "top_k must be positive"),
    ],
)
def test_bad_arguments_are_refused_at_once(text, message):
    with pytest.raises(ValueError, match=message):
        fz.parse(text)


INTEGERS = torch.zeros(1, 8, dtype=torch.long)


@pytest.mark.parametrize(
    ("text", "data", "message"),
    [
        ("same_expert()", {"expert": INTEGERS.float()}, "must hold integers"),
        ("same_expert()", {"expert": INTEGERS[..., None]}, r"must be \[batch, tokens\]"),
        ("routed_subset()", {"selected": INTEGERS.float()}, "must hold integers"),
        ("image_spans()", {"image": INTEGERS.bool()}, "must hold integers"),
        ("longformer(2, True)", {}, "is_global must"),
        ("padding()", {"valid_length": torch.tensor([-1])}, "zero or more"),
        ("prefix_lm()", {"length": INTEGERS}, "one for each row"),
        ("speculative_tree(start=2)", {"parents": torch.tensor([-1, 1])}, "earlier node"),
        ("speculative_tree([[-1], [-1]], 2)", {}, "2 rows, but the batch has 1"),
        ("natten([2, 3], 1)", {}, "8 tokens do not fit"),
        ("sliding_tile([2, 2], 2, 2, text=3)", {}, "with 3 of text"),
        ("on_heads([2])", {}, "names head 2, but there are 2"),
        ("block_lists(2, [[0], [1]])", {}, "out of range"),
        ("block_lists(4, [[[[0]], [[0]], [[0]]]])", {}, "1 or 2 heads"),
        ("block_lists(8, [[[[0]]], [[[0]]]])", {}, "2 rows, but the batch has 1"),
        ("block_lists(4, [0, 1])", {}, "query blocks"),
        ("alibi([1, 2, 3])", {}, "2 heads need as many slopes"),
        ("kerple_log([1, 2, 3], 1)", {}, "model's 2 heads"),
        ("t5_bias(table=[[0, 1], [0, 1]])", {}, r"\[heads, buckets\] = \[2, 32\]"),
        ("graph_distance(1, table=[[0], [0]])", {"hops": torch.zeros(1, 8, 8)}, "hold integers"),
        ("forget_gate()", {"log_forget": torch.zeros(1, 8, 2).long()}, "floating-point"),
    ],
)
def test_bad_data_is_refused(text, data, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        fz.attention(*make_qkv(8), text, data=data)
