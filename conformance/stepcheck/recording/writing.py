"""From events to the lines of a recording."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepcheck.files.io import create_privately
from stepcheck.files.json_file import blaming
from stepcheck.recording.lines import FORMAT, Header
from stepcheck_adapters.stdio.wire import Message, encode
from stepcheck_spec.cache_records import Table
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
from stepcheck_spec.plain import fields_of, without_defaults
from stepcheck_spec.records import Exclusion, Row, Sampled, Step

Entries = tuple[int | None, ...]


@contextmanager
def recording(path: Path, header: Header) -> Iterator[Callable[[bytes], None]]:
    """Gives a way to write lines. After an exception the file reads as cut off."""

    def write(line: bytes) -> None:
        with blaming(path):
            file.write(line)

    with blaming(path):
        file = create_privately(path)  # It has users' tokens.
    try:
        write(encode({"format": FORMAT, **fields_of(header)}))
        yield write
        write(encode({"event": "end"}))
    finally:
        with blaming(path):
            file.close()


class Encoder:
    """Remembers what it has said, so as to say only what has changed."""

    def __init__(self) -> None:
        self._tables: dict[str, dict[int | None, Entries]] = {}
        self._excluded: dict[str, Exclusion] = {}

    def line(self, event: Event) -> bytes:
        return encode(self._message(event))

    def _message(self, event: Event) -> Message:
        match event:
            case Submitted(request, last):
                self._tables[request.id] = {}
                return {"event": "submitted", **_said(fields_of(request), last=last or None)}
            case Ran(batch, results):
                rows = list(map(self._row, batch.rows, results))
                return {"event": "ran", **_said(fields_of(batch), rows=rows)}
            case Stepped(step):
                return {"event": "stepped", **self._step(step)}
            case Aborted(request_id):
                self._tables.pop(request_id, None)
            case Action() | Notice():
                return {"event": event.name, **fields_of(event)}
        names = {Aborted: "aborted", Entered: "entered", Crashed: "crashed"}
        return {"event": names[type(event)], **fields_of(event)}

    def _row(self, row: Row, result: Sampled) -> Message:
        line: Message = {"request_id": row.request_id, "start": row.start, "tokens": row.tokens}
        line |= self._addresses(row.request_id, None, row)
        if row.caches:
            line["caches"] = [
                without_defaults(each) | self._addresses(row.request_id, at, each)
                if isinstance(each, Table)
                else each
                for at, each in enumerate(row.caches)
            ]
        if row.write_slots is not None:
            line["write_slots"] = row.write_slots
        if row.lookahead:
            line["lookahead"] = row.lookahead
        if row.num_drafts or result.drafts:
            line["num_drafts"], line["drafts"] = row.num_drafts, result.drafts
        line["sampled"] = result.tokens
        return line

    def _addresses(self, id: str, cache: int | None, given: Row | Table) -> Message:
        name, table = ("slots", given.slots) if given.blocks is None else ("blocks", given.blocks)
        if table is None:
            return {}
        tables = self._tables.get(id, {})
        keep, tables[cache] = _common(tables.get(cache, ()), table), table
        both = {"slots": given.slots} if given.slots is not None else {}
        return both | {"keep": keep, name: table[keep:]}

    def _step(self, step: Step) -> Message:
        outputs = []
        for output in step.outputs:
            outputs.append({"request_id": output.request_id, "tokens": output.tokens})
            if output.finish:
                outputs[-1]["finish"] = output.finish
                self._tables.pop(output.request_id, None)
        before, self._excluded = self._excluded, dict(step.excluded)
        changed = {
            id: why.reason if why == Exclusion(why.reason) else why
            for id, why in step.excluded.items()
            if before.get(id) is not why and before.get(id) != why
        }
        gone = [id for id in before if id not in step.excluded]
        told = _said(fields_of(step), outputs=outputs, excluded=changed)
        return told | {"excluded_as_before_except": gone} if before else told


def _said(fields: Message, **changes: Any) -> Message:
    """Without what is None or empty, though no `free_blocks` differs from an empty one."""
    return {
        key: value
        for key, value in (fields | changes).items()
        if value not in (None, (), [], {}) or (key == "free_blocks" and value is not None)
    }


def _common(before: Entries, table: Entries) -> int:
    if table is before or table[: len(before)] == before:
        return len(before)
    pairs = enumerate(zip(before, table, strict=False))
    return next((at for at, (old, new) in pairs if old != new), len(table))
