"""Train a Megatron-Core GPT on text files, with its attention chosen by a config file.

    torchrun --nproc-per-node 2 parallel/train_megatron.py --config variants/window_alibi.yaml

The ranks that --tp and --pp leave over share each sequence (context parallelism). It runs on GPUs
where every rank has one, and on CPU otherwise.
"""

import math
import os
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import corpus
import runs
import torch
import torch.distributed as dist
import typer
from rich.console import Console
from rich.progress import Progress

from flexattn_zoo import backends
from flexattn_zoo.config import load_config
from flexattn_zoo.megatron import on_cpu

DEFAULT_CONFIG = Path(__file__).parent.parent / "variants" / "window_alibi.yaml"


def option(help: str, **limits: Any) -> Any:
    return typer.Option(help=help, **limits)


def main(
    config: Annotated[str, option("A config file, or an expression.")] = str(DEFAULT_CONFIG),
    data: Annotated[
        Path | None,
        option("A folder of text files; by default Python's own.", exists=True, file_okay=False),
    ] = None,
    steps: Annotated[int, option("Optimizer steps.", min=1)] = 100,
    seq_len: Annotated[int, option("Tokens in a packed row.", min=2)] = 4096,
    micro_batches: Annotated[int, option("Rows in a step.", min=1)] = 1,
    layers: Annotated[int, option("Transformer layers.", min=1)] = 2,
    hidden: Annotated[int, option("Hidden size.", min=1)] = 128,
    heads: Annotated[int, option("Attention heads.", min=1)] = 4,
    tp: Annotated[int, option("Tensor-parallel ranks.", min=1)] = 1,
    pp: Annotated[int, option("Pipeline stages.", min=1)] = 1,
    lr: Annotated[float, option("Peak learning rate.", min=0)] = 6e-3,
    seed: Annotated[int, option("Seeds the weights and the data's order.")] = 0,
    held_out_rows: Annotated[int, option("Rows of unseen text to score at the end.", min=1)] = 16,
    report: Annotated[Path | None, option("Save the run for `flexattn-zoo compare show`.")] = None,
) -> None:
    """Train a small GPT on packed documents, under tensor, pipeline and context parallelism."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    try:
        attention, texts = load_config(config), corpus.read_texts(data)
        texts, held_out = corpus.split(texts)
        runs.prepare(report)
        for whole, part, what in (
            (world_size, tp * pp, "the number of ranks by --tp x --pp"),
            (hidden, 2 * heads, "--hidden by twice --heads"),
            (heads, tp, "--heads by --tp"),
            (layers, pp, "--layers by --pp"),
        ):
            if whole % part:
                raise ValueError(f"cannot divide {what}: {whole} by {part}")
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from None

    with ExitStack() as stack:
        device = start_ranks(stack)
        import trainer  # imports Megatron, which on CPU has to wait for on_cpu()

        cp = world_size // (tp * pp)
        shape = trainer.Shape(layers, hidden, heads, seq_len, tp, cp, pp)
        run = trainer.Trainer(attention, shape, device, seed)
        # The last rank is on the last pipeline stage, which has the loss.
        console = Console(
            quiet=dist.get_rank() != world_size - 1, markup=False, highlight=False, soft_wrap=True
        )
        console.print(f"attention: {', '.join(map(str, attention.variants))}")
        if attention.select:
            console.print(f"select:    {', '.join(str(x or 'none') for x in attention.select)}")
        console.print(f"model:     {layers} layers of {hidden}, {heads} heads, on {device.type}")
        console.print(f"ranks:     TP {tp} x CP {cp} x PP {pp}")
        console.print(f"data:      {len(texts)} files, packed into rows of {seq_len} bytes")
        rows = corpus.packed_rows(texts, seq_len, seed)
        history = train(run, rows, steps, micro_batches, lr, console)
        loss = run.evaluate(corpus.packed_rows(held_out, seq_len, seed=0), held_out_rows)
        if not console.quiet:
            settings = {"layers": layers, "hidden_size": hidden, "heads": heads, "steps": steps}
            settings |= {"row_length": seq_len, "rows_a_step": micro_batches, "ranks": world_size}
            settings |= {"tensor_ranks": tp, "stages": pp, "held_out_rows": held_out_rows}
            about = {"data": corpus.fingerprint(held_out), "learning_rate": lr} | settings
            runs.finish(report, attention, seed, loss, history, device, about)
        dist.barrier()


def start_ranks(stack: ExitStack) -> torch.device:
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron's advice under TP
    warnings.filterwarnings("ignore", "full scope is deprecated")  # of Megatron's own default
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device, backend = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))), "nccl"
        torch.cuda.set_device(device)
    else:
        device, backend = torch.device("cpu"), "gloo"
        stack.enter_context(on_cpu())
    if "RANK" in os.environ:
        dist.init_process_group(backend)
    else:  # started by plain `python`
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    stack.callback(dist.destroy_process_group)
    return device


def train(
    run: Any,
    rows: Iterator[corpus.Row],
    steps: int,
    micro_batches: int,
    lr: float,
    console: Console,
) -> list[dict[str, float]]:
    history = []
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        for step in progress.track(range(1, steps + 1), description="training"):
            start = time.perf_counter()
            figures = run.step(rows, micro_batches, lr * schedule(step, steps))
            speed = micro_batches * run.shape.seq_len / (time.perf_counter() - start)
            history.append(figures | {"tokens_per_second": speed})
            if step in (1, steps) or step % max(steps // 15, 1) == 0:
                losses = f"loss {figures['loss']:6.3f}"
                if "selector_loss" in figures:
                    losses += f"  selector loss {figures['selector_loss']:.2e}"
                console.print(
                    f"step {step:>4}/{steps}  {losses}  {speed:9,.0f} tokens/s  "
                    f"backend {backends.last_used()}"
                )
    last = [entry["loss"] for entry in history[-max(steps // 15, 1) :]]
    console.print(f"loss {history[0]['loss']:.3f} -> {sum(last) / len(last):.3f} nats a byte")
    return history


def schedule(step: int, steps: int) -> float:
    """Linear warm-up, then a cosine down to a tenth."""
    return min(step / max(steps // 15, 1), 0.55 + 0.45 * math.cos(math.pi * step / steps))


if __name__ == "__main__":
    typer.run(main)
