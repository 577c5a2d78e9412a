"""The catalog on flex's kernels, and moba's ties on several ranks."""

import functools
import operator

import pytest
import torch
import torch.distributed as dist

import flexattn_zoo as fz
from flexattn_zoo.variants import catalog
from flexattn_zoo.variants.catalog.examples import example, sample
from tests import interpreter
from tests.oracle import assert_matches, make_qkv
from tests.ranks import launch
from tests.variants.examples import comparison, expected

pytestmark = pytest.mark.slow

TOKENS = 140
# A kernel takes seconds to compile, so each gives every head another mask, and chains the rest.
KERNELS = {
    "text": (
        "full causal sliding_window bidirectional_window dilated_window streaming_llm chunked "
        "prefix_lm block_causal block_diffusion padding longformer sparse_strided sparse_fixed",
        "softcap alibi t5_bias position_temperature sandwich sinks",
    ),
    "structure": (
        "bigbird shared_prefix speculative_tree image_spans flamingo video_spatial video_temporal "
        "natten sliding_tile block_lists dense_mask same_expert routed_subset full",
        "kerple_log kerple_power graph_distance bias forget_gate",
    ),
}


def combined(kernel):
    masks, others = ([example(n, TOKENS)[0] for n in names.split()] for names in KERNELS[kernel])
    changes = [variant.parts[-1] for variant in others]
    return functools.reduce(operator.and_, changes, fz.per_head(*masks)), len(masks)


@functools.cache
def matches_on_flex(variant, heads):
    data = {name: sample(name, TOKENS, heads=heads) for name in variant.data_names()}
    if variant.reads_documents:
        data["document_ids"] = torch.tensor([[0] * 30 + [1] * (TOKENS - 30)])
    call = {"device": interpreter.flex_device(), "dtype": torch.float32, "backend": "flex"}
    assert_matches(*comparison(variant, data, TOKENS, batch=1, heads=heads, **call))
    return fz.backends.last_used()


def flex_cases():
    text, heads = combined("text")
    structure, more_heads = combined("structure")
    return {
        "text": (matches_on_flex, text, heads),
        "structure": (matches_on_flex, fz.documents(structure), more_heads),
        "moba": (matches_on_flex, fz.moba(32, 3), 2),
    }


@pytest.fixture(scope="module")
def on_flex():
    return launch(1, flex_cases(), env=interpreter.ENVIRONMENT, backend=None)


def test_the_kernels_cover_the_catalog():
    covered = {term.name for _, variant, _ in flex_cases().values() for term in variant.terms()}
    assert covered | {"documents", "per_head", "prefix_tree"} == set(catalog.__all__)


@pytest.mark.cuda
@pytest.mark.parametrize("case", ["text", "structure", "moba"])
def test_matches_its_oracle_on_flex(on_flex, case):
    assert on_flex[case] == ["flex"]


def tied_inputs():
    q, k, v = make_qkv(512)
    return [q, k[:, :, :1].expand_as(k).detach().clone().requires_grad_(), v]


def tied_moba_on_ranks(size, ranks):
    group, rank = dist.new_group(list(range(ranks))), dist.get_rank()
    if rank >= ranks:
        return None
    plan = fz.parallel.plan(fz.moba(size, 3), 512, ranks, layout="zigzag")
    qkv = [plan.shard(x.detach(), rank, 2).requires_grad_() for x in tied_inputs()]
    out = fz.parallel.attention(*qkv, plan, group)
    return out.detach(), *torch.autograd.grad(out.square().sum(), qkv)


def test_mobas_ties_break_alike_for_every_rank_count():
    cases = {
        (size, ranks): (tied_moba_on_ranks, size, ranks) for size in (32, 48) for ranks in (1, 2, 4)
    }
    outcomes, qkv = launch(4, cases), tied_inputs()
    for size, ranks in cases:
        out = expected(fz.moba(size, 3), *qkv, {})[0]
        plan = fz.parallel.plan(fz.moba(size, 3), 512, ranks, layout="zigzag")
        got = [
            plan.restore(shards, 2) for shards in zip(*outcomes[size, ranks][:ranks], strict=True)
        ]
        torch.testing.assert_close(got, [out, *torch.autograd.grad(out.square().sum(), qkv)])
