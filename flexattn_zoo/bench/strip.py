"""The oracle of `fz.check`, for a strip of queries against all the keys of a long sequence."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.checking.oracle import Oracle, Piece
from flexattn_zoo.checking.samples import Sample
from flexattn_zoo.variants.algebra import Term

PAIRS_AT_ONCE = 1 << 20  # a function may hold a vector for each


class StripOracle(Oracle):
    """`sample.q` holds only the queries from `first` on."""

    def __init__(self, sample: Sample, first: int) -> None:
        super().__init__(sample)

        class Cut(Piece):
            @property
            def pairs(self) -> tuple[Any, ...]:
                queries = slice(max(self.start - first, 0), max(self.stop - first, 0))
                return self.row, slice(None), queries, slice(self.start, self.stop)

        self.first = first
        self.pieces = {key: [Cut(*piece) for piece in all_] for key, all_ in self.pieces.items()}

    def like(self, sample: Sample, first: int) -> Oracle:
        return StripOracle(sample, first)

    def _skipped(self, piece: Piece) -> int:
        """The piece's queries that lie before the strip."""
        return max(self.first - piece.start, 0)

    def _call(self, term: Term, piece: Piece, packed: bool, *indices: Tensor) -> Tensor:
        if not len(indices[0]):
            return indices[0]
        if term.kind != "sinks":
            indices = (*indices[:-2], indices[-2] + self._skipped(piece), indices[-1])
        call, parts = super()._call, zip(*(x.split(PAIRS_AT_ONCE) for x in indices), strict=True)
        return torch.cat([call(term, piece, packed, *part) for part in parts])

    def _moba(self, piece: Piece, block_size: int, top_k: int) -> Tensor:
        q = self.sample.q[piece.pairs[:3]].double()
        k = self.sample.k[piece.row, :, piece.start : piece.stop].double()
        means = torch.stack([keys.mean(1) for keys in k.split(int(block_size), 1)], 2).float()
        gates = (q @ means.double().repeat_interleave(len(q) // len(k), 0)).float()
        key = torch.arange(k.shape[1], device=q.device)
        query, block = key[self._skipped(piece) :][: q.shape[1], None], key // block_size
        is_earlier = block.unique() < query // block_size
        gates = gates.masked_fill(~is_earlier, -torch.inf)
        rank = gates.argsort(dim=2, descending=True, stable=True).argsort(2)
        is_own = (block == query // block_size) & (key <= query)
        return (is_earlier & (rank < top_k - 1))[:, :, block] | is_own
