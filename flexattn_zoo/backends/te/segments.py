"""Read a mask as TE's are made: separate sequences, with one window around their diagonals."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from flexattn_zoo.backends.te.places import Places
from flexattn_zoo.backends.te.request import UNLIMITED, Alignment, Unsupported
from flexattn_zoo.formula import linear
from flexattn_zoo.formula.evaluate import evaluate, grid
from flexattn_zoo.formula.expr import Expr, K, Q, conjuncts

CPU = torch.device("cpu")
FAR = 1 << 40
_OTHER_MASK = (
    "TE fuses only full, causal and window masks, with padding and packed documents; it would run "
    "this mask unfused, on a dense tensor"
)


@dataclass(frozen=True)
class Segments:
    """Blocks of queries `q0:q1` and keys `k0:k1`, each without an empty row or an unseen key.

    Within them, the visible pairs are those with `low <= q - k <= high`.
    """

    shape: Sequence[int]
    row: Tensor
    q0: Tensor
    q1: Tensor
    k0: Tensor
    k1: Tensor
    low: Tensor
    high: Tensor
    _places: dict[torch.device, Places] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.row)

    @property
    def is_one_per_row(self) -> bool:
        """And all start at the same place."""
        is_each_row = self.row.tolist() in ([], list(range(self.shape[0])))
        return is_each_row and _same(self.q0) and _same(self.k0)

    @property
    def is_uniform(self) -> bool:
        return self.is_one_per_row and _same(self.q1) and _same(self.k1)

    @property
    def longest(self) -> tuple[int, int]:
        if not len(self):
            return 0, 0
        return int((self.q1 - self.q0).max()), int((self.k1 - self.k0).max())

    def window(self, centre: Tensor | None) -> tuple[Alignment, tuple[int, int]]:
        """`centre` is, for each row, the `q - k` that the diagonal must lie on."""
        top, bottom = self.q0 - self.k0, self.q1 - self.k1
        cuts_left = bool((self.high < self.q1 - 1 - self.k0).any())
        cuts_right = bool((self.low > self.q0 - self.k1 + 1).any())
        corners: dict[Alignment, Tensor] = {"bottom_right": bottom, "top_left": top}
        for alignment, diagonal in corners.items():
            sides = (self.high - diagonal, cuts_left), (diagonal - self.low, cuts_right)
            fits = all(_same(side) and side[0] >= 0 for side, cuts in sides if cuts)
            if fits and (centre is None or diagonal.equal(centre[self.row])):
                left, right = (int(side[0]) if cuts else UNLIMITED for side, cuts in sides)
                if right != 0 and cuts_left != cuts_right:  # TE takes two limits or none
                    left, right = (max(self.longest) if n < 0 else n for n in (left, right))
                return "square" if top.equal(bottom) else alignment, (left, right)
        raise Unsupported(
            "TE measures windows and ALiBi from each sequence's first or last token, and these "
            "queries line up with neither"
        )

    def places(self, device: torch.device) -> Places:
        if device not in self._places:
            with torch.inference_mode(False):
                spans = (self.q0, self.q1), (self.k0, self.k1)
                self._places[device] = Places(self.shape, self.row, spans, device)
        return self._places[device]


def _same(values: Tensor) -> bool:
    return bool((values == values[:1]).all())


def read_segments(mask: Expr, shape: Sequence[int]) -> Segments:
    """Takes time and memory in proportion to the tokens, not to the pairs."""
    if "h" in mask.reads:
        raise Unsupported("TE has one mask for all heads")
    reader = _Reader(shape)
    for condition in conjuncts(mask):
        reader.add(condition)
    return reader.segments()


class _Reader:
    """Gives each query and key a label, so that the mask is "equal labels, and in the band"."""

    def __init__(self, shape: Sequence[int]) -> None:
        batch, _, q_len, kv_len = self.shape = shape
        self.indices = grid((batch, 1, q_len, kv_len), CPU)
        self.sizes = {"b": (batch, 1), "q": (batch, q_len), "k": (batch, kv_len)}
        self.low, self.high = torch.full((batch, 1), -FAR), torch.full((batch, 1), FAR)
        self.first, self.stop = torch.full((batch, q_len), 0), torch.full((batch, q_len), kv_len)
        self.real = {side: torch.ones(self.sizes[side], dtype=torch.bool) for side in "qk"}
        self.labels: list[tuple[Tensor, Tensor]] = []

    def _values(self, expr: Expr, side: str) -> Tensor:
        return evaluate(expr, self.indices).flatten(1).expand(self.sizes[side])

    def add(self, condition: Expr) -> None:
        if not condition.reads >= {"q", "k"}:
            side = "k" if "k" in condition.reads else "q"
            self.real[side] &= self._values(condition, side)
        elif condition.op in ("lt", "le", "gt", "ge") and condition.args[0].dtype == torch.int64:
            small, large = condition.args if condition.op[0] == "l" else condition.args[::-1]
            for slack in _without_abs(large - small - int(condition.op[1] == "t")):
                self._add_bound(slack)
        elif condition.op == "eq" and not condition.args[0].dtype.is_floating_point:
            of_query, of_key = sorted(condition.args, key=lambda side: "k" in side.reads)
            if "k" in of_query.reads or "q" in of_key.reads:
                raise Unsupported(_OTHER_MASK)
            self.labels.append((self._values(of_query, "q"), self._values(of_key, "k")))
        else:
            raise Unsupported(_OTHER_MASK)

    def _add_bound(self, slack: Expr) -> None:
        """The condition `slack >= 0`."""
        weights = linear.terms(slack)
        sign = weights.pop(K, 0)
        rest = linear.total(weights)
        if abs(sign) != 1 or "k" in rest.reads:
            raise Unsupported(_OTHER_MASK)
        is_band = weights.pop(Q, 0) == -sign and "q" not in linear.total(weights).reads
        if is_band and sign > 0:
            self.high = self.high.minimum(self._values(linear.total(weights), "b"))
        elif is_band:
            self.low = self.low.maximum(-self._values(linear.total(weights), "b"))
        elif sign > 0:
            self.first = self.first.maximum(-self._values(rest, "q"))
        else:
            self.stop = self.stop.minimum(self._values(rest, "q") + 1)

    def _blocks(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The queries and the keys that take part, as flat indices, and the block of each."""
        batch, kv_len = self.sizes["k"]
        rows = torch.arange(batch)[:, None] * kv_len
        queries = (self.real["q"] & (self.first < self.stop)).flatten().nonzero()[:, 0]
        first, stop = ((bound + rows).flatten()[queries] for bound in (self.first, self.stop))
        starts, of_query = first.unique(return_inverse=True)
        stops = torch.zeros_like(starts).scatter_(0, of_query, stop)
        if not stops[of_query].equal(stop) or (stops[:-1] > starts[1:]).any():
            raise Unsupported(_OTHER_MASK)
        keys = self.real["k"].flatten().nonzero()[:, 0]
        of_key = torch.searchsorted(starts, keys, right=True) - 1
        is_inside = keys < torch.cat([stops, stops.new_zeros(1)])[of_key]
        return queries, keys[is_inside], of_query, of_key[is_inside]

    def segments(self) -> Segments:
        queries, keys, *blocks = self._blocks()
        group = torch.cat(blocks)
        for of_query, of_key in self.labels:
            labels = torch.cat([of_query.flatten()[queries], of_key.flatten()[keys]]).long()
            ranks = labels.unique(return_inverse=True)[1]
            group = (group * len(group) + ranks).unique(return_inverse=True)[1]
        count, (_, _, q_len, kv_len) = int(group.max()) + 1 if len(group) else 0, self.shape
        of_query, of_key = group.split([len(queries), len(keys)])
        (q0, q1), (k0, k1) = _runs(queries, of_query, count), _runs(keys, of_key, count)
        found = torch.stack([q0, q1, k0, k1])[:, q0.argsort()]
        q0, q1, k0, k1 = found[:, (found[0] < found[1]) & (found[2] < found[3])]
        row = q0 // q_len
        q0, q1, k0, k1 = q0 - row * q_len, q1 - row * q_len, k0 - row * kv_len, k1 - row * kv_len
        low, high = self.low[row, 0], self.high[row, 0]
        q0, q1 = q0.maximum(k0 + low), q1.minimum(k1 + high)
        k0, k1 = k0.maximum(q0 - high), k1.minimum(q1 - low)
        kept = (q0 < q1) & (low <= high)
        row, q0, q1, k0, k1, low, high = torch.stack([row, q0, q1, k0, k1, low, high])[:, kept]
        return Segments(self.shape, row, q0, q1, k0, k1, low, high)


def _without_abs(slack: Expr) -> Iterator[Expr]:
    """`n - |x| >= 0` as `n - x >= 0` and `n + x >= 0`."""
    weights = linear.terms(slack)
    found = next((n for n, weight in weights.items() if n.op == "abs" and weight == -1), None)
    if found is None:
        yield slack
    else:
        del weights[found]
        yield from (linear.total(weights) - found.args[0], linear.total(weights) + found.args[0])


def _runs(tokens: Tensor, group: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Where each group starts and stops; at 0 if it has no token."""
    none = torch.zeros(count, dtype=torch.int64)
    start = none.scatter_reduce(0, group, tokens, "amin", include_self=False)
    stop = none.scatter_reduce(0, group, tokens + 1, "amax")
    if not (stop - start).equal(group.bincount(minlength=count)):
        raise Unsupported("TE needs the tokens that see each other to lie side by side")
    return start, stop
