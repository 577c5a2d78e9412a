"""What each rank runs: a step of torchtitan's trainer, and the same step on one plain model."""

from tests.titan import recipes  # isort: skip

import functools
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.attention.flex_attention as flex
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.validator import Validator
from torchtitan.distributed import ParallelismContext, context_parallel
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.models.common import Linear
from torchtitan.models.common.attention import FlexInnerAttention
from torchtitan.models.common.attention import attention as stock_attention

import flexattn_zoo as fz
from flexattn_zoo.titan import with_flex_attention
from flexattn_zoo.titan.microbatch import Microbatch

BALANCERS = {
    "head-tail": context_parallel.HeadTailCPLoadBalancer.Config,
    "ptrr": context_parallel.PTRRFlexAttentionCPLoadBalancer.Config,
}
CONTEXTS, DEGREES = {}, [f"{kind}_parallel_degree" for kind in ("context", "tensor", "pipeline")]
NORMAL = torch.nn.init.normal_
TILT, GAIN = fz.param("num_heads", NORMAL, head_dim=0), fz.param(2, NORMAL)


@fz.mask
def titan_grouped(b, h, q, k, *, group, tokens):
    return (k <= q) & ((group[b, q] == group[b, k]) | (tokens[b, k] % 2 == 0) | (k < 2))


@fz.score
def titan_tilted(score, b, h, q, k, *, tilt=TILT, gain=GAIN):
    return score + tilt[h] * (q - k) / 16 + gain[k % 2] * (h + 1) / 16


PATTERN = [titan_grouped() & titan_tilted(), fz.sliding_window(24) & fz.sinks()]


def dense_pattern(layer, batch, weights, q, k, v, *, scale=None, **_):
    """`PATTERN`, pair by pair."""
    place, document = batch.positions, (batch.positions == 0).cumsum(0)
    distance, heads = place[:, None] - place, q.shape[1]
    visible = (document[:, None] == document) & (distance >= 0)
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5)
    if layer == 0:
        group = batch.model_kwargs["attention_data"]["group"]
        visible &= (group[:, None] == group) | (batch.input % 2 == 0) | (place < 2)
        scores = scores + weights["titan_tilted_tilt"][:, None, None] * distance / 16
        number = torch.arange(1, heads + 1)[:, None, None]
        scores = scores + weights["titan_tilted_gain"][place % 2] * number / 16
        shares = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    else:
        scores = scores.masked_fill(~(visible & (distance < 24)), -torch.inf)
        sink = weights["sinks_logits"][:, None, None].expand(-1, len(q), 1)
        shares = torch.cat([scores, sink], -1).softmax(-1)[..., :-1]
    return torch.einsum("hqk,khd->qhd", shares, v)


def on_one_model(family, weights, is_pattern):
    """The loss and gradients of the stock model, with its own flex attention or the dense one."""
    model = recipes.stock(family).model.build()
    model.init_states()
    own = {n: weights[n].clone().requires_grad_() for n in weights.keys() - model.state_dict()}
    model.load_state_dict({n: x for n, x in weights.items() if n not in own})
    batches = [recipes.microbatch(number, is_pattern) for number in range(4)]
    count, total = sum(batch.loss_token_counts for batch in batches), 0.0
    with (  # only unfused flex has a backward pass on a CPU
        mock.patch.object(FlexInnerAttention, "_compiled_flex_attn", flex.flex_attention),
        mock.patch.object(flex, "_validate_device"),
        mock.patch.object(stock_attention, "_compiled_create_block_mask", flex.create_block_mask),
    ):
        for batch in batches:
            for name, layer in model.layers.items() if is_pattern else ():
                core = [x for x in layer.modules() if isinstance(x, FlexInnerAttention)]
                mine = {n.split(".")[-1]: x for n, x in own.items() if n.split(".")[1] == name}
                core[0].forward = functools.partial(dense_pattern, int(name), batch, mine)
            masks = None if is_pattern else model._get_attention_metadata(batch.positions)
            logits = model(batch.input, batch.positions, masks)
            loss = F.cross_entropy(logits, batch.labels, reduction="sum") / count
            loss.backward()
            total += loss.item()
    return total, {n: x.grad for n, x in (dict(model.named_parameters()) | own).items()}


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().clone()


def gathered(trainer, pick):
    """Of all pipeline stages."""
    named = (item for part in trainer.engine.model_parts for item in part.named_parameters())
    stages = [None] * dist.get_world_size()
    dist.all_gather_object(stages, {name: whole(pick(x)) for name, x in named})
    return {name: x for stage in stages for name, x in stage.items()}


