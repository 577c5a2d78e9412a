"""Sequences with every kind of sharing, and losses on them."""

import torch


def rollouts(unit=3, seed=0, vocab=60):
    """Forks at three depths, a second prompt, a duplicate, a mere prefix and a single token."""
    generator = torch.Generator().manual_seed(seed)
    a, b, c, d, e, f, g = (
        [n + 1, *torch.randint(vocab, (size * unit - 1,), generator=generator).tolist()]
        for n, size in enumerate((3, 2, 1, 2, 1, 3, 2))
    )
    return [
        a + b + c,
        f + g,
        a + b + d + e,
        a + g,
        [vocab - 1],
        a + b + c,
        a + b[:2],
        a + b + d + c,
    ]


def plain_log_probs(logits, ids):
    return logits[:-1].log_softmax(1)[range(len(ids) - 1), ids[1:]]


def loss_of(log_probs):
    """Not linear, and with a weight for each token of each sequence."""
    every = torch.cat(log_probs)
    weights = torch.randn(len(every), generator=torch.Generator().manual_seed(1)).to(every)
    return (every * weights).mean() + sum(x.exp().sum().sin() for x in log_probs) / 10
