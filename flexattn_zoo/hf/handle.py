"""What the layers get as their mask: a ticket for its description.

To torch.compile that is one more tensor, so new padding or documents need no new graph. FSDP, which
rebuilds any dataclass among a layer's inputs, hands it on as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from flexattn_zoo.hf.decoding import Memory
from flexattn_zoo.hf.masks import ModelMask
from flexattn_zoo.planning import tickets

INPUTS = ("position_ids", "cu_seq_lens_q", "flex_data")

_TENSORS = ("padding", "position_ids", "documents", "blocks")
_SIZES = ("first_key", "end", "most_keys", "behind", "ahead", "chunk")
_FLAGS = ("is_causal", "has_global_layers", "limits_spare_blocks")
_ZERO = torch.zeros((), dtype=torch.int64, device="cpu")  # an operator without inputs is folded


class Handle:
    ndim = 4  # transformers asks, to tell a finished mask from a padding mask

    def __init__(self, ticket: Tensor, padding: Tensor | None) -> None:
        self.ticket, self.padding = ticket, padding
        self.inputs: dict[str, Any] = {}

    @functools.cached_property
    def mask(self) -> ModelMask:
        return tickets.redeem(self.ticket)


def describe_mask(
    *,
    q_length: int,
    q_offset: int | Tensor,
    kv_length: int,
    kv_offset: int,
    mask_function: Callable[..., Any],
    attention_mask: Tensor | Handle | None,
    config: Any = None,
    **_: Any,
) -> Handle:
    """Our entry in transformers' `AttentionMaskInterface`."""
    if isinstance(attention_mask, Handle):
        return attention_mask  # for a static cache, `generate` has asked already
    later, known = (q_offset, 0) if isinstance(q_offset, Tensor) else (None, q_offset)
    mask = ModelMask(kv_offset, known + q_length, attention_mask, most_keys=kv_length)
    mask.has_global_layers = "full_attention" in (getattr(config, "layer_types", None) or ())
    mask.read(mask_function)
    if not torch.compiler.is_compiling() or mask.others:
        return Handle(_issued(mask, later), attention_mask)
    values = [getattr(mask, name) for name in (*_SIZES, *_FLAGS)]
    numbers = [-1 if x is None else x + 0 for x in values]
    tensors = [getattr(mask, name) for name in _TENSORS]
    return Handle(_described(_ZERO if later is None else later, tensors, numbers), attention_mask)


@torch.compiler.disable(reason="the model's mask has a part that only a function describes")
def _issued(mask: ModelMask, offset: Tensor | None) -> Tensor:
    mask.first_key = int(mask.first_key)
    mask.end += 0 if offset is None else int(offset)
    return tickets.issue(mask)


@torch.library.custom_op(
    "flexattn_zoo::describe_mask", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def _described(offset: Tensor, tensors: list[Tensor | None], numbers: list[int]) -> Tensor:
    fields: dict[str, Any] = {
        n: None if x < 0 else x for n, x in zip(_SIZES, numbers, strict=False)
    }
    fields |= dict(zip(_FLAGS, map(bool, numbers[len(_SIZES) :]), strict=True))
    # The compiler goes on to reuse its inputs' memory.
    fields |= {n: x.clone() for n, x in zip(_TENSORS, tensors, strict=True) if x is not None}
    return _issued(ModelMask(**fields), offset)


@_described.register_fake
def _(offset: Tensor, tensors: list[Tensor | None], numbers: list[int]) -> Tensor:
    return torch.empty(1, dtype=torch.int64, device="cpu")


def note_inputs(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """A hook for decoder layers: Llama 4's and StableLM's keep some of these from attention."""
    inputs = {name: kwargs[name] for name in INPUTS if kwargs.get(name) is not None}
    if not torch.compiler.is_compiling():
        for x in (given := (*args, *kwargs.values())):
            if type(x) is Handle:
                x.inputs = inputs
                _note_cache(x.mask, given)
        return None

    def noted(x: Any) -> Any:
        """A compiled checkpoint may change nothing outside itself."""
        if isinstance(x, Handle):
            x = Handle(x.ticket, x.padding)
            x.inputs = inputs
        return x

    return tuple([noted(x) for x in args]), {name: noted(x) for name, x in kwargs.items()}


def _note_cache(mask: ModelMask, given: tuple[Any, ...]) -> None:
    if mask.cache is None and mask.is_causal:
        for x in given:
            x = getattr(x, "self_attention_cache", x)
            if isinstance(getattr(x, "memory", None), Memory):
                mask.cache, x.memory.end = x, mask.end


def note_decoded(host: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A hook for cross-attention, whose mask does not say where its queries lie."""
    if not hasattr(host, "flex_attention"):
        return None
    caches = [x for x in (*args, *kwargs.values()) if hasattr(x, "self_attention_cache")]
    return args, kwargs | {
        "flex_decoded": caches[0].get_seq_length(host.layer_idx) if caches else 0
    }
