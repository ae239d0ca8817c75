"""Lends stepcheck's own packages, and nothing else of ours, to another interpreter.

Putting their folders on its path would not do: once installed, they lie in a site-packages that is
full of the wrong versions. Usage: bootstrap.py '{"PACKAGE": "FOLDER"}' MODULE ARGUMENT...
"""

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # This folder, whose modules would hide others.

import importlib
import importlib.machinery
import importlib.util
import json


class _Lender:
    def __init__(self, folders: "dict[str, str]") -> None:
        self._folders = folders

    def find_spec(
        self, name: str, path: object = None, target: object = None
    ) -> "importlib.machinery.ModuleSpec | None":
        if name not in self._folders:
            return None
        return importlib.machinery.PathFinder.find_spec(name, [self._folders[name]])


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"stepcheck needs Python 3.11 or later, and this is {sys.version.split()[0]}")
    if not all(map(importlib.util.find_spec, ("attrs", "numpy"))):
        sys.exit(f"stepcheck needs two packages here: {sys.executable} -m pip install attrs numpy")
    sys.meta_path.insert(0, _Lender(json.loads(sys.argv[1])))
    importlib.import_module(sys.argv[2]).main(*sys.argv[3:])
