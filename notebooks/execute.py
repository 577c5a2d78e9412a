"""Run the notebooks and store their outputs: `make notebooks`, or name some of them."""

import sys
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent
SECONDS_A_CELL = 240
WIDGET = "application/vnd.jupyter.widget-view+json"


def execute(path):
    notebook = nbformat.read(path, as_version=4)
    options = {"record_timing": False, "coalesce_streams": True, "store_widget_state": False}
    options["resources"] = {"metadata": {"path": str(FOLDER)}}
    client = NotebookClient(notebook, timeout=SECONDS_A_CELL, **options)
    # Playing a widget's front end can deadlock nbclient. Without, a slider's picture is stored too.
    client.widget_registry = {}
    client.execute()
    for output in (output for cell in notebook.cells for output in cell.get("outputs", ())):
        if output.output_type == "error":  # `interact` shows an error rather than raising it
            raise RuntimeError("\n".join(output.traceback))
    return notebook


def store(notebook, path):
    """Without widgets, which need a kernel, and stderr, whose warnings name local paths."""
    for cell in notebook.cells:
        if cell.cell_type == "code":
            kept = (output for output in cell.outputs if output.get("name") != "stderr")
            cell.outputs = [output for output in kept if WIDGET not in output.get("data", ())]
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in [Path(name) for name in sys.argv[1:]] or sorted(FOLDER.glob("*.ipynb")):
        started = time.monotonic()
        store(execute(path), path)
        print(f"{path.name}: {time.monotonic() - started:.0f} s", flush=True)
