"""Context parallelism in plain torch: a small language model on a DeviceMesh, under FSDP2.

    torchrun --standalone --nproc-per-node 4 parallel/train_fsdp.py --context-parallel 2

It learns to continue counting sequences, packed as documents of random lengths.
"""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Annotated

import runs
import torch
import torch.distributed as dist
import typer
from einops import rearrange
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

import flexattn_zoo as fz
from flexattn_zoo.config import Config, load_config

VOCABULARY, WIDTH, HEADS, IGNORED = 64, 64, 4, -100
HELD_OUT_ROWS = 8
LAYERS = ["sliding_window(128) & alibi()", "causal() & alibi() & sinks()"]


class Block(nn.Module):
    def __init__(self, variant: fz.Variant) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.attention, self.output = fz.Attention(variant, HEADS), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, plan: fz.parallel.Plan, group: dist.ProcessGroup) -> Tensor:
        q, k, v = rearrange(self.qkv(x), "b t (n h d) -> n b h t d", n=3, h=HEADS)
        out = self.attention(q, k, v, plan, group=group)
        return x + self.output(rearrange(out, "b h t d -> b t (h d)"))


class Model(nn.Module):
    def __init__(self, layers: list[fz.Variant]) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block(variant) for variant in layers)

    def forward(self, tokens: Tensor, plan: fz.parallel.Plan, group: dist.ProcessGroup) -> Tensor:
        x = self.embed(tokens)
        for layer, block in enumerate(self.blocks):
            x = block(x, plan.select(layer), group)
        return self.head(x)


def packed_row(length: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, labels and boundaries. Each document counts up in a stride of its own."""
    generator = torch.Generator().manual_seed(seed)
    cuts = torch.randint(length, (4,), generator=generator).sort().values
    cu_seqlens = torch.cat([torch.tensor([0]), cuts, torch.tensor([length])])
    stride = torch.randint(1, 4, (5,), generator=generator).repeat_interleave(cu_seqlens.diff())
    tokens = stride.cumsum(0)
    return tokens[None] % VOCABULARY, (tokens + stride)[None] % VOCABULARY, cu_seqlens


def layers_of(attention: Config, length: int) -> list[fz.Variant]:
    """At least two, each within documents."""
    if attention != Config(attention.variants):
        raise ValueError("this program reads only a config's `variant`; remove its other keys")
    variants = map(attention.variant_for, range(max(len(attention.variants), 2)))
    layers = [v if v.reads_documents else fz.documents(v) for v in variants]
    for variant in layers:
        for name in variant.data_names() - {"document_ids"}:
            raise ValueError(f"{variant} reads the data {name!r}, and this program has none")
        if fz.plan(variant, length, heads=HEADS, cu_seqlens=[0, length]).sees_future:
            raise ValueError(f"{variant} lets tokens see their labels; join it with causal()")
    return layers


def train(
    context_parallel: int = 2,
    length: int = 2000,
    steps: int = 30,
    config: str | None = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    report: Path | None = None,
) -> None:
    """Train with CONTEXT_PARALLEL ranks to each sequence; the other ranks are data parallel.

    CONFIG is an expression or a config file. REPORT saves the run for `flexattn-zoo compare show`.
    """
    try:
        attention = load_config(config or [*LAYERS])
        layers = layers_of(attention, length)
        runs.prepare(report)
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
    world_size = int(os.environ["WORLD_SIZE"])
    if context_parallel < 1 or world_size % context_parallel:
        raise typer.BadParameter(f"--context-parallel must divide the {world_size} ranks")
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if has_gpus else "cpu"
    dist.init_process_group("nccl" if has_gpus else "gloo")
    shape = (world_size // context_parallel, context_parallel)
    mesh = dist.init_device_mesh(device, shape, mesh_dim_names=("dp", "cp"))
    torch.manual_seed(seed)
    model = Model(layers).to(device)
    # FSDP spans both dimensions, so it also sums each context-parallel rank's part of a gradient.
    everyone = dist.init_device_mesh(device, (world_size,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=everyone)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    def loss_of(row: int) -> tuple[Tensor, float]:
        """This rank's part of the loss, and the plan's imbalance."""
        tokens, labels, cu_seqlens = packed_row(length, row)
        plan = fz.parallel.plan(
            layers, length, context_parallel, heads=HEADS, cu_seqlens=cu_seqlens
        )
        rank = mesh.get_local_rank("cp")
        logits = model(plan.shard(tokens, rank, 1).to(device), plan, mesh.get_group("cp"))
        labels = plan.shard(labels, rank, 1, fill=IGNORED).to(device)
        # FSDP averages over ranks, and shards hold unequal numbers of real tokens.
        loss = nn.functional.cross_entropy(logits[0], labels[0], reduction="sum")
        return loss * context_parallel / length, plan.imbalance

    def mean(loss: Tensor) -> float:
        part = loss.detach() / world_size
        dist.all_reduce(part)
        return part.item()

    history = []
    for step in range(steps):
        start = time.perf_counter()
        # Rows from 0 up are for training, and no two seeds share one.
        loss, imbalance = loss_of((seed * steps + step) * shape[0] + mesh.get_local_rank("dp"))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        value = mean(loss)
        speed = shape[0] * length / (time.perf_counter() - start)
        history.append({"loss": value, "tokens_per_second": speed})
        if dist.get_rank() == 0:
            print(f"step {step + 1:3}  loss {value:.4f}  imbalance {imbalance:.2f}", flush=True)
    with torch.no_grad():
        held_out = sum(mean(loss_of(-1 - n)[0]) for n in range(HELD_OUT_ROWS)) / HELD_OUT_ROWS
    if dist.get_rank() == 0:
        settings = {"data": "counting", "row_length": length, "rows_a_step": shape[0]}
        settings |= {"steps": steps, "ranks": world_size}
        runs.finish(report, attention, seed, held_out, history, torch.device(device), settings)
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(train)
