"""The defects of continuous batching in transformers.

docs/reference/findings.md traces each to its cause.
"""

from stepcheck_adapters.defects import defect, outgrows_the_pool
from stepcheck_adapters.patches import Patch, patching
from stepcheck_spec.profile import Known
from stepcheck_spec.scenario import Scenario


def _cancels(scenario: Scenario) -> bool:
    return any(request.aborts is not None for request in scenario.requests)


def _cancels_under_pressure(scenario: Scenario) -> bool:
    return _cancels(scenario) and outgrows_the_pool(scenario)


def _cancels_in_flight_with_a_cache(scenario: Scenario) -> bool:
    return _cancels(scenario) and scenario.config.overlap > 0 and scenario.config.prefix_cache


def _offloads(scenario: Scenario) -> bool:
    return bool(scenario.config.options.get("offload_blocks")) and outgrows_the_pool(scenario)


def _pads_a_lone_window(scenario: Scenario) -> bool:
    return len(scenario.config.caches) == 1 and bool(scenario.config.options.get("pad_inputs"))


_PACKAGE = "transformers.generation.continuous_batching"
_CLEAR = f"{_PACKAGE}.scheduler:Scheduler.clear_cancelled_requests"
_OFFLOAD = f"{_PACKAGE}.offloading_manager:OffloadingManager.offload_requests"
_CANCELS = "cancelled_states.append(state)"
_RELEASES = "transformers>=5.27.1"

KNOWN = (
    Known(
        "progress",
        "a preemption stops admission until a request finishes, and a cancel does not count",
        defect("transformers-5.27.1-cancel-after-preemption-hang"),
        _cancels_under_pressure,
        cure=patching(Patch(_CLEAR, _CANCELS, f"{_CANCELS}; self.block_new_requests = False")),
        releases=_RELEASES,
    ),
    Known(
        "no-crash",
        "async batching hashes the blocks of a request that was cancelled in flight",
        defect("transformers-5.27.1-cancel-in-flight-crash"),
        _cancels_in_flight_with_a_cache,
        cure=patching(Patch(_CLEAR, _CANCELS, f"{_CANCELS}; state.status = RequestStatus.FAILED")),
        releases=_RELEASES,
    ),
    Known(
        "no-crash",
        "the host pool counts its free blocks twice, and takes a request that does not fit",
        defect("transformers-5.27.1-offload-overcommit"),
        _offloads,
        cure=patching(
            Patch(
                f"{_PACKAGE}.offloading_manager:OffloadingManager._reserve_cpu_blocks",
                "sectors_needed = {}",
                "self._cpu_pool.try_to_free_sectors(); sectors_needed = {}",
            )
        ),
        releases=_RELEASES,
    ),
    Known(
        "no-crash",
        "a lone request whose window is spread over sectors runs out of them, and is not reset",
        defect("transformers-5.27.1-ring-over-two-sectors"),
        lambda scenario: any(cache.block_size for cache in scenario.config.caches),
        matching="No requests can be scheduled",
        cure=patching(
            Patch(
                _OFFLOAD,
                "num_active - len(offloaded) > 1",
                "num_active - len(offloaded) > all(each.blocks_per_sector == 1 "
                "for each in self.cache.cache_allocators.values())",
            ),
            Patch(
                _OFFLOAD, "new_requests = True", "new_requests = bool(scheduler.active_requests)"
            ),
        ),
        releases=_RELEASES,
    ),
    Known(
        "no-crash",
        "padding cuts max_length_k to the pool's size, which a sliding layer's keys can exceed",
        defect("transformers-5.27.1-padded-key-length-cut"),
        _pads_a_lone_window,
        cure=patching(
            Patch(
                f"{_PACKAGE}.input_outputs:ContinuousBatchingIOs.get_model_kwargs",
                "self.cache.max_tokens_read, 1024",
                "self.cache.max_tokens_read + self.cache.max_batch_tokens, 1024",
            )
        ),
        releases=_RELEASES,
    ),
)
