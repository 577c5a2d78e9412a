"""What `generate` does for a variant: it takes `flex_data`, and its default cache shrinks."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flexattn_zoo.hf.decoding import UNPADDED, Rows
from flexattn_zoo.hf.positions import refuse_labels
from flexattn_zoo.variants.annotations import TOKEN, Layout


@dataclass(eq=False)
class Generation:
    """One call of `generate`, which only ever appends real tokens to its prompts."""

    model: Any
    data: Mapping[str, Any]
    prompt: int = 0  # its number of tokens
    cache: Any = None  # if it is a shrinking one
    rows: Rows = UNPADDED

    def __post_init__(self) -> None:
        hosts = (m for m in self.model.modules() if hasattr(m, "flex_attention"))
        self.sites = {host.flex_attention.site for host in hosts}

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        """Meanwhile the variants are taken not to change, so each is traced once."""
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)


_running: ContextVar[Generation | None] = ContextVar("generation", default=None)


def running(site: Any) -> Generation | None:
    generation = _running.get()
    return generation if generation and site in generation.sites else None


def install(model: Any) -> None:
    if "generate" not in vars(model):
        model.register_forward_pre_hook(refuse_labels, with_kwargs=True)
    for name, ours in (("generate", _generate), ("_prepare_cache_for_generation", _with_cache)):
        own: Any = getattr(model, name, None)
        if own is not None and getattr(own, "func", None) is not ours:
            wrapper = functools.partial(ours, model, own)
            # With its annotations, the model would no longer pickle.
            setattr(
                model, name, functools.update_wrapper(wrapper, own, ("__doc__", "__name__"), ())
            )


def _generate(
    model: Any, own: Callable[..., Any], /, *args: Any, flex_data: Any = None, **kwargs: Any
) -> Any:
    outer = _running.get()
    generation = Generation(model, {} if flex_data is None else flex_data)
    if flex_data is None and outer and outer.model is model:  # it drafts for itself
        generation.data = outer.data
    elif not model.config.is_encoder_decoder:
        given = (*args[:1], *map(kwargs.get, ("inputs_embeds", "inputs", "input_ids")))
        generation.prompt = next((x.shape[1] for x in given if isinstance(x, Tensor)), 0)
    if flex_data is not None and not is_on(model):
        raise ValueError("flex_data needs a variant; call with_flex_attention again")
    with generation.under_way():
        return own(*args, **kwargs)


def is_on(model: nn.Module) -> bool:
    """`set_attn_implementation` switches the variant off."""
    hosts: Any = (m for m in model.modules() if hasattr(m, "flex_attention"))
    return any(host.config._attn_implementation == "flexattn_zoo" for host in hosts)


def _with_cache(
    model: Any, own: Callable[..., Any], /, config: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    is_given = inputs.get("cache") is not None
    result, generation = own(config, inputs, *args, **kwargs), _running.get()
    if generation is None or generation.model is not model or not is_on(model):
        return result
    if generation.data and config.guidance_scale not in (None, 1):
        raise ValueError("guidance runs a second prompt, which flex_data does not describe")
    caches = importlib.import_module("flexattn_zoo.hf.cache")
    whole = inputs.get("cache")
    cache: Any = getattr(whole, "self_attention_cache", whole)
    decodes = any(site.part == "decoder" for site in generation.sites)
    if not is_given and decodes and type(cache) is caches.DynamicCache and not cache.offloading:
        cache = (caches.WholeCache if config.return_dict_in_generate else caches.ShrinkingCache)(
            model
        )
        if config.is_assistant:
            cache.activate_past_recording(recurrent_states_to_keep=config.num_assistant_tokens)
    if isinstance(cache, caches.ShrinkingCache):
        cache.memory.forget_what_may_change()
        key = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
        generation.cache = cache
        if (mask := inputs.get(key)) is not None:  # the one wait
            generation.rows = Rows(mask.to("cpu", torch.bool))
        if hasattr(whole, "self_attention_cache"):
            whole.self_attention_cache = cache
        else:
            inputs["cache"] = cache
    return result


def extended(
    data: Mapping[str, Any],
    layouts: Mapping[str, Layout | None],
    batch: int,
    spans: Mapping[str, slice],
    prompt: int,
) -> dict[str, Any]:
    """`generate`'s data for one step. `spans` has the tokens that it takes of each growing axis.

    Rows repeat for beams and samples. Tokens beyond the data's end repeat its last entry.
    """
    found = dict(data)
    for name, x in data.items():
        if not isinstance(x, Tensor) or not x.ndim:
            continue
        axes = (layouts.get(name) or TOKEN).axes_of(x.ndim)
        if axes[:1] in (("row",), ("document",)) and 1 < len(x) < batch and not batch % len(x):
            x = x.repeat_interleave(batch // len(x), 0)
        is_pair = "query" in axes and "token" in axes
        for dim, axis in enumerate(axes[: x.ndim]):
            if axis not in spans or (is_pair and x.shape[dim] == 1):
                continue
            if x.shape[dim] < (needed := spans[axis].stop if is_pair else prompt):
                raise ValueError(
                    f"flex_data[{name!r}] covers {x.shape[dim]} tokens, and must cover "
                    + (f"all pairs, by now of {needed}" if is_pair else f"the prompt's {needed}")
                )
            at = torch.arange(spans[axis].start, spans[axis].stop, device=x.device)
            x = x.index_select(dim, at.clamp(max=x.shape[dim] - 1))
        found[name] = x
    return found
