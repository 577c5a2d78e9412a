"""Compile each layer of a Megatron model whole, or say where it cannot be."""

import dataclasses
import itertools
import types
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from megatron.core.transformer.attention import Attention, SelfAttention
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.moe_layer import BaseMoELayer
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_layer import TransformerLayer
from megatron.core.utils import make_viewless_tensor
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from flexattn_zoo import _torch

from . import _private, compile_inputs, compile_standins
from .compile_standins import standing_in
from .mixins import with_mixin
from .overlap_linear import accumulates, forward_owner, is_linear, stock_only_options
from .projections import say_once

__all__ = ["CompileError", "compile_layers"]


class CompileError(RuntimeError):
    """A layer's graph broke, or the layer needed more graphs than allowed."""


class CompiledLayers:
    """The compiled code that a model's layers share. `graphs` counts the graphs traced so far."""

    _serials = itertools.count()

    def __init__(self, backend: Any, options: Mapping[str, Any] | None, max_graphs: int) -> None:
        if isinstance(max_graphs, bool) or not isinstance(max_graphs, int) or max_graphs < 1:
            raise ValueError(f"max_graphs must be a positive integer, not {max_graphs!r}")
        if options and backend != "inductor":
            raise ValueError(f"options are Inductor's settings, but the backend is {backend!r}")
        self.graphs = 0
        self._max_graphs = max_graphs
        # With torch's own random numbers, dropout repeats under recomputation and equals eager's.
        self._backend = _torch.compiler_backend(
            backend, {"fallback_random": True, **(options or {})}
        )
        self._entries: dict[str, tuple[types.FunctionType, Callable[..., Any]]] = {}

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        self.graphs += 1
        _torch.separate_aliased_outputs(graph)
        return self._backend(graph, inputs)

    def _run(self, region: "_Region", x: Tensor, args: Any, inputs: dict[str, Any]) -> Any:
        if region.kind not in self._entries:
            # Dynamo keeps graphs, limits and shape history by code object: give each kind its own.
            code = _call.__code__.replace(co_name=f"{region.kind}_{next(self._serials)}")
            entry = types.FunctionType(code, globals())
            compiled = torch.compile(entry, backend=self._compile_graph, fullgraph=True)
            self._entries[region.kind] = entry, compiled
        entry, compiled = self._entries[region.kind]
        try:
            with _torch.strict_compilation(self._max_graphs):
                return compiled(region.function, region.module, x, args, inputs)
        except Exception as error:
            match _torch.compile_failure(error, entry):
                case "limit", guard:
                    raise CompileError(
                        f"{region.name} needs more than max_graphs={self._max_graphs} graphs. The "
                        f"latest does not fit because: {guard}\nKeep that value the same between "
                        "calls, or raise max_graphs."
                    ) from error
                case "break", place:
                    raise CompileError(
                        f"{region.name} does not compile whole: the graph breaks at\n{place}\n"
                        f"{region.advice}"
                    ) from error
            raise


def _call(function: Any, module: nn.Module, x: Tensor, args: Any, inputs: dict[str, Any]) -> Any:
    return function(module, x, *args, **inputs)


