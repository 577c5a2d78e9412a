"""A variant as formulas for one kind of call: what backends prepare their kernels from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from flexattn_zoo.formula.evaluate import Formula, run
from flexattn_zoo.formula.expr import (
    SCORE,
    Expr,
    H,
    K,
    Q,
    all_of,
    conjuncts,
    substitute,
    tables_of,
    with_detach_at_leaves,
    with_scalars_as_lookups,
)
from flexattn_zoo.formula.tables import Recipe, Table
from flexattn_zoo.planning.clauses import Clause, Traced, clauses
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.derived import Source
from flexattn_zoo.planning.lists import Lists
from flexattn_zoo.planning.lookups import checked_score
from flexattn_zoo.planning.mask import Mask, planned
from flexattn_zoo.planning.paths import CAUSAL, Paths
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, TREE_POSITIONS, Documents, Term, Variant
from flexattn_zoo.variants.catalog.branches import prefix_tree
from flexattn_zoo.variants.registry import suggestion


@dataclass(frozen=True, eq=False)
class Program(Source):
    """Its formulas take the indices of the call's own tensors; offsets are inside them."""

    mask: Mask  # with lists, every key that could be on them
    score: Expr | None = None
    sinks: Table | None = None  # one logit for each of the call's heads
    lists: Lists | None = None
    keep: Expr | None = None  # the pairs that dropout keeps
    seed: Table | None = None  # of that draw
    unseen: tuple[Expr | None, ...] = (None, None)  # of the whole mask, if the kernel must be told
    learned: frozenset[Table] = frozenset()  # those of `slots` that need gradients
    is_scattered: bool = False  # its tokens are a rank's share of the sequence
    is_reusable: bool = True  # nothing in it was worked out from the values of live tables

    @property
    def slots(self) -> list[Table]:
        """The live tables that the score and the sinks read."""
        tables = [n.static for n in tables_of(self.score or SCORE)] + [self.sinks]
        return list(dict.fromkeys(t for t in tables if t is not None and t.live))

    @property
    def needs_lse(self) -> bool:
        """Whether it has a part that most kernels get by way of their log-sum-exp."""
        return bool(self.sinks or self.lists or self.keep or self.is_scattered)

    def moved(self, moves: Mapping[Expr, Expr], mask: Mask) -> Program:
        """The same attention on other tokens; `moves` maps their indices to the present ones."""
        formulas = self.score, self.keep, *self.unseen
        score, keep, *unseen = (e and substitute(e, moves) for e in formulas)
        return replace(self, mask=mask, score=score, keep=keep, unseen=tuple(unseen))


def split(variant: Variant) -> list[Clause]:
    """The variant's clauses, if they can be combined."""
    found = list(clauses(variant))
    if variant.reads_tree:
        found = _in_tree(variant, found)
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


def _in_tree(variant: Variant, found: list[Clause]) -> list[Clause]:
    if prefix_tree() not in (clause.variant for clause in found):
        raise ValueError(
            f"{variant} reads {TREE_POSITIONS}, which decides how all its terms count. Join "
            "prefix_tree() to the whole of it with `&`, outside any `|` or `~`"
        )
    if any(clause.kind == "moba" for clause in found):
        raise ValueError(
            "moba cannot run in a prefix tree: a block that holds a fork has another mean key on "
            "each branch. Pack the sequences with documents(...) instead"
        )
    return [replace(clause, in_tree=True) for clause in found]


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


def bind_mask(parts: Sequence[Clause | Traced], context: Context, is_complete: bool = True) -> Mask:
    context.validate()
    conditions = _expressions(parts, "mask", context)
    if any(part.kind == "moba" for part in parts):
        conditions.append(Q >= K)
    mask = all_of(conditions)
    context.require_offset("q" in mask.reads)
    if context.paths is not None and CAUSAL not in conjuncts(mask):
        if is_complete:
            _require_causal(mask, context.paths, context)
        mask &= CAUSAL
    return planned(context.localised(mask), context.shape)


def _require_causal(mask: Expr, paths: Paths, context: Context) -> None:
    later = mask & (Q < K) & paths.before_end(K, Q)
    if planned(context.localised(later), context.shape).tiles.count:
        raise ValueError(
            "in a prefix tree the variant must be causal, since what follows a token differs "
            "between branches, and this one shows later keys. Join it with causal(), or pack the "
            "sequences with documents(...)"
        )


def _expressions(parts: Sequence[Clause | Traced], kind: str, context: Context) -> list[Expr]:
    found = []
    for part in parts:
        if part.kind == kind:
            if isinstance(part, Clause):
                _require_inputs(part, context)
                part = part.traced(context)
            found.append(part.for_dtype(context.dtype))
    return found


def bind(parts: Sequence[Clause | Traced], context: Context, mask: Mask | None = None) -> Program:
    """Trace what is not traced yet. `mask` is the planned mask, if the caller has it."""
    mask = mask or bind_mask(parts, context)
    score = SCORE
    for score_mod in _expressions(parts, "score", context):
        score = substitute(score_mod, {SCORE: score})
    score = with_detach_at_leaves(score)
    if "score" not in score.reads:
        score = SCORE * 0 + score  # kernels differentiate it by the score
    context.require_offset("q" in score.reads)
    score, is_reusable = checked_score(context.localised(score), mask.expr, context.shape)
    score = with_scalars_as_lookups(score, live_only=True)  # gradients are summed per lookup
    program = Program(mask, None if score is SCORE else score, is_reusable=is_reusable)
    for logit in _expressions(parts, "sinks", context):
        program = replace(program, sinks=_per_head(context.localised(logit), context.heads))
    for part in parts:
        if isinstance(part, Clause) and isinstance(part.variant, Term) and part.kind == "moba":
            sizes = (int(part.variant.arguments[name]) for name in ("block_size", "top_k"))
            program = replace(program, lists=Lists.of_moba(context, *sizes))
    return program


def _per_head(logit: Expr, heads: int) -> Table:
    logit = logit.args[0] if logit.op == "cast" and logit.args[0].dtype.is_floating_point else logit
    source = logit.args[0].static if logit.op == "lookup" and logit.args[1:] == (H,) else None
    if source and source.live and len(source.value) == heads:
        return source
    formula = Formula(logit)

    def values(h: Tensor, *tables: Tensor) -> Tensor:
        return run(formula.steps, tables, {"h": h}).expand(heads)

    recipe = Recipe(values, [Table(torch.arange(heads, device="cpu")), *formula.inputs])
    return Table.slot([heads], logit.dtype, recipe)
