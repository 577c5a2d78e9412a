"""A length and data to show a variant with, when nobody has given any."""

from __future__ import annotations

import math
from collections.abc import Collection

from torch import Tensor

from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.annotations import PAIR
from flexattn_zoo.variants.catalog.examples import sample

SHORTEST, LONGEST = 256, 1 << 18
LONGEST_WITH_PAIRS = 2048


def telling_length(variant: Variant) -> int:
    """The length that its arguments fix, or one that shows them: a window looks causal in less."""
    length = SHORTEST
    for term in variant.terms():
        for name, value in term.arguments.items():
            layout = term.definition.parameters[name].layout
            if isinstance(value, Tensor) and layout is not None and "token" in layout.axes:
                length_of = value.shape[-1] if layout is PAIR else value.shape[:2][-1]
                if length_of > 1:
                    return length_of
            elif name == "canvas" and isinstance(value, tuple | int):
                size = math.prod(value) if isinstance(value, tuple) else value
                if size > 0:
                    return size + term.arguments.get("text", 0)
                length = max(length, -16 * size)
            elif type(value) is int and name != "seed":
                length = max(length, 4 * value)
    return min(length, LONGEST)


def missing_data(
    variant: Variant, given: Collection[str], tokens: int, batch: int, heads: int
) -> dict[str, Tensor]:
    """The catalog's samples of the data that the variant reads and `given` lacks."""
    for term in variant.terms():
        for name in set(term.unbound) - set(given):
            if term.definition.parameters[name].layout is PAIR and tokens > LONGEST_WITH_PAIRS:
                raise ValueError(
                    f"there is no sample of {name!r} for {tokens:,} x {tokens:,} pairs"
                )
    missing = sorted(variant.data_names() - set(given))
    return {name: sample(name, tokens, batch, heads) for name in missing}
