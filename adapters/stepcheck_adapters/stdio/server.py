"""The engine's side of the protocol, for any Python adapter."""

import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from attrs import fields, fields_dict

from stepcheck_adapters import defects
from stepcheck_adapters.cures import cured, stock_of
from stepcheck_adapters.origins import origins_of
from stepcheck_adapters.stdio import crashes
from stepcheck_adapters.stdio.messages import OPTIONAL_CALLS, Declared, KnownEntry
from stepcheck_adapters.stdio.wire import PROTOCOL, Breach, Message, decode, encode
from stepcheck_adapters.threads import ThreadWatch
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.events import Action
from stepcheck_spec.features.catalogue import ACTIONS
from stepcheck_spec.plain import fields_of, read
from stepcheck_spec.profile import Known, Profile
from stepcheck_spec.records import Batch, Config, Request, Sampled, Step, Transfer
from stepcheck_spec.scenario import Scenario

T = TypeVar("T")

_LONGEST_TIMEOUT = 1e9
"""JSON has no infinity."""
_ACTIONS = {action.method: action for action in ACTIONS}


class _Raised(Exception):
    """The adapter raised this one's cause."""


def claim_streams() -> tuple[BinaryIO, BinaryIO]:
    """Keep stdin and stdout for the protocol. Prints, those of C code too, go to stderr."""
    streams = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    return streams


class Server:
    def __init__(
        self, kind: type[Engine], reader: BinaryIO, writer: BinaryIO, locate: Callable[[Path], Path]
    ) -> None:
        """`locate` finds the scenario of a known defect."""
        self._kind, self._locate = kind, locate
        self._reader, self._writer = reader, writer
        self._turn = threading.Lock()
        """Free only while the suite waits in a scenario, which is when any thread may call it."""
        self._engine: Engine | None = None
        self._model: _Model | None = None
        self._threads = ThreadWatch()
        self._asked_for = cache(self._engine_for)

    def run(self) -> None:
        """Reply to calls until stdin ends."""
        with self._turn, suppress(EOFError, BrokenPipeError):
            while True:
                message = self._receive()
                reply = {"reply": message.get("call")}
                try:
                    line = encode(reply | self._answer(message))
                except _Raised as raised:
                    assert raised.__cause__
                    line = encode(reply | {"crash": crashes.describe(raised.__cause__)})
                except AdapterError as error:
                    line = encode(reply | {"error": str(error)})
                except (KeyError, TypeError, ValueError) as error:
                    line = encode(reply | {"error": f"cannot serve {message!r:.200}: {error!r}"})
                self._send(line)

    def call_suite(self, model: "_Model", message: Message) -> Message:
        with self._turn:
            if model is not self._model:
                raise AdapterError("the executor was called after its scenario had ended")
            self._send(encode(message))
            return self._receive()

    def _answer(self, message: Message) -> Message:
        kind = self._asked_for(message.get("stock", False), tuple(message.get("cures", ())))
        match message["call"], self._engine:
            case "hello", _:
                return self._hello(message["protocols"])
            case "fit", _:
                fitted = _call(kind.fit, _read(Config, message, "config"))
                return {"config": _fitted(_expect(Config, fitted, "fit"), message["config"])}
            case "largest_request", _:
                largest = _call(kind.largest_request, _read(Config, message, "config"))
                return {"tokens": _expect(int, largest, "largest_request")}
            case "covers", _:
                when = kind.profile.known[message["known"]].when
                scenario = _read(Scenario, message, "scenario")
                return {"covered": not when or bool(_call(when, scenario))}
            case "start", _:
                self._threads.stop()
                self._engine, self._model, self._threads = None, _Model(self), ThreadWatch()
                self._engine = self._drive(kind, _read(Config, message, "config"), self._model)
            case "submit", Engine() as engine:
                self._drive(engine.submit, _read(Request, message, "request"))
            case "abort", Engine() as engine:
                self._drive(engine.abort, message["request_id"])
            case call, Engine() as engine if call in _ACTIONS:
                return self._act(engine, _ACTIONS[call], message)
            case "step", Engine() as engine:
                return fields_of(_expect(Step, self._drive(engine.step), "step"))
            case "close", Engine() as engine:
                self._engine = None
                self._drive(engine.close)
                self._drive(self._threads.wait)
                self._model = None
            case call, _:
                raise AdapterError(f"the call {call!r} is unknown, or comes out of order")
        return {}

    def _engine_for(self, stock: bool, cures: tuple[int, ...]) -> type[Engine]:
        if stock and (built_in := _stock_of(self._kind)):
            return built_in
        known = self._kind.profile.known
        return cured(self._kind, [known[index] for index in cures]) if cures else self._kind

    def _act(self, engine: Engine, action: type[Action], message: Message) -> Message:
        types = {field.name: field.type for field in fields(action)}
        arguments = [_read(types[name], message, name) for name in action.parameters()]
        result = self._drive(getattr(engine, action.method), *arguments)
        event = action.answered(arguments, result)
        return {action.answer: getattr(event, action.answer)} if action.answer else {}

    def _hello(self, protocols: list[int]) -> Message:
        if PROTOCOL not in protocols:
            raise AdapterError(f"this server speaks version {PROTOCOL}, and the suite {protocols}")
        kind, stock = self._kind, _stock_of(self._kind)
        return {
            "protocol": PROTOCOL,
            "profile": self._declared(kind.profile),
            "answers": [call for call in OPTIONAL_CALLS if _overrides(kind, call)],
            "origins": origins_of(kind),
            "stock": stock and self._declared(stock.profile),
        }

    def _declared(self, profile: Profile) -> Message:
        declared = {name: getattr(profile, name) for name in fields_dict(Declared)}
        if not profile.defaults:  # An earlier suite does not know this key.
            del declared["defaults"]
        return declared | {
            "timeout": min(profile.timeout, _LONGEST_TIMEOUT),
            "known": [_entry(each, self._locate(Path(each.scenario))) for each in profile.known],
        }

    def _drive(self, call: Callable[..., T], *arguments: object) -> T:
        self._turn.release()
        try:
            result = _call(call, *arguments)
            _call(self._threads.check)
            return result
        finally:
            self._turn.acquire()

    def _send(self, line: bytes) -> None:
        self._writer.write(line)
        self._writer.flush()

    def _receive(self) -> Message:
        while line := self._reader.readline():
            if line.strip():
                return decode(line)
        raise EOFError


