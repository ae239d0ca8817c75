"""Which items make sense, which fit, and when the encoder has room for all of them."""

import sys
from collections.abc import Iterator

from stepcheck_spec.facts import Rank, TrackedRequest
from stepcheck_spec.ledger import Amendment, Ledger
from stepcheck_spec.media_records import Item
from stepcheck_spec.records import Config, Request
from stepcheck_spec.scenario import Scenario


def encoder_room(config: Config) -> int:
    """The lesser of the encoder's two limits."""
    return min(config.encoder_budget or sys.maxsize, config.encoder_cache or sys.maxsize)


def fits(config: Config, request: Request) -> bool:
    if not request.media:
        return True
    if config.whole_items and any(item.length > config.max_batch_tokens for item in request.media):
        return False
    sizes = {item.id: item.size for item in request.media}.values()
    return (max(sizes) if config.chunked_prefill else sum(sizes)) <= encoder_room(config)


class Sizes(Amendment):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.of: dict[str, int] = {}
        """By the id of each item that has been submitted."""

    def on_submit(self, tracked: TrackedRequest) -> None:
        if media := tracked.request.media:
            self.of |= {item.id: item.size for item in media}
            tracked.fits &= fits(self.ledger.config, tracked.request)

    def may_bind(self, rank: Rank) -> bool:
        if not self.of:
            return False
        holders = filter(None, map(self.ledger.requests.get, rank.holders))
        ids = {item.id for tracked in holders for item in tracked.request.media}
        return sum(self.of[id] for id in ids) > encoder_room(self.ledger.config)


class Register:
    """Holds each item to its prompt, and to the items that it has seen before."""

    def __init__(self, placeholder: int | None = None) -> None:
        self._shapes: dict[str, tuple[int, frozenset[int]]] = {}
        self._placeholder = placeholder

    def problems(self, request: Request) -> Iterator[str]:
        end = 0
        for item in request.media:
            if problem := self.problem(item, request.prompt, end):
                yield f"request {request.id!r:.80}, item {item.id!r:.80}: {problem}"
            end = item.end

    def problem(self, item: Item, prompt: tuple[int, ...], free_from: int) -> str | None:
        """If there is none, the item is taken in."""
        shape, gaps = (item.length, frozenset(item.gaps)), item.gaps
        if item.offset < 0 or item.end > len(prompt):
            return (
                f"it spans {item.offset}..{item.end - 1}, outside the prompt's 0..{len(prompt) - 1}"
            )
        if item.offset < free_from:
            return f"it begins at {item.offset}, and overlaps or precedes the item before it"
        if len(set(gaps)) < len(gaps) or not all(0 <= gap < item.length for gap in gaps):
            return f"its gaps must be distinct indices below its length of {item.length}"
        if item.size < 1:
            return "it needs a length above 0, and a position that is no gap"
        if self._shapes.get(item.id, shape) != shape:
            return "that id has another size elsewhere, and needs one length and one set of gaps"
        tokens = {prompt[position] for position in item.positions()}
        if len(tokens | {self._placeholder} - {None}) > 1:
            return "every position of every item must hold one and the same placeholder token"
        self._shapes[item.id], self._placeholder = shape, tokens.pop()
        return None


def problems(scenario: Scenario) -> Iterator[str]:
    register = Register()
    return (problem for request in scenario.requests for problem in register.problems(request))
