"""One layer's variant, and how it finds what to run in a forward pass."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from flexattn_zoo import _torch
from flexattn_zoo.config import Config
from flexattn_zoo.hf import combine, generation
from flexattn_zoo.hf.masks import ModelMask
from flexattn_zoo.hf.positions import along_paths, packed_documents
from flexattn_zoo.hf.runs import Runs
from flexattn_zoo.hf.step import Step, Stepped, plan_cross, plan_step
from flexattn_zoo.planning import tickets
from flexattn_zoo.runtime.arguments import Call
from flexattn_zoo.runtime.launch import Prepared, observers
from flexattn_zoo.runtime.preparing import on_plan
from flexattn_zoo.variants.algebra import DOCUMENT_IDS, TREE_POSITIONS, Variant
from flexattn_zoo.variants.annotations import HEAD, PAIR
from flexattn_zoo.variants.registry import suggestion

BIAS = "position_bias"
OPTIONAL = {DOCUMENT_IDS, TREE_POSITIONS}  # data that any variant takes
DATA = "flex_data."  # before the name of each of the variant's data, among an operator's inputs


@dataclass(eq=False)
class Site:
    """Under torch.compile it stands in for a plan, and plans inside the operator."""

    settings: Config
    index: int
    part: str  # "encoder" or "cross" beside a decoder, and otherwise "decoder"
    heads: int  # the whole model's
    is_causal: bool
    parts: Sequence[str] = ()  # of an encoder-decoder model, those that have a variant
    joined: dict[Any, Variant] = field(default_factory=dict)  # shared, as objects compare quicker
    why_no_tree: str | None = None

    sources = ()  # the operator asks a plan for its trained tensors

    def __post_init__(self) -> None:
        self.variant = self.settings.variant_for(self.index)
        self.data_names = self.variant.data_names() - {DOCUMENT_IDS}
        terms = self.variant.terms()
        self.layouts = {n: t.definition.parameters[n].layout for t in terms for n in t.unbound}

    def with_models(self, softcap: float | None, has_sinks: bool) -> Variant:
        if (
            key := (self.index % len(self.settings.variants), softcap, has_sinks)
        ) not in self.joined:
            variant = combine.with_softcap(self.variant, softcap)
            self.joined[key] = combine.with_sinks(variant) if has_sinks else variant
        return self.joined[key]

    def described(self, mask: Any, query: Tensor, keys: int, is_causal: bool | None) -> ModelMask:
        """`mask` is a description already, a 4-D tensor or None."""
        if isinstance(mask, ModelMask):
            if self.part == "cross":
                mask.end = keys
            return mask
        if not (mask is None or (isinstance(mask, Tensor) and mask.ndim == 4)):
            raise TypeError("attention_mask must be a 2-D padding mask or a 4-D tensor")
        if query.shape[2] != keys and self.part != "cross":
            raise ValueError(
                f"where {query.shape[2]} queries lie among {keys} keys is unknown with a "
                "4-D attention_mask or a paged cache; use a 2-D mask and a dynamic or static cache"
            )
        return ModelMask(0, keys, is_causal=self.is_causal if is_causal is None else is_causal)

    def planned(
        self,
        variant: Variant,
        mask: ModelMask,
        query: Tensor,
        keys: int,
        inputs: Mapping[str, Any],
        gone: Runs = (),
    ) -> tuple[Step, dict[str, Tensor]]:
        """With the data that goes to the call, which alone can give it gradients."""
        gone = gone or (((0, mask.first_key),) if mask.first_key else ())
        held = mask.end - sum(stop - start for start, stop in gone)
        if not held <= keys <= max(mask.most_keys or 0, held):
            raise ValueError(
                f"layer {self.index} got {keys} keys, but its mask was made for {held}; this kind "
                "of cache is not supported"
            )
        given = combine.dense_terms(inputs["dense"]) if "dense" in inputs else []
        late = self._trained(self.own_data(inputs))
        if (bias := inputs.get(BIAS)) is not None:
            bias = bias if bias.shape[3] <= held else bias[..., :held]
            late[BIAS] = nn.functional.pad(bias, (mask.first_key, 0)) if mask.first_key else bias
            given.append(combine.model_bias())
        return self.step(variant, given, mask, query, inputs, gone), late

    def step(
        self,
        variant: Variant,
        given: Sequence[Variant],
        mask: ModelMask,
        query: Tensor,
        inputs: Mapping[str, Any],
        gone: Runs = (),
    ) -> Step:
        """Planned by the first layer that asks in a pass. `inputs` are the model's keywords."""
        cached = (variant, gone, query.device, *given)
        if cached in mask.prepared:
            return mask.prepared[cached]
        data, q_len = self.own_data(inputs), query.shape[2]
        late, end = self._trained(data), mask.end
        if self.part == "cross":
            end = max(int(inputs.get("flex_decoded", 0)), q_len)
        if running := generation.running(self):
            spans = {} if self.part == "encoder" else {"query": slice(end - q_len, end)}
            spans |= {"token": slice(0, end)} if self.part == "decoder" else {}
            data = generation.extended(data, self.layouts, len(query), spans, running.prompt)
        data = {name: x for name, x in data.items() if name not in late}
        if self.part == "cross":
            where = {"heads": self.heads, "q_offset": end - q_len, "data": data}
            return mask.prepared.setdefault(
                cached, plan_cross(variant, given, mask, query, **where)
            )
        ids = data.pop(DOCUMENT_IDS, None)
        if mask.position_ids is None:
            mask.position_ids = inputs.get("position_ids")
        variant = along_paths(variant, mask, query, data, self.why_no_tree)
        if ids is None:
            ids = packed_documents(variant, mask, query, inputs.get("cu_seq_lens_q"))
        arguments = variant, given, mask, query, ids, data, self.heads, gone
        step = plan_step(*arguments, mask.block_ids)
        # Whoever passes a 4-D mask has replaced the causal one already.
        if (
            mask.is_causal
            and q_len > 1
            and not self.settings.allow_future
            and "dense" not in inputs
        ):
            own = step if mask.block_ids is None else plan_step(*arguments, None)
            if own.plan.sees_future:
                raise ValueError(
                    f"{self.variant} replaces the model's causal mask, and lets tokens see later "
                    "ones. Join it with causal(), or pass {'variant': ..., 'allow_future': True}"
                )
        return mask.prepared.setdefault(cached, step)

    def of_part(self, data: Any) -> Mapping[str, Any]:
        """An encoder and a decoder have tokens of their own, and so data of their own."""
        if self.parts and isinstance(data, Mapping):
            for name in data:
                if name not in self.parts:
                    raise ValueError(
                        f"flex_data has {name!r}, but in this model it maps any of "
                        f"{list(self.parts)} to that part's data"
                    )
            data = data.get(self.part, {})
        if not isinstance(data, Mapping):
            raise TypeError(f"flex_data must map names to tensors, got {type(data).__name__}")
        return data

    def own_data(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        data = inputs.get("flex_data")
        if not data:
            running = generation.running(self)
            data = self.of_part(running.data) if running else {}
        for name in data.keys() - self.data_names - OPTIONAL:
            known = set().union(*(variant.data_names() for variant in self.settings.variants))
            if name not in known:
                hint = suggestion(str(name), known | OPTIONAL)
                raise ValueError(f"no layer reads flex_data[{name!r}]{hint}")
        for name in self.data_names - data.keys():
            raise ValueError(f"{self.variant} needs model(..., flex_data={{{name!r}: tensor}})")
        return {n: x for n, x in data.items() if n in self.data_names or n in OPTIONAL}

    def is_share(self, name: str, x: Any, heads: int) -> bool:
        """Whether these data hold only a tensor-parallel rank's own `heads`."""
        layout, sizes = self.layouts.get(name), list(getattr(x, "shape", ()))
        if layout is PAIR:
            return len(sizes) == 4 and 1 < sizes[1] == heads < self.heads
        return layout is HEAD and len(sizes) > 2 and sizes[2] == heads < self.heads

    def _trained(self, data: Mapping[str, Any]) -> dict[str, Tensor]:
        late = {name: x for name, x in data.items() if isinstance(x, Tensor) and x.requires_grad}
        if not late or generation.running(self):
            return {}
        of_masks = {name for t in self.variant.terms() if t.kind == "mask" for name in t.unbound}
        return {name: x for name, x in late.items() if name not in of_masks}

    def find_traced(self, call: Call) -> tuple[Prepared, list[Tensor], Call]:
        """Undo `FlexLayer._traced`."""
        softcap, has_sinks, is_causal = call.extras
        variant = self.with_models(
            None if softcap == "None" else float(softcap), has_sinks == "True"
        )
        inputs: dict[str, Any] = dict(call.data)
        inputs["flex_data"] = {n[len(DATA) :]: x for n, x in inputs.items() if n.startswith(DATA)}
        mask = tickets.redeem(inputs["mask"]) if "mask" in inputs else inputs.get("dense")
        keys = call.k.shape[2]
        mask = self.described(mask, call.q, keys, is_causal == "True")
        with _torch.without_dispatch_modes():
            step, late = self.planned(variant, mask, call.q, keys, inputs)
        call = call._replace(shape=call.shape._replace(kv_len=step.plan.kv_len), data=late)
        prepared, given = on_plan(step.plan.planned, call)
        if observers:  # they run kernels of their own, on the plan's tokens
            call = call._replace(q=step.queries(call.q), k=step.keys(call.k))
        return replace(prepared, kernel=Stepped(prepared.kernel, step)), given, call
