"""Every private torch name that the package uses, each with its reason."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

# Tracing sees operators through a dispatch mode. make_fx does too, but takes longer to trace a
# mask than the planner takes to plan it.
from torch._ops import OpOverload as OpOverload
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only


def without_dispatch_modes() -> contextlib.AbstractContextManager[Any]:
    """Hide operators from modes; selective checkpointing must not see a cache hit or miss."""
    stack = torch._C._len_torch_dispatch_stack()
    return _disable_current_modes() if stack else contextlib.nullcontext()


@contextlib.contextmanager
def on_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """`with mode:` also sets flags of the process, which two threads at once would leave wrong."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def is_composite(operator: OpOverload) -> bool:
    """Autograd normally expands such operators before a mode sees them; inference mode does not."""
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


def mutates(operator: OpOverload) -> bool:
    return operator._schema.is_mutable


def reads_values(operator: OpOverload, tensors: Sequence[Tensor]) -> bool:
    """Whether the shape of its result, or a Python result, depends on its operands' values."""
    if operator is torch.ops.aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors[1:])
    return bool(
        {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {*operator.tags}
    )


def named_arguments(operator: OpOverload, args: Sequence[Any], kwargs: Any) -> dict[str, Any]:
    return dict(zip((a.name for a in operator._schema.arguments), args, strict=False)) | kwargs


@contextlib.contextmanager
def ordinary_torch() -> Iterator[None]:
    """Inside a custom operator, bring back autograd and view tracking, and leave autocast off."""
    keys = torch._C.DispatchKey
    with contextlib.ExitStack() as stack:
        if not torch.is_inference_mode_enabled():
            for key in (keys.AutogradFunctionality, keys.AutogradOther, keys.ADInplaceOrView):
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        stack.enter_context(without_autocast())
        stack.enter_context(torch.no_grad())
        yield


@contextlib.contextmanager
def own_autograd() -> Iterator[None]:
    """Autograd on a few values of our own, unseen by the modes and checkpoints around the call."""
    with (
        torch.inference_mode(False),
        without_dispatch_modes(),
        ordinary_torch(),
        unhooked(),
        torch.enable_grad(),
    ):
        yield


def unhooked() -> contextlib.AbstractContextManager[Any]:
    """Hide saved tensors from activation checkpointing. `torch.func` allows no needless hook."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)


def without_autocast() -> Any:
    """For every kind of device, and many times quicker than `torch.autocast`."""
    return torch._C._DisableAutocast()


def is_watched(x: Tensor) -> bool:
    """Whether a mode, a transform or a subclass would see an operator that `x` is given to."""
    has_mode = torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active()
    return bool(has_mode) or type(x) not in (Tensor, torch.nn.Parameter) or x.is_meta


def are_transforms_active() -> bool:
    """Those of `torch.func`, or forward mode."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def outside_transforms() -> contextlib.AbstractContextManager[Any]:
    """Inside one, even a new constant is wrapped, and has no memory to read."""
    if not torch._C._are_functorch_transforms_active():
        return contextlib.nullcontext()
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def _layers(x: Tensor) -> list[Tensor]:
    functorch = torch._C._functorch
    is_wrapped = functorch.is_functorch_wrapped_tensor(x)
    return [x, *_layers(functorch.get_unwrapped(x))] if is_wrapped else [x]


def is_transformed(x: Tensor) -> bool:
    with torch._C.DisableTorchFunction(), without_dispatch_modes():
        return len(_layers(x)) > 1 or forward_ad.unpack_dual(x).tangent is not None


def may_be_differentiated(x: Tensor) -> bool:
    """By any transform, or by autograd beneath them."""
    is_forward = forward_ad._current_level >= 0
    if is_forward and (is_batched(x) or forward_ad.unpack_dual(x).tangent is not None):
        return x.is_floating_point()
    return any(layer.requires_grad for layer in _layers(x))


def is_vectorized(x: Tensor) -> bool:
    """By `is_grads_batched` or `vectorize=True`, which an `autograd.Function` gets no rule for."""
    return torch._C._functorch.is_legacy_batchedtensor(x)


def are_operators_recorded() -> bool:
    """By `torch.func.linearize` or `functionalize`."""
    stack = torch._C._functorch.get_interpreter_stack() or ()
    functionalize = torch._C._functorch.TransformType.Functionalize
    is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return is_traced or any(level.key() == functionalize for level in stack)


def is_batched(x: Tensor) -> bool:
    return any(map(torch._C._functorch.is_batchedtensor, _layers(x)))


def unwrapped(x: Tensor) -> Tensor:
    """Outside the transforms: its values, which under vmap are the first sample's."""
    *wrappers, inner = _layers(x)
    with torch._C.DisableTorchFunction(), without_dispatch_modes():
        for wrapper in filter(torch._C._functorch.is_batchedtensor, reversed(wrappers)):
            inner = inner.select(torch._C._functorch.maybe_get_bdim(wrapper), 0)
        return inner.detach()


def process_group(name: str) -> Any:
    """A custom operator can only be told a group's name."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


# Compiling


Varying = Callable[[Sequence[Tensor]], Sequence[Sequence[int]]]
MOST_LAYOUTS = 256  # that a compiled function remembers


def compile_apart(
    function: Callable[..., Sequence[Tensor]], key: object, varying: Varying
) -> Callable[..., Sequence[Tensor]]:
    """Compile `function`, from tensors to tensors, with a cache and a recompile limit of its own.

    Dynamo counts compiles per code object and runs unfused after a few, so each kernel gets its
    own code object, named after `key`, which must tell it from every other kernel. Dynamo guards
    the inputs only; AOTAutograd traces the body. `varying` lists, for each input, the dimensions
    whose size is not to be compiled in.

    Inputs laid out like earlier ones go straight to the code that Dynamo picked for those, which
    spares most of a call's time on the host. A caller whose layouts never change passes the same
    `memo` each time, which spares comparing them too.
    """
    from torch._C._dynamo.guards import GlobalStateGuard

    name = f"{function.__name__}_{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    function.__name__ = function.__qualname__ = name
    torch.compiler.allow_in_graph(function)
    known: dict[Any, Any] = {}
    last = threading.local()

    def entry(*tensors: Tensor) -> Any:
        return function(*tensors)

    def inductor(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
        with _sharing_operands():
            code: Any = torch._dynamo.lookup_backend("inductor")(graph, examples)

        def noted(*args: Any) -> Any:
            last.call = code, args, code(*args)
            return last.call[2]

        return noted

    entry.__code__ = entry.__code__.replace(co_name=name, co_qualname=name)
    compiled = torch.compile(entry, fullgraph=True, dynamic=False, backend=inductor)

    @torch.no_grad()
    def through_dynamo(layouts: Any, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        aliases = [tensor.detach() for tensor in tensors]
        for alias, dims in zip(aliases, varying(tensors), strict=True):
            torch._dynamo.maybe_mark_dynamic(alias, list(dims))
        limits: dict[str, Any] = {"recompile_limit": 64, "accumulated_recompile_limit": 1024}
        with torch._dynamo.config.patch(**limits, suppress_errors=False):
            results = compiled(*aliases)
        code, args, outputs = vars(last).pop("call", (None, (), ()))
        places, returned = ({id(x): at for at, x in enumerate(xs)} for xs in (aliases, outputs))
        is_plain = all(id(x) in places or isinstance(x, int) for x in args)
        if code and is_plain and all(id(x) in returned for x in results):
            if len(known) >= MOST_LAYOUTS:
                known.clear()
            picks = [(places.get(id(x)), None if id(x) in places else x) for x in args]
            known[layouts] = GlobalStateGuard(), code, picks, [returned[id(x)] for x in results]
        return results

    def call(*tensors: Tensor, memo: dict[None, Any] | None = None) -> Sequence[Tensor]:
        if not (memo and (found := memo[None])[0].check()):
            layouts = tensors[0].device, *[(t.shape, t.stride(), t.dtype) for t in tensors]
            if (found := known.get(layouts)) is None or not found[0].check():
                return through_dynamo(layouts, tensors)
            if memo is not None:
                memo[None] = found
        _, code, picks, order = found
        outputs = code(*[size if at is None else tensors[at] for at, size in picks])
        return [outputs[at] for at in order]

    return call


def _sharing_operands() -> contextlib.AbstractContextManager[Any]:
    """In a mask or score change, Inductor writes out an operand again at each use, and removes the
    copies afterwards. That takes time exponential in the depth, so hand it each value once.
    """
    from unittest.mock import patch

    from torch._inductor.ir import Pointwise
    from torch._inductor.subgraph_lowering import PointwiseSubgraphLowering
    from torch._inductor.virtualized import V

    make_loader, values = Pointwise.make_loader, dict[Any, Any]()

    def make_sharing_loader(operand: Any) -> Any:
        def load(index: Any) -> Any:
            key = id(operand), id(handler := V.get_ops_handler()), *index
            if key not in values:
                values[key] = loader(index), operand, handler  # keeps their ids from reuse
            return values[key][0]

        loader = make_loader(operand)
        return load if isinstance(V.graph, PointwiseSubgraphLowering) else loader

    return patch.object(Pointwise, "make_loader", make_sharing_loader)


def fused(
    function: Callable[..., Sequence[Tensor]], key: object = None
) -> Callable[..., Sequence[Tensor]]:
    """Element-wise work as one launch where Inductor emits Triton, and as it is elsewhere."""
    compiled: list[Callable[..., Sequence[Tensor]]] = []

    def varying(tensors: Sequence[Tensor]) -> list[range]:
        return [range(min(t.ndim, 3)) for t in tensors]  # all but the head size

    @functools.wraps(function)
    def call(*tensors: Tensor) -> Sequence[Tensor]:
        if not has_triton(tensors[0].device):
            return function(*tensors)
        if not compiled:
            compiled.append(compile_apart(lambda *x: function(*x), (name, key), varying))
        try:
            return compiled[0](*tensors)
        except compile_errors():  # as flex does on such a machine, which is reported there
            compiled[0] = function
            return function(*tensors)

    name = f"{function.__module__}.{function.__qualname__}"
    return call


def compile_errors() -> tuple[type[Exception], ...]:
    from torch._dynamo.exc import TorchDynamoException

    return (TorchDynamoException,)


def compiled_graphs() -> int:
    """How many graphs Dynamo has compiled in this process."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def has_triton(device: torch.device) -> bool:
    """Whether Inductor emits Triton for this device. On a CPU it does under the interpreter."""
    if device.type == "cpu":  # importing Inductor takes seconds, and it cannot be set unimported
        return getattr(sys.modules.get("torch._inductor.config"), "cpu_backend", None) == "triton"
    from torch.utils import _triton

    if device.type == "cuda" and not torch.cuda.is_available():  # `explain` asks about one
        return _triton.has_triton_package()
    return device.type == "cuda" and _triton.has_triton()


# flex_attention's two operators. Its public function ties backward to the forward's own output,
# but one stage of a context-parallel pass needs backward against the merged output.


def _flex_options(**options: Any) -> dict[str, Any]:
    fixed = {"PRESCALE_QK": False, "ROWS_GUARANTEED_SAFE": False, "BLOCKS_ARE_CONTIGUOUS": False}
    return {**fixed, "BACKEND": "TRITON", "WRITE_DQ": True, "OUTPUT_MAX": False, **options}


@functools.lru_cache(maxsize=256)
def flex_default_tile(
    capability: tuple[int, int], backward: bool, dtype: torch.dtype, *sizes: int
) -> tuple[int, int, int, int]:
    """A block's own tokens, those of one step, its warps and its stages, as torch would choose them
    for the queries' length and the two head sizes.
    """
    from unittest.mock import patch

    from torch._inductor.virtualized import V

    choose = getattr(V.choices, f"get_flex_attention_{'bwd' if backward else 'fwd'}_configs")
    known = dict(zip(("seq_len", "head_dim", "v_head_dim"), sizes, strict=True), dtype=dtype)
    taken = inspect.signature(choose).parameters  # which differ by version
    with patch("torch.cuda.get_device_capability", lambda *_, **__: capability):
        tile = choose(**{name: x for name, x in known.items() if name in taken})[-1]
    sides = (tile.block_n1, tile.block_m1) if backward else (tile.block_m, tile.block_n)
    return *sides, tile.num_warps, tile.num_stages


def flex_forward(
    qkv: Sequence[Tensor],
    score_mod: Callable[..., Tensor],
    block_mask: Any,
    scale: float,
    buffers: tuple[tuple[Tensor, ...], tuple[Tensor, ...]],
    options: dict[str, Any],
) -> tuple[Tensor, ...]:
    """The output, and as the options ask, each row's log-sum-exp and largest score, in base 2."""
    out, lse, max_logits = torch.ops.higher_order.flex_attention(
        *qkv, score_mod, block_mask.as_tuple(), scale, _flex_options(**options), *buffers
    )
    return (out, lse, max_logits)[: 1 + options["OUTPUT_LOGSUMEXP"] + options["OUTPUT_MAX"]]


def flex_backward(
    qkv: Sequence[Tensor],
    saved: Sequence[Any],
    score_mod: Callable[..., Tensor],
    block_mask: Any,
    scale: float,
    buffers: tuple[tuple[Tensor, ...], tuple[Tensor, ...]],
    learned: Sequence[bool],
    options: dict[str, Any],
    addend: Callable[..., Tensor] | None = None,
) -> list[Tensor]:
    """Gradients of q, k, v and the learned buffers, given (out, lse, grad_out, grad_lse).

    `addend` takes `score_mod`'s arguments, and is added to the gradient of its result.
    """
    from torch._dispatch.python import suspend_functionalization
    from torch._higher_order_ops.flex_attention import create_fw_bw_graph
    from torch._subclasses.functional_tensor import disable_functional_mode
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    # The gradient's graph reads the learned buffers' sizes, and must get varying ones as inputs.
    shapes = (t.shape for t, wanted in zip(buffers[0], learned, strict=True) if wanted)
    sizes = tuple({str(n): n for shape in shapes for n in shape if not isinstance(n, int)}.values())

    def sized_score_mod(*args: Any) -> Tensor:
        return score_mod(*args[:5], *args[5 + len(sizes) :])

    def differentiated(*args: Any) -> Tensor:
        changed = sized_score_mod(*args)
        if addend and changed.requires_grad:
            more = addend(*args[:5], *args[5 + len(sizes) :]).detach()
            changed.register_hook(lambda grad: grad + more)
        return changed

    with torch.enable_grad():
        with suspend_functionalization(), disable_functional_mode(), disable_proxy_modes_tracing():
            device = qkv[0].device
            score = torch.zeros((), dtype=torch.float32, device=device, requires_grad=True)
            indices = [torch.zeros((), dtype=torch.int32, device=device) for _ in range(4)]
            examples = tuple(
                torch.empty(t.shape, dtype=t.dtype, device=device, requires_grad=wanted)
                for t, wanted in zip(buffers[0], learned, strict=True)
            )
        _, joint = create_fw_bw_graph(differentiated, (score, *indices), sizes + examples)  # type: ignore[arg-type]
    *grads, buffer_grads = torch.ops.higher_order.flex_attention_backward(
        *qkv,
        *saved,
        *(sized_score_mod, _keeping_zeros(joint) if options.get("BACKEND") == "FLASH" else joint),
        *(block_mask.as_tuple(), scale, _flex_options(**options)),
        *(sizes + buffers[0], buffers[1]),
    )
    # One that is only compared has no gradient, though torch 2.11's operator says that it has.
    slopes = joint.graph.output_node().args[0][5 + len(sizes) :]  # type: ignore[attr-defined]
    found = zip(buffers[0], buffer_grads[len(sizes) :], slopes, learned, strict=True)
    return grads + [torch.zeros_like(x) if s is None else g for x, g, s, wanted in found if wanted]


def tell_compiler(condition: Any) -> None:
    """A fact about sizes that are not compiled in."""
    torch._check(condition)


def flex_index(source: Tensor, indices: Sequence[Tensor]) -> Tensor:
    """A lookup whose gradient flex's backward kernel can accumulate."""
    from torch._dynamo._trace_wrapped_higher_order_op import mod_index

    return mod_index(source, list(indices))


def _keeping_zeros(joint: Any) -> Any:
    """FLASH also multiplies a hidden pair's zero by the score's slope there, which may be NaN."""
    graph, aten = joint.graph, torch.ops.aten
    grad, output = graph.find_nodes(op="placeholder")[5], graph.output_node()
    sloped, *others = output.args[0]
    if sloped is not grad:
        with graph.inserting_before(output):
            is_zero = graph.call_function(aten.eq.Scalar, (grad, 0))
            kept = graph.call_function(aten.where.self, (is_zero, grad, sloped))
        output.args = ([kept, *others],)
        joint.recompile()
    return joint


def assert_without_waiting(condition: Tensor, message: str) -> None:
    """A RuntimeError on a CPU, and an assertion on a GPU; a public check would wait for the GPU."""
    torch._assert_async(condition, message)


def version(tensor: Tensor) -> int:
    """How often a tensor was changed in place; nothing public tells. Inference tensors give 0."""
    return 0 if tensor.is_inference() else tensor._version


# Whole layers and tensor parallelism


def fused_all_gather_matmul(
    x: Tensor, matrix: Tensor, group: torch.distributed.ProcessGroup
) -> tuple[Tensor, Tensor]:
    """Async tensor parallelism's operators are registered by a private module."""
    import torch.distributed._symmetric_memory

    whole, (out,) = torch.ops.symm_mem.fused_all_gather_matmul(x, [matrix], 0, group.group_name)
    return whole, out.contiguous()


def fused_matmul_reduce_scatter(
    x: Tensor, matrix: Tensor, group: torch.distributed.ProcessGroup
) -> Tensor:
    import torch.distributed._symmetric_memory

    out = torch.ops.symm_mem.fused_matmul_reduce_scatter(x, matrix, "sum", 0, group.group_name)
    return out.contiguous()


def backward_pass_id() -> int:
    """Tells one run of autograd from the next; a parameter's hooks fire once in each."""
    return torch._C._current_graph_task_id()


def running_modules() -> Iterator[torch.nn.Module]:
    """Those that this thread is inside of, innermost first. Hooks could tell too, but compiled
    code would be traced again for them, or ignore them.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            yield frame.f_locals["self"]


# Where a module keeps its hooks and children; nothing public lists or swaps them in place.
FORWARD_PRE_HOOKS = "_forward_pre_hooks"
CHILDREN = "_modules"


def compiler_backend(backend: Any, inductor_options: dict[str, Any]) -> Any:
    """The function behind a torch.compile backend's name, so that it can be wrapped."""
    from torch._dynamo import lookup_backend

    function: Any = lookup_backend(backend)
    if backend != "inductor":
        return function
    import torch._inductor.config

    if unknown := set(inductor_options) - set(torch._inductor.config.get_config_copy()):
        raise ValueError(f"Inductor has no option {min(unknown)!r}; see torch._inductor.config")
    return functools.partial(function, config_patches=inductor_options)


def expect_any_length(tensor: Tensor) -> None:
    """Spare Dynamo the first graph, for the one length that it happens to see first."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def strict_compilation(recompile_limit: int) -> Any:
    """By default Dynamo ignores a hook that is added after tracing; have it trace again."""
    return torch._dynamo.config.patch(
        recompile_limit=recompile_limit, skip_nnmodule_hook_guards=False, suppress_errors=False
    )


def compile_failure(error: Exception, function: Any) -> tuple[str, str] | None:
    """("limit", the failed guard) or ("break", the place and cause), if Dynamo gave up."""
    import traceback

    from torch._dynamo import exc, utils

    if isinstance(error, exc.FailOnRecompileLimitHit):
        failures = utils.guard_failures.get(function.__code__)
        return "limit", str(failures[-1]).strip() if failures else "unknown"
    if isinstance(error, exc.Unsupported | exc.UserError | exc.UncapturedHigherOrderOpError):
        frames = traceback.format_list(getattr(error, "real_stack", None) or [])
        return "break", "".join(frames[-3:]) + str(error).strip().splitlines()[0]
    return None


def separate_aliased_outputs(graph: torch.fx.GraphModule) -> None:
    """Torch 2.11 has a traced `autograd.Function` return its intermediates too. Where one is the
    real output under another name, it takes that output's gradient, which is then lost.
    """
    for module in graph.modules():
        for call in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if call.target is not torch.ops.higher_order.autograd_function_apply:
                continue
            body = getattr(module, call.args[0].target)
            end = body.graph.output_node()
            outputs, saved = end.args[0]
            if not isinstance(outputs, tuple | list):
                continue
            used = {user.args[1] for user in call.users if user.users}
            values = [node.meta.get("example_value") for node in outputs]
            with body.graph.inserting_before(end):
                outputs = [
                    body.graph.call_method("clone", (node,))
                    if i not in used and any(values[i] is values[j] for j in used)
                    else node
                    for i, node in enumerate(outputs)
                ]
            end.args = ((tuple(outputs), saved),)
            body.recompile()


# The operators behind scaled_dot_product_attention, which alone return the log-sum-exp.


def sdpa_kernel_for(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> str:
    """The fused kernel that torch would take on this GPU, in its own order of preference."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    names = {
        SDPBackend.FLASH_ATTENTION: "flash",
        SDPBackend.CUDNN_ATTENTION: "cudnn",
        SDPBackend.EFFICIENT_ATTENTION: "efficient",
    }
    with sdpa_kernel([*names, SDPBackend.MATH]):
        choice = torch._fused_sdp_choice(q, k, v, None, 0.0, causal, enable_gqa=True)
    return names.get(SDPBackend(choice), "efficient")