class _Region:
    """Takes the place of one method of one module, and runs it as one graph.

    `ends` names the module's first and last linear, if those are to run outside the graph.
    """

    def __init__(
        self,
        shared: CompiledLayers,
        name: str,
        kind: str,
        module: Any,
        method: str = "forward",
        ends: tuple[str, str] | None = None,
    ) -> None:
        if not isinstance(vars(module).get(method, self), _Region):
            raise ValueError(
                f"{name}.{method} was replaced on the instance, and compiling would bypass the "
                "replacement. Override it in a subclass, or use a hook."
            )
        self.shared, self.name, self.kind = shared, name, kind
        self.module, self.method, self.ends = module, method, ends
        self.makeup: list[tuple[Any, ...]] = []
        self._follow_changes()

    def _follow_changes(self) -> None:
        """Adapters and quantizers swap modules or classes later; no stand-in may hide theirs."""
        module = self.module
        outside = self.ends or (() if self.method == "forward" else ("mlp",))
        parts = (part for name, part in module.named_children() if name not in outside)
        self.inner = [m for part in parts for m in part.modules()]
        makeup = [(m, type(m), vars(m).get("forward")) for m in self.inner]
        makeup.append((module, type(module), None))
        if makeup == self.makeup:
            return
        attention = getattr(module, "self_attention", module)
        self.attention = attention if isinstance(attention, Attention) else None
        self.function = getattr(type(module), self.method)
        self.stand_ins = list(compile_standins.for_megatron())
        for part in (module, *self.inner):
            self.stand_ins += compile_standins.for_module(part)
        self.accumulating = [m for m in self.inner if is_linear(m) and accumulates(m)]
        self.makeup = makeup

    @property
    def advice(self) -> str:
        if self.attention and not hasattr(self.attention.core_attention, "prepare"):
            return "Its core attention is not flexattn_zoo's: build it with with_flex_attention."
        return "Make that code traceable, or move it to a hook on the layer itself."

    @torch.compiler.disable  # a model that is itself under torch.compile stops tracing here
    def __call__(self, *args: Any, **inputs: Any) -> Any:
        self._follow_changes()
        x, args = (args[0], args[1:]) if args else (inputs.pop("hidden_states"), ())
        if self.attention and args:
            inputs["attention_mask"], args = args[0], args[1:]
            if args:
                raise TypeError(f"Pass {self.name} its inputs after attention_mask by keyword.")
        if self._stays_eager(x, inputs):
            return self.function(self.module, x, *args, **inputs)
        ends = compile_standins.around(self.module, *self.ends, x) if self.ends else ()
        x = compile_inputs.uniform(x)
        if self.kind == "expert":
            for tensor in (x, *args):
                _torch.expect_any_length(tensor)
        hooks = compile_standins.hoisted_hooks(self.inner)
        tickets = compile_standins.weight_tickets(self.accumulating)
        prepared = compile_inputs.prepare(self.attention, x, inputs) if self.attention else ()
        cross = compile_inputs.prepare_cross(self.module, x, inputs)
        with standing_in(itertools.chain(hooks, self.stand_ins, ends, tickets, prepared, cross)):
            result = self.shared._run(self, x, args, inputs)
        if self.ends:
            return getattr(self.module, self.ends[1])(result[0])
        if self.kind == "layer":  # pipeline schedules free the output, and so refuse a view
            return make_viewless_tensor(result[0], result[0].requires_grad, True), *result[1:]
        return result

    def _stays_eager(self, x: Tensor, inputs: dict[str, Any]) -> bool:
        """Decoding changes a cache in Python, and Dynamo would give sizes 0 and 1 graphs apart."""
        caches = inputs.get("inference_context"), inputs.get("inference_params")
        return caches != (None, None) or (self.kind == "expert" and len(x) < 2)


def compile_layers(
    model: nn.Module | Sequence[nn.Module],
    *,
    backend: str | Callable[..., Any] = "inductor",
    options: Mapping[str, Any] | None = None,
    max_graphs: int = 16,
) -> CompiledLayers:
    """Compile every transformer layer of `model`, or of a list of model chunks, in place.

    A dense layer becomes one graph, shared by the layers like it. Tracing happens at the first
    call, which raises `CompileError` at a graph break or beyond `max_graphs` graphs for one kind of
    region. `backend` and `options` are torch.compile's. The result's `graphs` counts the graphs.

    Call it after `fully_shard`. Inductor's `fallback_random` is on unless `options` says otherwise,
    so that dropout draws what it draws eagerly, and again under recomputation.
    """
    shared = CompiledLayers(backend, options, max_graphs)
    chunks = [model] if isinstance(model, nn.Module) else model
    layers = [
        (name or type(layer).__name__, layer)
        for chunk in chunks
        for name, layer in chunk.named_modules()
        if isinstance(layer, TransformerLayer)
    ]
    if not layers:
        raise ValueError(
            f"{type(model).__name__} holds no Megatron TransformerLayer. For another model, call "
            "torch.compile(block, fullgraph=True) on each block."
        )
    _install([region for name, layer in layers for region in _regions(shared, name, layer)])
    return shared


def _install(regions: list[_Region]) -> None:
    for region in regions:
        vars(region.module)[region.method] = region


