import subprocess
import sys

import pytest

SCRIPT = """
import sys, torch
from flexattn_zoo.megatron import on_cpu
assert "megatron" not in sys.modules

def state():
    owners = torch, torch.cuda, torch.Tensor, torch.distributed
    return [{n: v for n, v in vars(o).items() if callable(v)} for o in owners]

before = state()
try:
    with on_cpu():
        from megatron.core.transformer import utils
        assert utils.get_default_causal_mask(2).tolist() == [[False, True], [False, False]]
        assert torch.zeros(1).type() == "torch.FloatTensor"
        raise KeyError
except KeyError:
    pass
for old, new in zip(before, state()):
    changed = [name for name in old if old[name] is not new[name]]
    assert set(changed) <= {"manual_seed"}, changed  # importing Dynamo wraps that one
assert "cuda" not in vars(torch.Tensor) and utils.torch is torch
assert sys.modules.get("transformer_engine", "absent") is not None
"""


@pytest.mark.slow
def test_on_cpu_loads_megatron_late_and_is_undone_on_exit():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
