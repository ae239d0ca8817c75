"""What vLLM's front end does to a request on its way to the core, and to what comes back."""

import itertools
from collections import Counter, deque
from collections.abc import Sequence

from attrs import evolve
from msgspec import msgpack
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason, input_processor
from vllm.v1.metrics.stats import SchedulerStats

from stepcheck_adapters.vllm import media
from stepcheck_adapters.vllm.releases import construct
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Batch, Config, Counters, Finish, Output, Request, Sampled

_FINISHES = {
    None: None,
    FinishReason.STOP: Finish.STOP,
    FinishReason.LENGTH: Finish.LENGTH,
    FinishReason.ABORT: Finish.ABORTED,
    FinishReason.ERROR: Finish.FAILED,
}
_IDS_REMEMBERED = 1024
_MARK = "\N{SECTION SIGN}"
"""It begins the suffix that makes an id unique."""


class Ids(Executor):
    """vLLM gives each id a random suffix, so that its core never sees one twice.

    Here only an id that was used lately gets one, which keeps the others readable in a traceback.
    This also stands between the workers and the suite, to take the suffix off again.
    """

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._lately: deque[str] = deque(maxlen=_IDS_REMEMBERED)
        self._serials = itertools.count()
        self._any_suffix = False

    def assign(self, request: EngineCoreRequest) -> bool:
        """Returns whether its id was used before."""
        is_used = request.request_id in self._lately
        self._lately.append(request.request_id)
        if is_used:
            self._any_suffix = True
            input_processor.random_uuid = lambda: f"{_MARK}{next(self._serials)}"
            input_processor.InputProcessor.assign_request_id(request)
        return is_used

    def run(self, batch: Batch) -> Sequence[Sampled]:
        if self._any_suffix:
            rows = [evolve(row, request_id=external(row.request_id)) for row in batch.rows]
            batch = evolve(batch, rows=rows)
        return self._executor.run(batch)


def external(request_id: str) -> str:
    return request_id.partition(f"-{_MARK}")[0]


def core_request(request: Request, config: Config, arrival_time: float) -> EngineCoreRequest:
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
        mm_features=media.features_of(request),
        pooling_params=None,
        lora_request=None,
        data_parallel_rank=None,
    )


def output_of(output: EngineCoreOutput) -> Output:
    finish = _FINISHES.get(output.finish_reason, Finish.REJECTED)
    return Output(external(output.request_id), output.new_token_ids, finish)


def counters_of(reports: Sequence[SchedulerStats]) -> Counters:
    """Those that the release has. They are what Prometheus would be given."""
    gains = Counter(prefix_queries=0, prefix_hits=0, drafted=0, accepted=0)
    if "num_preempted_reqs" in SchedulerStats.__dataclass_fields__:
        gains["preemptions"] = sum(stats.num_preempted_reqs for stats in reports)
    for stats in reports:
        gains["prefix_queries"] += stats.prefix_cache_stats.queries
        gains["prefix_hits"] += stats.prefix_cache_stats.hits
        if drafts := stats.spec_decoding_stats:
            gains["drafted"] += drafts.num_draft_tokens
            gains["accepted"] += drafts.num_accepted_tokens
    return Counters(**gains)
