"""A patch changes one function of a module that is already imported, and nothing else."""

import importlib

import pytest

from stepcheck import AdapterError
from stepcheck_adapters.patches import Patch, apply

SOURCE = """
class Base:
    def size(self):
        return 1

class Pool(Base):
    def size(self):
        return super().size() + 10

    @classmethod
    def other(cls):
        return 0 + 10
"""


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / f"{tmp_path.name}.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module(tmp_path.name)


def test_patches_add_up_once_each_and_reach_a_subclass(module):
    pool = type("Theirs", (module.Pool,), {})()
    for addition in ("+ 10 + 100", "+ 10 + 100", "+ 10 + 1000"):
        apply(Patch(f"{module.__name__}:Pool.size", "size() + 10", f"size() {addition}"))
    assert (pool.size(), pool.other()) == (1111, 10)
    apply(Patch(f"{module.__name__}:Pool.other", "0 +", "5 +"))
    assert pool.other() == 15


@pytest.mark.parametrize(("function", "old"), [("Pool.size", "e"), ("Pool.gone", "10")])
def test_a_patch_that_does_not_fit_is_refused(module, function, old):
    with pytest.raises(AdapterError, match="exactly once"):
        apply(Patch(f"{module.__name__}:{function}", old, ""))