def _regions(shared: CompiledLayers, name: str, layer: Any) -> Iterator[_Region]:
    """The whole layer, or else the largest parts around what has to run in Python."""
    _check_config(layer.config)
    if options := next(filter(None, map(_stock_only, layer.modules())), None):
        say_once(
            f"compile leaves the linears with {options} to their own code. Around them it compiles "
            "the norms, and what lies between the two projections of self-attention and of a dense "
            "MLP; multi-latent attention and experts with such linears are not compiled."
        )
    if not any(map(_needs_python, layer.children())):
        yield _Region(shared, name, "layer", layer)
        return
    before_mlp = [child for child in layer.children() if child is not layer.mlp]
    if any(map(_needs_python, before_mlp)):
        yield from _parts(shared, f"{name}.input_layernorm", "norm", layer.input_layernorm)
        yield from _parts(shared, f"{name}.self_attention", "attention", layer.self_attention)
    else:
        yield _Region(shared, name, "attention", layer, _private.ATTENTION_HALF)
    yield from _parts(shared, f"{name}.pre_mlp_layernorm", "norm", layer.pre_mlp_layernorm)
    yield from _parts(shared, f"{name}.mlp", "mlp", layer.mlp)


def _parts(shared: CompiledLayers, name: str, kind: str, module: Any) -> Iterator[_Region]:
    if isinstance(module, BaseMoELayer):
        for inner_name, inner in module.named_modules(prefix=name):
            if inner is module.shared_experts and not module.shared_expert_overlap:
                yield from _parts(shared, inner_name, "mlp", inner)
            elif type(inner) is MLP:
                yield from _parts(shared, inner_name, "expert", inner)
    elif not isinstance(module, IdentityOp) and not any(map(_needs_python, module.children())):
        yield _Region(shared, name, kind, module)
    elif kind != "expert" and (ends := _ends(module)):
        yield _Region(shared, name, kind, module, ends=ends)


def _ends(module: Any) -> tuple[str, str] | None:
    """The linears that a forward is known to begin and end with. A subclass's may do otherwise."""
    splits = getattr(type(module), "get_query_key_value_tensors", None)
    if forward_owner(module) == "Attention" and splits is SelfAttention.get_query_key_value_tensors:
        return "linear_qkv", "linear_proj"
    return ("linear_fc1", "linear_fc2") if forward_owner(module) == "MLP" else None


def _needs_python(module: nn.Module) -> bool:
    """The MoE dispatcher, FSDP2's hooks, selection, and linears that are more than a product."""
    return any(
        isinstance(m, BaseMoELayer | FSDPModule) or getattr(m, "selects", False) or _stock_only(m)
        for m in module.modules()
    )


def _stock_only(module: nn.Module) -> str:
    return stock_only_options(module) if is_linear(module) else ""


def _check_config(config: Any) -> None:
    if getattr(config, "cuda_graph_impl", "none") != "none":
        raise ValueError(
            "compile_layers conflicts with cuda_graph_impl: a captured layer would replay one "
            "microbatch's plan for all. Turn Megatron's CUDA graphs off."
        )
    for name in ("cpu_offloading", "fine_grained_activation_offloading"):
        if getattr(config, name, False):
            raise ValueError(
                f"compile_layers conflicts with {name}: the compiler, not Megatron, decides which "
                "activations a layer saves. Turn it off."
            )


def with_compile(layer_spec: ModuleSpec) -> ModuleSpec:
    """A copy of `layer_spec` whose layers compile themselves, for the config's `compile: true`."""
    if not (
        isinstance(layer_spec.module, type) and issubclass(layer_spec.module, TransformerLayer)
    ):
        raise ValueError(f"compile: true needs a TransformerLayer, not {layer_spec.module!r}")
    return dataclasses.replace(layer_spec, module=with_mixin(layer_spec.module, _SelfCompiling))


_by_config: weakref.WeakValueDictionary[int, CompiledLayers] = weakref.WeakValueDictionary()


class _SelfCompiling:
    def __init__(self: Any, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        shared = _by_config.setdefault(id(self.config), CompiledLayers("inductor", None, 16))
        _install(list(_regions(shared, f"layer {self.layer_number}", self)))
