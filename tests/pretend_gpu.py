"""A second device on a machine with no GPU. `tests.pretend_counts` tells what a call costs on it.

Its tensors are plain ones on torch's spare backend. They say `is_cuda`, have real values and
autograd, and refuse to mix with host tensors as CUDA's do; only `device.type` is not "cuda". Each
operator runs on the host memory behind them.

`install` lasts for the process, so use the device only in one that `launch` starts.
"""

import contextlib
import functools
import importlib
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from flexattn_zoo import _torch
from flexattn_zoo.backends.lists import launching, selecting
from tests import interpreter, pretend_kernels, pretend_vendors, ranks
from tests.pretend_counts import note

NAME = "pretend"
aten, Key = torch.ops.aten, torch._C.DispatchKey
_HOST_KERNEL = torch._C.DispatchKeySet(Key.CPU)
_state = SimpleNamespace(triton=False, in_compiled=False, keys=None, libraries=[])


def launch(world_size, cases, **options):
    """`tests.ranks.launch`, with the device installed before the cases' modules are imported."""
    listed = {name: (_call, f.__module__, f.__name__, args) for name, (f, *args) in cases.items()}
    env = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    return ranks.launch(world_size, listed, env=env, **options)


def _call(module, function, args):
    install()
    return getattr(importlib.import_module(module), function)(*args)


@functools.cache
def install():
    """The device. Compiled functions run eagerly on it, except under `real_triton_kernels`."""
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    _setup_privateuseone_for_python_backend(NAME)
    getattr(torch, NAME).get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    torch.autograd.set_multithreading_enabled(False)
    torch.Tensor.is_cuda = property(lambda tensor: tensor.device.type in (NAME, "cuda"))
    torch.backends.cuda.can_use_flash_attention = pretend_kernels.can_use_flash_attention
    _describe_it()
    _lend_it_the_hosts_backend()
    _pretend_to_pin()
    _register_operators()
    _take_over_compiled_functions()
    _interpret_our_triton_kernels()
    pretend_kernels.make_eager_flex_follow_its_tables()
    return torch.device(NAME, 0)


def _describe_it():
    """Code that has seen `is_cuda` goes on to ask which GPU it is, as torch's broadcast does."""

    def answer(real, pretended, device=None):
        return pretended if getattr(device, "type", None) == NAME else real(device)

    for name, pretended in (("get_device_capability", (9, 0)), ("get_device_name", NAME)):
        setattr(torch.cuda, name, functools.partial(answer, getattr(torch.cuda, name), pretended))


# Memory. A device storage points at a host storage, which it keeps alive as an attribute.


def _is_on_device(tensor):
    return tensor.device.type == NAME


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _point(tensor, storage, like):
    place = (storage, like.storage_offset(), like.shape, like.stride())
    aten.set_.source_Storage_storage_offset.redispatch(_HOST_KERNEL, tensor, *place)
    return tensor


