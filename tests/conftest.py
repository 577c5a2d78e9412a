"""Keep every test, and the processes that it starts, away from the user's own cache folder."""

import os
from pathlib import Path

import pytest

os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parent.parent / ".pytest_cache" / "home")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests that share a launch go to one worker: a file's, or Megatron's on as many ranks."""
    for item in items if config.pluginmanager.hasplugin("xdist") else ():
        ranks = getattr(getattr(item, "function", None), "ranks", None)
        item.add_marker(pytest.mark.xdist_group(f"{ranks}-ranks" if ranks else item.location[0]))


@pytest.fixture(autouse=True)
def no_kernels_from_other_tests():
    """They would bypass whatever this one patches."""
    from flexattn_zoo.runtime.unplanned import forget

    forget()
