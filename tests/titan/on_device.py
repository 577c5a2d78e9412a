"""A microbatch's way from the loader through the layers' attentions, on the pretend GPU."""

from tests.titan import recipes, runs  # isort: skip

from unittest import mock

import torch
from torchtitan.tools import utils

from flexattn_zoo.titan import with_flex_attention
from tests.pretend_counts import counting
from tests.pretend_gpu import install


def waits():
    """Those of the second microbatch under CP; then with a loader that does not plan."""
    stock = recipes.stock(context_parallel_degree=2)
    pattern = ["sliding_window(24) & sinks()", "causal() & alibi()"]
    recipe = with_flex_attention(stock, {"variant": pattern, "layout": "balanced"})
    engine = runs.built(recipe).engine
    device, context, (model,) = install(), engine.parallelism_context, engine.model_parts
    cores = [layer.attention.inner_attention.build() for layer in recipe.model.layers]
    for core in cores:
        core.init_states()
        core.to(device)
    q = torch.randn(recipes.TOKENS // 2, 16, 16).to(device).requires_grad_()

    def count(microbatches):
        with counting() as counts, context.activate_spmd():
            *_, given, _ = model.preprocess_inputs(
                next(microbatches).to_input_dict(device, non_blocking=True),
                parallelism_context=context,
                parallelism=recipe.parallelism,
            )
            for core in cores:
                metadata = given["attention_metadata"][type(core)]
                core(q, q, q, attention_metadata=metadata).sum().backward()
        return counts.in_package().waits

    planning, plain = (
        iter(x.dataloader.build(dp_world_size=1, dp_rank=0)) for x in (recipe, stock)
    )
    with mock.patch.object(utils, "device_type", device.type):
        return [count(microbatches) for microbatches in (planning, planning, plain)][1:]
