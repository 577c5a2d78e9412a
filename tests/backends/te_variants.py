"""The variants that TE fuses, each with what it means written out densely."""

import torch

import flexattn_zoo as fz
from tests.oracle import indices

N = 40
SLOPES = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8])[:, None, None]
OTHER_SLOPES = [0.5, 0.0, 0.125, 0.03125]
LENGTHS = torch.tensor([33, 9])[:, None, None, None]
IDS = torch.tensor([[0] * 7 + [-1] * 3 + [1] + [2] * 29, [-1] * 5 + [0] * 30 + [-1] * 5])
SAME = ((IDS[:, :, None] == IDS[:, None]) & (IDS[:, None] >= 0))[:, None]
PLACE = (torch.arange(N) - SAME[:, 0].int().argmax(2))[:, None]
PACKED = {"data": {"document_ids": IDS}}
Q, K = indices(N)
CAUSAL, FAR = K <= Q, (Q - K).abs()


def penalty(slopes, distance=FAR):
    return lambda s: s - (torch.as_tensor(slopes).view(4, 1, 1) * distance).to(s)


def capped(s):
    return 2 * torch.tanh(s / 2)


def by_abs(b, h, q, k):
    return (q - k).abs() < 4


STEPS = torch.tensor([30, 4])[:, None, None, None] + torch.arange(3)[:, None]
# name: (variant, the call's options, queries, what is visible, the score change)
MAPPED = {
    "full": ("full()", {}, N, None, None),
    "cross": ("full()", {}, 7, None, None),
    "causal": ("causal()", {}, N, CAUSAL, None),
    "window": ("sliding_window(5)", {}, N, CAUSAL & (FAR < 5), None),
    "two-sided window": ("bidirectional_window(6, 2)", {}, N, (Q - K <= 6) & (K - Q <= 2), None),
    "one-sided window": ("bidirectional_window(99, 2)", {}, N, K - Q <= 2, None),
    "a user's window": (fz.from_flex(by_abs), {}, N, FAR < 4, None),
    "strictly causal": (fz.from_flex(lambda b, h, q, k: k < q), {}, N, K < Q, None),
    "chunks": ("chunked(16)", {}, N, CAUSAL & (Q // 16 == K // 16), None),
    "cache": ("causal()", {"q_offset": "end"}, 7, CAUSAL[-7:], None),
    "first queries": ("causal()", {"q_offset": 0}, 7, CAUSAL[:7], None),
    "decoding": (
        "sliding_window(5) & alibi()",
        {"q_offset": 20},
        1,
        (CAUSAL & (FAR < 5))[20:21],
        penalty(SLOPES, FAR[20:21]),
    ),
    "an offset per row": (
        "causal() & alibi()",
        {"q_offset": torch.tensor([30, 4])},
        3,
        K <= STEPS,
        penalty(SLOPES, STEPS - K),
    ),
    "right padding": ("causal() & padding([33, 9])", {}, N, CAUSAL & (Q < LENGTHS), None),
    "left padding": (
        "sliding_window(5) & padding([33, 9], side='left')",
        {},
        N,
        CAUSAL & (FAR < 5) & (K >= N - LENGTHS),
        None,
    ),
    "padded keys": ("padding([33, 9], keys_only=True)", {}, 7, K < LENGTHS, None),
    "causal, padded keys": (
        "causal() & padding([40, 9], keys_only=True)",
        {},
        N,
        CAUSAL & (LENGTHS + 7 * (LENGTHS > 9) > K),
        None,
    ),
    "an empty row": ("padding([40, 0])", {}, N, (LENGTHS > 9) & (K >= 0), None),
    "nothing": ("padding(0)", {}, N, K < 0, None),
    "documents": ("documents()", PACKED, N, SAME, None),
    "causal documents": ("documents(causal())", PACKED, N, SAME & CAUSAL, None),
    "chunks in documents": (
        "documents(chunked(8))",
        PACKED,
        N,
        SAME & CAUSAL & (PLACE[..., None] // 8 == PLACE[:, :, None] // 8),
        None,
    ),
    "alibi": ("causal() & alibi()", {}, N, CAUSAL, penalty(SLOPES)),
    "two-sided alibi": ("alibi()", {}, N, None, penalty(SLOPES)),
    "other slopes": (
        f"causal() & alibi(slopes={OTHER_SLOPES})",
        {},
        N,
        CAUSAL,
        penalty(OTHER_SLOPES),
    ),
    "alibi once more": ("causal() & alibi()", {}, N, CAUSAL, penalty(SLOPES)),
    "a shard's slopes": (
        "causal() & alibi()",
        {"head_offset": 4, "num_heads": 8},
        N,
        CAUSAL,
        penalty([2**-5, 2**-6, 2**-7, 2**-8]),
    ),
    "softcap": ("causal() & softcap(2.0)", {}, N, CAUSAL, capped),
    "everything": (
        "documents(sliding_window(5) & softcap(2.0) & alibi())",
        PACKED,
        N,
        SAME & CAUSAL & (FAR < 5),
        lambda s: penalty(SLOPES)(capped(s)),
    ),
}