class _Model(Executor):
    def __init__(self, server: Server) -> None:
        self._call = partial(server.call_suite, self)

    def run(self, batch: Batch) -> Sequence[Sampled]:
        if not isinstance(batch, Batch):
            raise AdapterError(f"run() takes a Batch, and it was given {batch!r:.600}")
        results = self._call({"call": "run", **fields_of(batch)})["results"]
        return [Sampled(result["tokens"], result["drafts"]) for result in results]

    def collective(self, rank: int, name: str) -> None:
        self._call({"call": "collective", "rank": rank, "name": name})

    def transfer(self, transfer: Transfer) -> int:
        return _read(int, self._call({"call": "transfer", **fields_of(transfer)}), "number")

    def poll(self, number: int, *, wait: bool = False) -> bool | None:
        ok: bool | None = self._call({"call": "poll", "number": number, "wait": wait})["ok"]
        return ok

    def synced(self, rank: int, running: int = 0) -> None:
        self._call({"call": "synced", "rank": rank, "running": running})


def _call(call: Callable[..., T], *arguments: object) -> T:
    try:
        return call(*arguments)
    except (AdapterError, Breach, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise _Raised from error


def _expect(kind: type[T], result: object, call: str) -> T:
    if not isinstance(result, kind):
        raise AdapterError(f"{call}() must return a {kind.__name__}, and it returned {result!r}")
    return result


def _overrides(kind: type[Engine], method: str) -> bool:
    return next(base for base in kind.__mro__ if method in vars(base)) is not Engine


def _stock_of(kind: type[Engine]) -> type[Engine] | None:
    """The built-in adapter whose known defects it inherits, unless it is that adapter."""
    owners = (stock_of(kind, each) for each in kind.profile.known if defects.is_built_in(each))
    return next((owner for owner in owners if owner is not kind), None)


def _entry(known: Known, path: Path) -> KnownEntry:
    built_in = defects.is_built_in(known)
    return KnownEntry(
        known.rule,
        known.reason,
        path.name if built_in else str(path.absolute()),
        known.matching,
        when=known.when is not None,
        built_in=built_in,
        cure=known.cure is not None,
        releases=known.releases,
    )


def _read(kind: type[T], message: Message, key: str) -> T:
    """A later suite may send keys that this server does not know, and they are safe to ignore."""
    return read(kind, message[key], key, strict=False)


def _fitted(config: Config, asked: Message) -> Message:
    """A key that is left out keeps the value that was asked, so one that `fit` cleared must go."""
    cleared = {name: getattr(config, name) for name in fields_dict(Config) if name in asked}
    return cleared | fields_of(config)
