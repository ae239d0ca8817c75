"""Explains a violation in sentences: what the few requests involved did before it.

A story must fit a terminal. So it follows at most four requests, merges steps that are alike, and
shows block tables, free counts or ranks' batches only under the rules that they bear on.
"""

import json
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from attrs import define

from stepcheck.features import catalogue as features
from stepcheck.files.brief import brief
from stepcheck.files.errors import printable
from stepcheck.run.lifecycle import Lifecycle, Move
from stepcheck_spec.events import Aborted, Action, Event, Notice, Ran, Stepped, Submitted
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.plain import without_defaults
from stepcheck_spec.records import Batch, Config, Exclusion, Request, Row, Sampled, Step
from stepcheck_spec.rules.base import Violation, count

_MOST_REQUESTS = 4
_MOST_LINES, _OPENING_LINES = 24, 6


def tell(violation: Violation, config: Config, events: Iterable[Event]) -> str:
    events = list(events)
    submitted = [event.request.id for event in events if isinstance(event, Submitted)]
    return tell_in_one_pass(violation, config, events, submitted)


def tell_in_one_pass(
    violation: Violation, config: Config, events: Iterable[Event], submitted: Collection[str]
) -> str:
    cast = list(dict.fromkeys(violation.requests))[:_MOST_REQUESTS]
    story = _Story(config, submitted if len(submitted) <= _MOST_REQUESTS else cast, violation)
    for event in events:
        story.hear(event)
    lines = [f"{violation.rule} broken at step {violation.step}: {violation.message}"]
    lines += [f"  {line}" for line in story.lines()]
    if violation.traceback:
        lines.append(textwrap.indent(violation.traceback.rstrip(), "  | "))
    lines.append(f"Config: {describe_config(config)}")
    return printable("\n".join(lines))


def describe_config(config: Config) -> str:
    settings = without_defaults(config)
    options = settings.pop("options", {})
    pairs = (*settings.items(), *options.items())
    return ", ".join(
        name if value is True else f"{name}={_plainly(value)}" for name, value in pairs
    )


def _plainly(value: object) -> str:
    """A list of records, such as the caches, reads as it would in a file."""
    return json.dumps(value) if isinstance(value, list) else str(value)


def describe_request(request: Request, config: Config) -> str:
    lengths = [f"a prompt of {len(request.prompt)}", f"max_tokens {request.max_tokens}"]
    return ", ".join(lengths + features.describe_request(request, config))


def describe_positions(start: int, end: int) -> str:
    if end <= start:
        return f"nothing, at position {start}"
    return f"position {start}" if end == start + 1 else f"positions {start}..{end - 1}"


def describe_addresses(row: Row) -> list[str]:
    named = (("blocks", row.blocks), ("slots", row.slots), ("write slots", row.write_slots))
    own = [f"{name} {brief(table)}" for name, table in named if table is not None]
    return own + features.describe_row(row)


def describe_exclusion(why: Exclusion) -> str:
    numbers = [f"needs {why.needed}"] if why.needed is not None else []
    numbers += [f"{why.available} left"] if why.available is not None else []
    return f"{why.reason}: {', '.join(numbers)}" if numbers else str(why.reason)


@define
class _Line:
    first: int
    last: int
    text: str
    position: int | None = None
    """For a run of one-token rows, where it began."""


