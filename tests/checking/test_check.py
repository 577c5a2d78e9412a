"""Plant each kind of fault, and see `fz.check` report it and nothing else."""

import functools
import itertools
import threading

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.checking.oracle import Oracle
from flexattn_zoo.checking.samples import Sampler
from flexattn_zoo.formula.expr import K, Q, substitute
from flexattn_zoo.parallel import heads
from flexattn_zoo.planning import clauses
from flexattn_zoo.planning.context import Context
from flexattn_zoo.planning.documents import Boundaries
from flexattn_zoo.runtime import sinks
from flexattn_zoo.variants import catalog, registry
from tests.oracle import dense_attention, indices, same_document


@pytest.fixture(autouse=True)
def own_registry():
    before = dict(registry.factories)
    yield
    registry.factories.clear()
    registry.factories.update(before)


def check(variant, lengths=24, **options):
    quick = {"backends": ["tiled", "reference"], "ranks": 1, "heads": 2, "device": "cpu"}
    return fz.check(variant, lengths, **quick | options)


def failures(report):
    found = {f.topic: f.message for f in report.findings if f.status == "FAIL"}
    assert report.ok == bool(report) == (not found)
    return found


def scored(function):
    return fz.causal() & fz.from_flex(score_mod=function)


def gates(tokens):
    return {"gate": torch.randn(2, tokens, generator=torch.Generator().manual_seed(0))}


def test_the_oracle_equals_attention_written_out_by_hand():
    variant = fz.documents(fz.prefix_lm([2, 3]) & fz.softcap(1.0) & fz.alibi()) & fz.sinks()
    ids = torch.tensor([[0] * 4 + [1] * 6])
    sample = Sampler(variant, None, 1, (2, 1, 8), {"document_ids": ids}, {}).draw(10)
    i, j = indices(10)
    visible = same_document([0, 4, 10]) & ((j <= i) | (j < 2) | ((j >= 4) & (j < 7)))
    bias = torch.tensor([2**-4, 2**-8])[:, None, None] * (i - j).abs()
    qkv, sinks = (sample.q, sample.k, sample.v), sample.params["sinks_logits"]
    expected, _ = dense_attention(*qkv, visible, lambda s: s.tanh() - bias, sinks=sinks)
    torch.testing.assert_close(Oracle(sample).attend()[0], expected, atol=1e-12, rtol=0)


def test_a_sound_variant_passes_and_prints():
    report = check("documents(sliding_window(9) & alibi() & forget_gate()) & sinks()", ranks=3)
    assert {finding.status for finding in report.findings} == {"pass"}
    lines = repr(report).splitlines()
    assert lines[0].startswith("documents(sliding_window(9)") and lines[-1] == "OK"
    assert max(map(len, lines)) <= 100 and "3 ranks match" in report["ranks"].message


def test_functions_that_only_work_on_one_pair_at_a_time():
    vectors = torch.randn(2, 24, 3, dtype=torch.float64)

    def similarity(score, b, h, q, k):
        score += (vectors[b][q] * vectors[b, k, :]).sum() + vectors[..., q, 0].sum()
        return score

    assert not failures(check(scored(similarity)))


@pytest.mark.parametrize(
    ("topic", "variant", "words"),
    [
        ("future", fz.from_flex(lambda b, h, q, k: k <= q + 1), "sees the later key 1"),
        ("future", fz.from_flex(lambda b, h, q, k: (k <= q) | (h == 1)), "head 1"),
        ("empty_rows", fz.from_flex(lambda b, h, q, k: k < q), "4 of 96 rows"),
        ("empty_rows", scored(lambda s, b, h, q, k: s + (q - k).log()), "query 0 of 24"),
        ("documents", fz.documents(fz.causal()) | fz.sliding_window(2), "outside its document"),
    ],
)
def test_what_a_mask_may_intend_is_a_note_unless_forbidden(topic, variant, words):
    report = check(variant, backends=())
    assert report.ok and report[topic].status == "note" and words in report[topic].message
    assert repr(report).endswith(f"OK, with notes on {topic}")
    assert list(failures(check(variant, forbid=topic, backends=()))) == [topic]


