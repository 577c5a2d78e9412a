"""Context parallelism in plain torch: a small language model on a DeviceMesh, under FSDP2.

    torchrun --standalone --nproc-per-node 4 parallel/train_fsdp.py --context-parallel 2

It learns to continue counting sequences, packed as documents of random lengths.
"""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
import typer
from einops import rearrange
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

import flexattn_zoo as fz

VOCABULARY, WIDTH, HEADS, IGNORED = 64, 64, 4, -100
LAYERS = [
    fz.documents(fz.sliding_window(128) & fz.alibi()),
    fz.documents(fz.causal() & fz.alibi() & fz.sinks()),
]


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
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.blocks = nn.ModuleList(Block(variant) for variant in LAYERS)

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


def train(context_parallel: int = 2, length: int = 2000, steps: int = 30) -> None:
    """Train with CONTEXT_PARALLEL ranks to each sequence; the other ranks are data parallel."""
    world_size = int(os.environ["WORLD_SIZE"])
    if context_parallel < 1 or world_size % context_parallel:
        raise typer.BadParameter(f"--context-parallel must divide the {world_size} ranks")
    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if has_gpus else "cpu"
    dist.init_process_group("nccl" if has_gpus else "gloo")
    shape = (world_size // context_parallel, context_parallel)
    mesh = dist.init_device_mesh(device, shape, mesh_dim_names=("dp", "cp"))
    torch.manual_seed(0)
    model = Model().to(device)
    # FSDP spans both dimensions, so it also sums each context-parallel rank's part of a gradient.
    everyone = dist.init_device_mesh(device, (world_size,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=everyone)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    for step in range(steps):
        tokens, labels, cu_seqlens = packed_row(length, step * shape[0] + mesh.get_local_rank("dp"))
        plan = fz.parallel.plan(LAYERS, length, context_parallel, cu_seqlens=cu_seqlens)
        rank = mesh.get_local_rank("cp")
        logits = model(plan.shard(tokens, rank, 1).to(device), plan, mesh.get_group("cp"))
        labels = plan.shard(labels, rank, 1, fill=IGNORED).to(device)
        # FSDP averages over ranks, and shards hold unequal numbers of real tokens.
        loss = nn.functional.cross_entropy(logits[0], labels[0], reduction="sum")
        loss = loss * context_parallel / length
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        mean = loss.detach() / world_size
        dist.all_reduce(mean)
        if dist.get_rank() == 0:
            print(f"step {step + 1:3}  loss {mean:.4f}  imbalance {plan.imbalance:.2f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    typer.run(train)
