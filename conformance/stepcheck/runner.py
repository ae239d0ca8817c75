"""Plays one scenario on one engine, in this process, with the checker listening."""

import string
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count, product
from pathlib import Path
from typing import ParamSpec, TypeVar

from attrs import frozen

from stepcheck import shadow
from stepcheck.prompts import private_prompts
from stepcheck_spec.checker import Checker
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.events import (
    Aborted,
    CacheReset,
    Crashed,
    Entered,
    Event,
    Ran,
    Stepped,
    Submitted,
)
from stepcheck_spec.frozen import FrozenDict
from stepcheck_spec.records import Batch, Request, Sampled, Step
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.scenario import Scenario, ScriptedRequest

P = ParamSpec("P")
T = TypeVar("T")


@frozen
class Outcome:
    """How one scenario went."""

    violation: Violation | None
    exercised: frozenset[str]
    waived: frozenset[str]
    """The waived rules that were broken."""
    steps: int
    hung: bool = False
    situations: Mapping[tuple[int, int], tuple[int, str, int, int]] = FrozenDict()
    """What the search steers by, if the run was watched for it."""
    twists: frozenset[int] = frozenset()
    compared: int = 0
    uncompared: int = 0
    """The rows whose logits a real model checked, and those that it had to leave out."""


class Observer:
    """Follows a run from inside its process."""

    def calling(self, call: str | None) -> None:
        """A call into the engine begins, or with None, has returned."""

    def saw(self, event: Event, checker: Checker) -> None:
        """An event is about to be judged."""


def play(engine: type[Engine], scenario: Scenario, *observers: Observer) -> Outcome:
    """Raises `AdapterError` for a set-up fault. An engine that hangs will hang the caller."""
    run = _Run(engine, scenario, observers)
    run.play()
    return outcome_of(run.checker)


def new_checker(engine: type[Engine], scenario: Scenario) -> Checker:
    return Checker(scenario.config, engine.largest_request(scenario.config), engine.profile)


def outcome_of(checker: Checker) -> Outcome:
    waived = frozenset(checker.waived)
    return Outcome(checker.violation, checker.exercised, waived, checker.ledger.step)


class _Over(Exception):
    """The checker has seen enough."""


class _Run(Executor):
    """The client and the model of one run: everything around the engine."""

    def __init__(
        self, engine: type[Engine], scenario: Scenario, observers: Sequence[Observer]
    ) -> None:
        self.checker = new_checker(engine, scenario)
        self._ledger = self.checker.ledger
        self._engine = engine
        self._scenario = scenario
        self._observers = observers
        self._lock = threading.RLock()
        self._fault: AdapterError | None = None
        self._pools_free = False

    def run(self, batch: Batch) -> Sequence[Sampled]:
        with self._lock:
            try:
                results = shadow.answer(batch, self._ledger)
            except Exception as error:
                raise self._malformed(batch, error) from error
            self._emit(Ran(batch, results))
        return list(results)

    def collective(self, rank: int, name: str) -> None:
        self._emit(Entered(rank, name))

    def play(self) -> None:
        engine = None
        try:
            engine = self._call("__init__", self._engine, self._scenario.config, self)
            self._follow_script(engine)
            while self._ledger.lingering and not self._pools_free:
                self._step(engine)
            for request in last_requests(self._scenario, self._ledger.largest_request):
                self._submit(engine, request, last=True)
            self._drain(engine)
        except _Over:
            pass
        finally:
            if engine is not None:
                self._close(engine)

    def _follow_script(self, engine: Engine) -> None:
        arrivals: defaultdict[int, list[ScriptedRequest]] = defaultdict(list)
        aborts: defaultdict[int, list[str]] = defaultdict(list)
        for request in self._scenario.requests:
            arrivals[request.arrives].append(request)
            if request.aborts is not None:
                aborts[request.aborts].append(request.id)
        resets = set(self._scenario.cache_resets)
        last_cue = max([0, *arrivals, *resets])
        for step in count():
            if step > last_cue and not self._ledger.open:
                return
            for request in arrivals.get(step, ()):
                self._submit(engine, request.plain())
            for request_id in aborts.get(step, ()):
                if request_id in self._ledger.open:
                    self._emit(Aborted(request_id))
                    self._call("abort", engine.abort, request_id)
            if step in resets:
                self._emit(CacheReset(bool(self._call("reset_cache", engine.reset_cache))))
            self._step(engine)

    def _drain(self, engine: Engine) -> None:
        while self._ledger.open:
            self._step(engine)

    def _submit(self, engine: Engine, request: Request, last: bool = False) -> None:
        self._emit(Submitted(request, last))
        self._call("submit", engine.submit, request)

    def _step(self, engine: Engine) -> None:
        step = self._call("step", engine.step)
        if not isinstance(step, Step):
            raise AdapterError(f"step() must return a Step, and it returned {step!r}")
        self._emit(Stepped(step))
        config = self._ledger.config
        self._pools_free = step.free_blocks == (config.num_blocks,) * config.ranks
        self._stop_if_over()
        if self.checker.waived and self._is_endless():
            raise _Over

    def _is_endless(self) -> bool:
        """The rules bound every run, but one that breaks a waived rule may escape that bound."""
        lives, patience = self._ledger.lives.values(), self._ledger.patience
        if not lives or self._ledger.step % 1024:
            return False
        work = sum(len(life.request.prompt) + life.request.max_tokens for life in lives)
        return self._ledger.step > max(life.submitted_at for life in lives) + 100 * (
            work + patience
        )

    def _close(self, engine: Engine) -> None:
        try:
            self._call("close", engine.close)
        except _Over:
            return

    def _call(self, name: str, call: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        for observer in self._observers:
            observer.calling(name)
        try:
            result = call(*args, **kwargs)
        except (AdapterError, KeyboardInterrupt):
            raise
        except BaseException as error:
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
    text = "".join(traceback.format_list(frames[-6:]))
    detail = f"raised {name}: {error}" if str(error) else f"raised {name}."
    return Crashed(call, "raises", detail, name + where, text)


def last_requests(scenario: Scenario, size: int) -> list[Request]:
    """For each rank, a request of the largest size that fits, which shares nothing."""
    if size < 2:
        return []
    ranks = range(scenario.config.ranks)
    taken = [request.prompt for request in scenario.requests]
    [*_, prompt] = private_prompts([*taken, size - 1])
    names = _unused_ids([request.id for request in scenario.requests])
    return [Request(name, prompt, 1, rank=rank) for rank, name in zip(ranks, names, strict=False)]


def _unused_ids(taken: list[str]) -> Iterator[str]:
    """Ids as wide as the others, from `z` down, of which none begins with a taken one."""
    prefixes = tuple(taken)
    alphabet = (string.digits + string.ascii_uppercase + string.ascii_lowercase)[::-1]
    letters = alphabet + "".join(map(chr, range(0x3B1, 0x3CA)))
    names = map("".join, product(letters, repeat=max(map(len, taken), default=1)))
    return (name for name in names if not name.startswith(prefixes))
