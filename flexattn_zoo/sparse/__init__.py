"""Attention that learns which keys to read: the primitives, and published methods made of them."""

from flexattn_zoo.sparse.attending import attention, merge, probabilities
from flexattn_zoo.sparse.chosen import Chosen, recording
from flexattn_zoo.sparse.loss import indexer_loss
from flexattn_zoo.sparse.methods.csa import compress, csa, hca
from flexattn_zoo.sparse.methods.dsa import dsa
from flexattn_zoo.sparse.methods.minimax import minimax
from flexattn_zoo.sparse.methods.nsa import nsa
from flexattn_zoo.sparse.methods.qsa import qsa
from flexattn_zoo.sparse.methods.vsa import cube_order, vsa
from flexattn_zoo.sparse.modules import Selector
from flexattn_zoo.sparse.pooling import Pooled, mean, pool
from flexattn_zoo.sparse.selection import top_k

__all__ = [
    "Chosen",
    "Pooled",
    "Selector",
    "attention",
    "compress",
    "csa",
    "cube_order",
    "dsa",
    "hca",
    "indexer_loss",
    "mean",
    "merge",
    "minimax",
    "nsa",
    "pool",
    "probabilities",
    "qsa",
    "recording",
    "top_k",
    "vsa",
]
