"""The baseline of the `routed` suite."""

from torch import Tensor

import flexattn_zoo as fz


@fz.mask
def same_expert_unsorted(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, expert: Tensor) -> Tensor:
    """`same_expert` as a difference, which the planner does not take for labels to sort by."""
    return expert[b, q] - expert[b, k] == 0
