"""`flexattn-zoo check`."""

import pytest
import torch
from typer.testing import CliRunner

from flexattn_zoo.cli import app


def check(*arguments):
    return CliRunner().invoke(app, ["check", "--backend", "tiled", "--ranks", "1", *arguments])


def test_a_note_exits_with_0_and_a_failure_with_1():
    noted = check("prefix_lm(4)", "-n", "5,12")
    assert noted.exit_code == 0 and noted.output.endswith("OK, with notes on future\n")
    failed = check("prefix_lm(4)", "-n", "12", "--forbid", "future")
    assert failed.exit_code == 1 and failed.output.endswith("FAILED: future\n")


def test_each_distinct_variant_of_a_config_gets_its_own_data(tmp_path):
    config, data = tmp_path / "layers.yaml", tmp_path / "data.pt"
    config.write_text("variant:\n- documents(causal())\n- same_expert()\n- documents(causal())\n")
    torch.save({"expert": torch.arange(7)[None] % 2}, data)
    result = check(str(config), "--data", str(data), "--documents", "4,6")
    assert result.exit_code == 0, result.output
    assert [result.output.count(f"runs at 1, {n} tokens") for n in (10, 7)] == [1, 1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tokens", "many"], "takes integers"),
        (["--forbid", "past"], "unknown 'past'"),
        (["--dtype", "int8"], "unknown --dtype"),
        (["--documents", "3,4"], "no variant reads them"),
    ],
)
def test_bad_input_exits_with_2(arguments, message):
    result = check("causal()", *arguments)
    assert result.exit_code == 2 and message in result.output


def test_a_function_in_a_file_runs_on_the_saved_arguments(tmp_path):
    file, data = tmp_path / "mine.py", tmp_path / "inputs.pt"
    file.write_text("def running(x): return x.cumsum(1)\ndef centred(x): return x - x.mean()\n")
    torch.save({"x": torch.randn(1, 20, 4)}, data)
    for name, code, text in [
        ("running", 0, "OK"),
        ("centred", 1, "FAILED: future"),
        ("missing", 2, "defines no 'missing'"),
    ]:
        result = CliRunner().invoke(app, ["check", f"{file}:{name}", "--data", str(data)])
        assert result.exit_code == code and text in result.output
    assert "--data FILE" in check(f"{file}:running").output
