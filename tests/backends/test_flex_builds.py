"""The kernels that flex generates from our formulas compile for an H100, with no GPU present."""

import pytest
import torch

import flexattn_zoo as fz
from tests.oracle import make_qkv
from tests.ranks import launch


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
    return [(len(asm["cubin"]) > 0, "sm_90" in asm["ptx"], "mma" in asm["ptx"]) for asm in built]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels really run on this machine")
def test_forward_and_backward_build_for_sm90():
    assert launch(1, {"build": (build_for_sm90,)}, backend=None)["build"] == [[(True,) * 3] * 2]
