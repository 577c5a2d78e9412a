"""Sequences go into one row, and their log-probabilities come back."""

import pickle

import numpy as np
import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo.trees import log_probs
from tests.trees.samples import loss_of, plain_log_probs, rollouts


@pytest.mark.parametrize("seed", range(5))
def test_each_prefix_is_stored_once_and_depth_first(seed):
    rng = np.random.default_rng(seed)
    drawn = [rng.choice([0, 1, 256], rng.integers(1, 7)).tolist() for _ in range(40)]
    sequences = drawn if seed else rollouts()
    tree, slots = fz.pack_tree(sequences), {}
    for ids, path in zip(sequences, tree.indices, strict=True):
        assert tree.input_ids[0, path].tolist() == ids
        assert tree.position_ids[0, path].tolist() == [*range(len(ids))]
        for end, slot in enumerate(path.tolist(), 1):
            assert slots.setdefault(tuple(ids[:end]), slot) == slot
    assert sorted(slots.values()) == [*range(tree.input_ids.shape[1])]
    for prefix, slot in slots.items():
        below = sorted(at for other, at in slots.items() if other[: len(prefix)] == prefix)
        assert below == [*range(slot, slot + len(below))]


def test_lists_arrays_and_tensors_are_alike_and_stay_the_callers():
    lists = [[5, 6, 7], [5, 6, 8]]
    matrix = torch.tensor(lists)
    kinds = lists, matrix, np.array(lists, np.uint16), iter([matrix[0].int(), (5, 6, 8)])
    trees = [fz.pack_tree(x) for x in kinds]
    matrix.zero_()
    for tree in [*trees, pickle.loads(pickle.dumps(trees[0]))]:
        assert tree.input_ids.tolist() == [[5, 6, 7, 8]]
        assert tree.position_ids.tolist() == [[0, 1, 2, 2]]
    assert repr(tree) == "<PackedTree of 2 sequences: 6 tokens in a row of 4>"


@pytest.mark.parametrize(
    ("options", "length"), [({"length": 9}, 9), ({"multiple_of": 3}, 6), ({"multiple_of": 4}, 4)]
)
def test_padding(options, length):
    tree = fz.pack_tree([[5, 6, 7], [5, 6, 8]], **options)
    assert tree.input_ids.tolist() == [[5, 6, 7, 8] + [0] * (length - 4)]
    assert tree.position_ids.tolist() == [[0, 1, 2, 2] + [0] * (length - 4)]


@pytest.mark.parametrize("sequences", [rollouts(), [[3]], [[3], [3], [4, 5]]], ids=len)
def test_log_probs_and_their_gradients_are_each_sequences_own(sequences, monkeypatch):
    monkeypatch.setitem(log_probs.AT_ONCE, True, 500)
    tree = fz.pack_tree(sequences, multiple_of=8)
    logits = torch.randn(*tree.input_ids.shape, 64, dtype=torch.float64)
    logits[..., 63] = -torch.inf
    got = tree.log_probs(logits.requires_grad_())
    want = [plain_log_probs(logits[0, p], x) for p, x in zip(tree.indices, sequences, strict=True)]
    torch.testing.assert_close(list(got), want)
    torch.testing.assert_close(*(torch.autograd.grad(loss_of(x), logits) for x in (got, want)))


def test_half_precision_rounds_once_and_saves_only_the_logits():
    tree, saved = fz.pack_tree([[0, 1, 2], [0, 1, 3]]), []
    logits = torch.zeros(1, 4, 50, dtype=torch.bfloat16)
    logits[0, 0, 1] = 12  # so likely that 1 - p is lost in bfloat16
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        got = torch.cat(tree.log_probs(logits.requires_grad_()))
    assert [x.data_ptr() for x in saved if x.numel() >= 50] == [logits.data_ptr()]
    exact = logits.detach().double().requires_grad_()
    want = exact[0].log_softmax(1)[[0, 1, 0, 1], [1, 2, 1, 3]]
    torch.testing.assert_close(got, want.float())
    grads = (torch.autograd.grad(y.sum(), x)[0].double() for y, x in ((got, logits), (want, exact)))
    torch.testing.assert_close(*grads, rtol=2**-7, atol=0)


@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        ([], {}, "no sequences"),
        (torch.zeros(0, 4, dtype=torch.long), {}, "no sequences"),
        (None, {}, "must list the token ids"),
        ([[1], []], {}, "sequence 1 is empty"),
        ([[1.0, 2.0]], {}, "sequence 0 must hold integers"),
        ([torch.tensor([True])], {}, "must hold integers"),
        ([[1, None]], {}, "must hold integers"),
        ([[1], [2, -100]], {}, "sequence 1 holds the negative id -100"),
        ([1, 2, 3], {}, "list or a vector of token ids, got int"),
        (["text"], {}, "got str"),
        ([torch.ones(1, 3).long()], {}, r"got shape \[1, 3\]"),
        ([[[1, 2]]], {}, "flat list"),
        ([[1, 2, 3]], {"length": 2}, "3 tokens, more than length=2"),
        ([[1]], {"length": 6, "multiple_of": 4}, "no multiple"),
        ([[1]], {"multiple_of": 0}, "multiple_of must be between"),
    ],
)
def test_bad_sequences_are_refused(sequences, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fz.pack_tree(sequences, **options)


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        (torch.zeros(1, 2, 9), {}, r"\[1, 3, vocabulary\], got torch.float32 \[1, 2, 9\]"),
        ({"logits": None}, {}, "got dict"),
        (torch.zeros(1, 3, 8), {}, "cover 8 ids, and the sequences hold 8"),
        (torch.zeros(1, 2, 9), {"positions": [0, 1]}, "need both"),
    ],
)
def test_bad_logits_are_refused(logits, options, message):
    with pytest.raises(ValueError, match=message):
        fz.pack_tree([[1, 2, 8]]).log_probs(logits, **options)
