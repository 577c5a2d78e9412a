"""`flexattn-zoo bench`, as a user calls it."""

import csv
import json
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from flexattn_zoo.bench import attention, peers
from flexattn_zoo.bench.results import Results
from flexattn_zoo.cli import app
from flexattn_zoo.variants import registry
from tests.bench.running import small_products

SMALL = ["--shape", "2x16", "--repeats", "2", "--device", "cpu"]
OWN = """
import flexattn_zoo as fz

@fz.mask
def same_voice(b, h, q, k, *, voice):
    return voice[b, q] == voice[b, k]
"""


def bench(*words):
    with small_products():
        return CliRunner().invoke(app, ["bench", *map(str, words)])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A sweep's JSON file, with its CSV file beside it."""
    path = tmp_path_factory.mktemp("bench") / "sweep.json"
    options = ["--peer", "sdpa-dense,varlen", "--json", path, "--csv", path.with_suffix(".csv")]
    result = bench("sliding_window(32)", "--tokens", "64,160", *SMALL, *options)
    assert result.exit_code == 0, result.output
    assert "varlen skipped: needs a GPU" in result.output and "[2/2]" in result.output
    return path


def test_the_files_hold_every_combination_and_the_machine(saved):
    content = json.loads(saved.read_text())
    expected = [(n, name) for n in (64, 160) for name in ("auto", "sdpa-dense", "varlen")]
    assert [(row["tokens"], row["contender"]) for row in content["rows"]] == expected
    assert content["format_version"] == 1 and content["complete"]
    assert content["environment"]["torch"] == torch.__version__ and content["environment"]["cpu"]
    lines = list(csv.DictReader(saved.with_suffix(".csv").read_text().splitlines()))
    assert [(int(line["tokens"]), line["contender"]) for line in lines] == expected
    assert float(lines[0]["forward_ms"]) == content["rows"][0]["forward_ms"]
    assert len(lines[0]["forward_samples_ms"].split()) == 2
    assert lines[2]["torch"] == torch.__version__ and lines[2]["reason"] == "needs a GPU"
    assert "sdpa-dense" in bench("show", saved).output


def test_names_stay_text_in_csv_and_plots(saved, tmp_path):
    pytest.importorskip("matplotlib")
    results = Results.load(saved)
    results.rows = [row | {"case": r"=1+$\nonsense$[/x]"} for row in results.rows[:2]]
    results.save_csv(tmp_path / "rows.csv")
    results.save_json(tmp_path / "rows.json")
    assert (tmp_path / "rows.csv").read_text().splitlines()[1].startswith("'=1+")
    assert "[/x]" in bench("show", tmp_path / "rows.json").output
    assert bench("plot", tmp_path / "rows.json", tmp_path / "bars.png").exit_code == 0
    assert (tmp_path / "bars.png").read_bytes().startswith(b"\x89PNG")


def test_a_plot_draws_the_files_figures(saved):
    pytest.importorskip("matplotlib")
    from flexattn_zoo.bench.plot import draw

    results = Results.load(saved)
    curve = draw(results, "tflops").axes[0].containers[0]
    own = [[row["tokens"], row["tflops"]] for row in results.rows if row["contender"] == "auto"]
    assert curve.get_label() == "flexattn_zoo" and curve.lines[0].get_xydata().tolist() == own


def test_compare_tells_a_change_from_noise(saved, tmp_path):
    results = Results.load(saved)
    for row in results.rows:
        row |= {"total_ms": 10, "total_spread_ms": 1}
    results.save_json(tmp_path / "before.json")
    results.rows[0]["total_ms"], results.rows[1]["total_ms"] = 20, 11
    results.rows[3] |= {"status": "wrong"}
    del results.rows[4]
    results.environment["torch"] = "0.1"
    results.save_json(tmp_path / "after.json")
    output = bench("compare", tmp_path / "before.json", tmp_path / "after.json").output
    ends = [" ".join(line.split()[2:]) for line in output.splitlines()[1:6]]
    assert ends[:2] == ["total_ms 10 20 2.00x slower", "total_ms 10 11 1.10x within noise"]
    assert ends[2:] == ["skipped skipped", "total_ms 10 wrong", "total_ms 10 absent"]
    assert "torch differs" in output


def test_an_interrupted_sweep_keeps_its_rows(tmp_path):
    measure = attention.measure

    def interrupted(cases, *args):
        if cases[0].tokens == 96:
            raise KeyboardInterrupt
        return measure(cases, *args)

    with mock.patch.object(attention, "measure", interrupted):
        result = bench("causal()", "-n", "64,96", *SMALL, "--peer=none", "--json", tmp_path / "r")
    results = Results.load(tmp_path / "r")
    assert result.exit_code == 130 and "not finished" in result.output
    assert [row["tokens"] for row in results.rows] == [64] and not results.complete


