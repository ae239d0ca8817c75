"""The adapter, which is a client of `LLMEngine`."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from attrs import evolve

from stepcheck_adapters.nano_vllm import fork
from stepcheck_adapters.nano_vllm.known import KNOWN
from stepcheck_adapters.nano_vllm.model import Model, without_eos
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Batch, Config, Feature, Finish, Output, Request, Sampled, Step

_UPSTREAM_POOL = {"block_size", "blocks", "hash_to_block_id", "free_block_ids", "used_block_ids"}


class NanoVLLM(Engine):
    """The `nanovllm` that is importable. An option is passed on to `LLMEngine` as a keyword."""

    profile = Profile(
        features={Feature.STOP_TOKEN, Feature.CHUNKED_PREFILL, Feature.PREFIX_CACHE, Feature.SOAK},
        promises={"table-width", "no-growth"},
        known=KNOWN,
        defaults={"prefix_cache": True},
        tried_on={"nanovllm": ("0.2.0",)},
    )

    @classmethod
    def fit(cls, config: Config) -> Config:
        chunked = config.chunked_prefill or not fork.CHUNKING_SWITCHES
        budget, seats = config.max_batch_tokens, config.max_batch_requests
        if not (chunked and _splits_a_prompt_over_the_budget()):
            budget = max(budget, config.max_model_len)
        return evolve(
            config,
            max_batch_tokens=budget,
            max_batch_requests=seats if _takes_more_seats_than_budget() else min(seats, budget),
            block_size=max(config.block_size, 2),  # It adds a block when length % size is 1.
            chunked_prefill=chunked,
            prefix_cache=config.prefix_cache or not fork.PREFIX_SWITCHES,
        )

    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        self.llm = fork.start(config)
        self.sequences: dict[str, Any] = {}
        """The engine's `Sequence` for each open request."""
        self._requests: dict[int, Request] = {}
        """By sequence id, for as long as the engine could still run that sequence."""
        self._reported: dict[int, int] = {}
        with fork.running():
            Model(self.llm.model_runner, executor, config.block_size, self._requests)

    @fork.running()
    def submit(self, request: Request) -> None:
        parameters = fork.SamplingParams(
            max_tokens=request.max_tokens, ignore_eos=request.stop_token is None
        )
        with fork.new_sequences() as made:
            self.llm.add_request(list(request.prompt), parameters)
        [sequence] = made
        self.sequences[request.id] = sequence
        self._requests[sequence.seq_id], self._reported[sequence.seq_id] = request, 0
        with suppress(TypeError):  # A fork's `Sequence` may have slots, and no weak references.
            for table in (self._requests, self._reported):
                weakref.finalize(sequence, table.__delitem__, sequence.seq_id)

    @fork.running()
    def step(self) -> Step:
        if not self.llm.is_finished():
            self.llm.step()
        outputs = [self._output(sequence) for sequence in list(self.sequences.values())]
        return Step([each for each in outputs if each.tokens or each.finish], self._free_blocks())

    def _output(self, sequence: Any) -> Output:
        """Forks differ in what `step` returns, but all keep a sequence's tokens in the sequence."""
        request, tokens = self._requests[sequence.seq_id], sequence.completion_token_ids
        new = without_eos(tokens[self._reported[sequence.seq_id] :], request)
        self._reported[sequence.seq_id] = len(tokens)
        if min(new, default=0) < 0:
            raise fork.not_understood("it runs ahead of its results, with placeholder tokens")
        if not sequence.is_finished:
            return Output(request.id, new)
        del self.sequences[request.id]
        stopped = without_eos(tokens[-1:], request) == [request.stop_token]
        return Output(request.id, new, Finish.STOP if stopped else Finish.LENGTH)

    def _free_blocks(self) -> list[int] | None:
        """None for a pool with more to it than upstream's: it may list evictable blocks apart."""
        pool = getattr(self.llm.scheduler, "block_manager", None)
        parts = getattr(pool, "__dict__", {})
        others = (parts[name] for name in parts.keys() - _UPSTREAM_POOL)
        if "free_block_ids" in parts and all(isinstance(part, int | float) for part in others):
            return [len(parts["free_block_ids"])]
        return None


class _Probe(Executor):
    ran = False

    def run(self, batch: Batch) -> Sequence[Sampled]:
        self.ran |= bool(batch.rows)
        return [Sampled([2]) for _ in batch.rows]


@cache
def _splits_a_prompt_over_the_budget() -> bool:
    """One that cannot will refuse the config, assert, or leave the prompt waiting."""
    probe = _Probe()
    with suppress(Exception):
        engine = NanoVLLM(Config(4, 1, 2, 8, 16, chunked_prefill=True, prefix_cache=True), probe)
        engine.submit(Request("a", range(2, 12), 1))
        engine.step()
    return probe.ran


@cache
def _takes_more_seats_than_budget() -> bool:
    try:
        fork.start(Config(4, 8, 2, 8, 4))
    except AdapterError:
        return False
    return True
