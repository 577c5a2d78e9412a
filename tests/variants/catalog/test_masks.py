"""What single masks promise, in figures small enough to check by hand."""

import pytest
import torch

import flexattn_zoo as fz
from tests.oracle import make_qkv
from tests.variants.examples import seen, tile_by_tile


def keys(mask):
    return [row.nonzero().flatten().tolist() for row in mask]


@pytest.mark.parametrize("backend", ["auto", "tiled", "reference"])
def test_chunks_start_after_left_padding_and_in_each_document(backend):
    variant, ids = fz.documents(fz.chunked(3)), torch.tensor([[-1, -1, 0, 0, 0, 0, 0, 0]])
    padded = seen(variant, 8, data={"document_ids": ids}, backend=backend)
    assert keys(padded[0, 0]) == [[], [], [2], [2, 3], [2, 3, 4], [5], [5, 6], [5, 6, 7]]
    packed = seen(variant, 8, cu_seqlens=[0, 4, 8], backend=backend)
    assert keys(packed[0, 0]) == [[0], [0, 1], [0, 1, 2], [3], [4], [4, 5], [4, 5, 6], [7]]


def test_lengths_count_documents_inside_documents():
    variant = fz.documents(fz.prefix_lm() & fz.padding())
    data = {"length": torch.tensor([2, 0]), "valid_length": torch.tensor([3, 2])}
    mask = seen(variant, 6, cu_seqlens=[0, 3, 6], data=data)
    assert keys(mask[0, 0]) == [[0, 1], [0, 1], [0, 1, 2], [3], [3, 4], []]


def test_key_padding_serves_cross_attention_without_an_offset():
    mask = seen(fz.padding([2, 4], keys_only=True), 3, 5, batch=2)
    assert mask.sum(3).flatten().tolist() == [2, 2, 2, 4, 4, 4]


def test_a_noised_token_never_sees_its_own_clean_block():
    noised = [[0, 1], [0, 1], [2, 3, 4, 5], [2, 3, 4, 5]]
    clean = [[4, 5], [4, 5], [4, 5, 6, 7], [4, 5, 6, 7]]
    assert keys(seen(fz.block_diffusion(2), 8)[0, 0]) == noised + clean


def test_each_draft_equals_a_causal_run_of_its_own_branch():
    q, k, v = make_qkv(10)
    variant, data = fz.speculative_tree(start=4), {"parents": torch.tensor([-1, 0, -1, 0, 1, 2])}
    out = fz.attention(q[:, :, 4:], k, v, variant, q_offset=4, data=data)
    for branch in ([0, 1, 4], [0, 3], [2, 5]):
        path = [0, 1, 2, 3, *(4 + node for node in branch)]
        alone = fz.attention(q[:, :, path], k[:, :, path], v[:, :, path], fz.causal())
        torch.testing.assert_close(out[:, :, branch], alone[:, :, 4:])


def test_bigbird_draws_its_random_blocks_by_seed_and_head():
    state = torch.get_rng_state()
    mask = seen(fz.bigbird(1, seed=1), 100, heads=2)[0]
    assert torch.equal(torch.get_rng_state(), state)
    assert mask[:, :2].all() and mask[:, :, :2].all()
    assert (mask[:, 3:-1].sum(2) == 2 + 3 + 3).all()
    assert not torch.equal(mask[0], mask[1])
    assert torch.equal(seen(fz.bigbird(1, seed=1), 100, heads=4)[0, :2], mask)
    assert not torch.equal(seen(fz.bigbird(1, seed=2), 100, heads=2)[0], mask)


def test_bigbirds_tiles_are_those_of_its_blocks():
    tokens = 16 * 313
    blocks = seen(fz.bigbird(1), 313)[0, 0]
    tiles = torch.nn.functional.pad(blocks, (0, 7, 0, 7)).view(40, 8, 40, 8).any(3).any(1)
    assert torch.equal(fz.plan(fz.bigbird(16), tokens).block_mask.to_dense()[0, 0].bool(), tiles)


@pytest.mark.parametrize("canvas", [[12, 6], [6, 12], [-1, 6]])
def test_every_pixel_of_an_oblong_canvas_sees_itself_and_nine_keys(canvas):
    mask, width = seen(fz.natten(canvas, 3), 72)[0, 0], canvas[1]
    assert mask.diagonal().all()
    assert (mask.sum(1) == 9).all()
    assert keys(mask)[0] == [row * width + column for row in range(3) for column in range(3)]


def test_tile_order_changes_the_tiles_and_not_the_result():
    canvas, tile = [4, 6, 8], [2, 3, 2]
    order, (q, k, v) = fz.tile_order(canvas, tile), make_qkv(192)
    assert order.tolist() == tile_by_tile(canvas, tile)
    out = fz.attention(*(x[:, :, order] for x in (q, k, v)), fz.natten(canvas, 3, tile=tile))
    torch.testing.assert_close(
        out[:, :, order.argsort()], fz.attention(q, k, v, fz.natten(canvas, 3))
    )

    row_major, tiled = (fz.plan(fz.natten([128, 128], 13, t), 128**2) for t in (1, [8, 16]))
    assert tiled.tiles.count < 0.7 * row_major.tiles.count


@pytest.mark.parametrize(("canvas", "tile"), [([-1, 4], 2), ([4, 4], 3), ([4, 4], 0), ([4.0], 2)])
def test_tile_order_refuses_bad_sizes(canvas, tile):
    with pytest.raises(ValueError, match="tile_order"):
        fz.tile_order(canvas, tile)


def test_sliding_tiles_of_128_tokens_are_all_full():
    tiles = fz.plan(fz.sliding_tile([8, 32, 32], [6, 24, 24], [2, 8, 8]), 8192).tiles
    assert (tiles.count, tiles.partial_count) == (64 * 27, 0)


def test_each_head_has_its_own_tiles():
    plan = fz.plan(fz.per_head(fz.chunked(128), fz.causal()), 1024, heads=4)
    assert plan.block_mask.to_dense().sum((0, 2, 3)).tolist() == [8, 36, 8, 36]
