"""One workload on one engine, in another process, so that the engine may hang or die."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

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

_STEPS_PER_TICK = 64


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


class _Tick(NamedTuple):
    output_tokens: int
    submitted_at: int | None


@frozen
class _Ticker(Observer):
    meter: Meter
    tell: Tell

    def saw(self, event: Event, checker: Checker) -> None:
        step = checker.ledger.step
        if isinstance(event, Submitted) and not event.last:
            self.tell(_Tick(self.meter.output_tokens, step))
        elif isinstance(event, Stepped) and not step % _STEPS_PER_TICK:
            self.tell(_Tick(self.meter.output_tokens, None))


def simulate(
    subject: Subject, setup: Setup, progress: Callable[[int], object], record: Path | None = None
) -> Simulation:
    """`progress` hears how many output tokens there have been."""
    pulse, config, submitted_at = Pulse(), setup.config, list[int]()

    def hear(message: _Tick | bytes) -> None:
        if isinstance(message, bytes):
            write(message)
            return
        progress(message.output_tokens)
        if message.submitted_at is not None:
            submitted_at.append(message.submitted_at)

    def work(_: object, tell: Tell) -> Simulation:
        recorders = [Streamer(lambda event: tell(encoder.line(event)))] if record else []
        return _simulate_here(subject, setup, tell, pulse, *recorders)

    encoder = Encoder()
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
    return evolve(result, submitted_at=tuple(submitted_at))


def _simulate_here(subject: Subject, setup: Setup, tell: Tell, *observers: Observer) -> Simulation:
    sender = Sender(setup.workload, setup.config.ranks, setup.concurrency)
    meter = Meter(setup.config, setup.cost, sender)
    outcome = serve(subject.engine, setup.config, sender, meter, _Ticker(meter, tell), *observers)
    if outcome.violation or not meter.done:
        return Simulation(outcome)
    return Simulation(outcome, meter.figures(), meter.plots())


def _crashed(subject: Subject, config: Config, crash: Crashed, step: int) -> Outcome:
    """The checker died with the engine, so a new one hears of the crash alone."""
    checker = new_checker(subject.engine, config)
    checker.ledger.step = step
    checker.feed(crash)
    return outcome_of(checker)
