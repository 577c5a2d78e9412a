"""From sequences to one row in depth-first order, and back."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexattn_zoo.formula.tables import sent
from flexattn_zoo.parallel.collectives import Ranks
from flexattn_zoo.planning.context import whole_number
from flexattn_zoo.planning.documents import integers
from flexattn_zoo.trees.log_probs import token_log_probs
from flexattn_zoo.variants.algebra import TREE_POSITIONS, Variant
from flexattn_zoo.variants.catalog import causal, prefix_tree


@dataclass(frozen=True, eq=False, repr=False)
class PackedTree:
    """What `fz.pack_tree` makes. It pickles, so a data loader's worker can make it."""

    input_ids: Tensor  # [1, tokens]
    position_ids: Tensor  # [1, tokens]: where each token stands in its sequences
    data: dict[
        str, Tensor
    ]  # what `prefix_tree()` reads; it stays on the host, where plans are made
    _tokens: np.ndarray  # without the padding
    _parents: np.ndarray  # of those; -1 for a root
    _paths: np.ndarray  # the sequences' indices, end to end
    _lengths: list[int]

    @property
    def variant(self) -> Variant:
        """Causal attention on each sequence. Join any other terms with `&`."""
        return prefix_tree(causal())

    @property
    def indices(self) -> tuple[Tensor, ...]:
        """Where each sequence's tokens lie in the row, for any output but log-probabilities."""
        return sent(torch.from_numpy(self._paths), self.input_ids.device).split(self._lengths)

    @torch.compiler.disable
    def log_probs(
        self, logits: Tensor, *, positions: Any = None, group: Any = None, vocab_group: Any = None
    ) -> tuple[Tensor, ...]:
        """For each sequence, the log-probability of every token after its first.

        `logits` is `[1, tokens, vocabulary]`. They are widened to float32 a strip at a time, so
        their gradient is the only new tensor of that size.

        Under context parallelism they are this rank's, whose tokens lie at `positions` of the row
        (`plan.positions(rank)`), in `group`. `vocab_group` splits the vocabulary evenly. Every rank
        gets all the results, and must compute the same loss from them; the weights' gradients are
        then the *sum* over `group`.
        """
        tokens, tensor = self.input_ids.shape[1], isinstance(logits, Tensor)
        ranks = [Ranks(None, 0, 1) if g is None else Ranks.of(g) for g in (group, vocab_group)]
        if (positions is None) != (group is None):
            raise ValueError("a rank's logits need both positions=plan.positions(rank) and group=")
        own = np.arange(tokens) if positions is None else integers("positions", positions).numpy()
        if own.ndim != 1 or own.max(initial=0) >= tokens:
            raise ValueError(f"positions must be a vector of indices below {tokens}, or -1")
        if not (tensor and logits.is_floating_point() and logits.shape[:-1] == (1, len(own))):
            got = f"{logits.dtype} {list(logits.shape)}" if tensor else type(logits).__name__
            raise ValueError(f"logits must be a tensor [1, {len(own)}, vocabulary], got {got}")
        if (largest := self._tokens.max()) >= (size := logits.shape[2] * ranks[1].size):
            raise ValueError(
                f"the logits cover {size} ids, and the sequences hold {largest}; if ranks split "
                "the vocabulary, pass vocab_group="
            )
        later = self._paths[self._parents[self._paths] >= 0]
        found = token_log_probs(logits.squeeze(0), self._tokens, self._parents, own, later, *ranks)
        return found.split([length - 1 for length in self._lengths])

    def __repr__(self) -> str:
        return (
            f"<PackedTree of {len(self._lengths):,} sequences: {len(self._paths):,} tokens in a "
            f"row of {self.input_ids.shape[1]:,}>"
        )


