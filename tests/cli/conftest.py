import pytest


@pytest.fixture(autouse=True)
def output_goes_to_a_pipe(monkeypatch):
    """The commands fit their output to COLUMNS, which pytest's workers set."""
    monkeypatch.delenv("COLUMNS", raising=False)
