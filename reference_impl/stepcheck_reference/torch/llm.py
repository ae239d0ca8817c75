"""The reference as an inference engine: prompts in, completions out."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from hashlib import sha256
from heapq import nlargest
from pathlib import Path
from typing import TypeVar

import torch
from attrs import frozen

from stepcheck_reference.policies import Mixed, Policy
from stepcheck_reference.scheduler import Scheduler
from stepcheck_reference.torch.distributed import Group, RankError
from stepcheck_reference.torch.executor import TorchExecutor
from stepcheck_reference.torch.loading import load_model
from stepcheck_reference.torch.sampling import Sampling
from stepcheck_reference.torch.text import Tokenizer
from stepcheck_spec.records import Config, Finish, Request

T = TypeVar("T")


class FitError(ValueError):
    """The work does not fit the model, the pool or the memory. The message is one line."""

    def __init__(self, reason: str, index: int | None = None) -> None:
        super().__init__(reason if index is None else f"prompts[{index}]: {reason}")
        self.reason = reason
        self.index = index
        """Of the prompt that is to blame, if one is."""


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


@frozen(kw_only=True)
class Limits:
    """One rank's scheduler settings, named as in `Config`. Prefills are always chunked."""

    max_batch_tokens: int = 512
    max_batch_requests: int = 64
    block_size: int = 16
    num_blocks: int | None = None
    """By default, enough that nothing is preempted, if half the memory allows."""
    prefix_cache: bool = True
    draft_tokens: int = 0
    overlap: int | None = None
    """By default 1 on a GPU, and 0 on a CPU, where there is nothing to overlap with."""


class LLM:
    """A model, its tokenizer and the scheduler.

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
        scheduler = self.scheduler(self._config(requests), sampling or Sampling())
        served = self._serve(scheduler, requests, progress)
        for prompt, request, tokens in zip(prompts, requests, served, strict=True):
            finish = Finish.STOP if tokens[-1] in self.model.config.eos_token_ids else Finish.LENGTH
            text = self.tokenizer.decode(tokens)
            yield Completion(prompt, len(request.prompt), tokens, text, finish)

    def scheduler(self, config: Config, sampling: Sampling) -> Scheduler:
        """This rank's scheduler for one call. Override it to watch or change what is run."""
        executor = TorchExecutor(self.model, config, sampling=sampling)
        return Scheduler(config, executor, policy=self.policy(), rank=self.rank, group=self.group)

    def _serve(
        self, scheduler: Scheduler, requests: list[Request], progress: Callable[[float], object]
    ) -> Iterator[list[int]]:
        """Step until every rank is done. All hear all the news, so all stop at the same step."""
        backlog = deque(request for request in requests if request.rank == self.rank)
        answers: dict[str, list[int]] = {request.id: [] for request in requests}
        unfinished = {request.id: request.max_tokens for request in requests}
        work = left = sum(unfinished.values())
        submitted: set[str] = set()
        for awaited in requests:
            while awaited.id in unfinished:
                # A step explains every request that waits, so a long queue would slow it down.
                while backlog and len(submitted) < 2 * scheduler.config.max_batch_requests:
                    submitted.add(backlog[0].id)
                    scheduler.submit(backlog.popleft())
                for news in self._gather("outputs", _step(scheduler)):
                    for id, tokens, ended in news:
                        answers[id] += tokens
                        left -= unfinished[id] if ended else len(tokens)
                        unfinished[id] -= len(tokens)
                        if ended:
                            del unfinished[id]
                            submitted.discard(id)
                progress(1 - left / work)
            yield answers.pop(awaited.id)

    def _gather(self, name: str, value: T) -> list[T]:
        return self.group.all_gather(name, value) if self.group else [value]

    def _request(self, index: int, id: str, prompt: list[int], max_tokens: int) -> Request:
        """Refuse now what the scheduler would reject, before any work is done."""
        model, limits = self.model.config, self.limits
        length = len(prompt) + max_tokens
        needs = f"a prompt of {len(prompt):,} tokens and {max_tokens:,} new ones"
        if not prompt:
            raise FitError("the prompt has no tokens", index)
        if max(prompt) >= model.vocab_size:
            raise FitError(f"the model has no token {max(prompt)}, which its tokenizer gave", index)
        if length > model.max_position_embeddings:
            room = f"the model's {model.max_position_embeddings:,} positions"
            raise FitError(f"{needs} do not fit in {room}", index)
        if limits.num_blocks and length > limits.num_blocks * limits.block_size:
            room = f"a pool of {limits.num_blocks:,} blocks of {limits.block_size:,}"
            raise FitError(f"{needs} do not fit in {room}", index)
        return Request(id, prompt, max_tokens, rank=index % self.ranks)

    def _config(self, requests: list[Request]) -> Config:
        limits = self.limits
        lengths = [len(request.prompt) + request.max_tokens for request in requests]
        seats = min(limits.max_batch_requests, -(-len(requests) // self.ranks))
        on_gpu = self.model.device.type == "cuda"
        return Config(
            min(limits.max_batch_tokens, sum(lengths)),
            seats,
            limits.block_size,
            self._pool(nlargest(seats, lengths)),
            max_model_len=max(lengths),
            chunked_prefill=True,
            prefix_cache=limits.prefix_cache,
            overlap=int(on_gpu) if limits.overlap is None else limits.overlap,
            draft_tokens=limits.draft_tokens,
            ranks=self.ranks,
            stop_tokens=self.model.config.eos_token_ids,
        )

    def _pool(self, longest: list[int]) -> int:
        """How many blocks to allocate, given the longest requests that could run together."""
        model, size = self.model.config, self.limits.block_size
        values = 2 * model.num_layers * model.num_kv_heads * model.head_size * size
        block_bytes = values * self.model.dtype.itemsize
        memory = _memory(self.model.device)
        needs = [-(-length // size) for length in longest]
        ample = max(needs[0], min(sum(needs), memory // 2 // block_bytes))
        blocks = ample if self.limits.num_blocks is None else self.limits.num_blocks
        if blocks * block_bytes > memory:
            raise FitError(
                f"a pool of {blocks:,} blocks of {size:,} takes "
                f"{blocks * block_bytes / 2**30:,.1f} GiB, and there are {memory / 2**30:,.1f}"
            )
        return blocks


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


def _memory(device: torch.device) -> int:
    """The bytes that this rank could use. The ranks of one machine share its main memory."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
