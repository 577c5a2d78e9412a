"""The notebooks run, and read well as they are stored."""

import itertools
import json
import re
import runpy
import shlex
import subprocess
import tomllib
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


def code(name, until=None):
    """The notebook's code cells, up to a heading."""
    cells = nbformat.read(FOLDER / f"{name}.ipynb", 4).cells
    cells = itertools.takewhile(lambda cell: not (until and cell.source.startswith(until)), cells)
    return [cell.source for cell in cells if cell.cell_type == "code"]


def edited(sources, *edits):
    for old, new in edits:
        assert "".join(sources).count(old) == 1, old
        sources = [source.replace(old, new) for source in sources]
    return sources


@pytest.fixture
def execute(monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)  # the kernel's own puts figures in outputs
    return runpy.run_path(str(FOLDER / "execute.py"))["execute"]


@pytest.fixture
def run_all(execute, tmp_path):
    """Runs the lists of cells one after another in one kernel, and gives each list's outputs."""

    def run(*runs):
        cells = [nbformat.v4.new_code_cell(source) for sources in runs for source in sources]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "runs.ipynb")
        done = iter(execute(tmp_path / "runs.ipynb").cells)
        return [[output for _ in sources for output in next(done).outputs] for sources in runs]

    return run


@pytest.mark.slow
@each_notebook
def test_it_runs_and_draws_the_stored_number_of_pictures(path, execute):
    if PRETRAINED in path.read_text(encoding="utf-8"):
        transformers = pytest.importorskip("transformers")
        try:
            for name in ("config.json", "tokenizer.json", "model.safetensors"):
                transformers.utils.cached_file(PRETRAINED, name)
        except OSError as error:
            pytest.skip(f"cannot download {PRETRAINED}: {error}")
    executed = execute(path)
    assert "FAIL" not in str([o.get("data", {}).get("text/html") for o in outputs(executed)])
    assert pictures(executed) == pictures(nbformat.read(path, 4))
    if PRETRAINED in path.read_text(encoding="utf-8"):
        table = next(o.text for o in outputs(executed) if "Perplexity" in o.get("text", ""))
        printed = re.findall(r"^\S.*?  +([\d.]+) ", table, re.MULTILINE)
        causal, window, with_first_tokens = map(float, printed)
        assert causal < with_first_tokens < window / 1.5  # what its text claims
        assert len(re.findall(r"\(0\.2\dx\) *$", table, re.MULTILINE)) == 2  # the cache
    if path.stem == "6_learned_selection":
        taught, blind = map(int, re.findall(r"chosen (\d+)%", json.dumps(outputs(executed))))
        assert taught > 75 and blind < 35 and len(code(path.stem)[1].splitlines()) < 20


@pytest.mark.slow
def test_the_mask_of_notebook_2_can_be_changed(run_all):
    cells = edited(code("2_your_own_mask"), ("steps=60", "steps=1"), ("timeit(2)", "timeit(1)"))
    formula = "(k <= q) & ((q - k < size) | marked[b, k])"
    without_data = edited(
        cells, (formula, "(q - k).abs() < size * (h + 1)"), ("int, marked", "int")
    )
    narrower = edited(cells, ("size=32", "size=8"), ("| marked[b, k]", "| marked[b, q]"))
    first, second = map(str, run_all(without_data, narrower))
    assert "FAILED: future" in first and "remember(8)" in second and "FAILED" not in second


@pytest.mark.slow
def test_the_variant_of_notebook_3_can_be_changed(run_all):
    cells = edited(code("3_context_parallelism", "## It depends"), ("131_072", "8192"))
    own = "fz.documents(fz.causal())"
    routes = ("data = {}", "data = {'expert': torch.arange(tokens)[None] % 4}")
    runs = {
        "sliding_window(512) & alibi()": edited(cells, (own, "'sliding_window(512) & alibi()'")),
        "same_expert()": edited(cells, (own, "fz.same_expert()"), routes),
    }
    for text, shown in zip(runs, run_all(*runs.values()), strict=True):
        drawn = [o.data["text/plain"] for o in shown if "image/png" in o.get("data", ())]
        assert len(drawn) == 3 and all(plan.startswith(f"<Plan of {text}") for plan in drawn)


@pytest.mark.slow
def test_notebook_5_runs_twice_in_one_kernel(run_all):
    cells = code("5_megatron_and_benchmarks", "## Reading")  # the rest is other processes
    first, second = (re.findall(r"loss ([\d.]+)", str(run)) for run in run_all(cells, cells))
    assert len(first) == 5 and first == second


def test_make_lab_installs_jupyterlab_and_serves_the_manual_too(tmp_path):
    command = ["make", "--dry-run", "--no-print-directory", "lab", f"VENV={tmp_path}", "ARGS="]
    steps = subprocess.check_output(command, cwd=FOLDER.parent, text=True).splitlines()
    extras = tomllib.loads((FOLDER.parent / "pyproject.toml").read_text())["project"]
    assert "jupyterlab" in extras["optional-dependencies"]["notebooks"]
    assert any("pip install" in step and "[notebooks]" in step for step in steps)
    launch = shlex.split(steps[-1])
    assert launch[0] == f"{tmp_path}/bin/jupyter-lab" and "--ServerApp.root_dir=." in launch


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
