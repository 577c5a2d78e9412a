"""The notebooks run, and read well as they are stored."""

import json
import re
import runpy
from pathlib import Path

import nbformat
import pytest

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"

each_notebook = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda p: p.stem
)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def pictures(notebook):
    return sum("image/png" in output.get("data", ()) for output in outputs(notebook))


@pytest.mark.slow
@each_notebook
def test_it_runs_and_draws_the_stored_number_of_pictures(path, monkeypatch):
    if PRETRAINED in path.read_text(encoding="utf-8"):
        transformers = pytest.importorskip("transformers")
        try:
            for name in ("config.json", "tokenizer.json", "model.safetensors"):
                transformers.utils.cached_file(PRETRAINED, name)
        except OSError as error:
            pytest.skip(f"cannot download {PRETRAINED}: {error}")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # the kernel's own puts figures in outputs
    executed = runpy.run_path(str(FOLDER / "execute.py"))["execute"](path)
    assert pictures(executed) == pictures(nbformat.read(path, 4))
    if PRETRAINED in path.read_text(encoding="utf-8"):
        printed = re.findall(r"after token 64: +([\d.]+)", json.dumps(outputs(executed)))
        causal, window, with_first_tokens = map(float, printed)
        assert causal < with_first_tokens < window / 1.5  # what its text claims


@each_notebook
def test_it_is_stored_run_with_pictures_and_without_local_paths(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)), "run `make notebooks`"
    assert pictures(notebook)
    for output in outputs(notebook):
        text = output.get("text", "") + output.get("data", {}).get("text/plain", "")
        assert output.output_type != "error"
        assert not re.search(r"(?<![\w.])/\w+/|[A-Z]:\\", text), text


@each_notebook
def test_its_links_lead_somewhere(path):
    text = "".join(c.source for c in nbformat.read(path, 4).cells if c.cell_type == "markdown")
    for link in re.findall(r"\]\(([^):#]+)[)#]", text):
        assert (FOLDER / link).exists(), link
