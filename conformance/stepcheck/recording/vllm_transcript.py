"""From what a vLLM scheduler is asked and answers to the events of a recording.

The scheduler sees less than a worker does, and sees it later:

- A batch is launched at its plan, and what it sampled is known only at its update. With async
  scheduling other calls come in between. So events wait in a queue, in their true order, until
  every batch before them has its answer.
- A plan's positions count on all the drafts in flight being accepted. Each row is moved back by
  those that were rejected after it was planned, as the worker does.
- With async scheduling it never learns the drafts. The accepted ones are in the answer, and the
  others are written as padding.
"""

import hashlib
import os
import traceback
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

import vllm
from attrs import Factory, define

from stepcheck.recording.capped import Stop
from stepcheck.recording.lines import FORMAT, Header
from stepcheck.recording.writing import Encoder
from stepcheck_adapters.stdio.wire import encode
from stepcheck_spec.events import Aborted, Crashed, Event, Ran, Stepped, Submitted
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.features.pause import Paused, Resumed
from stepcheck_spec.plain import fields_of
from stepcheck_spec.records import (
    Batch,
    Config,
    Finish,
    Output,
    PauseMode,
    Request,
    Row,
    Sampled,
    Step,
)

_PADDING, _FIRST_MASK = -1, 2
_FRAMES_SHOWN = 6
_FULL = "FullAttentionManager"
_FEATURES = frozenset(
    {"abort", "stop_token", "several_stop_tokens", "namespace", "oversize", "cache_reset"}
    | {"chunked_prefill", "prefix_cache", "priority", "overlap", "drafts"}
)
_PAUSES = {"PAUSED_ALL": PauseMode.KEEP, "PAUSED_NEW": PauseMode.WAIT}


def header_of(scheduler: Any) -> Header:
    """Raises `Stop` for a server whose run would look like a broken rule."""
    made, limits = scheduler.vllm_config, scheduler.scheduler_config
    lacking = {
        "a KV connector": scheduler.connector,
        "an encoder connector": scheduler.ec_connector,
        "a pooling model": made.model_config.runner_type != "generate",
        "an encoder-decoder model": made.model_config.is_encoder_decoder,
        "an encoder alone": getattr(scheduler, "is_mm_encoder_only", False),
        "a diffusion model": getattr(made, "diffusion_config", None),
    }
    for what in filter(lacking.get, lacking):
        raise Stop(f"it cannot record {what}")
    config = Config(
        max_batch_tokens=limits.max_num_batched_tokens,
        max_batch_requests=limits.max_num_seqs,
        block_size=scheduler.block_size,
        num_blocks=scheduler.kv_cache_config.num_blocks - 1,  # Block 0 is the null block.
        max_model_len=scheduler.max_model_len,
        # A recurrent state's blocks split prompts whatever the setting.
        chunked_prefill=limits.enable_chunked_prefill or scheduler.has_mamba_layers,
        prefix_cache=made.cache_config.enable_prefix_caching,
        priority=limits.policy == "priority",
        overlap=made.max_concurrent_batches - 1,
        draft_tokens=scheduler.num_spec_tokens,
    )
    waivers = {}
    if not _has_one_plain_cache(scheduler):
        why = "the blocks of this model's caches are not recorded"
        waivers = dict.fromkeys(("cache-capacity", "continuous-admission"), why)
        if all(kind != _FULL for kind, _ in _caches(scheduler)):
            waivers["kv-integrity"] = "no layer reads a whole prefix, so a hit need not have one"
    elif made.lora_config:
        waivers = {"continuous-admission": "a request may wait for a LoRA slot"}
    name = f"vLLM {vllm.__version__}"
    return Header(config, name, config.max_model_len, _FEATURES, waivers=waivers)


def _has_one_plain_cache(scheduler: Any) -> bool:
    return _caches(scheduler) == [(_FULL, scheduler.block_size)]


def _caches(scheduler: Any) -> list[tuple[str, int]]:
    managers = scheduler.kv_cache_manager.coordinator.single_type_managers
    return [(type(each).__name__, each.block_size) for each in managers]


@define
class _Known:
    """A request, from its arrival until a plan says that it has finished."""

    request: Request
    is_announced: bool = False
    has_ended: bool = False
    stops_by_the_rules: bool = True
    stay: "_Stay | None" = None


