"""What a picture marks: all that the run's violation names, and nothing else.

The violation says what that is, in fields of its own. This module only says in which steps.
"""

from collections.abc import Iterator, Mapping

from stepcheck.explain import words
from stepcheck.explain.records import Part, Run, State, StepView
from stepcheck_spec.pools import SHARED
from stepcheck_spec.rules.base import Limit, NamedBlock, Violation

_NOTHING = Violation("", "", -1, "")
_LIMITS = {
    "max_batch_tokens": "the token budget",
    "max_batch_requests": "the seats",
    "num_blocks": "the pool",
    "encoder_budget": "the encoder's budget",
    "encoder_cache": "the encoder's cache",
}


class Marks:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._violation = violation = run.violation or _NOTHING
        self.requests = dict.fromkeys(violation.named)
        self.blocks = dict.fromkeys(violation.blocks)
        self.ranks = dict.fromkeys(violation.ranks)
        self.items = dict.fromkeys(violation.items)
        self.transfers = dict.fromkeys(violation.transfers)
        self._steps: dict[str, set[int]] = {}

    def has_part(self, request_id: str, each: StepView) -> bool:
        if request_id not in self.requests:
            return False
        if request_id not in self._steps:
            self._steps[request_id] = set(self._steps_of(request_id))
        return each.first in self._steps[request_id]

    def has_limit(self, setting: str, rank: int, pool: int = SHARED) -> bool:
        return self._violation.limit in (Limit(setting, rank, pool), Limit(setting, None, pool))

    def has_a_pool_of(self, rank: int) -> bool:
        limit = self._violation.limit
        return limit is not None and self.has_limit("num_blocks", rank, limit.pool)

    def is_step_of_limit(self, each: StepView) -> bool:
        """A false excuse may come to light only some steps after it was given."""
        step = min((step for _, step in self._violation.moments), default=self._violation.step)
        return each.first <= step <= each.last

    def has_batch(self, rank: int, each: StepView) -> bool:
        """A rank that is named with a limit is at fault there, and not in its kind of batch."""
        return each.broken and rank in self.ranks and self._violation.limit is None

    def in_words(self, labels: Mapping[str, str]) -> Iterator[str]:
        several = any(len(each.lanes) > 1 for each in self._run.steps[-1:])
        limit = self._violation.limit
        yield from (f"request {labels[each]}" for each in self.requests)
        yield from (_block(each, several) for each in self.blocks)
        yield from (f"item {words.name(each)}" for each in self.items)
        yield from (f"transfer {each}" for each in self.transfers)
        if several or limit is None:
            yield from (f"rank {each}" for each in self.ranks)
        if limit:
            own = f" of cache {limit.pool}" * (limit.pool != SHARED)
            yield _LIMITS.get(limit.setting, limit.setting) + own

    def _steps_of(self, request_id: str) -> Iterator[int]:
        """The steps that the violation gives. Or else its last one, or all of its last wait."""
        if steps := [step for name, step in self._violation.moments if name == request_id]:
            for each in self._run.steps:
                if any(each.first <= step <= each.last for step in steps):
                    yield each.first
            return
        is_waiting = False
        for each in reversed(self._run.steps):
            lanes = each.lanes.values()
            parts = [lane.parts[request_id] for lane in lanes if request_id in lane.parts]
            if parts and all(map(_waits, parts)):
                is_waiting = True
                yield each.first
            elif is_waiting:
                return
            elif parts:
                yield each.first
                return


def _waits(part: Part) -> bool:
    return part.state in (State.WAITING, State.PREEMPTED) and not (part.emitted or part.finish)


def _block(block: NamedBlock, several_ranks: bool) -> str:
    is_plain = isinstance(block.memory, int) and not several_ranks
    return f"block {block.id}" if is_plain else words.name(block)
