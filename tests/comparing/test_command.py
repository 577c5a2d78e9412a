"""`flexattn-zoo compare` on small real models, which are saved in folders."""

import json
import math
import random
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from typer.testing import CliRunner

import flexattn_zoo as fz
from flexattn_zoo import hf
from flexattn_zoo.cli import app
from flexattn_zoo.comparing import measures
from flexattn_zoo.comparing.text import read_text
from flexattn_zoo.hf import shrinking, with_flex_attention
from flexattn_zoo.variants import registry

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
pytestmark = pytest.mark.slow

START, WORDS = 0, ["<s>", "<unk>", *(f"w{n}" for n in range(59))]
TOKENS = random.Random(0).choices(range(2, len(WORDS)), k=150)
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 128}
BYTES_A_TOKEN = 2 * 2 * 16 * 4  # layers, K and V, one head, float32
OWN = """
import flexattn_zoo as fz

@fz.mask
def peeks_late(b, h, q, k):
    return (k <= q) | ((h == 1) & (q == 40) & (k == 41))

@fz.score
def overflows(score, b, h, q, k):
    return score / (q - k)
"""


def build(kind="llama", **settings):
    torch.manual_seed(0)
    settings |= {"vocab_size": len(WORDS), "initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(kind, **(SIZES | settings))
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def save(model, folder, adds_start=False):
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>")
    inner = tokenizers.Tokenizer(words)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    if adds_start:
        template = tokenizers.processors.TemplateProcessing
        inner.post_processor = template(single="<s> $A", special_tokens=[("<s>", START)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COLUMNS", raising=False)
    monkeypatch.setattr(registry, "factories", dict(registry.factories))
    (tmp_path / "text.txt").write_text(" ".join(WORDS[n] for n in TOKENS))
    (tmp_path / "own.py").write_text(OWN)
    save(build(), tmp_path / "model")


def compare(*variants, options=""):
    usual = "--model model --text text.txt --device cpu --context 48 --decode 2 --repeats 0"
    words = [*variants, *usual.split(), "--json", "out.json", *options.split()]
    return CliRunner().invoke(app, ["compare", *words])


def saved(result=None, code=0):
    assert result is None or result.exit_code == code, result.output
    with open("out.json") as file:
        return json.load(file)


@torch.no_grad()
def plain_perplexity(model, start, stride, window):
    """Eager attention under a dense mask, and a note of which tokens have been scored."""
    losses, body = {}, 48 - len(start)
    distance = torch.arange(48)[:, None] - torch.arange(48)
    mask = torch.where((distance >= 0) & (distance < window), 0.0, -math.inf)[None, None]
    for first in range(0, len(TOKENS) - body + 1, stride):
        ids = start + TOKENS[first : first + body]
        logs = model(torch.tensor([ids]), attention_mask=mask).logits[0].double().log_softmax(1)
        for place in range(1, 48):
            losses.setdefault(first + place - len(start), -logs[place - 1, ids[place]].item())
    return math.exp(sum(losses.values()) / len(losses)), len(losses)


@pytest.mark.parametrize(
    ("kind", "start", "stride"), [("llama", [], None), ("llama", [], 20), ("granite", [0], None)]
)
def test_perplexity_equals_a_plain_computation(kind, start, stride, monkeypatch):
    model = build(kind, logits_scaling=3.0)  # Granite's head divides by that
    save(model, "model", adds_start=bool(start))
    monkeypatch.setattr(measures, "MAX_LOGITS", 10 * len(WORDS))
    found = saved(compare("sliding_window(8)", options=f"--stride {stride}" * bool(stride)))
    for row, window in zip(found["rows"], (48, 8), strict=True):
        expected, count = plain_perplexity(model, start, stride or 48 - len(start), window)
        assert row["perplexity"] == pytest.approx(expected, rel=1e-5)
        assert found["settings"]["scored_tokens"] == count
    assert abs(found["rows"][0]["loss"] - found["rows"][1]["loss"]) > 1e-3


def test_logits_come_in_parts_and_the_layers_run_once(monkeypatch):
    model, rows, passes = build(), [], []
    model.model.layers[0].register_forward_hook(lambda *_: passes.append(1))

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **(kwargs or {}))
            if isinstance(out, torch.Tensor) and out.shape[-1:] == (len(WORDS),):
                rows.append(out.numel() // len(WORDS))
            return out

    monkeypatch.setattr(measures, "MAX_LOGITS", 10 * len(WORDS))
    with Watch(), torch.no_grad():
        measures.summed_loss(model, torch.tensor([TOKENS[:100]]), 99)
    assert max(rows) == 10 and passes == [1] and "forward" not in vars(model.model)


def test_the_table_the_file_and_the_figures(tmp_path):
    name = r"[/b] $\x$ :smile:"
    options = "--repeats 2 --batch 2 --context 128 --plot a.svg --plot a.pdf"
    result = compare(f"{name}=sliding_window(8)", "causal()", options=options)
    found = saved(result)
    own, window, causal = found["rows"]
    assert found["format_version"] == 1 and found["complete"]
    assert [row["variants"] for row in found["rows"]] == [[], ["sliding_window(8)"], ["causal()"]]
    assert causal["perplexity"] == pytest.approx(own["perplexity"], rel=1e-5)
    assert own["cache_bytes"] == 2 * 128 * BYTES_A_TOKEN
    assert 2 * 7 * BYTES_A_TOKEN <= window["cache_bytes"] < own["cache_bytes"] / 2
    for row in found["rows"]:
        assert len(row["prefill_tokens_per_second"]) == len(row["decode_tokens_per_second"]) == 2
    assert name in result.stdout and f"{window['perplexity']:.2f}" in result.stdout
    assert "Timing, round 2 of 2" in result.stderr
    assert name in (tmp_path / "a.svg").read_text()
    assert b"/Type3" not in (tmp_path / "a.pdf").read_bytes()
    assert CliRunner().invoke(app, "compare show out.json").stdout == result.stdout


@pytest.mark.parametrize(
    ("during", "call", "rows", "rounds"), [("summed_loss", 8, 2, 0), ("generation", 8, 3, 1)]
)
def test_ctrl_c_keeps_finished_rows_and_whole_rounds(during, call, rows, rounds, monkeypatch):
    real, calls = getattr(measures, during), []

    def interrupted(*args):
        calls.append(1)
        if len(calls) == call:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(measures, during, interrupted)
    result = compare("sliding_window(8)", "chunked(8)", options="--repeats 3")
    found = saved(result, code=130)
    assert not found["complete"] and "not finished" in result.stdout
    samples = [len(row.get("decode_tokens_per_second", ())) for row in found["rows"]]
    assert samples == [rounds] * rows and all(row["perplexity"] > 1 for row in found["rows"])


def test_untrained_parameters_are_flagged_and_trained_ones_are_read(tmp_path):
    (tmp_path / "wide.yaml").write_text("variant: sliding_window(48)\nlayout: zigzag")
    result = compare("causal() & sinks()", "wide.yaml")
    _, sinks, wide = saved(result)["rows"]
    assert sinks["untrained"] == ["sinks_logits"] and "sinks() (untrained)" in result.stdout
    assert result.stderr.index("untrained") < result.stderr.index("perplexity")
    assert "layout" in wide["notes"][0] and "equals causal()" in wide["notes"][1]

    model = with_flex_attention(build(), "causal() & sinks()")
    for layer in model.model.layers:
        layer.self_attn.flex_attention.sinks_logits.data.fill_(3)
    save(model, "model")
    own, trained = saved(compare("causal() & sinks()", options="--windows 1"))["rows"]
    assert "saved with a variant" in own["notes"][0]
    ids = torch.tensor([TOKENS[:48]])
    assert not trained["untrained"]
    assert trained["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5)


def test_a_loss_that_is_not_finite_fails_its_row_alone():
    options = "--import own.py --windows 1"
    rows = saved(compare("causal() & overflows()", "chunked(8)", options=options), code=1)["rows"]
    assert [row["status"] for row in rows] == ["ok", "failed", "ok"] and "nan" in rows[1]["reason"]


def test_a_text_reads_the_same_however_it_was_saved(tmp_path):
    (tmp_path / "windows.txt").write_bytes(b"\xef\xbb\xbfcaf\xc3\xa9\r\n\r\nb\r\n")
    assert read_text(tmp_path / "windows.txt") == "café\n\nb\n"


@pytest.mark.parametrize(
    ("variant", "options", "message"),
    [
        ("alibi()", "", "see later ones"),
        ("future.yaml", "", "see later ones"),
        ("peeks_late()", "--import own.py", "see later ones"),
        ("causal() & same_expert()", "", "reads the data 'expert'"),
        ("causal()", "--text empty.txt", "is empty"),
        ("causal()", "--text short.txt", "too short: it has 3 tokens"),
        ("causal()", "--text latin.txt", "line 2 has the byte 0xe9"),
        ("causal()", "--text wide.txt", "NUL bytes"),
        ("causal()", "--text model/model.safetensors", "not UTF-8 text"),
        ("causal()", "--text absent.txt", "No such file"),
        ("causal()", "--model ./absent", "not a folder with a config.json"),
        ("causal()", "--model bert", "decoder-only"),
        ("causal()", "--model mamba", "has no attention"),
        ("causal()", "--model remote", "--trust-remote-code"),
        ("causal()", "--context 129", "beyond the model's 128 positions"),
        ("causal()", "--stride 49", "would skip tokens"),
        ("causal()", "--decode 48", "leaves no prompt"),
        ("causal()", "--json absent/out.json", "does not exist"),
        ("causal()", "--json text.txt", "would be overwritten"),
        ("causal()", "--plot a.doc", "unknown picture format"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(variant, options, message, tmp_path):
    remote = {"model_type": "remote", "auto_map": {"AutoConfig": "code.Config"}}
    for name, content in {
        "future.yaml": b"variant: prefix_lm(4)\nallow_future: true",
        "empty.txt": b"\xef\xbb\xbf \r\n",
        "short.txt": b"w1 w2 w3",
        "latin.txt": "w1\ncafé".encode("latin-1"),
        "wide.txt": "w1 w2".encode("utf-16-le"),
        "model/model.safetensors": b"\x89\xff",
        "bert/config.json": b'{"model_type": "bert"}',
        "mamba/config.json": b'{"model_type": "mamba"}',
        "remote/config.json": json.dumps(remote).encode(),
        "remote/code.py": b"raise SystemExit(9)",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    result = compare(variant, options=options)
    assert result.exit_code == 2 and message in result.stderr, result.output
    assert "weights" not in result.stderr and not (tmp_path / "out.json").exists()


def test_a_variant_that_the_model_refuses_stops_it_before_any_scoring():
    save(build("mistral", sliding_window=16), "model")
    result = compare("causal()", "sliding_window(32)")
    assert result.exit_code == 2 and "window of 16 keys" in result.stderr
    assert "perplexity" not in result.output


@torch.no_grad()
def test_a_mask_of_ones_own_is_timed_with_one_trace_as_generate_runs_it():
    model = with_flex_attention(build(), fz.from_flex(lambda b, h, q, k: (k <= q) & (q - k < 4)))
    with mock.patch.object(shrinking, "Rule", wraps=shrinking.Rule) as traced:
        found = measures.generation(model, torch.tensor([TOKENS[:20]]), 5, hf.ShrinkingCache(model))
    assert traced.call_count == 1 and found.cache_bytes == 4 * BYTES_A_TOKEN
