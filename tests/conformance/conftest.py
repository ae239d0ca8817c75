import pytest


@pytest.fixture(autouse=True)
def no_threads_of_other_tests(monkeypatch):
    """A thread that an earlier test left would send engines to a new interpreter, unpatched."""
    monkeypatch.setattr("stepcheck.engines.target.fork_would_lose_threads", lambda: False)
