"""transformers models under tensor parallelism and FSDP2, and on the pretend GPU."""

import copy
import tempfile
from unittest import mock

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo import hf
from flexattn_zoo.hf import step, with_flex_attention
from tests.pretend_counts import counting
from tests.pretend_gpu import install
from tests.ranks import launch
from tests.test_hf import close, generated, padding, tiny, tokens

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

VARIANT = "per_head(causal(), chunked(4), sliding_window(3)) & alibi() & t5_bias() & sinks()"


def split_heads(family):
    whole = with_flex_attention(tiny(family), VARIANT)
    for name, parameter in whole.named_parameters():
        if "flex_attention" in name:
            torch.nn.init.normal_(parameter)
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch("torch.distributed.get_rank", return_value=0):  # each writes its own
            whole.save_pretrained(folder)
        config = transformers.distributed.DistributedConfig(tp_size=2)
        # It asks for accelerate, but has no use for it with one device a rank.
        with mock.patch("transformers.integrations.accelerate.is_accelerate_available"):
            split = hf.from_pretrained(type(whole), folder, distributed_config=config)
    assert split.model.layers[0].self_attn.q_proj.weight.to_local().shape == (16, 32)
    found = [m(tokens(), attention_mask=padding("left")).logits for m in (split, whole)]
    close(*found)
    for logits in found:
        logits.square().mean().backward()
    for name, parameter in whole.named_parameters():
        grad = split.get_parameter(name).grad
        close(grad.full_tensor() if hasattr(grad, "full_tensor") else grad, parameter.grad)
    close(*(generated(m, tokens(), padding("left"), 3) for m in (split, whole)))

    def gradient(model, heads):
        gate = torch.full((2, 13, heads), -0.3, requires_grad=True)
        with_flex_attention(model, "causal() & forget_gate()")
        model(tokens(), flex_data={"log_forget": gate}).logits.square().mean().backward()
        return gate.grad

    expected = gradient(whole, 4)
    close(gradient(split, 4), expected)
    close(gradient(split, 2), expected.chunk(2, 2)[torch.distributed.get_rank()])


def fsdp():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model = with_flex_attention(tiny(num_hidden_layers=3), "sliding_window(4) & sinks()")
    plain = copy.deepcopy(model).bfloat16()
    plain.model.rotary_emb = model.model.rotary_emb  # FSDP casts no buffers
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    with mock.patch.object(step, "plan", side_effect=fz.plan) as plan:
        found = model(tokens(), attention_mask=padding("right"), labels=tokens())
        found.loss.backward()
    plain(tokens(), attention_mask=padding("right"), labels=tokens()).loss.backward()
    for name, parameter in plain.named_parameters():
        close(model.get_parameter(name).grad.full_tensor(), parameter.grad.float())
    return plan.call_count


def waits():
    """In `generate` on the pretend GPU, for 2 new tokens and for 6. Last, as it changes torch."""
    if torch.distributed.get_rank():
        return None
    device, found = install(), []
    model = with_flex_attention(tiny(head_dim=16), "streaming_llm(2, 4) & alibi()").to(device)
    for steps in (2, 2, 6):
        with counting() as counts:
            generated(model, tokens().to(device), padding("left").to(device), steps)
        found.append(counts.in_package().waits.total())
    return found[1:]


@pytest.fixture(scope="module")
def outcomes():
    return launch(
        2, {"split": (split_heads, "llama"), "fsdp": (fsdp,), "waits": (waits,)}, timeout=300
    )


def test_tensor_parallel_ranks_know_their_heads_and_train_whole_parameters(outcomes):
    assert outcomes["split"] == [None, None]


def test_layers_share_one_plan_under_fsdp_with_bfloat16(outcomes):
    assert outcomes["fsdp"] == [1, 1]


def test_a_generated_token_waits_for_nothing(outcomes):
    assert outcomes["waits"][0] == [3, 3]
