"""Attention calls on the pretend GPU beside the CPU's, for launched processes."""

import functools
import importlib
import os
import tempfile
from typing import Any, NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import flexattn_zoo as fz
from flexattn_zoo.backends.lists import launching
from flexattn_zoo.parallel import agreement
from flexattn_zoo.runtime import trial
from flexattn_zoo.variants.catalog.examples import example, sample
from tests.oracle import make_qkv
from tests.pretend_counts import Counts, counting
from tests.pretend_gpu import install
from tests.pretend_kernels import preferring
from tests.sparse.cases import METHODS
from tests.variants.examples import trained

TOKENS, HEADS = 160, 4
CPU = torch.device("cpu")


class Outcome(NamedTuple):
    got: Any
    expected: Any
    counts: Counts
    microbatch: Counts | None = None  # in a model: the package's part of a whole pass

    def assert_same_values(self):
        """Up to rounding, relative to each tensor's largest entry."""
        assert self.got.keys() == self.expected.keys()
        share = 3e-2 if any(x.dtype == torch.bfloat16 for x in self.got.values()) else 1e-4
        for name, expected in self.expected.items():
            allowed = share * max(expected.abs().max().item(), 0.01)
            torch.testing.assert_close(
                {name: self.got[name]}, {name: expected}, rtol=0, atol=allowed
            )


def draw(seed, tokens=TOKENS, dtype=torch.float32, **more):
    """Q, K, V, the output's gradient and `more`, on the host."""
    q, k, v = make_qkv(tokens, heads=HEADS, kv_heads=2, dtype=dtype, seed=seed)
    grad_out = torch.randn(q.shape, generator=torch.Generator().manual_seed(seed + 100)).to(dtype)
    return {"q": q, "k": k, "v": v, "grad_out": grad_out, **more}


def both_passes(attend, tensors, device):
    """`attend(**tensors)` and every gradient, back on the host, and what they cost."""
    tensors = {name: x.detach().to(device) for name, x in tensors.items()}
    grad_out = tensors.pop("grad_out")
    leaves = {name: x.requires_grad_() for name, x in tensors.items() if x.is_floating_point()}
    leaves |= dict(attend.named_parameters()) if isinstance(attend, torch.nn.Module) else {}
    with counting(large=tensors["k"].numel()) as counts:
        out = attend(**tensors)
        grads = torch.autograd.grad(out, list(leaves.values()), grad_out)
    results = {"out": out, **dict(zip(leaves, grads, strict=True))}
    assert all(x.device == device for x in results.values())
    return {name: x.detach().cpu() for name, x in results.items()}, counts


def compared(make, inputs=draw, backend="auto"):
    """A warm call of `make(device, backend)`. The cold one had other tensors, none to be reused."""
    device = install()
    attend = make(device, backend)
    both_passes(attend, inputs(0), device)
    got, counts = both_passes(attend, inputs(1), device)
    return Outcome(got, both_passes(make(CPU, "reference"), inputs(1), CPU)[0], counts)


def moved_parameters(variant, seed=0):
    return {key: x.float() + seed / 8 for key, x in trained(variant, HEADS).items()}


def catalog_entry(name):
    variant, data = example(name, TOKENS, heads=HEADS)

    def make(device, backend):
        there = {key: x.to(device) for key, x in data.items()}
        plan = fz.plan(variant, TOKENS, heads=HEADS, data=there, device=device)
        return lambda q, k, v, **params: fz.attention(q, k, v, plan, params=params, backend=backend)

    return compared(make, lambda seed: draw(seed, **moved_parameters(variant, seed)), "flex")


def call(text, planned=True, options=None, dtype=torch.float32):
    """Whatever data the variant reads is given at the call."""
    variant = fz.parse(text)
    names = variant.data_names() - {"document_ids"}

    def inputs(seed):
        data = {name: sample(name, TOKENS, heads=HEADS, seed=seed) for name in names}
        return draw(seed, dtype=dtype, **data, **moved_parameters(variant, seed))

    def make(device, backend):
        # Planned on the host, as in a data loader's worker.
        what = fz.plan(variant, TOKENS, heads=HEADS) if planned else text

        def attend(q, k, v, **data):
            torch.manual_seed(0)  # dropout's seed comes from the host's generator
            params = {key: data.pop(key) for key in variant.params()}
            given = {"data": data, "params": params, "backend": backend, **(options or {})}
            return fz.attention(q, k, v, what, **given)

        return attend

    return compared(make, inputs)


def torchs_kernel(kernel, text):
    with preferring(kernel):
        return call(text, dtype=torch.bfloat16)


