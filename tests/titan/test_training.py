"""torchtitan's own trainer on two ranks, against one plain model with stock or dense attention."""

import pytest
import torch

from tests import ranks

pytest.importorskip("torchtitan", reason="needs the extra `titan`; `.ci/matrix titan` has it")
from tests.titan import on_device, runs

pytestmark = pytest.mark.slow
CP, TP = {"context_parallel_degree": 2}, {"tensor_parallel_degree": 2}
PP = {"pipeline_parallel_degree": 2, "num_pp_microbatches": 2, "pipeline_parallel_schedule": "1F1B"}
CASES = {
    "causal, FSDP": ("llama3", "causal()", {}, "varlen"),
    "causal, CP": ("llama3", "causal()", CP),
    "causal, CP, compiled": ("llama3", "causal()", CP, {"layout": "balanced"}, "compile"),
    "causal, CP, changed afterwards": ("llama3", "causal()", CP, "changed afterwards"),
    "pattern, CP head-tail": ("llama3", "pattern", CP, "head-tail", "recompute"),
    "pattern, CP PTRR": ("llama3", "pattern", CP, "ptrr", "typecheck"),
    "pattern, CP by heads": ("llama3", "pattern", CP, {"exchange": "heads"}),
    "pattern, TP": ("llama3", "pattern", TP, "typecheck"),
    "pattern, compiled": ("llama3", "pattern", {}, "compile", "recompute"),
    "pattern, PP": ("llama3", "pattern", PP),
    "gpt-oss, CP": ("gpt_oss", "causal() & sinks()", CP, "varlen", "head-tail"),
    "MLA, CP": ("deepseek_v3", "pattern", CP, {"layout": "balanced"}),
    "MLA, TP": ("deepseek_v3", "pattern", TP),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    cases = {name: (runs.compared, *arguments) for name, arguments in CASES.items()}
    cases["resumed"] = runs.resumed, str(tmp_path_factory.mktemp("checkpoints"))
    cases["waits"] = (on_device.waits,)  # last, since the pretend GPU stays
    return ranks.launch(2, cases, env={"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("name", CASES)
def test_a_step_equals_one_plain_model(outcomes, name):
    found = outcomes[name][-1]
    assert found["loss"] < 1e-5
    assert all(error < 1e-4 for error in found["grads"].values()), found["grads"]


@pytest.mark.parametrize("name", [name for name in CASES if "afterwards" not in name])
def test_each_microbatch_is_planned_once(outcomes, name):
    assert outcomes[name][-1]["plans"] == (4 if CASES[name][2] else 2)


def test_new_documents_need_no_new_graph(outcomes):
    assert outcomes["causal, CP, compiled"][-1]["graphs"] == 1
    assert outcomes["pattern, compiled"][-1]["graphs"] == 2


def test_learned_parameters_train_and_load_under_another_parallelism(outcomes):
    for found in outcomes["resumed"]:
        initial, saved, loaded = found["initial"], found["saved"], found["loaded"]
        assert initial["layers.1.attention.inner_attention.sinks_logits"].tolist() == [0] * 16
        assert len(initial["layers.0.attention.inner_attention.titan_tilted_tilt"].unique()) == 16
        assert all((saved[name] != x).all() for name, x in initial.items())
        torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
        assert found["served"] == 4
        assert found["validation"][0] == pytest.approx(found["validation"][1], rel=2**-8)


def test_the_host_never_waits_for_the_device(outcomes):
    for planned, unplanned in outcomes["waits"]:
        assert not planned
        assert unplanned.total() == 1  # for the positions