def _for_efficient_kernel(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Any, ...]:
    """CUDA's memory-efficient kernel takes no grouped heads, and needs aligned mask rows."""
    if q.shape[1] != k.shape[1]:
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    if bias is not None:
        bias = torch.nn.functional.pad(bias, (0, -k.shape[2] % 16))[..., : k.shape[2]]
        bias = bias.expand(*q.shape[:3], -1)
    return q, k, v, bias


def sdpa_forward(
    kernel: str, qkv: Sequence[Tensor], bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """`kernel` is "cpu" or a result of `sdpa_kernel_for`; "flash" and "cudnn" take no bias."""
    aten, (q, k, v) = torch.ops.aten, qkv
    if kernel == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu(
            *qkv, 0.0, causal, attn_mask=bias, scale=scale
        )
    if kernel == "flash":
        found = aten._scaled_dot_product_flash_attention(*qkv, 0.0, causal, scale=scale)
    elif kernel == "cudnn":
        found = aten._scaled_dot_product_cudnn_attention(*qkv, None, True, 0.0, causal, scale=scale)
    else:
        given = _for_efficient_kernel(q, k, v, bias)
        found = aten._scaled_dot_product_efficient_attention(*given, True, 0.0, causal, scale=scale)
    return found[0], found[1].flatten(2)[:, :, : q.shape[2]]


def sdpa_backward(
    kernel: str,
    qkv: Sequence[Tensor],
    saved: Sequence[Tensor],
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> Sequence[Tensor]:
    """Gradients of q, k and v, given (out, lse, grad_out)."""
    aten, (q, k, v), (out, lse, grad_out) = torch.ops.aten, qkv, saved
    if kernel == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad_out, *qkv, out, lse, 0.0, causal, attn_mask=bias, scale=scale
        )
    unpacked = None, None, q.shape[2], k.shape[2], 0.0, causal
    if kernel == "flash":
        no_rng = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)
        return aten._scaled_dot_product_flash_attention_backward(
            grad_out, *qkv, out, lse.contiguous(), *unpacked, *no_rng, scale=scale
        )
    if kernel == "cudnn":
        no_rng = q.new_empty((), dtype=torch.int64), q.new_empty((), dtype=torch.int64)
        # Torch caches cuDNN's graph by the strides of q, k and v, and takes these to follow q's.
        order = sorted(range(4), key=q.stride().__getitem__, reverse=True)
        like = functools.partial(
            torch.empty_permuted, out.shape, order, dtype=q.dtype, device=q.device
        )
        out, grad_out = (
            x if x.permute(order).is_contiguous() else like().copy_(x) for x in (out, grad_out)
        )
        lse = lse.contiguous()[..., None]
        return aten._scaled_dot_product_cudnn_attention_backward(
            grad_out, *qkv, out, lse, *no_rng, None, *unpacked, scale=scale
        )
    lse = torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=math.inf).contiguous()
    out = out.transpose(1, 2).contiguous().transpose(1, 2)  # it assumes its own output's layout
    no_seed = torch.zeros((), dtype=torch.int64, device="cpu")
    dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
        *(grad_out, *_for_efficient_kernel(q, k, v, bias), out, lse, no_seed, no_seed),
        *(0.0, [True, True, True, False], causal),
        scale=scale,
    )
    if q.shape[1] == k.shape[1]:
        return dq, dk, dv
    return [dq, *(g.unflatten(1, (k.shape[1], -1)).sum(2) for g in (dk, dv))]


