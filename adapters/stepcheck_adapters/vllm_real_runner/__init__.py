"""vLLM with its real `GPUModelRunner`, whose Triton kernels run in the interpreter.

Triton reads its setting once, so import this before anything else that imports vLLM or Triton.
See docs/how-to/engines/vllm.md.
"""

import os
from importlib import import_module
from importlib.util import find_spec

from stepcheck_adapters.api_drift import importing
from stepcheck_spec.errors import AdapterError

if find_spec("triton") is None:
    raise AdapterError("vLLM's model runner needs triton, which exists for Linux only")
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
import_module("stepcheck_adapters.vllm")  # First, because it keeps vLLM off the network.

with importing("vllm", "0.35.0"):
    from stepcheck_adapters.vllm_real_runner.worker import VLLMRealRunner

__all__ = ["VLLMRealRunner"]
