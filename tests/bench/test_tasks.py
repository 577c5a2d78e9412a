from unittest import mock

import pytest
import torch

import flexattn_zoo as fz
from flexattn_zoo import sparse
from flexattn_zoo.bench.case import Case
from flexattn_zoo.bench.tasks import selection
from tests.bench.running import rows_of

SMALL = {"tokens": 150, "shape": "4/2x16", "memory": False}


@pytest.mark.parametrize("task", ["dsa", "nsa"])
def test_a_method_is_checked_and_timed_beside_its_peers(task):
    contenders = ["auto", "sdpa-default", "dense-mask"]
    rows = rows_of("tasks", variants=[task], contenders=contenders, **SMALL)
    statuses = ["ok", "ok", "ok" if task == "dsa" else "skipped"]
    assert [row["status"] for row in rows.values()] == statuses
    assert rows["auto"]["total_ms"] > 0 and rows["auto"]["error"] < 1e-5


def test_a_wrong_method_is_not_timed():
    def nsa(*x, backend, real=sparse.nsa, **where):
        return real(*x, window=512 if backend == "reference" else 9, backend=backend, **where)

    with mock.patch.object(sparse, "nsa", nsa):
        row = rows_of("tasks", variants=["nsa"], contenders=["auto"], **SMALL)["auto"]
    assert row["status"] == "wrong" and "total_ms" not in row


def test_the_dense_mask_way_does_all_of_dsas_work(monkeypatch):
    monkeypatch.setattr(selection, "STRIP", 64)
    task = selection.Dsa(Case("tasks", "dsa", "dsa", (), 150, 2, "4/2x16"), torch.device("cpu"))
    task.count = 20
    for x in task.leaves[3:5]:
        x.detach().abs_()  # no ties at 0, which torch.topk breaks as it likes
    ours = task.checked({"contender": "auto"})()
    torch.testing.assert_close(task.in_strips()[1], list(ours[1]), rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_a_tree_of_answers_is_checked_against_separate_sequences():
    pytest.importorskip("transformers")
    sizes = SMALL | {"tokens": 24, "batch": 3}
    rows = rows_of("tasks", variants=["answers"], contenders=["auto", "sdpa-default"], **sizes)
    assert [row["status"] for row in rows.values()] == ["ok", "ok"] and rows["auto"]["error"] < 1e-5
    with mock.patch(
        "flexattn_zoo.hf.site.along_paths", lambda v, *_: v & fz.prefix_tree() & fz.alibi()
    ):
        row = rows_of("tasks", variants=["answers"], contenders=["auto"], **sizes)["auto"]
    assert row["status"] == "wrong"


def test_an_unknown_task_is_named():
    with pytest.raises(ValueError, match="unknown task 'das'"):
        rows_of("tasks", variants=["das"])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["statistics", "forward"])
def test_statistics_and_their_yardstick_are_checked_and_timed(task):
    row = rows_of("tasks", variants=[task], contenders=["auto"], **SMALL)["auto"]
    assert row["status"] == "ok" and row["total_ms"] > 0 and row["error"] < 1e-5


@pytest.mark.slow
def test_generation_reports_its_cache(monkeypatch):
    pytest.importorskip("transformers")
    for name, value in {"WINDOW": 24, "TIMED": 4, "LAYERS": 1}.items():
        monkeypatch.setattr(f"flexattn_zoo.bench.tasks.generation.{name}", value)
    options = SMALL | {"tokens": 40, "contenders": ["auto", "sdpa-default"]}
    rows = rows_of("tasks", variants=["streaming"], **options)
    assert [row["status"] for row in rows.values()] == ["ok", "ok"]
    assert rows["auto"]["cache_mb"] == pytest.approx(28 * 2 * 2 * 16 * 4 / 1e6, rel=0.01)