class Layer(torch.nn.Module):
    def __init__(self, variant, planned, device, backend):
        super().__init__()
        self.attention = fz.Attention(variant, HEADS, backend=backend)
        self.attention.load_state_dict(moved_parameters(variant))
        self.plan = fz.plan(variant, TOKENS, heads=HEADS, device=device) if planned else None
        self.to(device)

    def forward(self, q, k, v):
        return self.attention(q, k, v, self.plan)


def module(text, planned):
    """An optimizer changes the parameters in place between the calls."""
    variant, device = fz.parse(text), install()
    layer, on_cpu = (
        Layer(variant, planned, device, "auto"),
        Layer(variant, planned, CPU, "reference"),
    )
    both_passes(layer, draw(0), device)
    for each in (layer, on_cpu):
        each.attention.load_state_dict(moved_parameters(variant, 1))
    got, counts = both_passes(layer, draw(1), device)
    return Outcome(got, both_passes(on_cpu, draw(1), CPU)[0], counts)


def new_microbatch(text, bounds_on_device=False, planned_for_device=True):
    """Planning, and three layers' passes, once the kernels have seen other boundaries."""
    device = install()

    def layers(bounds, device, backend="auto"):
        bounds = torch.tensor(bounds, dtype=torch.int32, device=device if bounds_on_device else CPU)
        given = {"cu_seqlens": bounds, "device": device if planned_for_device else CPU}

        def attend(q, k, v):
            plan = fz.plan(text, TOKENS, heads=HEADS, **given)
            for _ in range(3):
                q = fz.attention(q, k, v, plan, backend=backend)
            return q

        return attend

    both_passes(layers([0, 30, TOKENS], device), draw(0), device)
    bounds = [0, 70, 75, 140, TOKENS]
    got, counts = both_passes(layers(bounds, device), draw(1), device)
    return Outcome(got, both_passes(layers(bounds, CPU, "reference"), draw(1), CPU)[0], counts)


def bounds_without_a_plan():
    """One wait a pass, though two passes share a buffer whose refill no version counter sees."""
    device, text, every = install(), "documents(causal())", ([0, 30, TOKENS], [0, 99, TOKENS])

    def two_passes(backend, refills, q, k, v):
        buffer, outs = torch.empty_like(refills[0]), []
        for bounds in refills:
            buffer.data.copy_(bounds)
            outs.append(q)
            for _ in range(3):
                outs[-1] = fz.attention(
                    2 * outs[-1], k, v, text, cu_seqlens=buffer, backend=backend
                )
        return sum(outs)

    (got, counts), (expected, _) = (
        both_passes(functools.partial(two_passes, name, torch.tensor(every).to(at)), draw(0), at)
        for name, at in (("auto", device), ("reference", CPU))
    )
    Outcome(got, expected, counts).assert_same_values()
    counts.assert_at_most(waits=2, uploads=2)


def learned_selection(name):
    """A warm step of a sparse method, with other choices than the cold one's.

    Its few queries end the keys, since each costs the interpreter a program.
    """
    device, method, queries = install(), METHODS[name], 3

    def step(seed, device, backend):
        tensors = method.inputs(1, 100, torch.float32)
        tensors = [x.detach().roll(seed, -1).roll(seed, -2) for x in tensors]
        leaves = [
            (x[..., -queries:, :] if n in method.of_queries else x).to(device).requires_grad_()
            for n, x in enumerate(tensors)
        ]
        with counting(large=leaves[1].numel()) as counts:
            out, loss = method.ours(*leaves, q_offset="end", backend=backend)
            grads = torch.autograd.grad(out.square().sum() + loss, leaves)
        return {str(n): x.detach().cpu() for n, x in enumerate((out, loss, *grads))}, counts

    step(0, device, "auto")
    got, counts = step(1, device, "auto")
    assert {"score", "pick"} <= {place.split()[0] for place in counts.launches}
    return Outcome(got, step(1, CPU, "reference")[0], counts)


def sharded_selection(name, tokens):
    """A rank's warm step. Its shard ends in padding, and it needs only some of the keys."""
    device, rank, method = install(), dist.get_rank(), METHODS[name]
    plan = fz.parallel.plan("documents()", tokens, 2, cu_seqlens=[0, 2, tokens], device=device)

    def step(device, backend):
        tensors = method.inputs(1, tokens, torch.float32)
        leaves = [plan.shard(x.detach(), rank, x.ndim - 2).to(device) for x in tensors]
        with counting() as counts:
            leaves = [x.requires_grad_() for x in leaves]
            out, loss = method.ours(*leaves, plan=plan, backend=backend, check_ranks=False)
            grads = torch.autograd.grad(out.square().sum() + loss, leaves)
        return {str(n): x.detach().cpu() for n, x in enumerate((out, loss, *grads))}, counts

    step(device, "auto")
    got, counts = step(device, "auto")
    return Outcome(got, step(CPU, "tiled")[0], counts)


