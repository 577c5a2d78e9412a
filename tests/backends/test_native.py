"""`tiled`'s C++ kernel, against dense float64 attention."""

import math
import platform
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flexattn_zoo as fz
from flexattn_zoo import compiler
from flexattn_zoo.backends import tiled
from flexattn_zoo.backends.kernel import Shape
from flexattn_zoo.backends.tiled import native
from flexattn_zoo.backends.tiled.products import Products
from flexattn_zoo.formula.expr import K, Q
from flexattn_zoo.planning import counter
from flexattn_zoo.planning.mask import Mask
from flexattn_zoo.planning.program import Program
from tests.backends import cases
from tests.oracle import assert_matches, dense_attention, indices, make_qkv, with_gradients

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it is built on Linux")


@pytest.fixture
def only_native(monkeypatch):
    monkeypatch.setattr(native, "LEAST_QUERIES", 1)
    monkeypatch.delattr(Products, "forward")
    monkeypatch.delattr(Products, "backward")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.usefixtures("only_native")
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", cases.GENERAL, ids=lambda case: case.__name__)
def test_every_case(case, dtype):
    shorter = {"lengths": [129]} if case is cases.causal_alibi and dtype.itemsize == 2 else {}
    case("tiled", {"dtype": dtype}, **shorter)


@pytest.mark.slow
@pytest.mark.usefixtures("only_native")
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.parametrize("flag", ["-mno-avx512f", "-mno-avx"])
def test_narrower_vectors(flag, monkeypatch):
    monkeypatch.setenv("CXX", f"c++ {flag}")
    for case in (cases.packed_window, cases.head_sizes):
        case("tiled", {"dtype": torch.float32})


