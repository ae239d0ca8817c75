import pytest


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """The commands write below the working directory."""
    monkeypatch.chdir(tmp_path)
