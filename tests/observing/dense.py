"""The statistics by their definitions, from a dense softmax. It shares no code with the library."""

import math

import torch

import flexattn_zoo as fz

MASKS = {"first": fz.from_flex(lambda b, h, q, k: k < 3), "near": "sliding_window(5)"}


def drawn(q_len, kv_len=None, batch=2, heads=4, kv_heads=2, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    sizes = (heads, q_len), *[(kv_heads, kv_len or q_len)] * 2
    return [1.5 * torch.randn(batch, *size, 16, generator=generator).to(dtype) for size in sizes]


def scores_of(q, k):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    return q.double() @ k.double().mT / math.sqrt(q.shape[3])


def moba_visible(q, k, size, count):
    i, j = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    gates = scores_of(q, torch.stack([x.mean(2) for x in k.split(size, 2)], 2))
    gates = gates.masked_fill(torch.arange(gates.shape[3]) >= i // size, -math.inf)
    best = torch.zeros_like(gates).scatter(3, gates.topk(count - 1).indices, 1).bool()
    return (j <= i) & (best[..., j // size] | (j // size == i // size))


def expected(logits, sinks=None, offset=0, start=0, bins=7, rows=(0, 5, -1)):
    """`logits` are -inf where hidden, and `start` is where each key's document starts."""
    q_len, kv_len = logits.shape[2:]
    i, j = torch.arange(q_len)[:, None] + offset, torch.arange(kv_len)
    sink = torch.full(logits.shape[1:2], -math.inf) if sinks is None else sinks.detach()
    sink = sink.double()[:, None, None].expand(*logits.shape[:3], 1)
    is_seen = (logits > -math.inf).any(3)
    every = torch.cat([logits.double(), sink], 3).softmax(3).where(is_seen[..., None], 0)
    p = every[..., :-1]
    per_query = {
        "entropy": -torch.xlogy(every, every).sum(3),
        "distance": (p * (i - j).abs()).sum(3) / p.sum(3),
        "sink": every[..., -1],
        "first": (p * (j - start < 3)).sum(3),
        "near": (p * ((j <= i) & (i - j < 5))).sum(3),
    }
    down, across = (
        torch.eye(min(bins, n)).double()[torch.arange(n) * min(bins, n) // n]
        for n in (q_len, kv_len)
    )
    pooled = down.T @ p @ across / (is_seen.double() @ down)[..., None]
    found = {name: x.where(is_seen, math.nan) for name, x in per_query.items()}
    return found | {"received": p.sum(2), "map": pooled, "weights": p[:, :, list(rows)]}


def observing(model=None, **options):
    given = {"mass": MASKS, "per_query": True, "bins": 7, "rows": [0, 5, -1]}
    return fz.observe(model, **given | options)


def assert_same(got, want, tolerance=3e-5):
    for name, x in want.items():
        own = got.mass[name] if name in got.mass else getattr(got, name)
        torch.testing.assert_close(
            own.cpu().double(),
            x.nanmean((0, 2)) if own.ndim == 1 else x,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )
