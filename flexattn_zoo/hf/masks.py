"""What transformers would have made a mask from, kept as a description."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from flexattn_zoo.sparse import Chosen
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.definition import from_flex


@dataclass(eq=False)
class ModelMask:
    """Made once per forward pass and kind of layer, and handed to those layers as their mask.

    Positions count slots of the whole sequence, of which a sliding cache has dropped the first.
    """

    first_key: int
    end: int  # just after the last query
    real: Tensor | None = None  # [batch, end]; False at padding
    position_ids: Tensor | None = None  # of the queries
    documents: Tensor | None = None  # as transformers finds them
    most_keys: int | None = None  # a static cache's empty slots included
    is_causal: bool = False
    behind: int | None = None  # how far from the query a key may lie
    ahead: int | None = None
    chunk: int | None = None
    has_global_layers: bool = False  # beside those with a window or chunks
    others: list[Variant] = field(default_factory=list)
    layer_inputs: dict[str, Any] = field(default_factory=dict)
    prepared: dict[Any, Any] = field(default_factory=dict)
    chosen: Chosen | None = None  # the running layer's keys, in a model with an indexer

    ndim = 4  # transformers asks, to tell a finished mask from a padding mask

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
            if not all(map(_adds_nothing, overlays)):
                raise ValueError(
                    "the model lets some tokens see more than its causal mask does (an image's "
                    "tokens, say), which the variant would undo. Give it text alone, or describe "
                    "those tokens in the variant and call its language model with inputs_embeds"
                )
            self.read(base)
        elif name == "remap_positions_for_packed_sequence":
            self.read(captured["mask_function"])  # documents(...) restarts positions as well
            self.position_ids = captured["position_ids"]
            if self.others:
                self.others = [from_flex(function)]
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
            self.others.append(from_flex(function))


def _origin(function: Callable[..., Any]) -> tuple[str | None, dict[str, Any]]:
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return None, {}
    return function.__qualname__.split(".")[0], dict(inspect.getclosurevars(function).nonlocals)


def _adds_nothing(overlay: Callable[..., Any]) -> bool:
    name, captured = _origin(overlay)
    return name == "blockwise_overlay" and bool((captured["block_sequence_ids"] < 0).all())


@torch.compiler.disable
def describe_mask(
    *,
    q_length: int,
    q_offset: int | Tensor,
    kv_length: int,
    kv_offset: int,
    mask_function: Callable[..., Any],
    attention_mask: Tensor | ModelMask | None,
    config: Any = None,
    **_: Any,
) -> ModelMask:
    """Our entry in transformers' `AttentionMaskInterface`."""
    if isinstance(attention_mask, ModelMask):
        return attention_mask  # for a static cache, `generate` has asked already
    mask = ModelMask(int(kv_offset), int(q_offset) + q_length, most_keys=int(kv_length))
    mask.has_global_layers = "full_attention" in (getattr(config, "layer_types", None) or ())
    if attention_mask is not None:
        if attention_mask.ndim != 2 or attention_mask.shape[1] < mask.end:
            raise ValueError(
                f"attention_mask must be [batch, {mask.end}], covering the cached tokens and the "
                f"new ones, got {list(attention_mask.shape)}"
            )
        real = attention_mask[:, : mask.end].to("cpu", torch.bool)
        mask.real = None if real.all() else real
    mask.read(mask_function)
    return mask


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


def note_inputs(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """A hook for decoder layers: Llama 4's and StableLM's keep some of these from attention."""
    names = ("position_ids", "cu_seq_lens_q", "flex_data")
    for mask in (*args, *kwargs.values()):
        if isinstance(mask, ModelMask):
            mask.layer_inputs = {n: kwargs[n] for n in names if kwargs.get(n) is not None}
