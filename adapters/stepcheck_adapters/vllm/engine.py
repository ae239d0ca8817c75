"""The adapter, which stands where vLLM's front end does."""

import copy
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from vllm.config import VllmConfig
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, EngineCoreRequest
from vllm.v1.engine import EngineCoreRequestType as Message
from vllm.v1.outputs import ModelRunnerOutput

from stepcheck_adapters.api_drift import calling
from stepcheck_adapters.lockstep import Lockstep
from stepcheck_adapters.vllm import configs, front_end, media, start_up
from stepcheck_adapters.vllm.agreement import Agreement
from stepcheck_adapters.vllm.coordinator import Coordinator
from stepcheck_adapters.vllm.core import Core
from stepcheck_adapters.vllm.data_parallel import DataParallelCore
from stepcheck_adapters.vllm.executor import ModelExecutor
from stepcheck_adapters.vllm.group import ProcessGroup
from stepcheck_adapters.vllm.known import KNOWN
from stepcheck_adapters.vllm.layers import HAS_SEVERAL_CACHES
from stepcheck_adapters.vllm.options import OPTIONS
from stepcheck_adapters.vllm.plug_in import naming_the_hook
from stepcheck_adapters.vllm.releases import RELEASE
from stepcheck_adapters.vllm.worker import Worker
from stepcheck_spec.cache_records import CACHE_FEATURES
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.errors import AdapterError, adapter_fault
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Config, Feature, Finish, Output, Request, Row, Step


