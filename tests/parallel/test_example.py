import json
import os
import re
import subprocess
import sys

import pytest

from flexattn_zoo.comparing.summary import of_files
from tests.ranks import ROOT


def losses(ranks, report):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [
        "parallel/train_fsdp.py",
        f"--context-parallel={ranks}",
        "--length=700",
        "--steps=8",
        "--seed=3",
        f"--report={report}",
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]


@pytest.mark.slow
def test_the_fsdp_example_trains_on_two_ranks_as_on_one(tmp_path):
    one, two = losses(1, tmp_path / "1.json"), losses(2, tmp_path / "2.json")
    assert two == pytest.approx(one, abs=1e-3)
    assert two[-2] < 0.75 * two[0]
    run = json.loads((tmp_path / "2.json").read_text())
    assert run["seed"] == 3 and run["variant"].startswith("sliding_window(128) & alibi(); ")
    assert run["held_out_loss"] == pytest.approx(two[-1], abs=1e-4) and two[-1] < 0.75 * two[0]
    assert of_files([tmp_path / "2.json"]).measures[0].samples == [[run["held_out_loss"]]]
