"""Play vLLM's model runner, which knows only what each `SchedulerOutput` tells it."""

from collections.abc import Sequence

from attrs import Factory, define, frozen
from vllm.v1.core.sched.output import SchedulerOutput

from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Batch, Row, Sampled

PLACEHOLDER = -1
"""What vLLM schedules in place of a token that only the worker knows."""


@define
class _RequestState:
    tokens: list[int]
    blocks: list[int]
    drafts: Sequence[int] = ()
    rejected_in_flight: int = 0
    """Rejected drafts that the scheduler has not heard of, and still counts as computed."""


@frozen
class Forward:
    """What one forward pass gave, by request id."""

    sampled: dict[str, list[int]] = Factory(dict)
    drafts: dict[str, list[int]] = Factory(dict)
    rejections: list[tuple[_RequestState, int]] = Factory(list)

    def mark_received(self) -> None:
        """From now on the scheduler's positions allow for this pass's rejections."""
        while self.rejections:
            state, rejected = self.rejections.pop()
            state.rejected_in_flight -= rejected


class Worker:
    """Keeps each request's tokens and block table, and turns a plan into a batch, untrimmed."""

    def __init__(self, executor: Executor, rank: int) -> None:
        self._executor = executor
        self._rank = rank
        self._requests: dict[str, _RequestState] = {}

    def execute(self, plan: SchedulerOutput) -> Forward:
        for request_id in {*plan.finished_req_ids, *(plan.preempted_req_ids or ())}:
            self._requests.pop(request_id, None)
        computed = self._add_requests(plan) | self._update_requests(plan)
        rows = [self._row(plan, id, computed[id]) for id in plan.num_scheduled_tokens]
        copies = getattr(plan, "kv_cache_block_copies", None) or ()
        forward = Forward()
        if rows:
            results = self._executor.run(Batch(rows, self._rank, copies=copies))
            for row, result in zip(rows, results, strict=True):
                self._record(row, result, forward)
        return forward

    def execute_placeholder(self) -> None:
        self._executor.run(Batch((), self._rank))

    def _add_requests(self, plan: SchedulerOutput) -> dict[str, int]:
        """Return the computed tokens of each. The V2 runner also gets resumed requests here."""
        for new in plan.scheduled_new_reqs:
            tokens = new.prefill_token_ids
            if tokens is None:
                tokens = new.prompt_token_ids
            self._requests[new.req_id] = _RequestState([*map(int, tokens)], [*new.block_ids[0]])
        return {new.req_id: new.num_computed_tokens for new in plan.scheduled_new_reqs}

    def _update_requests(self, plan: SchedulerOutput) -> dict[str, int]:
        """Return the computed tokens of each. The V1 runner gets resumed requests here."""
        cached = plan.scheduled_cached_reqs
        for request_id in getattr(cached, "resumed_req_ids", ()):
            self._requests[request_id] = _RequestState([*cached.all_token_ids[request_id]], [])
        for request_id, blocks in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if blocks is not None:
                self._requests[request_id].blocks += blocks[0]
        return dict(zip(cached.req_ids, cached.num_computed_tokens, strict=True))

    def _row(self, plan: SchedulerOutput, request_id: str, computed: int) -> Row:
        state = self._requests[request_id]
        drafts = list(plan.scheduled_spec_decode_tokens.get(request_id, ()))
        for index, proposal in enumerate(state.drafts[: len(drafts)]):
            if drafts[index] == PLACEHOLDER:
                drafts[index] = proposal
        start = computed - state.rejected_in_flight
        count = max(plan.num_scheduled_tokens[request_id] - len(drafts), 0)
        tokens = state.tokens[start : start + count]
        unknown = [PLACEHOLDER] * (count - len(tokens))
        return Row(
            request_id, start, tokens + unknown + drafts, state.blocks, num_drafts=len(drafts)
        )

    def _record(self, row: Row, result: Sampled, forward: Forward) -> None:
        state = self._requests[row.request_id]
        end = row.start + len(row.tokens) - row.num_drafts
        if end < len(state.tokens):  # A partial prefill samples nothing.
            forward.sampled[row.request_id] = []
            return
        state.tokens += result.tokens
        state.drafts = result.drafts
        rejected = row.num_drafts + 1 - len(result.tokens)
        state.rejected_in_flight += rejected
        forward.rejections.append((state, rejected))
        forward.sampled[row.request_id] = list(result.tokens)
        forward.drafts[row.request_id] = list(result.drafts)