def test_the_future_leaking_through_data_fails():
    @fz.score
    def centred(score, b, h, q, k, *, gate):
        return score * (gate - gate.mean(1, keepdim=True))[b, k]

    @fz.mask
    def peeking(b, h, q, k, *, gate):
        return (k == q) | (k < q) & (gate[b, (q + 1).clamp(max=23)] > 0)

    for variant in (fz.causal() & centred(), peeking()):
        found = failures(check(variant, data=gates))
        assert list(found) == ["future"] and "the mask hides later tokens" in found["future"]


def test_another_document_leaking_through_data_fails():
    @fz.score
    def running(score, b, h, q, k, *, gate):
        return score * gate.cumsum(1)[b, k].cos()

    outside, inside = fz.documents(fz.causal()) & running(), fz.documents(fz.causal() & running())
    assert list(failures(check(outside, data=gates))) == ["documents"]
    assert not failures(check(inside, data=gates, cu_seqlens=[0, 9, 24]))


def test_nan_in_a_score_or_only_in_a_gradient_fails():
    weight = torch.ones((), requires_grad=True)
    in_score = scored(lambda s, b, h, q, k: s + (q - k - 1).sqrt())
    in_gradient = scored(lambda s, b, h, q, k: s + (weight * (q - k)).sqrt())
    assert "for key 0 is nan" in failures(check(in_score))["finite"]
    assert "gradient of captured tensor 0" in failures(check(in_gradient))["finite"]
    assert weight.grad is None


def test_overflow_in_float32_alone_fails():
    softplus = scored(lambda s, b, h, q, k: (s * 60).exp().log1p() / 60)
    found = failures(check(softplus))
    assert list(found) == ["tiled"] and "is not finite" in found["tiled"]


def test_a_parameter_that_cannot_learn_is_noted():
    @fz.score
    def stepped(score, b, h, q, k, *, level=fz.param((), 0.5)):
        return torch.where(score > level, score, 0.0)

    assert "stepped_level gets no gradient" in check(stepped(), backends=())["finite"].message


def test_code_that_cannot_run_fails_with_its_line():
    table = torch.ones(16, dtype=torch.bool)
    branching = failures(check(fz.from_flex(lambda b, h, q, k: k <= q and k > 0)))
    assert "TraceError" in branching["lengths"] and "k <= q and k > 0" in branching["lengths"]
    short = failures(check(fz.from_flex(lambda b, h, q, k: table[k]), [16, 24]))
    assert "runs at 16 tokens, but at 24 tokens, IndexError" in short["lengths"]


def test_lengths_that_are_declined_or_too_short_are_noted():
    @fz.mask
    def square(b, h, q, k, *, total: fz.SequenceLength):
        if int(total) != 16:
            raise ValueError("it takes 4 x 4 tokens")
        return q // 4 == k // 4

    assert "not at 24: it takes 4 x 4" in check(square(), [16, 24])["lengths"].message
    assert list(failures(check(square(), 24))) == ["lengths"]
    assert "size=4096" in check("sliding_window(4096)", backends=())["lengths"].message


def test_a_kernel_for_each_batch_of_data_fails_and_for_each_number_is_noted():
    @fz.score
    def boosted(score, b, h, q, k, *, level):
        return score + sum(k == at for at in level[0, : int(level[0, 0]) + 1])

    @fz.mask
    def diagonals(b, h, q, k, *, count: int):
        return sum(q - k == 2 * n for n in range(int(count))) > 0

    assert list(failures(check(boosted(), data={"level": torch.arange(24)[None]}))) == [
        "recompiles"
    ]
    report = check(diagonals(3))
    assert report.ok and "a new count in diagonals" in report["recompiles"].message


def test_a_function_that_changes_between_calls_fails():
    calls = itertools.count(1)
    assert "reference" in failures(check(scored(lambda s, b, h, q, k: s * next(calls))))


def test_a_wrong_gradient_in_one_backend_fails(monkeypatch):
    real = sinks._sink_grads
    monkeypatch.setattr(sinks, "_sink_grads", lambda *a: [1.01 * g for g in real(*a)])
    found = failures(check("causal() & sinks()"))
    assert list(found) == ["tiled"] and "the gradient of sinks_logits is off" in found["tiled"]


def test_a_fault_in_the_tracer_fails_although_all_backends_agree(monkeypatch):
    real = clauses._trace_term
    swap = functools.partial(substitute, replacements={Q: K, K: Q})
    monkeypatch.setattr(clauses, "_trace_term", lambda *a: real(*a).map(swap))
    assert {"tiled", "reference"} <= set(failures(check("causal()")))


