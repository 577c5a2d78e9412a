"""The layer benchmark, run as a user runs it, on a tiny layer."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
import typer
from typer.testing import CliRunner

from flexattn_zoo.bench import layer, layer_cli
from tests.ranks import ROOT

TINY = ["--tokens=512", "--hidden=32", "--heads=4", "--window=16", "--rounds=2"]


def measure(tmp_path, *options):
    path = tmp_path / "layer.json"
    command = [sys.executable, "-m", "flexattn_zoo.bench.layer", *TINY, *options]
    env = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    if "--compiler=inductor" in options:
        env = None
    done = subprocess.run(
        [*command, f"--json={path}"], cwd=ROOT, env=env, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert "ours compiled" in done.stdout
    result = json.loads(path.read_text())
    return result, {row["name"]: row for row in result["results"]}


@pytest.mark.slow
def test_reports_time_memory_and_graphs_of_equal_layers(tmp_path):
    result, rows = measure(tmp_path, "--compiler=aot_eager")
    assert result["format_version"] == 1
    assert result["hardware"]["device"] == "cpu" and result["hardware"]["name"]
    assert {"torch", "megatron-core"} <= set(result["versions"])
    assert set(result["skipped"]) == {"TE eager", "TE compiled"}
    graphs = {name: row["graphs"] for name, row in rows.items()}
    assert graphs == {"stock Megatron": 0, "ours eager": 0, "ours compiled": 1}
    assert all(row["error"] < 1e-5 and len(row["step_seconds"]) == 2 for row in rows.values())
    scores = 4 * 512 * 512 * 4  # bytes in one float32 score matrix for all heads
    assert rows["stock Megatron"]["peak_bytes"] > scores > rows["ours compiled"]["peak_bytes"] > 0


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
        ("--rounds=0", "--rounds"),
    ],
)
def test_bad_options_fail_before_any_work(option, message):
    app = typer.Typer(rich_markup_mode=None)
    app.command()(layer_cli.layer)
    outcome = CliRunner().invoke(app, [option])
    assert outcome.exit_code == 2 and message in outcome.output


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs Megatron")
def test_contenders_agree_on_a_gpu(tmp_path):
    result, rows = measure(tmp_path, "--hidden=256", "--compiler=inductor")
    assert len(rows) + len(result["skipped"]) == 5
    assert rows["ours compiled"]["graphs"] == 1
    assert all(row["error"] < 4 * torch.finfo(torch.bfloat16).eps for row in rows.values())
