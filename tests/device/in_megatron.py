"""Megatron models on the pretend GPU beside the CPU's, for launched processes."""

import dataclasses
import importlib
import sys
from unittest import mock

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo import backends
from flexattn_zoo.config import load_config
from flexattn_zoo.megatron import shard_batch
from flexattn_zoo.parallel import agreement
from tests.device.calls import CPU, Outcome
from tests.megatron import harness, runs
from tests.pretend_counts import counting, counting_inside
from tests.pretend_gpu import as_megatrons_gpu, real_triton_kernels
from tests.ranks import ROOT

TOKENS, HEAD_SIZE, LAYERS = 512, 16, 3


def _inputs(model, kind, seed, device):
    """A function that gives the model's keywords, from tensors that are where they belong."""
    tokens, bounds = harness.make_tokens(1, TOKENS, seed), [0, 40 + 160 * seed, 400, TOKENS]
    if kind.startswith("shard_batch"):
        tokens = tokens.to(device)
        bounds = torch.tensor(bounds, device=device if kind.endswith("on the device") else CPU)
        return lambda: shard_batch(model, tokens, cu_seqlens=bounds).inputs
    mine = runs.zigzag(bounds if kind == "packed" else [0, TOKENS])
    inputs = {"input_ids": tokens[:, mine].to(device), "position_ids": None, "attention_mask": None}
    if kind == "packed":
        there = torch.tensor(bounds, dtype=torch.int32, device=device)
        packed = dataclasses.replace(runs.packed(bounds), cu_seqlens_q=there, cu_seqlens_kv=there)
        inputs["packed_seq_params"] = packed
    return lambda: inputs


def _pass(model, inputs):
    model.zero_grad()
    logits = model(**inputs())
    logits.square().mean().backward()
    results = {"logits": logits.detach(), **{name: p.grad for name, p in model.named_parameters()}}
    return {name: x.cpu() for name, x in results.items()}


def gpt(attention, kind, layout, kv_heads):
    """A second microbatch. The first layer may plan, so the last is the warm one."""

    def make_model(backend):
        config = attention | {"backend": backend}
        return runs.ours(config, layout, num_layers=LAYERS, num_query_groups=kv_heads)

    with as_megatrons_gpu() as device:
        model = make_model("auto").to(device)
        _pass(model, _inputs(model, kind, 0, device))
        inputs = _inputs(model, kind, 1, device)
        keys = TOKENS // layout.get("cp", 1) * max(kv_heads // layout.get("tp", 1), 1) * HEAD_SIZE
        with counting() as whole, counting_inside(runs.cores(model)[-1:], keys) as counts:
            got = _pass(model, inputs)
    model = make_model("tiled")
    return Outcome(got, _pass(model, _inputs(model, kind, 1, CPU)), counts, whole.in_package())


def gates_on_the_device():
    """Ranks compare on the device, as under NCCL. Gives a warm pass's counts, then an error."""

    def summed(score, b, h, q, k, *, gate):
        rounding = 1 + 1e-7 * torch.full_like(gate, torch.distributed.get_rank())
        return score + (gate.cumsum(1) * rounding)[b, k]  # as a GPU's cumsum differs between runs

    def run(gate):
        return _pass(model, lambda: shard_batch(model, tokens, data={"gate": gate}).inputs)

    with as_megatrons_gpu() as device, mock.patch.object(agreement, "_device", lambda _: device):
        pattern = [fz.causal(), fz.causal() & fz.score(summed)(), fz.sliding_window(9)]
        model = runs.ours(pattern, {"cp": 2}, num_layers=LAYERS).to(device)
        tokens, gates = harness.make_tokens(1, 64).to(device), torch.linspace(-1, 0, 64)[None]
        first, second = gates.to(device), (gates / 2).to(device)
        run(first)
        with counting() as counts:
            run(second)
        gates[0, 5] += 1e-3 * torch.distributed.get_rank()
        with pytest.raises(RuntimeError) as raised:
            run(gates.to(device))
    return counts.in_package(), str(raised.value)


def training(steps):
    """What `make run` trains, but smaller, through the real Triton kernels. Run it last.

    The counts are of every attention layer, in all steps but the first.
    """
    with mock.patch.object(sys, "path", [str(ROOT / "parallel"), *sys.path]):
        corpus, trainer = map(importlib.import_module, ("corpus", "trainer"))
    attention, texts = load_config(ROOT / "variants" / "window_alibi.yaml"), corpus.read_texts(None)
    shape = trainer.Shape(layers=2, hidden=32, heads=2, seq_len=TOKENS, tp=1, cp=2, pp=1)

    def train(device):
        harness.set_up(cp=shape.cp)
        with mock.patch.object(trainer.parallel_state, "initialize_model_parallel"):
            run = trainer.Trainer(attention, shape, device, seed=0)
        rows = corpus.packed_rows(texts, TOKENS, seed=0)
        history = [run.step(rows, 1, lr=0.02)]
        with counting() as whole, counting_inside(runs.cores(run.model.module)) as counts:
            history += [run.step(rows, 1, lr=0.02) for _ in range(steps - 1)]
        figures = {name: torch.tensor([step[name] for step in history]) for name in history[0]}
        return figures, counts, whole.in_package()

    expected, *_ = train(CPU)
    with as_megatrons_gpu() as device, real_triton_kernels() as kernels:
        got, counts, whole = train(device)
    assert backends.last_used() == "flex"
    templates = [name for name in kernels if name.startswith("triton_tem")]
    assert {"backward" in name for name in templates} == {False, True}, kernels
    return Outcome(got, expected, counts, whole)
