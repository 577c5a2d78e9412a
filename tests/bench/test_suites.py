"""Suite files, their targets, and the page that is made from their results."""

import statistics
from dataclasses import replace

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo import backends, shipped
from flexattn_zoo.bench import case, peers, report, suite
from flexattn_zoo.bench.results import Results
from flexattn_zoo.bench.sweep import Sweep
from flexattn_zoo.bench.targets import Target
from flexattn_zoo.bench.workload import Batch, Workload
from flexattn_zoo.cli.common import import_files
from flexattn_zoo.variants import catalog, registry
from flexattn_zoo.variants.catalog.examples import sample
from tests.ranks import ROOT
from tools import record


def cases_of(name):
    chosen = suite.load(name)
    return [c for group in chosen.groups(chosen.device, chosen.processes or 1) for c in group]


@pytest.mark.parametrize("name", shipped.names("benchmarks"))
def test_every_target_has_rows_to_be_read_from(name):
    rows = [c.row(contender) for c in cases_of(name) for contender in c.contenders]
    assert suite.load(name).targets
    for target in suite.load(name).targets:
        chosen = target.selected(rows)
        assert chosen, target.goal
        if isinstance(listed := target.rows.get("case"), list):
            assert {row["case"] for row in chosen} == set(listed)
        assert not target.against or all(target.baselines(row, rows) for row in chosen)


def test_the_scores_suite_has_every_score_change_of_the_catalog():
    examples = [fz.parse(registry.factories[name].example) for name in catalog.__all__]
    changes = {t.name for v in examples for t in v.terms() if t.kind in ("score", "sinks")}
    assert {c.name for c in cases_of("scores")} == changes | {"mask-alone"}
    assert {n for t in suite.load("scores").targets for n in t.rows["case"]} == changes


def test_the_gpu_suites_hold_all_of_the_catalog_that_stock_flex_can_run():
    cases = cases_of("catalog")
    elsewhere = {"causal", "sliding_window", "documents", "sinks", "moba"}
    assert {c.name for c in cases} == set(catalog.__all__) - elsewhere
    assert all(f"{c.name}(" in c.variant or c.name == "per_head" for c in cases)


def test_the_headline_formulas_are_what_they_are_known_as(monkeypatch):
    monkeypatch.setattr(registry, "factories", dict(registry.factories))
    import_files(suite.load("h100").imports)
    known = {c.variant: c for c in cases_of("h100") if c.known_as}
    assert len(known) == 3
    for one in known.values():
        variants = one.variant, one.known_as
        small = (replace(one, variant=v, tokens=1500, documents="700,90") for v in variants)
        assert len({Batch(Workload(c, torch.device("cpu"))).pairs for c in small}) == 1


def test_the_routed_suites_baseline_is_the_same_mask_unsorted(monkeypatch):
    monkeypatch.setattr(registry, "factories", dict(registry.factories))
    import_files(suite.load("routed").imports)
    data = {"expert": sample("expert", 2048)}
    ours, unsorted = (fz.plan(c.variant, 2048, data=data) for c in cases_of("routed")[:2])
    assert ours.planned.mask.regrouped and not unsorted.planned.mask.regrouped
    assert ours.planned.mask.pairs(1, 1) == unsorted.planned.mask.pairs(1, 1)


def test_the_names_listed_without_torch_are_the_real_ones():
    assert set(case.BACKENDS) == {"auto", *backends.NAMES}
    assert set(case.PEERS) == set(peers.PEERS)


def test_documents_follow_their_law():
    uniform = case.document_lengths("uniform:500:1100", 100_000, 0)
    assert sum(uniform) == 100_000 and all(500 <= n <= 1100 for n in uniform[:-1])
    skewed = case.document_lengths("lognormal:2048:1.3:65536", 10**7, 0)
    assert statistics.median(skewed) == pytest.approx(2048, rel=0.1) and max(skewed) == 65536
    assert case.document_lengths("3,4", 12, 0) == [3, 4, 3, 2]


