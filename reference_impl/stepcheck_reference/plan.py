"""One step's selection, under the token budget, the request limit and the cache."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from stepcheck_reference.queues import Queues
from stepcheck_reference.state import RequestState
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Config, Exclusion, Reason, Row

QUEUED = Exclusion(Reason.QUEUED)
IN_FLIGHT = Exclusion(Reason.IN_FLIGHT)

Gate: TypeAlias = Callable[[RequestState], Exclusion | None]
"""A policy's own objection to admitting a request, if it has one."""


class Plan:
    """A batch in the making. A policy chooses among three moves, and each keeps every limit.

    A planned row is never taken back. So its blocks are reserved at once, and a later row of the
    same batch may share them.
    """

    def __init__(self, config: Config, queues: Queues, executor: Executor) -> None:
        self.config = config
        self.queues = queues
        self.cache = queues.cache
        self.encoder = queues.encoder
        self.executor = executor
        self.budget = config.max_batch_tokens
        self.rows: dict[RequestState, Row] = {}
        self.has_prefill = self.has_decode = False
        self.excluded: dict[str, Exclusion] = {}
        self.otherwise = QUEUED
        """The reason for each request that got neither a row nor a reason of its own."""

    def decode(self) -> None:
        """Give each decoding request its next token."""
        for state in tuple(self.queues.running):
            if state.decoding and state not in self.rows:
                self.exclude(state, self._try_decode(state))

    def continue_prefills(self) -> None:
        """Give each request that is part way through its prefill the next chunk."""
        for state in self.queues.running:
            if state not in self.rows and not state.decoding:
                self.exclude(state, self._try_prefill(state))

    def admit(self, gate: Gate = lambda state: None) -> None:
        """Start waiting requests, up to the first that must wait: overtaken, it could starve."""
        while self.queues.waiting:
            state = self.queues.waiting[0]
            if why := gate(state) or self._try_admit(state):
                self.exclude(state, why)
                break

    def exclude(self, state: RequestState, why: Exclusion | None) -> None:
        if why:
            self.excluded[state.request.id] = why

    def exclusions(self, request_ids: Iterable[str]) -> dict[str, Exclusion]:
        """Why each of these requests has no row."""
        excluded = dict.fromkeys(request_ids, self.otherwise)
        excluded.update(self.excluded)
        for row in self.rows.values():
            del excluded[row.request_id]
        return excluded

    def _try_decode(self, state: RequestState) -> Exclusion | None:
        # Until drafts are verified, nobody knows at which position the next row starts.
        if state.in_flight and (self.config.draft_tokens or not state.tokens_left):
            return IN_FLIGHT
        if not self.budget:
            return Exclusion(Reason.TOKEN_BUDGET, needed=1, available=0)
        while not (room := self.cache.room(state)):
            if self._preempt() is state:
                return None
        token = self.executor.newest_token(*state.newest) if state.in_flight else state.output[-1]
        # Drafts are only guesses, so they take what is spare and never preempt.
        drafts = state.drafts and state.drafts[: min(self.budget, room, state.tokens_left) - 1]
        self._add_row(state, (token,), drafts)
        self.has_decode = True
        return None

    def _preempt(self) -> RequestState:
        """Send back the least urgent running request that has no row, for want of one block."""
        victim = next(state for state in reversed(self.queues.running) if state not in self.rows)
        self.queues.preempt(victim)
        self.exclude(victim, Exclusion(Reason.CACHE_CAPACITY, needed=1, available=0))
        return victim

    def _try_admit(self, state: RequestState) -> Exclusion | None:
        if state.in_flight:  # It was preempted, and must know its tokens to recompute them.
            return IN_FLIGHT
        if len(self.queues.running) == self.config.max_batch_requests:
            return Exclusion(Reason.REQUEST_LIMIT, needed=1, available=0)
        prefix: Any = self.cache.lookup(state)  # Only the cache knows what is in it.
        start = self.cache.covered(prefix)
        if why := self._over_budget(state.length - start):
            return why
        if not self.encoder.obstacle:
            self._chunk_end(state, start, state.length)  # It may meet one.
        if self.encoder.obstacle:
            return self.encoder.obstacle
        if why := self.cache.shortage(state, prefix):
            return why
        self.queues.admit(state, prefix)
        return self._try_prefill(state)

    def _try_prefill(self, state: RequestState) -> Exclusion | None:
        remaining = state.prefill_end - state.computed
        if why := self._over_budget(remaining):
            return why
        end = self._chunk_end(state, state.computed, state.prefill_end)
        if end == state.computed and self.encoder.obstacle:
            return self.encoder.obstacle
        if state.request.media:
            self.encoder.take(state, state.computed, end)
        self._add_row(state, state.tokens(state.computed, end))
        self.has_prefill = True
        return None

    def _chunk_end(self, state: RequestState, start: int, last: int) -> int:
        end = start + min(last - start, self.budget)
        return self.encoder.reach(state, start, end) if state.request.media else end

    def _over_budget(self, remaining: int) -> Exclusion | None:
        needed = 1 if self.config.chunked_prefill else remaining
        return Exclusion(Reason.TOKEN_BUDGET, needed, self.budget) if needed > self.budget else None

    def _add_row(
        self, state: RequestState, tokens: tuple[int, ...], drafts: tuple[int, ...] = ()
    ) -> None:
        self.rows[state] = self.cache.row(state, tokens, drafts)
        self.budget -= len(tokens) + len(drafts)
        state.computed += len(tokens)
        self.cache.publish(state)
