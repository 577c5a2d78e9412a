"""A KV cache that lets go of the keys that no later query can see."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from flexattn_zoo.hf.decoding import Memory
from flexattn_zoo.hf.runs import Release, Runs


class ShrinkingLayer(DynamicLayer):
    """Attention tells it what to release. Until then it is a `DynamicLayer`."""

    keys: Tensor
    values: Tensor

    def __init__(self, is_sliding: bool = False) -> None:
        super().__init__()
        self.is_sliding, self.record_past = is_sliding, False
        self._start()

    def _start(self) -> None:
        self.gone: Runs = ()  # the slots that it no longer holds
        self.dropped = 0  # how many those are
        self.gone_at_update: Runs = ()  # those missing from what `update` last returned
        self.returned = 0  # how many keys that had
        self.floor = 0  # a query before this slot might read them
        self.committed = 0  # with `record_past`, how far back `crop` may go
        self.pending: Release | None = None

    def get_seq_length(self) -> int:
        return super().get_seq_length() + self.dropped

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.pending is None:
            super().update(keys, values)
        else:
            self._shrink([keys], [values])
        self.gone_at_update, self.returned = self.gone, self.keys.shape[2]
        return self.keys, self.values

    def release(self, release: Release | None, at_once: bool) -> None:
        """Otherwise it waits for the next update, which copies the keys anyway."""
        if self.gone is self.gone_at_update:  # some layers attend twice
            self.pending = release
            if release and at_once:
                self._shrink([], [])

    def _shrink(self, keys: list[Tensor], values: list[Tensor]) -> None:
        release, self.pending = self.pending, None
        assert release is not None
        self.keys = torch.cat([*release.kept(self.keys), *keys], 2)
        self.values = torch.cat([*release.kept(self.values), *values], 2)
        self.gone, self.dropped = release.gone, release.dropped
        self.floor = max(self.floor, release.since)

    def activate_past_recording(self, **_: Any) -> None:
        if not self.record_past:
            self.record_past, self.committed = True, self.get_seq_length()

    def crop(self, tokens_to_remove: int) -> None:
        length = self.get_seq_length() + min(int(tokens_to_remove), 0)
        if length < self.floor:
            raise ValueError(
                f"cannot crop to {length} tokens: the cache has dropped keys that tokens before "
                f"{self.floor} read. Pass cache=DynamicCache(), which keeps all keys"
            )
        if self.pending and self.pending.since <= length:
            self._shrink([], [])
        self.pending, self.committed = None, length
        super().crop(tokens_to_remove)

    def reset(self) -> None:
        super().reset()
        self._start()


class ShrinkingCache(DynamicCache):
    """What `generate` uses by default. For a loop of your own: `model(ids, cache=cache)`.

    Each layer drops the keys that its mask provably hides from all later queries.
    """

    drops = True

    def __init__(self, model: nn.Module) -> None:
        hosts: list[Any] = [m for m in model.modules() if hasattr(m, "flex_attention")]
        hosts = [host for host in hosts if host.flex_attention.site.part == "decoder"]
        if not hosts:
            raise ValueError("the model's decoder has no variant; call with_flex_attention first")
        config: Any = model.config
        super().__init__(config=config)
        self.memory = Memory()
        self.sliding: dict[int, Any] = {}  # transformers' own layers, which ours stand in for
        if "reuse" in (getattr(hosts[0].config, "kv_sharing_modes", None) or ()):
            return  # other layers, with other variants, read these keys too
        for host in hosts:
            index: Any = getattr(host, "layer_idx", None)
            kind = type(self.layers[index]) if index in range(len(self.layers)) else None
            # T5 takes the number of keys for their positions.
            is_free = "position_bias" not in host.flex_attention.host_words
            if is_free and kind is DynamicLayer:
                self.layers[index] = ShrinkingLayer()
            elif is_free and kind is DynamicSlidingWindowLayer and self.drops:
                self.sliding[index], self.layers[index] = self.layers[index], ShrinkingLayer(True)

    @property
    def nbytes(self) -> int:
        """Of the keys and values that it holds."""
        held = (getattr(layer, name, None) for layer in self.layers for name in ("keys", "values"))
        return sum(x.untyped_storage().nbytes() for x in held if x is not None)

    def shrinking(self, index: int) -> ShrinkingLayer | None:
        layer = self.layers[index] if index < len(self.layers) else None
        return layer if isinstance(layer, ShrinkingLayer) else None

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **more: Any) -> Any:
        if torch.compiler.is_compiling():
            self._slide_as_usual()
        layer = self.shrinking(layer_idx)
        drops = layer and (layer.gone or layer.pending)
        if drops and self.memory.end != self.get_seq_length(layer_idx) + keys.shape[2]:
            raise ValueError(
                "this cache has dropped keys for a variant, and the model now attends without one "
                "or under torch.compile; start from a new cache"
            )
        return super().update(keys, values, layer_idx, *args, **more)

    def _slide_as_usual(self) -> None:
        """A compiled model releases nothing, so its own windows are better left to transformers."""
        ours: list[Any] = [self.layers[index] for index in self.sliding]
        if not any(layer.is_initialized or layer.record_past for layer in ours):
            for index, layer in self.sliding.items():
                self.layers[index] = layer


class WholeCache(ShrinkingCache):
    """What `generate` hands back: it decodes with no plan, and holds a `DynamicCache`'s keys.

    Its owner may crop it, read its keys or go on with another variant.
    """

    drops = False
