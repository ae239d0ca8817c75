"""A workload in memory. It holds lengths, and makes a prompt's tokens only when they are needed."""

from hashlib import sha256
from pathlib import Path

import numpy as np
from attrs import evolve, frozen

from stepcheck.scenarios.scenario_file import CONFIG_LIMITS
from stepcheck_spec.records import TOKEN_IDS, Request

_TOKENS = tuple(range(1000, TOKEN_IDS.stop))
"""Prompts are slices of this, so that they share its int objects: 8 bytes a token."""


@frozen(eq=False)
class Workload:
    """Requests in the order of arrival. Each array but `segments` has one entry for each."""

    path: Path
    lines: np.ndarray
    arrivals: np.ndarray
    """In seconds after the first."""
    prompts: np.ndarray
    outputs: np.ndarray
    first_segments: np.ndarray
    segment_counts: np.ndarray
    segments: np.ndarray
    """The pieces of all the prompts, numbered from 0. Equal numbers stand for equal tokens."""
    segment_length: int

    def __len__(self) -> int:
        return len(self.lines)

    def part(self, first: int | None, speed: float) -> "Workload":
        """The first so many requests, arriving `speed` times as fast."""
        return evolve(
            self,
            lines=self.lines[:first],
            arrivals=self.arrivals[:first] / speed,
            prompts=self.prompts[:first],
            outputs=self.outputs[:first],
            first_segments=self.first_segments[:first],
            segment_counts=self.segment_counts[:first],
        )

    @property
    def sizes(self) -> np.ndarray:
        return np.asarray(self.prompts + self.outputs)

    @property
    def fingerprint(self) -> str:
        """The same for the same traffic, however its file is spelt."""
        columns = np.round(self.arrivals * 1e6), self.prompts, self.outputs, self.segment_counts
        return sha256(np.array(columns, dtype="<i8").tobytes()).hexdigest()[:16]

    def request(self, index: int, ranks: int) -> Request:
        """Ranks take turns."""
        length, first = int(self.prompts[index]), self.first_segments[index]
        shared: list[int] = []
        for segment in self.segments[first : first + self.segment_counts[index]].tolist():
            shared += _piece(segment, min(self.segment_length, length - len(shared)))
        prompt = tuple(shared) + _piece(len(self.segments) + index, length - len(shared))
        return Request(self._id(index), prompt, int(self.outputs[index]), rank=index % ranks)

    def last_request(self, rank: int, size: int) -> Request:
        index = len(self) + rank
        return Request(self._id(index), _piece(len(self.segments) + index, size - 1), 1, rank=rank)

    def _id(self, index: int) -> str:
        width = len(str(len(self) + CONFIG_LIMITS["ranks"]))
        return f"{index:0{width}}"


def _piece(serial: int, length: int) -> tuple[int, ...]:
    """Its first two tokens spell `serial`, so that no other piece starts like it."""
    high, low = divmod(serial, len(_TOKENS))
    piece: tuple[int, ...] = _TOKENS[low], _TOKENS[high % len(_TOKENS)]
    while len(piece) < length:
        piece += _TOKENS[: length - len(piece)]
    return piece[:length]
