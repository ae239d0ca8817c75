"""Plays vLLM's model runner, which knows only what each `SchedulerOutput` tells it.

It is as strict as the runner. It has `max_num_seqs` slots, which only a plan frees, and tables of
the width that `max_model_len` needs. It keeps its own count of each request's positions, and
refuses a plan that contradicts that count, or itself. tests/adapters/vllm holds it to the real one.
"""

from collections.abc import Iterator, Sequence

from attrs import Factory, frozen
from vllm.v1.core.sched.output import SchedulerOutput

from stepcheck_adapters.vllm import media
from stepcheck_adapters.vllm.agreement import Agreement
from stepcheck_adapters.vllm.request_state import PlanError, RequestState
from stepcheck_adapters.vllm.tables import Tables
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Batch, Config, Row, Sampled

PLACEHOLDER = -1
"""What vLLM schedules in place of a token that only the worker knows."""


@frozen
class Forward:
    """What one forward pass gave, by request id."""

    sampled: dict[str, list[int]] = Factory(dict)
    drafts: dict[str, list[int]] = Factory(dict)
    rejections: list[tuple[RequestState, int]] = Factory(list)
    rows: Sequence[Row] = ()

    def mark_received(self) -> None:
        """From now on the scheduler's positions allow for this pass's rejections."""
        while self.rejections:
            state, rejected = self.rejections.pop()
            state.rejected_in_flight -= rejected


class Worker:
    """Keeps each request's tokens and block table, and turns a plan into a batch, untrimmed."""

    def __init__(
        self, config: Config, executor: Executor, rank: int, agreement: Agreement | None
    ) -> None:
        self.config = config
        self.tables = Tables(config)
        self.encodings = media.Encodings(config) if media.HAS_MEDIA else None
        self._executor = executor
        self._rank = rank
        self._agreement = agreement
        self._requests: dict[str, RequestState] = {}

    def execute(self, plan: SchedulerOutput) -> Forward:
        for contradiction in _contradictions(plan):
            raise PlanError(contradiction)
        for request_id in {*plan.finished_req_ids, *(plan.preempted_req_ids or ())}:
            self._requests.pop(request_id, None)
        self._add_requests(plan)
        self._update_requests(plan)
        self.tables.begin(plan)
        if self.encodings:
            self.encodings.follow(plan)
        rows = [self._row(plan, id) for id in plan.num_scheduled_tokens]
        forward = Forward(rows=rows)
        if rows:
            for row, result in zip(rows, self._run(rows, plan), strict=True):
                self._record(row, result, forward)
                sampled = len(forward.sampled[row.request_id])
                self.tables.after(row, self._requests[row.request_id], sampled)
        return forward

    def execute_placeholder(self) -> None:
        self._run([], None)

    def held(self) -> list[str]:
        """The requests that it keeps anything for."""
        return list(self._requests)

    def _run(self, rows: list[Row], plan: SchedulerOutput | None) -> Sequence[Sampled]:
        skip_drafts = getattr(plan, "skip_drafts", False)
        agreed = self._agreement.reach(rows, skip_drafts) if self._agreement else {}
        copies = self.tables.take_copies()
        batch = Batch(rows, self._rank, copies=copies, agreed=agreed)
        return self._executor.run(self.encodings.before(batch, plan) if self.encodings else batch)

    def _add_requests(self, plan: SchedulerOutput) -> None:
        """The V2 runner also gets resumed requests here."""
        for new in plan.scheduled_new_reqs:
            has_a_slot = new.prefill_token_ids is not None
            tokens = new.prefill_token_ids if has_a_slot else new.prompt_token_ids
            state = RequestState(
                new.req_id, [*map(int, tokens)], new.num_computed_tokens, has_a_slot
            )
            self._requests[new.req_id] = state
            self.tables.extend(state, new.block_ids)
            if has_a_slot and len(self._requests) > self.config.max_batch_requests:
                raise PlanError(f"no slot is free for {new.req_id}: {self.held()[:-1]} hold them")

    def _update_requests(self, plan: SchedulerOutput) -> None:
        """The V1 runner gets resumed requests here."""
        cached = plan.scheduled_cached_reqs
        for id in getattr(cached, "resumed_req_ids", ()):
            self._requests[id] = RequestState(id, [*cached.all_token_ids[id]], 0, has_a_slot=False)
        for id, blocks, planned in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            if (state := self._requests.get(id)) is None:
                raise PlanError(f"{id} is to go on, and the worker does not have it")
            planned -= state.rejected_in_flight
            if state.has_a_slot and planned != state.computed:
                raise PlanError(
                    f"{id} is to go on from {planned}, and has come to {state.computed}"
                )
            state.computed = planned
            if blocks is not None:
                self.tables.extend(state, blocks)

    def _row(self, plan: SchedulerOutput, request_id: str) -> Row:
        state = self._requests[request_id]
        drafts = list(plan.scheduled_spec_decode_tokens.get(request_id, ()))
        for index, proposal in enumerate(state.drafts[: len(drafts)]):
            if drafts[index] == PLACEHOLDER:
                drafts[index] = proposal
        start, count = state.computed, max(plan.num_scheduled_tokens[request_id] - len(drafts), 0)
        tokens = state.tokens[start : start + count]
        unknown = [PLACEHOLDER] * (count - len(tokens))
        row = Row(request_id, start, tokens + unknown + drafts, num_drafts=len(drafts))
        return self.tables.address(row, state, plan)

    def _record(self, row: Row, result: Sampled, forward: Forward) -> None:
        state = self._requests[row.request_id]
        state.computed = row.start + len(row.tokens) - row.num_drafts
        # The drafter proposes after part of a prompt too, and the scheduler must ignore that.
        state.drafts, forward.drafts[row.request_id] = result.drafts, list(result.drafts)
        if state.computed < len(state.tokens):
            forward.sampled[row.request_id] = []
            return
        state.tokens += result.tokens
        state.computed += len(result.tokens) - 1
        rejected = row.num_drafts + 1 - len(result.tokens)
        state.rejected_in_flight += rejected
        forward.rejections.append((state, rejected))
        forward.sampled[row.request_id] = list(result.tokens)


def _contradictions(plan: SchedulerOutput) -> Iterator[str]:
    counts, going_on = plan.num_scheduled_tokens, plan.scheduled_cached_reqs.req_ids
    described = [*(new.req_id for new in plan.scheduled_new_reqs), *going_on]
    if len(described) != len(counts) or counts.keys() != set(described):
        yield f"the plan has tokens for {list(counts)}, and describes {described}"
    if plan.total_num_scheduled_tokens != sum(counts.values()):
        yield f"the plan's total is {plan.total_num_scheduled_tokens}, and its tokens are {counts}"
    for id in plan.scheduled_spec_decode_tokens.keys() - counts.keys():
        yield f"the plan has drafts for {id}, and no row"
