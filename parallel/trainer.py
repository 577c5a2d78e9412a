"""A Megatron-Core GPT with its own DDP, optimizer and pipeline schedule, and our attention."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from corpus import VOCABULARY, Row
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor

from flexattn_zoo.config import Config
from flexattn_zoo.megatron import build_layer_spec, selector_loss, shard_batch


class Shape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    seq_len: int
    tp: int
    cp: int
    pp: int


class Trainer:
    def __init__(self, attention: Config, shape: Shape, device: torch.device, seed: int) -> None:
        self.shape, self.device, self.selects = shape, device, bool(attention.select)
        self.reads_tokens = any("tokens" in variant.data_names() for variant in attention.variants)
        parallel_state.initialize_model_parallel(shape.tp, shape.pp, context_parallel_size=shape.cp)
        torch.manual_seed(seed)
        tensor_parallel.model_parallel_cuda_manual_seed(seed)

        config = model_config(shape, bf16=device.type == "cuda")
        model = GPTModel(
            config,
            build_layer_spec(config, config=attention),  # the one line that swaps the attention
            vocab_size=VOCABULARY,
            max_sequence_length=shape.seq_len,
            position_embedding_type="rope",
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
        ).to(device)
        if config.bf16:
            model = Float16Module(config, model)
        ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        self.model = DistributedDataParallel(config, ddp, model)
        adam = OptimizerConfig(lr=0.0, bf16=config.bf16, params_dtype=config.params_dtype)
        self.optimizer = get_megatron_optimizer(adam, [self.model])

    def step(self, rows: Iterator[Row], micro_batches: int, lr: float) -> dict[str, float]:
        """One optimizer step, and its figures. Only the last stage has the loss."""
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        loss = self._mean_loss(rows, micro_batches, forward_only=False)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        _, grad_norm, _ = self.optimizer.step()
        figures = {"loss": loss, "grad_norm": grad_norm}
        if self.selects:
            figures["selector_loss"] = selector_loss()
        return {name: float(value) for name, value in figures.items()}

    @torch.no_grad()
    def evaluate(self, rows: Iterator[Row], count: int) -> float:
        """The mean loss of `count` rows, on the last stage."""
        self.model.eval()
        loss = self._mean_loss(rows, count, forward_only=True)
        self.model.train()
        return loss.item()

    def _mean_loss(self, rows: Iterator[Row], count: int, forward_only: bool) -> Tensor:
        losses = get_forward_backward_func()(
            forward_step_func=self.forward_step,
            data_iterator=rows,
            model=[self.model],
            num_microbatches=count,
            seq_length=self.shape.seq_len,
            micro_batch_size=1,
            forward_only=forward_only,
        )
        summed = sum((entry["loss"] for entry in losses), torch.zeros((), device=self.device))
        dist.all_reduce(summed, group=parallel_state.get_context_parallel_group())
        return summed / (count * self.shape.seq_len)

    def forward_step(self, rows: Iterator[Row], model: Any) -> tuple[Tensor, Callable[..., Any]]:
        row = next(rows)
        tokens = row.tokens.to(self.device)
        batch = shard_batch(
            model,
            tokens,
            labels=row.labels.to(self.device),
            cu_seqlens=row.cu_seqlens,
            data={"tokens": tokens} if self.reads_tokens else None,
        )
        return model(**batch.inputs), functools.partial(summed_loss, batch.loss_mask)


def summed_loss(loss_mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Ranks may hold unequal numbers of tokens, so Megatron divides by their total afterwards."""
    loss = (losses.float() * loss_mask).sum()
    return loss, loss_mask.sum().int(), {"loss": loss.detach().clone()}


def model_config(shape: Shape, bf16: bool) -> TransformerConfig:
    dtype = torch.bfloat16 if bf16 else torch.float32
    return TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        ffn_hidden_size=2 * shape.hidden,
        num_attention_heads=shape.heads,
        normalization="RMSNorm",
        activation_func=torch.nn.functional.silu,
        gated_linear_unit=True,
        add_bias_linear=False,
        attention_dropout=0.0,
        hidden_dropout=0.0,
        transformer_impl="local",
        use_cpu_initialization=True,  # the same weights for any TP size
        bf16=bf16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        tensor_model_parallel_size=shape.tp,
        context_parallel_size=shape.cp,
        pipeline_model_parallel_size=shape.pp,
        variable_seq_lengths=True,  # a layout may pad
        moe_token_dispatcher_type="alltoall",  # which Megatron allows only with this, even if dense
        calculate_per_token_loss=True,
        finalize_model_grads_func=finalize_model_grads,
    )
