"""A run as a user's test sees it: its steps, and what became of each request.

The events say the same, but as one stream, in which a step's batches come before the step and a
request's tokens are scattered. They also hold the last requests that the suite adds to find leaks.
A property is about the scenario's own requests, so the steps and requests here leave those out.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile

from attrs import field, frozen

from stepcheck_spec.events import Aborted, Event, Ran, Stepped, Submitted
from stepcheck_spec.profile import Known
from stepcheck_spec.records import Batch, Exclusion, Output, Row, Step
from stepcheck_spec.scenario import Scenario


@frozen
class PlayedStep:
    """One turn of the engine's loop, over all ranks."""

    number: int
    batches: tuple[Batch, ...]
    outputs: tuple[Output, ...]
    free_blocks: tuple[int, ...] | None
    excluded: Mapping[str, Exclusion]

    @property
    def rows(self) -> tuple[Row, ...]:
        """Those of all its batches."""
        return tuple(row for batch in self.batches for row in batch.rows)


@frozen
class Answer:
    """What the client heard about one request."""

    tokens: tuple[int, ...]
    finish: str | None
    """None if the engine reported none: after an abort, or in a run that was cut short."""
    aborted: bool
    """Whether the client gave up on it before it had ended."""


@frozen
class Run:
    """One scenario, as one engine played it."""

    scenario: Scenario = field(repr=False)
    steps: tuple[PlayedStep, ...] = field(repr=False)
    requests: Mapping[str, Answer]
    """By id, for every request of the scenario."""
    known: Known | None
    """The known defect that excused a failure. The run ends at that failure."""
    waived: frozenset[str]
    """The waived rules that were broken."""
    exercised: frozenset[str] = field(repr=False)
    """The rules that could have failed."""
    events: tuple[Event, ...] = field(repr=False)
    """All that the checker heard, the suite's last requests included."""


def steps_of(events: Sequence[Event]) -> Iterator[PlayedStep]:
    """A step that a failure cut short has its batches so far, and no outputs."""
    number, batches = 0, list[Batch]()
    for event in _before_the_last_requests(events):
        if isinstance(event, Ran):
            batches.append(event.batch)
        elif isinstance(event, Stepped):
            yield _played(number, batches, event.step)
            number, batches = number + 1, []
    if batches:
        yield _played(number, batches, Step())


def answers_of(scenario: Scenario, events: Sequence[Event]) -> dict[str, Answer]:
    tokens: defaultdict[str, list[int]] = defaultdict(list)
    finishes: dict[str, str] = {}
    aborted: set[str] = set()
    for event in events:
        if isinstance(event, Aborted):
            aborted.add(event.request_id)
        elif isinstance(event, Stepped):
            for output in event.step.outputs:
                tokens[output.request_id] += output.tokens
                if output.finish:
                    finishes[output.request_id] = output.finish
    ids = (request.id for request in scenario.requests)
    return {id: Answer(tuple(tokens[id]), finishes.get(id), id in aborted) for id in ids}


def _played(number: int, batches: Sequence[Batch], step: Step) -> PlayedStep:
    return PlayedStep(number, tuple(batches), step.outputs, step.free_blocks, step.excluded)


def _before_the_last_requests(events: Sequence[Event]) -> Iterator[Event]:
    return takewhile(lambda event: not (isinstance(event, Submitted) and event.last), events)
