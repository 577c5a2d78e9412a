"""A variant with everything about one call filled in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from flexattn_zoo.formula.expr import SCORE, Expr, K, Q, all_of, substitute, with_detach_at_leaves
from flexattn_zoo.planning.clauses import Clause, Traced, clauses
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.lookups import checked_score
from flexattn_zoo.planning.mask import Mask, planned
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, Documents, Term, Variant
from flexattn_zoo.variants.registry import suggestion


class Moba(NamedTuple):
    block_size: int
    top_k: int


@dataclass(frozen=True, eq=False)
class Binding:
    """Its expressions take the indices of the call's own tensors; offsets are inside them."""

    variant: Variant | None  # None after pickling a plan of unregistered functions
    context: Context
    mask: Mask  # for moba, every key that a query could choose
    score: Expr | None
    sinks: Expr | None
    moba: Moba | None


def split(variant: Variant) -> list[Clause]:
    """The variant's clauses, if they can be combined."""
    found = list(clauses(variant))
    for kind in ("sinks", "moba"):
        if sum(clause.kind == kind for clause in found) > 1:
            raise ValueError(f"{kind} can appear only once in a variant, got {variant}")
    if any(clause.kind == "moba" for clause in found):
        for clause in found:
            if clause.kind == "mask" and clause.variant != Documents(None):
                raise ValueError(
                    "moba chooses its keys itself and is causal already, so it combines only with "
                    f"documents, score changes and sinks; remove {clause.variant}"
                )
    return found


def refuse_unread(names: set[str], keys: set[str], context: Context) -> None:
    """`names` and `keys` are the data and the parameters that the variant reads."""
    for name in sorted(set(context.data) - names, key=str):
        if name == DOCUMENT_IDS:
            raise ValueError(
                "document boundaries (cu_seqlens or document_ids) were given, but the variant "
                "does not read them; wrap it in documents(...)"
            )
        raise ValueError(f"the variant reads no data {name!r}{suggestion(str(name), names)}")
    for key in sorted(set(context.params) - keys):
        raise ValueError(f"the variant has no learnable parameter {key!r}; it has {sorted(keys)}")


def _require_inputs(clause: Clause, context: Context) -> None:
    for name in sorted(clause.missing(context)):
        if name == DOCUMENT_IDS:
            need = "document boundaries: pass cu_seqlens= or data={'document_ids': ids}"
        elif name in clause.variant.params():
            need = f"its learnable parameter: use fz.Attention, or pass params={{{name!r}: tensor}}"
        else:
            need = f"data={{{name!r}: tensor}}"
        raise ValueError(f"{clause.variant} needs {need}")


def bind_mask(parts: Sequence[Clause | Traced], context: Context) -> Mask:
    context.validate()
    conditions = _expressions(parts, "mask", context)
    if any(part.kind == "moba" for part in parts):
        conditions.append(Q >= K)
    mask = all_of(conditions)
    context.require_offset("q" in mask.reads)
    return planned(context.localised(mask), context.shape)


def _expressions(parts: Sequence[Clause | Traced], kind: str, context: Context) -> list[Expr]:
    found = []
    for part in parts:
        if part.kind == kind:
            if isinstance(part, Clause):
                _require_inputs(part, context)
                part = part.traced(context)
            found.append(part.expr)
    return found


def bind(
    variant: Variant | None,
    parts: Sequence[Clause | Traced],
    context: Context,
    mask: Mask | None = None,
) -> Binding:
    """Trace what is not traced yet. `mask` is the planned mask, if the caller has it."""
    mask = mask or bind_mask(parts, context)
    score = SCORE
    for change in _expressions(parts, "score", context):
        score = substitute(change, {SCORE: score})
    score = with_detach_at_leaves(score)
    if "score" not in score.reads:
        score = SCORE * 0 + score  # kernels differentiate it by the score
    context.require_offset("q" in score.reads)
    score = checked_score(context.localised(score), mask.expr, context.shape)
    sinks = [context.localised(logit) for logit in _expressions(parts, "sinks", context)]
    moba = [
        Moba(*(int(part.variant.arguments[name]) for name in Moba._fields))
        for part in parts
        if isinstance(part, Clause) and isinstance(part.variant, Term) and part.kind == "moba"
    ]
    return Binding(
        variant,
        context,
        mask,
        None if score is SCORE else score,
        next(iter(sinks), None),
        next(iter(moba), None),
    )
