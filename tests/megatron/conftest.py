"""Runs the tests marked `@on_ranks(n)` inside n processes: one launch for all that share an n."""

import functools

import pytest

from tests.megatron.remote import call
from tests.ranks import launch


@functools.cache
def _outcomes(session, ranks):
    cases = {
        item.nodeid: (call, item.function.__module__, item.function.__name__, _arguments(item))
        for item in session.items
        if getattr(getattr(item, "function", None), "ranks", None) == ranks
    }
    return launch(ranks, cases)


def _arguments(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    ranks = getattr(pyfuncitem.function, "ranks", None)
    if ranks is None:
        return None
    reason_to_skip = _outcomes(pyfuncitem.session, ranks)[pyfuncitem.nodeid][0]
    if reason_to_skip:
        pytest.skip(reason_to_skip)
    return True