@pytest.mark.usefixtures("only_native")
def test_any_shape_mask_and_thread_count(threads):
    lengths = st.sampled_from([1, 31, 32, 33, 127, 128, 129, 200, 390])

    @settings(max_examples=40, deadline=None, derandomize=True, database=None)
    @given(
        st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 2), lengths, lengths),
        st.tuples(st.integers(1, 40), st.integers(1, 40)),
        st.tuples(st.booleans(), st.booleans(), st.sampled_from([1, 7, 128])),
        st.sampled_from([0.02, 0.5, 0.98]),
        st.integers(1, 5),
    )
    def check(counts, sizes, layout, density, thread_count):
        (batch, kv_heads, group, q_len, kv_len), (by_row, by_head, grain) = counts, layout
        torch.manual_seed(0)
        cells = torch.rand(2, 6, q_len // grain + 1, kv_len // grain + 1) < density

        def mask_mod(b, h, q, k):
            return cells[b if by_row else 0, h if by_head else 0, q // grain, k // grain]

        heads = torch.arange(kv_heads * group)[:, None, None]
        visible = mask_mod(torch.arange(batch)[:, None, None, None], heads, *indices(q_len, kv_len))
        shape = {"batch": batch, "heads": len(heads), "kv_heads": kv_heads}
        threads(thread_count)
        assert_matches(
            cases.attend("tiled", fz.from_flex(mask_mod), q_offset=0, scale=-0.4),
            lambda *x: dense_attention(*x, visible, scale=-0.4),
            make_qkv(q_len, kv_len, dim=sizes[0], v_dim=sizes[1], **shape),
        )

    check()


@pytest.mark.usefixtures("only_native")
def test_threads_give_the_same_bits_each_time(threads):
    threads(4)
    cases.gradients_of_everything("tiled", {})
    layer = fz.Attention(fz.causal() & fz.t5_bias(), 3)
    qkv = make_qkv(700, heads=3, kv_heads=1, dtype=torch.float32)
    first, *others = (with_gradients(layer(*qkv), [*qkv, *layer.parameters()]) for _ in range(4))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.usefixtures("only_native")
def test_nan_at_hidden_pairs_reaches_no_gradient():
    q, k = indices(200)

    def ours(query, key, value, rate):
        change = fz.from_flex(score_mod=lambda s, b, h, q, k: s * (rate * (q - k + 1)).sqrt())
        return fz.attention(query, key, value, fz.causal() & change)

    def dense(query, key, value, rate):
        factor = (rate * (q - k + 1).clamp(min=1)).sqrt()
        return dense_attention(query, key, value, k <= q, lambda s: s * factor)[0]

    assert_matches(ours, dense, [*make_qkv(200), torch.tensor(0.1).double().requires_grad_()])


@pytest.mark.usefixtures("only_native")
def test_a_visible_nan_shows_in_its_own_rows():
    q, k, v = (x.detach() for x in make_qkv(100))
    k[0, 0, 40] = math.nan
    options = {"return_lse": True, "return_max_logits": True}
    out, lse, largest = fz.attention(q, k, v, fz.sliding_window(5), **options)
    expected = torch.zeros(1, 2, 100, dtype=torch.bool)
    expected[0, 0, 40:45] = True
    assert torch.equal(out.isnan().any(3), expected) and torch.equal(lse.isnan(), expected)
    assert largest.isnan().tolist() == [True, False]


@pytest.mark.usefixtures("only_native")
def test_a_learned_table_of_pairs():
    q, k = indices(1030)
    torch.manual_seed(0)
    bias = torch.randn(1030, 1030, dtype=torch.float64, requires_grad=True)

    def ours(query, key, value, bias):
        change = fz.from_flex(score_mod=lambda s, b, h, q, k: s * bias[k, q] + (q - k) / 9)
        return fz.attention(query, key, value, fz.sliding_window(70) & change)

    def dense(query, key, value, bias):
        visible = (k <= q) & (q - k < 70)
        return dense_attention(query, key, value, visible, lambda s: s * bias.T + (q - k) / 9)[0]

    assert_matches(ours, dense, [*make_qkv(1030, heads=1, dim=4), bias])


def test_what_the_kernel_cannot_take_goes_to_the_matrix_products(monkeypatch):
    q, k = indices(130)
    erf = fz.causal() & fz.from_flex(score_mod=lambda s, b, h, q, k: s.erf())
    want = lambda *x: dense_attention(*x, k <= q, torch.erf)  # noqa: E731
    assert_matches(cases.attend("tiled", erf), want, make_qkv(130))
    monkeypatch.setattr(native.passes, "MOST_TOTALS", 0)  # backward alone
    cases.gradients_of_everything("tiled", {})
    monkeypatch.setattr(native.tiles, "MOST_BYTES", 0)
    cases.packed_window("tiled", {})


@pytest.mark.parametrize("command", ["no-such-compiler", "false", "c++ --no-such-flag", "'"])
def test_a_broken_compiler_is_named_once(command, monkeypatch):
    monkeypatch.setenv("CXX", command)
    with pytest.warns(UserWarning, match="could not build CPU code") as caught:
        cases.packed_window("tiled", {})
        cases.packed_window("tiled", {"dtype": torch.float32})
    assert len(caught) == 1


def test_builds_are_kept_and_need_no_writable_cache(tmp_path, monkeypatch):
    def answer(number):
        compiler._library.cache_clear()
        return compiler.library(f'extern "C" int answer() {{ return {number}; }}', ()).answer()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert answer(1) == 1
    (kept,) = tmp_path.rglob("*.so")
    written = kept.stat().st_mtime_ns
    assert answer(1) == 1 and kept.stat().st_mtime_ns == written
    monkeypatch.setenv("XDG_CACHE_HOME", str(kept))  # a file, so no folder can be made in it
    assert answer(2) == 2


def test_a_damaged_build_is_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    source = 'extern "C" int answer() { return 3; }'
    compiler.library(source, ())
    (kept,) = tmp_path.rglob("*.so")
    whole = kept.read_bytes()
    kept.unlink()  # this process has it mapped
    kept.write_bytes(whole[: len(whole) // 3])
    compiler._library.cache_clear()
    assert compiler.library(source, ()).answer() == 3
    assert len(whole) in [path.stat().st_size for path in tmp_path.rglob("*.so")]


def test_few_queries_do_not_copy_a_long_cache(monkeypatch):
    monkeypatch.delattr(native.calls, "run")
    q, k = indices(16, 4000, 3984)
    assert_matches(
        cases.attend("tiled", fz.sliding_window(64), q_offset="end"),
        lambda *x: dense_attention(*x, (k <= q) & (q - k < 64)),
        make_qkv(16, 4000, dtype=torch.bfloat16),
    )


def test_copies_of_the_keys_gradients_do_not_grow_with_the_threads():
    k = torch.empty(1, 1, 1 << 17, 128, device="meta")
    assert native.parts_for(k, k, 64) == 2
    assert native.parts_for(k.expand(1, 32, -1, -1), k, 64) == 64
    assert native.parts_for(k[:, :, :4096], k[:, :, :4096], 16) == 16


def test_many_lookups_in_a_large_table_fit_the_stack(monkeypatch):
    monkeypatch.setattr(counter, "LEAST_TILES", 1)
    codes, tag = torch.arange(22000 * 80).view(-1, 80), torch.full((512,), 300 * 80 + 79)
    plan = fz.plan(fz.from_flex(lambda b, h, q, k: (codes[(q - k).abs()] == tag[q]).any()), 512)
    apart = (torch.arange(4)[:, None] - torch.arange(4)).abs()
    assert plan.tiles.dense()[0, 0].tolist() == (apart >= 2).tolist()


def test_it_leaves_to_sdpa_what_that_does_faster(monkeypatch, threads):
    def wins(shape, mask=K <= Q):
        return tiled.beats_sdpa(Program(Mask(mask, shape.pairs)), shape)

    long = Shape(1, 2, 1024, 1024, 2, 64, 64, torch.float32, torch.device("cpu"), False, 1.0)
    half, cpu = long._replace(dtype=torch.bfloat16), {"avx2": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    threads(2)
    assert wins(long) and wins(half)
    assert not wins(long._replace(batch=512, q_len=1))
    assert not wins(long._replace(q_len=128, kv_len=128))
    assert not wins(long._replace(heads=1, q_len=128, kv_len=1 << 14))
    wide = long._replace(head_dim=128, v_head_dim=128)
    assert wins(wide) and wins(long, K >= 0) and not wins(wide, K >= 0)
    cpu["amx_bf16"] = True
    assert wins(long) and not wins(half)
    monkeypatch.setenv("CXX", "")
    assert not wins(long)


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="SDPA keeps it there")
def test_auto_takes_it_for_long_causal_attention_if_there_is_a_compiler(monkeypatch, threads):
    threads(1)
    qkv, (q, k) = make_qkv(600, dtype=torch.float32), indices(600)
    for name in ("tiled", "sdpa"):
        plan = fz.plan("causal()", 600)
        assert_matches(cases.attend("auto", plan), lambda *x: dense_attention(*x, k <= q), qkv)
        assert fz.backends.last_used() == name
        monkeypatch.setenv("CXX", "")
