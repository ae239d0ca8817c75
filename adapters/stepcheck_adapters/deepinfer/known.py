"""The defects of DeepInfer's scheduler. docs/reference/findings.md traces each to its cause.

All come from one design: between its chunks a request goes back to `waiting`, with its blocks. The
scheduler is compiled, so there are no cures, and each defect has an entry for each rule it breaks.
"""

from functools import partial

from stepcheck_adapters.deepinfer.configs import largest_request
from stepcheck_adapters.defects import defect, outgrows_the_pool
from stepcheck_spec.profile import Known
from stepcheck_spec.records import Config, Request
from stepcheck_spec.scenario import Scenario, ScriptedRequest

WATERMARK = 0.9
_STALL = "without a row or an output"


def _longest_prefill(request: Request) -> int:
    """A recomputation covers all but the last token."""
    return len(request.prompt) + request.max_tokens - 1


def _chunked_queues(scenario: Scenario) -> list[list[ScriptedRequest]]:
    """The requests of each rank on which a prefill may be split."""
    config = scenario.config
    queues = [[r for r in scenario.requests if r.rank == rank] for rank in range(config.ranks)]
    return [
        queue
        for queue in queues
        if config.chunked_prefill and sum(map(_longest_prefill, queue)) > config.max_batch_tokens
    ]


def _above_watermark(config: Config, *prefills: int) -> bool:
    """DeepInfer counts its null block as one in use."""
    blocks = sum(-(-length // config.block_size) for length in prefills)
    return (blocks + 1) / (config.num_blocks + 1) > WATERMARK


def _aborts_among_chunks(scenario: Scenario) -> bool:
    requests = (request for queue in _chunked_queues(scenario) for request in queue)
    return any(each.aborts is not None and each.aborts > each.arrives for each in requests)


def _chunks_pass_the_watermark(scenario: Scenario) -> bool:
    queues = _chunked_queues(scenario)
    return any(_above_watermark(scenario.config, *map(_longest_prefill, each)) for each in queues)


def _last_request_passes_the_watermark(scenario: Scenario) -> bool:
    config = scenario.config
    prefill = largest_request(config) - 1
    return prefill > config.max_batch_tokens and _above_watermark(config, prefill)


def _preempts_among_chunks(scenario: Scenario) -> bool:
    return any(len(each) > 1 for each in _chunked_queues(scenario)) and outgrows_the_pool(scenario)


_ABORT_LEAKS = "a request that is aborted between chunks keeps its blocks and its state slot"
_WATERMARK = (
    "the blocks of part-prefilled requests lift usage past the watermark, so none continues"
)
_known = partial(Known, matching=_STALL, releases="deepinfer==0.1.0")

KNOWN = (
    _known(
        "reclaim",
        _ABORT_LEAKS,
        defect("deepinfer-0.1.0-abort-between-chunks"),
        _aborts_among_chunks,
        matching=f"blocks? in use|{_STALL}",
    ),
    _known(
        "progress",
        _ABORT_LEAKS,
        defect("deepinfer-0.1.0-abort-between-chunks-stall"),
        _aborts_among_chunks,
    ),
    _known(
        "progress",
        _WATERMARK,
        defect("deepinfer-0.1.0-watermark-stall"),
        _chunks_pass_the_watermark,
    ),
    _known(
        "reclaim",
        _WATERMARK,
        defect("deepinfer-0.1.0-watermark-stall-last-request"),
        _last_request_passes_the_watermark,
    ),
    _known(
        "progress",
        "a preempted request waits for the blocks of a part-prefilled one, which waits behind it",
        defect("deepinfer-0.1.0-preemption-deadlock"),
        _preempts_among_chunks,
    ),
)
