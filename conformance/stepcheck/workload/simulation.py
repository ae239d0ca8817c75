"""One workload on one engine, in another process, so that the engine may hang or die."""

import mmap
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from attrs import evolve, frozen

from stepcheck.engines.process import Heartbeat, Tell, Worker
from stepcheck.engines.target import Target
from stepcheck.recording.lines import Header
from stepcheck.recording.writing import Encoder, recording
from stepcheck.run.runner import (
    Beating,
    Observer,
    Outcome,
    Streamer,
    new_checker,
    outcome_of,
    serve,
)
from stepcheck.scenarios import model
from stepcheck.workload.figures import Figures
from stepcheck.workload.meter import Meter
from stepcheck.workload.sender import Sender
from stepcheck.workload.statistics import Stairs
from stepcheck.workload.timing import Cost
from stepcheck.workload.traffic import Workload
from stepcheck_spec.checker import Checker
from stepcheck_spec.converters import FrozenDict
from stepcheck_spec.events import Crashed, Event, Stepped, Submitted
from stepcheck_spec.records import Config

_STEPS_PER_TICK = 256


@frozen
class Setup:
    """All that decides a simulation, beside the engine."""

    workload: Workload
    config: Config
    cost: Cost
    concurrency: int


@frozen
class Simulation:
    outcome: Outcome
    figures: Figures | None = None
    """None if a rule was broken: figures for a part of the workload would mislead."""
    plots: dict[str, Stairs] | None = None
    submitted_at: Mapping[int, int] = FrozenDict()
    """The index of each request that was submitted, in that order, and the step that came next."""


@frozen
class _Ticker(Observer):
    """Leaves word of the run's course, where it outlives an engine that dies."""

    meter: Meter
    tell: Tell
    submitted_at: np.ndarray

    def saw(self, event: Event, checker: Checker) -> None:
        step = checker.ledger.step
        if isinstance(event, Submitted) and not event.last:
            self.submitted_at[int(event.request.id)] = step
        elif isinstance(event, Stepped) and not step % _STEPS_PER_TICK:
            self.tell(self.meter.output_tokens)


def simulate(
    target: Target, setup: Setup, progress: Callable[[int], object], record: Path | None = None
) -> Simulation:
    """`progress` hears how many output tokens there have been."""
    heartbeat, config, encoder = Heartbeat(), setup.config, Encoder()
    submitted_at = np.frombuffer(mmap.mmap(-1, 8 * len(setup.workload)), dtype=np.int64)
    submitted_at.fill(-1)

    def hear(message: int | bytes) -> None:
        if isinstance(message, bytes):
            write(message)
        else:
            progress(message)

    def work(_: object, tell: Tell) -> Simulation:
        recorders = [Streamer(lambda event: tell(encoder.line(event)))] if record else []
        sender = Sender(setup.workload, config.ranks, setup.concurrency)
        meter = Meter(config, setup.cost, sender)
        ticker = _Ticker(meter, tell, submitted_at)
        observers = meter, ticker, Beating(heartbeat), *recorders
        answer = partial(model.answer, acceptance=setup.cost.draft_acceptance)
        outcome = serve(target.engine, config, sender, *observers, answer=answer)
        if outcome.violation or not meter.done:
            return Simulation(outcome)
        return Simulation(outcome, meter.figures(), meter.plots())

    with ExitStack() as stack:
        worker = Worker(work, heartbeat, show_output=False)
        stack.callback(worker.stop)
        if record:
            largest = target.largest_request(config)
            header = Header.of(target.name, config, largest, target.profile)
            write = stack.enter_context(recording(record, header))
        result: Simulation | Crashed = worker.perform(None, hear, target.profile.timeout)
        if isinstance(result, Crashed):
            if record:
                write(encoder.line(result))
            result = Simulation(_crashed(target, config, result, heartbeat.step))
    steps = {index: step for index, step in enumerate(submitted_at.tolist()) if step >= 0}
    return evolve(result, submitted_at=dict(sorted(steps.items(), key=lambda each: each[1])))


def _crashed(target: Target, config: Config, crash: Crashed, step: int) -> Outcome:
    """The checker died with the engine, so a new one hears of the crash alone."""
    checker = new_checker(target.engine, config)
    checker.ledger.step = step
    checker.feed(crash)
    return outcome_of(checker)
