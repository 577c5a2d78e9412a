"""A researcher's own selector. A config that lists this file under `imports` can name it."""

from typing import Any

from torch import Tensor

import flexattn_zoo as fz
from flexattn_zoo import sparse


@fz.mask
def own_block(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, size: int) -> Tensor:
    return q // size == k // size


class BestBlocks(sparse.Selector):
    """Each query reads its own block, and those whose mean index key fits it best."""

    def __init__(self, layer: Any, count: int, block: int = 16, dim: int = 32) -> None:
        super().__init__()
        self.count, self.block, self.keys_per_query = count, block, count * block
        self.query, self.key = layer.projection(dim), layer.projection(dim)

    def forward(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, call: Any) -> Any:
        x, own = x.detach(), own_block(self.block)  # the loss trains the indexer alone
        keys = sparse.pool(call.cached(self.key(x)), self.block, **call.where)
        chosen = sparse.top_k(self.query(x), keys, call.mask, self.count, always=own, **call.where)
        out, lse = sparse.attention(q, k, v, chosen, call.variant, return_lse=True, **call.options)
        if not call.is_training:
            return out
        return out, sparse.indexer_loss(q, k, lse, chosen, call.variant, **call.options)
