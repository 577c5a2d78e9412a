"""One variant's loss, speed and cache, in a model that it is in already."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexattn_zoo.bench.timing import wall
from flexattn_zoo.hf import generation as hf_generation

MAX_LOGITS = 1 << 26  # at a time: 256 MB in float32


def summed_loss(model: Any, ids: Tensor, scored: int) -> Tensor:
    """In nats, of the last `scored` tokens of `ids`, which is `[1, tokens]`."""
    tokens, vocabulary = ids.shape[1], model.config.get_text_config().vocab_size
    places = torch.arange(tokens - scored - 1, tokens - 1, device=ids.device)
    total = torch.zeros((), dtype=torch.float64, device=ids.device)
    with _body_once(model):
        for part in places.split(max(MAX_LOGITS // vocabulary, 1)):
            logits = model(ids, logits_to_keep=part, use_cache=False).logits[0]
            labels = ids[0, part + 1]
            losses = torch.nn.functional.cross_entropy(logits.float(), labels, reduction="none")
            total += losses.sum(dtype=torch.float64)
    return total


@contextlib.contextmanager
def _body_once(model: Any) -> Iterator[None]:
    """Later calls run the head alone. Many models scale or cap logits, so theirs has to run."""
    body = model.get_decoder()
    outputs: list[Any] = []
    forward = body.forward

    def once(*args: Any, **kwargs: Any) -> Any:
        if not outputs or body is model:
            outputs[:] = [forward(*args, **kwargs)]
        return outputs[0]

    body.forward = once
    try:
        yield
    finally:
        del body.forward


class Generation(NamedTuple):
    prefill: float  # tokens a second
    decode: float
    cache_bytes: int


def generation(model: Any, ids: Tensor, decoded: int, cache: Any) -> Generation:
    """Read a prompt, then the last `decoded` of `ids` one by one, so no variant picks its own."""
    prompt, rest = ids[:, :-decoded], ids[:, -decoded:]

    # Later versions of transformers have the shorter name.
    key = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"

    def step(tokens: Tensor) -> Any:
        return model(tokens, use_cache=True, logits_to_keep=1, **{key: cache})[key]

    def decode() -> None:
        for token in rest.split(1, dim=1):
            step(token)

    with hf_generation.Generation(model, {}, prompt.shape[1], cache).under_way():  # as `generate`
        cache, prefill_ms = wall(lambda: step(prompt), ids.device)
        decode_ms = wall(decode, ids.device)[1]
    speeds = 1e3 * prompt.numel() / prefill_ms, 1e3 * rest.numel() / decode_ms
    return Generation(*speeds, held_bytes(cache))


def held_bytes(cache: Any) -> int:
    """The memory that the layers' states keep alive, spare room and the rest of a view included."""
    storages = {}
    for layer in cache.layers:
        for value in vars(layer).values():
            for x in value.values() if isinstance(value, dict) else [value]:
                if isinstance(x, Tensor) and x.is_floating_point():
                    storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
    return sum(storages.values())
