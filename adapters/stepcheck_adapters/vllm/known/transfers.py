"""The defects that need a KV connector."""

from collections import Counter, deque
from itertools import dropwhile
from typing import Any

from stepcheck_adapters.defects import defect
from stepcheck_adapters.patches import Patch, Patched, patching
from stepcheck_adapters.vllm.known.common import SCHEDULE, SCHEDULER, SINCE, STALLED
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.profile import Known
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario

_NIXL = "vllm.distributed.kv_transfer.kv_connector.v1.nixl"
_NOTES_ASYNC_FAILURES = "self.failed_recving_kv_req_ids |= async_failed_req_ids"
_SECONDS_TO_GIVE_UP = 12
_TABLES_REMEMBERED = 64


def _recomputes_a_failed_load(scenario: Scenario) -> bool:
    """A pull also fails if it comes so late that the prefiller's lease has run out."""
    may_be_late = scenario.config.prefill_ranks and scenario.transfer_delays
    policy = scenario.config.options.get("kv_load_failure_policy")
    return policy == "recompute" and bool(scenario.transfer_failures or may_be_late)


def _pushes(scenario: Scenario) -> bool:
    options = scenario.config.options
    return bool(
        scenario.config.prefill_ranks and (options.get("push") or options.get("both_at_once"))
    )


_preempts_after_a_failed_load = patching(
    Patch(
        f"{SCHEDULER}._handle_invalid_blocks",
        _NOTES_ASYNC_FAILURES,
        f"{_NOTES_ASYNC_FAILURES}; self.kv_cache_manager.evict_blocks(sync_blocks_to_evict); "
        "[(self.running.remove(each), self._preempt_request(each, 0, drop_stale_output=True)) "
        "for each in map(self.requests.get, sorted(sync_failed_req_ids))]",
    )
)
_never_loads_a_whole_prompt_of_one = patching(
    Patch(
        SCHEDULE,
        "if request.skip_reading_external_kv:",
        "if request.skip_reading_external_kv or request.num_tokens == self.block_size == 1:",
    )
)
_reserves_within_the_model_length = patching(
    Patch(
        SCHEDULE,
        "+ self._spec_decode_step_blocks",
        "+ min(self._spec_decode_step_blocks, "
        "-num_computed_tokens // self.block_size - -self.max_model_len // self.block_size)",
    )
)
_RESERVES_ONLY_WITH_BLOCKS = Patch(
    f"{SCHEDULER}._handle_blocked_waiting_request",
    "self._reserve_parked(request)",
    "(self._reserve_parked if request.num_computed_tokens else self._unreserve_parked)(request)",
)
_reserves_only_with_blocks = patching(_RESERVES_ONLY_WITH_BLOCKS)
_reads_heartbeats_first = patching(
    Patch(
        f"{_NIXL}.base_worker:NixlBaseConnectorWorker._step_housekeeping",
        "self._reap_expired_send_leases(",
        "self._expired_send_reqs |= self._get_new_notifs(); self._reap_expired_send_leases(",
    )
)


class _UncachesWhatAFailedLoadLeft(Engine):
    """A report of failed blocks also reaches the requests that left while it was on its way."""

    _cores: list[Any]

    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        for core in self._cores:
            self._mend(core.scheduler)

    @staticmethod
    def _mend(scheduler: Any) -> None:
        left: deque[list[int]] = deque(maxlen=_TABLES_REMEMBERED)
        manager = scheduler.kv_cache_manager
        free, handle = scheduler._free_request_blocks, scheduler._handle_invalid_blocks

        def remember_and_free(request: Any) -> None:
            if request.num_in_flight_tokens:
                left.extend(manager.get_block_ids(request.request_id))
            free(request)

        def evict_and_handle(invalid: set[int], scheduled: dict[str, int]) -> Any:
            for table in left:
                manager.evict_blocks(set(dropwhile(lambda block: block not in invalid, table)))
            return handle(invalid, scheduled)

        scheduler._free_request_blocks = remember_and_free
        scheduler._handle_invalid_blocks = evict_and_handle


