"""Pausing one rank, so that its weights can change. The scheduler itself knows nothing of it.

Three things make a pause safe. Requests that arrive meanwhile are kept at the door. The ranks stop
at the same step, or one would wait in a collective for another that has stopped. And the last
results are read before a rank says that it is paused, since until then its device is still at work.
"""

from attrs import evolve

from stepcheck_reference.scheduler import Scheduler
from stepcheck_reference.votes import Quorum, vote
from stepcheck_spec.records import Finish, Output, PauseMode, Request, Step


class Pause:
    """One pause of one rank. Until `resume`, it takes the calls in place of the scheduler."""

    def __init__(self, scheduler: Scheduler, mode: PauseMode) -> None:
        self.scheduler = scheduler
        self.mode = mode
        self._complete = False
        self._newcomers: dict[str, Request] = {}
        self._outputs: list[Output] = []
        if mode is PauseMode.ABORT:
            scheduler.abort_all()

    def submit(self, request: Request) -> None:
        self._newcomers[request.id] = request

    def abort(self, request_id: str) -> None:
        if self._newcomers.pop(request_id, None):
            self._outputs.append(Output(request_id, finish=Finish.ABORTED))
        self.scheduler.abort(request_id)

    def step(self) -> Step:
        scheduler = self.scheduler
        if not self._complete:
            ready = self.mode is not PauseMode.WAIT or scheduler.idle
            self._complete = vote(scheduler.group, "pause", Quorum.ALL, ready)
        step = scheduler.settle() if self._complete else scheduler.step()
        outputs, self._outputs = [*self._outputs, *step.outputs], []
        return evolve(step, outputs=outputs, paused_ranks=[scheduler.rank] * self._complete)

    def resume(self) -> None:
        for request in self._newcomers.values():
            self.scheduler.submit(request)