class VLLM(Engine):
    """The installed vLLM. To check a scheduler of your own, subclass it and set `scheduler_cls`."""

    scheduler_cls: ClassVar[type | str | None] = None
    """What you would pass as `--scheduler-cls`: a class, or its qualified name."""
    async_scheduler_cls: ClassVar[type | str | None] = None
    """The class to use in its place while async scheduling is on."""
    additional_config: ClassVar[Mapping[str, Any]] = {}
    """What you would pass as `--additional-config`."""
    worker_cls: ClassVar[type[Worker]] = Worker

    profile = Profile(
        features={
            Feature.ABORT,
            Feature.STOP_TOKEN,
            Feature.SEVERAL_STOP_TOKENS,
            Feature.CHUNKED_PREFILL,
            Feature.PREFIX_CACHE,
            Feature.NAMESPACE,
            Feature.CACHE_RESET,
            Feature.PRIORITY,
            Feature.OVERLAP,
            Feature.DRAFTS,
            Feature.DATA_PARALLEL,
            Feature.OVERSIZE,
            Feature.PAUSE,
            Feature.ID_REUSE,
            Feature.SOAK,
            *[Feature.MEDIA] * media.HAS_MEDIA,
            *CACHE_FEATURES * HAS_SEVERAL_CACHES,
        },
        promises={
            *("prefix-reuse", "no-lost-hit", "no-needless-row", "no-skipped-request"),
            *("no-stale-drafts", "table-width", "no-token-after-abort", "true-counters"),
            *("no-growth", "bounded-wait"),
            *["encode-once"] * media.HAS_MEDIA,
            *("draft-kv", "window-release") * HAS_SEVERAL_CACHES,
        },
        options=OPTIONS,
        known=KNOWN,
        defaults={"overlap": 1, "prefix_cache": True},
        tried_on={"vllm": ("0.27.1", *(f"0.{minor}.0" for minor in range(28, 36)))},
    )

    @classmethod
    def fit(cls, config: Config) -> Config:
        return start_up.fit(config)

    @classmethod
    def largest_request(cls, config: Config) -> int:
        return config.max_model_len

    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        self._clock = 0
        self._open: dict[str, tuple[int, str]] = {}
        """Each request's rank, and its id there."""
        self._ids = front_end.Ids(executor)
        self._own_outputs: list[Output] = []
        """What the front end tells a client by itself."""
        self._paused_at_once = False
        """A rank has answered a pause without a turn. The client hears that before the next one."""
        self._lockstep = Lockstep(config.ranks, executor)
        self._coordinator: Coordinator | None = None
        with naming_the_hook(self):
            self._start_all()

    def configure(self, vllm_config: VllmConfig) -> None:
        """A hook: do what your platform would, to a rank's config and before its scheduler."""

    def runner_output(
        self, output: ModelRunnerOutput, plan: SchedulerOutput, rows: Sequence[Row]
    ) -> ModelRunnerOutput:
        """A hook: what your model runner would return for this plan, which had these rows."""
        return output

    def _start_all(self) -> None:
        config = self.config
        try:
            if configs.in_lockstep(config):
                delay = config.options.get("wave_message_delay", 0)
                self._coordinator = Coordinator(config.ranks, delay)
            self._cores = [self._start(rank) for rank in range(config.ranks)]
        except Exception as error:
            if _raised_in_scheduler(error):
                raise
            raise AdapterError(f"{RELEASE} did not start with {config}: {error!r}") from error

    def _start(self, rank: int) -> Core:
        config = self.config
        vllm_config = self._vllm_config(rank)
        if self._coordinator is None:
            worker = self.worker_cls(config, self._ids, rank, None)
            return Core(vllm_config, ModelExecutor(worker, self._converted))
        group = ProcessGroup(self._lockstep.group(rank), config.ranks)
        agreement = Agreement(config, vllm_config.parallel_config, group)
        model = ModelExecutor(self.worker_cls(config, self._ids, rank, agreement), self._converted)
        return DataParallelCore(vllm_config, model, group, self._coordinator)

    def _vllm_config(self, rank: int, **more: Any) -> VllmConfig:
        scheduler = (
            self.async_scheduler_cls if self.config.overlap else None
        ) or self.scheduler_cls
        additional = copy.deepcopy(dict(self.additional_config))
        made = configs.vllm_config(
            self.config, rank, scheduler, additional_config=additional, **more
        )
        self.configure(made)
        return made

    def _converted(
        self, output: ModelRunnerOutput, plan: SchedulerOutput, rows: Sequence[Row]
    ) -> ModelRunnerOutput:
        try:
            converted = self.runner_output(output, plan, rows)
        except Exception as error:
            raise adapter_fault("runner_output()", error) from error
        if not isinstance(converted, ModelRunnerOutput):
            raise AdapterError(
                f"runner_output() must return a ModelRunnerOutput: {converted!r:.80}"
            )
        return converted

    @calling(RELEASE)
    def submit(self, request: Request) -> None:
        self._clock += not self.config.options.get("arrival_ties")
        message = front_end.core_request(request, self.config, self._clock)
        if self._ids.assign(message):
            for each in self._cores:  # The client has waited for its abort to be taken.
                each.let_messages_in()
        if self.refuses(request):
            self._own_outputs.append(Output(request.id, finish=Finish.REJECTED))
            return
        self._open[request.id] = request.rank, message.request_id
        if self._coordinator:
            message.current_wave = self._coordinator.wave
            self._coordinator.request_sent(request.rank)
        self._send(request, message)

    def _send(self, request: Request, message: EngineCoreRequest) -> None:
        core = self._cores[request.rank]
        late = bool(self.config.options.get("arrive_during_forward") and core.has_work())
        core.send(Message.ADD, core.preprocess_add_request(message), late)

    def refuses(self, request: Request) -> bool:
        """The front end's own checks."""
        too_long = len(request.prompt) >= self.config.max_model_len
        return too_long or media.refuses_items(request, self._cores[request.rank].vllm_config)

    @calling(RELEASE)
    def abort(self, request_id: str) -> None:
        if request_id not in self._open:  # It was refused, and its client no longer listens.
            self._own_outputs = [
                each for each in self._own_outputs if each.request_id != request_id
            ]
            return
        rank, id = self._open.pop(request_id)
        self._cores[rank].send(
            Message.ABORT, [id], self.config.options.get("abort_during_forward", False)
        )

    @calling(RELEASE)
    def reset_cache(self) -> bool:
        preempt = bool(self.config.options.get("reset_running_requests"))
        for core in self._cores:
            core.catch_up()
        resets = [core.reset_for_new_weights(preempt) for core in self._cores]
        return all(resets)

    @calling(RELEASE)
    def pause(self, mode: str) -> bool:
        for core in self._cores:
            core.begin_pause(mode)
        self._paused_at_once = any(core.has_paused() for core in self._cores)
        return True

    @calling(RELEASE)
    def resume(self) -> None:
        self._lockstep.run([core.end_pause for core in self._cores])

    @calling(RELEASE)
    def step(self) -> Step:
        self._clock += 1
        with naming_the_hook(self):
            self._turn()
        outputs, self._own_outputs = self._own_outputs, []
        messages = self._messages()
        outputs += [self._heard(output) for message in messages for output in message.outputs]
        for core in self._cores:
            core.let_messages_in()
            core.check_the_worker()
        return Step(
            outputs,
            [core.free_blocks() for core in self._cores],
            counters=front_end.counters_of([*filter(None, (m.scheduler_stats for m in messages))]),
            paused_ranks=[rank for rank, core in enumerate(self._cores) if core.has_paused()],
        )

    def _turn(self) -> None:
        if not self._paused_at_once:
            self._lockstep.run([core.turn for core in self._cores])
        self._paused_at_once = False
        if self._coordinator:
            self._coordinator.pass_a_step()

    def _messages(self) -> list[EngineCoreOutputs]:
        return [message for core in self._cores for message in core.take_outputs()]

    def _heard(self, message: EngineCoreOutput) -> Output:
        output = front_end.output_of(message)
        _, bearer = self._open.get(output.request_id, (0, None))
        if output.finish and bearer == message.request_id:
            del self._open[output.request_id]
        return output

    @calling(RELEASE)
    def close(self) -> None:
        if self._coordinator:
            self._coordinator.close()
        for core in self._cores:
            core.scheduler.shutdown()


def _raised_in_scheduler(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(isinstance(frame.f_locals.get("self"), SchedulerInterface) for frame, _ in frames)