def test_a_failed_row_sets_the_exit_code():
    with mock.patch.dict(peers.PEERS, varlen=mock.Mock(side_effect=RuntimeError("broken"))):
        result = bench("causal()", "-n", "64", *SMALL, "--peer", "varlen")
    assert result.exit_code == 1 and "varlen failed: RuntimeError: broken" in result.output


def test_a_users_variant_with_its_data(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "factories", dict(registry.factories))
    (tmp_path / "own.py").write_text(OWN)
    torch.save({"voice": [[n % 4 for n in range(64)]]}, tmp_path / "data.pt")
    words = ["same_voice()", "--import", tmp_path / "own.py", "-n", "64", *SMALL, "--peer=none"]
    assert "--data voice=integers:N" in bench(*words).output
    assert bench(*words, "--data", tmp_path / "data.pt", "--json", tmp_path / "r").exit_code == 0
    assert Results.load(tmp_path / "r").rows[0]["pairs"] == 2 * 64 * 16


def test_listed_documents_set_the_length_as_in_the_other_commands(tmp_path):
    words = ["documents()", "--documents", "10, 30", *SMALL, "--peer=none", "--json"]
    for more, pairs in (([], 100 + 900), (["-n", "55"], 100 + 900 + 100 + 25)):
        assert bench(*words, tmp_path / "r", *more).exit_code == 0
        assert Results.load(tmp_path / "r").rows[0]["pairs"] == 2 * pairs


def test_a_reason_names_its_rows_briefly():
    result = bench("causal()", "chunked(8)", "-n", "16,32", *SMALL, "--peer", "sdpa-default")
    assert "sdpa-default on chunked(8) skipped: " in result.output
    assert "[4/4] chunked(8), 32" in result.output


def test_a_config_gives_its_layers_and_its_models_shape(tmp_path):
    model = "model: {heads: 2, kv_heads: 1, head_dim: 24, v_head_dim: 16}"
    (tmp_path / "m.yaml").write_text(f"variant: [chunked(8), chunked(8), causal()]\n{model}")
    options = ["--repeats=1", "--peer=none", "--device=cpu", "--json", tmp_path / "r"]
    assert bench(tmp_path / "m.yaml", "-n", "32", *options).exit_code == 0
    rows = [(row["variant"], row["shape"]) for row in Results.load(tmp_path / "r").rows]
    assert rows == [("chunked(8)", "2/1x24/16"), ("causal()", "2/1x24/16")]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--tokens 8", "give a variant"),
        ("casual()", "did you mean 'causal'"),
        ("causal() --tokens 8k", "--tokens takes integers"),
        ("causal() --tokens 0", "tokens must be an integer from 1"),
        ("causal() --repeats 0", "repeats must be an integer from 1"),
        ("causal() --shape 8/3x64", "3 must divide the 8 heads"),
        ("causal() --shape big", "such as 8x64"),
        ("causal() --dtype bf16", "unknown dtype"),
        ("causal() --backend tile", "did you mean 'tiled'"),
        ("causal() --device tpu", "unknown device"),
        ("causal() --layout zigzag", "torchrun"),
        ("causal() --documents 5,6", "--documents has no effect"),
        ("documents() --documents uniform:9:1", "uniform:SHORTEST:LONGEST"),
        ("causal() --data expert=normal", "no variant takes the data 'expert'"),
        ("same_expert() --data expert=integers:0", "integers:N"),
        ("same_expert() --data absent.pt", "cannot read absent.pt"),
        ("same_expert() --data other.json", "saved with torch.save"),
        ("same_expert() --learned expert", "cannot be learned"),
        ("causal() --json no/such/folder.json", "does not exist"),
        ("causal() --json same --csv same", "the same file"),
        ("--suite spares", "did you mean 'sparse'"),
        ("--suite sparse --only windows", "did you mean 'window'"),
        ("--suite ranks", "torchrun --nproc-per-node 2"),
        ("--suite planner --dtype float16", "unknown setting for planner 'dtype'"),
        ("show absent.json", "cannot read"),
        ("show other.json", "not a file that `bench --json` wrote"),
        ("show newer.json", "format version 2"),
        ("plot other.json picture.doc", "unknown picture format"),
    ],
)
def test_bad_input_gets_one_line(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.json").write_text("[1]")
    (tmp_path / "newer.json").write_text('{"format_version": 2}')
    result = bench(*words.split())
    assert result.exit_code == 2
    assert message in result.output and result.output.count("\n") == 1
