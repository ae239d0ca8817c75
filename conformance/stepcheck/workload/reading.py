"""How a file was understood. Every output says so, since each figure depends on it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from attrs import frozen


@frozen(kw_only=True)
class Reading:
    format: str
    columns: Mapping[str, str | None]
    """For `prompt`, `output`, `time`, `prefix`, `session` and `delay`."""
    time_unit: str | None
    time_in_words: str
    rate: float | None
    """Requests a second, if the times are not the file's. Infinite for all at once."""
    prefix_block: int | None
    history: bool
    """A turn's prompt is added to its conversation so far."""
    left_out: int
    """The rows without output tokens, among those that are played."""
    stopped_at: int | None
    """The last line that was read, of a file that goes on."""

    def sentences(self) -> Iterator[str]:
        yield f"Format: {self.format}. {'; '.join(self._columns())}."
        if self.left_out:
            rows = "1 row" if self.left_out == 1 else f"{self.left_out:,} rows"
            yield f"Left out as failed: {rows} with no output tokens."
        if self.stopped_at:
            yield f"Read only to line {self.stopped_at:,}, since the rows are in order that far."

    def to_json(self) -> dict[str, Any]:
        return {
            "format": self.format,
            "columns": dict(self.columns),
            "time_unit": self.time_unit,
            "rate": None if self.rate == math.inf else self.rate,
            "prefix_block": self.prefix_block,
            "history": self.history,
            "left_out": self.left_out,
            "stopped_at_line": self.stopped_at,
        }

    def _columns(self) -> Iterator[str]:
        columns = self.columns
        yield f"Prompt: {columns['prompt']}"
        yield f"output: {columns['output']}"
        if columns["time"]:
            yield f"arrival: {columns['time']}, {self.time_in_words}"
        elif self.rate and self.rate != math.inf:
            yield f"arrival: at random, {self.rate:g} a second"
        else:
            yield "arrival: all at the start"
        if columns["prefix"]:
            yield f"prefixes: {columns['prefix']}, an id for {self.prefix_block} tokens"
        else:
            yield "prefixes: no column"
        if columns["session"]:
            history = "adds up" if self.history else "is part of each prompt"
            yield f"conversations: {columns['session']}, whose history {history}"
        if columns["delay"]:
            yield f"pause before a turn: {columns['delay']}, in ms"