class _Story:
    def __init__(self, config: Config, cast: Collection[str], violation: Violation) -> None:
        self._config = config
        self._cast = cast
        self._rule, self._involved = violation.rule, violation.requests
        self._step = 0
        self._lines: list[_Line] = []
        self._latest: dict[str, _Line] = {}
        self._open: list[str] = []
        self._ran: set[str] = set()
        self._reset: set[str] = set()
        """Those that have had no row since a cache reset."""
        self._lifecycles: defaultdict[tuple[str, int], Lifecycle] = defaultdict(Lifecycle)

    def lines(self) -> list[str]:
        steps = [
            f"step {line.first}" if line.first == line.last else f"steps {line.first}-{line.last}"
            for line in self._lines
        ]
        width = max(map(len, steps), default=0)
        lines = [
            f"{step:{width}}  {line.text}" for step, line in zip(steps, self._lines, strict=True)
        ]
        if len(lines) > _MOST_LINES:
            closing = _MOST_LINES - _OPENING_LINES - 1
            lines[_OPENING_LINES:-closing] = ["..."]
        return lines

    def hear(self, event: Event) -> None:
        match event:
            case Submitted(request, _, alias) if request.id in self._cast:
                self._open.append(request.id)
                what = describe_request(request, self._config)
                again = f" under the id {alias}, used again" if alias else ""
                self._say(request.id, f"{request.id} arrived{again}: {what}")
            case Aborted(name) if name in self._cast:
                self._open.remove(name)
                self._say(name, f"{name} was aborted")
            case Action():
                self._say("", features.describe_action(event))
                if event == CacheReset(voided=True):
                    self._reset.update(self._open)
            case Notice():
                for news in features.describe_notice(event):
                    self._say("", news)
            case Ran(batch, results):
                self._hear_batch(batch, results)
            case Stepped(step):
                self._hear_step(step)

    def _hear_batch(self, batch: Batch, results: Sequence[Sampled]) -> None:
        if self._rule.startswith("dp-"):
            what = f"{batch.kind or ''} {'batch' if batch.rows else 'placeholder'}".strip()
            agreed = ", ".join(f"{name}={value}" for name, value in batch.agreed.items() if value)
            belief = f", believing {agreed}" if agreed and self._rule == "dp-step-type" else ""
            self._say(f" rank {batch.rank}", f"rank {batch.rank} ran a {what}{belief}", merge=True)
        if self._rule == "kv-integrity":
            for source, destination in batch.copies:
                if source >= 0:  # One from outside the pool mostly just zeroes a new block.
                    self._say("", f"block {source} was copied to block {destination}")
        for news in features.describe_batch(batch):
            self._say("", news)
        for row, result in zip(batch.rows, results, strict=True):
            if row.request_id in self._cast:
                lifecycle = self._lifecycles[row.request_id, batch.rank]
                self._hear_row(row, batch.rank, lifecycle)
                lifecycle.advance(row, result)

    def _hear_row(self, row: Row, rank: int, lifecycle: Lifecycle) -> None:
        name, end, move = row.request_id, row.start + len(row.tokens), lifecycle.move(row)
        skips = move is Move.SKIPPED_AHEAD or (move is Move.STARTED and row.start > 0)
        self._ran.add(name)
        if lifecycle.started and (move is Move.WENT_BACK or (self._may_hit(row) and skips)):
            self._date_the_preemption(name)
        latest = self._latest.get(name)
        single = len(row.tokens) == 1 and not (skips or move is Move.WENT_BACK or self._where(row))
        if single and latest and latest.position is not None and latest.last == self._step - 1:
            latest.last = self._step
            latest.text = f"{name} computed {describe_positions(latest.position, end)}, one a step"
            return
        did = f"computed {describe_positions(row.start, end)}"
        did += f" ({count(row.num_drafts, 'draft')})" if row.num_drafts else ""
        if skips:
            did = f"{self._skip(row, lifecycle)}, and {did}"
        elif move is Move.WENT_BACK:
            cause = "had lost its KV in the reset: it " if name in self._reset else "resumed: it "
            hit = f", took {count(row.start, 'token')} as cached" * bool(self._may_hit(row))
            did = f"{cause}went back from position {lifecycle.own_end}{hit}, and {did}"
        self._reset.discard(name)
        there = f" on rank {rank}" if self._config.prefill_ranks else ""
        self._say(name, f"{name} {did}{there}{self._where(row)}")
        self._latest[name].position = row.start if single else None

    def _date_the_preemption(self, name: str) -> None:
        """It shows only now, so the line about its absence is mended in hindsight."""
        if name not in self._reset and (latest := self._latest.get(name)):
            latest.text = latest.text.replace(" did not run", " was preempted, and did not run", 1)

    def _may_hit(self, row: Row) -> bool:
        return (self._config.prefix_cache or self._config.moves_kv) and row.start > 0

    def _skip(self, row: Row, lifecycle: Lifecycle) -> str:
        if not self._may_hit(row):
            skipped = describe_positions(lifecycle.computed, row.start)
            return f"skipped {skipped}, with the prefix cache off"
        verb = "resumed" if lifecycle.started else "started"
        return f"{verb} as if {count(row.start, 'token')} had been cached"

    def _where(self, row: Row) -> str:
        if self._config.moves_kv and row.request_id not in self._involved:
            return ""  # Such a story is long, and a bystander's decodes can then be one line.
        if self._rule not in (
            "kv-integrity",
            "cache-capacity",
            "no-lost-hit",
            "table-width",
            "draft-kv",
        ):
            return ""
        return "".join(f", with {table}" for table in describe_addresses(row))

    def _hear_step(self, step: Step) -> None:
        for name in self._open:
            if name not in self._ran:
                why = step.excluded.get(name)
                reason = f" ({describe_exclusion(why)})" if why else ""
                self._say(name, f"{name} did not run{reason}", merge=True)
        for output in step.outputs:
            name = output.request_id
            if name in self._cast and output.tokens and self._rule in ("output", "batch-shape"):
                self._say(name, f"{name} reported {brief(output.tokens)}")
            if name in self._cast and output.finish:
                self._say(name, f"{name} finished: {output.finish}")
                self._open = [other for other in self._open if other != name]
        if step.free_blocks is not None and self._rule == "reclaim":
            free = " and ".join(map(str, step.free_blocks))
            self._say(" pool", f"free blocks: {free} of {self._config.num_blocks}", merge=True)
        for news in features.describe_step(step, self._config):
            self._say(f" {news}", news, merge=True)
        self._ran.clear()
        self._step += 1

    def _say(self, topic: str, text: str, merge: bool = False) -> None:
        latest = self._latest.get(topic)
        if merge and latest and latest.text == text and latest.last >= self._step - 1:
            latest.last = self._step
            return
        self._latest[topic] = _Line(self._step, self._step, text)
        self._lines.append(self._latest[topic])
