"""The wrappers around Megatron-LM's training loop."""

import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.training import checkpointing, get_args, print_rank_0, training

from flexattn_zoo.config import Config
from flexattn_zoo.megatron import losses, record

from .feed import SPLITTERS, Feed
from .planner import Documents
from .throughput import Throughput


class Loop:
    def __init__(self) -> None:
        self.configs: list[Config] = []  # several, if parts of the model have their own
        self.feed: Feed | None = None  # where every rank reads the batches
        self.throughput = Throughput()

    @property
    def variants(self) -> list[str]:
        return [text for config in self.configs for text in record.described(config)]

    def build_iterators(self, stock: Callable[..., Any], *given: Any, **options: Any) -> Any:
        """Runs after a checkpoint is loaded, and before one is saved."""
        if not self.configs:
            return stock(*given, **options)
        args, create = get_args(), BlendedMegatronDatasetBuilder.__init__
        setattr(args, record.KEY, self.variants)

        def create_builder(builder: Any, *given: Any, **options: Any) -> None:
            create(builder, *given, **options)
            self._adjust(builder, args)

        with mock.patch.object(BlendedMegatronDatasetBuilder, "__init__", create_builder):
            iterators = stock(*given, **options)
        if self.feed is None:
            _refuse_lost_documents(args)
        return iterators

    def _adjust(self, builder: Any, args: Any) -> None:
        """Drop the dense mask, and have every rank read the batches if attention needs them."""
        data, script = builder.config, vars(sys.modules["__main__"])
        is_stock = builder.cls.__getitem__ is GPTDataset.__getitem__  # so its mask is known
        is_own = getattr(data, "create_attention_mask", True) and not is_stock
        can_feed = SPLITTERS[0] in script and "shard_batch" not in script and not _is_dynamic(args)
        if not is_own and can_feed and any(_needs_batches(config, args) for config in self.configs):
            builder.is_built_on_rank = lambda: True
            if self.feed is None:
                self.feed = Feed(self.configs[0], _documents(self.configs, args, data), script)
        if is_stock and (self.feed or not args.reset_attention_mask):
            args.create_attention_mask_in_dataloader = data.create_attention_mask = False

    def get_schedule(self, stock: Callable[..., Any], *given: Any, **options: Any) -> Any:
        return functools.partial(self._run_schedule, stock(*given, **options))

    def _run_schedule(self, schedule: Callable[..., Any], **options: Any) -> Any:
        if self.feed is not None:
            options |= self.feed.schedule_options(_is_packed(get_args()), **options)
        if not self.configs or options.get("forward_only"):
            return schedule(**options)
        with self.throughput.counting(options["model"], get_args()):
            return schedule(**options)

    def skip_step(self, stock: Callable[..., Any], iterator: Any) -> None:
        """Megatron advances only the first tensor-parallel rank's data."""
        stock(iterator)
        if self.feed and parallel_state.get_tensor_model_parallel_rank():
            for _ in range(get_num_microbatches()):
                next(iterator)

    def log(self, stock: Callable[..., Any], loss_dict: Any, *given: Any, **options: Any) -> Any:
        if any(config.select for config in self.configs):
            loss_dict = {**loss_dict, "selector loss": losses.selector_loss()}
        return stock(loss_dict, *given, **options)

    def check_checkpoint(self, stock: Callable[..., Any], saved: Any, **options: Any) -> None:
        stock(saved, **options)
        variants = getattr(saved, record.KEY, None)
        if variants or not getattr(saved, "spec", None):  # a spec may have been an unrecorded one
            record.compare(variants, self.variants)


@functools.cache
def attached() -> Loop:
    loop = Loop()
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (training, "build_train_valid_test_data_iterators", loop.build_iterators),
        (training, "get_forward_backward_func", loop.get_schedule),
        (training, "dummy_train_step", loop.skip_step),
        (training, "num_floating_point_operations", loop.throughput.flops),
        (training, "training_log", loop.log),
        (checkpointing, "check_checkpoint_args", loop.check_checkpoint),
    ]
    for module, name, wrapper in wrappers:
        setattr(module, name, functools.partial(wrapper, getattr(module, name)))
    return loop


def _masks_between_documents(args: Any) -> bool:
    return getattr(args, "dataloader_inter_document_masking", False)


def _is_packed(args: Any) -> bool:
    return args.sft or _masks_between_documents(args)


def _is_dynamic(args: Any) -> bool:
    """Megatron then schedules the samples itself, over groups of its own choice."""
    names = "hybrid_context_parallel", "dynamic_context_parallel", "sequence_packing_scheduler"
    return any(getattr(args, name, None) for name in names)


def _needs_batches(config: Config, args: Any) -> bool:
    reads_data = any(variant.data_names() for variant in config.variants)
    has_layout = args.context_parallel_size > 1 and config.layout is not None
    return reads_data or has_layout or args.reset_attention_mask or _is_packed(args)


def _documents(configs: list[Config], args: Any, data: Any) -> Documents:
    """How to find them in a batch that brings no boundaries."""
    is_read = any(variant.reads_documents for config in configs for variant in config.variants)
    if _is_packed(args) or not (is_read or args.reset_attention_mask):
        return Documents(None, is_padded=args.sft)
    eod = data.tokenizer.eod
    if data.allow_ambiguous_pad_tokens and eod and eod == getattr(data.tokenizer, "pad", None):
        raise ValueError(
            "Under --allow-ambiguous-pad-tokens, Megatron erases this tokenizer's end-of-document "
            "tokens, so attention cannot find the documents. Drop that flag."
        )
    print_rank_0(f"> flexattn_zoo: each document ends with token {eod}")
    return Documents(eod, in_every_layer=args.reset_attention_mask)


def _refuse_lost_documents(args: Any) -> None:
    """For a script whose batches reach attention only as Megatron passes them."""
    way_out = (
        "Build the datasets and split the batches as pretrain_gpt.py does, or turn the flag off "
        "and pass the documents to flexattn_zoo.megatron.shard_batch."
    )
    if "shard_batch" in vars(sys.modules["__main__"]):
        return
    if args.reset_attention_mask and (
        args.pipeline_model_parallel_size * (args.virtual_pipeline_model_parallel_size or 1) > 2
        or not args.create_attention_mask_in_dataloader
    ):
        raise ValueError(
            "--reset-attention-mask would not reach every layer: Megatron gives its dense mask to "
            f"the first and last stage only, and only if the loader creates it. {way_out}"
        )
    if _masks_between_documents(args) and args.context_parallel_size > 1 and not _is_dynamic(args):
        raise ValueError(
            "Under context parallelism, --dataloader-inter-document-masking splits whole rows but "
            f"describes them as split by document. {way_out}"
        )