# The operators behind `varlen_attn`, whose own backward takes no merged output and drops the
# log-sum-exp's gradient. `packing` is both sides' offsets and limits to their lengths.


def _flash_options(window: tuple[int, int], scale: float) -> tuple[bool, dict[str, Any]]:
    sides = {"window_size_left": window[0], "window_size_right": window[1]}
    return window == (-1, 0), {"scale": scale, **sides}


def flash_forward(
    qkv: Sequence[Tensor], packing: Sequence[Any], window: tuple[int, int], scale: float
) -> Sequence[Tensor]:
    causal, options = _flash_options(window, scale)
    attend = torch.ops.aten._flash_attention_forward
    return attend(*qkv, *packing, 0.0, causal, False, **options)[:2]


def flash_backward(
    qkv: Sequence[Tensor],
    saved: Sequence[Tensor],
    packing: Sequence[Any],
    window: tuple[int, int],
    scale: float,
) -> Sequence[Tensor]:
    (out, lse, grad_out), (causal, options) = saved, _flash_options(window, scale)
    no_rng = out.new_empty(2, dtype=torch.uint64), out.new_empty((), dtype=torch.uint64)
    return torch.ops.aten._flash_attention_backward(
        grad_out, *qkv, out, lse, *packing, 0.0, causal, *no_rng, **options
    )


