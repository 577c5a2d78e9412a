"""The published methods against dense versions of their definitions."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import flexattn_zoo as fz
from tests.oracle import assert_matches, dense_attention, with_gradients
from tests.sparse import dense
from tests.sparse.cases import IDS, METHODS, WHOLE

pytestmark = pytest.mark.slow
sparse = fz.sparse
each_method = pytest.mark.parametrize("name", METHODS)


@each_method
@pytest.mark.parametrize("is_packed", [False, True], ids=["whole", "documents"])
def test_outputs_losses_and_gradients_equal_the_definition(name, is_packed):
    method, where = METHODS[name], {"data": {"document_ids": IDS}} if is_packed else {}
    assert_matches(
        lambda *x: method.ours(*x, **where),
        lambda *x: method.expected(IDS if is_packed else WHOLE, *x),
        method.inputs(*IDS.shape),
    )


@pytest.mark.parametrize("name", ["dsa", "nsa, overlapping", "qsa", "minimax"])
def test_a_variant_may_name_the_documents_itself(name):
    method, where = METHODS[name], {"data": {"document_ids": IDS}}
    leaves = method.inputs(*IDS.shape)
    got = method.ours(*leaves, variant="documents(causal())", **where)
    torch.testing.assert_close(got, method.expected(IDS, *leaves))


@each_method
def test_without_a_compiler_and_with_nan_in_the_padding(name, monkeypatch):
    method, plan = METHODS[name], fz.plan("documents()", 150, batch=2, data={"document_ids": IDS})
    leaves = method.inputs(*IDS.shape)
    want = with_gradients(method.expected(IDS, *leaves), leaves)
    real = (IDS >= 0)[..., None]
    # A gate multiplies the output outside any kernel.
    gates = {"nsa": 3, "qsa": 5, "vsa": 3}.get(name[:3])
    spoilt = [
        x if n >= len(method.shapes) or n == gates
        else x.detach().where(real if x.ndim == 3 else real[:, None], torch.nan).requires_grad_()
        for n, x in enumerate(leaves)
    ]  # fmt: skip
    torch.testing.assert_close(with_gradients(method.ours(*spoilt, plan=plan), spoilt), want)
    monkeypatch.setenv("CXX", "")
    plan = fz.plan("documents()", 150, batch=2, data={"document_ids": IDS})
    torch.testing.assert_close(with_gradients(method.ours(*spoilt, plan=plan), spoilt), want)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "vsa"])
def test_decoding_equals_the_full_pass(name):
    method = METHODS[name]
    leaves = [x.detach() for x in method.inputs(2, 100)]
    whole, count = method.ours(*leaves)[0], len(method.shapes)
    for first, end, cache in [(0, 1, 1), (15, 16, 16), (16, 17, 17), (70, 99, 99), (82, 83, 100)]:
        step = [
            x.narrow(x.ndim - 2, *((first, end - first) if n in method.of_queries else (0, cache)))
            for n, x in enumerate(leaves[:count])
        ]
        out = method.ours(*step, *leaves[count:], q_offset="end" if cache == end else first)[0]
        torch.testing.assert_close(out, whole[:, :, first:end])


def _save_products(context, operator, *args, **kwargs):
    return operator in (torch.ops.aten.bmm.default, torch.ops.flexattn_zoo.attention.default)


CHECKPOINTS = {
    "reentrant": {"use_reentrant": True},
    "plain": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": lambda: create_selective_checkpoint_contexts(_save_products),
    },
}


@pytest.mark.parametrize("name", ["dsa", "dsa, dense loss", "nsa", "csa", "minimax"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_recomputation_gives_the_same_gradients(name, kind):
    def gradients(run):
        leaves = METHODS[name].inputs(1, 90, torch.float32)
        out, loss = run(*leaves)
        (out.square().sum() + loss).backward()
        return [x.grad for x in leaves]

    ours = METHODS[name].ours
    got = gradients(lambda *x: checkpoint(ours, *x, **CHECKPOINTS[kind]))
    torch.testing.assert_close(got, gradients(ours), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["dsa", "minimax"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lower_precisions(name, dtype):
    method = METHODS[name]
    leaves = method.inputs(2, 150, dtype)
    out, loss = method.ours(*leaves)
    assert (out.dtype, loss.dtype) == (dtype, torch.float32)
    wide = [x.detach().double().requires_grad_() for x in leaves]
    wanted = with_gradients(method.expected(WHOLE, *wide), wide)
    for got, want in zip(with_gradients((out, loss), leaves), wanted, strict=True):
        assert (got - want).abs().max() <= 16 * torch.finfo(dtype).eps * want.abs().max()


def test_vsa_on_a_grid_that_its_cubes_do_not_divide():
    grid, cube = (3, 5, 6), (2, 4, 4)
    order = sparse.cube_order(grid, cube)
    t, y, x = torch.unravel_index(torch.arange(90), grid)

    def ours(*tensors):
        in_cubes = (z[:, :, order].where(order[:, None] >= 0, 7.0) for z in tensors)
        out = sparse.vsa(*in_cubes, 3, cube=32, real=order[None] >= 0)
        assert not out[:, :, order < 0].any()
        return out[:, :, order.argsort()[-90:]]

    cube_of = (t // 2 * 2 + y // 4) * 2 + x // 4
    leaves = dense.randn(*[(2, 2, 90, 16)] * 4)
    assert_matches(ours, lambda *z: dense.vsa(*z, 3, cube_of)[0], leaves)


def test_vsa_leaves_out_cubes_that_are_all_padding():
    real = torch.arange(64)[None] < 27
    assert_matches(
        lambda *x: sparse.vsa(*x, 1, cube=16, real=real)[:, :, :27],
        lambda *x: dense.vsa(*(y[:, :, :27] for y in x), 1, torch.arange(27) // 16)[0],
        dense.randn(*[(2, 2, 64, 16)] * 4),
    )


def test_qsa_counts_no_key_twice_where_the_mask_is_not_causal():
    q, k, v, index_q, index_k, _ = METHODS["qsa"].inputs(1, 30)
    out, _ = sparse.qsa(q, k, v, index_q, sparse.pool(index_k, 4), 100, fz.prefix_lm(16))
    visible = dense.tril(30) | (torch.arange(30) < 16)
    torch.testing.assert_close(out, dense_attention(q, k, v, visible)[0])


@pytest.mark.parametrize("name", ["dsa", "dsa, dense loss"])
def test_a_second_derivative_of_the_loss_is_an_error(name):
    leaves = METHODS[name].inputs(1, 30)
    (grad,) = torch.autograd.grad(METHODS[name].ours(*leaves)[1], leaves[3], create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(grad.square().sum() + leaves[3].sum(), leaves[3])


@fz.score
def lightning(score, b, h, q, k, *, weight):
    return weight[b, q, h] * score.relu()


def test_dsa_as_a_user_writes_it():
    def dsa(q, k, v, index_q, index_k, weight, count=20, mask=fz.causal()):  # noqa: B008
        chosen = sparse.top_k(index_q, index_k, mask & lightning(), count, data={"weight": weight})
        out, lse = sparse.attention(q, k, v, chosen, mask, return_lse=True)
        with torch.no_grad():
            p = sparse.probabilities(q, k, lse, chosen, mask)
        log_guess = chosen.scores.masked_fill(chosen.indices < 0, -1e30).log_softmax(-1)
        return out, (p.xlogy(p) - p * log_guess).sum(-1).mean()

    method = METHODS["dsa"]
    assert_matches(dsa, lambda *x: method.expected(WHOLE, *x), method.inputs(*WHOLE.shape))


def test_a_method_runs_inside_a_compiled_model():
    method = METHODS["dsa"]
    compiled = torch.compile(method.ours, backend="aot_eager")
    assert_matches(compiled, lambda *x: method.expected(WHOLE, *x), method.inputs(*WHOLE.shape))