def step(trainer):
    with mock.patch.object(trainer.metrics_processor, "log") as log:
        trainer.train_step(trainer.microbatch_generator(trainer.dataloader))
    return log.call_args and log.call_args.args[1]


def built(recipe, folder=None):
    recipe.dump_folder = folder or tempfile.gettempdir()  # only checkpoints are written
    recipe.metrics.log_freq = 1
    # spmd_types remembers the first of equal meshes, and FSDP2 wants that very one.
    first = functools.partial(
        CONTEXTS.setdefault, tuple(getattr(recipe.parallelism, n) for n in DEGREES)
    )
    make = ParallelismContext.from_config
    with mock.patch.object(ParallelismContext, "from_config", lambda *a, **k: first(make(*a, **k))):
        trainer = recipe.build()
    for module in (x for part in trainer.engine.model_parts for x in part.modules()):
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it sums
    return trainer


def compared(family, attention, degrees, *options):
    """The errors of one step, and how often it planned and compiled."""
    is_pattern = attention == "pattern"
    recipe = recipes.stock(family, "varlen" if "varlen" in options else "flex", **degrees)
    recipe.dataloader.with_groups = is_pattern
    config = {"variant": PATTERN if is_pattern else attention}
    config |= next((option for option in options if isinstance(option, dict)), {})
    for name, balancer in BALANCERS.items():
        if name in options:
            recipe.parallelism.context_parallel_load_balancer = balancer()
    if "recompute" in options:
        recipe.activation_remat = FullActivationRematConfig()
    for _, linear, _, _ in recipe.model.traverse(Linear.Config) if "compile" in options else ():
        linear.inplace_wgrad_accum = False  # which torchtitan cannot compile
    recipe.debug.spmd_typechecking = "typecheck" in options
    plain_loader, recipe = recipe.dataloader, with_flex_attention(recipe, config)
    if "changed afterwards" in options:
        recipe.parallelism.context_parallel_load_balancer = BALANCERS["head-tail"]()
        recipe.dataloader = plain_loader
    trainer, compiler = built(recipe), CompileCounterWithBackend("aot_eager")
    for layer in trainer.engine.model_parts[0].layers.values() if "compile" in options else ():
        layer.compile(backend=compiler, fullgraph=True)
    weights = gathered(trainer, lambda x: x)
    with mock.patch.object(
        Microbatch, "_plan", autospec=True, side_effect=Microbatch._plan
    ) as plan:
        loss = step(trainer)
    grads = gathered(trainer, lambda x: x.grad)
    trainer.close()
    if dist.get_rank() < dist.get_world_size() - 1:  # the last stage has the loss
        return None
    wanted_loss, wanted = on_one_model(family, weights, is_pattern)
    assert grads.keys() == wanted.keys()
    return {
        "loss": abs(loss - wanted_loss),
        "grads": {n: float((x - wanted[n]).norm() / wanted[n].norm()) for n, x in grads.items()},
        "plans": plan.call_count,
        "graphs": compiler.frame_count,
    }


def resumed(folder):
    """Trains and validates under TP, then goes on from the checkpoint under CP, in bfloat16."""

    def trainer_for(**degrees):
        recipe = recipes.stock(**degrees)
        recipe.training.mixed_precision_param = "bfloat16"
        recipe.dataloader.with_groups = True
        recipe.checkpointer = CheckpointManager.Config(interval=1)
        recipe.validator = Validator.Config(steps=1, dataloader=recipe.dataloader)
        return built(with_flex_attention(recipe, PATTERN), folder)

    def learned(trainer):
        return {n: x for n, x in gathered(trainer, lambda x: x).items() if "inner_attention" in n}

    first = trainer_for(tensor_parallel_degree=2)
    found = {"initial": learned(first)}
    step(first)
    first.engine.save_checkpoint()
    found["saved"] = learned(first)
    second = trainer_for(context_parallel_degree=2)
    second.engine.load_checkpoint()
    found |= {"loaded": learned(second), "served": second.dataloader.state_dict()["served"]}
    found["validation"] = []
    for trainer in (first, second):
        with mock.patch.object(trainer.metrics_processor, "log_validation") as log:
            trainer.validator.validate(trainer.engine.model_parts, 1)
        found["validation"].append(log.call_args.kwargs["loss"])
        trainer.close()
    return found
