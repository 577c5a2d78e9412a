"""Each catalog entry's example, with sample data at any length."""

from collections.abc import Callable

import torch
from torch import Tensor

from flexattn_zoo.variants import catalog, registry
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.text import parse

# The examples that name a position. At 256 tokens each equals the entry's own.
_SCALED: dict[str, Callable[[int], str]] = {
    "prefix_lm": lambda n: f"prefix_lm({n * 3 // 8})",
    "padding": lambda n: f"causal() & padding({-(-n * 25 // 32)})",
    "speculative_tree": lambda n: f"speculative_tree([-1, 0, 0, 1, 1, 2, 2], {max(n - 7, 0)})",
    "flamingo": lambda n: f"flamingo({-(-n // 4)})",
    "block_lists": lambda n: f"block_lists({-(-n // 4)}, [[0, -1], [0, 1], [0, 2], [1, 3]])",
}


def example_or(text: str, tokens: int) -> str:
    """A catalog entry's bare name stands for its example, fitted to `tokens`."""
    if text not in catalog.__all__:
        return text
    return _SCALED[text](tokens) if text in _SCALED else registry.find(text).example


def example(
    name: str, tokens: int = 256, batch: int = 1, heads: int = 4, seed: int = 0
) -> tuple[Variant, dict[str, Tensor]]:
    """The example of the entry `name`, fitted to `tokens`, and the data that it reads.

    Learnable parameters are not included; `variant.params()` declares them.
    """
    registry.find(name)  # it suggests a name for a mistyped one
    if name not in catalog.__all__:
        raise ValueError(f"{name!r} is not in the catalog, so it has no example")
    variant = parse(example_or(name, tokens))
    return variant, {n: sample(n, tokens, batch, heads, seed) for n in sorted(variant.data_names())}


def sample(name: str, tokens: int, batch: int = 1, heads: int = 4, seed: int = 0) -> Tensor:
    """Plausible values for the catalog's data called `name`."""
    generator = torch.Generator().manual_seed(seed)
    position = torch.arange(tokens)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    def runs(count: int) -> Tensor:
        """0, 1, ... in `count` runs of uneven length."""
        cuts = (torch.arange(1, count) + 0.8 * uniform(batch, count - 1) - 0.4) * tokens / count
        return (position[:, None] >= cuts[:, None].ceil()).sum(2)

    match name:
        case "document_ids" | "reply" | "latest_image":
            return runs(4)
        case "tree_position_ids":  # a trunk with two branches, of which the second forks again
            run = runs(5)
            starts = torch.stack([(run < n).sum(1) for n in range(5)], 1)
            inside = position - starts.gather(1, run)
            trunk, limb = starts[:, 1:2], starts[:, 3:4] - starts[:, 2:3]
            return inside + trunk * (run > 0) + limb * (run > 2)
        case "image":
            run = runs(5)
            return torch.where(run % 2 == 1, run // 2, -1)
        case "is_global":
            return (position < 2) | (uniform(batch, tokens) < 2 / max(tokens, 64))
        case "expert":
            return (8 * uniform(batch, tokens)).long()
        case "selected":
            return uniform(batch, tokens) < 0.25
        case "log_forget":
            return torch.nn.functional.logsigmoid(1 + 4 * uniform(batch, tokens, heads))
        case "allowed":
            return (uniform(batch, 1, tokens, tokens) < 0.5) | (position[:, None] == position)
        case "values":
            return uniform(1, heads, tokens, tokens).sub_(0.5).mul_(4)
        case "hops":  # the nodes of a grid, 16 wide
            row, column = position.int() // 16, position.int() % 16
            steps = (row[:, None] - row).abs() + (column[:, None] - column).abs()
            return steps.repeat(batch, 1, 1)
    raise ValueError(f"there is no sample of the data {name!r}")
