"""Build flex's Triton kernels and ours as for a GPU, with none present, and read them.

Nothing runs, and the counts are static. The patches last for the process, so call `building` only
in one started by `tests.ranks.launch`.
"""

import contextlib
import functools
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import torch

from flexattn_zoo import _torch
from flexattn_zoo.backends import flex, lists
from flexattn_zoo.backends.lists import launching
from tests.interpreter import flex_device

RESULTS = {"forward": {"out", "lse"}, "score": {"scores"}, "pick": {"indices"}}


class Built(NamedTuple):
    shared: int  # bytes
    tensor_columns: int  # of sm_100's tensor memory
    spilled: int  # bytes of a thread's stack
    loops: list[int]  # instructions in one trip of each loop that multiplies matrices
    loop_spills: int  # those of them that read or write the stack
    has_async_copies: bool
    has_tma: bool


def _read(binary):
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage, sass = (
            subprocess.check_output([tool, flag, file.name], text=True, stderr=subprocess.PIPE)
            for flag in ("-res-usage", "-sass")
        )
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+ )?(\w+)([^;]*);", sass)
    places, loops = {int(at, 16): n for n, (at, *_) in enumerate(lines)}, []
    for end, (_, name, operands) in enumerate(lines):
        if name == "BRA":
            body = lines[places[int(re.findall(r"0x\w+", operands)[-1], 16)] : end + 1]
            if any("MMA" in name for _, name, _ in body):
                loops.append({at: name for at, name, _ in body})
    # The one over a group's heads holds two others.
    loops = [loop for loop in loops if not any(other.keys() < loop.keys() for other in loops)]
    return Built(
        binary.metadata.shared,
        getattr(binary.metadata, "tmem_size", 0) or 0,
        int(re.search(r"STACK:(\d+)", usage)[1]),
        [*map(len, loops)],
        sum(name in ("LDL", "STL") for loop in loops for name in loop.values()),
        "LDGSTS" in sass,
        "UTMALDG" in sass,
    )


@contextlib.contextmanager
def building_lists(capability, keep=_read):
    """The name of each kernel that backend `lists` would compile, and what `keep` makes of it.

    Triton's own launcher decides what is a new kernel. With no `keep`, none is really compiled.
    Results are zeros. Unlike `building`, this leaves no patch behind.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    built, target = [], GPUTarget("cuda", capability[0] * 10 + capability[1], 32)
    absent = mock.Mock(get_current_device=lambda: target, get_current_target=lambda: target)
    keys, do_compile = set(), triton.JITFunction._do_compile

    def note(kernel, key, *rest):
        keys.add((kernel.__name__, key))
        return keep and do_compile(kernel, key, *rest)

    def build(kernel, grid, values, options):
        given, before = dict(zip(kernel.arg_names, values, strict=True)), len(keys)
        for name in RESULTS.get(kernel.__name__, ()):
            given[name].zero_()
        binary = kernel.warmup(*values, grid=grid, **options)
        if len(keys) > before:
            built.append((kernel.__name__, keep and keep(binary)))

    with (
        mock.patch.object(type(triton.runtime.driver), "active", absent),
        mock.patch.object(triton.JITFunction, "_do_compile", note),
        mock.patch.object(launching, "run", build),
        mock.patch.object(lists, "_absence", lambda _: None),
        mock.patch.object(lists.tiles, "capability", lambda _: capability),
    ):
        yield built


@functools.cache
def _compile_as_for_a_gpu():
    flex_device()
    from torch._inductor import choices, config, graph
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch.nn.attention import flex_attention

    _torch._flex_options = _torch._flex_options.func  # without the interpreter's tiles
    graph.should_assume_input_aligned = lambda _: True  # or no load would be vectorised
    for name in ("attn_fwd", "attn_bwd", "decode"):
        method = f"get_flex_{name}_configs"
        on_gpu = getattr(choices.CUDAConfigHeuristic(), method)
        setattr(choices.CPUConfigHeuristic, method, staticmethod(on_gpu))
    CachingAutotuner.precompile = lambda *_, **__: None
    config.force_disable_caches, flex_attention._validate_device = True, lambda *_: None
    return CachingAutotuner


@contextlib.contextmanager
def building(capability):
    """A list of the attention kernels that would be launched. Within a process, keep to one
    capability, since torch does not compile again for another.
    """
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    built = []

    def build(kernel, *args, **kwargs):
        for x in args:  # backward checks the forward's results
            if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.dtype == torch.bool):
                x.data.fill_(x.dtype == torch.bool)
        meta, config = kernel.triton_meta, kernel.configs[0]
        if "arg_KV_IDX" in meta["signature"]:
            constants, alignment = meta["constants"] | config.kwargs, meta["configs"][0]
            source = ASTSource(kernel.fn, meta["signature"], constants, alignment)
            options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
            options |= {"debug": True, "sanitize_overflow": False}  # as Inductor sets them
            target = GPUTarget("cuda", capability[0] * 10 + capability[1], 32)
            built.append(_read(triton.compile(source, target=target, options=options)))

    def prepare(program, shape, *more):
        return flex.Flex(program, shape._replace(is_cuda=True, gpu=capability), *more)

    with (
        mock.patch("torch.cuda.get_device_capability", lambda *_: capability),
        mock.patch.object(_compile_as_for_a_gpu(), "run", build),
        mock.patch.object(flex, "prepare", prepare),
        mock.patch.object(_torch, "assert_without_waiting", lambda *_: None),
    ):
        yield built
