import os
import re
import subprocess
import sys

import pytest

from tests.ranks import ROOT


def losses(ranks):
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [
        "parallel/train_fsdp.py",
        f"--context-parallel={ranks}",
        "--length=700",
        "--steps=8",
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr[-3000:]
    return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]


@pytest.mark.slow
def test_the_fsdp_example_trains_on_two_ranks_as_on_one():
    one, two = losses(1), losses(2)
    assert two == pytest.approx(one, abs=1e-3)
    assert two[-1] < 0.75 * two[0]
