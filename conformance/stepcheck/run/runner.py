"""Plays one run on one engine, in this process, with the checker listening.

The runner stands on both sides of the engine: it makes the client's calls, and it is the executor
to which the engine hands its batches. Whatever passes either way becomes an event for the checker.
After the client's script it lets the engine drain, and sends each rank a last request of the
largest size, which only an engine that has leaked nothing can serve. It stops at the first
violation, or where its `Terms` say.
"""

import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from attrs import evolve, frozen

from stepcheck.engines.process import Heartbeat
from stepcheck.run.aliases import Aliases
from stepcheck.run.client import Client, Prelude, Script
from stepcheck.run.copy_engine import CopyEngine
from stepcheck.run.terms import IN_FULL, Terms
from stepcheck.scenarios import model
from stepcheck.scenarios.mutant import Moment
from stepcheck_adapters.threads import ThreadWatch
from stepcheck_spec.checker import Checker
from stepcheck_spec.converters import FrozenDict
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.events import Aborted, Crashed, Entered, Event, Ran, Stepped, Submitted
from stepcheck_spec.features.transfers.notices import Synced
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.pools import all_free
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Batch, Config, Request, Sampled, Step, Transfer
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.scenario import Scenario

P = ParamSpec("P")
T = TypeVar("T")
Answer = Callable[[Batch, Ledger], tuple[Sampled, ...]]

_STEPS_PER_TOKEN_AT_MOST, _STEPS_BETWEEN_LOOKS = 100, 1024
"""When a run that has gone on past a violation is given up as endless."""
_FRAMES_SHOWN = 6


@frozen
class Outcome:
    """How one scenario went."""

    violation: Violation | None
    exercised: frozenset[str]
    waived: frozenset[str]
    """The waived rules that were broken."""
    steps: int
    hung: bool = False
    served: bool = False
    """The client's own requests all came and ended."""
    cut: bool = False
    """It overran its terms."""
    situations: Mapping[tuple[int, int], Moment] = FrozenDict()
    """What the search steers by, if the run was watched for it."""
    transitions: frozenset[int] = frozenset()
    compared: int = 0
    uncompared: int = 0
    """The rows whose logits a real model checked, and those that it had to leave out."""


class Observer:
    """Follows a run from inside its process."""

    def calling(self, call: str | None) -> None:
        """A call into the engine begins, or with None, has returned."""

    def saw(self, event: Event, checker: Checker) -> None:
        """An event is about to be judged."""

    def raised(self, error: BaseException) -> None:
        """A call into the engine has raised, which is about to be judged as a crash."""


@frozen
class Streamer(Observer):
    """Passes each event on."""

    hear: Callable[[Event], object]

    def saw(self, event: Event, checker: Checker) -> None:
        self.hear(event)


