"""Several continuations of one text, in one row."""

import inspect
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import torch
from torch import Tensor

from flexattn_zoo.variants.algebra import Term, Variant, describe_non_variant
from flexattn_zoo.variants.annotations import BatchSize, PerPosition, PerToken
from flexattn_zoo.variants.catalog.arguments import Count, counts, integers, labels, row_of, whole
from flexattn_zoo.variants.catalog.basic import block_diffusion
from flexattn_zoo.variants.definition import Definition, entry
from flexattn_zoo.variants.registry import composite, in_catalog

_COUNTING = (
    *("sliding_window", "bidirectional_window", "dilated_window", "streaming_llm", "longformer"),
    *("chunked", "block_causal", "bigbird", "sparse_strided", "sparse_fixed", "forget_gate"),
    *("alibi", "t5_bias", "kerple_log", "kerple_power", "sandwich", "position_temperature"),
)


def subtree_ends(depth: Tensor) -> Tensor:
    """For each token of trees in depth-first order, the next one that lies no deeper."""
    flat, tokens = depth.flatten(), depth.shape[1]
    following = flat.roll(-1)
    closed = flat - following + 1  # how many subtrees end after each token
    last = torch.repeat_interleave(closed)
    levels = (
        torch.arange(len(flat), device=flat.device) + (following + closed - closed.cumsum(0))[last]
    )
    # On each level, subtrees end in the order in which they began.
    ends = last[levels.argsort(stable=True)] % tokens + 1
    return ends.scatter(0, flat.argsort(stable=True), ends).view(depth.shape)


class _Joining(Definition):
    """It takes a variant, as `documents` does, and its tensor only as data."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__(function, "mask")
        self.__signature__ = inspect.signature(self.__call__)

    def __call__(self, inner: Variant | None = None) -> Variant:  # type: ignore[override]
        if inner is not None and not isinstance(inner, Variant):
            raise TypeError(
                f"{self.name} takes a variant, but {describe_non_variant(inner)}. The tree is "
                "given as data=fz.pack_tree(sequences).data when attention runs"
            )
        return Term(self) if inner is None else Term(self) & inner


@composite("prefix_tree() & causal()")
@_Joining
def prefix_tree(
    b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, tree_position_ids: PerToken
) -> Tensor:
    """Sequences store their shared prefixes once, and each gets what it would get alone.

    `prefix_tree(inner)` is `prefix_tree() & inner`. All that is joined to it, which together must
    be causal, runs on every path of the tree: positions and running sums count along the path, and
    per-token data, which spans the row, is read at the path's tokens. `fz.pack_tree` makes the row
    and the data `tree_position_ids`: each token's position in its sequences, `[batch, tokens]`,
    with the trees in depth-first order.
    """
    end = subtree_ends(tree_position_ids)
    return (q < end[b, k]) & (k < end[b, q])


def in_tree(variant: Variant) -> Variant:
    return variant if variant.reads_tree else prefix_tree(variant)


@entry("mask", "shared_prefix()")
def shared_prefix(b: Tensor, h: Tensor, q: Tensor, k: Tensor, *, reply: PerToken) -> Tensor:
    """Several causal replies see one prompt, stored once, and do not see each other.

    `reply` is `[batch, tokens]`: 0 in the prompt, and 1, 2, ... in the replies after it. For
    several prompts, wrap it in `documents(...)`. Positions run on through the replies, so give
    RoPE position ids that restart after the prompt. Windows and distance biases count through
    the other replies too, and warn of it; with `prefix_tree` they equal separate runs.
    Source: attention-gym's shared-prefix mask.
    """
    reply = labels("shared_prefix's reply", reply)
    return (k <= q) & ((reply[b, k] == 0) | (reply[b, q] == reply[b, k]))


def _subtrees(parents: list[int]) -> tuple[list[int], list[int]]:
    """Depth-first numbers, and where each subtree's end. Slot 0 is the text before the tree."""
    sizes = [1] * (len(parents) + 1)
    for node, parent in reversed(list(enumerate(parents))):
        if not -1 <= parent < node:
            raise ValueError(
                f"speculative_tree: node {node} must have an earlier node or -1 as its parent, "
                f"got {parent}"
            )
        sizes[parent + 1] += sizes[node + 1]
    numbers, free = [0], [1]
    for node, parent in enumerate(parents):
        numbers.append(free[parent + 1])
        free[parent + 1] += sizes[node + 1]
        free.append(numbers[-1] + 1)
    return numbers, [number + size for number, size in zip(numbers, sizes, strict=True)]


def _trees(parents: Tensor) -> Tensor:
    """`[rows, 2, nodes + 1]`."""
    rows = parents[None] if parents.ndim == 1 else parents
    rows = whole("speculative_tree's parents", rows, 2, "[nodes] or [batch, nodes]")
    return torch.tensor([_subtrees(row) for row in rows.tolist()])


def _check_tree(parents: Any = None, **_: Any) -> None:
    if parents is not None:
        _trees(torch.as_tensor(parents))


@entry("mask", "speculative_tree([-1, 0, 0, 1, 1, 2, 2], 249)", _check_tree)
def speculative_tree(
    b: Tensor,
    h: Tensor,
    q: Tensor,
    k: Tensor,
    *,
    parents: Annotated[PerPosition, integers(-1)],
    start: Count,
    batch: BatchSize,
) -> Tensor:
    """Draft tokens see the causal text before them, their ancestors and themselves.

    Node i lies at position `start + i`, and `parents[i]` is an earlier node, or -1 for the text.
    Each row may have its own tree, `[batch, nodes]`, and its own `start`. Tokens after the tree
    continue its last node. To verify drafts against a KV cache, pass `q_offset=start`.
    Windows and distance biases count along the row, as beside `shared_prefix`.
    """
    numbers, ends = _trees(parents).unbind(1)
    row = row_of("speculative_tree's parents", ends, b, batch)
    last = torch.tensor(ends.shape[1] - 1)  # a tensor, so that trees of all sizes share a kernel
    before = counts("speculative_tree's start", start)[b] - 1
    query, key = ((i - before).clamp(min=0).clamp(max=last) for i in (q, k))
    number = numbers[row, query]
    return (k <= q) & (numbers[row, key] <= number) & (number < ends[row, key])


def _warn_of_distances(term: Term, other: Variant) -> None:
    counting = [t.name for t in other.terms() if t.name in _COUNTING and in_catalog(t.definition)]
    if counting:
        warnings.warn(
            f"beside {term.name}, {' and '.join(counting)} will count along the row, through other "
            "branches. To equal separate runs, use prefix_tree() and fz.pack_tree, or write it "
            "over `position: fz.PerToken`, with position[b, q] and position[b, k] for q and k",
            stacklevel=3,
        )


# Their rows hold several tokens for one position of the text.
BRANCHING = (shared_prefix, speculative_tree, block_diffusion)
for _entry in BRANCHING:
    _entry.when_joined = _warn_of_distances