@define
class _Stay:
    """What a worker would know of a request, from one admission until a preemption."""

    name: str
    tokens: list[int]
    table: tuple[int, ...] | None
    rejected: int = 0


@define
class _Launch:
    """A batch that waits for its answer."""

    plan: Any
    copies: list[tuple[int, int]]
    rows: list[tuple[str, _Stay, int, tuple[int, ...] | None]] = Factory(list)
    """Each row's id, its stay, its start if no draft had ever been rejected, and its table."""
    ran: Ran | None = None


class Transcript:
    def __init__(
        self, scheduler: Any, header: Header, write: Callable[[bytes], None], masked: bool
    ) -> None:
        self._scheduler, self._write, self._masked = scheduler, write, masked
        self._shows_blocks = _has_one_plain_cache(scheduler)
        self._masks: defaultdict[int, int] = defaultdict(count(_FIRST_MASK).__next__)
        """Tokens are numbered as they first appear, so there is no key to keep or lose."""
        self._key = os.urandom(16)
        self._serials = count()
        self._encoder = Encoder()
        self._known: dict[str, _Known] = {}
        self._queue: deque[Event | _Launch] = deque()
        self._launches: dict[int, _Launch] = {}
        """Those that have no answer yet, by the identity of their plan."""
        self._is_mid_step = self._is_paused = False
        write(encode({"format": FORMAT, **fields_of(header)}))

    def added(self, request: Any) -> None:
        if request.resumable or request.prompt_embeds is not None or request.pooling_params:
            raise Stop("it cannot record streaming input, prompt embeddings or pooling")
        sampling = request.sampling_params
        stops = {sampling.eos_token_id, *(sampling.stop_token_ids or ())} - {None}
        # Ids are the client's text, and may come twice.
        name = f"r{next(self._serials):07}" + ("" if self._masked else f"-{request.request_id}")
        plain = Request(
            name,
            self._mask(request.prompt_token_ids),
            request.max_tokens,
            priority=request.priority,
            namespace=self._namespace(request),
            stop_tokens=() if sampling.min_tokens else sorted(self._mask(stops)),
        )
        known = _Known(plain, stops_by_the_rules=not sampling.min_tokens)
        self._known[request.request_id] = known
        if not request.use_structured_output:  # Its grammar may take any number of steps.
            self._announce(known)

    def aborted(self, requests: Iterable[Any]) -> None:
        for request in requests:
            self._abort(self._known[request.request_id])

    def planned(self, plan: Any) -> None:
        if self._is_mid_step:  # The core has gone round without waiting for an answer.
            self._note(Stepped(Step((), self._free_blocks())))
        self._is_mid_step = True
        for request_id in plan.finished_req_ids:
            if request_id in self._known and self._known[request_id].has_ended:
                del self._known[request_id]
        if plan.num_scheduled_tokens:
            copies = getattr(plan, "kv_cache_block_copies", None) if self._shows_blocks else None
            launch = _Launch(plan, [*(copies or ())])
            for request_id, stay, start in self._stays(plan):
                launch.rows.append((request_id, stay, start + stay.rejected, stay.table))
            self._launches[id(plan)] = launch
            self._queue.append(launch)

    def answered(self, plan: Any, output: Any) -> None:
        if not (launch := self._launches.pop(id(plan), None)):
            return
        answers = dict(zip(output.req_ids, output.sampled_token_ids, strict=False))
        rows, results = [], []
        for request_id, stay, start, table in launch.rows:
            start -= stay.rejected
            drafts = len(plan.scheduled_spec_decode_tokens.get(request_id, ()))
            end = start + max(plan.num_scheduled_tokens[request_id] - drafts, 0)
            sampled = self._mask(answers.get(request_id, ()))
            tokens = [*stay.tokens[start:end], *sampled[:-1]]
            tokens += [_PADDING] * (end + drafts - start - len(tokens))
            if sampled:
                stay.tokens += sampled
                stay.rejected += drafts + 1 - len(sampled)
            rows.append(Row(stay.name, start, tokens, table, num_drafts=drafts))
            results.append(Sampled(sampled))
        launch.ran = Ran(Batch(rows, copies=launch.copies), tuple(results))

    def reported(self, messages: Mapping[int, Any]) -> None:
        outputs = []
        for message in messages.values():
            for each in message.outputs:
                if known := self._known.get(each.request_id):
                    finish = None if each.finish_reason is None else self._finish(known, each)
                    if each.new_token_ids or finish:
                        name = known.request.id
                        outputs.append(Output(name, self._mask(each.new_token_ids), finish))
        self._is_mid_step = False
        self._note(Stepped(Step(outputs, self._free_blocks())))

    def reset(self, voided: bool) -> None:
        self._note(CacheReset(bool(voided)))

    def paused(self, state: Any) -> None:
        mode = _PAUSES.get(state.name)
        if self._is_paused:
            self._note(Resumed())
        if mode:
            self._note(Paused(mode, True))
        self._is_paused = bool(mode)

    def crashed(self, method: Callable[..., Any], error: Exception) -> None:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        kind = type(error).__name__
        place = f"{kind} in {Path(frames[-1].filename).name}:{frames[-1].name}" if frames else kind
        detail = f"raised {kind}." if self._masked else f"raised {kind}: {error}"
        text = "".join(traceback.format_list(frames[-_FRAMES_SHOWN:]))
        self._write(self._encoder.line(Crashed(method.__name__, "raises", detail, place, text)))
        self.end()

    def end(self) -> None:
        """What still waits for a batch's answer is left out."""
        self._write(encode({"event": "end"}))

    def _stays(self, plan: Any) -> Iterator[tuple[str, _Stay, int]]:
        """Blocks come from the plan, since that is all that a worker is told."""
        for new in plan.scheduled_new_reqs:
            yield new.req_id, self._admit(new.req_id, new.block_ids), new.num_computed_tokens
        cached = plan.scheduled_cached_reqs
        resumed = getattr(cached, "resumed_req_ids", ())  # Only under the V1 runner.
        going_on = cached.req_ids, cached.new_block_ids, cached.num_computed_tokens
        for request_id, blocks, start in zip(*going_on, strict=True):
            stay = self._known[request_id].stay
            if stay is None or request_id in resumed:
                stay = self._admit(request_id, blocks)
            elif blocks and stay.table is not None:
                stay.table += tuple(blocks[0])
            yield request_id, stay, start

    def _admit(self, request_id: str, blocks: Any) -> _Stay:
        known = self._known[request_id]
        self._announce(known)
        answer = self._mask(self._scheduler.requests[request_id].output_token_ids)
        table = tuple(blocks[0]) if self._shows_blocks else None
        known.stay = _Stay(known.request.id, [*known.request.prompt, *answer], table)
        return known.stay

    def _finish(self, known: _Known, output: Any) -> Finish:
        """The rules know only of stop tokens and lengths. Any other end is told as an abort."""
        reason = output.finish_reason.name
        if reason == "LENGTH" or (reason == "STOP" and known.stops_by_the_rules):
            known.has_ended = True
            return Finish[reason]
        self._abort(known)
        return Finish.ABORTED

    def _abort(self, known: _Known) -> None:
        self._announce(known)
        if not known.has_ended:
            known.has_ended = True
            self._note(Aborted(known.request.id))

    def _announce(self, known: _Known) -> None:
        if not known.is_announced:
            known.is_announced = True
            self._note(Submitted(known.request))

    def _note(self, event: Event) -> None:
        queue = self._queue
        queue.append(event)
        while queue and (ready := queue[0].ran if isinstance(queue[0], _Launch) else queue[0]):
            queue.popleft()
            self._write(self._encoder.line(ready))

    def _mask(self, tokens: Iterable[int]) -> tuple[int, ...]:
        return tuple(map(self._masks.__getitem__, tokens) if self._masked else tokens)

    def _namespace(self, request: Any) -> str | None:
        """A salt is a secret, so it is hidden even where tokens are not."""
        parts = request.cache_salt, request.lora_request and request.lora_request.lora_name
        if not any(parts):
            return None
        return hashlib.blake2b(ascii(parts).encode(), key=self._key, digest_size=8).hexdigest()

    def _free_blocks(self) -> list[int] | None:
        pool = self._scheduler.kv_cache_manager.block_pool
        return [pool.get_num_free_blocks()] if self._shows_blocks else None
