"""One workload on one engine, in another process, so that the engine may hang or die."""

import mmap
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from attrs import evolve, frozen

from stepcheck.recording.lines import Header
from stepcheck.recording.writing import Encoder, recording
from stepcheck.runner import Observer, Outcome, Streamer, new_checker, outcome_of, serve
from stepcheck.subject import Subject
from stepcheck.worker import Pulse, Tell, Worker
from stepcheck.workload.clock import Cost, Sender
from stepcheck.workload.figures import Figures
from stepcheck.workload.meter import Meter
from stepcheck.workload.traffic import Workload
from stepcheck_spec.checker import Checker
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
    plots: dict[str, list[tuple[float, float]]] | None = None
    submitted_at: tuple[int, ...] = ()
    """The step before which each request was submitted, for those that were."""


@frozen
class _Ticker(Observer):
    """Leaves word of the run's course, where it outlives an engine that dies."""

    meter: Meter
    tell: Tell
    submitted_at: np.ndarray

    def saw(self, event: Event, checker: Checker) -> None:
        step = checker.ledger.step
        if isinstance(event, Submitted) and not event.last:
            self.submitted_at[checker.ledger.submitted] = step
        elif isinstance(event, Stepped) and not step % _STEPS_PER_TICK:
            self.tell(self.meter.output_tokens)


def simulate(
    subject: Subject, setup: Setup, progress: Callable[[int], object], record: Path | None = None
) -> Simulation:
    """`progress` hears how many output tokens there have been."""
    pulse, config, encoder = Pulse(), setup.config, Encoder()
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
        outcome = serve(subject.engine, config, sender, meter, ticker, pulse, *recorders)
        if outcome.violation or not meter.done:
            return Simulation(outcome)
        return Simulation(outcome, meter.figures(), meter.plots())

    with ExitStack() as stack:
        worker = Worker(work, pulse, show_output=False)
        stack.callback(worker.stop)
        if record:
            largest = subject.largest_request(config)
            header = Header.of(subject.name, config, largest, subject.profile)
            write = stack.enter_context(recording(record, header))
        result: Simulation | Crashed = worker.perform(None, hear, subject.profile.timeout)
        if isinstance(result, Crashed):
            if record:
                write(encoder.line(result))
            result = Simulation(_crashed(subject, config, result, pulse.step))
    return evolve(result, submitted_at=tuple(submitted_at[submitted_at >= 0].tolist()))


def _crashed(subject: Subject, config: Config, crash: Crashed, step: int) -> Outcome:
    """The checker died with the engine, so a new one hears of the crash alone."""
    checker = new_checker(subject.engine, config)
    checker.ledger.step = step
    checker.feed(crash)
    return outcome_of(checker)
