"""What runs in the process whose flex_attention is patched onto Triton's interpreter."""

import itertools
import random

import torch

import flexattn_zoo as fz
from flexattn_zoo._torch import compiled_graphs
from tests.interpreter import flex_device
from tests.oracle import assert_matches, dense_attention, indices, make_qkv, same_document


def general(case, dtype, options):
    case("flex", {"dtype": dtype, "device": flex_device()}, **options)
    return fz.backends.last_used()


def _qkv(*sizes, **more):
    return make_qkv(*sizes, heads=1, dtype=torch.float32, device=flex_device(), **more)


def moba():
    variant = fz.moba(32, 3)
    assert_matches(
        lambda *x: fz.attention(*x, variant, backend="flex"),
        lambda *x: fz.attention(*x, variant, backend="reference"),
        _qkv(150),
    )


@torch.no_grad()
def _compiles(qkv, variant, visible, **options):
    before = compiled_graphs()
    got = fz.attention(*qkv, variant, backend="flex", **options)
    torch.testing.assert_close(got, dense_attention(*qkv, visible)[0])
    return compiled_graphs() - before


def new_lengths_and_boundaries():
    rng, counts = random.Random(0), []
    longest = 3000 if flex_device() == "cuda" else 300  # the interpreter is slow
    for _ in range(30):
        n, size = rng.randint(200, longest), rng.randint(1, 50)
        cuts, (q, k) = [0, *sorted(rng.sample(range(n), rng.randint(1, 5))), n], indices(n)
        visible = same_document(cuts) & (k <= q) & (q - k < size)
        variant = fz.documents(fz.sliding_window(size))
        counts.append(
            _compiles(_qkv(n, batch=rng.randint(1, 3)), variant, visible, cu_seqlens=cuts)
        )
    return counts


def closures_and_decoding_steps():
    counts, k = [], torch.arange(512)
    for size, at in zip((5, 64, 70, 3), (0, 127, 128, 300), strict=True):
        variant = fz.from_flex(lambda b, h, q, k, size=size: (q >= k) & (q - k < size))
        counts.append(_compiles(_qkv(1, 512), variant, (k <= at) & (at - k < size), q_offset=at))
    return counts


def twelve_variants():
    settings = torch._dynamo.config.recompile_limit, torch._dynamo.config.suppress_errors
    counts, (q, k) = [], indices(16)
    forms = itertools.product(
        (torch.add, torch.bitwise_xor, torch.maximum), (torch.lt, torch.le, torch.gt, torch.ne)
    )
    for combine, compare in forms:

        def mask_mod(b, h, q, k, combine=combine, compare=compare):
            return compare(combine(q, k), 9)

        counts.append(_compiles(_qkv(16), fz.from_flex(mask_mod), mask_mod(0, 0, q, k)))
    assert settings == (torch._dynamo.config.recompile_limit, torch._dynamo.config.suppress_errors)
    return counts


def inside_a_compiled_function():
    q, k = indices(129)
    plan = fz.plan(fz.causal(), 129)
    compiled = torch.compile(
        lambda *x: fz.attention(*x, plan, backend="flex", scale=0.3),
        fullgraph=True,
        backend="aot_eager",
    )
    qkv = make_qkv(129, dtype=torch.float32, device=flex_device())
    assert_matches(compiled, lambda *x: dense_attention(*x, k <= q, scale=0.3)[0], qkv)
    return fz.backends.last_used()
