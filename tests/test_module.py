import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import flexattn_zoo as fz
from tests.backends.cases import learnable
from tests.oracle import make_qkv
from tests.ranks import launch


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.project, self.gate = nn.Linear(8, 48), nn.Linear(8, 1)
        self.attention = fz.Attention(
            fz.sliding_window(40) & learnable() & fz.sinks(), 4, dropout_p=0.1
        )
        self.double()

    def forward(self, x):
        qkv = self.project(x).unflatten(2, (3, 4, 4)).permute(2, 0, 3, 1, 4)
        return self.attention(*qkv, data={"gate": self.gate(x)[..., 0]}).square()


def gradients(run, module):
    torch.manual_seed(1)
    x = torch.randn(2, 150, 8, dtype=torch.float64, requires_grad=True)
    run(x).sum().backward()
    grads = (p.grad for p in module.parameters())
    return [x.grad, *(g.full_tensor() if hasattr(g, "full_tensor") else g for g in grads)]


def plain_gradients():
    layer = Layer()
    return gradients(layer, layer)


def saving(*operators):
    def policy(context, operator, *args, **kwargs):
        chosen = operator.overloadpacket.__name__ in operators
        return CheckpointPolicy.MUST_SAVE if chosen else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return {"use_reentrant": False, "context_fn": contexts}


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        saving("bmm", "addmm"),
        saving("attention"),
    ],
    ids=["reentrant", "non-reentrant", "saving products", "saving attention"],
)
def test_checkpointing_repeats_the_dropout_and_the_gradients(options):
    layer = Layer()
    got = gradients(lambda x: checkpoint(layer, x, **options), layer)
    torch.testing.assert_close(got, plain_gradients(), rtol=0, atol=1e-10)


def wrapped(kind):
    from torch.distributed.fsdp import fully_shard

    layer = Layer()
    if kind == "ddp":
        return gradients(nn.parallel.DistributedDataParallel(layer), layer)
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    # FSDP2 cannot shard a 0-dim parameter; both ranks see the same batch, so it needs no sum.
    ignored = {layer.attention.learnable_gain}
    fully_shard(layer.attention, mesh=mesh, ignored_params=ignored)
    return gradients(fully_shard(layer, mesh=mesh, ignored_params=ignored), layer)


@pytest.mark.slow
def test_ddp_and_fsdp2():
    cases = {kind: (wrapped, kind) for kind in ("ddp", "fsdp")}
    outcomes = launch(2, cases | {"meta": (initialised_after_sharding,)})
    for got in outcomes["meta"]:
        torch.testing.assert_close(got, list(fz.Attention(fz.kerple_log(), 4).parameters()))
    for got in (*outcomes["ddp"], *outcomes["fsdp"]):
        torch.testing.assert_close(got, plain_gradients(), rtol=0, atol=1e-10)


def initialised_after_sharding():
    from torch.distributed.fsdp import fully_shard

    with torch.device("meta"):
        module = fz.Attention(fz.kerple_log(), 4)
    fully_shard(module, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
    module.to_empty(device="cpu").reset_parameters()
    return [p.full_tensor().detach() for p in module.parameters()]


def test_dropout_is_for_training_only():
    module, (q, k, _) = fz.Attention(fz.full(), 2, dropout_p=0.1), make_qkv(200)
    ones = torch.ones_like(k)
    out = module(q, k, ones)
    assert abs(out.mean() - 1) < 0.02 < out.std()
    assert not torch.equal(out, module(q, k, ones))
    torch.testing.assert_close(module.eval()(q, k, ones), ones)


def test_it_copies_and_checks_what_it_is_given():
    module, qkv = Layer().attention, make_qkv(8, heads=4)
    keys = ["learnable_gain", "learnable_table", "sinks_logits"]
    assert list(copy.deepcopy(module).state_dict()) == keys
    with pytest.raises(ValueError, match="has 4 heads, but q has 2"):
        module(*make_qkv(8))
    with pytest.raises(ValueError, match=r"the plan is of causal\(\)"):
        module(*qkv, fz.plan(fz.causal(), 8))
