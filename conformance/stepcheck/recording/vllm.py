"""A scheduler for vLLM's `--scheduler-cls`, which records what a real server does.

Each method calls vLLM's own, and tells a `Transcript` what went in and came out. Whatever the
telling raises ends the recording with a line in vLLM's log, and the server goes on as if it had
never been recorded. This must not import `stepcheck_adapters.vllm`, which rewires vLLM for tests.
"""

import os
import time
import uuid
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from vllm.logger import init_logger
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from stepcheck.recording.capped import CappedFile, Stop
from stepcheck.recording.vllm_transcript import Transcript, header_of

_DEFAULT_FOLDER, _DEFAULT_MEGABYTES = "stepcheck-recordings", 1000
_log = init_logger("vllm.stepcheck")


class Recording(Scheduler):  # type: ignore[misc]
    """Records the class that follows it among the bases of a subclass."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._transcript: Transcript | None = None
        self._recording: CappedFile | None = None
        super().__init__(*args, **kwargs)
        try:
            self._begin_recording()
        except Exception as error:
            self._stop_recording(error)

    def add_request(self, request: Any) -> None:
        self._tell(Transcript.added, request)
        self._call(super().add_request, request)

    def finish_requests(self, *args: Any, **kwargs: Any) -> Any:
        ended = self._call(super().finish_requests, *args, **kwargs)
        self._tell(Transcript.aborted, ended)
        return ended

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        plan = self._call(super().schedule, *args, **kwargs)
        self._tell(Transcript.planned, plan)
        return plan

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        # First, because the scheduler cuts the model's lists off at a stop token.
        self._tell(Transcript.answered, scheduler_output, model_runner_output)
        messages = self._call(super().update_from_output, scheduler_output, model_runner_output)
        self._tell(Transcript.reported, messages)
        return messages

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> Any:
        voided = super().reset_prefix_cache(*args, **kwargs)
        self._tell(Transcript.reset, voided)
        return voided

    def set_pause_state(self, pause_state: Any) -> None:
        super().set_pause_state(pause_state)
        self._tell(Transcript.paused, pause_state)

    def shutdown(self) -> None:
        self._tell(Transcript.end)
        self._close_recording()
        super().shutdown()

    def _begin_recording(self) -> None:
        header = header_of(self)
        cap = int(float(os.environ.get("STEPCHECK_RECORD_MB", _DEFAULT_MEGABYTES)) * 1e6)
        folder = Path(os.environ.get("STEPCHECK_RECORD_DIR", _DEFAULT_FOLDER))
        rank = self.parallel_config.data_parallel_index
        name = f"vllm-{time.strftime('%Y%m%d-%H%M%S')}-rank{rank}-{uuid.uuid4().hex[:6]}.jsonl.gz"
        self._recording = CappedFile(folder.absolute() / name, cap)
        masked = os.environ.get("STEPCHECK_RECORD_TOKENS") != "1"
        self._transcript = Transcript(self, header, self._recording.write, masked)
        _log.info("stepcheck is recording to %s", self._recording.path)

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The scheduler's own exception ends the engine, so it is recorded and passed on."""
        try:
            return method(*args, **kwargs)
        except Exception as error:
            self._tell(Transcript.crashed, method, error)
            self._close_recording()
            raise

    def _tell(self, hear: Callable[..., None], *values: Any) -> None:
        if self._transcript:
            try:
                hear(self._transcript, *values)
            except Exception as error:
                self._stop_recording(error)

    def _close_recording(self) -> None:
        """The engine is ending, so it can wait a little for the disk."""
        self._transcript = None
        if self._recording:
            self._recording.close(wait=True)

    def _stop_recording(self, error: Exception) -> None:
        self._transcript = None
        if self._recording:
            self._recording.close(wait=False)
        fault = None if isinstance(error, Stop) else error
        _log.warning("stepcheck records no more, and serving goes on: %s", error, exc_info=fault)


class _AsyncRecording(Recording, AsyncScheduler):  # type: ignore[misc]
    pass


class Recorder:
    """Builds the scheduler that vLLM would have chosen by itself, and records it."""

    def __new__(cls, *args: Any, vllm_config: Any, **kwargs: Any) -> Any:
        is_async = vllm_config.scheduler_config.async_scheduling
        chosen = _AsyncRecording if is_async else Recording
        if getattr(vllm_config, "diffusion_config", None):
            name = "DiffusionAsyncScheduler" if is_async else "DiffusionScheduler"
            try:
                chosen = getattr(import_module("vllm.v1.core.sched.diffusion_scheduler"), name)
                _log.warning("stepcheck cannot record a diffusion model")
            except ImportError:
                pass  # In this release the ordinary classes serve it.
        return chosen(*args, vllm_config=vllm_config, **kwargs)
