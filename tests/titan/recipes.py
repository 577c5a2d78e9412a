"""Tiny recipes for torchtitan's own trainer, on a CPU. Import it before torchtitan."""

import types

import torch
from torchtitan.tools import utils

# torchtitan takes CUDA where there is no accelerator, and asks its device about memory.
utils.device_type = "cpu"
utils.device_module = types.SimpleNamespace(
    **dict.fromkeys(
        ["set_device", "reset_peak_memory_stats", "empty_cache", "synchronize"], lambda *_: None
    ),
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_name=lambda _: "cpu",
    get_device_properties=lambda _: types.SimpleNamespace(total_memory=2**30),
    memory_stats=lambda _: {},
)

# ruff: noqa: E402
import itertools
from dataclasses import dataclass

from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, Optim, OptimizersContainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models import deepseek_v3, gpt_oss, llama3
from torchtitan.trainer import Trainer

TOKENS, VOCABULARY, WINDOW = 128, 2048, 20
LENGTHS = [[50, 1, 77], [128], [9, 90, 20], [64, 64]]  # the third leaves room for padding
FAMILIES = {"llama3": llama3, "gpt_oss": gpt_oss, "deepseek_v3": deepseek_v3}


def microbatch(number, with_groups=False):
    """Packed by torchtitan's own collator."""
    draw = torch.Generator().manual_seed(number)
    texts = [torch.randint(VOCABULARY, (n + 1,), generator=draw) for n in LENGTHS[number % 4]]
    context = DatasetBuildContext(
        tokenizer=None,
        max_context_length=TOKENS,
        num_tokens_per_microbatch=TOKENS,
        read_options=None,
    )
    rows = [TextSequence(input_ids=x[:-1].numpy(), labels=x[1:].numpy()) for x in texts]
    batch = TextCollator.Config().build(context=context)(rows)
    if with_groups:
        batch.model_kwargs["attention_data"] = {
            "group": torch.randint(3, (TOKENS,), generator=draw)
        }
    return batch


class Loader(BaseDataLoader):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        with_groups: bool = False
        repeat: bool = True

    def __init__(self, config, *, dp_world_size, dp_rank, **_):
        self.config, self.ranks, self.rank, self.served = config, dp_world_size, dp_rank, 0

    def __iter__(self):
        for self.served in itertools.count(self.served + 1):  # noqa: B020
            yield microbatch((self.served - 1) * self.ranks + self.rank, self.config.with_groups)

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state_dict):
        self.served = state_dict["served"]


class NoTokenizer(BaseTokenizer):
    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    encode = decode = get_vocab_size = None

    def __init__(self, config, tokenizer_path):
        super().__init__()


def stock(family="llama3", attn_backend="flex", **degrees):
    """Two layers of a family's debug model. A step takes four microbatches."""
    parallelism = ParallelismConfig()
    model = FAMILIES[family].build_model_config(
        "debugmodel", parallelism=parallelism, seq_len=TOKENS, attn_backend=attn_backend
    )
    model.layers, model.local_compile_regions = model.layers[:2], []
    if family == "gpt_oss":  # its own window would span every document
        window = WINDOW if attn_backend == "flex" else (WINDOW - 1, 0)
        model.layers[0].attention.inner_attention.window_size = window
    if family != "llama3":  # experts need a GPU
        dense = stock().model.layers[0]
        model.layers = [
            type(dense)(
                attention=layer.attention,
                attention_norm=layer.attention_norm,
                feed_forward=dense.feed_forward,
                ffn_norm=layer.ffn_norm,
            )
            for layer in model.layers
        ]
    recipe = Trainer.Config(
        model=model,
        loss=CrossEntropyLoss.Config(global_vocab_size=VOCABULARY),
        hf_assets_path=None,
        tokenizer=NoTokenizer.Config(),
        dataloader=Loader.Config(),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)]),
            max_norm=1e9,
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            num_tokens_per_train_step=4 * TOKENS,
            max_context_length=TOKENS,
            mixed_precision_param="float32",
            disable_cuda_graphs=True,
            steps=2,
        ),
        debug=DebugConfig(seed=0),
    )
    for name, value in degrees.items():
        setattr(recipe.parallelism, name, value)
    return recipe
