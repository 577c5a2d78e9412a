"""One process on the pretend GPU: the CPU's values, and a warm call that only launches."""

import pytest
import torch

from flexattn_zoo.variants import catalog
from tests.device import calls, compiled, in_hf, itself
from tests.device.limits import BLANKED, DROPOUT, DSA, MOBA, NEW_PLAN, NSA, WARM, WRAPPED

pytestmark = pytest.mark.slow

RANKS = 1
ITSELF = (
    itself.refuses_to_mix,
    itself.counts_waits,
    itself.counts_launches_and_copies,
    itself.counts_inside_modules,
    itself.views_one_uploaded_buffer,
    itself.has_storages_and_versions,
    itself.differentiates_custom_operators,
    itself.launches_a_compiled_function_once,
)
WINDOW, PACKED = "sliding_window(40)", "documents(sliding_window({}) & alibi())"
LEARNED = "causal() & t5_bias(bidirectional=False) & sinks()"
BOUNDS = {"cu_seqlens": [0, 70, calls.TOKENS]}
# These variants compute on their tensors before any lookup, and autograd retraces those steps.
KERPLE, GATES = WARM._replace(launches=46), WARM._replace(launches=25)
ENTRIES = {"moba": MOBA, "sinks": WRAPPED, "t5_bias": WRAPPED, "forget_gate": GATES}
ENTRIES |= {"kerple_log": KERPLE, "kerple_power": KERPLE, "padding": BLANKED}
ENTRIES |= {"routed_subset": BLANKED}
# Before torch 2.14 that kernel groups no heads, and it wants its own layouts in backward.
EFFICIENT = WARM._replace(launches=12, copies=6)
THREE_LAYERS = NEW_PLAN._replace(launches=3 * WARM.launches + 4)  # autograd adds up dK and dV

CALLS = {
    **{name: (ENTRIES.get(name, WARM), calls.catalog_entry, name) for name in catalog.__all__},
    "torch's flash": (WARM, calls.torchs_kernel, "flash", "causal()"),
    "torch's cudnn": (WARM, calls.torchs_kernel, "cudnn", "causal()"),
    "torch's efficient": (EFFICIENT, calls.torchs_kernel, "efficient", "causal()"),
    "no plan": (WARM, calls.call, WINDOW, False),
    "no plan, a score change": (WARM, calls.call, f"{WINDOW} & softcap(2.0) & alibi()", False),
    "no plan, sinks": (WRAPPED, calls.call, f"{WINDOW} & sinks()", False),
    "no plan, packed": (WARM, calls.call, PACKED.format(40), False, BOUNDS),
    "no plan, moba": (MOBA, calls.call, "moba(32, 3)", False),
    "dsa": (DSA, calls.learned_selection, "dsa"),
    "nsa": (NSA, calls.learned_selection, "nsa"),
    "module": (WRAPPED, calls.module, LEARNED, True),
    "module, no plan": (WRAPPED, calls.module, LEARNED, False),
    "call-time bias": (WRAPPED, calls.call, f"{WINDOW} & bias()"),
    "call-time gates": (GATES, calls.call, f"{WINDOW} & forget_gate()"),
    "call-time routes": (NEW_PLAN._replace(waits=1), calls.call, "causal() & same_expert()"),
    "sinks on a window": (WRAPPED, calls.call, f"{WINDOW} & sinks()"),
    "sinks in bfloat16": (WRAPPED, calls.call, "causal() & sinks()", True, None, torch.bfloat16),
    "scale": (WARM, calls.call, WINDOW, True, {"scale": 0.1}),
    "dropout": (DROPOUT, calls.call, WINDOW, True, {"dropout_p": 0.25}),
    "dropout, seeded": (DROPOUT, calls.call, WINDOW, True, {"dropout_p": 0.25, "dropout_seed": 7}),
}
# Each has a window of its own, so that none finds another's tables.
MICROBATCHES = {
    "new microbatch": (THREE_LAYERS, calls.new_microbatch, PACKED.format(41)),
    "new microbatch, bounds on the device": (
        THREE_LAYERS._replace(waits=1),
        *(calls.new_microbatch, PACKED.format(42), True),
    ),
    "new microbatch, planned for the host": (
        THREE_LAYERS,
        *(calls.new_microbatch, PACKED.format(43), False, False),
    ),
}
# The limits of a whole pass. Padding and positions are on the device, and must be read.
MODELS = {
    "hf": (NEW_PLAN._replace(waits=1), in_hf.llama, f"{WINDOW} & alibi()", "plain"),
    "hf, padded": (NEW_PLAN._replace(waits=2), in_hf.llama, WINDOW, "padded"),
    "hf, packed": (NEW_PLAN._replace(waits=1), in_hf.llama, WINDOW, "packed"),
    "hf, branched": (NEW_PLAN._replace(waits=1), in_hf.llama, "shared_prefix()", "branched"),
    # The second upload is the way back to each sequence's log-probabilities.
    "hf, a tree": (
        NEW_PLAN._replace(waits=1, uploads=2),
        in_hf.llama,
        f"{WINDOW} & alibi()",
        "tree",
    ),
}
ATTENTION = CALLS | MICROBATCHES | MODELS
COMPILED = (compiled.fixed_plans_suit_cuda_graphs, compiled.backward_repeats_no_forward_pass)
CASES = {check.__name__: (check,) for check in (*ITSELF, *COMPILED, calls.bounds_without_a_plan)}
CASES["trial"] = (calls.a_wrong_kernel_fails_its_trial,)
CASES |= {name: case[1:] for name, case in ATTENTION.items()}


@pytest.mark.parametrize("case", [check.__name__ for check in ITSELF])
def test_the_pretend_gpu(outcomes, case):
    outcomes[case]


@pytest.mark.parametrize("case", [check.__name__ for check in COMPILED])
def test_under_torch_compile(outcomes, case):
    outcomes[case]


@pytest.mark.parametrize("case", ["bounds_without_a_plan"])
def test_layers_without_a_plan_share_one_read_of_the_bounds(outcomes, case):
    outcomes[case]


@pytest.mark.parametrize("case", ["trial"])
def test_a_wrong_kernel_for_lists_is_an_error(outcomes, case):
    outcomes[case]


@pytest.mark.parametrize("case", ATTENTION)
def test_values(outcomes, case):
    outcomes[case][0].assert_same_values()


@pytest.mark.parametrize("case", CALLS | MICROBATCHES)
def test_waits_and_uploads(outcomes, case):
    ATTENTION[case][0].assert_transfers(outcomes[case][0].counts)


@pytest.mark.parametrize("case", CALLS | MICROBATCHES)
def test_launches_and_copies(outcomes, case):
    ATTENTION[case][0].assert_work(outcomes[case][0].counts)


@pytest.mark.parametrize("case", MICROBATCHES)
def test_a_plan_goes_to_the_device_from_pinned_memory(outcomes, case):
    uploads = outcomes[case][0].counts.uploads
    assert [place.split()[0] for place in uploads.elements()] == ["pinned"]


@pytest.mark.parametrize("case", MODELS)
def test_a_models_waits_and_uploads(outcomes, case):
    WARM.assert_transfers(outcomes[case][0].counts)
    MODELS[case][0].assert_transfers(outcomes[case][0].microbatch)


@pytest.mark.parametrize("case", MODELS)
def test_a_warm_layers_launches_and_copies(outcomes, case):
    (BLANKED if "padded" in case else WARM).assert_work(outcomes[case][0].counts)
