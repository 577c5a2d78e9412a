"""Each token's log-probability under its parent's logits, which may be spread over ranks."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from flexattn_zoo.formula.tables import Table, upload
from flexattn_zoo.parallel.collectives import Ranks

# Logits that are widened at a time: for a CPU's cache, and for few launches on a GPU.
AT_ONCE = {True: 1 << 19, False: 1 << 26}


def token_log_probs(
    logits: Tensor,
    ids: np.ndarray,
    parents: np.ndarray,
    own: np.ndarray,
    wanted: np.ndarray,
    cp: Ranks,
    tp: Ranks,
) -> Tensor:
    """Of the tokens `wanted`. `logits` has a row for each of the tokens `own`; -1 is padding."""
    row_of = np.full(max(len(ids), own.max()) + 2, -1)
    row_of[own[own >= 0]] = np.flatnonzero(own >= 0)
    rows, columns = row_of[parents], ids - tp.rank * logits.shape[1]
    children = np.flatnonzero(rows >= 0)
    held = np.flatnonzero((rows >= 0) & (columns >= 0) & (columns < logits.shape[1]))
    indices = wanted, children, rows[children], held, rows[held], columns[held]
    upload(tables := [Table(torch.from_numpy(x)) for x in indices], logits.device)
    order, *at = (table.at(logits.device) for table in tables)
    # A shared token has one log-probability, whichever sequence asks.
    return _LogProbs.apply(logits, len(ids), cp, tp, *at).index_select(0, order)


def _strips(logits: Tensor) -> list[slice]:
    step = max(AT_ONCE[logits.is_cpu] // logits.shape[1], 1)
    return [slice(first, first + step) for first in range(0, len(logits), step)]


class _LogProbs(torch.autograd.Function):
    """Autograd alone would hold three more tensors as large as the logits, in float32.

    This rank has the parents of `children`, and of those the very logit of the `held` ones. All
    ranks bring the same gradient, so backward needs no communication.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, count: int, cp: Ranks, tp: Ranks, *at: Tensor) -> Tensor:
        _, _, held, rows, columns = at
        dtype = torch.promote_types(logits.dtype, torch.float32)
        lse = torch.cat([logits[strip].to(dtype).logsumexp(1) for strip in _strips(logits)])
        lse = tp.all_gather(lse[None]).logsumexp(0)
        picked = logits[rows, columns] - lse[rows]
        found = lse.new_zeros(count).index_copy_(0, held, picked)
        for ranks in (tp, cp):
            if ranks.size > 1:
                dist.all_reduce(found, group=ranks.group)
        ctx.save_for_backward(logits, lse, picked, *at)
        return found

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, lse, picked, children, parents, held, rows, columns = ctx.saved_tensors
        grad_lse = torch.zeros_like(lse).index_add_(0, parents, -grad[children])
        found = torch.empty_like(logits)
        for strip in _strips(logits):
            weights = (logits[strip] - lse[strip, None]).exp_()
            torch.mul(weights, grad_lse[strip, None], out=found[strip])
        # Summed before rounding: for a likely token the two parts all but cancel.
        found[rows, columns] = (grad[held] + grad_lse[rows] * picked.exp()).to(found.dtype)
        return found, *[None] * 8
