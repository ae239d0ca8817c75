"""The adapter, which stands where a server would: it steps every rank, idle or not."""

from typing import Any

import numpy as np
from deepinfer._stepcheck import read_output
from deepinfer.sampling_params import SamplingParams

from stepcheck_adapters.api_drift import calling
from stepcheck_adapters.deepinfer import configs
from stepcheck_adapters.deepinfer.known import KNOWN
from stepcheck_adapters.deepinfer.rank import Rank
from stepcheck_adapters.deepinfer.stand_ins import envs
from stepcheck_adapters.lockstep import Lockstep
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Config, Feature, Finish, Output, Request, Step

_FINISHES = {"": None, "stop": Finish.STOP, "length": Finish.LENGTH, "abort": Finish.ABORTED}


class DeepInfer(Engine):
    """DeepInfer's NORMAL engine, which recomputes the requests that it preempts."""

    profile = Profile(
        features={
            Feature.ABORT,
            Feature.STOP_TOKEN,
            Feature.CHUNKED_PREFILL,
            Feature.OVERLAP,
            Feature.DRAFTS,
            Feature.DATA_PARALLEL,
            Feature.OVERSIZE,
        },
        promises={
            *("single-phase", "fcfs", "no-skipped-request", "no-stale-drafts", "table-width"),
            "no-token-after-abort",
        },
        options=configs.OPTIONS,
        # A request may wait a whole interval to be voted on.
        patience=envs.DEEPINFER_PREFILL_ANY_ATTEMPT_INTERVAL + 8,
        known=KNOWN,
        defaults={
            "overlap": 1,
            "options.prefill_attempt_interval": envs.DEEPINFER_PREFILL_ATTEMPT_INTERVAL,
            "options.prefill_any_attempt_interval": envs.DEEPINFER_PREFILL_ANY_ATTEMPT_INTERVAL,
        },
        tried_on={"deepinfer": ("0.1.0",)},
    )

    @classmethod
    def fit(cls, config: Config) -> Config:
        return configs.fit(config)

    @classmethod
    def largest_request(cls, config: Config) -> int:
        return configs.largest_request(config)

    @calling("DeepInfer")
    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        self._lockstep = Lockstep(config.ranks, executor)
        self._homes: dict[str, Rank] = {}
        self._sequences: list[Any] = []  # So that none is destroyed while the GIL is released.
        try:
            self.ranks = [
                Rank(config, executor, self._lockstep.group(rank)) for rank in range(config.ranks)
            ]
        except (AssertionError, RuntimeError, ValueError) as error:
            raise AdapterError(f"DeepInfer did not start with {config}: {error!r}") from error

    @calling("DeepInfer")
    def submit(self, request: Request) -> None:
        rank = self._homes[request.id] = self.ranks[request.rank]
        rank.runner.stop_tokens[request.id] = request.stop_token
        sampling = SamplingParams(max_tokens=request.max_tokens, seq_seed=0)
        prompt = np.array(request.prompt, np.int32)
        self._sequences.append(rank.add_request("", request.id, sampling, prompt))

    @calling("DeepInfer")
    def abort(self, request_id: str) -> None:
        self._homes[request_id].abort_request(request_id)

    @calling("DeepInfer")
    def step(self) -> Step:
        results = self._lockstep.run([rank.step for rank in self.ranks])
        return Step(
            [self._output(each) for result in results if result is not None for each in result],
            [rank.scheduler.get_num_free_gpu_blocks() for rank in self.ranks],
        )

    def _output(self, address: int) -> Output:
        request_id, token, logprob, reason = read_output(address)
        # An output that only ends a request repeats its last token, with an impossible logprob.
        tokens = self._homes[request_id].runner.from_engine(request_id, [token] * (logprob <= 0))
        return Output(request_id, tokens, _FINISHES.get(reason, Finish.REJECTED))
