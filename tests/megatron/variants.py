"""Users' variants for the tests, each beside the oracle's own statement of it."""

import torch

import flexattn_zoo as fz

HIDDEN = -torch.inf


def unchanged(module, scores, i, j):
    return scores


def causal(module, scores, i, j):
    return scores.masked_fill(j > i, HIDDEN)


def window(size):
    return lambda module, scores, i, j: scores.masked_fill((j > i) | (j <= i - size), HIDDEN)


def alibi(inner):
    """For a power of two of heads, whose slopes are 2^(-8/n), 2^(-16/n), ..."""

    def rule(module, scores, i, j):
        heads = scores.shape[1]
        slopes = 2.0 ** (-8 * torch.arange(1, heads + 1) / heads)
        return inner(module, scores - slopes[:, None, None] * (i - j).abs(), i, j)

    return rule


def by_layer(*rules):
    return lambda module, *rest: rules[module.layer % len(rules)](module, *rest)


@fz.mask
def reach_by_head(b, h, q, k):
    return (k <= q) & (q - k < 3 + 5 * h)


@fz.score
def tuned(
    score,
    b,
    h,
    q,
    k,
    *,
    table=fz.param((8, "num_heads"), 0.0, head_dim=1),
    gain=fz.param((), 0.0),
):
    return score * (1 + gain) + table[(q - k).abs().clamp(max=7), h]


@fz.mask
def same_speaker(b, h, q, k, *, speaker):
    return speaker[b, q] == speaker[b, k]


@fz.mask
def prompt_and_own_reply(b, h, q, k, *, reply):
    return (k <= q) & ((reply[b, k] == 0) | (reply[b, k] == reply[b, q]))


# Depends on the head, is a user's own, and learns per head, for all heads, and its sinks.
EVERYTHING = reach_by_head() & fz.alibi() & tuned() & fz.sinks()
EVERYTHING_SHAPES = {"tuned_table": (8, 4), "tuned_gain": (), "softmax_offset": (4,)}


def everything(module, scores, i, j):
    scores = alibi(unchanged)(module, scores, i, j) * (1 + module.tuned_gain)
    scores = scores + module.tuned_table[(i - j).abs().clamp(max=7)].permute(2, 0, 1)
    reach = torch.tensor([3, 8, 13, 18])[:, None, None]
    return scores.masked_fill((j > i) | (i - j >= reach), HIDDEN)
