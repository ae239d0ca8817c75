"""Packages that SGLang imports on the way to its scheduler, and that the scheduler never calls."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import NoReturn

from stepcheck_spec.errors import AdapterError

_PACKAGES = {"sgl_kernel"}  # Even where it is installed, it is built for a GPU.
if find_spec("torchvision") is None:  # One of SGLang's modules calls it on import.
    _PACKAGES |= {"torchvision", "sglang.srt.multimodal.exact_gpu_image_preprocess"}


class _Absent(ModuleType):
    """A module, or anything in one. It can be named, and that is all."""

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{self.__name__}.{name}")

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise AdapterError(f"SGLang called {self.__name__}, which the adapter leaves out")


class _Finder(MetaPathFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        absent = name in _PACKAGES or name.partition(".")[0] in _PACKAGES
        return ModuleSpec(name, self, is_package=True) if absent else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Absent(spec.name)

    def exec_module(self, module: ModuleType) -> None: ...


@contextmanager
def standing_in() -> Iterator[None]:
    """Let those imports succeed. Code that is imported later sees none of the stand-ins."""
    from transformers.utils import is_torchvision_available

    is_torchvision_available()  # It remembers the answer, which should be the true one.
    finder = _Finder()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in [name for name, module in sys.modules.items() if type(module) is _Absent]:
            del sys.modules[name]
