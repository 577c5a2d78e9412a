"""The catalog built again, densely and by other means: lists of keys, shifted diagonals, slices.

An oracle takes a `Text`, then the entry's arguments and data by name. A mask's returns booleans
and a score change's new scores; both broadcast to `[batch, heads, tokens, tokens]`.
"""

import itertools
import math
from typing import NamedTuple

import torch

import flexattn_zoo as fz
from flexattn_zoo.variants.algebra import Both, Documents, Either, Not
from tests.oracle import dense_attention, make_qkv

ORACLES = {}


class Text(NamedTuple):
    """One document, or a batch of unpacked rows."""

    n: int
    heads: int
    q: torch.Tensor | None = None
    k: torch.Tensor | None = None
    scores: torch.Tensor | None = None

    def ones(self):
        return torch.ones(self.n, self.n, dtype=torch.bool)

    def from_lists(self, keys_of):
        mask = ~self.ones()
        for i in range(self.n):
            mask[i, [j for j in keys_of(i) if 0 <= j < self.n]] = True
        return mask

    def by_distance(self, values_at):
        """`[..., n, n]` from `values_at(query - key)`, a list of numbers or a tensor."""
        line = [torch.as_tensor(values_at(d), dtype=torch.float64) for d in range(-self.n, self.n)]
        return torch.stack(line, -1).unfold(-1, self.n, 1)[..., 1:, :].flip(-1)

    def blocks(self, layout, size):
        whole = layout.repeat_interleave(size, -1).repeat_interleave(size, -2)
        return whole[..., : self.n, : self.n]


def oracle(function):
    ORACLES[function.__name__] = function
    return function


def each_row(values, make):
    """`values` is one number, or has one item for each row."""
    return torch.stack([make(row) for row in torch.atleast_1d(torch.as_tensor(values)).tolist()])[
        :, None
    ]


def with_globals(mask, tokens):
    mask = mask.clone()
    mask[tokens] = mask[:, tokens] = True
    return mask


@oracle
def full(t):
    return t.ones()


@oracle
def causal(t):
    return t.ones().tril()


@oracle
def sliding_window(t, size):
    return t.ones().tril().triu(1 - size)


@oracle
def bidirectional_window(t, left, right=None):
    return t.ones().tril(left if right is None else right).triu(-left)


@oracle
def dilated_window(t, radius, dilation):
    steps = radius // dilation
    return t.from_lists(lambda i: [i + s * dilation for s in range(-steps, steps + 1)])