def _device_storage(memory):
    place = (memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage = torch._C._construct_storage_from_data_pointer(*place)
    storage._host_memory = memory
    return storage


def _pretend_to_pin():
    def pinned(tensor):
        tensor.untyped_storage()._is_pinned = True
        return tensor

    def pinning(factory):
        @functools.wraps(factory)
        def make(*args, pin_memory=False, **options):
            tensor = factory(*args, **options)
            return pinned(tensor) if pin_memory else tensor

        return make

    torch.Tensor.pin_memory = lambda tensor: pinned(tensor.clone())
    torch.Tensor.is_pinned = lambda tensor: hasattr(tensor.untyped_storage(), "_is_pinned")
    torch.empty, torch.zeros = pinning(torch.empty), pinning(torch.zeros)


class _Aliases:
    """Host aliases of one call's device tensors, and the way back for its results."""

    def __init__(self):
        self.storages = {}

    def on_host(self, tensor):
        if not _is_on_device(tensor):
            return tensor
        storage = tensor.untyped_storage()
        self.storages[storage._host_memory] = storage
        alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
        vars(alias).update(vars(tensor), _is_alias=True)  # with Dynamo's marks
        return _point(alias, storage._host_memory, tensor)

    def on_device(self, tensor, into=None):
        memory = tensor.untyped_storage()
        if memory not in self.storages or self.storages[memory].nbytes() != memory.nbytes():
            self.storages[memory] = _device_storage(memory)
        into = torch._C._acc.create_empty_tensor((0,), tensor.dtype) if into is None else into
        return _point(into, self.storages[memory], tensor)


# Operators

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
_FILLING = {"masked_fill", "masked_fill_", "index_fill", "index_fill_"}
_COPYING = {
    *("clone", "copy_", "_to_copy", "cat", "stack", "constant_pad_nd", "repeat", "roll", "flip"),
    *("index", "index_select", "gather", "index_copy_", "slice_backward", "select_backward"),
}
_FREE = {"resize_", "_unsafe_view", "unsafe_split", "_local_scalar_dense", "_fused_sdp_choice"}
_READING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _register_operators():
    libraries = {space: torch.library.Library(space, "IMPL") for space in ("aten", "c10d")}
    _state.libraries += libraries.values()
    stand_ins = pretend_kernels.SDPA | pretend_vendors.OPERATORS
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    generic = (Key.CompositeExplicitAutograd, Key.CompositeExplicitAutogradNonFunctional)
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, rest = full_name.partition("::")
        name, _, overload = rest.partition(".")
        if space not in libraries:
            continue
        stand_in, is_native = stand_ins.get(rest), has_kernel(full_name, Key.CPU)
        if not (stand_in or is_native or any(has_kernel(full_name, key) for key in generic)):
            continue
        op = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
        if op.is_view or (torch.Tag.inplace_view in op.tags and not name.startswith("resize")):
            if not is_native:
                continue
            kernel = functools.partial(op.redispatch, _HOST_KERNEL)  # it touches no memory
        else:
            kernel = functools.partial(_run, op, stand_in or op)
        libraries[space].impl(op, kernel, "PrivateUse1")
        if space == "c10d" and name != "barrier":
            kernel = functools.partial(_communicate, op)
            libraries[space].impl(op, kernel, "BackendSelect", with_keyset=True)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        libraries["aten"].impl("scaled_dot_product_attention", pretend_kernels.public_sdpa, key)


def _lend_it_the_hosts_backend():
    group, host = torch.distributed.ProcessGroup, torch.device("cpu")
    backend = group._get_backend
    group._get_backend = lambda self, device: backend(self, host if device.type == NAME else device)


def _communicate(op, keys, /, *args, **kwargs):
    """Sees the host's collectives too, since that is where ranks compare notes under gloo."""
    keys, tensors = keys.remove(Key.BackendSelect), _tensors(args)
    if not any(hasattr(tensor, "_is_alias") for tensor in tensors):
        is_payload = any(tensor.is_floating_point() for tensor in tensors)
        note("collectives" if is_payload else "comparisons", op.overloadpacket.__name__)
    return op.redispatch(keys, *args, **kwargs)


def _run(op, kernel, /, *args, **kwargs):
    name = op.overloadpacket.__name__
    given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    stays = kwargs.get("device") is None or kwargs["device"].type == NAME
    is_transfer = _check_devices(op, name, given, stays)
    aliases = _Aliases()
    on_host = {key: tree_map_only(torch.Tensor, aliases.on_host, x) for key, x in given.items()}
    if kwargs.get("device") is not None and stays:
        on_host["device"] = torch.device("cpu")
    values = list(on_host.values())
    result = kernel(*values[: len(args)], **{key: on_host[key] for key in kwargs})

    written = {}
    for argument in op._schema.arguments:
        if argument.is_write:
            pairs = (_tensors(side.get(argument.name)) for side in (on_host, given))
            for alias, tensor in zip(*pairs, strict=True):
                written[id(alias)] = tensor
                if alias.shape != tensor.shape:
                    aliases.on_device(alias, into=tensor)

    def back(tensor):
        if id(tensor) in written:
            return written[id(tensor)]
        return aliases.on_device(tensor) if stays else tensor

    result = tree_map_only(torch.Tensor, back, result)
    if not (op.namespace == "c10d" or is_transfer or name in _FREE or "empty" in name):
        note("launches", name)
        if name in _COPYING and isinstance(result, torch.Tensor) and result.is_floating_point():
            note("copies", name, result.numel())
    return result


def _check_devices(op, name, given, stays):
    """Refuse what CUDA refuses, and note where it waits. Returns whether this is a transfer."""
    if name in ("_to_copy", "copy_"):
        source = given.get("src", given["self"])
        if not isinstance(source, torch.Tensor):
            return False
        arrives = stays if name == "_to_copy" else _is_on_device(given["self"])
        if arrives == _is_on_device(source):
            return False
        if source.numel() and arrives and given.get("non_blocking"):
            note("uploads", "pinned" if source.is_pinned() else "pageable")
        elif source.numel():  # even a non-blocking download is of no use before a wait
            note("waits", "blocking upload" if arrives else "download")
        return True
    if "device" in given:  # a factory takes no more than sizes from its tensor
        return False
    indices = _tensors(given["indices"]) if name in _INDEXING else []
    others = [t for t in _tensors(given) if not any(t is index for index in indices)]
    is_indexed = op._schema.is_mutable or name in _INDEXING
    if any(t.is_cpu and (t.ndim or (is_indexed and t is given.get("self"))) for t in others):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")
    fills = "values" in given and given["values"].numel() == 1 and len(indices) == 1
    for index in indices:
        if index.is_cpu and index.ndim:
            note("waits", "index on the host")
        elif index.dtype == torch.bool and not fills:
            note("waits", "boolean index")
    if name in _FILLING and any(map(_is_on_device, _tensors(given["value"]))):
        note("waits", f"{name}'s value")
    if _READING & set(op.tags) and name not in _INDEXING and given.get("output_size") is None:
        note("waits", name)
    return False


# Compiled functions


@contextlib.contextmanager
def real_triton_kernels():
    """Compile for real, and interpret the kernels. Afterwards the CPU has Triton too.

    Gives a set that collects the names of the kernels that run.
    """
    from triton.runtime.interpreter import GridExecutor

    def run_and_name(executor, *args, **kwargs):
        names.add(executor.fn.__name__)
        return run(executor, *args, **kwargs)

    interpreter.flex_device()
    names, run = set(), GridExecutor.__call__
    with (
        mock.patch.object(_state, "triton", True),
        mock.patch.object(GridExecutor, "__call__", run_and_name),
    ):
        yield names


def _take_over_compiled_functions():
    compile_apart, has_triton = _torch.compile_apart, _torch.has_triton
    _state.keys = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
    )

    def compile_for_both(function, *args, **kwargs):
        return as_one_launch(function, compile_apart(function, *args, **kwargs))

    def has_triton_there(device):
        return device.type == NAME or _state.in_compiled or has_triton(device)

    _torch.compile_apart, _torch.has_triton = compile_for_both, has_triton_there