@functools.cache
def cudnn_version() -> int | None:
    """The public function raises if the library differs from the one that torch was built with."""
    return torch._C._cudnn.getVersionInt() if hasattr(torch._C, "_cudnn") else None


def cudnn_takes_packed_input() -> bool:
    """From these versions on, `varlen_attn` uses it."""
    return torch.__version__ >= "2.14" and (cudnn_version() or 0) >= 91800


def cudnn_forward(
    qkv: Sequence[Tensor], packing: Sequence[Any], causal: bool, scale: float
) -> Sequence[Tensor]:
    attend = torch.ops.aten._cudnn_attention_forward
    return attend(*qkv, None, *packing, True, 0.0, causal, False, scale=scale)[:2]


def cudnn_backward(
    qkv: Sequence[Tensor],
    saved: Sequence[Tensor],
    packing: Sequence[Any],
    causal: bool,
    scale: float,
) -> Sequence[Tensor]:
    out, lse, grad_out = saved
    no_rng = out.new_empty(2, dtype=torch.uint64)
    return torch.ops.aten._cudnn_attention_backward(
        grad_out, *qkv, out, lse, no_rng, no_rng, None, *packing, 0.0, causal, scale=scale
    )


def balancer_order(
    world_size: int, lengths: list[int] | None = None, block_mask: Any = None
) -> Tensor:
    """The token order of torch's own context parallelism, which the benchmark sets beside ours."""
    from torch.distributed.tensor.experimental._context_parallel import _load_balancer as torchs

    balancer: Any
    if lengths is None:
        balancer = torchs._PTRRLoadBalancer(block_mask, world_size)
    elif len(lengths) == 1:
        balancer = torchs._HeadTailLoadBalancer(lengths[0], world_size, "cpu")
    else:
        balancer = torchs._PerDocumentHeadTailLoadBalancer([lengths], world_size, "cpu")
    return balancer._generate_indices()[0].long()


