import pickle

import pytest
import torch

import flexattn_zoo as fz
from tests.oracle import make_qkv


@fz.mask
def same_voice(b, h, q, k, *, voice):
    return voice[b, q] == voice[b, k]


@fz.score
def fading(score, b, h, q, k, *, rate: float = 0.01, both_ways: bool = True, label: str = ""):
    return score - rate * ((q - k).abs() if both_ways else q - k)


@fz.score
def tempered(score, b, h, q, k, *, bins: int = 3, gain=fz.param(("num_heads", "bins"), 2.0, 0)):
    return score * gain[h, k % bins]


EXPRESSIONS = [
    "causal()",
    "documents()",
    "documents(sliding_window(1024) & alibi()) & same_voice() & fading(rate=0.1)",
    "(causal() | ~chunked(4)) & softcap(30.0)",
    "~(causal() & chunked(4)) | full()",
    "alibi(slopes=[0.5, -0.25]) & fading(rate=1e-05, both_ways=False, label='a \"b\"')",
    "prefix_lm([3, 5]) & sinks()",
]


@pytest.mark.parametrize("text", EXPRESSIONS)
def test_text_and_pickle_round_trip(text):
    variant = fz.parse(text)
    assert str(variant) == text
    assert pickle.loads(pickle.dumps(variant)) == variant == fz.parse(text)
    assert hash(variant) == hash(fz.parse(text))


def test_variants_are_equal_by_structure():
    a, b, c = fz.causal(), fz.alibi(), fz.softcap(2)
    assert (a & b) & c == a & (b & c) != a & (c & b)
    assert fz.sliding_window(size=4) == fz.sliding_window(4) != fz.sliding_window(5)
    assert fading() == fading(rate=0.01)
    with pytest.raises(AttributeError):
        a.bound = ()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("causl()", "did you mean 'causal'"),
        ("causal", "must be called"),
        ("causal() and alibi()", "joined by &"),
        ("causal(), alibi()", "joined by &"),
        ("causal()] + [1", "joined by &"),
        ("sliding_window(4", "parentheses"),
        ("sliding_window()", "needs size"),
        ("sliding_window(0)", "size must be positive"),
        ("sliding_window(2.5)", "size must be an integer"),
        ("sliding_window(sise=3)", "did you mean 'size'"),
        ("sliding_window(2 * 3)", "literal"),
        ("sliding_window(causal())", "size must be"),
        ("sliding_window(*[3])", "literal"),
        ("softcap(0)", "positive and finite"),
        ("softcap(-1)", "positive and finite"),
        ("softcap(inf)", "positive and finite"),
        ("causal() | alibi()", "takes masks"),
        ("~alibi()", "takes masks"),
        ("documents([0, 4])", "cu_seqlens"),
        ("__import__('os').getcwd()", "joined by &"),
        ("print('evaluated')", "unknown variant"),
        ("documents(" * 40 + ")" * 40, "nested"),
        ("~" * 5000 + "causal()", "nested"),
        (" & ".join(["causal()"] * 300), "256 terms"),
        ("causal()" + " " * 200_000, "characters"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_expressions_name_their_fault(text, message, capsys):
    with pytest.raises(ValueError, match=message):
        fz.parse(text)
    assert not capsys.readouterr().out


def test_python_logic_and_uncalled_factories_are_caught():
    with pytest.raises(TypeError, match="no truth value"):
        _ = fz.causal() and fz.alibi()
    with pytest.raises(TypeError, match="call it"):
        fz.causal() & fz.alibi
    with pytest.raises(TypeError, match="from_flex"):
        fz.plan(lambda b, h, q, k: q >= k, 8)
    with pytest.raises(TypeError, match=r"takes \(score, b, h, q, k\)"):
        fz.from_flex(score_mod=lambda b, h, q, k: q >= k)


def test_a_name_can_be_defined_again_unless_it_is_the_catalogs():
    for size in (1, 2):

        @fz.mask
        def redefined(b, h, q, k, size=size):
            return q - k < size

        assert fz.parse("redefined()") == redefined()
    with pytest.raises(ValueError, match="catalog"):

        @fz.mask
        def causal(b, h, q, k):
            return q >= k


def test_numbers_arrive_as_tensors_and_the_rest_as_it_is():
    seen = {}

    @fz.mask
    def spy(b, h, q, k, *, size, flag=True, word="w", nothing=None, num_heads):
        seen.update(size=size, flag=flag, word=word, nothing=nothing, num_heads=num_heads)
        return q >= k

    fz.attention(*make_qkv(4), spy(3), head_offset=2, num_heads=6)
    assert seen == {"size": 3, "flag": True, "word": "w", "nothing": None, "num_heads": 6}
    assert all(
        isinstance(seen[n], torch.Tensor) and not seen[n].ndim for n in ("size", "num_heads")
    )


def test_parameter_keys_do_not_depend_on_the_order():
    one = fz.Attention(tempered(bins=5) & fz.sinks() & fz.causal(), 4).state_dict()
    other = fz.Attention(fz.documents(fz.sinks() & tempered(bins=5)), 4).state_dict()
    assert list(one) == list(other) == ["sinks_logits", "tempered_gain"]
    assert torch.equal(one["tempered_gain"], torch.full((4, 5), 2.0))
    with pytest.raises(ValueError, match="both be saved as 'tempered_gain'"):
        fz.Attention(tempered(bins=2) & tempered(bins=3), 4)


def test_a_shards_parameter_is_a_slice_of_the_whole():
    declared = fz.param(("num_heads", 2), torch.nn.init.normal_, head_dim=0)
    torch.manual_seed(0)
    whole = declared.create(6)
    torch.manual_seed(0)
    assert torch.equal(declared.create(6, head_offset=2, heads=3), whole[2:5])
