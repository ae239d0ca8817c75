"""A workload in memory. It holds lengths, and makes a prompt's tokens only when they are needed."""

from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from attrs import evolve, field, frozen
from numpy.typing import ArrayLike

from stepcheck.scenarios import model
from stepcheck.scenarios.scenario_file import CONFIG_LIMITS
from stepcheck.workload.conversations import FIRST_TURN
from stepcheck.workload.reading import Reading
from stepcheck_spec.records import TOKEN_IDS, Request

_TOKENS = tuple(range(1000, TOKEN_IDS.stop))
"""Prompts are slices of this, so that they share its int objects: 8 bytes a token."""


@frozen(eq=False)
class Workload:
    """Requests in the order of arrival, but that a later turn need only follow the one before it.

    Each array but `segments` has one entry for each request.
    """

    path: Path
    reading: Reading
    lines: np.ndarray
    arrivals: np.ndarray
    """In seconds after the first. A later turn also waits for the end of the one before it."""
    prompts: np.ndarray
    """With the history, if that adds up."""
    outputs: np.ndarray
    first_segments: np.ndarray
    segment_counts: np.ndarray
    segments: np.ndarray
    """The pieces of all the prompts, numbered from 0. Equal numbers stand for equal tokens."""
    segment_length: int
    previous: np.ndarray
    """The index of the turn before it, or `FIRST_TURN`."""
    delays: np.ndarray
    """In seconds after the end of that turn."""
    conversations: np.ndarray
    speed: float = 1
    _answers: dict[int, bytes] = field(factory=dict, init=False)
    """The model's answer to each turn that a later one has quoted."""

    def __len__(self) -> int:
        return len(self.lines)

    def at_speed(self, speed: float) -> "Workload":
        return evolve(self, arrivals=self.arrivals / speed, delays=self.delays / speed, speed=speed)

    @property
    def sizes(self) -> np.ndarray:
        return np.asarray(self.prompts + self.outputs)

    @property
    def seconds(self) -> float:
        """From the first arrival to the last, if no turn had to wait for an answer."""
        return float(self.arrivals.max())

    @property
    def conversation_count(self) -> int:
        return int(self.conversations.max()) + 1

    @property
    def shares(self) -> bool:
        """Whether a prefix cache could hit."""
        return len(self.segments) > 0 or self.reading.history

    def describe(self) -> str:
        size = "1 request" if len(self) == 1 else f"{len(self):,} requests"
        seconds = f"{self.seconds:,.3f}".rstrip("0").rstrip(".")
        span = f"over {seconds} s" if self.seconds else "all at once"
        if self.speed != 1 and self.seconds:
            span += f" at {self.speed:g} times the speed"
        if (count := self.conversation_count) == len(self):
            return f"{size}, arriving {span}"
        conversations = "1 conversation" if count == 1 else f"{count:,} conversations"
        return f"{size} in {conversations}, due {span}; each turn waits for the answer before it"

    def to_json(self) -> dict[str, Any]:
        return {
            "file": str(self.path),
            **self.reading.to_json(),
            "requests": len(self),
            "conversations": self.conversation_count,
            "seconds": self.seconds,
            "speed": self.speed,
        }

    @property
    def fingerprint(self) -> str:
        """Of the times and the lengths. It makes no difference how the file is spelt."""
        microseconds = np.round(self.arrivals * 1e6)
        return _digest(microseconds, self.prompts, self.outputs, self.segment_counts)

    @property
    def sharing_fingerprint(self) -> str:
        """Likewise, of the prefixes and the conversations."""
        block = self.segment_length if len(self.segments) else 0
        return _digest(self.segments, [block], self.previous, np.round(self.delays * 1e6))

    def request(self, index: int, ranks: int) -> Request:
        """Ranks take turns, and a conversation stays on the rank that has its KV."""
        rank = int(self.conversations[index]) % ranks
        return Request(self._id(index), self._prompt(index), int(self.outputs[index]), rank=rank)

    def _prompt(self, index: int) -> tuple[int, ...]:
        turns = [index]
        while self.reading.history and self.previous[turns[-1]] != FIRST_TURN:
            turns.append(int(self.previous[turns[-1]]))
        prompt: list[int] = []
        for turn in reversed(turns):
            prompt += self._new_tokens(turn, int(self.prompts[turn]) - len(prompt))
            if turn != index:
                prompt += self._answer(turn, prompt)
        return tuple(prompt)

    def _new_tokens(self, index: int, length: int) -> list[int]:
        tokens: list[int] = []
        first = self.first_segments[index]
        for segment in self.segments[first : first + self.segment_counts[index]].tolist():
            tokens += _piece(segment, min(self.segment_length, length - len(tokens)))
        tokens += _piece(len(self.segments) + index, length - len(tokens))
        return tokens

    def _answer(self, index: int, prompt: list[int]) -> bytes:
        """The very tokens that the engine is given, so that it can reuse their KV as well."""
        if index not in self._answers:
            answer = model.continuation(None, tuple(prompt), int(self.outputs[index]))
            self._answers[index] = bytes(answer)
        return self._answers[index]

    def last_request(self, rank: int, size: int) -> Request:
        index = len(self) + rank
        return Request(self._id(index), _piece(len(self.segments) + index, size - 1), 1, rank=rank)

    def _id(self, index: int) -> str:
        width = len(str(len(self) + CONFIG_LIMITS["ranks"]))
        return f"{index:0{width}}"


def _digest(*columns: ArrayLike) -> str:
    content = b"".join(np.array(column, dtype="<i8").tobytes() for column in columns)
    return sha256(content).hexdigest()[:16]


def _piece(serial: int, length: int) -> tuple[int, ...]:
    """Its first two tokens spell `serial`, so that no other piece starts like it."""
    high, low = divmod(serial, len(_TOKENS))
    piece: tuple[int, ...] = _TOKENS[low], _TOKENS[high % len(_TOKENS)]
    while len(piece) < length:
        piece += _TOKENS[: length - len(piece)]
    return piece[:length]
