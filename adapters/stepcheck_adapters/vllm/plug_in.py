"""Tells a third party's scheduler that lacks its surroundings from one that has a bug.

Such a class expects what its own platform and model runner would give it. So when it raises, it is
given a trial: one request, under the simplest config. If it serves that, the exception was a crash.
If not, the place where the trial failed says which of the adapter's hooks is wanting.
"""

import linecache
import re
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from vllm.platforms import current_platform
from vllm.v1.outputs import ModelRunnerOutput

from stepcheck_spec.engine import Executor
from stepcheck_spec.errors import AdapterError, adapter_fault
from stepcheck_spec.records import Batch, Config, Request, Sampled

if TYPE_CHECKING:
    from stepcheck_adapters.vllm.engine import VLLM

_TRIAL_STEPS = 4
_IMPORT = (
    "Check the name in `scheduler_cls`. If its module imports one that needs hardware, put a "
    "stand-in for that into `sys.modules` first."
)
_SETTINGS = "Set `additional_config` to what you would pass as --additional-config."
_SURROUNDINGS = (
    "Override `configure` to prepare what its platform would, set `additional_config` if it "
    "reads that, or override `fit` if it refuses such sizes."
)
_OUTPUT = "Override `runner_output` to return what its own model runner would."
_PAIR = (
    "It does start with async scheduling {other}. Set `scheduler_cls` to the class for off and "
    "`async_scheduler_cls` to that for on, or leave `overlap` out of the profile's features."
)
_PLATFORM = "A platform plug-in is loaded. Set VLLM_PLUGINS to nothing to leave it out."


class _Trial(Executor):
    def run(self, batch: Batch) -> Sequence[Sampled]:
        return [Sampled((2,))] * len(batch.rows)


@contextmanager
def naming_the_hook(engine: "VLLM") -> Iterator[None]:
    """Turns an exception into a set-up error, if the class cannot start for want of a hook."""
    try:
        yield
    except Exception as error:
        is_foreign = engine.scheduler_cls or engine.async_scheduler_cls
        if is_foreign and not (engine.config.moves_kv or isinstance(engine.executor, _Trial)):
            overlap = engine.config.overlap > 0
            failure = _trial(type(engine), overlap)
            if failure and (advice := _advice(engine, failure, overlap)):
                fault = adapter_fault("serving one request", failure)
                name = type(engine).__name__
                message = f"the scheduler of {name} cannot start: {fault}. {advice}"
                raise AdapterError(message) from error
        raise


@contextmanager
def naming_the_platform() -> Iterator[None]:
    """For vLLM's first config, which is where a platform finds that its hardware is missing."""
    try:
        yield
    except Exception as error:
        if current_platform.is_out_of_tree():
            raise AdapterError(f"{adapter_fault('starting vLLM', error)}. {_PLATFORM}") from error
        raise


def _trial(adapter: "type[VLLM]", overlap: bool) -> BaseException | None:
    try:
        engine = adapter(adapter.fit(Config(8, 2, 4, 2, 8, overlap=int(overlap))), _Trial())
        engine.submit(Request("a", (2, 3), 1))
        for _ in range(_TRIAL_STEPS):
            engine.step()
        engine.close()
    except AdapterError as fault:
        return fault.__cause__ or fault
    except Exception as error:
        return error
    return None


def _advice(engine: "VLLM", failure: BaseException, overlap: bool) -> str | None:
    places = list(traceback.walk_tb(failure.__traceback__))
    functions = {frame.f_code.co_name for frame, _ in places}
    frame, number = places[-1]
    line = linecache.getline(frame.f_code.co_filename, number)
    if not engine.async_scheduler_cls and not _trial(type(engine), not overlap):
        return _PAIR.format(other="off" if overlap else "on")
    if "get_scheduler_cls" in functions:
        return _IMPORT
    if "additional_config" in f"{line} {failure}":
        return _SETTINGS
    if "update_from_output" in functions and _is_about_the_output(failure, frame, line):
        return _OUTPUT
    if current_platform.is_out_of_tree():
        return _PLATFORM
    return _SURROUNDINGS if "_start" in functions else None


def _is_about_the_output(failure: BaseException, frame: FrameType, line: str) -> bool:
    named = [frame.f_locals.get(word) for word in re.findall(r"\w+", line)]
    subjects = [getattr(failure, "obj", None), *named]
    return any(isinstance(each, ModelRunnerOutput) for each in subjects)