class _GivesUpOnAPush(Patched):
    """The decoder withdraws a registration that nothing has answered, and computes for itself."""

    patches = (_RESERVES_ONLY_WITH_BLOCKS,)
    _network: Any
    _cores: list[Any]
    _pushes: bool
    _computing: set[int]

    def __init__(self, config: Config, executor: Executor) -> None:
        self._waited: Counter[str] = Counter()
        super().__init__(config, executor)

    def _turn(self) -> None:
        super()._turn()  # type: ignore[misc]
        workers = {rank: each.connector_worker for rank, each in self._network.workers.items()}
        if not self._pushes or self._network.in_flight > len(self._computing):
            self._waited.clear()
            return
        for rank, worker in workers.items():
            for id in [id for id, each in worker._recving_metadata.items() if each.local_block_ids]:
                self._waited[id] += 1
                if self._waited[id] == _SECONDS_TO_GIVE_UP:
                    for peer in workers.values():
                        peer._pending_d_registrations.pop(id, None)
                    self._cores[rank].scheduler.recompute_kv_load_failures = True
                    worker._failed_recv_reqs.put(id)


def _after_a_failed_load(reason: str, name: str) -> Known:
    scenario, cure = defect(f"vllm-0.35.0-sync-load-failure-{name}"), _preempts_after_a_failed_load
    return Known("no-crash", reason, scenario, _recomputes_a_failed_load, cure=cure, releases=SINCE)


def _blocked_by_itself(name: str) -> Known:
    reason = "after a failed load, a request's own reservation keeps its next load out"
    scenario, cure = defect(f"vllm-0.35.0-failed-{name}-blocks-itself"), _reserves_only_with_blocks
    return Known("progress", reason, scenario, _recomputes_a_failed_load, cure=cure, releases=SINCE)


def _of_a_push(rule: str, reason: str, name: str) -> Known:
    scenario, waits = defect(f"vllm-0.35.0-push-{name}"), f"{STALLED}|in use"
    return Known(
        rule, reason, scenario, _pushes, matching=waits, cure=_GivesUpOnAPush, releases=SINCE
    )


OF_OFFLOADING = (
    Known(
        "kv-integrity",
        "a request leaves before its failed load is reported, and its blocks stay cached",
        defect("vllm-0.35.0-failed-load-stays-cached"),
        lambda scenario: bool(scenario.config.prefix_cache and scenario.transfer_failures),
        matching="had failed",
        cure=_UncachesWhatAFailedLoadLeft,
        releases=SINCE,
    ),
    _blocked_by_itself("load"),
    Known(
        "progress",
        "a load is admitted only with blocks for drafts to spare, which start-up does not count",
        defect("vllm-0.35.0-load-reserves-drafts-stall"),
        lambda scenario: scenario.config.moves_kv and scenario.config.draft_tokens > 0,
        cure=_reserves_within_the_model_length,
        releases=SINCE,
    ),
    Known(
        "progress",
        "a prompt of one token is loaded whole, taken back by one, and loaded again",
        defect("vllm-0.35.0-one-token-load-loop"),
        lambda scenario: scenario.config.moves_kv and scenario.config.block_size == 1,
        cure=_never_loads_a_whole_prompt_of_one,
        releases=SINCE,
    ),
    _after_a_failed_load(
        "after a failed synchronous load the scheduler goes back, and the model runner does not",
        "not-rewound",
    ),
    _after_a_failed_load("a row that was launched over a failed load is not dropped", "overlap"),
    _after_a_failed_load("a request that shares a failed block does not wait for it", "shared"),
)
OF_NIXL = (
    _blocked_by_itself("pull"),
    Known(
        "kv-integrity",
        "a prefill instance lets a lease expire before it reads the heartbeats that renew it",
        defect("vllm-0.35.0-lease-reaped-before-heartbeats"),
        lambda scenario: bool(scenario.config.options.get("slow_prefills")),
        cure=_reads_heartbeats_first,
        releases=SINCE,
    ),
    _of_a_push("progress", "a decoder waits for ever for a push that has failed", "failed-write"),
    _of_a_push(
        "reclaim", "an aborted request keeps its blocks for a push that never comes", "abort-leak"
    ),
    _of_a_push(
        "progress", "the two instances admit requests in different orders", "crossed-admission"
    ),
)
