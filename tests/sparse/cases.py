"""Each method with its dense definition, as functions of the same tensors."""

from collections.abc import Callable
from typing import NamedTuple

import torch

import flexattn_zoo as fz
from tests.sparse import dense

sparse = fz.sparse
# Documents shorter than a block, of whole blocks and ragged, and padding between and after them.
IDS = torch.tensor([[0] * 3 + [1] * 64 + [-1] * 5 + [2] * 78, [0] * 131 + [1] + [-1] * 18])
WHOLE = torch.zeros_like(IDS)


class Method(NamedTuple):
    ours: Callable  # (*tensors, *parameters, **where) -> (out, loss)
    dense: Callable
    shapes: list  # without the batch; None stands for the tokens
    parameters: list = ()
    of_queries: tuple = ()  # the tensors that have no cache

    def inputs(self, batch, tokens, dtype=torch.float64):
        shapes = [(batch, *(tokens if n is None else n for n in shape)) for shape in self.shapes]
        return dense.randn(*shapes, *self.parameters, dtype=dtype)

    def expected(self, ids, *leaves):
        tensors, parameters = leaves[: len(self.shapes)], leaves[len(self.shapes) :]
        return dense.by_document(lambda *x: self.dense(*x, *parameters), ids, tensors)


def alone(out):
    return out, out.new_zeros(())


Q, KV, ONE = (4, None, 16), (2, None, 16), (1, None, 16)
INDEX = [(3, None, 8), (1, None, 8)]


def dsa(count, loss):
    return Method(
        lambda *x, **where: sparse.dsa(*x, count, loss=loss, **where),
        lambda *x: dense.dsa(*x, count, loss),
        [Q, KV, (2, None, 24), *INDEX, (None, 3)],
        of_queries=(0, 3, 5),
    )


def nsa(stride):
    return Method(
        lambda *x, **where: alone(sparse.nsa(*x, 5, block=16, window=9, stride=stride, **where)),
        lambda *x: dense.nsa(*x, 5, 16, 9, stride),
        [Q, KV, KV, (4, None, 3)],
        of_queries=(0, 3),
    )


def _hca(q, kv, x, gate, bias, sinks, **where):
    entries = sparse.compress(x, gate, bias, **where)
    variant, params = fz.causal() & fz.sinks(), {"sinks_logits": sinks}
    return alone(sparse.hca(q, kv, entries, variant, window=7, params=params, **where))


def _csa(q, kv, x, gate, index_q, index_x, index_gate, weight, bias, index_bias, sinks, **where):
    entries = sparse.compress(x, gate, bias, overlap=True, **where)
    index = sparse.compress(index_x, index_gate, index_bias, overlap=True, **where)
    variant, where = fz.causal() & fz.sinks(), where | {"params": {"sinks_logits": sinks}}
    return sparse.csa(q, kv, entries, index_q, index, weight, 6, variant, window=7, **where)


def _dense_csa(q, kv, x, gate, index_q, index_x, index_gate, weight, bias, index_bias, sinks):
    index = index_q, dense.compress(index_x, index_gate, index_bias, True), weight
    return dense.csa(q, kv, dense.compress(x, gate, bias, True), 4, 7, sinks, index, 6)


METHODS = {
    "dsa": dsa(20, "sparse"),
    "dsa, dense loss": dsa(20, "dense"),
    "dsa, more than there are": dsa(200, "sparse"),
    "nsa": nsa(None),
    "nsa, overlapping": nsa(4),
    "hca": Method(
        _hca,
        lambda q, kv, x, gate, bias, sinks: dense.csa(
            q, kv, dense.compress(x, gate, bias, False), 24, 7, sinks
        ),
        [Q, ONE, ONE, ONE],
        [(24, 16), (4,)],
        (0,),
    ),
    "csa": Method(
        _csa,
        _dense_csa,
        [Q, ONE, (1, None, 32), (1, None, 32), INDEX[0], ONE, ONE, (None, 3)],
        [(4, 32), (4, 16), (4,)],
        (0, 4, 7),
    ),
    "qsa": Method(
        lambda q, k, v, index_q, index_k, gate, variant="causal()", **where: sparse.qsa(
            q, k, v, index_q, sparse.pool(index_k, 4, **where), 5, variant, gate=gate, **where
        ),
        lambda *x: dense.qsa(*x, 5, 4),
        [Q, KV, KV, *INDEX, Q],
        of_queries=(0, 3, 5),
    ),
    "minimax": Method(
        lambda *x, **where: sparse.minimax(*x, 3, block=16, **where),
        lambda *x: dense.minimax(*x, 3, 16),
        [Q, KV, KV, (2, None, 8), INDEX[1]],
        of_queries=(0, 3),
    ),
    "vsa": Method(
        lambda *x, **where: alone(sparse.vsa(*x, 3, cube=16, **where)),
        lambda q, *x: dense.vsa(q, *x, 3, torch.arange(q.shape[2]) // 16),
        [Q, KV, KV, Q],
    ),
}
