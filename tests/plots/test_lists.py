"""Pictures of chosen keys."""

import numpy as np
import pytest
import torch
from matplotlib import pyplot
from matplotlib.colors import to_rgb

import flexattn_zoo as fz
from flexattn_zoo.checking.ranks import _on_threads
from flexattn_zoo.plots import matrix
from flexattn_zoo.plots.lists import listed
from tests.plots.test_drawing import color_at
from tests.sparse import dense

sparse = fz.sparse
Q, K = (x.detach() for x in dense.randn((2, 4, 45, 8), (2, 2, 45, 8)))
PACKED = {
    "data": {"document_ids": torch.tensor([[0] * 45, [0] * 3 + [1] * 30 + [-1] * 2 + [2] * 10])}
}
OWN = torch.tensor([[0, -1], [2, 1], [-1, -1]])[None, None]


def pooled(x, **where):
    return sparse.pool(x, 4, **where)


CHOICES = {
    "tokens": lambda **at: sparse.top_k(Q, K, "causal()", 5, groups=2, **at),
    "blocks": lambda **at: sparse.top_k(Q, K, "causal()", 2, groups=2, block=8, **at),
    "pooled keys": lambda **at: sparse.top_k(Q, pooled(K, **at), "causal()", 2, groups=2, **at),
    "blocks of pooled keys": lambda **at: sparse.top_k(
        Q, pooled(K, **at), "causal()", 2, groups=2, block=2, **at
    ),
    "pooled queries": lambda **at: sparse.top_k(
        pooled(Q, **at), pooled(K, **at), "full()", 2, groups=2, **at
    ),
}


def read_by_attention(chosen, **where):
    """Row 1 and the second group: equal scores, and a value that names each key."""
    values = torch.eye(45, dtype=K.dtype).expand(2, 2, -1, -1)
    return (sparse.attention(0 * Q, K, values, chosen, "full()", **where)[1, 2] > 0).numpy()


@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.parametrize("where", [{}, PACKED], ids=["whole", "documents"])
def test_it_shows_the_keys_that_attention_would_read(name, where):
    chosen = CHOICES[name](**where)
    want = read_by_attention(chosen, **where)
    assert want.any()
    np.testing.assert_array_equal(fz.plot(chosen, row=1, head=1).images[0].get_array(), want)
    zoomed = listed(chosen, row=1, head=1, queries=[40, 7], keys=slice(5, 30)).pixels(99, 99)[0]
    np.testing.assert_array_equal(zoomed, want[[40, 7], 5:30])
    shares = listed(chosen, row=1, head=1).pixels(9, 15)[0]
    np.testing.assert_allclose(shares, want.reshape(9, 5, 15, 3).mean((1, 3)))


def test_a_rank_shows_its_own_queries_at_their_places():
    plan = fz.parallel.plan("causal()", 45, 2, batch=2, layout="zigzag")

    def choose(ranks):
        q, k = (plan.shard(x, ranks.rank, 2) for x in (Q, K))
        where = {"plan": plan, "group": ranks, "check_ranks": False}
        return sparse.top_k(q, k, "causal()", 5, groups=2, **where)

    first, second = (listed(x, row=1, head=1).pixels(45, 45)[0] for x in _on_threads(2, choose))
    assert first.any() and second.any()
    np.testing.assert_array_equal(first + second, read_by_attention(CHOICES["tokens"]()))


def test_own_blocks_restart_in_the_given_documents():
    chosen = sparse.Chosen(CHOICES["blocks"](**PACKED).indices, 8)
    drawn = fz.plot(chosen, row=1, head=1, **PACKED).images[0].get_array()
    np.testing.assert_array_equal(drawn, read_by_attention(chosen, **PACKED))


def test_own_lists_reach_as_far_as_they_must():
    drawn = fz.plot(sparse.Chosen(OWN, 2)).images[0].get_array()
    np.testing.assert_array_equal(drawn, [[1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 1, 1], [0] * 6])
    ax = fz.plot(sparse.Chosen(OWN), kv_len=10, q_offset="end")
    assert (ax.get_xlim(), ax.get_ylim()) == ((-0.5, 9.5), (9.5, 6.5))


def test_decoded_queries_lie_at_their_positions():
    chosen = sparse.top_k(Q[:, :, :2], K, "sliding_window(3)", 5, q_offset=torch.tensor([9, 20]))
    ax = fz.plot(chosen, row=1)
    for key in range(17, 24):
        assert to_rgb(matrix.BLUE if key in (19, 20, 21) else matrix.HIDDEN) == color_at(
            ax, key, 21
        )


def test_scores_are_drawn_and_a_forced_key_without_one_is_grey():
    chosen = sparse.top_k(Q, K, "causal()", 3, groups=4)
    drawn = fz.plot(chosen, view="score").images[0].get_array()
    want = dense.dots(Q, K)[0, 0].numpy()
    assert drawn.count() == 3 * 45 - 3
    np.testing.assert_allclose(drawn.compressed(), want[~drawn.mask], rtol=1e-6)
    own_block = sparse.top_k(Q, pooled(K), "causal()", 1, always=same_block())
    assert to_rgb(matrix.UNSCORED) == color_at(fz.plot(own_block, view="score"), 21, 21)


@fz.mask
def same_block(b, h, q, k):
    return q // 4 == k // 4


def test_one_key_among_64k_is_never_white():
    own = torch.arange(1 << 16).view(1, 1, -1, 1)
    ax = fz.plot(sparse.Chosen(own))
    drawn = ax.images[0]
    assert (~drawn.get_array().mask).any(1).all() and drawn.get_array().size < 1 << 20
    assert drawn.to_rgba(drawn.get_array())[0, 0, 0] < 0.9


@pytest.mark.parametrize(
    ("subject", "keywords", "message"),
    [
        (lambda: sparse.Chosen(OWN), {"view": "tiles"}, "'mask' and 'score', not 'tiles'"),
        (lambda: sparse.Chosen(OWN), {"view": "score"}, "only the lists that top_k"),
        (lambda: sparse.Chosen(OWN), {"kv_len": 2}, "out of range"),
        (lambda: sparse.Chosen(OWN), {"q": Q}, "drawn without q"),
        (lambda: [sparse.Chosen(OWN)], {}, "one of these 1"),
        (CHOICES["tokens"], {"head": 2}, "lists for 2 groups"),
        (CHOICES["tokens"], {"cu_seqlens": [0, 45]}, "know where their tokens lie"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_figure(subject, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fz.plot(subject(), **keywords)
    assert not pyplot.get_fignums()
