"""Which slots of the sequence a shrinking cache still holds."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo.formula.tables import Table

Runs = tuple[tuple[int, int], ...]  # starts and stops, ascending
MOST_SLICES = 4  # beyond that, one gather is quicker


def runs_of(slots: np.ndarray) -> Runs:
    if not len(slots):
        return ()
    cuts = (slots[1:] - slots[:-1] != 1).nonzero()[0].tolist()
    starts, lasts = [0, *(cut + 1 for cut in cuts)], [*cuts, -1]
    return tuple(zip(slots[starts].tolist(), (slots[lasts] + 1).tolist(), strict=True))


def others(runs: Runs, end: int) -> Runs:
    """The slots before `end` that are in none of `runs`."""
    edges = [0, *(edge for run in runs for edge in run), end]
    return tuple((a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b)


def slots_of(runs: Runs) -> np.ndarray:
    return np.concatenate([np.arange(*run) for run in runs or [(0, 0)]])


class Release:
    """Of the `held` slots, keep those that are `alive` for the queries from slot `since` on."""

    def __init__(self, held: np.ndarray, alive: np.ndarray, since: int, end: int) -> None:
        places = alive.nonzero()[0]
        self.since, self.dropped = since, end - len(places)
        self.gone = others(runs_of(held[places]), end)
        self.pieces = runs_of(places) or ((0, 0),)
        self.index = Table(torch.from_numpy(places)) if len(self.pieces) > MOST_SLICES else None

    def kept(self, x: Tensor) -> list[Tensor]:
        if self.index is not None:
            return [x.index_select(2, self.index.at(x.device))]
        return [x.narrow(2, start, stop - start) for start, stop in self.pieces]
