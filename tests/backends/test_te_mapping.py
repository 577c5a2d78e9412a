"""How masks are read for TE, and what is refused. None of it needs TE."""

import importlib.util

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flexattn_zoo as fz
from flexattn_zoo.backends.te.request import Unsupported
from flexattn_zoo.backends.te.segments import read_segments
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.program import bind_mask, split
from tests.oracle import indices, make_qkv

KEYS = 12


def pairs_of(segments):
    """What TE's conventions make of the segments and their window."""
    alignment, (left, right) = segments.window(None)
    visible = torch.zeros(segments.shape[0], *segments.shape[2:], dtype=torch.bool)
    for row, q0, q1, k0, k1 in zip(
        segments.row, segments.q0, segments.q1, segments.k0, segments.k1, strict=True
    ):
        i, j = indices(q1 - q0, k1 - k0)
        i = i + (k1 - k0) - (q1 - q0) if alignment == "bottom_right" else i
        block = ((i - j <= left) | (left == -1)) & ((j - i <= right) | (right == -1))
        assert block.any(1).all(), "TE's kernels disagree on empty rows"
        visible[row, q0:q1, k0:k1] = block
    return visible


def two(values):
    return st.lists(values, min_size=2, max_size=2).map(torch.tensor)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    queries=st.integers(1, KEYS + 2),
    offsets=two(st.integers(-3, KEYS)),
    behind=st.integers(-2, 20),
    ahead=st.sampled_from([0, 0, -1, 2, 30]),
    lengths=two(st.integers(0, KEYS + 3)),
    start=two(st.integers(0, 3)),
    chunk=st.sampled_from([3, 5, 100]),
    hides_queries=st.booleans(),
)
def test_segments_are_exactly_the_mask_or_refused(
    queries, offsets, behind, ahead, lengths, start, chunk, hides_queries
):
    def mask(b, h, q, k):
        band = (q - k <= behind) & (q + ahead >= k) & (q // chunk == k // chunk)
        real = (k < lengths[b]) & (start[b] <= k)
        return band & real & (q < lengths[b]) if hides_queries else band & real

    context = Context(queries, KEYS, batch=2).with_offset(offsets)
    segments = read_segments(bind_mask(split(fz.from_flex(mask)), context), context.shape)
    q, k = indices(queries, KEYS, offsets[:, None, None])
    try:
        found = pairs_of(segments)
    except Unsupported:
        assert len(segments) > 1 or behind + ahead < KEYS + queries
    else:
        assert found.equal(mask(torch.arange(2)[:, None, None], 0, q, k))


def refusal(variant, tokens=16, **options):
    q = torch.zeros((), dtype=torch.bfloat16).expand(1, 2, tokens, 16)
    with pytest.raises(ValueError, match="backend 'te' cannot run this") as error:
        fz.attention(q, q, q, variant, backend="te", **options)
    return str(error.value)


def test_a_long_prefix_lm_is_refused_before_anything_is_allocated():
    with torch.profiler.profile(profile_memory=True) as profile:
        assert "would run this mask unfused" in refusal("prefix_lm(1000)", 65_536)
    assert max(event.cpu_memory_usage for event in profile.events()) < 65_536 * 64


@pytest.mark.parametrize(
    ("variant", "options", "reason"),
    [
        ("streaming_llm(2, 4)", {}, "unfused"),
        (fz.dense_mask(torch.arange(256).view(1, 1, 16, 16) % 3 == 0), {}, "unfused"),
        (fz.from_flex(lambda b, h, q, k: q - k <= h), {}, "one mask for all heads"),
        ("same_expert()", {"data": {"expert": torch.arange(16)[None] % 2}}, "unfused"),
        ("moba(4, 2)", {}, "lists of chosen keys"),
        ("alibi() & softcap(5.0)", {}, "before it adds"),
        (fz.from_flex(score_mod=lambda s, b, h, q, k: s * s), {}, "only by a fixed softcap"),
        (fz.softcap(torch.tensor(2.0, requires_grad=True)), {}, "only by a fixed softcap"),
        (fz.documents(fz.bias(torch.ones(1, 1, 16, 16))), {"cu_seqlens": [0, 7, 16]}, "packed"),
        ("alibi()", {"q_offset": 3}, "line up with neither"),
        ("causal()", {"return_lse": True}, "log-sum-exp"),
    ],
    ids=str,
)
def test_what_te_cannot_fuse_exactly_is_refused_with_the_reason(variant, options, reason):
    assert reason in refusal(variant, **options)


@pytest.mark.skipif(bool(importlib.util.find_spec("transformer_engine")), reason="TE is installed")
def test_without_te_the_error_says_what_to_install():
    with pytest.raises(ValueError, match=r"pip install 'flexattn-zoo\[te\]'"):
        fz.attention(*make_qkv(8, dtype=torch.bfloat16), "causal()", backend="te")