def test_documents_that_do_not_start_over_fail(monkeypatch):
    monkeypatch.setattr(Boundaries, "start_of", property(lambda _: lambda index: index * 0))
    assert "reference" in failures(check("documents(chunked(4))"))


def test_a_wrong_offset_fails_decoding(monkeypatch):
    real = Context.with_offset
    monkeypatch.setattr(Context, "with_offset", lambda self, x: real(self, 0 if x else None))
    assert list(failures(check("causal()"))) == ["decoding"]


def test_a_fault_on_several_ranks_fails(monkeypatch):
    real = heads._narrowed
    monkeypatch.setattr(heads, "_narrowed", lambda whole, own: real(whole, range(len(own))))
    found = failures(check("causal() & alibi()", ranks=2))
    assert list(found) == ["ranks"] and "exchange='heads'" in found["ranks"]


def test_a_rank_that_raises_leaves_nobody_waiting():
    seen = set()

    @fz.score
    def moody(score, b, h, q, k, *, gate):
        seen.add(threading.get_ident())
        if len(seen) == 3:
            seen.clear()
            raise RuntimeError("not on this rank")
        return score * gate[b, k]

    before = threading.active_count()
    ((topic, message),) = failures(check(moody(), data=gates, ranks=2)).items()
    error, _, line = message.splitlines()
    assert (topic, error) == ("ranks", "RuntimeError: not on this rank")
    assert line.strip() == 'raise RuntimeError("not on this rank")'
    assert threading.active_count() == before


def test_given_tensors_set_the_lengths_and_the_batch():
    report = check("same_expert()", None, data={"expert": torch.zeros(3, 9).long()}, backends=())
    assert report["lengths"].message == "it runs at 1, 9 tokens" and "batch 3" in report.setting
    bound = fz.bias(torch.randn(1, 2, 9, 9, requires_grad=True))
    assert (report := check(bound, None, ranks=2)).ok, report
    assert report["lengths"].message == "it runs at 9 tokens"


def test_it_works_in_inference_mode_and_leaves_the_generator_alone():
    @fz.score
    def learned(score, b, h, q, k, *, w=fz.param("num_heads", torch.nn.init.normal_, 0)):
        return score * w[h]

    before = torch.get_rng_state()
    with torch.inference_mode():
        report = check(learned(), data={})
    assert "gradients match" in report["tiled"].message and torch.get_rng_state().equal(before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forbid": "futur"}, "'future'"),
        ({"backends": ["tile"]}, "'tiled'"),
        ({"lengths": []}, "empty"),
        ({"lengths": [0]}, "between 1"),
        ({"lengths": 100_000}, "shorter lengths"),
        ({"ranks": 0}, "ranks"),
        ({"kv_heads": 3}, "multiple"),
        ({"dtype": torch.int8}, "dtype"),
        ({"device": "gpu"}, "device"),
        ({"data": {}}, "reads the data 'gate'"),
        ({"data": {"gates": 1}}, "no data 'gates'"),
        ({"data": gates(8)}, "8 tokens, too few"),
        ({"cu_seqlens": [0, 24]}, "documents"),
        ({"params": {"w": torch.ones(1)}}, "no learnable parameter 'w'"),
    ],
)
def test_bad_arguments_raise(options, message):
    @fz.score
    def gated(score, b, h, q, k, *, gate):
        return score * gate[b, k]

    with pytest.raises(ValueError, match=message):
        check(gated(), **{"data": gates} | options)


@pytest.mark.slow
@pytest.mark.parametrize("name", catalog.__all__)
def test_each_catalog_entry_is_sound_in_packed_documents(name):
    variant = fz.documents(fz.parse(registry.find(name).example))
    trees = torch.cat([torch.arange(44), torch.arange(156), torch.arange(56, 156)])[None]
    data = {"tree_position_ids": trees} if variant.reads_tree else {}
    report = check(variant, 300, cu_seqlens=[0, 44, 300], batch=1, data=data)
    assert report.ok, report


@pytest.mark.slow
@pytest.mark.cuda
def test_the_defaults_try_flex_at_awkward_lengths():
    report = fz.check("sliding_window(40) & alibi()")
    assert report.ok and report["flex"].status == "pass", report
    assert report["lengths"].message == "it runs at 1, 127, 129, 256, 321 tokens"
