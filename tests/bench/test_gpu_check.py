"""`make gpu-check`: its order, its limits, its parts and its report."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import typer

import flexattn_zoo as fz
from flexattn_zoo.backends.flex import tuned
from flexattn_zoo.bench import suite
from flexattn_zoo.bench.case import Case
from flexattn_zoo.bench.results import Results
from flexattn_zoo.bench.team import Team
from tests import pretend_gpu, pretend_vendors
from tests.ranks import ROOT
from tools.gpu_check import jobs, parts, report, selection, worker
from tools.gpu_check.__main__ import ROUND_SECONDS, main

LISTED = parts.listed("h100", ROOT / "tests")


def test_three_rounds_hold_everything_but_further_tuning():
    first, second, third = map(parts.groups(LISTED).get, "123")
    names = fz.backends.NAMES
    assert first[: len(names) + 1] == [*(f"backend-{name}" for name in names), "documents"]
    assert first[-1] == "race" and third[-1] == "tune-documents"
    assert all(LISTED[name].is_alone for name in LISTED.keys() - {*first, *second, *third})
    assert "tune-window-32k" in LISTED and "tune-window-tuned" not in LISTED
    assert ROUND_SECONDS < 9 * 60


def script(tmp_path, name, code, limit=600):
    head = "import signal, time\nfrom tools.gpu_check.jobs import wait_for_turn\n"
    head += f"def note(x): open({str(tmp_path / 'notes')!r}, 'a').write(x + ' ')\n"
    command = [sys.executable, "-c", head + code]
    return jobs.Job(name, command, tmp_path / name, limit, {"PYTHONPATH": str(ROOT)})


def test_jobs_compile_side_by_side_and_are_timed_alone(tmp_path):
    code = "time.sleep({1}); note('c{0}'); wait_for_turn(); note('<{0}'); time.sleep(.2); note('>')"
    made = [script(tmp_path, n, code.format(n, s)) for n, s in (("a", 0), ("b", 0.3), ("c", 0))]
    assert [job.status for job in jobs.run(made, 2, time.monotonic() + 600)] == ["passed"] * 3
    notes = (tmp_path / "notes").read_text().split()
    assert set(notes[:2]) == {"ca", "cb"} and notes[2:] == ["<a", ">", "<b", ">", "cc", "<c", ">"]


def test_limits_hold_even_for_a_job_that_ignores_interrupts(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "GRACE", 0.1)
    stuck = "signal.signal(signal.SIGINT, signal.SIG_IGN); time.sleep(600)"
    made = [script(tmp_path, "slow", stuck, 0.3), script(tmp_path, "next", "wait_for_turn()")]
    list(jobs.run(made, 2, time.monotonic() + 600))
    assert [job.status for job in made] == ["timed out", "passed"]
    made = [script(tmp_path, "late", stuck), script(tmp_path, "never", "")]
    list(jobs.run(made, 1, time.monotonic() + 1))
    assert [job.status for job in made] == ["timed out", "not started"]
    assert made[0].process.poll() is not None


def test_a_job_that_compiles_leaves_the_ready_ones_their_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "TURN", 600)
    made = [script(tmp_path, "slow", "time.sleep(600)"), script(tmp_path, "ok", "wait_for_turn()")]
    list(jobs.run(made, 2, time.monotonic() + 600))
    assert [job.status for job in made] == ["timed out", "passed"]


def test_tuning_stays_in_the_results_folder(tmp_path):
    part = LISTED["tune-documents"]
    job = parts.job("", part, tmp_path, tmp_path / "out", "cuda", 1)
    with mock.patch.dict(os.environ, job.env):
        tuned.store([tuned.Entry(tuned.Call({"pass": "forward"}, 1, 1, 1), {}, "full()", 2, 3)])
    job.log.touch()
    assert [x["ms"] for x in parts.outcome(part, job, tmp_path / "out")["tuned"]] == [2]


def measured(name, times):
    planned = [case.row(c) for case in parts.cases_of(name) for c in case.contenders]
    rows = [
        row | {"wall_ms": times[row["case"]][row["contender"] == "auto"], "backend": "fa2"}
        for row in planned
        if row["case"] in times
    ]
    return report.Measured(suite.load(name).targets, rows, planned)


def test_the_report_says_what_was_measured_what_failed_and_what_was_cut_off():
    good = {"case": "a", "status": "ok", "trial": "passed"}
    bad = {"case": "a", "status": "failed", "trial": "failed", "reason": "its dq was off"}
    done = {
        "backend-fa2": {"status": "timed out", "rows": [good]},
        "backend-fa3": {"status": "skipped", "rows": [{"status": "skipped", "reason": "absent"}]},
        "backend-cudnn": {"status": "failed", "rows": [good, bad]},
        "backend-flex": {"status": "not started"},
        "backend-lists": {"status": "passed", "rows": [good | {"case": "DSA", "ms": "lists 7"}]},
        "causal": {"status": "failed", "reason": "Segmentation fault"},
    }
    suites = [
        measured("h100", {"documents": (3, 2), "window": (1, 2)}),
        measured("catalog", {"full": (8, 1), "bias": (1, 2)}),
    ]
    text = report.text({"environment": {"hardware": "a GPU"}, "parts": done}, LISTED, suites)
    for words in [
        "hardware a GPU",
        "fa2: trial passed, 1 of 1 cases right, timed out",
        "fa3: not run: absent",
        "forward and backward, in ms DSA lists 7",
        "cudnn: trial FAILED, 1 of 2 cases right",
        "(at least 0.97x): documents 1.5x; window 0.5x MISSED; (2 of 6 cases ran)",
        "(at least 1.4x): documents 1.5x; (1 of 2 cases ran)",
        "(at least 1.1x): not measured; (2 over the 2 of ",
        "(at least 1x): not measured; (0.5 over the 2 of ",
        "Below 1x: bias 0.5x",
        "backend-cudnn: a: failed: its dq was off",
        "causal: Segmentation fault",
        "CUT OFF: backend-fa2 NOT STARTED: backend-flex",
        "parts of round 3",
    ]:
        assert words in " ".join(text.split()), text


def vendors_parts():
    """On the pretend GPU, where FlashAttention-3 is given a wrong backward pass."""
    device, right, found = pretend_gpu.install(), pretend_vendors._backward, {}
    generator, randn = torch.Generator, torch.randn

    def backward(library, grad_out, *rest):
        return right(library, grad_out * (1 + (library == "fa3")), *rest)

    def drawn_on_the_host(*sizes, device="cpu", **options):
        return randn(*sizes, **options).to(device)

    def new_cache():
        os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(dir=folder)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(pretend_vendors, "_backward", backward),
        mock.patch.object(worker, "CHECKS", [(v, "2/1x16", d) for v, _, d in worker.CHECKS[:3]]),
        mock.patch.multiple(torch, Generator=lambda *_: generator(), randn=drawn_on_the_host),
    ):
        for name in ("fa2", "fa3"):
            new_cache()
            with pretend_vendors.installed(name):
                found[name] = [*worker.backend(name, device, 400)]
        case = Case("attention", "w", "sliding_window(99)", (), 512, 1, "2/1x16", "bfloat16")
        with mock.patch.object(worker.racing.choice, "preferences", lambda *_: ("fa2", "te")):
            found["race"] = [*worker.race(case, Team(device), 2)]
        tiny = [(task, 3, "2/1x24/16") for task, _, _ in selection.CHECKS[:1]]
        with mock.patch.multiple(selection, CHECKS=tiny, REPEATS=1):
            found["lists"] = [*selection.rows(device, lambda: None)]
    return found


@pytest.mark.slow
def test_the_parts_tell_a_right_vendor_from_a_wrong_one():
    (found,) = pretend_gpu.launch(1, {"all": (vendors_parts,)}, backend=None)["all"]
    assert {(row["status"], row["trial"]) for row in found["fa2"]} == {("ok", "passed")}
    assert {(row["status"], row["trial"]) for row in found["fa3"]} == {("failed", "failed")}
    assert {row["status"] for row in found["race"]} == {"ok"}, found["race"]
    assert [row["status"] for row in found["lists"]] == ["ok"], found["lists"]
    assert all(row["ms"].startswith("lists ") for row in found["lists"])
    assert "on 2 ranks" in found["race"][-1]["case"] and "fa2" in found["race"][-1]["ms"]


BARE_MACHINE = """
import sys
sys.modules.update(dict.fromkeys("matplotlib einops hypothesis attn_gym megatron".split()))
"""
MARKED = "import pytest\npytestmark = pytest.mark." + "cuda\n"  # or this file would be a part
FILES = {
    "test_some.py": "def test_good(): pass\ndef test_bad(): assert 1 == 2",
    "test_other.py": "import a_package_that_is_absent",
    "test_two_gpus.py": "def test_it(): pytest.skip('needs two GPUs')",
}


@pytest.mark.slow
def test_it_runs_its_parts_and_keeps_their_results(tmp_path, monkeypatch, capsys):
    sweep = {"variants": {"one": "causal()", "two": "full()"}, "contenders": ["auto", "sdpa-dense"]}
    target = {"goal": "g", "figure": "pairs", "rows": {"contender": "auto"}, "at_least": 1}
    sweep |= {"tokens": 64, "repeats": 1}
    tiny = {"device": "cpu", "threads": 1, "sweeps": [sweep], "targets": [target]}
    (tmp_path / "tiny.yaml").write_text(json.dumps(tiny))
    for name, code in FILES.items():
        (tmp_path / name).write_text(MARKED + code)
    (tmp_path / "sitecustomize.py").write_text(BARE_MACHINE)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = cuda")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}{os.pathsep}{tmp_path}")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    out = tmp_path / "out"
    with pytest.raises(typer.Exit):
        main(out, ["tests", "two"], "tiny.yaml", Path())
    assert not Results.load(out / "tiny.json").complete
    main(out, ["one"], "tiny.yaml", Path())
    summary = json.loads((out / "gpu-check.json").read_text())
    assert {name: part["status"] for name, part in summary["parts"].items()} == {
        **{"test_some.py": "failed", "test_other.py": "skipped", "test_two_gpus.py": "skipped"},
        **{"two": "passed", "one": "passed"},
    }
    assert summary["not_collected"][0].startswith("test_other.py")
    assert [verdict["met"] for verdict in summary["targets"][:2]] == [True, True]
    results = Results.load(out / "tiny.json")
    assert results.complete and [r["case"] for r in results.rows] == ["one", "one", "two", "two"]
    text = (out / "report.txt").read_text()
    assert "test_some.py: test_bad: failure: assert 1 == 2" in text
    assert text in capsys.readouterr().out

    summary["environment"]["hardware"] = "another"
    (out / "gpu-check.json").write_text(json.dumps(summary))
    with pytest.raises(ValueError, match="name a new folder"):
        main(out, ["one"], "tiny.yaml", Path())
