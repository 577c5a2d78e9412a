"""What `fz.observe` sees, what it leaves alone, and what it refuses."""

import contextlib
import functools

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import flexattn_zoo as fz
from flexattn_zoo.runtime.launch import observers
from tests.observing.dense import drawn, observing

TOKENS = 12
SAVED = [torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.exp.default]
SELECTIVE = functools.partial(checkpoint.create_selective_checkpoint_contexts, SAVED)
CHECKPOINTS = {
    "none": None,
    "reentrant": {"use_reentrant": True},
    "hooks": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": SELECTIVE},
}


class Block(nn.Module):
    def __init__(self, dropout_p=0.0):
        super().__init__()
        self.mix = nn.Linear(16, 16)
        self.attention = fz.Attention("causal() & sinks()", 4, dropout_p=dropout_p)
        self.plan = fz.plan(self.attention.variant, TOKENS)

    def forward(self, x):
        return self.mix(self.attention(x, x, x, self.plan)).exp().log1p()


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_training_is_undisturbed_and_each_layer_counts_once(kind):
    def step(watch):
        torch.manual_seed(0)
        model, x = nn.ModuleList([Block(0.3), Block(0.3)]), drawn(TOKENS)[0].requires_grad_()
        with watch(model) as found:
            y, options = x, CHECKPOINTS[kind]
            for block in model:
                y = checkpoint.checkpoint(block, y, **options) if options else block(y)
            y.sum().backward()
        return found, [y, x.grad, *(p.grad for p in model.parameters()), torch.get_rng_state()]

    (found, got), (_, want) = step(observing), step(contextlib.nullcontext)
    assert all(map(torch.equal, got, want))
    assert [s.layer for s in found] == ["0.attention", "1.attention"]
    assert not any(s.entropy.requires_grad or s.weights.requires_grad for s in found)


@pytest.mark.slow
def test_compiled_layers_are_seen_without_a_new_graph():
    model, x = nn.Sequential(Block(), Block()), drawn(TOKENS)[0].requires_grad_()
    with fz.observe(model) as want:
        model(x)
    model[0].forward = torch.compile(model[0].forward, backend="aot_eager", fullgraph=True)
    model(x)
    with torch.compiler.set_stance("fail_on_recompile"), fz.observe(model) as found:
        model(x).sum().backward()
    assert [s.layer for s in found] == ["0", "1.attention"]
    torch.testing.assert_close([s.entropy for s in found], [s.entropy for s in want])


def test_only_the_models_own_calls_count():
    ours, other, x = Block(), Block(), drawn(TOKENS)[0]
    with fz.observe() as every, fz.observe(ours) as own, torch.inference_mode():
        ours(other(x))
    ours(x).sum().backward()
    assert [s.layer for s in every] == ["", ""] and [s.layer for s in own] == ["attention"]


def test_what_is_left_out_is_said():
    q, k, v = drawn(TOKENS)
    with pytest.warns(UserWarning, match="with_flex_attention"), fz.observe():
        nn.functional.scaled_dot_product_attention(q, q, q)
    with pytest.warns(UserWarning, match="pooled"), fz.observe() as found:
        fz.attention(q, fz.sparse.pool(k, 4), fz.sparse.pool(v, 4), "causal()")
        fz.attention(q, k, v, "causal()")
    assert len(found) == 1
    with pytest.raises(RuntimeError, match=r"torch\.func"), fz.observe():
        torch.func.grad(lambda q: fz.attention(q, k, v, "causal()").sum())(q)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": [Block()]}, "ModuleList"),
        ({"mass": fz.causal()}, "must map names to masks"),
        ({"mass": {"x": "alibi()"}}, r"mass\['x'\] takes masks"),
        ({"mass": {"sink": "causal()"}}, "another name"),
        ({"mass": {"x": "documents()"}}, "needs document boundaries"),
        ({"bins": 0}, "bins must be between"),
        ({"rows": 3}, "rows must list"),
        ({"rows": [TOKENS]}, "with 12 queries"),
        ({"head_group": "tp"}, "process group"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises((TypeError, ValueError), match=message), fz.observe(**options):
        fz.attention(*drawn(TOKENS), "causal()")
    assert not observers
