"""Prefill apart from decode: a request goes to one rank for its prompt, and then to another.

The first rank is asked for a single token, which nobody hears. That leaves the prompt's blocks in
its prefix cache, from which the second rank fetches them (see `tiered_cache`).
"""

from collections.abc import Sequence

from attrs import evolve

from stepcheck_reference.scheduler import Scheduler
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Finish, Request, Step, Transfer


class Router:
    def __init__(self, schedulers: Sequence[Scheduler], executor: Executor) -> None:
        self._schedulers, self._executor = schedulers, executor
        self._prefilling: dict[str, Request] = {}
        self._on_the_way: dict[str, tuple[Request, int]] = {}
        """Each with the number of the message that takes it to its decoder."""

    def submit(self, request: Request) -> None:
        if request.prefill_rank is None or not self._schedulers[request.rank].fits(request):
            self._schedulers[request.rank].submit(request)
            return
        self._prefilling[request.id] = request
        prompt_only = evolve(request, max_tokens=1, prefill_rank=None)
        self._schedulers[request.prefill_rank].submit(prompt_only)

    def abort(self, request_id: str) -> None:
        self._prefilling.pop(request_id, None)
        self._on_the_way.pop(request_id, None)
        for scheduler in self._schedulers:
            scheduler.abort(request_id)

    def step(self) -> list[Step]:
        for id, (request, number) in list(self._on_the_way.items()):
            if self._executor.poll(number) is not None:
                del self._on_the_way[id]
                self._schedulers[request.rank].submit(request)
        return [self._step(scheduler) for scheduler in self._schedulers]

    def _step(self, scheduler: Scheduler) -> Step:
        step = scheduler.step()
        if scheduler.rank >= scheduler.config.prefill_ranks:
            return step
        for output in step.outputs:
            if output.finish != Finish.ABORTED:
                request = self._prefilling.pop(output.request_id)
                number = self._executor.transfer(Transfer(scheduler.rank, request.rank))
                self._on_the_way[request.id] = request, number
        return evolve(step, outputs=())
