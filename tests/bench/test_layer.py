"""The layer benchmark, run as a user runs it, on a tiny layer."""

import importlib.util
import os
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

from flexattn_zoo.bench import layer
from flexattn_zoo.bench.results import Results
from flexattn_zoo.cli import app
from tests.ranks import ROOT

TINY = ["--tokens=512", "--hidden=32", "--heads=4", "--window=16", "--repeats=2"]


def measure(tmp_path, *options):
    path = tmp_path / "layer.json"
    command = [sys.executable, "-m", "flexattn_zoo", "bench", "layer", *TINY, *options]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    if "--compiler=inductor" in options:
        env = None
    done = subprocess.run(
        [*command, f"--json={path}"], cwd=ROOT, env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "ours compiled" in done.stdout
    results = Results.load(path)
    return results, {row["contender"]: row for row in results.rows if row["status"] == "ok"}


@pytest.mark.slow
def test_reports_time_memory_and_graphs_of_equal_layers(tmp_path):
    result, rows = measure(tmp_path, "--compiler=aot_eager")
    assert result.environment["device"] == "cpu" and result.environment["hardware"]
    assert {"torch", "megatron-core"} <= set(result.environment)
    assert [row["status"] for row in result.rows if "TE" in row["contender"]] == ["skipped"] * 2
    graphs = {name: row["graphs"] for name, row in rows.items()}
    assert graphs == {"stock Megatron": 0, "ours eager": 0, "ours compiled": 1}
    assert all(row["error"] < 1e-5 and len(row["total_samples_ms"]) == 2 for row in rows.values())
    scores = 4 * 512 * 512 * 4 / 1e6  # one float32 score matrix for all heads
    assert rows["stock Megatron"]["peak_mb"] > scores > rows["ours compiled"]["peak_mb"] > 0
    same = CliRunner().invoke(app, ["bench", "compare", *[str(tmp_path / "layer.json")] * 2])
    assert same.output.count("1.00x") == 3


WITHOUT_WEIGHTS = """
from flexattn_zoo.bench import layer
from flexattn_zoo.cli import main
layer._copy_weights = lambda source, target: target.mlp.linear_fc2.weight.detach().add_(1)
main()
"""


@pytest.mark.slow
def test_a_wrong_layer_is_not_timed_and_sets_the_exit_code(tmp_path):
    options = [*TINY, "--compiler=eager", f"--json={tmp_path / 'layer.json'}"]
    command = [sys.executable, "-c", WITHOUT_WEIGHTS, "bench", "layer", *options]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 1 and "ours eager wrong: it differs" in done.stdout
    rows = Results.load(tmp_path / "layer.json").rows
    assert [row["contender"] for row in rows if "total_ms" in row] == ["stock Megatron"]


def test_peak_memory_is_the_high_water_mark():
    def step():
        first = torch.empty(1000, dtype=torch.uint8)
        torch.empty(500, dtype=torch.uint8)
        del first
        torch.empty(1200, dtype=torch.uint8)

    assert layer._peak_bytes(step, torch.device("cpu")) == 1500


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--hidden=100", "heads of even size"),
        ("--experts=1", "two experts"),
        ("--compiler=fast", "no backend 'fast'"),
        ("--json=missing/layer.json", "does not exist"),
        ("--repeats=0", "--repeats"),
    ],
)
def test_bad_options_fail_before_any_work(option, message):
    outcome = CliRunner().invoke(app, ["bench", "layer", option])
    assert outcome.exit_code == 2 and message in outcome.output


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs Megatron")
def test_contenders_agree_on_a_gpu(tmp_path):
    result, rows = measure(tmp_path, "--hidden=256", "--compiler=inductor")
    assert len(result.rows) == 5
    assert rows["ours compiled"]["graphs"] == 1
    assert all(row["error"] < 4 * torch.finfo(torch.bfloat16).eps for row in rows.values())
