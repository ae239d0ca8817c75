"""The adapter, which stands where SGLang's tokenizer manager does."""

import os
import pkgutil
from array import array
from collections.abc import Iterator
from typing import Any, ClassVar

import sglang
from sglang.srt.managers.io_struct import (
    AbortReq,
    BatchTokenIDOutput,
    TokenizedGenerateReqInput,
    row_output_ids,
)
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components import prefill_admission
from sglang.srt.sampling.sampling_params import SamplingParams

from stepcheck_adapters.api_drift import calling
from stepcheck_adapters.lockstep import Lockstep
from stepcheck_adapters.sglang import caches, configs, media
from stepcheck_adapters.sglang.known import KNOWN
from stepcheck_adapters.sglang.rank import Rank, starting
from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Config, Counters, Feature, Finish, Output, Request, Step

RELEASE = f"SGLang {sglang.__version__}"
_DEFAULT_CLIP = prefill_admission.CLIP_MAX_NEW_TOKENS


class SGLang(Engine):
    """The installed SGLang. To check your own scheduler, subclass it and set `scheduler_cls`."""

    scheduler_cls: ClassVar[type | str] = Scheduler
    """A subclass of `Scheduler`, or its qualified name."""

    profile = Profile(
        features={
            Feature.ABORT,
            Feature.STOP_TOKEN,
            Feature.CHUNKED_PREFILL,
            Feature.PREFIX_CACHE,
            Feature.NAMESPACE,
            Feature.CACHE_RESET,
            Feature.PRIORITY,
            Feature.OVERLAP,
            Feature.DATA_PARALLEL,
            Feature.OVERSIZE,
            Feature.SOAK,
            Feature.SLIDING_WINDOW,
            Feature.RECURRENT_STATE,
            Feature.MEDIA,
        },
        promises={"prefix-reuse", "table-width", "no-needless-row", "true-counters", "no-growth"},
        options=configs.OPTIONS,
        patience=40,  # The prefill delayer may hold a prompt back for 30 steps.
        known=KNOWN,
        defaults={"overlap": 1, "prefix_cache": True},
        tried_on={"sglang": ("1.0.1",)},
    )

    @classmethod
    def fit(cls, config: Config) -> Config:
        return configs.fit(config)

    @classmethod
    def largest_request(cls, config: Config) -> int:
        return configs.largest_request(config)

    @calling(RELEASE)
    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        self._refusals: list[Output] = []
        self._is_aborted: dict[str, bool] = {}
        """For each request that a scheduler has been sent, until its finish."""
        self._lockstep = Lockstep(config.ranks, executor)
        try:
            scheduler = self.scheduler_cls
            scheduler = pkgutil.resolve_name(scheduler) if isinstance(scheduler, str) else scheduler
            arguments = configs.server_args(config)
        except Exception as error:
            raise AdapterError(f"{RELEASE} did not start with {config}: {error!r}") from error
        # SGLang reads this from the environment once, on import.
        clip = config.options.get("clip_max_new_tokens_estimation", _DEFAULT_CLIP)
        prefill_admission.CLIP_MAX_NEW_TOKENS = clip
        _set_environment(config)
        members = map(self._lockstep.group, range(config.ranks))
        self._ranks = [Rank(scheduler, config, arguments, executor, member) for member in members]
        try:
            with starting():
                self._lockstep.run([rank.turn for rank in self._ranks])
        except BaseException:
            self.close()
            raise

    @calling(RELEASE)
    def submit(self, request: Request) -> None:
        rank = self._ranks[request.rank]
        if _is_too_long(request, rank.scheduler):
            self._refusals.append(Output(request.id, finish=Finish.REJECTED))
        else:
            self._is_aborted[request.id] = False
            rank.socket.inbox.append(_message(request, self.config))

    @calling(RELEASE)
    def abort(self, request_id: str) -> None:
        if request_id not in self._is_aborted:
            return  # The tokenizer manager has refused it, and passes no abort on.
        self._is_aborted[request_id] = True
        for rank in self._ranks:
            rank.socket.inbox.append(AbortReq(rid=request_id))

    @calling(RELEASE)
    def reset_cache(self) -> bool:
        retract = bool(self.config.options.get("retract_on_reset"))
        flushes = [rank.flush_cache(retract=retract) for rank in self._ranks]
        return all(flushes)

    @calling(RELEASE)
    def step(self) -> Step:
        self._lockstep.run([rank.turn for rank in self._ranks])
        outputs, self._refusals = self._refusals, []
        messages = [message for rank in self._ranks for message in rank.socket.outbox]
        for rank in self._ranks:
            rank.socket.outbox.clear()
        outputs += [output for message in messages for output in self._outputs(message)]
        full, *own = zip(*(rank.free_blocks() for rank in self._ranks), strict=True)
        return Step(outputs, full, counters=_counters(messages), own_free_blocks=own)

    def _outputs(self, message: Any) -> Iterator[Output]:
        if isinstance(message, AbortReq):
            yield Output(message.rid, finish=self._finish(message.rid, "abort"))
        elif isinstance(message, BatchTokenIDOutput):
            for row, id in enumerate(message.rids):
                reason = message.finished_reasons[row]
                finish = reason and self._finish(id, reason["type"])
                yield Output(id, row_output_ids(message, row), finish)

    def _finish(self, request_id: str, reason: str) -> str:
        """To SGLang a refusal is an abort too. Its other reasons are `stop` and `length`."""
        is_aborted = self._is_aborted.pop(request_id, False)
        if reason != "abort":
            return reason
        return Finish.ABORTED if is_aborted else Finish.REJECTED

    @calling(RELEASE)
    def close(self) -> None:
        for rank in self._ranks:
            rank.close()


