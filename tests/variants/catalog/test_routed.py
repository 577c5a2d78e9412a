"""Masks that a router or the keys themselves direct."""

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.formula.evaluate import Formula
from flexattn_zoo.variants.catalog.examples import example, sample
from tests.oracle import assert_matches, make_qkv, with_gradients
from tests.variants.examples import comparison, seen

BACKENDS = ["tiled", "reference"]


@pytest.mark.parametrize("name", ["same_expert", "routed_subset", "dilated_window"])
def test_scattered_tokens_are_regrouped_and_keep_their_positions(name):
    variant, data = example(name, 600, batch=2)
    variant = fz.dilated_window(500, 5) if name == "dilated_window" else variant
    assert fz.plan(variant, 600, batch=2, data=data).planned.mask.regrouped is not None
    assert_matches(*comparison(variant & fz.alibi(), data, 600, heads=2, backend="tiled"))


def test_a_routed_subset_equals_attention_on_the_gathered_tokens():
    selected, (q, k, v) = sample("selected", 300), make_qkv(300)
    out = fz.attention(q, k, v, fz.causal() & fz.routed_subset(), data={"selected": selected})
    gathered = (x[:, :, selected[0]] for x in (q, k, v))
    alone = torch.nn.functional.scaled_dot_product_attention(*gathered, is_causal=True)
    torch.testing.assert_close(out[:, :, selected[0]], alone)
    assert not out[:, :, ~selected[0]].any()


@pytest.mark.parametrize("all_or_none", [True, False])
def test_a_router_may_select_all_or_none(all_or_none):
    data = {"selected": torch.full((2, 140), all_or_none)}
    assert_matches(*comparison(fz.causal() & fz.routed_subset(), data, 140))


def test_one_plan_serves_each_steps_routes():
    variant, qkv = fz.causal() & fz.same_expert(), make_qkv(300)
    plan = fz.plan(variant, 300)
    for seed in range(3):
        expert = sample("expert", 300, seed=seed)
        out = fz.attention(*qkv, plan, data={"expert": expert})
        visible = (expert == expert.T).tril()
        want = torch.nn.functional.scaled_dot_product_attention(*qkv, visible)
        torch.testing.assert_close(out, want)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [32, 48])
def test_moba_of_one_block_is_chunked_and_of_all_is_causal(size, backend):
    qkv = make_qkv(200)
    for top_k, plain in ((1, fz.chunked(size)), (999, fz.causal())):
        got, want = (
            with_gradients(fz.attention(*qkv, variant, backend=backend), qkv)
            for variant in (fz.moba(size, top_k), plain)
        )
        torch.testing.assert_close(got, want, rtol=0, atol=1e-12)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [32, 48])
def test_mobas_ties_go_to_the_earliest_blocks_in_both_passes(size, dtype, backend):
    ours, dense, (q, k, v) = comparison(fz.moba(size, 3), {}, 250, dtype=dtype, backend=backend)
    k = k[:, :, :1].expand_as(k).detach().clone().requires_grad_()
    assert_matches(ours, dense, [q, k, v])
    last = seen(fz.moba(size, 3), 250, backend=backend)[0, 0, -1]
    assert last.nonzero().flatten().tolist() == [*range(2 * size), *range(249 // size * size, 250)]


@pytest.mark.parametrize("backend", BACKENDS)
def test_moba_with_documents_a_score_change_and_sinks(backend):
    ids = torch.tensor([[0] * 70 + [-1] * 3 + [1] * 127, [0] * 5 + [1] * 195])
    variant = fz.documents(fz.moba(12, 3) & fz.t5_bias() & fz.sinks())
    assert_matches(*comparison(variant, {"document_ids": ids}, 200, backend=backend))


@pytest.mark.parametrize("position", [0, 15, 16, 100, 127, 128])
def test_moba_decodes_as_in_the_full_pass_and_no_later_token_leaks(position):
    variant, (q, k, v) = fz.moba(16, 3), make_qkv(150, batch=2, heads=4, kv_heads=2)
    end = position + 1
    whole = fz.attention(q, k, v, variant)
    step = fz.attention(
        q[:, :, position:end], k[:, :, :end], v[:, :, :end], variant, q_offset="end"
    )
    torch.testing.assert_close(step, whole[:, :, position:end])

    changed = [torch.cat([x[:, :, :end], -100 * x[:, :, end:]], 2) for x in (q, k, v)]
    torch.testing.assert_close(fz.attention(*changed, variant)[:, :, :end], whole[:, :, :end])
    in_a_longer_cache = fz.attention(
        q[:, :, position:end], *changed[1:], variant, q_offset=position
    )
    torch.testing.assert_close(in_a_longer_cache, step)


def test_moba_decodes_rows_at_different_positions():
    variant, (q, k, v) = fz.moba(16, 2), make_qkv(100, batch=2)
    offsets = torch.tensor([99, 37])
    step = fz.attention(q[[0, 1], :, offsets][:, :, None], k, v, variant, q_offset=offsets)
    torch.testing.assert_close(step[:, :, 0], fz.attention(q, k, v, variant)[[0, 1], :, offsets])


@pytest.mark.parametrize("name", ["same_expert", "routed_subset"])
def test_new_routes_leave_the_kernels_formula_as_it_is(name):
    def formula(seed):
        variant, data = example(name, 1000, seed=seed)
        return Formula(fz.plan(variant, 1000, data=data).planned.mask.regrouped.mask.expr).steps

    assert formula(0) == formula(1) == formula(2)