def row(name, contender, ms, status="ok"):
    return {"case": name, "contender": contender, "status": status, "tokens": 8, "total_ms": ms}


def test_a_target_is_read_against_the_best_peer_that_ran():
    rows = [row("a", "us", 2), row("a", "x", 8), row("a", "y", 4), row("a", "z", 1, "skipped")]
    rows += [row("b", "us", 1), row("b", "x", 8), row("c", "us", 1), row("d", "us", 1, "wrong")]
    given = {"goal": "g", "figure": "total_ms", "against": {"contender": ["x", "y", "z"]}}

    def read(cases, **more):
        target = Target.parse(given | {"rows": {"case": cases, "contender": "us"}} | more)
        return [(v.measured, v.met) for v in target.verdicts(rows)]

    speedups = [("2x", False), ("8x", True), ("not measured", None), ("wrong", False)]
    assert read(list("abcd"), speedup=True, at_least=3) == speedups
    assert read("a", at_most=0.5) == [("0.5x", True)]
    assert read(list("ab"), speedup=True, combine="geomean", at_least=3) == [("4x", True)]
    rows[3]["status"] = "wrong"
    assert read("a", speedup=True, at_least=3) == [("not measured", None)]
    rows[5]["recompiles"] = 1
    assert read("b", speedup=True, at_least=3) == [("not measured", None)]
    assert read(list("ac"), combine="geomean", at_least=3) == [("not measured", None)]


def test_rows_that_took_turns_are_compared_round_by_round():
    rows = [row("a", "us", 2), row("a", "x", 3)]
    rows[0] |= {"total_samples_ms": [1, 2, 6], "timed_at": "noon"}
    rows[1] |= {"total_samples_ms": [2, 4, 3], "timed_at": "noon"}
    target = Target("g", "total_ms", {"contender": "us"}, {"contender": "x"}, True, at_least=2)
    assert target.verdicts(rows)[0].measured == "2x"
    rows[1]["timed_at"] = "night"
    assert target.verdicts(rows)[0].measured == "1.5x"


def test_the_best_of_several_rates_is_the_highest():
    rows = [row("a", name, 1) | {"tflops": rate} for name, rate in (("us", 4), ("x", 2), ("y", 8))]
    target = Target("g", "tflops", {"contender": "us"}, {"contender": ["x", "y"]}, at_least=1)
    assert target.verdicts(rows)[0].measured == "0.5x"


def test_a_suite_may_list_its_documents(tmp_path):
    (tmp_path / "own.yaml").write_text(
        "{device: cpu, sweeps: [{variants: documents(), documents: [300, 700]}]}"
    )
    assert cases_of(str(tmp_path / "own.yaml"))[0].documents == "300,700"


