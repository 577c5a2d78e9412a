"""Dense float64 attention that shares no code with the package, and how to compare with it."""

import torch


def indices(q_len, kv_len=None, q_offset=0):
    """Positions that broadcast to `[queries, keys]`."""
    return torch.arange(q_len)[:, None] + q_offset, torch.arange(kv_len or q_len)[None]


def same_document(cu_seqlens):
    cuts = torch.as_tensor(cu_seqlens)
    ids = torch.repeat_interleave(torch.arange(len(cuts) - 1), cuts.diff())
    return ids[:, None] == ids[None]


def dense_attention(q, k, v, visible=None, change=None, *, scale=None, sinks=None, keep=None):
    """(out, lse). `change` maps the scaled scores to new ones; `keep` multiplies the weights."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if change is None else change(scores)
    visible = torch.ones((), dtype=torch.bool) if visible is None else visible
    visible = visible.to(q.device).expand(scores.shape)
    empty = ~visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible, -torch.inf).masked_fill(empty, 0)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores)[:, None, None].expand_as(empty)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]] * ~empty
    weights = weights if keep is None else weights * keep
    return weights.to(v.dtype) @ v, scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)


def make_qkv(
    tokens,
    kv_len=None,
    *,
    batch=1,
    heads=2,
    kv_heads=None,
    dim=16,
    v_dim=None,
    dtype=torch.float64,
    device="cpu",
    seed=0,
):
    generator = torch.Generator().manual_seed(seed)
    keys = (batch, kv_heads or heads, kv_len or tokens)
    shapes = (batch, heads, tokens, dim), (*keys, dim), (*keys, v_dim or dim)
    values = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    return [x.to(device, dtype).requires_grad_() for x in values]


def with_gradients(results, leaves):
    """The results, then the leaves' gradients under a fixed random loss on every result."""
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    loss = 0
    for x in results:
        weights = torch.randn(x.shape, generator=generator).bfloat16().to(x)
        loss = loss + (x.masked_fill(x.isinf(), 0) * weights).sum()
    grads = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [x.detach() for x in (*results, *grads)]


def assert_matches(ours, dense, leaves):
    """Compare two functions of `leaves`, results and gradients, with `dense` run in float64.

    Float64 must agree to 1e-10. A lower precision may err twice as much as `dense` itself does in
    that precision, plus a few float32 roundings of the largest value.
    """
    got = with_gradients(ours(*leaves), leaves)
    wide = [x.detach().double().requires_grad_() for x in leaves]
    want = with_gradients(dense(*wide), wide)
    exact = leaves[0].dtype == torch.float64
    plain = want if exact else with_gradients(dense(*leaves), leaves)
    assert len(got) == len(want)
    for n, (a, b, c) in enumerate(zip(got, want, plain, strict=True)):
        size = b.nan_to_num(0, 0, 0).abs().max().item()
        own_error = (c.double() - b).nan_to_num(0).abs().max().item()
        allowed = 1e-10 if exact else 2 * own_error + 16 * 2**-23 * max(size, 1)
        torch.testing.assert_close(
            a.double(), b, rtol=0, atol=allowed, msg=lambda m, n=n: f"result {n}: {m}"
        )
