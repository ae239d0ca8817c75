"""The adapter, which stands where vLLM's front end does."""

import itertools
import traceback
from typing import ClassVar

from msgspec import msgpack
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine import EngineCoreRequestType as Message

from stepcheck_adapters.api_drift import calling
from stepcheck_adapters.lockstep import Lockstep
from stepcheck_adapters.vllm import configs
from stepcheck_adapters.vllm.core import Core
from stepcheck_adapters.vllm.data_parallel import DataParallelCore, ProcessGroup
from stepcheck_adapters.vllm.executor import ModelExecutor
from stepcheck_adapters.vllm.known import KNOWN
from stepcheck_adapters.vllm.releases import RELEASE, construct
from stepcheck_adapters.vllm.worker import Worker
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Config, Feature, Finish, Output, Request, Step

_FINISHES = {
    None: None,
    FinishReason.STOP: Finish.STOP,
    FinishReason.LENGTH: Finish.LENGTH,
    FinishReason.ABORT: Finish.ABORTED,
}


class VLLM(Engine):
    """The installed vLLM. To check a scheduler of your own, subclass it and set `scheduler_cls`."""

    scheduler_cls: ClassVar[type | str | None] = None
    """What you would pass as `--scheduler-cls`: a class, or its qualified name."""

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
        },
        waivers={"dp-step-type": "vLLM has no step types: each rank mixes prefills and decodes."},
        options=configs.OPTIONS,
        known=KNOWN,
        tried_on={"vllm": ("0.27.1", *(f"0.{minor}.0" for minor in range(28, 36)))},
    )

    @classmethod
    def fit(cls, config: Config) -> Config:
        return configs.fit(config)

    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        self._clock = itertools.count()
        self._ranks: dict[str, int] = {}
        self._refusals: list[Output] = []
        self._late_aborts: list[str] = []
        self._lockstep = Lockstep(config.ranks, executor)
        try:
            self._cores = [self._start(rank) for rank in range(config.ranks)]
        except Exception as error:
            if _raised_in_scheduler(error):
                raise
            raise AdapterError(f"{RELEASE} did not start with {config}: {error!r}") from error

    def _start(self, rank: int) -> Core:
        vllm_config = configs.vllm_config(self.config, rank, self.scheduler_cls)
        model = ModelExecutor(Worker(self.executor, rank), self.config.block_size)
        if self.config.ranks == 1:
            return Core(vllm_config, model)
        group = ProcessGroup(self._lockstep.group(rank), self.config.ranks)
        return DataParallelCore(vllm_config, model, group)

    @calling(RELEASE)
    def submit(self, request: Request) -> None:
        self._ranks[request.id] = request.rank
        if len(request.prompt) >= self.config.max_model_len:  # The front end's own check.
            self._refusals.append(Output(request.id, finish=Finish.REJECTED))
            return
        core = self._cores[request.rank]
        message = _core_request(request, self.config, arrival_time=next(self._clock))
        core.input_queue.put_nowait((Message.ADD, core.preprocess_add_request(message)))
        if self.config.ranks > 1:
            for core in self._cores:
                core.wake()

    @calling(RELEASE)
    def abort(self, request_id: str) -> None:
        """A core gets an abort twice: after the forward pass under way, and before the next."""
        self._cores[self._ranks[request_id]].aborts_queue.put_nowait([request_id])
        self._late_aborts.append(request_id)
        if not self.config.options.get("abort_during_forward"):
            self._deliver_aborts()

    def _deliver_aborts(self) -> None:
        for request_id in self._late_aborts:
            core = self._cores[self._ranks[request_id]]
            core.input_queue.put_nowait((Message.ABORT, [request_id]))
        self._late_aborts.clear()

    @calling(RELEASE)
    def reset_cache(self) -> bool:
        preempt = bool(self.config.options.get("reset_running_requests"))
        for core in self._cores:
            core._process_input_queue()  # A reset waits its turn behind earlier messages.
        resets = [core.reset_prefix_cache(reset_running_requests=preempt) for core in self._cores]
        return all(resets)

    @calling(RELEASE)
    def pause(self, mode: str) -> bool:
        self._deliver_aborts()
        for core in self._cores:
            core.begin_pause(mode)
        return True

    @calling(RELEASE)
    def resume(self) -> None:
        self._lockstep.run([core.end_pause for core in self._cores])

    @calling(RELEASE)
    def step(self) -> Step:
        self._lockstep.run([core.turn for core in self._cores])
        self._deliver_aborts()
        outputs, self._refusals = self._refusals, []
        outputs += [_output(output) for core in self._cores for output in core.take_outputs()]
        paused = [rank for rank, core in enumerate(self._cores) if core.has_paused()]
        return Step(outputs, [core.free_blocks() for core in self._cores], paused_ranks=paused)

    @calling(RELEASE)
    def close(self) -> None:
        for core in self._cores:
            core.scheduler.shutdown()


def _raised_in_scheduler(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(isinstance(frame.f_locals.get("self"), SchedulerInterface) for frame, _ in frames)


def _core_request(request: Request, config: Config, arrival_time: float) -> EngineCoreRequest:
    own = [token for token in (request.stop_token, *request.stop_tokens) if token is not None]
    sampling = SamplingParams(max_tokens=request.max_tokens, stop_token_ids=own)
    if config.stop_tokens:  # The first stands for the tokenizer's, and all for the model's.
        of_the_model = {"eos_token_id": list(config.stop_tokens)}
        sampling.update_from_generation_config(of_the_model, config.stop_tokens[0])
        if config.options.get("multiprocessing", True):  # On its way to the core it is built anew.
            sampling = msgpack.decode(msgpack.encode(sampling), type=SamplingParams)
    return construct(
        EngineCoreRequest,
        request_id=request.id,
        prompt_token_ids=list(request.prompt),
        sampling_params=sampling,
        arrival_time=arrival_time,
        priority=request.priority,
        cache_salt=request.namespace,
        mm_features=None,
        pooling_params=None,
        lora_request=None,
        data_parallel_rank=None,
    )


def _output(output: EngineCoreOutput) -> Output:
    finish = _FINISHES.get(output.finish_reason, Finish.REJECTED)
    return Output(output.request_id, output.new_token_ids, finish)
