"""One attention layer of a transformers model, as the oracle for a layer written with ours."""

import importlib

import pytest
import torch

from tests.oracle import with_gradients

HIDDEN = 32


def one_layer(family, prefix, **sizes):
    """The model's module, its attention with random weights, and its rotary embedding."""
    transformers = pytest.importorskip("transformers")
    folder = family.removesuffix("_text")
    source = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    sizes = {"hidden_size": HIDDEN, "num_attention_heads": 4, "num_hidden_layers": 2} | sizes
    config = transformers.AutoConfig.for_model(family, attn_implementation="eager", **sizes)
    layer = getattr(source, f"{prefix}Attention")(config, 1)
    torch.manual_seed(0)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return source, layer, getattr(source, f"{prefix}RotaryEmbedding")(config)


def inputs(tokens):
    """Hidden states and their positions."""
    return torch.randn(2, tokens, HIDDEN, requires_grad=True), torch.arange(tokens).expand(2, -1)


def heads(x, size):
    return x.unflatten(2, (-1, size)).transpose(1, 2)


def window_mask(tokens, size):
    distance = torch.arange(tokens)[:, None] - torch.arange(tokens)
    return torch.where((distance >= 0) & (distance < size), 0.0, -torch.inf).expand(2, 1, -1, -1)


def assert_same_layer(ours, theirs, x, layer):
    """Outputs, and the gradients of the input and of every parameter."""
    leaves = [x, *layer.parameters()]
    found = (with_gradients(out, leaves) for out in (ours, theirs))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
