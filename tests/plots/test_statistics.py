"""The pictures of what `fz.observe` collected."""

import numpy as np
import pytest
import torch

import flexattn_zoo as fz
from tests.observing.dense import drawn, observing


@pytest.fixture(scope="module")
def found():
    model = torch.nn.ModuleDict({name: fz.Attention("causal()", 4) for name in ("low", "high")})
    with observing(model) as found:
        for n, layer in enumerate(model.values()):
            layer(*(x * (n + 1) for x in drawn(12)))
    return found


def pixels(ax):
    return ax.images[0].get_array().filled(0)


def test_layers_by_heads(found):
    ax = fz.plot(found, view="near")
    np.testing.assert_allclose(pixels(ax), [s.mass["near"].nanmean((0, 2)) for s in found])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["low", "high"]


def test_the_views_of_one_call(found):
    one = found[1]
    np.testing.assert_allclose(pixels(fz.plot(one, row=1, head=2)), one.map[1, 2])
    np.testing.assert_allclose(pixels(fz.plot(one, view="weights")), one.weights[0].mean(0))
    np.testing.assert_allclose(pixels(fz.plot(one, view="distance")), one.distance[0])
    line = fz.plot(one, view="received", head=[0, 3]).lines[0]
    np.testing.assert_allclose(line.get_ydata(), one.received[0, [0, 3]].mean(0))


def test_a_key_is_drawn_at_its_place_where_keys_outnumber_pixels():
    with fz.observe(rows=[0]) as found:
        fz.attention(*drawn(1, 500), "causal()", q_offset=250)
    assert (pixels(fz.plot(found[0], view="weights")) > 0).mean() == pytest.approx(0.5, abs=0.01)


def test_bad_input(found):
    with fz.observe() as plain:
        fz.attention(*drawn(12), "causal()")
    for subject, options, message in (
        (found, {"view": "mask"}, "have the views entropy, distance, sink, first, near"),
        (found, {"view": "map"}, "shows one call"),
        (found, {"head": 1}, "without head"),
        (found[0], {"head": 4}, "between 0 and 3"),
        (plain[0], {"view": "map"}, "bins=64"),
    ):
        with pytest.raises(ValueError, match=message):
            fz.plot(subject, **options)
