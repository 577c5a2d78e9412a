"""What transformers would have made a mask from, kept as a description."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from flexattn_zoo.sparse import Chosen


@dataclass(eq=False)
class ModelMask:
    """Made once per forward pass and kind of layer, and shared by those layers.

    Positions count slots of the whole sequence, of which a sliding cache has dropped the first.
    """

    first_key: int
    end: int  # just after the last query
    padding: Tensor | None = None  # the 2-D attention mask, on its device
    position_ids: Tensor | None = None  # of the queries
    documents: Tensor | None = None  # as transformers finds them
    blocks: Tensor | None = None  # tokens with one id of 0 or more see each other, as an image's do
    most_keys: int | None = None  # a static cache's empty slots included
    is_causal: bool = False
    behind: int | None = None  # how far from the query a key may lie
    ahead: int | None = None
    chunk: int | None = None
    has_global_layers: bool = False  # beside those with a window or chunks
    limits_spare_blocks: bool = False
    others: list[Callable[..., Any]] = field(default_factory=list)
    cache: Any = None  # if it is a shrinking one
    prepared: dict[Any, Any] = field(default_factory=dict)
    chosen: Chosen | None = None  # the running layer's keys, in a model with an indexer

    @functools.cached_property
    def real(self) -> Tensor | None:
        """`[batch, end]` on the host, and False at padding. The first to ask waits for a GPU."""
        if self.padding is None:
            return None
        if self.padding.ndim != 2 or self.padding.shape[1] < self.end:
            raise ValueError(
                f"attention_mask must be [batch, {self.end}], covering the cached tokens and the "
                f"new ones, got {list(self.padding.shape)}"
            )
        real = self.padding[:, : self.end].to("cpu", torch.bool)
        return None if real.all() else real

    @functools.cached_property
    def block_ids(self) -> Tensor | None:
        """`[batch, end]` on the host, if any token lies in a block."""
        if self.blocks is None:
            return None
        ids = self.blocks[:, : self.end].cpu()
        return ids if (ids >= 0).any() else None

    @property
    def reach(self) -> int | None:
        """How many keys up to a query's own the model lets it see at most, if that hides any."""
        keys = self.chunk if self.behind is None else self.behind + 1
        return keys if keys is not None and keys < self.end else None

    def read(self, function: Callable[..., Any]) -> None:
        """Take apart a function that `transformers.masking_utils` put together."""
        name, captured = _origin(function)
        if name == "and_masks":
            for member in captured["mask_functions"]:
                self.read(member)
        elif name == "or_masks":
            base, *overlays = captured["mask_functions"]
            self.read(base)
            for overlay in overlays:
                name, captured = _origin(overlay)
                if name != "blockwise_overlay" or self.blocks is not None:
                    raise ValueError(
                        "the model lets some tokens see more than its causal mask does, in a way "
                        "that the variant would undo. Give it text alone, or describe those tokens "
                        "in the variant and call its language model with inputs_embeds"
                    )
                self.blocks = captured["block_sequence_ids"]
                self.limits_spare_blocks = self.behind is not None or self.chunk is not None
        elif name == "remap_positions_for_packed_sequence":
            self.read(captured["mask_function"])  # documents(...) restarts positions as well
            self.position_ids = captured["position_ids"]
            if self.others:
                self.others = [function]
        elif name == "causal_mask_function":
            self.is_causal = True
        elif name == "sliding_window_overlay":
            self.behind = captured["sliding_window"] - 1
        elif name == "sliding_window_bidirectional_overlay":
            self.behind = self.ahead = captured["sliding_window"]
        elif name == "chunked_overlay":
            self.chunk = captured["chunk_size"]
        elif name == "packed_sequence_mask_function":
            self.documents = captured["packed_sequence_mask"]
        elif name != "bidirectional_mask_function":
            self.others.append(function)


def _origin(function: Callable[..., Any]) -> tuple[str | None, dict[str, Any]]:
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return None, {}
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    captured = dict(zip(function.__code__.co_freevars, cells, strict=True))
    return function.__code__.co_qualname.split(".")[0], captured


def describe_counts(counts: Any, q_length: int) -> ModelMask:
    """Layers with an indexer get no mask, but the running count of real tokens.

    It ends at the last query and starts with minus the number of a static cache's empty slots.
    One dimension means a packed row, whose `cu_seq_lens_q` the layers get too.
    """
    if not isinstance(counts, Tensor) or counts.ndim > 2:
        raise TypeError("with an indexer, attention_mask must be a 2-D padding mask")
    if not hasattr(counts, "flex_mask"):  # one wait serves all the layers
        mask = ModelMask(0, q_length, is_causal=True)
        if counts.ndim == 2:
            on_host, mask.most_keys = counts.cpu(), counts.shape[1] - 1
            mask.end = mask.most_keys + int(on_host[0, 0])
            real = on_host.diff()[:, -mask.end :] > 0
            mask.real = None if real.all() else real
        vars(counts)["flex_mask"] = mask
    return vars(counts)["flex_mask"]
