"""The model that nano-vllm's real runner calls. It reads the context as upstream's layers do."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

from stepcheck_adapters.nano_vllm import fork
from stepcheck_adapters.nano_vllm.stand_ins import EOS, Tensor, tensor
from stepcheck_adapters.rows import check_longest, logits_for, row_through_blocks, row_through_slots
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Batch, Request, Row

_UNDERSTOOD = {"cu_seqlens_q", "cu_seqlens_k", "slot_mapping", "context_lens", "block_tables"}
_HEAD = SimpleNamespace(weight=None, bias=None, tp_size=1, tp_rank=0)


def without_eos(tokens: list[int], request: Request) -> list[int]:
    """The engine has one EOS, so that stands for each request's own stop token."""
    return [request.stop_token or EOS if token == EOS else token for token in tokens]


class Model:
    """Takes the place of a runner's model and sampler."""

    def __init__(
        self, runner: Any, executor: Executor, block_size: int, requests: Mapping[int, Request]
    ) -> None:
        self._executor = executor
        self._block_size = block_size
        self._requests = requests
        self._plans: list[list[Any]] = []
        runner.model, runner.sampler = self, _sample
        for name in dir(type(runner)):
            if name.startswith(("run", "prepare")) and "sampl" not in name:
                setattr(runner, name, self._noting_sequences(getattr(runner, name)))

    def _noting_sequences(self, method: Callable[..., object]) -> Callable[..., object]:
        """Tensors do not say whose rows they hold, and a runner may reorder its sequences."""

        def noted(*arguments: object, **keywords: object) -> object:
            self._plans.append(list(_sequences_in([*arguments, *keywords.values()])))
            return method(*arguments, **keywords)

        return noted

    def __call__(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        """The hidden states, which are the logits already."""
        context, tokens = fork.get_context(), input_ids.tolist()
        varlen = context.cu_seqlens_q is not None
        bounds = context.cu_seqlens_q.tolist() if varlen else list(range(len(tokens) + 1))
        if bounds[-1] < len(tokens):
            raise fork.not_understood(f"cu_seqlens_q covers {bounds[-1]} of {len(tokens)} tokens")
        if varlen:
            _check_longest_rows(context)
        requests = self._owners(len(bounds) - 1)
        rows = list(self._rows(context, requests, tokens, positions.tolist(), bounds))
        results = self._executor.run(Batch(rows))
        sampled = [
            EOS if result.tokens[-1] == request.stop_token else result.tokens[-1]
            for request, result in zip(requests, results, strict=True)
        ]
        return tensor(logits_for(sampled, bounds[1:], bounds[-1]))

    def compute_logits(self, hidden_states: Tensor) -> Any:
        return fork.ParallelLMHead.forward(_HEAD, hidden_states)

    def _owners(self, count: int) -> list[Request]:
        """The latest list of sequences that the runner passed around and that has a row each."""
        plans, self._plans = self._plans, []
        for plan in reversed(plans):
            if len(plan) == count:
                return [self._requests[sequence.seq_id] for sequence in plan]
        raise fork.not_understood(f"its runner was given no {count} sequences for as many rows")

    def _rows(
        self,
        context: Any,
        requests: list[Request],
        tokens: list[int],
        positions: list[int],
        bounds: list[int],
    ) -> Iterator[Row]:
        writes = context.slot_mapping.tolist()
        tables = None if context.block_tables is None else context.block_tables.tolist()
        if context.cu_seqlens_q is None:
            lengths = context.context_lens.tolist()
        else:
            lengths = [end - start for start, end in pairwise(context.cu_seqlens_k.tolist())]
        paged = len(tables) == len(requests) if tables else sum(lengths) == len(tokens)
        if not (paged and len(lengths) == len(requests) and len(writes) == len(tokens)):
            _refuse_unknown_tensors(context)
        for index, (request, span) in enumerate(zip(requests, pairwise(bounds), strict=True)):
            query = slice(*span)
            own = request.id, without_eos(tokens[query], request), positions[query]
            # The last row takes any surplus, which the kernel that stores KV would refuse.
            slots = writes[query.start :] if index == len(requests) - 1 else writes[query]
            if tables is None:  # The kernel attends to the batch's own keys.
                yield row_through_slots(*own, writes[query], slots)
            else:
                yield row_through_blocks(
                    *own, tables[index], self._block_size, lengths[index], slots
                )


def _check_longest_rows(context: Any) -> None:
    """A fork whose kernel does not need these leaves them at 0."""
    for side in "qk":
        if stated := getattr(context, f"max_seqlen_{side}", 0):
            bounds = getattr(context, f"cu_seqlens_{side}").tolist()
            check_longest(f"max_seqlen_{side}", stated, bounds)


def _refuse_unknown_tensors(context: Any) -> None:
    """A batch that upstream could not run may mean something to a fork with more in its context."""
    names = {field.name for field in dataclasses.fields(context)} - _UNDERSTOOD
    if unknown := sorted(name for name in names if isinstance(getattr(context, name), Tensor)):
        raise fork.not_understood(f"its attention seems to read {', '.join(unknown)}")


def _sequences_in(value: object) -> Iterator[Any]:
    if isinstance(value, fork.Sequence):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _sequences_in(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _sequences_in(getattr(value, field.name))


def _sample(logits: Tensor, temperatures: Any = None, *others: object, **named: object) -> Tensor:
    if isinstance(temperatures, Tensor) and len(temperatures) != len(logits):
        raise fork.not_understood(
            f"it samples {len(temperatures)} tokens from {len(logits)} logits"
        )
    return logits.argmax(dim=-1)
