"""A key expires only when no later query sees it, and for the usual masks just then."""

import numpy as np
import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.planning.expiry import NEVER, Expiry

KEYS = np.arange(40)
LIVES = np.full(40, NEVER)
TABLE = torch.zeros(128, dtype=torch.bool)


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("causal() & alibi()", LIVES),
        ("streaming_llm(4, 8)", np.where(KEYS < 4, NEVER, KEYS + 8)),
        ("documents(chunked(8))", KEYS // 8 * 8 + 8),
        ("per_head(sliding_window(3), sliding_window(9))", KEYS + 9),
        ("per_head(sliding_window(3), causal())", LIVES),
        ("sparse_fixed(8, 2)", np.where(KEYS % 8 >= 6, NEVER, KEYS // 8 * 8 + 8)),
        ("sparse_strided(8)", LIVES),
        ("sliding_window(5) & same_expert()", KEYS + 5),
        ("sliding_window(5) | same_expert()", LIVES),
        ("causal() & padding(9, side='left')", LIVES),  # moves as the sequence grows
        ("moba(8, 2)", LIVES),
        (fz.from_flex(lambda b, h, q, k: q <= 2 * k + b), 2 * KEYS + 2),
        (fz.from_flex(lambda b, h, q, k: (q - k < 4) | (q == 1_000_000)), np.full(40, 1_000_001)),
        (fz.from_flex(lambda b, h, q, k: (q - k < 4) | (q % 1000 == 999)), LIVES),
        (fz.from_flex(lambda b, h, q, k: (q - k < 4) | TABLE[q]), LIVES),
        (fz.from_flex(lambda b, h, q, k: (q - k < 4) | (torch.sin(q) > 0.999)), LIVES),
    ],
    ids=lambda x: "" if isinstance(x, np.ndarray) else str(x),
)
def test_each_key_expires_when_it_should(variant, expected):
    variant = fz.parse(variant) if isinstance(variant, str) else variant
    assert Expiry(variant, 2, 4)[KEYS].tolist() == expected.tolist()
