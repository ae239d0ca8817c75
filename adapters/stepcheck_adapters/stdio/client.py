"""An `Engine` that stands for a command.

The class is used in pytest's process, and its instances in a worker that may be killed in the
middle of a line. So each of them starts the command for itself, and keeps it for as long as it can.
"""

import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, ClassVar, NoReturn, ParamSpec, TypeVar

from stepcheck_adapters import defects
from stepcheck_adapters.stdio.conversation import Conversation
from stepcheck_adapters.stdio.crashes import RemoteError
from stepcheck_adapters.stdio.messages import (
    Covered,
    Declared,
    Done,
    Fitted,
    KnownEntry,
    Largest,
    reply_to,
)
from stepcheck_adapters.stdio.process import Ended, Process
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.events import Action
from stepcheck_spec.features.catalogue import ACTIONS
from stepcheck_spec.plain import fields_of
from stepcheck_spec.profile import Known, Profile
from stepcheck_spec.records import Config, Request, Step
from stepcheck_spec.scenario import Scenario

P = ParamSpec("P")
T = TypeVar("T")


class Remote:
    """A command, what it declares, and this process's conversation with it."""

    def __init__(self, name: str, start: Callable[[], Process], start_timeout: float) -> None:
        self._name, self._start, self._start_timeout = name, start, start_timeout
        self._home = os.getpid()
        self._connect()
        self._remembered: Callable[..., Any] = lru_cache(maxsize=4096)(self._ask_about)

    def conversation(self) -> Conversation:
        if self._conversation.process.closed:
            self._connect()
        return self._conversation

    def ask(self, kind: type[T], call: str, /, **fields: Any) -> T:
        return self.conversation().ask(kind, call, self.hello.profile.timeout, **fields)

    def ask_about(self, kind: type[T], call: str, config: Config, **keys: object) -> T:
        """The search asks about one config many times. Its repr tells an option 1 from True."""
        answer: T = self._remembered(kind, call, config, repr(config.options), **keys)
        return answer

    def _ask_about(self, kind: type, call: str, config: Config, _: str, **keys: object) -> Any:
        return self.ask(kind, call, config=config, **keys)

    def _connect(self) -> None:
        process = self._start()
        self._conversation = Conversation(self._name, process)
        self.hello = self._conversation.greet(self._start_timeout)
        if os.getpid() != self._home:
            # A hung worker is asked for its stack, and the one that matters is the engine's.
            signal.signal(signal.SIGUSR1, lambda *_: _show_stack(process))


def _show_stack(process: Process) -> None:
    if not process.closed:
        process.ask_for_stack(echo=True)


def _as_if_local(method: Callable[P, T]) -> Callable[P, T]:
    """Raise where the engine raised and die as it died, so that the verdict is the same."""

    @wraps(method)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(*args, **kwargs)
        except RemoteError as error:
            error.__traceback__ = error.remote_traceback()
            raise
        except Ended as ended:
            _end_with(ended.status)

    return call


def _end_with(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):  # SIGKILL has no other action.
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


class StdioEngine(Engine):
    remote: ClassVar[Remote]
    stock: ClassVar[bool] = False
    """It stands for the built-in adapter that the command's own is a subclass of."""

    @classmethod
    def _which(cls) -> dict[str, object]:
        """The keys that ask for another engine than the command's own."""
        cures = tuple(vars(base)["cures"] for base in cls.__mro__ if "cures" in vars(base))
        return {key: value for key, value in (("stock", cls.stock), ("cures", cures)) if value}

    @classmethod
    def fit(cls, config: Config) -> Config:
        if "fit" not in cls.remote.hello.answers:
            return config
        return cls.remote.ask_about(Fitted, "fit", config, **cls._which()).config

    @classmethod
    def largest_request(cls, config: Config) -> int:
        # Every run begins here, before the first timed call. So start-up never counts as a hang.
        cls.remote.conversation()
        if "largest_request" not in cls.remote.hello.answers:
            return super().largest_request(config)
        return cls.remote.ask_about(Largest, "largest_request", config, **cls._which()).tokens

    @_as_if_local
    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        self._conversation = self.remote.conversation()
        self._conversation.drive(Done, "start", executor, config=config, **self._which())

    @_as_if_local
    def submit(self, request: Request) -> None:
        self._conversation.drive(Done, "submit", self.executor, request=request)

    @_as_if_local
    def abort(self, request_id: str) -> None:
        self._conversation.drive(Done, "abort", self.executor, request_id=request_id)

    @_as_if_local
    def step(self) -> Step:
        return self._conversation.drive(Step, "step", self.executor)

    @_as_if_local
    def close(self) -> None:
        if not self._conversation.process.closed:
            self._conversation.drive(Done, "close", self.executor)


def _sending(action: type[Action]) -> Callable[..., Any]:
    """The method of `StdioEngine` for an action."""
    answer = reply_to(action)

    def send(self: StdioEngine, *arguments: object) -> Any:
        keys = dict(zip(action.parameters(), arguments, strict=True))
        reply: Any = self._conversation.drive(answer, action.method, self.executor, **keys)
        return action.answer and getattr(reply, action.answer)

    return _as_if_local(send)


for _action in ACTIONS:
    setattr(StdioEngine, _action.method, _sending(_action))


def engine_of(remote: Remote, folder: Path) -> type[Engine]:
    """The class that stands for a command, whose known scenarios are relative to `folder`."""

    def standing_for(declared: Declared, base: type[Engine], stock: bool) -> type[Engine]:
        known = [_known(remote, folder, *each) for each in enumerate(declared.known)]
        profile = Profile(**{**fields_of(declared), "known": known})
        members = {"remote": remote, "profile": profile, "stock": stock}
        return type(StdioEngine.__name__, (base,), members)

    hello = remote.hello
    base = standing_for(hello.stock, StdioEngine, stock=True) if hello.stock else StdioEngine
    return standing_for(hello.profile, base, stock=False)


def _known(remote: Remote, folder: Path, index: int, entry: KnownEntry) -> Known:
    def when(scenario: Scenario) -> bool:
        return remote.ask(Covered, "covers", known=index, scenario=scenario).covered

    return Known(
        entry.rule,
        entry.reason,
        (defects.FOLDER if entry.built_in else folder) / entry.scenario,
        when if entry.when else None,
        matching=entry.matching,
        cure=type("Cure", (), {"cures": index}) if entry.cure else None,
        releases=entry.releases,
    )
