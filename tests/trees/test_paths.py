"""`prefix_tree() & variant` is that variant on each sequence alone, or it is refused."""

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.backends.flex.lean import leanest
from flexattn_zoo.formula.evaluate import Formula
from flexattn_zoo.variants.catalog.examples import sample
from flexattn_zoo.variants.definition import Definition
from tests.oracle import assert_matches, dense_attention, indices, make_qkv
from tests.trees.samples import rollouts
from tests.variants.examples import comparison

TREE = fz.pack_tree(rollouts(), length=56)


def mask(function):
    return Definition(function, "mask")()


def score(function):
    return Definition(function, "score")()


def two_rows(unit, length):
    """Rollouts, and a tree that forks everywhere."""
    forks = torch.randint(2, (6, 7), generator=torch.Generator().manual_seed(0))
    trees = (fz.pack_tree(x, length=length) for x in (rollouts(unit), forks))
    return torch.cat([tree.position_ids for tree in trees])


@pytest.mark.parametrize(
    ("text", "unit"),
    [
        ("sliding_window(50) & alibi()", 19),
        ("chunked(40) & forget_gate()", 19),
        ("streaming_llm(2, 4) & t5_bias() & sinks()", 3),
        ("per_head(sparse_strided(3), sparse_fixed(4, 1)) & kerple_log() & softcap(3.0)", 3),
        ("causal() & same_expert() & position_temperature(4) & sandwich()", 3),
        ("causal() & dense_mask() & bias()", 3),
        ("~bidirectional_window(0, right=999) | sliding_window(1)", 3),
    ],
)
def test_the_catalog_counts_along_each_path(text, unit):
    variant, tokens = fz.prefix_tree() & fz.parse(text), 18 * unit
    data = {name: sample(name, tokens, batch=2) for name in variant.data_names()}
    data["tree_position_ids"] = two_rows(unit, tokens)
    assert_matches(*comparison(variant, data, tokens, backend="tiled"))


@pytest.mark.parametrize("given_to", ["plan", "call", "no plan"])
def test_a_users_formula_reads_its_own_paths_data(given_to):
    @score
    def mixed(s, b, h, q, k, *, x: fz.PerToken, by_place: fz.PerPosition):
        earlier = x[b, (k - 1).clamp(min=0)] * x[b, q // 4 * 4] + x[b, 0] * x[b, k]
        return s + earlier + x.cumsum(1)[b, k] * by_place[q] / 9

    variant, by_place = TREE.variant & mixed, torch.arange(24.0).double().sin()

    def ours(q, k, v, x):
        data = {"x": x, "by_place": by_place}
        if given_to == "plan":
            out = fz.attention(q, k, v, fz.plan(variant, 56, data=TREE.data), data=data)
        else:
            what = fz.plan(variant, 56) if given_to == "call" else variant
            out = fz.attention(q, k, v, what, data=data | TREE.data)
        return tuple(out[:, :, path] for path in TREE.indices)

    def alone(path, qkv, x):
        (q, k), x = indices(len(path)), x[0, path]
        bias = x[(k - 1).clamp(min=0)] * x[q // 4 * 4] + x[0] * x[k]
        bias = bias + x.cumsum(0)[k] * by_place[q] / 9
        return dense_attention(*(y[:, :, path] for y in qkv), k <= q, lambda s: s + bias)[0]

    leaves = [*make_qkv(56), torch.randn(1, 56, dtype=torch.float64, requires_grad=True)]
    assert_matches(ours, lambda *x: tuple(alone(p, x[:3], x[3]) for p in TREE.indices), leaves)


def test_one_branchs_infinity_stays_out_of_the_others_sums():
    @score
    def gated(s, b, h, q, k, *, x: fz.PerToken):
        return s + x.cumsum(1)[b, k]

    tree, x = fz.pack_tree([[1, 2, 3], [1, 4, 5]]), torch.tensor([[0, torch.inf, 0, 0, 0]])
    qkv = make_qkv(5)
    out = fz.attention(*qkv, tree.variant & gated, data=tree.data | {"x": x})[:, :, [0, 3, 4]]
    torch.testing.assert_close(out, fz.attention(*(y[:, :, [0, 3, 4]] for y in qkv), "causal()"))


def test_documents_may_hold_whole_trees_only():
    qkv, roots = make_qkv(56), (TREE.position_ids[0] == 0).nonzero()[:, 0].tolist()
    want = fz.attention(*qkv, TREE.variant & fz.chunked(4), data=TREE.data)
    variant = fz.prefix_tree() & fz.documents(fz.chunked(4))
    got = fz.attention(*qkv, variant, data=TREE.data, cu_seqlens=[0, roots[2], 56])
    torch.testing.assert_close(got, want)
    with pytest.raises(ValueError, match="a document starts inside a prefix tree"):
        fz.attention(*qkv, variant, data=TREE.data, cu_seqlens=[0, 2, 56])


@pytest.mark.parametrize("text", ["causal()", "chunked(64)", "streaming_llm(4, 64) & alibi()"])
def test_new_trees_leave_every_ranks_formulas_as_they_are(text):
    one_prompt = [[1] * 300 + [n] * 100 for n in range(4)]
    shapes = [[1] * 768], one_prompt, [[n] * 200 for n in range(3)], rollouts(45)
    variant, whole, staged = fz.prefix_tree() & fz.parse(text), set(), set()
    for sequences in shapes:
        data = fz.pack_tree(sequences, length=768).data
        sharded = fz.parallel.plan(variant, 768, 2, data=data).layers[0]
        masks = [piece.mask for piece in sharded.for_node(0, 1).pieces]
        for found, some in ((whole, [sharded.planned.mask]), (staged, masks)):
            found.update(Formula(leanest(mask)).steps for mask in some)
            assert not any(mask.regrouped for mask in some)
    assert len(whole) == len(staged) == 1


def test_a_causal_tree_is_one_lookup_and_skips_the_other_branches():
    tree = fz.pack_tree([[9] * 256 + [n] * 256 for n in range(3)])
    plan = fz.plan(tree.variant, 1024, data=tree.data)
    assert [step.op for step in Formula(plan.planned.mask.expr).steps].count("lookup") == 1
    assert (plan.tiles.count, plan.tiles.partial_count) == (3 + 3 * 7, 8)


CAPTURED = torch.ones(56, dtype=torch.bool)


def next_token(b, h, q, k, *, x: fz.PerToken):
    return x[b, q + 1] > 0


def wraps_around(b, h, q, k, *, x: fz.PerToken):
    return x[b, k - 1] > 0


def above_the_mean(b, h, q, k, *, x: fz.PerToken):
    return (x - x.mean(1, keepdim=True))[b, k] > 0


def first_half(b, h, q, k, *, x: fz.PerToken):
    return k < x.shape[1] // 2


def first_half_by_number(b, h, q, k, *, x: fz.PerToken):
    return k < int(x.shape[1]) // 2


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (fz.alibi(), "must be causal"),
        (fz.prefix_lm(4), "must be causal"),
        (fz.block_causal(2), "must be causal"),
        (fz.moba(4, 2), "moba cannot run in a prefix tree"),
        (fz.causal() & fz.padding(3, side="left"), "several lengths"),
        (fz.from_flex(lambda b, h, q, k: (k <= q) & CAPTURED[k]), "a captured tensor"),
        (mask(next_token), "what follows a token differs"),
        (mask(wraps_around), "what follows a token differs"),
        (mask(above_the_mean), "`mean` would mix"),
        (mask(first_half), "several lengths"),
        (mask(first_half_by_number), "on that sequence's data alone"),
    ],
    ids=str,
)
def test_what_cannot_equal_separate_runs_is_refused(variant, message):
    data = TREE.data | {name: torch.ones(1, 56) for name in variant.data_names()}
    with pytest.raises(ValueError, match=message):
        fz.attention(*make_qkv(56), fz.prefix_tree() & variant, data=data)


