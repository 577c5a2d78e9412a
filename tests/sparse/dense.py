"""The methods as their definitions read, on one document, with every score in memory.

Nothing here comes from the package.
"""

import itertools

import torch
import torch.nn.functional as F

from tests.oracle import dense_attention


def randn(*shapes, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    values = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    return [x.to(dtype).requires_grad_() for x in values]


def dots(q, k):
    return q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * q.shape[3] ** -0.5


def tril(queries, keys=None):
    return torch.ones(queries, keys or queries, dtype=torch.bool).tril()


def best(scores, visible, count, forced=None):
    """A mask of the `count` largest; forced ones first, and the earlier of equal ones."""
    scores = scores.detach().float().double().masked_fill(~visible, -torch.inf)
    scores = scores if forced is None else scores.masked_fill(forced, torch.inf)
    rank = scores.sort(descending=True, stable=True).indices.argsort()
    return (rank < count) & (scores > -torch.inf)


def as_mask(indices, keys):
    return (indices[..., None] == torch.arange(keys)).any(-2)


def per_head(x, heads):
    return x.repeat_interleave(heads // x.shape[1], 1)


def per_token(blocks, size, tokens):
    return blocks.repeat_interleave(size, -1)[..., :tokens]


def in_blocks(x, size, fill=0.0):
    """`[..., n]` as `[..., blocks, size]`, with the last one filled up."""
    return F.pad(x, (0, -x.shape[-1] % size), value=fill).unflatten(-1, (-1, size))


def means(x, size):
    """Of each block; the last may be short."""
    return torch.stack([block.mean(2) for block in x.split(size, 2)], 2)


def weights(q, k, visible):
    logits = dots(q, k).masked_fill(~visible, -torch.inf)
    return logits.softmax(3).nan_to_num().detach()


def divergence(p, scores, support):
    """The sum over queries, and the mean over groups."""
    p = p * support
    p = (p / p.sum(3, keepdim=True)).nan_to_num()
    log_guess = scores.masked_fill(~support, -1e30).log_softmax(3)
    return (p.xlogy(p) - p * log_guess).sum() / scores.shape[1]


def lightning(index_q, index_k, weight):
    return (dots(index_q, index_k).relu() * weight.mT[..., None]).sum(1, keepdim=True)


def dsa(q, k, v, index_q, index_k, weight, count, loss="sparse"):
    scores, causal = lightning(index_q, index_k, weight), tril(q.shape[2])
    chosen = best(scores, causal, count)
    support = chosen if loss == "sparse" else causal
    p = weights(q, k, support).mean(1, keepdim=True)
    return dense_attention(q, k, v, chosen)[0], divergence(p, scores, support)


def nsa(q, k, v, gates, count, block, window, stride=None):
    tokens, kv_heads, t = q.shape[2], k.shape[1], torch.arange(q.shape[2])[:, None]
    length, blocks = 2 * stride if stride else block, torch.arange(-(-tokens // block))
    starts = torch.arange(0, max(tokens - length, 0) + 1, stride or block)
    keys, values = (
        torch.stack([x[:, :, s : s + length].mean(2) for s in starts], 2) for x in (k, v)
    )
    complete = starts + length - 1 <= t
    coarse = dense_attention(q, keys, values, complete)[0]
    p = weights(q, keys, complete).unflatten(1, (kv_heads, -1)).mean(2)
    shared = torch.minimum(starts[:, None] + length, (blocks + 1) * block)
    shared = (shared - torch.maximum(starts[:, None], blocks * block)).clamp(min=0) / (
        stride or block
    )
    forced = (blocks == 0) | (blocks == t // block) | (blocks == t // block - 1)
    chosen = best(p @ shared.to(p.dtype), blocks <= t // block, count, forced)
    listed = per_head(per_token(chosen, block, tokens), q.shape[1]) & tril(tokens)
    near = tril(tokens) & ~tril(tokens).tril(-window)
    parts = coarse, dense_attention(q, k, v, listed)[0], dense_attention(q, k, v, near)[0]
    return (torch.stack(parts, 4) * gates[..., None, :]).sum(4), q.new_zeros(())


def compress(x, gate, bias, overlap):
    """With a row of zeros after the last entry, which nobody sees."""
    size, dim, entries = len(bias), x.shape[3] // (1 + overlap), []
    for start in range(0, x.shape[2] - size + 1, size):
        own = slice(start, start + size)
        values, logits = x[:, :, own, -dim:], (gate[:, :, own] + bias)[..., -dim:]
        if overlap and start:
            ahead = slice(start - size, start)
            values = torch.cat([x[:, :, ahead, :dim], values], 2)
            logits = torch.cat([(gate[:, :, ahead] + bias)[..., :dim], logits], 2)
        entries.append((values * logits.softmax(2)).sum(2))
    return torch.stack([*entries, x[:, :, 0, :dim] * 0], 2)


def csa(q, kv, entries, size, window, sinks, index=None, count=None):
    """HCA if there is no `index`, which is the arguments of `lightning`."""
    tokens, n = q.shape[2], entries.shape[2]
    far = ((torch.arange(n) + 1) * size - 1 <= torch.arange(tokens)[:, None]).expand(
        len(q), 1, -1, -1
    )
    if index:
        far = best(scores := lightning(*index), far, count)
    near = (tril(tokens) & ~tril(tokens).tril(-window)).expand(len(q), 1, -1, -1)
    keys, visible = torch.cat([entries, kv], 2), torch.cat([far, near], 3)
    out, lse = dense_attention(q, keys, keys, visible, sinks=sinks)
    if not index:
        return out, q.new_zeros(())
    p = (dots(q, entries) - lse[..., None]).exp().mean(1, keepdim=True).detach()
    return out, divergence(p, scores, far)


def qsa(q, k, v, index_q, index_k, gate, count, size):
    tokens, t = q.shape[2], torch.arange(q.shape[2])[:, None]
    scores = dots(index_q, means(index_k, size)).relu().sum(1, keepdim=True)
    chosen = best(scores, torch.arange(scores.shape[3]) < (t + 1) // size, count)
    visible = per_token(chosen, size, tokens) | ((t - t.T < (t + 1) % size) & tril(tokens))
    p = in_blocks(weights(q, k, visible).mean(1, keepdim=True), size).sum(4)
    return dense_attention(q, k, v, visible)[0] * gate.sigmoid(), divergence(p, scores, chosen)


def minimax(q, k, v, index_q, index_k, count, block):
    tokens, own = q.shape[2], torch.arange(q.shape[2])[:, None] // block
    scores = dots(index_q, index_k).masked_fill(~tril(tokens), -torch.inf)
    scores = in_blocks(scores, block, -torch.inf).max(4).values
    chosen = best(scores, scores > -torch.inf, count, torch.arange(scores.shape[3]) == own)
    visible = per_head(per_token(chosen, block, tokens), q.shape[1]) & tril(tokens)
    p = in_blocks(weights(q, k, visible).unflatten(1, (k.shape[1], -1)).mean(2), block).sum(4)
    return dense_attention(q, k, v, visible)[0], divergence(p, scores, chosen)


def vsa(q, k, v, gate, count, cube_of):
    """`cube_of` numbers each token's cube; the tokens are in any order."""
    members = F.one_hot(cube_of).T.to(q.dtype)
    pooled = [members / members.sum(1, keepdim=True) @ x for x in (q, k, v)]
    chosen = best(dots(*pooled[:2]), torch.tensor(True), count)[:, :, cube_of][..., cube_of]
    coarse = dense_attention(*pooled)[0][:, :, cube_of]
    return dense_attention(q, k, v, chosen)[0] + gate * coarse, q.new_zeros(())


def by_document(method, ids, tensors):
    """`method` on each document of `ids`, `[batch, tokens]`. The tensors have their tokens in
    dimension 2, or in dimension 1 if they have just three.
    """
    rows, loss = [], 0
    for b, row in enumerate(ids.tolist()):
        outs, start = [], 0
        for label, run in itertools.groupby(row):
            n = len(list(run))
            own = [x[b : b + 1].narrow(x.ndim - 2, start, n) for x in tensors]
            out, part = method(*(own if label >= 0 else [x.new_zeros(x.shape) for x in own]))
            outs.append(out * (label >= 0))
            loss, start = loss + part * (label >= 0), start + n
        rows.append(torch.cat(outs, 2))
    return torch.cat(rows), loss / (ids >= 0).sum()