def _set_environment(config: Config) -> None:
    """SGLang reads these whenever it needs them."""
    for option, variable in caches.ENVIRONMENT.items():
        if option in config.options:
            os.environ[variable] = str(config.options[option])
        else:
            os.environ.pop(variable, None)


def _counters(messages: list[Any]) -> Counters:
    """What the clients are told about the requests that have just finished."""
    finished = [
        stats
        for message in messages
        if isinstance(message, BatchTokenIDOutput) and message.request_stats
        for stats, reason in zip(message.request_stats, message.finished_reasons, strict=True)
        if reason
    ]
    return Counters(
        prefix_hits=sum(stats.cached_tokens for stats in finished),
        preemptions=sum(stats.retraction_count for stats in finished),
    )


def _is_too_long(request: Request, scheduler: Scheduler) -> bool:
    """The tokenizer manager's own checks, by the limits that the scheduler tells it."""
    prompt = len(request.prompt)
    return bool(
        prompt > scheduler.max_req_input_len or prompt + request.max_tokens > scheduler.max_req_len
    )


def _message(request: Request, config: Config) -> TokenizedGenerateReqInput:
    sampling = SamplingParams(
        max_new_tokens=request.max_tokens,
        stop_token_ids=None if request.stop_token is None else [request.stop_token],
        ignore_eos=configs.ignores_eos(request, config),
        temperature=0,
    )
    sampling.normalize(None)
    return TokenizedGenerateReqInput(
        rid=request.id,
        input_ids=array("q", request.prompt),
        sampling_params=sampling,
        priority=request.priority,
        cache_salt=request.namespace,
        stream=True,
        input_text=None,
        input_embeds=None,
        mm_inputs=media.processed(request, config),
        token_type_ids=None,
        return_logprob=False,
        logprob_start_len=-1,
        top_logprobs_num=0,
        token_ids_logprob=None,
    )


def warm_up() -> None:
    """SGLang imports more modules for its first scheduler. Do that before any fork."""
    for others in ([], [Cache(kind=CacheKind.WINDOW, span=2)], [Cache(kind=CacheKind.STATE)]):
        config = SGLang.fit(Config(8, 2, 2, 8, 8, prefix_cache=True, caches=others))
        SGLang(config, Executor()).close()
