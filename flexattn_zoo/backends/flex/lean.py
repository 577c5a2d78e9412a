"""The equal mask that costs a kernel least: one comparison for each of a query's ranges.

Its form follows from the formula wherever it can, and not from the data, since a new form compiles.
"""

from __future__ import annotations

import functools

import numpy as np
import torch

from flexattn_zoo.formula import linear
from flexattn_zoo.formula.evaluate import evaluate, grid
from flexattn_zoo.formula.expr import B, Expr, K, Q, cast, conjuncts, per_index, walk
from flexattn_zoo.planning.derived import derived
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.ranges import from_formula
from flexattn_zoo.planning.regions import CPU

SIGN = -(2**31)


@derived
def leanest(mask: Mask) -> Expr:
    is_known = not mask.lists_first_tiles_only  # or only the device has its tables
    if not is_known or "h" in mask.expr.reads or all(map(_slope, conjuncts(mask.expr))):
        return mask.expr
    loads_keys = any(n.op == "lookup" and "k" in n.reads for n in walk(mask.expr))
    ranges = mask.ranges if loads_keys else from_formula(mask.expr, mask.shape)
    if ranges is None or ranges.order is not None:
        return mask.expr
    whole = mask
    while whole.origin:  # a stage's own conditions all go through its tokens' positions
        whole = whole.origin[0]
    conditions, sizes = conjuncts(whole.expr), (len(ranges.lo), mask.shape[0], mask.shape[2])
    los, his = (np.broadcast_to(end, sizes) for end in ranges[:2])
    parts = [_between(los[0], his[0], mask, conditions)]
    parts += [_between(lo, hi, mask, []) for lo, hi in zip(los[1:], his[1:], strict=True)]
    return functools.reduce(Expr.__or__, parts)


def _between(lo: np.ndarray, hi: np.ndarray, mask: Mask, conditions: list[Expr]) -> Expr:
    """`lo <= k < hi`. The conditions suggest an end that needs no table; the values confirm it."""
    batch, _, q_len, kv_len = mask.shape
    slopes, is_empty = set(map(_slope, conditions)), lo == hi
    if slopes == {1} and (is_empty | (hi == kv_len)).all():
        return _per_query(np.where(is_empty, kv_len, lo)) <= K
    has_floor = slopes != {-1} or lo.any()
    for condition in conditions:
        if _slope(condition) == -1:  # the diagonal, perhaps with an offset
            back = linear.total(linear.slack(condition) or {})
            stop = evaluate(back, grid((batch, 1, q_len, 1), CPU)).numpy()[:, 0, :, 0] + 1
            is_right = (stop.clip(0, kv_len) == hi) | (is_empty & has_floor)
            if is_right.all() and abs(stop).max() < 2**30:
                return _within(back, (stop - lo) * ~is_empty) if has_floor else condition
    return _within(K - _per_query(lo), hi - lo) if has_floor else _per_query(hi) > K


def _within(distance: Expr, counts: np.ndarray) -> Expr:
    """`0 <= distance < counts[q]`, which the compiler makes one comparison without signs."""
    return (cast(distance, torch.int32) ^ SIGN) < (_per_query(counts) ^ SIGN)


def _slope(condition: Expr) -> int:
    """Positive for a lower bound on the keys and negative for an upper one, with nothing per token
    in them. Any other condition gives 0.
    """
    terms = linear.slack(condition) or {}
    return terms.get(K, 0) * all(term in (Q, K) or not term.reads & {"q", "k"} for term in terms)


def _per_query(values: np.ndarray) -> Expr:
    with torch.inference_mode(False):
        return per_index(torch.from_numpy(values.astype(np.int32, order="C")), B, Q)
