"""Explains a violation in sentences: what the few requests involved did before it."""

import textwrap
from collections.abc import Collection, Iterable

from attrs import define, fields

from stepcheck.files.errors import printable
from stepcheck_spec.events import Aborted, CacheReset, Event, Ran, Stepped, Submitted
from stepcheck_spec.records import Batch, Config, Exclusion, Request, Row, Step
from stepcheck_spec.rules.base import Violation, count

_MOST_REQUESTS = 4
_MOST_LINES = 24


def tell(violation: Violation, config: Config, events: Iterable[Event]) -> str:
    events = list(events)
    submitted = [event.request.id for event in events if isinstance(event, Submitted)]
    return tell_in_one_pass(violation, config, events, submitted)


def tell_in_one_pass(
    violation: Violation, config: Config, events: Iterable[Event], submitted: Collection[str]
) -> str:
    cast = list(dict.fromkeys(violation.requests))[:_MOST_REQUESTS]
    story = _Story(config, submitted if len(submitted) <= _MOST_REQUESTS else cast, violation.rule)
    for event in events:
        story.hear(event)
    lines = [f"{violation.rule} broken at step {violation.step}: {violation.message}"]
    lines += [f"  {line}" for line in story.lines()]
    if violation.traceback:
        lines.append(textwrap.indent(violation.traceback.rstrip(), "  | "))
    lines.append(f"Config: {describe_config(config)}")
    return printable("\n".join(lines))


def describe_config(config: Config) -> str:
    settings = {
        field.name: getattr(config, field.name)
        for field in fields(Config)
        if field.name != "options" and getattr(config, field.name) != field.default
    }
    pairs = (*settings.items(), *config.options.items())
    return ", ".join(name if value is True else f"{name}={value}" for name, value in pairs)


def describe_request(request: Request, config: Config) -> str:
    parts = [f"a prompt of {len(request.prompt)}", f"max_tokens {request.max_tokens}"]
    parts += [f"stop token {request.stop_token}"] if request.stop_token is not None else []
    parts += [f"priority {request.priority}"] if config.priority else []
    parts += [f"namespace {request.namespace}"] if request.namespace is not None else []
    parts += [f"on rank {request.rank}"] if config.ranks > 1 else []
    return ", ".join(parts)


def describe_positions(start: int, end: int) -> str:
    if end <= start:
        return f"nothing, at position {start}"
    return f"position {start}" if end == start + 1 else f"positions {start}..{end - 1}"


def describe_addresses(row: Row) -> list[str]:
    named = (("blocks", row.blocks), ("slots", row.slots), ("write slots", row.write_slots))
    return [f"{name} {_brief(table)}" for name, table in named if table is not None]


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
    def __init__(self, config: Config, cast: Collection[str], rule: str) -> None:
        self._config = config
        self._cast = cast
        self._rule = rule
        self._step = 0
        self._lines: list[_Line] = []
        self._latest: dict[str, _Line] = {}
        self._open: list[str] = []
        self._ran: set[str] = set()
        self._ends: dict[str, tuple[int, int]] = {}
        """Where each request's previous row ended, without its drafts and with them."""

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
            lines[6 : 7 - _MOST_LINES] = ["..."]
        return lines

    def hear(self, event: Event) -> None:
        match event:
            case Submitted(request) if request.id in self._cast:
                self._open.append(request.id)
                what = describe_request(request, self._config)
                self._say(request.id, f"{request.id} arrived: {what}")
            case Aborted(name) if name in self._cast:
                self._open.remove(name)
                self._say(name, f"{name} was aborted")
            case CacheReset(voided):
                self._say("", "the cache was reset" if voided else "a cache reset was refused")
            case Ran(batch):
                self._hear_batch(batch)
            case Stepped(step):
                self._hear_step(step)

    def _hear_batch(self, batch: Batch) -> None:
        if self._rule.startswith("dp-"):
            what = f"{batch.kind or ''} {'batch' if batch.rows else 'placeholder'}".strip()
            self._say(f" rank {batch.rank}", f"rank {batch.rank} ran a {what}", merge=True)
        if self._rule == "kv-integrity":
            for source, destination in batch.copies:
                self._say("", f"block {source} was copied to block {destination}")
        for row in batch.rows:
            if row.request_id in self._cast:
                self._hear_row(row)

    def _hear_row(self, row: Row) -> None:
        name, end = row.request_id, row.start + len(row.tokens)
        least, most = self._ends.get(name, (0, 0))
        known = name in self._ends
        self._ends[name] = end - row.num_drafts, end
        self._ran.add(name)
        latest = self._latest.get(name)
        single = len(row.tokens) == 1 and least <= row.start <= most and not self._where(row)
        if single and latest and latest.position is not None and latest.last == self._step - 1:
            latest.last = self._step
            latest.text = f"{name} computed {describe_positions(latest.position, end)}, one a step"
            return
        did = f"computed {describe_positions(row.start, end)}"
        did += f" ({count(row.num_drafts, 'draft')})" if row.num_drafts else ""
        if row.start > most:
            verb = "resumed" if known else "started"
            did = f"{verb} as if {count(row.start, 'token')} had been cached, and {did}"
        elif row.start < least:
            did = f"went back from position {least}, and {did}"
        self._say(name, f"{name} {did}{self._where(row)}")
        self._latest[name].position = row.start if single else None

    def _where(self, row: Row) -> str:
        if self._rule not in ("kv-integrity", "cache-capacity"):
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
                self._say(name, f"{name} reported {_brief(output.tokens)}")
            if name in self._cast and output.finish:
                self._say(name, f"{name} finished: {output.finish}")
                self._open = [other for other in self._open if other != name]
        if step.free_blocks is not None and self._rule == "reclaim":
            free = " and ".join(map(str, step.free_blocks))
            self._say(" pool", f"free blocks: {free} of {self._config.num_blocks}", merge=True)
        self._ran.clear()
        self._step += 1

    def _say(self, topic: str, text: str, merge: bool = False) -> None:
        latest = self._latest.get(topic)
        if merge and latest and latest.text == text:
            latest.last = self._step
            return
        self._latest[topic] = _Line(self._step, self._step, text)
        self._lines.append(self._latest[topic])


def _brief(values: tuple[int, ...]) -> str:
    shown = values if len(values) <= 12 else (*values[:5], "...", *values[-5:])
    return f"[{', '.join(map(str, shown))}]"
