"""Several documents in one row."""

from flexattn_zoo.variants.algebra import Documents, Variant, describe_non_variant
from flexattn_zoo.variants.registry import composite


@composite("documents(causal())")
def documents(inner: Variant | None = None) -> Variant:
    """Run `inner` on each document alone: positions restart, and no document sees another.

    Boundaries come from `cu_seqlens=`, or from `data={"document_ids": ids}`, `[batch, tokens]`,
    where each document is one run of equal ids and a negative id is padding.
    """
    if inner is not None and not isinstance(inner, Variant):
        raise TypeError(
            f"documents takes a variant, but {describe_non_variant(inner)}. Boundaries are given "
            "as cu_seqlens= or data={'document_ids': ids} when attention runs"
        )
    return Documents(inner)
