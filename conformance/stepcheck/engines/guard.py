"""Keeps an adapter's class methods out of the suite's own process.

`fit` and `largest_request` are the adapter's code as much as `step` is, and may call the engine's.
If one of them looped, the run would never end, and if it called `exit(0)`, the run would pass. So
they are asked in a worker, under the profile's timeout.
"""

import os
import weakref
from functools import lru_cache
from typing import Any

from stepcheck.engines.process import Heartbeat, Tell, Worker
from stepcheck_adapters.stdio.client import StdioEngine
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError, adapter_fault
from stepcheck_spec.events import Crashed
from stepcheck_spec.records import Config

_METHODS = "fit", "largest_request"
_OUR_MODULES = "stepcheck_adapters.", "stepcheck_spec."
_REMEMBERED = 4096


def guarded(engine: type[Engine]) -> type[Engine]:
    """The same engine. Methods that are stepcheck's own need no guard, which saves time."""
    foreign = any(
        method in vars(base) and not base.__module__.startswith(_OUR_MODULES)
        for base in engine.__mro__
        for method in _METHODS
    )
    if not foreign or issubclass(engine, StdioEngine):
        return engine
    home, guard = os.getpid(), _Guard(engine)

    def stand_in(method: str) -> Any:
        def call(cls: Any, config: Config) -> Any:
            if os.getpid() == home:  # The repr tells an option 1 from True.
                return guard.ask(method, config, repr(config.options))
            return getattr(super(wrapper, cls), method)(config)

        return classmethod(call)

    members = {method: stand_in(method) for method in _METHODS}
    wrapper: Any = type(engine.__name__, (engine,), members | {"__module__": engine.__module__})
    return wrapper  # type: ignore[no-any-return]


def asked(engine: type[Engine], method: str, config: Config) -> Any:
    """What a class method returns. Whatever it raises is a fault of the adapter."""
    try:
        answer = getattr(engine, method)(config)
    except (AdapterError, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise adapter_fault(f"{method}()", error) from error
    kind = Config if method == "fit" else int
    if not isinstance(answer, kind):
        raise AdapterError(f"{method}() returned {answer!r}, which is no {kind.__name__}")
    return answer


class _Guard:
    def __init__(self, engine: type[Engine]) -> None:
        self._engine = engine
        self._worker: Worker | None = None
        self.ask = lru_cache(_REMEMBERED)(self._ask)

    def _ask(self, method: str, config: Config, _: str) -> Any:
        worker = self._worker = self._worker or self._start()
        answer = worker.perform((method, config), print, self._engine.profile.timeout)
        if isinstance(answer, Crashed):
            self._stop()
            self._worker = None
            raise AdapterError(f"{method}() {answer.detail}\n{answer.traceback}".rstrip())
        return answer

    def _start(self) -> Worker:
        engine, heartbeat = self._engine, Heartbeat()

        def work(order: tuple[str, Config], tell: Tell) -> Any:
            heartbeat.calling(order[0])
            return asked(engine, *order)

        worker = Worker(work, heartbeat, show_output=False)
        self._stop = weakref.finalize(self, _stop, worker, os.getpid())
        return worker


def _stop(worker: Worker, parent: int) -> None:
    if os.getpid() == parent:
        worker.stop()
