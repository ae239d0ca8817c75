"""Faulty engines, each a small edit to the reference or to the example engine.

Try one with `pytest conformance --engine=benchmarks.faults:<name>`. Every third fault is in a
`held_out_*` module, which whoever tunes the search must not read.

A fault with an `upstream` imitates the symptom in that thread. Its trigger and its edit are
model-inferred, so to find the fault is not to find the upstream bug. These threads have no fault,
because the specification allows what they describe, or cannot say it:

| Thread | Symptom | Why not |
|---|---|---|
| vllm-project/vllm#49097 | A request misses a step after a preemption | Allowed in a tight pool |
| huggingface/transformers#46587 | Some decodes wait for blocks | Allowed while others advance |
| vllm-project/vllm#37307 | A prefill is preempted again and again | Allowed while others advance |
| sgl-project/sglang#12494 | Too many victims | No rule counts preemptions |
| vllm-project/vllm#40004 | An urgent arrival evicts nobody | Priority orders only the starts |
| vllm-project/vllm#44701 | A salt collides with an adapter | A request has one namespace |
| vllm-project/vllm#42523 | A result lands on a reused id | Ids are never reused |
"""

from benchmarks.faults import (
    caches,
    held_out_features,
    held_out_invented,
    held_out_upstream,
    invented,
    media,
    transfers,
    upstream,
    waste,
)
from benchmarks.faults.patch import Fault, together
from stepcheck_spec.engine import Engine

CATALOGUE: tuple[Fault, ...] = (
    *upstream.FAULTS,
    *invented.FAULTS,
    *held_out_upstream.FAULTS,
    *held_out_invented.FAULTS,
    *caches.FAULTS,
    *media.FAULTS,
    *transfers.FAULTS,
    *waste.FAULTS,
    *held_out_features.FAULTS,
)


def __getattr__(name: str) -> type[Engine]:
    """The engine with one fault, or with several whose names are joined by `+`."""
    faults = {fault.name: fault for fault in CATALOGUE}
    if not set(names := name.split("+")) <= faults.keys():
        raise AttributeError(f"there is no fault {name!r}")
    return together([faults[each] for each in names]).engine()