def test_misuse_is_refused():
    assert fz.parse("prefix_tree(causal())") == TREE.variant
    with pytest.raises(TypeError, match="takes a variant, but got Tensor"):
        fz.prefix_tree(TREE.position_ids)
    with pytest.raises(ValueError, match="outside any"):
        fz.plan(fz.prefix_tree() | fz.causal(), 56, data=TREE.data)
    with pytest.raises(ValueError, match=r"needs data=.*tree_position_ids"):
        fz.attention(*make_qkv(56), TREE.variant)
    for ids, message in [([[1, 2]], "start at 0"), ([[0, 2]], "token 1 of"), ([0, 1], "must be")]:
        with pytest.raises(ValueError, match=message):
            fz.plan(TREE.variant, 2, data={"tree_position_ids": ids})


@pytest.mark.slow
def test_learned_selection_takes_tokens_and_refuses_blocks():
    q, k, v = make_qkv(56)
    chosen = fz.sparse.top_k(q, k, TREE.variant, 3, data=TREE.data)
    out = fz.sparse.attention(q, k, v, chosen, TREE.variant, data=TREE.data)
    alone = [x[:, :, TREE.indices[-1]] for x in (q, k, v)]
    want = fz.sparse.attention(*alone, fz.sparse.top_k(*alone[:2], "causal()", 3), "causal()")
    torch.testing.assert_close(out[:, :, TREE.indices[-1]], want)
    with pytest.raises(ValueError, match="single tokens"):
        fz.sparse.top_k(q, k, TREE.variant, 3, block=4, data=TREE.data)
    with pytest.raises(ValueError, match="pooled tokens"):
        fz.sparse.top_k(q, fz.sparse.pool(k, 4), TREE.variant, 3, data=TREE.data)


@pytest.mark.slow
def test_a_plan_stands_for_its_tree_in_learned_selection():
    (q, k, v), path = make_qkv(56), TREE.indices[-1]
    plan = fz.plan(TREE.variant, 56, data=TREE.data)
    chosen = fz.sparse.top_k(q, k, "causal()", 3, plan=plan)
    out = fz.sparse.attention(q, k, v, chosen, "causal()", plan=plan)
    alone = [x[:, :, path] for x in (q, k, v)]
    want = fz.sparse.attention(*alone, fz.sparse.top_k(*alone[:2], "causal()", 3), "causal()")
    torch.testing.assert_close(out[:, :, path], want)
    with pytest.raises(ValueError, match="single tokens"):
        fz.sparse.top_k(q, k, "causal()", 3, block=4, plan=plan)
    with pytest.raises(ValueError, match="pooled tokens"):
        fz.sparse.top_k(q, fz.sparse.pool(k, 4), "causal()", 3, plan=plan)


@pytest.mark.slow
def test_check_runs_each_sequence_alone():
    variant = fz.prefix_tree() & fz.sliding_window(5) & fz.forget_gate()
    assert fz.check(variant, lengths=40, backends=["tiled"]).ok
