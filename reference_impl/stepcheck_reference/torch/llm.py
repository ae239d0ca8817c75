"""The reference as an inference engine: prompts in, completions out."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from pathlib import Path
from typing import TypeVar

import torch
from attrs import define, evolve, frozen

from stepcheck_reference.policies import Mixed, Policy
from stepcheck_reference.scheduler import Scheduler
from stepcheck_reference.torch.distributed import Group, RankError
from stepcheck_reference.torch.errors import FitError
from stepcheck_reference.torch.executor import TorchExecutor
from stepcheck_reference.torch.limits import Limits, Memory, Sizing
from stepcheck_reference.torch.loading import load_model
from stepcheck_reference.torch.sampling import Sampling
from stepcheck_reference.torch.text import Tokenizer
from stepcheck_spec.engine import Engine
from stepcheck_spec.records import Config, Finish, Request

__all__ = ["LLM", "Completion", "FitError", "Limits"]

T = TypeVar("T")


@frozen
class Completion:
    """What the model made of one prompt."""

    prompt: str
    prompt_tokens: int
    token_ids: list[int]
    """The new tokens, with the end-of-sequence token if there was one."""
    text: str
    """The new tokens, less the special ones."""
    finish: Finish


@define
class _Warm:
    """What one call leaves for the next."""

    executor: TorchExecutor
    """With its pool and its graphs."""
    scheduler: Scheduler
    memory: Memory
    """As it was before the pool took its part."""
    finished: bool = False
    """That very scheduler ran to its end, so its prefix cache says what the pool holds."""


class LLM:
    """A model, its tokenizer and the scheduler. The pool and the prefix cache outlast a call.

    With a `group`, every rank makes the same calls. Each serves its share of the prompts, and
    returns all the completions.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        dtype: torch.dtype | None = None,
        device: str | torch.device | None = None,
        limits: Limits | None = None,
        policy: Callable[[], Policy] = Mixed,
        group: Group | None = None,
    ) -> None:
        self.model = load_model(model, dtype=dtype, device=group.device if group else device)
        assert self.model.folder
        self.tokenizer = Tokenizer(self.model.folder)
        self.limits = limits or Limits()
        self.policy = policy
        self.group = group
        self.rank, self.ranks = (group.rank, group.size) if group else (0, 1)
        self._warm: _Warm | None = None
        self._memory = Memory.of(self.model.device)

    def generate(
        self,
        prompts: Sequence[str],
        max_tokens: int,
        *,
        chat: bool = False,
        sampling: Sampling | None = None,
    ) -> list[Completion]:
        """One completion for each prompt, in order. Without `sampling` they are greedy."""
        return list(self.stream(prompts, max_tokens, chat=chat, sampling=sampling))

    def stream(
        self,
        prompts: Sequence[str],
        max_tokens: int,
        *,
        chat: bool = False,
        sampling: Sampling | None = None,
        progress: Callable[[float], object] = lambda share: None,
    ) -> Iterator[Completion]:
        """Yield each completion once those before it are done. `progress` goes from 0 to 1."""
        done: dict[int, Completion] = {}
        due = 0
        for index, completion in self.as_completed(
            prompts, max_tokens, chat=chat, sampling=sampling, progress=progress
        ):
            done[index] = completion
            while due in done:
                yield done.pop(due)
                due += 1

    def as_completed(
        self,
        prompts: Sequence[str],
        max_tokens: int,
        *,
        chat: bool = False,
        sampling: Sampling | None = None,
        progress: Callable[[float], object] = lambda share: None,
    ) -> Iterator[tuple[int, Completion]]:
        """Yield each completion as soon as it is done, with the index of its prompt."""
        if isinstance(prompts, str):
            raise TypeError("prompts must be a list of strings, not one string")
        requests = [
            self._request(index, id, self.tokenizer.encode(prompt, chat=chat), max_tokens)
            for index, (id, prompt) in enumerate(zip(_ids(prompts), prompts, strict=True))
        ]
        if len(set(self._gather("work", sha256(repr(requests).encode()).hexdigest()))) > 1:
            raise RankError("the ranks were given different prompts or limits on their tokens")
        if not requests:
            return
        warm = None
        try:
            scheduler = self.scheduler(self._config(requests), sampling or Sampling())
            # A call that begins before this one has ended must not write in the same pool.
            warm, self._warm = self._warm, None
            for index, tokens in self._serve(scheduler, requests, progress):
                yield index, self._completion(prompts[index], requests[index], tokens)
            if warm:
                warm.finished = warm.scheduler is scheduler
        except torch.OutOfMemoryError as error:
            raise FitError(
                f"{self.model.device} ran out of memory in a step; "
                "ask for fewer blocks, or fewer tokens in a batch"
            ) from error
        finally:
            self._warm = warm or self._warm

    def scheduler(self, config: Config, sampling: Sampling) -> Scheduler:
        """This rank's scheduler for one call. Override it to watch or change what is run."""
        warm = self._warm
        if warm and warm.executor.config == config and warm.executor.model is self.model:
            executor, previous = (
                warm.executor.successor(sampling),
                warm.scheduler if warm.finished else None,
            )
        else:
            warm = self._warm = None  # The old pool must go before the new one comes.
            executor, previous = TorchExecutor(self.model, config, sampling), None
            executor.warm_up(self.rank)
        new = Scheduler(config, executor, policy=self.policy(), rank=self.rank, group=self.group)
        if previous:
            new.take_over(previous)
        self._warm = _Warm(executor, new, self._memory)
        return new

    def _serve(
        self, scheduler: Scheduler, requests: list[Request], progress: Callable[[float], object]
    ) -> Iterator[tuple[int, list[int]]]:
        """Step until every rank is done. All hear all the news, so all stop at the same step."""
        backlog = deque(request for request in requests if request.rank == self.rank)
        indices = {request.id: index for index, request in enumerate(requests)}
        answers: dict[str, list[int]] = {request.id: [] for request in requests}
        work = left = sum(request.max_tokens for request in requests)
        submitted: set[str] = set()
        while answers:
            # A step explains every request that waits, so a long queue would slow it down.
            while backlog and len(submitted) < 2 * scheduler.config.max_batch_requests:
                submitted.add(backlog[0].id)
                scheduler.submit(backlog.popleft())
            for news in self._gather("outputs", _step(scheduler)):
                for id, tokens, ended in news:
                    answers[id] += tokens
                    left -= len(tokens)
                    if ended:
                        left -= requests[indices[id]].max_tokens - len(answers[id])
                        submitted.discard(id)
                        yield indices[id], answers.pop(id)
            progress(1 - left / work)

    def _completion(self, prompt: str, request: Request, tokens: list[int]) -> Completion:
        finish = Finish.STOP if tokens[-1] in self.model.config.eos_token_ids else Finish.LENGTH
        text = self.tokenizer.decode(tokens, after=request.prompt)
        return Completion(prompt, len(request.prompt), tokens, text, finish)

    def _gather(self, name: str, value: T) -> list[T]:
        return self.group.all_gather(name, value) if self.group else [value]

    def _request(self, index: int, id: str, prompt: list[int], max_tokens: int) -> Request:
        """Refuse now what the scheduler would reject, before any work is done."""
        model = self.model.config
        if not prompt:
            raise FitError("the prompt has no tokens", index)
        if max(prompt) >= model.vocab_size:
            raise FitError(f"the model has no token {max(prompt)}, which its tokenizer gave", index)
        if len(prompt) + max_tokens > model.max_position_embeddings:
            room = f"the model's {model.max_position_embeddings:,} positions"
            raise _too_long(index, len(prompt), max_tokens, room)
        return Request(id, prompt, max_tokens, rank=index % self.ranks)

    def _config(self, requests: list[Request]) -> Config:
        """The same on every rank. Memory is measured only while no pool of ours is in the way."""
        self._memory = self._warm.memory if self._warm else Memory.of(self.model.device)
        sizes = self._gather("memory", [self._memory.free, self._memory.total])
        free, total = map(min, zip(*sizes, strict=True))
        memory = evolve(self._memory, free=free, total=total)
        sizing = Sizing(self.model.config, self.model.dtype, self.limits, memory, self.ranks)
        lengths = [len(request.prompt) + request.max_tokens for request in requests]
        config = sizing.config(lengths, self._warm.executor.config if self._warm else None)
        largest = Engine.largest_request(config)
        for index, request in enumerate(requests):
            if lengths[index] > largest:
                room = f"a pool of {config.num_blocks:,} blocks of {config.block_size:,}"
                raise _too_long(index, len(request.prompt), request.max_tokens, room)
        return config


def _too_long(index: int, prompt_tokens: int, max_tokens: int, room: str) -> FitError:
    needs = f"a prompt of {prompt_tokens:,} tokens and {max_tokens:,} new ones"
    return FitError(f"{needs} do not fit in {room}", index)


def _ids(prompts: Sequence[str]) -> Iterator[str]:
    """An id seeds a request's draws, so it depends on no other prompt but for a repeat."""
    seen: Counter[str] = Counter()
    for prompt in prompts:
        seen[prompt] += 1
        yield sha256(ascii((prompt, seen[prompt])).encode()).hexdigest()[:16]


def _step(scheduler: Scheduler) -> list[tuple[str, list[int], bool]]:
    """Take a step, and say who got which tokens, and whether they were the last."""
    outputs = scheduler.step().outputs
    return [(each.request_id, list(each.tokens), bool(each.finish)) for each in outputs]
