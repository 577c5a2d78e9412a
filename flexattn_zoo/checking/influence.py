"""What a row's output can depend on, and whether it is a number at all."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from flexattn_zoo.checking.comparing import Truth, attend
from flexattn_zoo.checking.oracle import documents
from flexattn_zoo.checking.report import Finding, Status
from flexattn_zoo.variants.algebra import DOCUMENT_IDS

CUTS = (0.2, 0.45, 0.7, 0.9)
MOST_DOCUMENTS = 4
NOISE = 1e-9


def _first(pairs: Tensor, truth: Truth) -> tuple[str, int]:
    """The first true query in words, and its key if `pairs` has keys."""
    at = torch.unravel_index(pairs.flatten().byte().argmax(), pairs.shape)
    row, head, query, *key = map(int, at)
    return f"query {query} of {truth.sample.tokens} (row {row}, head {head})", sum(key)


def finite(truths: Sequence[Truth]) -> Finding:
    for truth in reversed(truths):
        if (broken := truth.scores.isnan() | truth.scores.isposinf()).any():
            query, key = _first(broken, truth)
            value = float(truth.scores[broken][0])
            return Finding("finite", "FAIL", f"the score of {query} for key {key} is {value}")
        for name, values in truth.exact.items():
            if not values.isfinite().all():
                return Finding(
                    "finite",
                    "FAIL",
                    f"at {truth.sample.tokens} tokens, {name} is not finite even in float64; look "
                    "for a root, power or logarithm of 0, also in a branch that torch.where drops",
                )
    last = truths[-1]
    for name in last.sample.params:
        if not last.exact[f"the gradient of {name}"].any():
            return Finding("finite", "note", f"{name} gets no gradient, so it would not learn")
    return Finding("finite", "pass", "no NaN or infinity in scores, outputs or gradients")


def empty_rows(truths: Sequence[Truth], status: Status) -> Finding:
    for truth in reversed(truths):
        empty, ids = ~truth.visible.any(3), truth.sample.data.get(DOCUMENT_IDS)
        empty = empty if ids is None else empty & (ids.cpu() >= 0)[:, None]
        if empty.any():
            count = f"{int(empty.sum()):,} of {empty.numel():,} rows"
            message = f"{count} see no key and so output 0, first {_first(empty, truth)[0]}"
            return Finding("empty_rows", status, message)
    return Finding("empty_rows", "pass", "every query sees a key")


def future(truths: Sequence[Truth], status: Status) -> Finding:
    for truth in reversed(truths):
        if (later := truth.visible.triu(1)).any():
            query, key = _first(later, truth)
            return Finding("future", status, f"{query} sees the later key {key}")
    truth = truths[-1]
    position = torch.arange(truth.sample.tokens)[None]
    changes = (position > int(share * truth.sample.tokens) for share in CUTS)
    return _experiment("future", "later tokens", truth, changes)


def other_documents(truths: Sequence[Truth], status: Status) -> Finding:
    if DOCUMENT_IDS not in truths[-1].sample.data:
        return Finding(
            "documents",
            "skip" if status == "note" else status,
            "it reads no boundaries; packed input needs documents(...)",
        )
    for truth in reversed(truths):
        ids = truth.sample.data[DOCUMENT_IDS].cpu()[:, None]
        foreign = (ids[..., None] != ids[:, :, None]) & (ids[..., None] >= 0)
        if (crossing := truth.visible & foreign).any():
            query, key = _first(crossing, truth)
            return Finding("documents", status, f"{query} sees key {key}, outside its document")
    truth = truths[-1]
    first_row = [piece for piece in documents(truth.sample) if piece.row == 0]
    if not first_row or first_row[0].stop - first_row[0].start == truth.sample.tokens:
        return Finding("documents", "skip", "the first row of the data holds no second document")
    ids = truth.sample.data[DOCUMENT_IDS].cpu()
    changes = (ids != ids[:, piece.start, None] for piece in first_row[:MOST_DOCUMENTS])
    changes = (changed | (ids < 0) for changed in changes)
    return _experiment("documents", "other documents", truth, changes)


@torch.no_grad()
def _experiment(topic: str, others: str, truth: Truth, changes: Iterable[Tensor]) -> Finding:
    """The mask hides `others`. Change them, data included, and see whether the rest moves."""
    sample = truth.sample.cast(torch.float64, truth.device, grad=False)
    before, caveat = attend(sample, "tiled"), ""
    for seed, changed in enumerate(changes):
        other = sample.with_others_at(changed, seed)
        try:
            after = attend(other, "tiled")
        except (ValueError, IndexError):
            other.data.update(sample.data)
            after, caveat = attend(other, "tiled"), "; it takes no shuffled data, so that was kept"
        moved = ((after - before).abs().amax(3).cpu() > NOISE) & ~changed[:, None]
        if moved.any():
            return Finding(
                topic,
                "FAIL",
                f"the mask hides {others}, yet changing them changes {_first(moved, truth)[0]}; "
                "look for data that is read at another token, or reduced over all of them",
            )
    return Finding(topic, "pass", f"{others} are hidden, and changing them changes nothing{caveat}")
