"""The kernels of backend `lists` fit each GPU at real models' head shapes."""

import functools

import pytest
import torch

import flexattn_zoo as fz
from tests.builds.test_triton import SHARED_MEMORY, TENSOR_COLUMNS
from tests.machine_code import building_lists
from tests.ranks import launch

N, HALF = 256, torch.bfloat16
LOOP_SPILLS = 40  # accesses to the stack in one trip, in half precision
sparse, pytestmark = fz.sparse, pytest.mark.skipif(torch.cuda.is_available(), reason="they run")


def zeros(*sizes, dtype=HALF):
    return torch.zeros(1, *sizes, dtype=dtype, requires_grad=True)


def dsa():
    k, index = zeros(1, N, 576), (zeros(64, N, 128), zeros(1, N, 128), zeros(N, 64))
    return sum(sparse.dsa(zeros(128, N, 576), k, k[..., :512], *index, backend="lists"))


def listed(heads, dim, v_dim, dtype=HALF, variant="causal()", **options):
    """V is no view of K, as after an exchange between ranks."""
    q, k, v = (zeros(n, N, size, dtype=dtype) for n, size in ((heads, dim), (1, dim), (1, v_dim)))
    indices = torch.arange(2).expand(1, 1, N, 2)
    return sparse.attention(q, k, v, indices, variant, backend="lists", **options)


def nsa():
    tensors = zeros(64, N, 192), zeros(4, N, 192), zeros(4, N, 128), zeros(64, N, 3)
    return sparse.nsa(*tensors, stride=16, backend="lists")


def minimax():
    tensors = (zeros(heads, N, 128) for heads in (64, 4, 4, 4, 1))
    return sum(sparse.minimax(*tensors, backend="lists"))


def everything():
    table, seen = zeros(24, 2 * N), torch.rand(24, N, N) < 0.5
    variant = fz.from_flex(
        lambda b, h, q, k: seen[h, q, k], lambda s, b, h, q, k: s + table[0, h, (q - k) // 2]
    )
    torch.use_deterministic_algorithms(True)
    try:
        return listed(24, 72, 40, torch.float16, variant & fz.softcap(5.0), dropout_p=0.1)
    finally:
        torch.use_deterministic_algorithms(False)


MODELS = {
    "dsa": dsa,
    "dsa, values apart": functools.partial(listed, 128, 576, 512),
    "nsa": nsa,
    "minimax": minimax,
    "vsa": lambda: sparse.vsa(*(zeros(2, N, 128) for _ in range(4)), 2, backend="lists"),
    "moba": lambda: fz.attention(
        *(zeros(2, N, 128) for _ in "qkv"), "moba(16, 3)", backend="lists"
    ),
    "everything": everything,
    "float32": functools.partial(listed, 64, 128, 128, torch.float32),
    "float32, latent": functools.partial(listed, 128, 576, 512, torch.float32),
}
CASES = [((9, 0), name) for name in MODELS]
CASES += [(capability, name) for capability in ((8, 0), (10, 0)) for name in ("dsa", "nsa")]


def built(capability, name):
    with building_lists(capability) as kernels:
        MODELS[name]().sum().backward()
    return kernels


@pytest.mark.parametrize(("capability", "name"), CASES, ids=str)
def test_it_fits(capability, name):
    (kernels,) = launch(1, {"": (built, capability, name)}, backend=None)[""]
    print(capability, name, *kernels, sep="\n  ")
    assert {"forward", "backward"} <= dict(kernels).keys()
    for _, kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[capability]
        assert kernel.tensor_columns <= TENSOR_COLUMNS
        if capability == (9, 0) and not name.startswith(("float32", "everything")):
            assert kernel.has_async_copies or not kernel.loops
            assert kernel.loop_spills <= LOOP_SPILLS
