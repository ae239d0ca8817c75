"""The suite's half of the dialogue with one process: a call, the engine's own calls, the reply."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from attrs import define, evolve, fields_dict

from stepcheck_adapters.stdio.crashes import RemoteError
from stepcheck_adapters.stdio.messages import Collective, Crash, Fitted, Hello, Poll
from stepcheck_adapters.stdio.process import Ended, Process
from stepcheck_adapters.stdio.wire import PROTOCOL, Breach, Message, decode, encode
from stepcheck_spec import SPEC_VERSION
from stepcheck_spec.engine import Executor
from stepcheck_spec.errors import AdapterError, unknown
from stepcheck_spec.features.transfers.notices import Synced
from stepcheck_spec.plain import Malformed, read, without_defaults
from stepcheck_spec.records import Batch, Config, Transfer

T = TypeVar("T")


@define
class Conversation:
    name: str
    process: Process
    _declared: frozenset[str] = frozenset()
    """The engine's features. It is sent the keys of no later feature than these."""

    def greet(self, timeout: float) -> Hello:
        try:
            hello = self.ask(Hello, "hello", timeout, protocols=[PROTOCOL], spec=SPEC_VERSION)
        except AdapterError:
            self.process.close()
            raise
        self._declared = frozenset(hello.profile.features)
        return hello

    def ask(self, kind: type[T], call: str, timeout: float, /, **fields: Any) -> T:
        """A call outside any scenario. Whatever goes wrong here is a set-up fault."""
        try:
            return self._converse(kind, {"call": call, **fields}, None, timeout)
        except RemoteError as error:
            crash = error.crash
            place = "".join(f" ({frame.file}:{frame.line})" for frame in crash.frames[-1:])
            raise AdapterError(f"{call}() raised {crash.type}: {crash.message}{place}") from None

    def drive(self, kind: type[T], call: str, executor: Executor, /, **fields: Any) -> T:
        """A call within a scenario. Raises `RemoteError` or `Ended`; a hang hangs the caller."""
        return self._converse(kind, {"call": call, **fields}, executor, math.inf)

    def _converse(
        self, kind: type[T], asked: Message, executor: Executor | None, timeout: float
    ) -> T:
        call, in_scenario = asked["call"], executor is not None
        with self._closing_on_failure(call, timeout, in_scenario):
            message = self._exchange(asked, timeout, in_scenario)
            while "call" in message:
                message = self._exchange(_play_model(message, executor), timeout, in_scenario)
            result = _failure(message, call, self.process.hide) or _result(kind, message, asked)
        if isinstance(result, Exception):
            raise result
        return result

    def _exchange(self, message: Message, timeout: float, echo: bool) -> Message:
        return decode(self.process.exchange(encode(message, self._declared), timeout, echo))

    @contextmanager
    def _closing_on_failure(self, call: str, timeout: float, in_scenario: bool) -> Iterator[None]:
        """After a call that got no proper reply, nobody knows whose turn it is."""
        try:
            yield
        except (Breach, Malformed) as breach:
            raise self._fault(f"broke the protocol during {call}: {breach}") from None
        except TimeoutError:
            self.process.ask_for_stack()
            raise self._fault(
                f"did not reply to {call} within {timeout:g} s. Does it flush each line?"
            ) from None
        except BaseException as error:
            if isinstance(error, Ended) and not in_scenario:
                raise self._fault(f"ended ({error}) before it replied to {call}") from None
            self.process.close()
            raise

    def _fault(self, problem: str) -> AdapterError:
        problem, words = self.process.hide(problem), self.process.last_words()
        self.process.close()
        return AdapterError(f"{self.name} {problem}{'' if problem.endswith('?') else '.'} {words}")


def _play_model(message: Message, executor: Executor | None) -> Message:
    call = read(str, message.pop("call"), "call")
    if executor is None:
        raise Breach(f"it called {call!r:.80} outside a scenario")
    if call == "run":
        return {"reply": call, "results": executor.run(read(Batch, message, call))}
    if call == "collective":
        collective = read(Collective, message, call)
        executor.collective(collective.rank, collective.name)
        return {"reply": call}
    if call == "transfer":
        return {"reply": call, "number": executor.transfer(read(Transfer, message, call))}
    if call == "poll":
        poll = read(Poll, message, call)
        return {"reply": call, "ok": executor.poll(poll.number, wait=poll.wait)}
    if call == "synced":
        synced = read(Synced, message, call)
        executor.synced(synced.rank, synced.running)
        return {"reply": call}
    raise Breach(unknown("call", call[:80], ["run", "collective", "transfer", "poll", "synced"]))


def _failure(message: Message, call: str, hide: Callable[[str], str]) -> Exception | None:
    if (replied := read(str, message.pop("reply"), "reply")) != call:
        raise Breach(f"it replied to {replied!r:.80} instead")
    if (error := message.pop("error", None)) is not None:
        return AdapterError(hide(read(str, error, f"{call}.error")))
    if (crash := message.pop("crash", None)) is not None:
        crash = read(Crash, crash, f"{call}.crash")
        return RemoteError.of(evolve(crash, message=hide(crash.message)))
    return None


def _result(kind: type[T], message: Message, asked: Message) -> T:
    # First, since the keys of another version would only be called unknown.
    if kind is Hello and (version := read(int, message.get("protocol"), "protocol")) != PROTOCOL:
        raise Breach(f"it speaks version {version}, and this stepcheck speaks {PROTOCOL}")
    if kind is Fitted:
        message["config"] = _amend(asked["config"], message.get("config"))
    return read(kind, message, asked["call"])


def _amend(config: Config, changes: Any) -> Message:
    """A field that the reply to `fit` leaves out keeps its value, so that `Config` can grow."""
    changes = {} if changes is None else read(dict, changes, "fit.config")
    known = fields_dict(Config)
    given = {key: value for key, value in changes.items() if value is not None or key not in known}
    return {**without_defaults(config), **given}
