"""The defects of vLLM, each with its cure. docs/reference/findings.md traces them."""

from stepcheck_adapters.vllm.known import caches, media, plain

KNOWN = (*plain.KNOWN, *caches.KNOWN, *media.KNOWN)
