"""Context parallelism and Megatron on two pretend GPUs, over gloo."""

import pytest

from tests.device import calls
from tests.device.limits import DSA, MOBA, NEW_PLAN, SHARDED, WARM

pytestmark = pytest.mark.slow

RANKS, STEPS = 2, 3
PACKED = "documents(sliding_window({}) & alibi())"
DROPS = {"dropout_p": 0.25, "dropout_seed": 7}
FRESH = SHARDED._replace(uploads=1)


CALLS = {
    "needed": (SHARDED, PACKED.format(200), "balanced", "needed"),
    "all_gather": (SHARDED, PACKED.format(200), "zigzag", "all_gather"),
    # Q, K, V, the output and their gradients are each packed and unpacked.
    "heads": (SHARDED._replace(copies=38), PACKED.format(200), "contiguous", "heads"),
    "causal": (SHARDED, "causal()", "zigzag", "needed"),
    "sinks": (SHARDED, "causal() & sinks()", "zigzag", "needed"),
    "learned": (SHARDED, "causal() & t5_bias(bidirectional=False)", "zigzag", "needed"),
    "call-time gates": (
        SHARDED._replace(launches=63),
        "causal() & forget_gate()",
        "zigzag",
        "needed",
    ),
    "dropout": (SHARDED._replace(launches=62), "sliding_window(200)", "zigzag", "needed", DROPS),
    "moba": (MOBA._replace(launches=132), "moba(64, 3)", "zigzag", "needed"),
    "new microbatch": (FRESH, PACKED.format(201), "balanced", "needed", None, True),
}


def _gpt(window, kind, cp=1, **more):
    """Without context parallelism the ranks are replicas."""
    attention = {"variant": f"sliding_window({window}) & alibi()", **more}
    return calls.in_megatron, "gpt", attention, kind, {"cp": cp}, 2


LAYER = WARM._replace(launches=5, copies=2)  # V is a slice of the projection, and made dense
SHARDS = 5  # uploads: the plan, and shard_batch's four index tensors
COMPARED = NEW_PLAN._replace(comparisons=1)
# The limits of a warm layer, then of a microbatch. Megatron packs with bounds on the device.
MODELS = {
    "megatron": (LAYER, WARM, _gpt(100, "plain")),
    "megatron, packed": (LAYER, NEW_PLAN._replace(waits=1), _gpt(101, "packed")),
    "megatron, shard_batch": (LAYER, WARM._replace(uploads=SHARDS), _gpt(102, "shard_batch")),
    "megatron, cp": (SHARDED, WARM._replace(comparisons=1), _gpt(103, "plain", 2)),
    "megatron, cp, packed": (SHARDED, COMPARED._replace(waits=1), _gpt(104, "packed", 2)),
    "megatron, cp, shard_batch": (
        SHARDED,
        COMPARED._replace(uploads=SHARDS),
        _gpt(105, "shard_batch", 2, layout="balanced"),
    ),
    "megatron, cp, shard_batch, bounds on the device": (
        *(SHARDED, COMPARED._replace(waits=1, uploads=SHARDS)),
        _gpt(106, "shard_batch on the device", 2, layout="balanced"),
    ),
}
CASES = {name: (calls.sharded, *case[1:]) for name, case in CALLS.items()}
APART = {  # these count the ranks' comparison too
    "chunked prefill": (SHARDED._replace(comparisons=1, launches=61), PACKED.format(200), None),
    "whole keys": (SHARDED._replace(comparisons=1), "documents()", "whole"),
}
CASES |= {name: (calls.sharded_apart, *case[1:]) for name, case in APART.items()}
CALLS |= APART | {"dsa": (DSA._replace(launches=70),)}
CASES["dsa"] = (calls.sharded_selection, "dsa", 7)
CASES |= {name: case[2] for name, case in MODELS.items()}
CASES["gates"] = (calls.in_megatron, "gates_on_the_device")
CASES["training"] = (calls.in_megatron, "training", STEPS)


@pytest.mark.parametrize("case", [*CALLS, *MODELS, "training"])
def test_values(outcomes, case):
    for outcome in outcomes[case]:
        outcome.assert_same_values()


@pytest.mark.parametrize("case", CALLS)
def test_waits_and_uploads(outcomes, case):
    for outcome in outcomes[case]:
        CALLS[case][0].assert_transfers(outcome.counts)


@pytest.mark.parametrize("case", CALLS | MODELS)
def test_launches_and_copies(outcomes, case):
    for outcome in outcomes[case]:
        (CALLS | MODELS)[case][0].assert_work(outcome.counts)


@pytest.mark.parametrize("case", MODELS)
def test_a_models_waits_and_uploads(outcomes, case):
    layer, microbatch, _ = MODELS[case]
    for outcome in outcomes[case]:
        layer.assert_transfers(outcome.counts)
        microbatch.assert_transfers(outcome.microbatch)


@pytest.mark.parametrize("case", ["gates"])
def test_data_on_the_device_is_compared_there_without_a_wait(outcomes, case):
    for counts, error in outcomes[case]:
        counts.assert_at_most(waits=0, comparisons=2)  # the first layer, and the one with data
        assert "ranks disagree" in error


@pytest.mark.parametrize("case", ["training"])
def test_training_never_waits_in_a_warm_attention_layer(outcomes, case):
    for outcome in outcomes[case]:
        assert outcome.counts.launches
        outcome.counts.assert_at_most(waits=0)


@pytest.mark.parametrize("case", ["training"])
def test_training_uploads_and_compares_once_a_microbatch(outcomes, case):
    for outcome in outcomes[case]:
        outcome.microbatch.assert_at_most(
            waits=0, uploads=SHARDS * (STEPS - 1), comparisons=STEPS - 1
        )
