"""What all commands share, and `list`."""

import subprocess
import sys

import pytest
from typer.testing import CliRunner

import flexattn_zoo as fz
from flexattn_zoo import shipped
from flexattn_zoo.cli import app
from flexattn_zoo.variants import catalog, registry
from tests.ranks import ROOT

OWN = '''
import flexattn_zoo as fz

@fz.mask
def listed_here(b, h, q, k, *, step: int = 2):
    """Reads [bold]ids[b, q][/b] :smile:."""
    return k % step == 0
'''


def invoke(*words):
    return CliRunner().invoke(app, list(map(str, words)))


def test_help_loads_no_torch():
    code = """
import sys
from typer.testing import CliRunner
from flexattn_zoo.cli import app
for words in "--help,--version,list -h,bench,bench plot --help,bench layer -h,compare".split(","):
    assert CliRunner().invoke(app, words).exit_code == 0, words
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_list_shows_every_entry_and_config():
    output = invoke("list").output
    assert set(catalog.__all__) <= {line.split()[0] for line in output.splitlines() if line.strip()}
    assert "sliding_window(64)" in output and "window_alibi" in output


def test_a_users_text_stays_text(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "factories", dict(registry.factories))
    (tmp_path / "own.py").write_text(OWN)
    output = invoke("list", "listed_here", "--import", tmp_path / "own.py").output
    assert "[bold]ids[b, q][/b] :smile:" in output and "listed_here(step)" in output
    assert "sliding_window" not in output


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "--import takes a Python file"),
        ("x = 1\nnever_defined", "own.py, line 2: NameError"),
        ("def (", "SyntaxError"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, content, message):
    if content:
        (tmp_path / "own.py").write_text(content)
    result = invoke("list", "--import", tmp_path / "own.py")
    assert result.exit_code == 2
    assert message in result.output and result.output.count("\n") == 1


def test_a_source_is_an_expression_a_file_or_a_shipped_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine (1).yaml").write_text("variant: full()")
    load = shipped.config
    assert load("causal()").variants == (fz.causal(),)
    assert load("mine (1).yaml").variants == (fz.full(),)
    assert load("window_alibi") == load("variants/window_alibi.yaml")
    for source, message in {
        "causal": "called",
        "window_alibo": "window_alibi",
        "a.py": "--import",
    }.items():
        with pytest.raises(ValueError, match=message):
            load(source)


def test_the_wheels_copies_come_first(tmp_path, monkeypatch):
    (tmp_path / "_shipped/benchmarks").mkdir(parents=True)
    (tmp_path / "_shipped/benchmarks/one.yaml").touch()
    monkeypatch.setattr(shipped, "_PACKAGE", tmp_path)
    assert shipped.find("benchmarks", "one") == tmp_path / "_shipped/benchmarks/one.yaml"


@pytest.mark.parametrize(
    "words",
    [
        "show block_lists -n 512",
        "explain block_lists",
        "check block_lists -n 400 --backend tiled --ranks 1 --batch 1 --heads 1",
        "bench block_lists -n 300,400 --shape 1x8 --peer none --repeats 1",
    ],
)
def test_a_catalog_name_stands_for_an_example_that_fits_the_length(words):
    done = CliRunner().invoke(app, words.split())
    assert done.exit_code == 0, done.output
