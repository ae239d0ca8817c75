"""The defects of continuous batching in transformers.

docs/reference/findings.md traces each to its cause.

Which rule a cancel breaks depends on what else is in the engine, so those have several entries.
"""

from stepcheck_adapters.defects import defect, outgrows_the_pool
from stepcheck_spec.scenario import Scenario


def _cancels(scenario: Scenario) -> bool:
    return any(request.aborts is not None for request in scenario.requests)


def _cancels_under_pressure(scenario: Scenario) -> bool:
    return _cancels(scenario) and outgrows_the_pool(scenario)


def _cancels_in_flight_with_a_cache(scenario: Scenario) -> bool:
    return _cancels(scenario) and scenario.config.overlap > 0 and scenario.config.prefix_cache


def _offloads(scenario: Scenario) -> bool:
    return bool(scenario.config.options.get("offload_blocks")) and outgrows_the_pool(scenario)


KNOWN = (
    *(
        defect(
            f"transformers-5.27.1-cancel-after-preemption-{symptom}",
            rule,
            "a preemption stops admission until a request finishes, and a cancel does not count",
            _cancels_under_pressure,
            matching="reason: block_new_requests",
        )
        for symptom, rule in (
            ("hang", "progress"),
            ("idle", "reclaim"),
            ("wait", "continuous-admission"),
        )
    ),
    *(
        defect(
            f"transformers-5.27.1-cancel-in-flight-{symptom}",
            rule,
            "async batching hashes the blocks of a request that was cancelled in flight",
            _cancels_in_flight_with_a_cache,
            matching=r"KeyError in cache_allocator\.py:mark_complete_blocks",
        )
        for symptom, rule in (("crash", "no-crash"), ("idle", "reclaim"))
    ),
    defect(
        "transformers-5.27.1-offload-overcommit",
        "no-crash",
        "the host pool counts its free blocks twice, and takes a request that does not fit",
        _offloads,
        matching=r"(?s)Cannot pop \d+ leaves.*in _reserve_cpu_blocks",
    ),
)
