"""Hand each primitive its share of a method's variant and keywords."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from flexattn_zoo.planning.clauses import clauses
from flexattn_zoo.sparse.loss import indexer_loss
from flexattn_zoo.sparse.selection import Ranked, top_k
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, Documents, Variant
from flexattn_zoo.variants.catalog import causal, full
from flexattn_zoo.variants.definition import Definition
from flexattn_zoo.variants.text import as_variant

CAUSAL = causal()

# Not registered, so that these names stay free for users.
mask: Callable[..., Definition] = functools.partial(Definition, kind="mask")
score: Callable[..., Definition] = functools.partial(Definition, kind="score")


def only(variant: Variant | str, *kinds: str) -> Variant:
    """Its masks, its score changes or both."""
    found = (c for c in clauses(as_variant(variant)) if c.kind in kinds)
    parts = [Documents(c.variant) if c.packed else c.variant for c in found]
    return functools.reduce(operator.and_, parts) if parts else full()


def restarting(variant: Variant, mask: Variant) -> Variant:
    """`variant & mask`, where the mask counts from each document's start."""
    return variant & (Documents(mask) if variant.reads_documents else mask)


def reading(variant: Variant, where: dict[str, Any], **data: Tensor) -> dict[str, Any]:
    """`where` with just the data and the parameters that this variant reads, and more data."""
    names, keys = variant.data_names() | {DOCUMENT_IDS}, variant.params()
    data |= {name: x for name, x in (where.get("data") or {}).items() if name in names}
    params = {key: x for key, x in (where.get("params") or {}).items() if key in keys}
    return where | {"data": data, "params": params}


def by_indexer(
    q: Tensor,
    k: Any,
    ranking: Variant,
    count: int,
    where: dict[str, Any],
    data: dict[str, Tensor] | None = None,
    **options: Any,
) -> Ranked:
    """`top_k` for an indexer, whose heads are its own."""
    own = {"head_offset": 0, "num_heads": None, "head_group": None}
    chosen = top_k(q, k, ranking, count, **options, **reading(ranking, where, **data or {}) | own)
    if "h" in chosen.mask.expr.reads:
        raise ValueError(
            f"an indexer's heads are not attention's, so its mask cannot differ by head: {ranking}"
        )
    return chosen


def loss_of(
    kind: str | None, q: Tensor, k: Any, lse: Tensor, *args: Any, **keywords: Any
) -> Tensor:
    if kind not in ("sparse", "dense", None):
        raise ValueError(f"loss must be 'sparse', 'dense' or None, got {kind!r}")
    if kind is None:
        return lse.new_zeros(())
    return indexer_loss(q, k, lse, *args, dense=kind == "dense", **keywords)
