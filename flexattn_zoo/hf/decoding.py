"""A few new queries on the keys that a shrinking cache holds, with no plan and no compile.

The variant is traced once. Each step finds its mask on the host, once for all layers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from flexattn_zoo.backends.kernel import compute_dtype
from flexattn_zoo.formula.evaluate import Formula, run
from flexattn_zoo.formula.expr import SCORE, Expr, with_dtype
from flexattn_zoo.formula.tables import Slots, Table, sent, upload
from flexattn_zoo.hf.runs import Release
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.expiry import Expiry, of_one_document, outlasts_its_length
from flexattn_zoo.planning.identity import identity
from flexattn_zoo.planning.program import Program, bind
from flexattn_zoo.planning.regions import CPU
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.registry import in_catalog

MOST_QUERIES = 32  # more are worth a plan


class Rows:
    """Each slot's position in its row. `real` covers the first slots; no later one is padding."""

    def __init__(self, real: Tensor | None = None) -> None:
        self.real = np.ones((1, 1), bool) if real is None else pad(real, (0, 1), value=True).numpy()
        self.before = self.real.cumsum(1) - self.real

    def at(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`[batch or 1, slots]` positions, and whether each is a real token's."""
        if self is UNPADDED:
            return slots[None], self.real
        known = np.minimum(slots, self.real.shape[1] - 1)
        return self.before[:, known] + (slots - known), self.real[:, known]


UNPADDED = Rows()


@dataclass(eq=False)
class Memory:
    """What a cache remembers from one forward pass to the next."""

    end: int = 0  # of the pass that is running
    rules: dict[Hashable, Rule] = field(default_factory=dict)
    proofs: dict[int, tuple[Rule, Rows]] = field(default_factory=dict)  # by which each layer drops

    def forget_what_may_change(self) -> None:
        self.rules = {key: rule for key, rule in self.rules.items() if rule.is_constant}

    def __reduce__(self) -> tuple[Any, ...]:
        return Memory, ()


class Rule:
    """A variant traced for positions up to some bound, which doubles when it is reached."""

    def __init__(self, variant: Variant, like: Context) -> None:
        self.expiry = Expiry(variant, like.batch, like.num_heads)
        self.clauses = of_one_document(variant)
        self.is_constant = identity(variant) is not None and all(
            in_catalog(term.definition) for term in variant.terms()
        )
        params = {name: x.detach().clone().requires_grad_() for name, x in like.params.items()}
        self.params = {name: Table(x, live=True) for name, x in params.items()}
        inputs = {id(table.value): table for table in self.params.values()}
        self.context = replace(like, q_len=0, params=params, inputs=inputs)
        self.program: Program | None = None

    def reaches(self, end: int) -> bool:
        """Whether `program` holds for so many tokens."""
        if end > self.context.q_len:
            size = max(1024, 1 << end.bit_length())
            self.context, self.program = replace(self.context, q_len=size, kv_len=size), None
            learns_mask = any(c.kind == "mask" and c.variant.params() for c in self.clauses)
            if all(map(outlasts_its_length, self.clauses)) and not learns_mask:
                # A table of positions may be shorter than the bound; a plan takes the true length.
                with contextlib.suppress(IndexError, ValueError):
                    self._take(bind(self.clauses, self.context))
        return self.program is not None

    def _take(self, program: Program) -> None:
        context, score = self.context, program.score
        self.program = program if program.is_reusable else None
        self.mask = Formula(program.mask.expr)
        self.mask_tables = self.mask.tensors(CPU)
        dtype = compute_dtype(context.dtype)
        self.score = score and Formula(with_dtype(score, torch.float64, dtype))
        # Then one bias serves all the layers, and torch's fused kernel takes it.
        self.is_fused = not program.slots and not program.sinks and _adds(score or SCORE)
        self.indices = {
            "b": torch.arange(context.batch, device=CPU).view(-1, 1, 1, 1),
            "h": torch.arange(context.heads, device=CPU).view(1, -1, 1, 1),
        }


class Held:
    """Some slots of the sequence: `[batch or 1, slots]` positions, and when each key expires."""

    def __init__(self, rule: Rule, rows: Rows, slots: np.ndarray) -> None:
        self.rows, self.slots = rows, slots
        self.positions, self.real = rows.at(slots)
        self.expiry = rule.expiry[self.positions]
        if rows is not UNPADDED:
            self.expiry *= self.real

    def alive(self, since: int) -> np.ndarray:
        """Which of them a query from slot `since` on may see, in each row."""
        return self.expiry > (
            since if self.rows is UNPADDED else self.rows.at(np.array([since]))[0]
        )

    def release(self, since: int, end: int) -> Release | None:
        alive: Any = self.alive(since).any(0)
        if since < end:
            alive |= self.slots >= since
        return None if alive.all() else Release(self.slots, alive, since, end)


def _adds(score: Expr) -> bool:
    """Whether it is the score plus something that does not depend on it."""
    if score.op not in ("add", "sub"):
        return score is SCORE
    own, other = (
        score.args[::-1] if score.op == "add" and "score" in score.args[1].reads else score.args
    )
    return "score" not in other.reads and _adds(own)


class Decoding:
    """One step's mask over the held keys, and the attention of each layer that shares it."""

    def __init__(self, rule: Rule, held: Held, query: Tensor) -> None:
        self.rule, q_len, device, slots = rule, query.shape[2], query.device, held.slots
        is_known = q_len == 1 and rule.expiry.is_exact
        if rule.score or not is_known:
            keys = torch.from_numpy(held.positions[:, None, None])
            indices = rule.indices | {"q": keys[..., -q_len:].mT, "k": keys}
        if is_known:
            visible = held.alive(slots[-1])[:, None, None]
        else:
            visible = run(rule.mask.steps, rule.mask_tables, indices).numpy()
        if held.rows is not UNPADDED:
            visible = visible & held.real[:, None, None] & held.real[:, None, -q_len:, None]
        self.sees_future = q_len > 1 and (visible & (slots > slots[-q_len:, None])).any()
        self.hidden = self.empty = self.bias = None
        if not visible.all():
            hidden = ~visible | np.zeros((1, 1, 1, len(slots)), bool)
            self.hidden = sent(torch.from_numpy(hidden), device)
            if (empty := hidden.all(3, keepdims=True)).any():
                self.empty = sent(torch.from_numpy(empty), device)
        if rule.score:
            tables = {name: Table(x.contiguous()) for name, x in indices.items()}
            upload([*tables.values(), *rule.score.inputs], device)
            self.indices = {name: table.at(device) for name, table in tables.items()}
        if rule.is_fused and (rule.score or self.hidden is not None):
            zero = query.new_zeros((), dtype=compute_dtype(query.dtype))
            bias = self._changed(zero, Slots(device))
            if rule.score:  # near 0 for the keys that matter, so that rounding spares those
                bias = bias - bias.amax(-1, keepdim=True).nan_to_num(neginf=0)
            self.bias = bias.to(query.dtype).expand(*query.shape[:3], len(slots))

    def _changed(self, scores: Tensor, slots: Slots) -> Tensor:
        if formula := self.rule.score:
            tables = [slots[table] for table in formula.inputs]
            scores = run(formula.steps, tables, self.indices | {"score": scores})
        return scores if self.hidden is None else torch.where(self.hidden, -torch.inf, scores)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, params: Mapping[str, Tensor], scale: float | None
    ) -> Tensor:
        """`[batch, tokens, heads, dim]`. The heads that share a key head become its queries."""
        (batch, heads, q_len, dim), rule = q.shape, self.rule
        grouped = batch, k.shape[1], -1
        q = q.reshape(*grouped, dim)
        if rule.is_fused:
            bias = None if self.bias is None else self.bias.reshape(*grouped, k.shape[2])
            out = scaled_dot_product_attention(q, k, v, bias, scale=scale)
        else:
            assert rule.program is not None
            slots = Slots(q.device, {rule.params[name]: x for name, x in params.items()})
            scores = (q @ k.mT).view(batch, heads, q_len, -1).to(compute_dtype(q.dtype))
            scores = self._changed(scores * (dim**-0.5 if scale is None else scale), slots)
            if rule.program.sinks:
                sinks = slots[rule.program.sinks].to(scores).view(-1, 1, 1)
                scores = torch.cat([scores, sinks.expand(batch, heads, q_len, 1)], 3)
            empty = scores.amax(3, keepdim=True) == -torch.inf
            weights = scores.softmax(3)[..., : k.shape[2]].masked_fill(empty, 0)
            out = weights.to(v.dtype).reshape(*grouped, k.shape[2]) @ v
        if q_len == 1 and self.empty is None:
            return out.reshape(batch, 1, heads, -1).contiguous()
        out = out.reshape(batch, heads, q_len, -1)
        out = out if self.empty is None else out.masked_fill(self.empty, 0)
        return out.transpose(1, 2).contiguous()
