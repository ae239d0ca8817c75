"""From the lines of a recording to events, one at a time and strictly."""

import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from attrs import asdict, astuple

from stepcheck.engines.profiles import profile_problems
from stepcheck.engines.project_rules import with_rules
from stepcheck.files import json_file
from stepcheck.files.errors import InputError
from stepcheck.files.json_file import blaming, require
from stepcheck.recording.lines import (
    FORMAT,
    CrashedLine,
    Header,
    RanLine,
    RowLine,
    SteppedLine,
    SubmittedLine,
    TableLine,
)
from stepcheck.scenarios import scenario_file
from stepcheck_adapters.stdio.wire import MAX_LINE_BYTES
from stepcheck_spec.cache_records import Table
from stepcheck_spec.errors import unknown
from stepcheck_spec.events import (
    Aborted,
    Action,
    Crashed,
    Entered,
    Event,
    Notice,
    Ran,
    Stepped,
    Submitted,
)
from stepcheck_spec.features.catalogue import ACTIONS, NOTICES
from stepcheck_spec.features.media.items import Register
from stepcheck_spec.features.transfers import misrouted
from stepcheck_spec.plain import read, without_defaults
from stepcheck_spec.records import Batch, Exclusion, Request, Row, Sampled, Step
from stepcheck_spec.rules.own import Listed

MAX_BYTES = 64 * 2**30
MAX_REQUESTS = 5_000_000
MAX_OPEN_TOKENS = 100_000_000
_OF_FEATURES: dict[str, type[Action | Notice]] = {each.name: each for each in ACTIONS}
_OF_FEATURES |= {each.name: each for each in NOTICES}
_EVENTS = "submitted", "aborted", "ran", "entered", "stepped", "crashed", "end", *_OF_FEATURES
_OWN = -1
"""In place of a cache, for the addresses that a row has itself."""
_ENDED_TABLES = 1024
"""A row may follow its request's end, so the tables of this many ended requests are kept."""


