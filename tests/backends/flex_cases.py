"""What runs in the process whose flex_attention is patched onto Triton's interpreter."""

import itertools
import random

import torch

import flexattn_zoo as fz
from flexattn_zoo._torch import compiled_graphs
from flexattn_zoo.backends.flex.layouts import ORDERS, PLAIN
from tests.backends import cases
from tests.interpreter import ENVIRONMENT, flex_device
from tests.oracle import (
    assert_matches,
    dense_attention,
    indices,
    make_qkv,
    same_document,
    with_gradients,
)
from tests.ranks import launch

OF_SHAPES = [cases.causal_alibi, cases.head_sizes, cases.strided_inputs]


def run(listed, **environment):
    return launch(1, listed, env=ENVIRONMENT | environment, backend=None, timeout=850)


def general(case, dtype, options):
    case("flex", {"dtype": dtype, "device": flex_device()}, **options)
    return fz.backends.last_used()


def stored_as(x, order):
    return x.permute(order).contiguous().permute([*map(order.index, PLAIN)])


def hosts_layouts(backend, tensors):
    """Each of q, k and v in a layout of its own. Lengths after the first share their kernels."""
    for n, compiles in ((20, 2), (131, 2), (140, 0)):
        (q, k), before = indices(n), compiled_graphs()
        assert_matches(
            lambda *x: cases.attend(backend, fz.causal())(*map(stored_as, x, ORDERS[::-1])),
            lambda *x, q=q, k=k: dense_attention(*x, k <= q),
            make_qkv(n, batch=2, heads=2, v_dim=32, **tensors),
        )
        assert compiled_graphs() - before == compiles


def _qkv(*sizes, **more):
    return make_qkv(*sizes, heads=1, dtype=torch.float32, device=flex_device(), **more)


def what_people_write():
    """A power of the head, a comparison in half precision, and a small network, as in FIRE."""
    torch.manual_seed(0)
    layers = torch.nn.Linear(1, 2), torch.nn.Tanh(), torch.nn.Linear(2, 2)
    network, (q, k) = torch.nn.Sequential(*layers).to(flex_device()), indices(40)
    level = torch.linspace(0.3, 0.4, 40).bfloat16()

    def mask_mod(b, h, q, k):
        return (q >= k) & (q - k < 8 * 2**h) & ((level[q] + level[k] >= 0.7) | (q == k))

    def bias(q, k):
        return network((q - k).abs().log1p()[..., None].to(flex_device()))

    qkv = make_qkv(40, dtype=torch.float32, device=flex_device())
    variant = fz.from_flex(mask_mod, lambda s, b, h, q, k: s + bias(q, k)[h])
    got = fz.attention(*qkv, variant, backend="flex", return_lse=True)
    visible = mask_mod(0, torch.arange(2)[:, None, None], q, k)
    want = dense_attention(*qkv, visible, lambda s: s + bias(q, k).permute(2, 0, 1))
    leaves = [*qkv, *network.parameters()]
    got, want = with_gradients(got, leaves), with_gradients(want, leaves)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def drawn_formulas():
    tensors = {"dtype": torch.float32, "device": flex_device()}
    for seed in (304, 305, 306, 308):
        cases.drawn_formula("flex", tensors, seed, terms=3)


def forward_mode():
    qkv, (q, k) = tuple(x.detach() for x in _qkv(40)), indices(40)
    along = tuple(x.flip(2) for x in qkv)
    got = torch.func.jvp(lambda *x: fz.attention(*x, fz.causal(), backend="flex"), qkv, along)
    want = torch.func.jvp(lambda *x: dense_attention(*x, k <= q)[0], qkv, along)
    torch.testing.assert_close(got, want)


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


def new_trees():
    """One sequence, one prompt, several prompts, and forks at every depth."""
    generator, counts = torch.Generator().manual_seed(0), []
    drawn = torch.randint(2, (9, 20), generator=generator).tolist()
    one_prompt = [[1] * 130 + [n] * 30 for n in range(3)]
    for sequences in ([[1] * 256], one_prompt, [[n] * 70 for n in range(3)], drawn):
        tree, visible = fz.pack_tree(sequences, length=256), torch.eye(256, dtype=torch.bool)
        for path in tree.indices:
            visible[path[:, None], path] = path[:, None] >= path
        counts.append(_compiles(_qkv(256), tree.variant, visible, data=tree.data))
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
