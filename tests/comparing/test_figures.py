"""Saved runs side by side, and the figures of `compare` and `bench plot`."""

import itertools
import json

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from typer.testing import CliRunner

from flexattn_zoo.bench.plot import draw
from flexattn_zoo.bench.results import Results
from flexattn_zoo.cli import app
from flexattn_zoo.comparing.summary import Measure, Summary, of_files
from tests.ranks import ROOT


def run(folder, name, variant="causal()", seed=0, loss=2.0, **settings):
    steps = [{"tokens_per_second": speed} for speed in (1, 100, 300)]
    content = {"format": 1, "variant": variant, "seed": seed, "held_out_loss": loss, "steps": steps}
    content["settings"] = {"data": "a", "hidden_size": 64} | settings
    (folder / name).write_text(json.dumps(content))
    return folder / name


def texts(figure):
    """Those that are drawn."""
    found = [*figure.texts]
    for axes in figure.axes:
        low, high = axes.get_xlim()
        ticks = [t for t in axes.get_xticklabels() if low <= t.get_position()[0] <= high]
        found += [*axes.texts, *ticks, *axes.get_yticklabels(), axes.xaxis.label, axes._left_title]
    return [text for text in found if text.get_text()]


def test_seeds_share_a_row_and_other_settings_do_not(tmp_path):
    files = [run(tmp_path, f"{n}.json", seed=n, loss=x) for n, x in enumerate([2.0, 2.5, 2.1])]
    found = of_files([*files, run(tmp_path, "wide.json", loss=1.5, hidden_size=128)])
    assert found.sheet().lines == [
        ["causal(), hidden size 64", "2.200 (2.000 to 2.500)", "200 ±0%"],
        ["causal(), hidden size 128", "1.500", "200"],
    ]
    drawn = [list(line.get_xdata()) for line in found.figure().axes[0].lines]
    assert drawn == [[pytest.approx(2.2)], [2.0, 2.1, 2.5], [1.5]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({}, "both causal() with seed 0"),
        ({"seed": 1, "data": "b"}, "different data"),
        ({"seed": 1, "loss": float("nan")}, "diverged"),
        ({"seed": 1, "loss": "low"}, "wrong type"),
        ('{"format": 1, "backend": "tiled", "steps": []}', "has no held_out_loss"),
        ('{"format_version": 2}', "format version 2"),
        ('{"format_version": 1, "kind": "attention"}', "not a file that `compare --json`"),
        ("[1]", "not a file that `compare --json`"),
    ],
)
def test_files_that_do_not_compare_get_one_line(content, message, tmp_path):
    if isinstance(content, str):
        (tmp_path / "b.json").write_text(content)
    else:
        run(tmp_path, "b.json", **content)
    files = [str(run(tmp_path, "a.json")), str(tmp_path / "b.json")]
    result = CliRunner().invoke(app, ["compare", "show", *files])
    assert result.exit_code == 2 and message in result.output and result.output.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize("wide", [False, True])
def test_no_text_overlaps_or_leaves_the_page(wide):
    names = ["Model's own attention", "documents(sliding_window(4096) & alibi() & softcap(50.0))"]
    measures = [
        Measure("Perplexity", [[8.1], [4000.0], []], "{:,.2f}".format, is_quality=True),
        Measure("Prefill (tokens/s)", [[21e3, 24e3], [182e3, 19e4], []]),
        Measure("Decoding (tokens/s)", [[31, 32], [35, 36], []]),
        Measure("KV cache (MB)", [[17180], [2147], []]),
    ]
    figure = Summary([*names, r"$\x$"], measures, "A caption. " * 14, [], True).figure(wide)
    FigureCanvasAgg(figure).draw()
    boxes = [(text.get_text(), text.get_window_extent()) for text in texts(figure)]
    assert len(boxes) > 25 and min(text.get_fontsize() for text in texts(figure)) >= 6.5
    assert not [(a, b) for (a, x), (b, y) in itertools.combinations(boxes, 2) if x.overlaps(y)]
    assert all(figure.bbox.count_contains(box.corners()) == 4 for _, box in boxes)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[8192], [2048, 8192]])
def test_bench_plot_has_one_scale_and_words(lengths):
    results = Results.load(ROOT / "benchmarks/results/sparse.json")
    results.rows = [row | {"tokens": n} for row in results.rows for n in lengths]
    figure = draw(results)
    limits = {axes.get_ylim() if lengths[1:] else axes.get_xlim() for axes in figure.axes}
    assert len(figure.axes) > 3 and len(limits) == 1
    labels = "".join(axes.get_xlabel() + axes.get_ylabel() for axes in figure.axes)
    assert "Time (ms)" in labels and "_" not in labels