# The host benchmark's stand-ins for a GPU and for other ranks. Both last as long as the process.


def skip_launches() -> list[Any]:
    """Compile for CPU tensors as for a GPU, and list each Triton launch in place of making it."""
    import torch._inductor.lowering  # flex's own lowering cannot be imported first
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch.nn.attention import flex_attention
    from torch.utils import _triton

    launches: list[Any] = []
    vars(_triton).update(has_triton=lambda *_, **__: True, triton_hash_with_backend=lambda: "none")
    vars(flex_attention).update(_validate_device=lambda *_: None)
    vars(torch).update(_assert_async=lambda *_: None)  # results are uninitialised memory
    config.cpu_backend, config.compile_threads, config.cpp.vec_isa_ok = "triton", 1, False
    config.force_disable_caches = True  # a cached kernel would need a driver
    CachingAutotuner.run = lambda kernel, *_, **__: launches.append(kernel)  # type: ignore[method-assign]
    CachingAutotuner.precompile = lambda *_, **__: None  # type: ignore[method-assign]
    lowering = inspect.getmodule(torch._inductor.kernel.flex.flex_attention)
    vars(sys.modules["torch._inductor.kernel.flex.flex_decoding"]).update(get_split_k=lambda *_: 32)
    source = inspect.getsource(vars(lowering)["flex_attention"])
    exec(source.replace('query.get_device().type == "cpu"', "False", 1), vars(lowering))
    return launches


def join_absent_ranks(rank: int, size: int, device: torch.device) -> None:
    """Start a process group whose collectives return at once."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    backend = f"{device.type}:fake"
    torch.distributed.init_process_group(backend, rank=rank, world_size=size, store=FakeStore())
    exchange, nothing = torch.distributed.all_to_all_single, torch.empty(0, device=device)

    def all_to_all_single(output: Tensor, input: Tensor, *rest: Any, **options: Any) -> Any:
        """The fake one copies its input on the clock, and refuses to receive without sending."""
        options |= {"output_split_sizes": None, "input_split_sizes": None}
        options |= dict(zip(("group", "async_op"), rest[2:], strict=False))
        return exchange(nothing, nothing, **options)

    vars(torch.distributed).update(all_to_all_single=all_to_all_single)
