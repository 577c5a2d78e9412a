"""What runs in place of one layer's attention function."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from flexattn_zoo import sparse
from flexattn_zoo.formula.tables import is_trainable
from flexattn_zoo.functional import attend
from flexattn_zoo.hf import combine
from flexattn_zoo.hf.handle import INPUTS, Handle
from flexattn_zoo.hf.positions import why_no_tree
from flexattn_zoo.hf.runs import Runs
from flexattn_zoo.hf.shards import Shard
from flexattn_zoo.hf.shrinking import take_turn
from flexattn_zoo.hf.site import BIAS, DATA, Site
from flexattn_zoo.observing.weights import all_weights
from flexattn_zoo.planning import tickets
from flexattn_zoo.planning.ownership import captured_by
from flexattn_zoo.runtime.arguments import checked_call
from flexattn_zoo.runtime.launch import observers
from flexattn_zoo.runtime.operators import launch_traced
from flexattn_zoo.variants.algebra import Variant
from flexattn_zoo.variants.registry import in_catalog


class FlexLayer(nn.Module):
    """A child of the model's attention module, which owns the variant's learnable parameters."""

    sources = ()  # with `ticket`, what the operator asks of a plan

    def __init__(self, site: Site, host: Any) -> None:
        super().__init__()
        self.site, self.variant = site, site.variant
        combine.refuse_second_temperature(self.variant, host)
        site.why_no_tree = why_no_tree(host)
        self.host_words = _words_in(inspect.unwrap(type(host).forward).__code__.co_consts)
        has_sinks = "s_aux" in self.host_words and getattr(host, "sinks", None) is not None
        like = next((p for p in host.parameters() if p.is_floating_point()), torch.empty(0))
        before = getattr(host, "flex_attention", None)
        self.head_dims: dict[str, int | None] = {}
        for key, declared in self.variant.params().items():
            if key == combine.SINKS and has_sinks:
                continue
            initial = declared.create(site.heads).to(like.device, like.dtype)
            trained = getattr(before, key, None)
            fits = trained is not None and trained.shape == initial.shape
            self.register_parameter(key, trained if fits else nn.Parameter(initial))
            self.head_dims[key] = declared.head_dim
        self.holds_trained = _holds_trained(self.variant)
        self.shard: Shard | None = None
        self.is_agreed = False
        self.ticket = tickets.issue(site)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.ticket = tickets.issue(self.site)

    def extra_repr(self) -> str:
        return str(self.variant)

    def find_shard(self, host: nn.Module, query: Tensor) -> None:
        """The model may have been split after it got its variant."""
        if query.shape[1] != self.site.heads and not self.is_agreed:
            self.agree(Shard.of(host))

    @torch.compiler.disable(reason="call with_flex_attention after splitting the model")
    def agree(self, shard: Shard | None) -> None:
        self.shard, self.is_agreed = shard, True
        for parameter in self.parameters() if shard else ():
            shard.agree(parameter)  # type: ignore[union-attr]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        *,
        dropout: float = 0.0,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        is_causal: bool | None = None,
        output_attentions: bool | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """From `[batch, heads, tokens, dim]` to `[batch, tokens, heads, dim]`, and the weights."""
        self._refuse_unknown(options)
        inputs = {
            n: options[n] for n in (*INPUTS, BIAS, "flex_decoded") if options.get(n) is not None
        }
        if isinstance(attention_mask, Handle):
            inputs |= attention_mask.inputs
        elif isinstance(attention_mask, Tensor):
            inputs["dense"] = attention_mask
        if "flex_data" in inputs:
            inputs["flex_data"] = self.site.of_part(inputs["flex_data"])
        params = {name: getattr(self, name) for name in self.head_dims}
        keywords: dict[str, Any] = {
            "params": params,
            "scale": None if scaling is None else float(scaling),
            "dropout_p": dropout,
            "backend": self.site.settings.backend,
        }
        if s_aux is not None:
            params[combine.SINKS] = s_aux
        if query.shape[1] != self.site.heads or (self.shard and self.shard.is_repeated):
            keywords |= self._for_shard(query.shape[1], params, inputs)
        own = softcap, s_aux is not None, self.site.is_causal if is_causal is None else is_causal
        is_trained = self.holds_trained or ("dense" in inputs and attention_mask.requires_grad)
        arguments = (query, key, value), attention_mask, inputs, own, keywords
        if torch.compiler.is_compiling() and not (is_trained or output_attentions):
            return self._traced(*arguments), None
        return self._eager(*arguments, bool(output_attentions))

    @torch.compiler.disable(reason="declare what the variant trains with fz.param, or as flex_data")
    def _eager(
        self, qkv: Any, mask: Any, inputs: Any, own: Any, keywords: Any, weighs: bool
    ) -> Any:
        site, (query, key, value) = self.site, qkv
        variant, keys = site.with_models(*own[:2]), key.shape[2]
        mask = mask.mask if isinstance(mask, Handle) else mask
        mask = site.described(mask, query, keys, own[2])
        gone: Runs = ()
        if mask.cache is not None:
            call = keywords.get("head_offset", 0), keywords["params"]
            gone, decoding = take_turn(site, variant, mask, query, keys, inputs, call)
            decoding = None if weighs or observers else decoding  # which launches no kernel of ours
            if decoding and keywords["backend"] == "auto" and not keywords["dropout_p"]:
                return decoding.attend(
                    query, key, value, keywords["params"], keywords["scale"]
                ), None
        step, data = site.planned(variant, mask, query, keys, inputs, gone)
        qkv, keywords["data"] = (step.queries(query), step.keys(key), step.keys(value)), data
        weighing: Any = all_weights() if weighs else contextlib.nullcontext()
        with weighing as found:
            if mask.chosen is None:
                out = attend(checked_call(*qkv, order="bshd", **keywords), step.plan)
            else:
                out = sparse.attention(*qkv, mask.chosen, step.variant, plan=step.plan, **keywords)
        weights = step.weights(found[0].to(out.dtype), keys) if found else None
        return step.output(out).transpose(1, 2).contiguous(), weights

    def _traced(self, qkv: Any, mask: Any, inputs: Any, own: Any, keywords: Any) -> Tensor:
        """One operator, to which all that a plan is made from is data."""
        data = {name: x for name, x in inputs.items() if name != "flex_data"}
        data |= {DATA + name: x for name, x in inputs.get("flex_data", {}).items()}
        if isinstance(mask, Handle):
            data["mask"] = mask.ticket
        call = checked_call(*qkv, order="bshd", data=data, **keywords)
        call = call._replace(extras=[f"{x}" for x in own])
        out = launch_traced(self, call).out
        return out.transpose(1, 2).contiguous()

    def _for_shard(self, heads: int, params: dict[str, Tensor], inputs: Any) -> dict[str, int]:
        """Leaves this rank's part in `params` and `inputs`. Each rank stores all the heads'."""
        shard, whole = self.shard, self.site.heads
        if shard is None or shard.size * heads != whole:
            if not combine.is_same_for_all_heads(self.variant):
                raise ValueError(
                    f"layer {self.site.index} runs {heads} of the model's {whole} heads, and its "
                    f"query projection does not say which; {self.variant} may need to know"
                )
            return {"num_heads": max(heads, whole)}
        if self.holds_trained:
            raise ValueError(
                f"{self.variant} holds a tensor that needs gradients, of which each rank would "
                "find only its own heads' share; declare it with fz.param, or pass it as flex_data"
            )
        first = shard.rank * heads
        for name, x in params.items():
            dim = self.head_dims.get(name, 0)
            if name in self.head_dims or len(x) != heads:  # the model may split its own sinks
                x = shard.summing_gradient(x)
                params[name] = x if dim is None else x.narrow(dim, first, heads)
        inputs["flex_data"] = {
            name: x if self.site.is_share(name, x, heads) else shard.summing_gradient(x)
            for name, x in inputs.get("flex_data", {}).items()
        }
        return {"head_offset": first, "num_heads": whole}

    def _refuse_unknown(self, options: Mapping[str, Any]) -> None:
        # The rest of `options` merely passes through the model on its way to the loss.
        for name, value in options.items():
            if name in self.host_words and name not in _KNOWN and isinstance(value, Tensor):
                raise ValueError(f"the model's attention takes {name!r}, which is not supported")


_KNOWN = frozenset([*INPUTS, BIAS, "cu_seq_lens_k"])


def _holds_trained(variant: Variant) -> bool:
    """Whether an argument or a captured value is a trained tensor, or a module with some."""
    pending = [x for term in variant.terms() for x in term.arguments.values()]
    pending += [t.definition.function for t in variant.terms() if not in_catalog(t.definition)]
    seen: dict[int, Any] = {}
    while pending:
        if id(x := pending.pop()) in seen:
            continue
        seen[id(x)] = x
        if isinstance(x, nn.Module):
            pending += x.parameters()
        elif isinstance(x, list | tuple | dict):
            pending += x.values() if isinstance(x, dict) else x
        elif inspect.isfunction(x):
            pending += captured_by(x)
        elif isinstance(x, functools.partial):
            pending += [x.func, x.args, x.keywords]
        elif inspect.ismethod(x):
            pending += [x.__self__, x.__func__]
        elif not (isinstance(x, type | Tensor) or inspect.ismodule(x)):
            pending += getattr(x, "__dict__", {}).values()
    return any(isinstance(x, Tensor) and is_trainable(x) for x in seen.values())


def _words_in(constants: Any) -> frozenset[str]:
    """The strings among a function's constants, which include the keywords that it passes."""
    if isinstance(constants, tuple):
        return frozenset().union(*map(_words_in, constants))
    return frozenset([constants] if isinstance(constants, str) else [])