def a_wrong_kernel_fails_its_trial():
    """Each kernel of `lists` in turn gets a wrong argument, as if it had been miscompiled."""
    device, run = install(), launching.run
    q, k, v = (x.to(device) for x in make_qkv(2, 9, heads=1, dim=8, dtype=torch.float32))

    def step():
        chosen = fz.sparse.top_k(q, k, fz.full(), 3)
        return fz.sparse.attention(q, k, v, chosen, fz.full()), chosen.scores

    for broken, argument in (("pick", "q_len"), ("backward", "scale")):

        def wrong(kernel, grid, values, options, broken=broken, argument=argument):
            if kernel.__name__ == broken:
                values[kernel.arg_names.index(argument)] -= 1
            run(kernel, grid, values, options)

        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(os.environ, XDG_CACHE_HOME=folder),
            mock.patch.dict(trial._verdicts, clear=True),
            mock.patch.object(launching, "run", wrong),
            pytest.warns(UserWarning, match="'lists' is left out"),
            pytest.raises(ValueError, match=r"in a trial on this GPU, it(s dq| chose)"),
        ):
            step()


def sharded(text, layout, exchange, options=None, fresh=False):
    """A rank's warm call; with `fresh`, its first on a new microbatch, planning included."""
    variant, device, rank, tokens = fz.parse(text), install(), dist.get_rank(), 500
    ranks, options = dist.get_world_size(), options or {}
    earlier, bounds = (
        [0, cut, 390, tokens] if variant.reads_documents else None for cut in (9, 70)
    )
    token_dims = dict.fromkeys(variant.data_names() - {"document_ids"}, 1)

    def make_plan(bounds):
        given = {"layout": layout, "heads": HEADS, "cu_seqlens": bounds, "device": device}
        return fz.parallel.plan(variant, tokens, ranks, **given)

    def inputs(seed):
        data = {name: sample(name, tokens, heads=HEADS, seed=seed) for name in token_dims}
        return draw(seed, tokens, **data, **moved_parameters(variant, seed))

    def keywords(given):
        params = {key: given.pop(key) for key in variant.params()}
        return {"data": given, "params": params, **options}

    def own(tensors, plan):
        return {
            name: x if name in variant.params() else plan.shard(x, rank, token_dims.get(name, 2))
            for name, x in tensors.items()
        }

    def run(plan, seed, is_cold):
        def attend(q, k, v, **given):
            used = make_plan(bounds) if fresh and not is_cold else plan
            more = {"exchange": exchange, "check_ranks": is_cold, **keywords(given)}
            return fz.parallel.attention(q, k, v, used, **more)

        return both_passes(attend, own(inputs(seed), plan), device)

    def whole(q, k, v, **given):
        more = {"cu_seqlens": bounds, "backend": "reference", **keywords(given)}
        return fz.attention(q, k, v, variant, **more)

    plan = make_plan(bounds)
    run(make_plan(earlier) if fresh else plan, 0, is_cold=True)
    got, counts = run(plan, 1, is_cold=False)
    for key in variant.params():
        dist.all_reduce(got[key])
    return Outcome(got, own(both_passes(whole, inputs(1), CPU)[0], plan), counts)


def sharded_apart(text, kv_layout):
    """A rank's warm call, with the ranks' comparison, where queries and keys are packed apart."""
    device, rank = install(), dist.get_rank()
    places = {"cu_seqlens_q": [0, 70, 70, 400], "cu_seqlens": [0, 200, 230, 600], "q_offset": "end"}
    layouts = {"kv_len": 600, "kv_layout": kv_layout, "heads": HEADS, "device": device}
    plan = fz.parallel.plan(text, 400, dist.get_world_size(), **layouts, **places)

    def inputs(seed):
        return draw(seed, 400) | {name: draw(seed, 600)[name] for name in "kv"}

    def own(tensors):
        sides = {"k": plan.keys, "v": plan.keys}
        return {name: sides.get(name, plan).shard(x, rank, 2) for name, x in tensors.items()}

    def whole(q, k, v):
        return fz.attention(q, k, v, text, backend="reference", **places)

    attend = functools.partial(fz.parallel.attention, plan=plan)
    with mock.patch.object(agreement, "_device", lambda _: device):  # as under NCCL
        both_passes(attend, own(inputs(0)), device)
        got, counts = both_passes(attend, own(inputs(1)), device)
    for name in "kv" if kv_layout == "whole" else ():
        dist.all_reduce(got[name])
    return Outcome(got, own(both_passes(whole, inputs(1), CPU)[0]), counts)


def in_megatron(function, *args):
    """Megatron never loads in pytest's process, which lists the cases."""
    importlib.import_module("tests.megatron.harness")  # it must be the first to import Megatron
    return getattr(importlib.import_module("tests.device.in_megatron"), function)(*args)
