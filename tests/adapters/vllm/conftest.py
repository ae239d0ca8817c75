"""These tests run against whichever vLLM is installed: see scripts/engine-env."""

from importlib import import_module
from importlib.util import find_spec

if find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    import_module("stepcheck_adapters.vllm")  # First, because it keeps vLLM off the network.
