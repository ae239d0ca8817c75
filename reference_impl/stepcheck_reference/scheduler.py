"""One rank's loop: reclaim, select and reserve, execute, apply."""

from collections import deque
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from stepcheck_reference.cache import Cache
from stepcheck_reference.encoder import Encoder
from stepcheck_reference.hybrid import HybridCache
from stepcheck_reference.order import Order, by_priority, first_come
from stepcheck_reference.plan import Plan
from stepcheck_reference.policies import Mixed, Policy
from stepcheck_reference.queues import AnyCache, Queues
from stepcheck_reference.state import RequestState
from stepcheck_reference.tiered_cache import TieredCache
from stepcheck_reference.votes import Alone, Collective
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.records import (
    Batch,
    Config,
    Exclusion,
    Finish,
    Kind,
    Output,
    Request,
    Sampled,
    Step,
)


class Launch(NamedTuple):
    """A batch in flight."""

    results: Sequence[Sampled]
    takers: dict[int, RequestState]
    """Who waits for which row. Not by id, which a client may use again after an abort."""


class Scheduler:
    """Continuous batching: the batch is chosen afresh at every step."""

    def __init__(
        self,
        config: Config,
        executor: Executor,
        *,
        policy: Policy | None = None,
        order: Order | None = None,
        rank: int = 0,
        group: Collective | None = None,
        peers: Sequence["Scheduler"] = (),
    ) -> None:
        """With `prefill_ranks`, `peers` are all the ranks, and there is no group."""
        if config.ranks > 1 and group is None and not config.prefill_ranks:
            raise ValueError(f"a scheduler that is one of {config.ranks} ranks needs a group")
        self.config = config
        self.executor = executor
        self.policy = policy or Mixed()
        self.order = order or (by_priority if config.priority else first_come)
        self.rank = rank
        self.group = group or Alone()
        self._all_ranks = peers
        self._queues = Queues(self._empty_cache(), Encoder(config))
        self._largest_request = Engine.largest_request(config)
        self._arrivals = count()
        self._open: dict[str, RequestState] = {}
        self._ended: list[RequestState] = []
        self._launches: deque[Launch] = deque()
        self._outputs: list[Output] = []

    @property
    def idle(self) -> bool:
        """Whether every request has ended, and its client has been told."""
        return not self._open and not self._outputs

    @property
    def is_copying(self) -> bool:
        return self._queues.cache.is_copying

    def fits(self, request: Request) -> bool:
        if len(request.prompt) + request.max_tokens > self._largest_request:
            return False
        return self._queues.encoder.can_serve(request)

    def submit(self, request: Request) -> None:
        """Queue a request. One that could never fit is refused, or it would block the queue."""
        if request.id in self._open:
            raise ValueError(f"request {request.id!r} is already open")
        if not self.fits(request):
            self._outputs.append(Output(request.id, finish=Finish.REJECTED))
            return
        place = self.order(request), next(self._arrivals)
        stops = request.stop_token, *request.stop_tokens, *self.config.stop_tokens
        state = RequestState(request, place, frozenset(stops))
        self._open[request.id] = state
        self._queues.add(state)

    def abort(self, request_id: str) -> None:
        """End a request, whatever it is doing. If it has just ended by itself, do nothing."""
        if state := self._open.get(request_id):
            state.finish = Finish.ABORTED
            self._report(state, Output(request_id, finish=Finish.ABORTED))

    def abort_all(self) -> None:
        for request_id in list(self._open):
            self.abort(request_id)

    def reset_cache(self) -> bool:
        """Forget all KV, as new weights require. Only an idle scheduler agrees to."""
        if self.is_copying:  # It would bring old KV back.
            return False
        if not self.idle:
            return False
        self._ended.clear()
        self._queues = Queues(self._empty_cache(), self._queues.encoder)
        self._queues.encoder.forget()
        return True

    def take_over(self, previous: "Scheduler") -> None:
        """Start with the prefix cache of an idle scheduler that had the same config and KV."""
        previous._reclaim()
        self._queues = previous._queues

    def step(self) -> Step:
        """Run one batch. A rank with no work runs a placeholder, since the others need it."""
        self._reclaim()
        plan = Plan(self.config, self._queues, self.executor)
        kind = self.policy.select(plan, self.group)
        excluded = plan.exclusions(self._open)
        self._launches.append(self._execute(plan, kind))
        if len(self._launches) > self.config.overlap:
            self._apply(self._launches.popleft())
        return self._conclude(excluded)

    def settle(self) -> Step:
        """Take the results of all batches in flight, and launch none. The device is then idle."""
        for _ in range(len(self._launches)):
            oldest = self._launches.popleft()
            self._apply(oldest)
        return self._conclude({})

    def _empty_cache(self) -> AnyCache:
        config, peers = self.config, self._all_ranks
        if config.moves_kv:
            return TieredCache(
                config, self.executor, self.rank, lambda at: peers[at]._queues.cache.pool
            )
        return HybridCache(config) if config.caches else Cache(config)

    def _conclude(self, excluded: dict[str, Exclusion]) -> Step:
        outputs, self._outputs = tuple(self._outputs), []
        free, own = self._queues.cache.free_blocks()
        return Step(outputs, (free,), excluded, own_free_blocks=[(each,) for each in own])

    def _reclaim(self) -> None:
        """Take back the seats and blocks of the requests that have ended."""
        for state in self._ended:
            self._queues.remove(state)
        self._ended.clear()
        self._queues.cache.begin_step(self._queues.running)
        self._queues.encoder.begin_step(self._queues.running)

    def _execute(self, plan: Plan, kind: Kind) -> Launch:
        """Launch the batch, and read nothing: reading a result would wait for it."""
        rows, drops, encodes = tuple(plan.rows.values()), plan.encoder.drops, plan.encoder.encodes
        results = self.executor.run(Batch(rows, self.rank, kind, drops=drops, encodes=encodes))
        # What the model samples after part of a prefill is of no use: that token is known.
        takers = {row: state for row, state in enumerate(plan.rows) if state.decoding}
        for row, state in takers.items():
            state.in_flight += 1
            state.newest = results, row
        return Launch(results, takers)

    def _apply(self, launch: Launch) -> None:
        for row, state in launch.takers.items():
            if not state.finish:  # It may have stopped, or been aborted, since the launch.
                self._report(state, state.accept(launch.results[row]))
                self._queues.cache.publish(state)

    def _report(self, state: RequestState, output: Output) -> None:
        self._outputs.append(output)
        if output.finish:
            del self._open[output.request_id]
            self._ended.append(state)