class Recording:
    """An open file. Its events can be read once."""

    def __init__(self, path: Path, file: BinaryIO, rules: Sequence[Listed] = ()) -> None:
        """`rules` are the project's own, which the header may waive."""
        self.line = 0
        """The number of the latest line that was read."""
        self.ended = False
        """The `end` line has been read. A file without one was cut off."""
        self.submitted: set[str] = set()
        self._path = path
        self._items = Register()
        self._open: dict[str, int] = {}
        self._open_tokens = 0
        self._tables: defaultdict[str, dict[int, tuple[int | None, ...]]] = defaultdict(dict)
        """Each request's latest, by cache."""
        self._lately_ended: deque[str] = deque()
        self._excluded: Mapping[str, Exclusion] = {}
        with blaming(path):
            require(path.stat().st_size <= MAX_BYTES, f"the limit is {MAX_BYTES >> 30} GiB")
        self._values = self._parse(file)
        first = next(self._values, None)
        with blaming(path):
            require(first is not None, "there is no header: the file is empty or cut off")
            self.header = _header(first)
            self.profile = with_rules(self.header.profile, rules)
            for problem in profile_problems(self.profile):
                raise ValueError(f"header: {problem}")

    @property
    def place(self) -> str:
        return f"{self._path}, line {self.line}"

    def __iter__(self) -> Iterator[Event]:
        for value in self._values:
            with blaming(self.place):
                event = self._event(value)
            if event:
                yield event

    def _parse(self, file: BinaryIO) -> Iterator[Any]:
        while text := self._next_line(file):
            self.line += 1
            if not text.strip():
                continue
            with blaming(self.place):
                require(len(text) <= MAX_LINE_BYTES, f"a line is over {MAX_LINE_BYTES >> 20} MiB")
                require(not self.ended, "this follows the line that ends the recording")
                try:
                    value = json_file.parse(text)
                except ValueError:
                    if text.endswith(b"\n"):
                        raise
                    return  # The cut.
            yield value

    def _next_line(self, file: BinaryIO) -> bytes:
        try:
            return file.readline(MAX_LINE_BYTES + 1)
        except EOFError:
            return b""  # The cut, in gzip data.
        except (OSError, zlib.error) as error:
            raise InputError(f"{self._path}, line {self.line + 1}: {error}") from error

    def _event(self, value: Any) -> Event | None:
        require(isinstance(value, dict) and "event" in value, 'expected an object with "event"')
        match name := value.pop("event"):
            case "ran":
                line = read(RanLine, value, name)
                rows = list(map(self._row, line.rows))
                results = tuple([Sampled(row.sampled, row.drafts) for row in line.rows])
                fields: dict[str, Any] = asdict(line, recurse=False) | {"rows": rows}
                return Ran(Batch(**fields), results)
            case "stepped":
                return Stepped(self._step(read(SteppedLine, value, name)))
            case "submitted":
                return self._submit(read(SubmittedLine, value, name))
            case "aborted":
                event = read(Aborted, value, name)
                require(event.request_id in self.submitted, "that request was never submitted")
                # A client's abort may cross with the finish, and then means nothing.
                return event if self._end(event.request_id) else None
            case str() if name in _OF_FEATURES:
                return read(_OF_FEATURES[name], value, name)
            case "entered":
                return read(Entered, value, name)
            case "crashed":
                return Crashed(*astuple(read(CrashedLine, value, name)))
            case "end":
                self.ended = True
                return None
        raise ValueError(unknown("event", f"{name!s:.40}", _EVENTS))

    def _submit(self, line: SubmittedLine) -> Submitted:
        ranks, longest = self.header.config.ranks, scenario_file.CONFIG_LIMITS["max_model_len"]
        require(
            line.id not in self.submitted,
            f"the id {line.id!r:.80} is used again; give a retry a new one",
        )
        require(line.rank < ranks, f"the rank is {line.rank}, and config.ranks is {ranks}")
        require(len(line.prompt) <= longest, f"a prompt has at most {longest:,} tokens")
        require(0 <= min(line.prompt) <= max(line.prompt) < 2**63, "a token lies in 0..2^63-1")
        for problem in chain(misrouted(self.header.config, line), self._items.problems(line)):
            raise ValueError(problem)
        self.submitted.add(line.id)
        self._open[line.id] = len(line.prompt)
        self._open_tokens += len(line.prompt)
        require(len(self.submitted) <= MAX_REQUESTS, f"the limit is {MAX_REQUESTS:,} requests")
        require(
            self._open_tokens <= MAX_OPEN_TOKENS,
            f"the prompts of the open requests are over the limit of {MAX_OPEN_TOKENS:,} tokens",
        )
        fields = asdict(line, recurse=False)
        last = fields.pop("last")
        return Submitted(Request(**fields), last)

    def _row(self, line: RowLine) -> Row:
        id = line.request_id
        caches = [
            self._table(id, at, each) if isinstance(each, TableLine) else each
            for at, each in enumerate(line.caches)
        ]
        own = *self._addresses(id, _OWN, line), line.write_slots, line.num_drafts
        return Row(id, line.start, line.tokens, *own, caches=caches, lookahead=line.lookahead)

    def _table(self, id: str, at: int, line: TableLine) -> Table:
        fields = asdict(line, recurse=False)
        del fields["keep"]
        fields["blocks"], fields["slots"] = self._addresses(id, at, line)
        return Table(**fields)

    def _addresses(self, id: str, at: int, line: RowLine | TableLine) -> tuple[Any, Any]:
        """Its blocks and its slots, of which one may be told as a change."""
        added = line.slots if line.blocks is None else line.blocks
        if added is None:
            require(not line.keep, 'a row with "keep" needs "blocks" or "slots", even if empty')
            return None, None
        before = self._tables[id].get(at, ())
        if not 0 <= line.keep <= len(before):
            raise ValueError(f"{id!r:.80} keeps {line.keep} entries of {len(before)}")
        table = self._tables[id][at] = before[: line.keep] + added
        return (None, table) if line.blocks is None else (table, line.slots)

    def _step(self, line: SteppedLine) -> Step:
        for output in line.outputs:
            if output.finish:
                self._end(output.request_id)
        excluded = dict(self._excluded) if line.excluded_as_before_except is not None else {}
        for id in line.excluded_as_before_except or ():
            excluded.pop(id, None)
        self._excluded = excluded | dict(line.excluded)
        fields: dict[str, Any] = asdict(line, recurse=False) | {"excluded": self._excluded}
        del fields["excluded_as_before_except"]
        return Step(**fields)

    def _end(self, id: str) -> bool:
        if id not in self._open:
            return False
        self._open_tokens -= self._open.pop(id)
        self._lately_ended.append(id)
        if len(self._lately_ended) > _ENDED_TABLES:
            self._tables.pop(self._lately_ended.popleft(), None)
        return True


def _header(value: Any) -> Header:
    header = read(Header, json_file.body(value, "a recording's header", FORMAT), "header")
    scenario_file.config_from_json(without_defaults(header.config))
    return header
