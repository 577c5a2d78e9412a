"""Megatron-LM's unmodified pretrain_gpt.py, against one rank of stock attention and a dense mask.

MEGATRON_LM names a checkout of https://github.com/NVIDIA/Megatron-LM.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CHECKOUT = os.environ.get("MEGATRON_LM")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(not CHECKOUT, reason="set MEGATRON_LM to a checkout of Megatron-LM"),
]
ARGUMENTS = Path(CHECKOUT, "megatron/training/arguments.py").read_text() if CHECKOUT else ""
CAN_PACK = "dataloader_inter_document_masking" in ARGUMENTS
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
ENVIRONMENT["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"

COMMON = f"""
--num-layers 4 --hidden-size 32 --num-attention-heads 4 --seq-length 384 --init-method-std 0.2
--max-position-embeddings 384 --position-embedding-type rope --normalization RMSNorm
--untie-embeddings-and-output-weights --attention-dropout 0 --hidden-dropout 0
--micro-batch-size 2 --global-batch-size 4 --train-iters 3 --lr 1e-3 --log-interval 1
--eval-iters 1 --eval-interval 100 --num-workers 0 --calculate-per-token-loss --eod-mask-loss
--tokenizer-type NullTokenizer --vocab-size {127 if CAN_PACK else 126}
--make-vocab-size-divisible-by 64 --log-throughput
"""
REAL, MOCK = "--data-path corpus --split 90,10,0", "--mock-data"
START = "--load start --finetune --no-load-optim --no-load-rng"
TP, CP, PP = (f"--{kind}-parallel-size" for kind in ("tensor-model", "context", "pipeline-model"))
RESET, NO_MASK = "--reset-attention-mask", "--no-create-attention-mask-in-dataloader"
PACK = "--dataloader-inter-document-masking"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
MLA = "--multi-latent-attention --kv-lora-rank 8 --qk-head-dim 8 --qk-pos-emb-head-dim 8"
MLA += " --v-head-dim 8 --rope-type rope"
DSA = f"{MLA} --experimental-attention-variant dsa --disable-bias-linear --dsa-indexer-topk 24"
DSA += " --dsa-indexer-n-heads 2 --dsa-indexer-head-dim 16 --dsa-indexer-loss-coeff 0.1"
MTP = "--mtp-num-layers 1"
TWO_LEVELS = "--cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 2"
RECIPE = "--attention-backend fused --use-distributed-optimizer --overlap-grad-reduce"
DOCUMENTS = "documents(causal())"
WINDOW_AND_LANDMARKS = "documents(sliding_window(24) | landmarks(token=10))"
FILES = {
    "balanced.yaml": f"variant: {DOCUMENTS}\nlayout: balanced",
    "causal.yaml": "variant: causal()\nlayout: balanced",
    "landmarks.yaml": f"variant: {WINDOW_AND_LANDMARKS}\nlayout: balanced\n"
    f"imports: [{ROOT / 'variants/my_variant.py'}]",
    "select.yaml": f"variant: {DOCUMENTS}\nlayout: balanced\n"
    "select: [{method: dsa, count: 24, heads: 2, dim: 8}, {method: nsa, count: 3, block: 8}]",
    "unknown.yaml": "variant: prefix_lm()\nallow_future: true",
}


def run(config, flags, ranks=1, narrowed=False, start=START):
    flags = f"{COMMON} {start} {flags}".split()
    return {"config": config, "flags": flags, "ranks": ranks, "narrowed": narrowed}


SAVE = "--save-interval 100 --no-save-optim --no-save-rng --save"
ORACLES = {
    "start": run(None, f"{MOCK} {SAVE} start --train-iters 1", start=""),
    "plain": run(None, MOCK),
    "documents": run(None, f"{REAL} {RESET}"),
    "landmarks": run(None, f"{REAL} {RESET}", narrowed=True),
    "mtp_start": run(None, f"{MOCK} {MTP} {SAVE} mtp_start --train-iters 1", start=""),
    "mtp": run(None, f"{REAL} {MTP} {RESET} --load mtp_start"),
    "mla": run("causal()", f"{MOCK} {MLA}", start=""),  # stock layers cannot run it on a CPU
    "select": run("select.yaml", REAL, start=""),
    "skipping": run(None, f"{REAL} {RESET} --iterations-to-skip 2"),
}
SAME_AS = {
    "mock_tp_cp": ("plain", run("causal()", f"{MOCK} {TP} 2 {CP} 2 --sequence-parallel", 4)),
    "mock_balanced": ("plain", run("causal.yaml", f"{MOCK} {CP} 2", 2)),
    "eod": ("documents", run(DOCUMENTS, f"{REAL} {SAVE} saved")),
    "eod_cp_pp": ("documents", run("balanced.yaml", f"{REAL} {CP} 2 {PP} 2 {RECOMPUTE}", 4)),
    "reset_pp": ("documents", run("causal()", f"{REAL} {RESET} {PP} 4", 4)),
    "reset_without_mask": (
        "documents",
        run("causal()", f"{REAL} {RESET} {NO_MASK} {CP} 2 {RECOMPUTE} --num-workers 1", 2),
    ),
    "two_levels": ("documents", run("balanced.yaml", f"{REAL} {CP} 4 {TWO_LEVELS} {RECIPE}", 4)),
    "tokens_tp_cp": ("landmarks", run("landmarks.yaml", f"{REAL} {TP} 2 {CP} 2", 4)),
    # Not under CP, where Megatron itself weighs that loss by each rank's own tokens.
    "mtp_tp": ("mtp", run(DOCUMENTS, f"{REAL} {MTP} {TP} 2 --load mtp_start", 2)),
    "own_spec": ("documents", run(DOCUMENTS, f"{REAL} --spec tests.megatron.own_spec spec")),
    "mla_cp": ("mla", run("causal.yaml", f"{MOCK} {MLA} {CP} 2", 2, start="")),
    "select_tp_cp": (
        "select",
        run("select.yaml", f"{REAL} {TP} 2 {CP} 2 --sequence-parallel {RECOMPUTE}", 4, start=""),
    ),
    "skipping_tp": ("skipping", run(DOCUMENTS, f"{REAL} {TP} 2 --iterations-to-skip 2", 2)),
}
if CAN_PACK:
    SAME_AS["packed_cp"] = "documents", run("causal()", f"{REAL} {PACK} {CP} 2", 2)
    SAME_AS["packed_pp"] = "documents", run("causal.yaml", f"{REAL} {PACK} {CP} 2 {PP} 2", 4)
RESUME = "--load saved --no-load-optim --no-load-rng --train-iters 4"
OTHERS = {
    "resumed": run(DOCUMENTS, REAL, start=RESUME),
    "changed": run("sliding_window(16)", REAL, start=RESUME),
    "forgotten": run(None, REAL, start=RESUME),
    "example": run(str(ROOT / "variants/my_variant.yaml"), REAL, start=""),
    "dsa": run(DOCUMENTS, f"{REAL} {DSA}", start=""),
    "unknown": run("unknown.yaml", REAL),
}


class Runs:
    def __init__(self, folder):
        self.folder = folder

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def reports(self, name):
        found = sorted(self.folder.glob(f"{name}.*.json"))
        assert found, self.log(name)[-5000:]
        return [json.loads(path.read_text()) for path in found]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrain")
    listed = ORACLES | {name: run for name, (_, run) in SAME_AS.items()} | OTHERS
    for name, text in {**FILES, "runs.json": json.dumps(listed)}.items():
        (folder / name).write_text(text)
    command = [sys.executable, "-m", "tests.megatron.pretraining", folder]
    subprocess.run(command, cwd=folder, env=ENVIRONMENT, check=True, timeout=1700)
    return Runs(folder)


@pytest.mark.parametrize("name", SAME_AS)
def test_loss_and_gradient_norm_equal_stock_attention(runs, name):
    (oracle,), reports = runs.reports(SAME_AS[name][0]), runs.reports(name)
    assert len(oracle["steps"]) >= 2
    assert reports[-1]["steps"] == [pytest.approx(step, rel=1e-5) for step in oracle["steps"]]
    assert not any(report["gathers_mask"] for report in reports)


def test_the_oracles_differ(runs):
    norms = [runs.reports(name)[0]["steps"][0]["grad norm"] for name in ("documents", "landmarks")]
    assert norms[0] != pytest.approx(norms[1], rel=1e-2)


def test_the_balanced_layout_is_planned_ahead(runs):
    for report in runs.reports("tokens_tp_cp"):
        assert report["ahead"].count(False) == 2  # the first batches of training and validation
        assert report["positions"][0] in ([*range(192)], [*range(192, 384)])  # no zigzag


def test_resuming_with_another_variant_is_loud(runs):
    alarm = "NOT THE CHECKPOINT'S"
    assert runs.reports("resumed") and alarm not in runs.log("resumed")
    for name, now in [("changed", "sliding_window(16)"), ("forgotten", "stock attention")]:
        said = runs.log(name).partition(alarm)[2][:200]
        assert DOCUMENTS in said and now in said


def test_auxiliary_losses_are_logged_in_each_step(runs):
    one, four, dsa = (
        [float(x) for x in re.findall(r"\| (?:selector|indexer) loss: (\S+)", runs.log(name))]
        for name in ("select", "select_tp_cp", "dsa")
    )
    assert len(one) == len(dsa) == 3 and four == pytest.approx(one, rel=1e-4)


def test_our_example_config_runs(runs):
    assert len(runs.reports("example")[0]["steps"]) == 3


def test_data_that_no_batch_has_is_named(runs):
    assert re.search(r"reads the data '\w+', and this dataset's batches", runs.log("unknown"))


def test_throughput_counts_the_visible_pairs(runs):
    tokens, layers, hidden, length = 4 * 384, 4, 32, 384
    flops = {name: runs.reports(name)[0]["flops"][0] for name in ("plain", "changed")}
    keys = sum(min(q + 1, 16) for q in range(length)) / length
    per_key = 12 * tokens * layers * hidden  # two products, forward and twice backward
    assert flops["changed"] == pytest.approx(flops["plain"] + per_key * (keys - length / 2))


def test_the_manuals_first_command(runs):
    page = (ROOT / "docs/megatron.md").read_text()
    (runs.folder / "attention.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    command = shlex.split(re.search(r"```sh\n(.*?)```", page, re.S)[1].replace("\\\n", ""))
    assert command[0] == "torchrun"
    (runs.folder / "Megatron-LM").symlink_to(CHECKOUT)
    local = "--nnodes 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    command = [sys.executable, "-m", "torch.distributed.run", *local.split(), *command[1:]]
    done = subprocess.run(
        command, cwd=runs.folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-5000:]
    losses = [float(x) for x in re.findall(r"\| lm loss: (\S+)", done.stdout)]
    assert losses[-1] < losses[0]