def _interpret_our_triton_kernels():
    def run_on_host(kernel, grid, values, options):
        if not all(map(_is_on_device, _tensors(values))):
            raise ValueError(f"a tensor of the kernel {kernel.__name__} is on the host")
        note("launches", kernel.__name__)
        interpreter.lists_device()
        with _disable_current_modes():
            run(kernel, grid, tree_map_only(torch.Tensor, _Aliases().on_host, values), options)

    run, launching.run = launching.run, run_on_host
    selecting.RANKED_QUERIES = selecting.SHORT_ROWS["QUERIES"] = 128  # it pays by the program


def as_one_launch(function, compiled):
    """Run `function`, or its `compiled` form, on the memory behind device tensors."""

    def eagerly(*args, memo=None):
        # Flex's backward is derived by autograd, which a custom operator has switched off.
        with (
            torch.inference_mode(False),
            torch._C._ForceDispatchKeyGuard(*_state.keys),
            torch.no_grad(),
        ):
            return function(*args)

    def call(*args, **kwargs):
        tensors = _tensors(args)
        if not any(map(_is_on_device, tensors)):
            return function(*args) if _state.in_compiled else compiled(*args, **kwargs)
        if strays := [i for i, tensor in enumerate(tensors) if not _is_on_device(tensor)]:
            raise RuntimeError(f"the tensors {strays} of a compiled function are on the host")
        note("launches", "compiled")
        aliases = _Aliases()
        with _disable_current_modes(), mock.patch.object(_state, "in_compiled", True):
            args = tree_map_only(torch.Tensor, aliases.on_host, args)
            results = (compiled if _state.triton else eagerly)(*args, **kwargs)
            return tree_map_only(torch.Tensor, aliases.on_device, results)

    return call


# Megatron


@contextlib.contextmanager
def as_megatrons_gpu():
    """Inside `on_cpu()`, send what Megatron puts on "cuda" to the device."""
    from flexattn_zoo.megatron import _private

    device, namespace = install(), ModuleType("torch_on_device")

    def allocate(factory, *args, pin_memory=False, **options):
        if str(options.get("device")).startswith("cuda"):
            options["device"] = device
        return factory(*args, **options)

    def type_(tensor, *args, **options):
        result = torch._C.TensorBase.type(tensor, *args, **options)
        return result.replace(NAME, "cuda") if isinstance(result, str) else result

    def move(module, function, recurse=True):
        """Torch makes new parameters for this backend, and would drop Megatron's attributes."""
        before = {name: vars(p) for name, p in module.named_parameters(recurse=False)}
        apply(module, function, recurse)
        for name, attributes in before.items():
            vars(getattr(module, name)).update(attributes)
        return module

    apply = torch.nn.Module._apply
    vars(namespace).update(vars(torch), __name__=namespace.__name__)
    for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
        setattr(namespace, name, functools.partial(allocate, getattr(torch, name)))
    namespace.device = lambda kind, *i: device if kind == "cuda" else torch.device(kind, *i)
    with contextlib.ExitStack() as stack:
        for patch in (
            *((module, "torch", namespace) for module in _private.modules_that_name_cuda()),
            (torch.cuda, "current_device", lambda: device),
            (torch.Tensor, "cuda", lambda tensor, *_, **options: tensor.to(device, **options)),
            (torch.Tensor, "type", type_),
            (torch.nn.Module, "_apply", move),
        ):
            stack.enter_context(mock.patch.object(*patch))
        yield device