class Beating(Observer):
    """Keeps a worker's heartbeat."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.calling = heartbeat.calling  # type: ignore[method-assign]


def play(
    engine: type[Engine], scenario: Scenario, *observers: Observer, terms: Terms = IN_FULL
) -> Outcome:
    copies = CopyEngine(scenario.transfer_delays, scenario.transfer_failures)
    return serve(engine, scenario.config, Script(scenario), *observers, terms=terms, copies=copies)


def serve(
    engine: type[Engine],
    config: Config,
    client: Client,
    *observers: Observer,
    terms: Terms = IN_FULL,
    answer: Answer = model.answer,
    copies: CopyEngine | None = None,
) -> Outcome:
    """Raises `AdapterError` for a set-up fault. An engine that hangs will hang the caller."""
    run = _Run(engine, config, observers, terms, answer, copies or CopyEngine())
    run.play(client)
    return outcome_of(run.checker, served=run.served, cut=run.cut)


def new_checker(engine: type[Engine], config: Config, terms: Terms = IN_FULL) -> Checker:
    return Checker(config, engine.largest_request(config), engine.profile, terms.past)


def outcome_of(checker: Checker, **facts: Any) -> Outcome:
    waived = frozenset(checker.waived)
    return Outcome(checker.violation, checker.exercised, waived, checker.ledger.step, **facts)


class _Over(Exception):
    """The checker has seen enough."""


class _Run(Executor):
    """Everything around the engine: it speaks for the client, and plays the model."""

    def __init__(
        self,
        engine: type[Engine],
        config: Config,
        observers: Sequence[Observer],
        terms: Terms,
        answer: Answer,
        copies: CopyEngine,
    ) -> None:
        self.checker = new_checker(engine, config, terms)
        self.served = self.cut = False
        self._terms = terms
        self._answer = answer
        self._copies = copies
        self._started = 0.0
        self._ledger = self.checker.ledger
        self._engine = engine
        self._observers = observers
        self._lock = threading.RLock()
        self._fault: AdapterError | None = None
        self._pools_free = False
        self._aliases = Aliases()

    def run(self, batch: Batch) -> Sequence[Sampled]:
        with self._lock:
            try:
                batch = self._aliases.batch(batch)
                results = self._answer(batch, self._ledger)
            except Exception as error:
                raise self._malformed(batch, error) from error
            self._emit(Ran(batch, results))
        return list(results)

    def collective(self, rank: int, name: str) -> None:
        self._emit(Entered(rank, name))

    def transfer(self, transfer: Transfer) -> int:
        with self._lock:
            if not (isinstance(transfer, Transfer) and self._ledger.config.moves_kv):
                self._fault = AdapterError(
                    "transfer() takes a Transfer, and needs host_blocks or prefill_ranks in the "
                    f"config. It was given {transfer!r:.200}"
                )
                raise self._fault
            started = self._copies.start(transfer, self._ledger.step)
            self._emit(started)
            return started.number

    def poll(self, number: int, *, wait: bool = False) -> bool | None:
        with self._lock:
            try:
                for ended in self._copies.poll(number, self._ledger.step, wait):
                    self._emit(ended)
            except AdapterError as fault:
                self._fault = fault
                raise
            return self._copies.outcome(number)

    def synced(self, rank: int, running: int = 0) -> None:
        if self._ledger.config.moves_kv:
            self._emit(Synced(rank, running))

    def play(self, client: Client) -> None:
        self._threads = ThreadWatch()
        with ExitStack() as ending, suppress(_Over):
            ending.callback(self._threads.stop)
            engine = self._call("__init__", self._engine, self._ledger.config, self)
            ending.callback(self._close, engine)
            self._check_profile(engine)
            self._started = time.time()
            for prelude in client.preludes(self._ledger):
                self._follow(engine, prelude)
            self.served = True
            self._look_for_leaks(engine, client)

    def _check_profile(self, engine: Engine) -> None:
        own = getattr(engine, "__dict__", {}).get("profile")
        if isinstance(own, Profile) and own.features != self._engine.profile.features:
            raise AdapterError("the profile is set in __init__; it must be the class's")

    def _look_for_leaks(self, engine: Engine, client: Client) -> None:
        while self._ledger.lingering and not self._pools_free:
            self._step(engine)
        size = self._ledger.largest_request
        if self._terms.affords(size // self._ledger.config.max_batch_tokens):
            for request in client.last_requests(size):
                self._submit(engine, request, last=True)
        while self._ledger.open:
            self._step(engine)

    def _follow(self, engine: Engine, prelude: Prelude) -> None:
        for request in prelude.arrivals:
            self._submit(engine, request)
        for request_id in prelude.aborts:
            if request_id in self._ledger.open:
                self._emit(Aborted(request_id))
                self._call("abort", engine.abort, self._aliases.id_of(request_id))
        for predecessor, request in prelude.retries:
            id = self._aliases.reuse(predecessor, request.id)
            self._emit(Submitted(request, alias=id))
            self._call("submit", engine.submit, evolve(request, id=id))
        for action, arguments in prelude.actions:
            result = self._call(action.method, getattr(engine, action.method), *arguments)
            self._emit(action.answered(arguments, result))
        self._step(engine)

    def _submit(self, engine: Engine, request: Request, last: bool = False) -> None:
        self._emit(Submitted(request, last))
        self._call("submit", engine.submit, request)

    def _step(self, engine: Engine) -> None:
        step = self._call("step", engine.step)
        if not isinstance(step, Step):
            raise AdapterError(f"step() must return a Step, and it returned {step!r}")
        try:
            step = self._aliases.step(step, self._ledger.requests)
        except Exception as error:
            raise self._malformed(step, error) from error
        self._emit(Stepped(step))
        self._pools_free = not self._ledger.open and all_free(self._ledger.config, step)
        self._stop_if_over()
        self.cut = self._terms.cuts(self._ledger.step, self._ledger.patience, self._started)
        if self.cut or ((self.checker.waived or self._terms.past) and self._is_endless()):
            raise _Over

    def _is_endless(self) -> bool:
        """The rules bound every run, but one that goes on past a violation may escape them."""
        requests, patience = self._ledger.requests.values(), self._ledger.patience
        if not requests or self._ledger.step % _STEPS_BETWEEN_LOOKS:
            return False
        work = sum(len(tracked.request.prompt) + tracked.request.max_tokens for tracked in requests)
        last_arrival = max(tracked.submitted_at for tracked in requests)
        return self._ledger.step > last_arrival + _STEPS_PER_TOKEN_AT_MOST * (work + patience)

    def _close(self, engine: Engine) -> None:
        with suppress(_Over):
            self._call("close", engine.close)
            self._call("close", self._threads.wait)

    def _call(self, name: str, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        for observer in self._observers:
            observer.calling(name)
        try:
            result = call(*args, **kwargs)
            self._threads.check()
        except (AdapterError, KeyboardInterrupt):
            raise
        except BaseException as error:
            for observer in self._observers:
                observer.raised(error)
            self._emit(_crash(name, error))
            self._stop_if_over()
            raise _Over from error
        finally:
            for observer in self._observers:
                observer.calling(None)
        if name != "__init__":
            self._stop_if_over()
        return result

    def _stop_if_over(self) -> None:
        if self._fault:
            raise self._fault
        if self.checker.over:
            raise _Over

    def _emit(self, event: Event) -> None:
        with self._lock:
            if self.checker.over:
                return
            try:
                for observer in self._observers:
                    observer.saw(event, self.checker)
                self.checker.feed(event)
            except AdapterError as fault:  # A project's own rule's: keep it from the engine.
                self._fault, self.checker.over = fault, True
            except Exception as error:
                raise self._malformed(event, error) from error

    def _malformed(self, record: object, error: Exception) -> AdapterError:
        """Also remembers the fault, since the engine might swallow it."""
        self._fault = AdapterError(
            f"the checker cannot read a record, perhaps for a field of the wrong type "
            f"({type(error).__name__}: {error}): {record!r:.600}"
        )
        return self._fault


def _crash(call: str, error: BaseException) -> Crashed:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    name = type(error).__name__
    where = f" in {Path(frames[-1].filename).name}:{frames[-1].name}" if frames else ""
    text = "".join(traceback.format_list(frames[-_FRAMES_SHOWN:]))
    detail = f"raised {name}: {error}" if str(error) else f"raised {name}."
    return Crashed(call, "raises", detail, name + where, text)