def pack_tree(
    sequences: Iterable[Any],
    *,
    length: int | None = None,
    multiple_of: int = 1,
    device: torch.device | str | None = None,
) -> PackedTree:
    """Pack sequences of token ids into one row that holds each shared prefix once.

    `sequences` are lists, arrays or tensors, without padding, in any order. They may share
    prefixes at any depth or none at all. The row is padded to `length`, or to a `multiple_of`, with
    id 0; padding sees only itself. `device` is by default that of the sequences.
    """
    arrays, home = _on_host(sequences)
    paths, parents, tokens, depths = [np.empty(0, np.int64)] * len(arrays), [], [], []
    before, path, count = arrays[0][:0], paths[0], 0
    # Sorted by their bytes, neighbours share the most, and new tokens arrive depth first.
    for number in sorted(range(len(arrays)), key=lambda n: arrays[n].tobytes()):
        ids = arrays[number]
        most = min(len(ids), len(before))
        shared = int(np.append(ids[:most] != before[:most], True).argmax())
        path = np.concatenate([path[:shared], np.arange(count, count + len(ids) - shared)])
        tokens.append(ids[shared:])
        depths.append(np.arange(shared, len(ids)))
        parents.append(np.append(-1, path)[shared:-1])
        before, paths[number], count = ids, path, count + len(ids) - shared

    padding = _padded(count, length, multiple_of) - count
    row, depth = (
        torch.from_numpy(np.pad(np.concatenate(x), (0, padding))) for x in (tokens, depths)
    )
    target = home if device is None else torch.device(device)
    return PackedTree(
        input_ids=sent(row[None].clone(), target),
        position_ids=sent(depth[None].clone(), target),
        data={TREE_POSITIONS: depth[None]},
        _tokens=row[:count].numpy(),
        _parents=np.concatenate(parents),
        _paths=np.concatenate(paths),
        _lengths=[*map(len, arrays)],
    )


def _padded(count: int, length: int | None, multiple_of: int) -> int:
    step = whole_number("multiple_of", multiple_of, 1)
    if length is None:
        return -(-count // step) * step
    if whole_number("length", length, 1) % step:
        raise ValueError(f"length={length} is no multiple of multiple_of={step}; give one of them")
    if count > length:
        raise ValueError(
            f"the sequences pack into {count} tokens, more than length={length}; raise it, or pack "
            "fewer at a time"
        )
    return int(length)


def _on_host(sequences: Any) -> tuple[list[np.ndarray], torch.device]:
    if isinstance(sequences, str | bytes | dict) or not isinstance(sequences, Iterable):
        raise TypeError(
            f"sequences must list the token ids of each, got {type(sequences).__name__}"
        )
    items = list(sequences)
    if not items:
        raise ValueError("there are no sequences to pack; give at least one")
    for number, item in enumerate(items):
        is_vector = getattr(item, "ndim", int(isinstance(item, list | tuple | range))) == 1
        if not is_vector:
            got = f"shape {list(item.shape)}" if hasattr(item, "shape") else type(item).__name__
            raise TypeError(
                f"sequence {number} must be a list or a vector of token ids, got {got}; give "
                "sequences such as [[5, 6, 7], [5, 6, 8]]"
            )
        if not len(item):
            raise ValueError(f"sequence {number} is empty; each needs at least one token")
    away = {n: x for n, x in enumerate(items) if isinstance(x, Tensor) and not x.is_cpu}
    if away:  # one wait for all of them
        fetched = torch.cat([*away.values()]).cpu().split([*map(len, away.values())])
        for (number, x), part in zip(away.items(), fetched, strict=True):
            items[number] = part.to(x.dtype)
    arrays = [integers(f"sequence {n}", item).numpy() for n, item in enumerate(items)]
    for number, ids in enumerate(arrays):
        if ids.ndim != 1:
            raise TypeError(f"sequence {number} must be a flat list, got shape {list(ids.shape)}")
        if ids.min() < 0:
            raise ValueError(
                f"sequence {number} holds the negative id {ids.min()}; give tokens rather than "
                "labels, without padding"
            )
    return arrays, next((x.device for x in away.values()), torch.device("cpu"))
