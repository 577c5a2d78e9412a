"""documents(inner) equals running inner on each document alone."""

import itertools

import pytest
import torch

import flexattn_zoo as fz
from tests.oracle import assert_matches, make_qkv

CUTS = [0, 70, 70, 201, 330]


@fz.mask
def marked_or_near(b, h, q, k, *, marks, reach: fz.PerDocument, length: fz.SequenceLength):
    follows_a_mark = marks[b, (k - 1).clamp(min=0)] == marks[b, 0]
    return follows_a_mark | ((q - k).abs() < reach[b]) | (k == length - 1) | (q % 16 == 3)


@fz.score
def by_position(score, b, h, q, k, *, gate, learned=fz.param(400, torch.nn.init.normal_)):
    total = torch.sigmoid(gate).cumsum(1)
    return score * learned[q] + (total[b, q] - 2 * total[b, k]) / 50


@pytest.mark.parametrize("backend", ["tiled", "reference"])
def test_positions_data_and_running_sums_restart(backend):
    torch.manual_seed(0)
    inner = marked_or_near() & by_position()
    marks, reach = torch.randint(9, (1, 330)), torch.tensor([3, 0, 40, 7])
    leaves = [
        *make_qkv(330),
        *(torch.randn(*s).double().requires_grad_() for s in ((1, 330), (400,))),
    ]

    def run(variant, q, k, v, gate, learned, marks, reach, **options):
        data, params = (
            {"marks": marks, "reach": reach, "gate": gate},
            {"by_position_learned": learned},
        )
        return fz.attention(q, k, v, variant, data=data, params=params, backend=backend, **options)

    def apart(q, k, v, gate, learned):
        spans = [
            (n, slice(*cut)) for n, cut in enumerate(itertools.pairwise(CUTS)) if cut[0] < cut[1]
        ]
        outs = [
            run(
                inner,
                q[:, :, s],
                k[:, :, s],
                v[:, :, s],
                gate[:, s],
                learned,
                marks[:, s],
                reach[[n]],
            )
            for n, s in spans
        ]
        return torch.cat(outs, 2)

    assert_matches(
        lambda *x: run(fz.documents(inner), *x, marks, reach, cu_seqlens=CUTS), apart, leaves
    )


def test_a_captured_tensor_indexed_by_position_is_ambiguous():
    ids = torch.zeros(8, dtype=torch.int64)
    direct = fz.from_flex(lambda b, h, q, k: ids[q] == 0)
    with pytest.raises(fz.TraceError, match="position in the document or in the row"):
        fz.plan(fz.documents(direct), 8, cu_seqlens=[0, 3, 8])
    by_distance = fz.from_flex(lambda b, h, q, k: ids[(q - k).abs()] == 0)
    assert (
        fz.plan(fz.documents(by_distance), 8, cu_seqlens=[0, 3, 8]).planned.mask.pairs(1, 1) == 34
    )


@pytest.mark.parametrize(
    "mix", [lambda x: x.flip(1), lambda x: x - x.mean(), lambda x: x.roll(1, 1), lambda x: x[:, 1:]]
)
def test_data_may_not_be_mixed_across_documents(mix):
    @fz.mask
    def mixing(b, h, q, k, *, level):
        return mix(level)[b, k] > 0

    with pytest.raises(fz.TraceError, match="mix the data of different documents"):
        fz.plan(fz.documents(mixing()), 8, cu_seqlens=[0, 3, 8], data={"level": torch.ones(1, 8)})
