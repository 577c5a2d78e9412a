"""The training program, launched as its users launch it."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from flexattn_zoo.comparing.summary import of_files
from tests.ranks import ROOT

_spec = importlib.util.spec_from_file_location("corpus", ROOT / "parallel" / "corpus.py")
corpus = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(corpus)

TORCHRUN = "-m torch.distributed.run --nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
SMALL = "--steps 12 --seq-len 700 --hidden 32 --heads 2 --micro-batches 2 --lr 0.02"
SMALL += " --seed 5 --held-out-rows 3"


def train(ranks, *arguments):
    launcher = f"{TORCHRUN} --local-addr 127.0.0.1 --nproc-per-node {ranks}" if ranks > 1 else ""
    command = [sys.executable, *launcher.split(), "parallel/train_megatron.py", *arguments]
    # On CPU even beside a GPU, where bfloat16 would not allow this close a comparison.
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=600)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["window_alibi.yaml", "my_variant.yaml"])
def test_two_ranks_train_as_one_does(tmp_path, config):
    reports, held_out = [], []
    for ranks in (1, 2):
        path = tmp_path / f"{ranks}.json"
        done = train(ranks, *SMALL.split(), "--config", f"variants/{config}", "--report", path)
        assert done.returncode == 0, done.stderr[-3000:]
        assert f"CP {ranks}" in done.stdout and "tokens/s  backend tiled" in done.stdout
        run = json.loads(path.read_text())
        assert f"loss {run['held_out_loss']:.4f}  variant {run['variant']}  seed 5" in done.stdout
        reports.append(run["steps"])
        held_out.append(run["held_out_loss"])
    assert held_out[1] == pytest.approx(held_out[0], rel=1e-3)
    assert held_out[0] == pytest.approx(reports[0][-1]["loss"], abs=0.6)
    found = of_files([tmp_path / "1.json", tmp_path / "2.json"])
    assert found.names == [f"{run['variant']}, ranks {n}" for n in (1, 2)]
    for figure in ("loss", "grad_norm"):
        one, two = ([step[figure] for step in report] for report in reports)
        assert two == pytest.approx(one, rel=1e-3)
    assert reports[1][-1]["loss"] < reports[1][0]["loss"] - 1.5


@pytest.mark.slow
def test_a_bad_config_is_one_line_not_a_traceback():
    done = train(1, "--config", "slidng_window(4)")
    assert done.returncode == 1
    assert "sliding_window" in done.stderr and "Traceback" not in done.stderr


def test_rows_are_full_and_labels_stay_inside_their_documents(tmp_path):
    (tmp_path / "a.txt").write_text("abc\n")
    (tmp_path / "empty.txt").write_text("")
    (tmp_path / "image.png").write_bytes(b"\x89PNG\0")
    (tmp_path / ".git").mkdir()
    (tmp_path / ".git" / "HEAD").write_text("ref")
    row = next(corpus.packed_rows(corpus.read_texts(tmp_path), 10, seed=0))
    assert bytes(row.tokens[0].tolist()) == b"abc\nabc\nab"
    assert bytes(row.labels[0].tolist()) == b"bc\n\0bc\n\0bc"
    assert row.cu_seqlens.tolist() == [0, 4, 8, 10]


def test_the_end_of_each_text_is_held_out():
    texts = [b"a" * 38 + b"yz", b"short"]
    assert corpus.split(texts) == ([b"a" * 38, b"short"], [b"yz"])
    with pytest.raises(ValueError, match="none can be held out"):
        corpus.split([b"short"])


def test_a_folder_without_text_is_refused(tmp_path):
    with pytest.raises(ValueError, match="holds no text files"):
        corpus.read_texts(tmp_path)
