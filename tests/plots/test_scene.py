"""The numbers behind the pictures, against dense constructions."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flexattn_zoo as fz
from flexattn_zoo.plots.framing import frame
from tests.oracle import dense_attention, indices, make_qkv, same_document

CUTS = [0, 300, 350, 1000]


def packed_window(size=200):
    q, k = indices(1000)
    return same_document(CUTS) & (k <= q) & (q - k < size)


def pooled(values, height, width):
    """Means over the pixels, each index going to `index * pixels // count`."""
    for size in (height, width):
        size = min(size, len(values))
        bins = np.arange(len(values)) * size // len(values)
        values = np.stack([values[bins == pixel].mean(0) for pixel in range(size)]).T
    return values


def test_a_pixel_a_token_is_the_mask():
    scene = frame("documents(sliding_window(200))", 1000, cu_seqlens=CUTS)
    assert np.array_equal(scene.visibility(1000, 1000), packed_window())


def test_fewer_pixels_hold_shares_and_keep_the_density():
    scene = frame("documents(sliding_window(200))", 1000, cu_seqlens=CUTS)
    shares, dense = scene.visibility(37, 700), packed_window().double()
    np.testing.assert_allclose(shares, pooled(dense.numpy(), 37, 700), atol=1e-6)
    assert scene.density(shares) == pytest.approx(dense.mean().item())


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.data())
def test_tile_shares_match_dense_tiles(data):
    q, k = indices(2048)
    by_tile = ((k <= q) & ((q - k < 500) | (k < 300))).view(16, 128, 16, 128)
    full = by_tile.all(3).all(1).numpy()
    partial = by_tile.any(3).any(1).numpy() & ~full
    ends = st.lists(st.integers(0, 2048), min_size=2, max_size=2, unique=True).map(sorted)
    rows, keys = data.draw(ends), data.draw(ends)
    size = data.draw(st.tuples(st.integers(1, 20), st.integers(1, 20)))
    variant = fz.causal() & (fz.sliding_window(500) | fz.from_flex(lambda b, h, q, k: k < 300))
    scene = frame(variant, 2048, queries=slice(*rows), keys=slice(*keys))
    part = tuple(slice(a // 128, -(-b // 128)) for a, b in (rows, keys))
    for got, want in zip(scene.tile_shares(*size), (partial, full), strict=True):
        np.testing.assert_allclose(got, pooled(want[part].astype(float), *size))


def test_the_chosen_row_and_head_are_drawn():
    reach = torch.tensor([[1, 130, 3], [4, 5, 300]])
    variant = fz.from_flex(lambda b, h, q, k: (q - k).abs() < reach[b, h])
    q, k = indices(512)
    for row, head in np.ndindex(2, 3):
        scene = frame(variant, 512, batch=2, heads=3, row=row, head=head)
        dense = (q - k).abs() < reach[row, head]
        assert np.array_equal(scene.visibility(512, 512), dense)
        assert np.array_equal(
            sum(scene.tile_shares(4, 4)), dense.view(4, 128, 4, 128).any(3).any(1)
        )


def test_a_million_tokens_come_from_tiles_and_a_zoom_is_exact():
    whole = frame("sliding_window(100)", 1 << 20)
    assert not whole.is_exact
    shown = whole.visibility(256, 256) > 0
    assert np.array_equal(shown, np.eye(256, dtype=bool) | np.eye(256, k=-1, dtype=bool))
    part = slice(900_000, 900_300)
    q, k = indices(300)
    zoom = frame("sliding_window(100)", 1 << 20, queries=part, keys=part)
    assert np.array_equal(zoom.visibility(300, 300), (k <= q) & (q - k < 100))


def test_a_score_change_shows_what_it_adds():
    q, k = indices(40)
    scene = frame("causal() & alibi() & softcap(4.0)", 40, head=2)
    want = 4 * torch.tanh((3 - (q - k).double() / 8) / 4) - 3
    np.testing.assert_allclose(scene.change(3.0, 40, 40), want.where(k <= q, torch.nan))


def test_weights_match_dense_attention():
    q, k, _ = make_qkv(20, 50, batch=2, heads=4, kv_heads=2)
    i, j = indices(20, 50, q_offset=30)
    slopes, sinks = 2.0 ** -torch.arange(2, 10, 2).view(4, 1, 1), torch.tensor([0.0, 1, 2, 3])
    want, _ = dense_attention(
        *(q, k, torch.eye(50).double().expand(2, 2, 50, 50), (j <= i) & (i - j < 9)),
        lambda scores: scores - slopes * (i - j),
        scale=0.3,
        sinks=sinks,
    )
    given = {"q": q, "k": k, "scale": 0.3, "q_offset": "end", "params": {"sinks_logits": sinks}}
    variant = "sliding_window(9) & alibi() & sinks()"
    scene = frame(variant, **given, row=1, head=3, queries=[0, 7, -1], keys=slice(25, None))
    np.testing.assert_allclose(scene.weights(99, 99), want[1, 3, [0, 7, 19], 25:].detach())
    largest = want[0, 0].detach().view(20, 10, 5).amax(2)
    np.testing.assert_allclose(frame(variant, **given).weights(20, 10), largest)


def test_moba_shows_the_keys_that_attention_reads():
    q, k, _ = make_qkv(100, batch=2, heads=4, kv_heads=2)
    ids = torch.tensor([[0] * 100, [0] * 27 + [1] * 70 + [-1] * 3])
    given = {"data": {"document_ids": ids}}
    values = torch.eye(100).double().expand(2, 2, 100, 100)
    want = fz.attention(q, k, values, "documents(moba(8, 3))", **given)[1, 2].detach()
    scene = frame("documents(moba(8, 3))", q=q, k=k, row=1, head=2, **given)
    np.testing.assert_allclose(scene.weights(100, 100), want, atol=1e-12)
    assert np.array_equal(scene.visibility(100, 100), want > 0)
