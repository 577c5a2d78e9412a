"""The kernels that flex generates from our formulas compile for an H100, with no GPU present."""

import sys

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.backends.flex import settings, tuned
from flexattn_zoo.bench import tuning
from tests.oracle import make_qkv
from tests.ranks import launch


def every_switch_on(name):
    sizes = dict(zip(tuned.SIZES[name], tuning.SIZES[name][0], strict=True))
    return sizes | dict.fromkeys(tuned.SWITCHES[name], True)


def build_for_sm90():
    """Send each kernel that would be launched to Triton's compiler instead."""
    import triton
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    from tests.interpreter import flex_device

    built = []

    def build(kernel, *args, **kwargs):
        for x in args:  # nothing runs, and backward checks the forward's results
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                x.data.zero_()
        meta, options = kernel.triton_meta, kernel.configs[0]
        if "flex_attention" in kernel.fn.__name__ and "tem_" in kernel.fn.__name__:
            source = ASTSource(kernel.fn, meta["signature"], meta["constants"] | options.kwargs)
            warps = {"num_warps": options.num_warps, "num_stages": options.num_stages}
            built.append(
                triton.compile(source, target=GPUTarget("cuda", 90, 32), options=warps).asm
            )

    flex_device()
    CachingAutotuner.run, CachingAutotuner.precompile = build, lambda *_, **__: None
    config.force_disable_caches = True
    qkv = make_qkv(256, heads=4, kv_heads=1, dim=128, dtype=torch.bfloat16)
    variant = fz.documents(fz.sliding_window(100) & fz.alibi())
    fz.attention(*qkv, variant, cu_seqlens=[0, 50, 256], backend="flex").sum().backward()
    sys.modules["torch._inductor.kernel.flex.flex_attention"].can_use_tma = lambda *_, **__: True
    with settings.trying({name: every_switch_on(name) for name in tuning.SIZES}):
        fz.attention(*qkv, fz.causal(), backend="flex").sum().backward()
    marks = ("sm_90", "mma", "cp.async.bulk.tensor")  # the last is TMA's load
    return [(len(asm["cubin"]) > 0, *(m in asm["ptx"] for m in marks)) for asm in built]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels really run on this machine")
def test_default_and_tuned_kernels_build_for_sm90():
    default, with_tma = (True, True, True, False), (True, True, True, True)
    (built,) = launch(1, {"build": (build_for_sm90,)}, backend=None)["build"]
    assert built == [default, default, with_tma, with_tma]
