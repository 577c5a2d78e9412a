"""Run small sweeps in this process."""

from unittest import mock

from flexattn_zoo.bench import timing
from flexattn_zoo.bench.suite import Suite
from flexattn_zoo.bench.sweep import Sweep

SMALL = {"tokens": 300, "shape": "4/2x16", "documents": "uniform:40:120", "repeats": 1}


def small_products():
    return mock.patch.object(timing, "LONG_PRODUCT_MS", 0)


def rows_of(kind="attention", device="cpu", **settings):
    """The rows of one sweep, by contender, or by case where there are several."""
    defaults = SMALL | {"memory": False} if kind == "attention" else {"repeats": 1}
    with small_products():
        rows = Sweep(Suite("test", (defaults | settings,), kind=kind, device=device)).run().rows
    key = "case" if len({row["case"] for row in rows}) > 1 else "contender"
    return {row[key]: row for row in rows}