@oracle
def chunked(t, size):
    return t.blocks(torch.eye(-(-t.n // size), dtype=torch.bool), size).tril()


@oracle
def block_causal(t, size):
    return t.blocks(causal(Text(-(-t.n // size), 1)), size)


@oracle
def prefix_lm(t, length):
    return each_row(length, lambda n: t.from_lists(lambda i: range(max(i + 1, n))))


@oracle
def padding(t, valid_length, side, keys_only):
    def mask(length):
        real = torch.tensor(([True] * length + [False] * t.n)[: t.n])
        real = real.flip(0) if side == "left" else real
        return real.expand(t.n, t.n) if keys_only else real.outer(real)

    return each_row(valid_length, mask)


@oracle
def block_diffusion(t, size):
    half, mask = t.n // 2, ~t.ones()
    for start in range(0, half, size):
        block = slice(start, min(start + size, half))
        mask[block, block] = mask[block, half : half + start] = True
    mask[half:, half:] = block_causal(Text(t.n - half, 1), size)
    return mask


@oracle
def streaming_llm(t, first, size):
    return t.from_lists(lambda i: [*range(i + 1)[:first], *range(i + 1)[-size:]])


@oracle
def longformer(t, radius, is_global):
    window = bidirectional_window(t, radius)
    return torch.stack([with_globals(window, row.bool()) for row in is_global])[:, None]


@oracle
def bigbird(t, size, window_blocks, global_blocks, random_blocks, seed):
    generator = torch.Generator().manual_seed(seed)
    draws = torch.randint(2**30, (t.heads, 1024, random_blocks), generator=generator)
    window = bidirectional_window(Text(-(-t.n // size), 1), window_blocks // 2)
    layout = with_globals(window, slice(global_blocks)).repeat(t.heads, 1, 1)
    for head, row in itertools.product(range(t.heads), range(len(window))):
        rest = (~layout[head, row]).nonzero().flatten().tolist()
        for n, draw in enumerate(draws[head, row].tolist()):
            share = rest[len(rest) * n // random_blocks : len(rest) * (n + 1) // random_blocks]
            if share:
                layout[head, row, share[draw % len(share)]] = True
    return t.blocks(layout, size)


@oracle
def sparse_strided(t, stride):
    return t.from_lists(lambda i: [*range(i - stride, i + 1), *range(i, -1, -stride)])


@oracle
def sparse_fixed(t, stride, summary):
    mask = chunked(t, stride)
    for back in range(1, summary + 1):
        mask[:, stride - back :: stride] = True
    return mask.tril()


@oracle
def shared_prefix(t, reply):
    def mask(row):
        return t.from_lists(lambda i: [j for j in range(i + 1) if row[j] in (0, row[i])])

    return each_row(reply, mask)


@oracle
def speculative_tree(t, parents, start):
    trees, starts = torch.broadcast_tensors(
        torch.atleast_2d(torch.as_tensor(parents)), torch.as_tensor(start).view(-1, 1)
    )
    masks = torch.eye(t.n, dtype=torch.bool).repeat(len(trees), 1, 1)
    for mask, tree, first in zip(masks, trees.tolist(), starts[:, 0].tolist(), strict=True):
        for i in range(t.n):
            parent = first + tree[i - first] if first <= i < first + len(tree) else i - 1
            if parent >= 0:
                mask[i] |= mask[parent]
    return masks[:, None]


@oracle
def image_spans(t, image):
    def mask(row):
        last = {number: i for i, number in enumerate(row) if number >= 0}
        return t.from_lists(lambda i: range(last.get(row[i], i) + 1))

    return each_row(image, mask)


@oracle
def flamingo(t, image_tokens, latest_image, all_previous):
    def keys(image):
        return range(0 if all_previous else image * image_tokens, (image + 1) * image_tokens)

    return each_row(latest_image, lambda row: t.from_lists(lambda i: keys(row[i])))


@oracle
def video_spatial(t, frame_tokens, frames, text, first_frame):
    mask = with_globals(bidirectional_window(t, frames * frame_tokens - 1), slice(text))
    mask[:, text : text + frame_tokens * first_frame] = True
    return mask


@oracle
def video_temporal(t, frame_tokens, radius, text):
    frame, mask = bidirectional_window(Text(frame_tokens, 1), radius), t.ones()
    count, video = -(-t.n // frame_tokens), max(t.n - text, 0)
    mask[text:, text:] = frame.repeat(count, count)[:video, :video]
    return mask


def nearest(size, window):
    """`[size, size]`: each place's `window` nearest ones; of two equally near, the earlier."""
    line = Text(size, 1)
    return line.from_lists(lambda i: sorted(range(size), key=lambda j: abs(i - j))[:window])


def grid(tokens, canvas, kernel, tile):
    canvas = list(canvas)
    kernel, tile = ([x] * len(canvas) if isinstance(x, int) else x for x in (kernel, tile))
    if canvas[0] == -1:
        canvas[0] = math.ceil(tokens / math.prod(canvas[1:]) / tile[0]) * tile[0]
    return canvas, kernel, tile


def product(masks):
    result = torch.ones(1, 1, dtype=torch.bool)
    for mask in masks:
        result = torch.kron(result, mask)
    return result


def tile_by_tile(canvas, tile):
    pixels = list(itertools.product(*map(range, canvas)))
    tiles = [[x // step for x, step in zip(pixel, tile, strict=True)] for pixel in pixels]
    return sorted(range(len(pixels)), key=tiles.__getitem__)


@oracle
def natten(t, canvas, kernel, tile):
    canvas, kernel, tile = grid(t.n, canvas, kernel, tile)
    order = tile_by_tile(canvas, tile)[: t.n]
    return product(map(nearest, canvas, kernel))[order][:, order]


@oracle
def sliding_tile(t, canvas, kernel, tile, text):
    pixels = max(t.n - text, 0) if canvas[0] == -1 else min(math.prod(canvas), t.n)
    sizes = zip(*grid(pixels, canvas, kernel, tile), strict=True)
    layout, volume, mask = [], 1, t.ones()
    for size, window, step in sizes:
        layout.append(nearest(size // step, window // step))
        volume *= step
    mask[:pixels, :pixels] = Text(pixels, 1).blocks(product(layout), volume)
    return mask


@oracle
def on_heads(t, heads, period):
    listed = [h + turn for h in heads for turn in range(0, t.heads, period or t.heads)]
    return torch.tensor([h in listed for h in range(t.heads)])[:, None, None]


@oracle
def block_lists(t, size, blocks):
    lists = torch.as_tensor(blocks)
    columns = torch.arange(max(lists.shape[-2], -(-t.n // size)))
    return t.blocks((lists[..., None] == columns).any(-2), size)


@oracle
def dense_mask(t, allowed):
    return allowed


@oracle
def same_expert(t, expert):
    chosen = torch.nn.functional.one_hot(expert).float()
    return (chosen @ chosen.mT).bool()[:, None]


@oracle
def routed_subset(t, selected):
    return torch.stack([row.outer(row) for row in selected.bool()])[:, None]


@oracle
def moba(t, block_size, top_k):
    q, k = t.q.detach(), t.k.detach().repeat_interleave(t.heads // t.k.shape[1], 1)
    means = torch.stack([block.mean(2) for block in k.double().split(block_size, 2)], 3)
    gates = (q.double() @ means.float().double()).float()
    layout = torch.zeros(gates.shape, dtype=torch.bool)
    for b, h, i in itertools.product(*map(range, gates.shape[:3])):
        own, gate = i // block_size, gates[b, h, i].tolist()
        best = sorted(range(own), key=lambda block, gate=gate: (-gate[block], block))
        layout[b, h, i, [own, *best[: top_k - 1]]] = True
    return layout.repeat_interleave(block_size, 3)[..., : t.n].tril()


def authors_slopes(heads):
    """2^(-8/n), its square and so on; other counts borrow from the next power of two."""
    if math.log2(heads).is_integer():
        return list(itertools.accumulate([2 ** (-8 / heads)] * heads, lambda a, b: a * b))
    below = 2 ** math.floor(math.log2(heads))
    return authors_slopes(below) + authors_slopes(2 * below)[::2][: heads - below]


def wide(values, heads):
    return torch.as_tensor(values, dtype=torch.float64).expand(heads)


@oracle
def alibi(t, slopes):
    slopes = wide(authors_slopes(t.heads) if slopes is None else slopes, t.heads)
    return t.scores + t.by_distance(lambda d: -slopes * abs(d)).to(t.scores)


@oracle
def softcap(t, cap):
    return cap * (2 * torch.sigmoid(2 * t.scores / cap) - 1)


@oracle
def bias(t, values):
    return t.scores + values


def t5_bucket(distance, buckets, max_distance, bidirectional):
    """In whole numbers, so that no rounding decides a bucket."""
    count = buckets // 2 if bidirectional else buckets
    offset = count if bidirectional and distance < 0 else 0
    distance, exact = abs(distance) if bidirectional else max(distance, 0), count // 2
    if distance < exact:
        return offset + distance
    far = count - exact
    reached = (distance**far * exact**n >= max_distance**n * exact**far for n in range(1, far))
    return offset + exact + sum(reached)


@oracle
def t5_bias(t, table, **sizes):
    table = torch.as_tensor(table)
    return t.scores + t.by_distance(lambda d: table[:, t5_bucket(d, **sizes)]).to(t.scores)


@oracle
def kerple_log(t, weight, rate):
    weight, rate = wide(weight, t.heads), wide(rate, t.heads)
    return t.scores - t.by_distance(lambda d: weight * (1 + rate * abs(d)).log()).to(t.scores)


@oracle
def kerple_power(t, weight, exponent):
    weight, exponent = wide(weight, t.heads), wide(exponent, t.heads)

    def penalty(d):
        return weight * (exponent * math.log(abs(d))).exp() if d else 0 * weight

    return t.scores - t.by_distance(penalty).to(t.scores)


@oracle
def sandwich(t, dim):
    periods = torch.logspace(0, 4, dim // 2 + 1, dtype=torch.float64)[:-1]
    angles = torch.arange(t.n)[:, None] / periods
    embedding = torch.cat([angles.sin(), angles.cos()], 1)
    products = embedding @ embedding.T - dim / 2
    heads = [products * t.heads / (8 * h) for h in range(1, t.heads + 1)]
    return t.scores + torch.stack(heads).to(t.scores)


@oracle
def graph_distance(t, buckets, hops, table):
    bucket = hops.long().masked_fill((hops < 0) | (hops >= buckets), buckets - 1)
    return t.scores + torch.nn.functional.embedding(bucket, table.T).movedim(3, 1)


@oracle
def position_temperature(t, period, strength):
    factors = [[1 + strength * math.log(1 + math.floor((i + 1) / period))] for i in range(t.n)]
    return t.scores * t.scores.new_tensor(factors)


@oracle
def forget_gate(t, log_forget):
    """Each key's gates are summed afresh, so no two large sums are subtracted."""
    gates = log_forget.transpose(1, 2)[..., None].expand(-1, -1, -1, t.n).tril(-1)
    return t.scores + gates.cumsum(2) - gates.cumsum(2).mT


def inputs(term, given):
    """The term's arguments, with data and parameters from `given`."""
    learned = {name: given[term.param_key(name)] for name in term.learnable}
    return term.arguments | learned | {name: given[name] for name in term.unbound}


def visible(variant, t, given):
    if isinstance(variant, Not):
        return ~visible(variant.inner, t, given)
    if isinstance(variant, Both | Either):
        masks = torch.stack(
            torch.broadcast_tensors(*(visible(v, t, given) for v in variant.members))
        )
        return masks.all(0) if isinstance(variant, Both) else masks.any(0)
    if variant.kind in ("mask", "moba"):
        return ORACLES[variant.name](t, **inputs(variant, given))
    return t.ones()


def document_of(given, row, tokens):
    """`given`, cut down to one document of one row."""
    part = dict(given)
    for name, x in given.items():
        x = x[row : row + 1] if len(x) > 1 else x
        if name in ("allowed", "values", "hops"):
            part[name] = x[..., tokens, :][..., tokens]
        elif name in PER_TOKEN:
            part[name] = x[:, tokens]
    return part


PER_TOKEN = ("reply", "image", "latest_image", "is_global", "expert", "selected", "log_forget")


def each_sequence(variant, q, k, v, given, scale):
    """Each path of a prefix tree, from its root to a leaf, is run alone."""
    out, lse = q.new_zeros(*q.shape[:3], v.shape[3]), q.new_zeros(q.shape[:3])
    inner = Both(tuple(part for part in variant.parts if part != fz.prefix_tree()))
    for row, depths in enumerate(given["tree_position_ids"].expand(len(q), -1).tolist()):
        latest = {}
        for token, (depth, following) in enumerate(itertools.pairwise([*depths, 0])):
            latest[depth] = token
            if following <= depth:
                path = torch.tensor([latest[level] for level in range(depth + 1)])
                at, alone = (slice(row, row + 1), slice(None), path), document_of(given, row, path)
                out[at], lse[at] = expected(inner, q[at], k[at], v[at], alone, scale)
    return out, lse


def expected(variant, q, k, v, given, scale=None):
    """(out, lse) of a variant of catalog entries. Each document is run alone."""
    if isinstance(variant, Documents):
        out, lse = q.new_zeros(*q.shape[:3], v.shape[3]), q.new_full(q.shape[:3], -math.inf)
        for row, ids in enumerate(given["document_ids"].expand(len(q), -1).tolist()):
            for number in {n for n in ids if n >= 0}:
                tokens = slice(ids.index(number), ids.index(number) + ids.count(number))
                at = (slice(row, row + 1), slice(None), tokens)
                alone = document_of(given, row, tokens)
                out[at], lse[at] = expected(variant.inner, q[at], k[at], v[at], alone, scale)
        return out, lse
    if variant.reads_tree:
        return each_sequence(variant, q, k, v, given, scale)
    t = Text(q.shape[2], q.shape[1], q, k)

    def change(scores):
        for term in variant.terms():
            if term.kind == "score":
                scores = ORACLES[term.name](t._replace(scores=scores), **inputs(term, given))
        return scores

    logits = [inputs(term, given)["logits"] for term in variant.terms() if term.kind == "sinks"]
    sinks = wide(logits[0], t.heads) if logits else None
    return dense_attention(q, k, v, visible(variant, t, given), change, scale=scale, sinks=sinks)


def trained(variant, heads):
    """Learnable parameters that have moved from their start, so that zeros hide nothing."""
    generator = torch.Generator().manual_seed(2)
    starts = {key: declared.create(heads).double() for key, declared in variant.params().items()}
    return {
        key: x + torch.rand(x.shape, generator=generator) * (0.1 if "kerple" in key else 2)
        for key, x in starts.items()
    }


def comparison(
    variant, data, tokens, *, batch=2, heads=4, device="cpu", dtype=torch.float64, **call
):
    """The arguments of `assert_matches`; parameters and floating-point data get gradients too."""
    params = trained(variant, heads)
    floats = params | {name: x for name, x in data.items() if x.is_floating_point()}
    qkv = make_qkv(tokens, batch=batch, heads=heads, kv_heads=2, dtype=dtype)

    def ours(q, k, v, *values):
        given = data | dict(zip(floats, values, strict=True))
        on_device = [{name: given[name].to(device) for name in names} for names in (data, params)]
        q, k, v = (x.to(device) for x in (q, k, v))
        keywords = dict(zip(("data", "params"), on_device, strict=True))
        return tuple(
            x.cpu() for x in fz.attention(q, k, v, variant, return_lse=True, **keywords, **call)
        )

    def dense(q, k, v, *values):
        return expected(variant, q, k, v, data | dict(zip(floats, values, strict=True)))

    return ours, dense, [*qkv, *(x.to(dtype).requires_grad_() for x in floats.values())]


def seen(variant, q_len, kv_len=None, *, batch=1, heads=1, **call):
    """The mask that `fz.attention` applies, read from its output: each value is one-hot."""
    return weights(variant, q_len, kv_len, batch=batch, heads=heads, **call) > 0


def weights(variant, q_len, kv_len=None, *, batch=1, heads=1, **call):
    """The attention weights where all of q @ k is 0."""
    kv_len = kv_len or q_len
    q, k = (torch.zeros(batch, heads, n, 1, dtype=torch.float64) for n in (q_len, kv_len))
    v = torch.eye(kv_len, dtype=torch.float64).expand(batch, heads, -1, -1)
    return fz.attention(q, k, v, variant, **{"backend": "tiled", **call})
