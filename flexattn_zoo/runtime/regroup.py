"""Sort tokens by the labels that a mask compares, attend, and restore their order."""

from __future__ import annotations

from torch import Tensor

from flexattn_zoo.backends.kernel import Grads, Kernel, Output, Prepare, Saved, Shape
from flexattn_zoo.backends.rows import inverse, take_rows
from flexattn_zoo.formula.tables import Slots, Table
from flexattn_zoo.planning.program import Program


class Regrouping(Kernel):
    def __init__(self, program: Program, shape: Shape, prepare: Prepare) -> None:
        groups = program.mask.regrouped
        assert groups is not None
        self.kernel = prepare(program.moved(groups.moves, groups.mask), shape)
        orders = groups.q_order, groups.k_order
        self.q_order, self.k_order = map(Table, orders)
        self.q_back, self.k_back = (Table(inverse(order)) for order in orders)
        self.tables = [*self.kernel.tables, self.q_order, self.k_order, self.q_back, self.k_back]

    def _sorted(
        self, q: Tensor, k: Tensor, v: Tensor, slots: Slots
    ) -> tuple[Tensor, Tensor, Tensor]:
        k, v = (take_rows(x, slots[self.k_order]) for x in (k, v))
        return take_rows(q, slots[self.q_order]), k, v

    def forward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots) -> Output:
        output = self.kernel.forward(*self._sorted(q, k, v, slots), slots)
        return output.map(lambda x: take_rows(x, slots[self.q_back]))

    def backward(self, q: Tensor, k: Tensor, v: Tensor, slots: Slots, saved: Saved) -> Grads:
        saved = saved.map(lambda x: take_rows(x, slots[self.q_order]))
        grads = self.kernel.backward(*self._sorted(q, k, v, slots), slots, saved)
        dk, dv = (take_rows(g, slots[self.k_back]) for g in (grads.k, grads.v))
        return Grads(take_rows(grads.q, slots[self.q_back]), dk, dv, grads.tables)
