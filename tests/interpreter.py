"""Run flex_attention's real Triton kernels and ours without a GPU, under Triton's interpreter.

That checks their logic and our tile tables, not their speed. The patches last for the process, so
call `flex_device` and `lists_device` only in one started by `tests.ranks.launch` with
`env=ENVIRONMENT`.
"""

import dataclasses
import functools
import importlib
import inspect
import os
import types
import warnings

import numpy as np
import torch

ENVIRONMENT = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}


@functools.cache
def flex_device():
    """The device on which `backend="flex"` now trains."""
    if torch.cuda.is_available():
        return "cuda"
    from torch.utils import _triton

    _triton.has_triton = lambda *_, **__: True
    _triton.triton_hash_with_backend = lambda: "interpreted"
    from torch._inductor import config

    config.cpu_backend, config.compile_threads = "triton", 1
    config.cpp.vec_isa_ok = False  # no C++ is built, so skip the slow probe of the compiler
    warnings.filterwarnings("ignore", "Could not find an active CPU backend")
    _send_cpu_tensors_to_the_triton_template()
    _let_interpreted_scalars_index()
    _use_gpu_sized_blocks()
    _interpret_libdevice()
    _reduce_many_rows_a_program()
    _take_maxima_in_numpy()
    if ENVIRONMENT.items() <= os.environ.items():  # not where kernels are built for a GPU
        _spare_the_interpreter_its_repeated_work()
    return "cpu"


@functools.cache
def lists_device():
    """The device on which `backend="lists"` now runs. Unlike flex, it needs no Inductor."""
    if torch.cuda.is_available():
        return "cuda"
    _let_interpreted_scalars_index()
    _interpret_libdevice()
    _interpret_bfloat16()
    _keep_comparisons_boolean()
    _spare_the_interpreter_its_repeated_work()
    np.seterr(all="ignore")  # a GPU makes NaN and infinity in silence
    return "cpu"


def _interpret_bfloat16():
    """The interpreter would multiply its bits as integers, and round it toward zero."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    dot, cast = InterpreterBuilder.create_dot, InterpreterBuilder.cast_impl

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast_impl(self, x, to):
        if to.scalar != tl.bfloat16:
            return cast(self, widened(x), to)
        rounded = torch.from_numpy(np.array(x.data)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(
        self, widened(a), widened(b), *rest
    )


def _keep_comparisons_boolean():
    """The interpreter labels them with their operands' type, and broadcasts a scalar as that."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    def binary_op(*args):
        result = original(*args)
        result.dtype = tl.int1 if result.data.dtype == bool else result.dtype
        return result

    original, InterpreterBuilder.binary_op = InterpreterBuilder.binary_op, binary_op


@functools.cache
def _spare_the_interpreter_its_repeated_work():
    """It would patch the whole language in each call, and check the range of each sum."""
    import triton.language as tl
    from triton.runtime import interpreter

    patch_lang, builder = interpreter._patch_lang, interpreter.interpreter_builder
    both = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    patch_lang(both)  # for good
    interpreter._patch_lang = lambda _: types.SimpleNamespace(restore=lambda: None)
    interpreter.InterpretedFunction.__call__ = lambda self, *x, **y: self.rewrite()(*x, **y)
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _send_cpu_tensors_to_the_triton_template():
    importlib.import_module("torch._inductor.lowering")
    module = importlib.import_module("torch._inductor.kernel.flex.flex_attention")
    head, test, tail = inspect.getsource(module.flex_attention).partition(
        'query.get_device().type == "cpu"'
    )
    assert test, "torch's lowering no longer picks its C++ kernel this way"
    exec(head + "False" + tail, vars(module))
    # It would count the GPU's multiprocessors.
    importlib.import_module("torch._inductor.kernel.flex.flex_decoding").get_split_k = lambda *_: 3


@functools.cache
def _let_interpreted_scalars_index():
    """Recent NumPy refuses int() of a one-element array, which the interpreter's loops rely on."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def _reduce_many_rows_a_program():
    """The interpreter takes a kernel's first config, which for a reduction is one row a program."""
    from torch._inductor.runtime import triton_heuristics

    original = triton_heuristics._persistent_reduction_configs

    def widest_first(*args, **kwargs):
        return sorted(original(*args, **kwargs), key=lambda config: -config.kwargs.get("XBLOCK", 1))

    triton_heuristics._persistent_reduction_configs = widest_first


def _take_maxima_in_numpy():
    """The interpreter would call Inductor's own `maximum` once for each element."""
    import numpy as np
    from triton.runtime.interpreter import ReduceOps

    original = ReduceOps.apply_impl

    def apply_impl(self, inputs):
        if self.combine_fn.fn.__name__ == "maximum":
            return self.min_max(inputs[0], val_reduce_op=np.max, idx_reduce_op=None)
        return original(self, inputs)

    ReduceOps.apply_impl = apply_impl


@functools.cache
def _interpret_libdevice():
    """The interpreter leaves out the GPU's maths library, whose functions then return None."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime.interpreter import TensorHandle

    def interpreted(function, x, *more):
        arrays = (np.array(y.handle.data) for y in (x, *more))
        result = function(*map(torch.from_numpy, arrays)).numpy()
        if result.dtype == bool:
            kind = tl.block_type(tl.int1, x.shape) if x.shape else tl.int1
            return tl.tensor(TensorHandle(result, tl.int1), kind)
        return tl.tensor(TensorHandle(result, x.handle.dtype), x.type)

    for name in dir(libdevice) if ENVIRONMENT.items() <= os.environ.items() else ():
        function = getattr(torch, {"nearbyint": "round"}.get(name, name), None)
        if inspect.isbuiltin(function):
            setattr(libdevice, name, functools.partial(interpreted, function))


def _use_gpu_sized_blocks():
    """Torch's default for a CPU is 16 x 16 in backward, and the interpreter pays by the block."""
    from flexattn_zoo import _torch

    forward = {"BLOCK_M": 128, "BLOCK_N": 64}
    backward = {"BLOCK_M1": 64, "BLOCK_N1": 128, "BLOCK_M2": 128, "BLOCK_N2": 64}
    _torch._flex_options = functools.partial(_torch._flex_options, **forward, **backward)