TARGET = "{sweeps: [{variants: {a: causal()}}], targets: [{goal: g, figure: total_ms, %s}]}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "a suite is a mapping"),
        ("sweeps: [", "expected the node content"),
        ("sweep: []", "did you mean 'sweeps'"),
        ("sweeps: [causal()]", "must be mappings"),
        ("sweeps: [{tokens: 8}]", "variants is missing"),
        ("sweeps: [{variants: causal(), token: 8}]", "did you mean 'tokens'"),
        ("sweeps: [{variants: causal(), tokens: 1.5}]", "tokens must be an integer"),
        ("sweeps: [{variants: causal(), fresh: 'no'}]", "true or false"),
        ("sweeps: [{variants: causal(), known_as: full()}]", "known_as must map"),
        ("sweeps: [{variants: {one: causal()}, known_as: {on_: full()}}]", "did you mean 'one'"),
        ("sweeps: [{variants: causal(), packs: 2}]", "unknown setting for attention 'packs'"),
        ("sweeps: [{variants: {a: causal()}}, {variants: {a: full()}}]", "rename one"),
        ("sweeps: [{variants: causal(), tokens: 8, tokens: 9}]", "'tokens' is given twice"),
        ("sweeps:\n\t- variants: causal()", "line 2, column 1: YAML does not allow a tab"),
        pytest.param("sweeps: " + "[" * 5000 + "]" * 5000, "nested 32 deep", id="deep"),
        ("sweeps: &a [*a, *a]", "20,000 values"),
        pytest.param(
            f"sweeps: [{{variants: causal(), tokens: &n {list(range(1, 200))}, batch: *n}}]",
            "10,000 cases",
            id="many",
        ),
        (TARGET % "rows: {}", "needs one number"),
        (TARGET % "rows: {}, at_most: 1e3", "the bound '1e3'"),
        (TARGET.replace("total_ms", "total") % "rows: {}, at_most: 1", "did you mean 'total_ms'"),
        (TARGET % "rows: {}, per: pair, at_most: 1", "did you mean 'pairs'"),
        (TARGET % "rows: {}, speedup: 'no', at_most: 1", "true or false"),
        (TARGET % "rows: {case: b}, at_most: 1", "selects no row"),
        (TARGET % "rows: {case: a}, against: {case: b}, at_most: 1", "no row to be against"),
    ],
)
def test_a_bad_suite_is_refused(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=message):
        Sweep(suite.load(str(tmp_path / "bad.yaml")))


def test_the_page_holds_the_saved_results():
    page = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")
    for name in (*shipped.names("benchmarks"), record.LAYER):
        assert f"<!-- begin {name} -->" in page
    assert record.with_figures(page, ROOT / "benchmarks/results") == page, "make bench SUITES=none"


def test_a_section_sets_each_figure_beside_its_target(tmp_path):
    rows = [c.row(name) for c in cases_of("routed") for name in c.contenders]
    rows = [r | {"total_ms": ms} for r, ms in zip(rows, (10, 50, 10, 20), strict=True)]
    about = {"hardware": "a | chip", "torch": "2"}
    Results("routed", "attention", about, rows, True).save_json(tmp_path / "routed.json")
    page = (
        "x\n<!-- begin routed -->\nold\n<!-- end routed -->\n<!-- begin h100 -->\n<!-- end h100 -->"
    )
    page = record.with_figures(page, tmp_path)
    assert "| at least 4x | 5x | yes |" in page and "| at least 3x | 2x | NO |" in page
    assert "old" not in page and "| at least 1.3x | not measured | - |" in page
    assert record.with_figures(page, tmp_path) == page


def test_a_section_shows_a_results_words_as_text(tmp_path):
    tag = "<img src=x>"
    rows = [row(tag, "a", 1), row("b", "a", 1, "failed") | {"reason": "<!-- end routed -->"}]
    Results("routed", "attention", {"hardware": tag}, rows).save_json(tmp_path / "routed.json")
    section = record.section("routed", tmp_path)
    table = report.markdown(report.rows_sheet(rows))
    assert "| &lt;img src=x> |" in table and "Measured on &lt;img" in section
    assert "<img" not in section + table and "<!--" not in section + table


def test_a_wrong_layer_meets_no_target(tmp_path):
    costs = {"stock Megatron": 9, "ours eager": 2, "ours compiled": 1}
    rows = [row("layer", name, cost) | {"peak_mb": cost} for name, cost in costs.items()]
    results = Results("layer", "layer", {}, rows, True)
    results.save_json(tmp_path / "layer.json")
    assert record.section("layer", tmp_path).count("| yes |") == 4
    rows[2]["status"] = "wrong"
    results.save_json(tmp_path / "layer.json")
    assert record.section("layer", tmp_path).count("| wrong | NO |") == 3


def test_an_unreadable_result_does_not_stop_its_replacement(tmp_path, capsys):
    (tmp_path / "sparse.json").write_text('{"format_version": 0}')
    assert record.section("sparse", tmp_path).startswith("Not measured")
    assert "format version 0" in capsys.readouterr().err
