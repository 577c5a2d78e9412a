"""Write a test as usual and have it run on every rank. Megatron never loads in pytest's process.

Such a test takes picklable parameters and no fixtures. It asserts after its last collective, or
else one rank's failure leaves the others waiting.
"""

import importlib

import pytest


def on_ranks(ranks):
    def mark(test):
        test.ranks = ranks
        return pytest.mark.slow(test)

    return mark


class Lazy:
    """A module that is imported at its first use, with Megatron on CPU."""

    def __init__(self, name):
        self.__name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") or attribute == "pytestmark":  # pytest's collection probes
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self.__name), attribute)


def call(module, name, arguments):
    """Returns the reason if the test skips."""
    importlib.import_module("tests.megatron.harness")
    try:
        getattr(importlib.import_module(module), name)(**arguments)
    except pytest.skip.Exception as skipped:
        return skipped.msg
    except pytest.fail.Exception as failure:  # not an Exception
        raise AssertionError(failure.msg) from failure
    return None
