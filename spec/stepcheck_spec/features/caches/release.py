"""`reclaim` for each pool, and the promise that a window gives back what it has passed."""

from collections import Counter, defaultdict, deque
from typing import ClassVar

from attrs import define, field

from stepcheck_spec.facts import CheckedBatch, CheckedStep, Rank, TrackedRequest
from stepcheck_spec.features.caches.addresses import CachesRule
from stepcheck_spec.records import Config, Feature
from stepcheck_spec.rules.base import Limit, count


@define(eq=False)
class _PoolUse(CachesRule):
    """Keeps what each rank's holders may have in each pool, added up."""

    _allowed: defaultdict[int, Counter[int]] = field(factory=lambda: defaultdict(Counter))
    _shares: defaultdict[int, dict[str, Counter[int]]] = field(factory=lambda: defaultdict(dict))

    def on_submit(self, tracked: TrackedRequest) -> None:
        self._allow(tracked, behind=0)

    def on_step(self, step: CheckedStep) -> None:
        for rank in self.run.ranks:
            shares = self._shares[rank.index]
            for id in (
                shares.keys() - rank.holders.keys() if len(shares) > len(rank.holders) else ()
            ):
                self._allowed[rank.index] -= shares.pop(id)
        for home, counts in self.pools.free(step.record).items():
            for rank, free in zip(self.run.ranks, counts, strict=False):
                self._check(rank, home, self.pools.sizes[home] - free)

    def _allow(self, tracked: TrackedRequest, behind: int) -> None:
        request = tracked.request
        share = self.pools.full_length(len(request.prompt) + request.max_tokens, behind)
        allowed, shares = self._allowed[request.rank], self._shares[request.rank]
        allowed.subtract(shares.get(tracked.id, ()))
        allowed.update(share)
        shares[tracked.id] = share

    def _check(self, rank: Rank, home: int, used: int) -> None:
        if used > (allowed := self._allowed[rank.index][home]):
            self.fail(
                "blocks",
                f"rank {rank.index} has {count(used, 'block')} of {self.pools.name(home)} in use, "
                f"and {self._excuse()} need at most {allowed}.",
                *rank.holders,
                named=(),
                ranks=[rank.index],
                limit=Limit("num_blocks", rank.index, home),
            )

    def _excuse(self) -> str:
        return "the requests that may hold any"


@define(eq=False)
class CachesReclaim(_PoolUse):
    """With `caches`"""

    id = "reclaim"
    clauses: ClassVar = {"blocks": "That holds for each pool."}

    def _check(self, rank: Rank, home: int, used: int) -> None:
        self.exercised |= used > 0
        super()._check(rank, home, used)


@define(eq=False)
class WindowRelease(_PoolUse):
    """A window or a chunk gives back the blocks that it has passed."""

    id = "window-release"
    needs = Feature.SLIDING_WINDOW
    clauses: ClassVar = {
        "blocks": (
            "As in `reclaim`, less the whole blocks that lay before each request's window or chunk "
            "in all of its last `patience` rows."
        )
    }
    exercised_when = "a window or a chunk passed a block, in a pool whose free blocks were shown"

    _starts: dict[TrackedRequest, deque[int]] = field(factory=dict)
    _has_passed: set[int] = field(factory=set)
    """The pools in which some window has passed a block."""

    @classmethod
    def applies(cls, config: Config) -> bool:
        return any(cache.span for cache in config.caches)

    def on_batch(self, ran: CheckedBatch) -> None:
        pools, patience = self.pools, self.run.patience
        for checked in ran.rows:
            starts = self._starts.setdefault(checked.tracked, deque(maxlen=patience))
            starts.append(checked.row.start)
            if len(starts) == patience and checked.tracked.id in self._shares[ran.batch.rank]:
                self._allow(checked.tracked, behind := min(starts))
                caches = zip(pools.config.caches, pools.widths, pools.homes, strict=True)
                self._has_passed |= {
                    home for cache, width, home in caches if cache.first_read(behind) >= width
                }

    def on_forget(self, tracked: TrackedRequest) -> None:
        self._starts.pop(tracked, None)

    def _check(self, rank: Rank, home: int, used: int) -> None:
        if home in self._has_passed:
            self.exercised = True
            super()._check(rank, home, used)

    def _excuse(self) -> str:
        return "its requests, without what their windows have long passed,"
