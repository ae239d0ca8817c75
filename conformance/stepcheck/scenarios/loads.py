"""The loads that the search draws from. Each says only how it differs from `Load`.

Most scheduler bugs show with two or three requests in a pool of a few blocks, so the small loads
get most of the work. The large ones are for what only size can reach: a counter that wraps, a
buffer of 32 rows, a request that starves behind a stream.
"""

from collections.abc import Mapping, Sequence

from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.load import Ample, Lengths, Load, Stage
from stepcheck_spec.records import Feature
from stepcheck_spec.scenario import ScriptedRequest

_SMALL_BLOCKS = (1, 1, 2, 2, 2, 3, 4)
_SELDOM = 0.15


class _Ordinary(Load):
    """Up to a dozen requests, in a pool of a dozen or two blocks."""

    share = 11


class _Few(Load):
    """What the loads of a few requests have in common."""

    block_sizes: Sequence[int] = _SMALL_BLOCKS
    longest_tokens, longest_blocks = (5, 12), (3, 5)
    crowds: Sequence[int] = (3,)


class _Tiny(_Few):
    """A few short requests in a pool of a few blocks, where most bugs already show."""

    share = 17
    feature_odds: Mapping[Feature, float] = {
        Feature.OVERSIZE: 0.4,
        Feature.CHUNKED_PREFILL: 0.5,
        Feature.DATA_PARALLEL: 0.3,
    }
    longest_tokens, longest_blocks = (2, 10), (2, 4)

    def count(self, stage: Stage) -> tuple[int, int]:
        return 2, 3 + stage.config.ranks


class _Contended(_Few):
    """Two to four requests that run together, and outgrow their pool while they do."""

    share = 11
    feature_odds: Mapping[Feature, float] = {
        **dict.fromkeys((Feature.CHUNKED_PREFILL, Feature.PREFIX_CACHE, Feature.PRIORITY), 0.75),
        **dict.fromkeys((Feature.ABORT, Feature.STOP_TOKEN), _SELDOM),
        **dict.fromkeys((Feature.DATA_PARALLEL, Feature.OVERSIZE), _SELDOM),
    }
    ample = Ample(pool=0.0, seats=0.8, budget=0.3)
    calm_odds = 0.12
    filling_odds = 0.7
    """How often a request needs about the whole pool."""

    def spare_blocks(self, choices: Choices, demand: int) -> int:
        return choices.pick((0, 0, 0, 1, 2))

    def count(self, stage: Stage) -> tuple[int, int]:
        return 1 + stage.config.ranks, 2 + 2 * stage.config.ranks

    def paces(self, stage: Stage) -> Sequence[int]:
        return 0, 1, 2, 2, 2

    def lengths(self, stage: Stage, index: int) -> Lengths | None:
        return _filling(stage) if stage.choices.chance(self.filling_odds) else None


class _LargeAndSmall(_Contended):
    """One request that needs about the whole pool, and small ones that keep getting in its way."""

    share = 19
    longest_tokens, longest_blocks = (8, 18), (3, 5)
    ample = Ample(pool=0.0, seats=0.9, budget=0.1)

    def chunk(self, choices: Choices, longest: int, seats: int) -> int:
        return _at_least_two_chunks(choices, longest)

    def count(self, stage: Stage) -> tuple[int, int]:
        return 3, 6 + 2 * stage.config.ranks

    def gap(self, stage: Stage, pace: int, earlier: Sequence[ScriptedRequest]) -> int:
        return _steady_gap(stage.choices, pace)

    def lengths(self, stage: Stage, index: int) -> Lengths | None:
        if index == 0:
            return _filling(stage)
        return _brief(stage.choices, prompt=stage.config.block_size + 1, max_tokens=4)


class _Growing(_Few):
    """Several short prompts that all get in, and then decode the pool dry, again and again."""

    share = 14
    feature_odds: Mapping[Feature, float] = {
        Feature.PRIORITY: 0.6,
        **dict.fromkeys((Feature.ABORT, Feature.STOP_TOKEN), _SELDOM),
        **dict.fromkeys((Feature.DATA_PARALLEL, Feature.OVERSIZE), _SELDOM),
    }
    block_sizes = (1, 2, 3, 4, 4)
    longest_tokens, longest_blocks = (8, 16), (3, 4)
    crowds = (4, 6)
    ample = Ample(pool=0.0, seats=0.9, budget=0.7)

    def spare_blocks(self, choices: Choices, demand: int) -> int:
        return choices.between(1, demand // 3)

    def count(self, stage: Stage) -> tuple[int, int]:
        return 3 + stage.config.ranks, 5 + stage.config.ranks

    def paces(self, stage: Stage) -> Sequence[int]:
        return 0, 1, 1, 2

    def lengths(self, stage: Stage, index: int) -> Lengths | None:
        choices, largest = stage.choices, stage.largest
        prompt = choices.between(1, stage.config.block_size + 1)
        return Lengths(prompt, choices.between(max(1, largest // 2), largest))


class _Repeated(_Few):
    """Requests that come one after another, with prompts that repeat or nearly do."""

    share = 12
    feature_odds: Mapping[Feature, float] = {
        Feature.PREFIX_CACHE: 0.95,
        Feature.CACHE_RESET: 0.4,
        Feature.NAMESPACE: 0.3,
        Feature.DRAFTS: 0.25,
        Feature.ABORT: 0.3,
        Feature.DATA_PARALLEL: _SELDOM,
    }
    ample = Ample(pool=0.6, seats=0.5, budget=0.3)
    kinship = 0.9
    system_prompt_odds = 0.0
    many_blocks, many_blocks_odds = (20, 40, 72), 0.1
    """Now and then a prompt is long enough for a lookup to give up on it."""
    waiting_odds = 0.7
    """How often a request waits until the one before it has ended."""

    def longest(self, choices: Choices, block_size: int, patience: int) -> int:
        if choices.chance(self.many_blocks_odds):
            return block_size * choices.pick(self.many_blocks)
        return super().longest(choices, block_size, patience)

    def chunk(self, choices: Choices, longest: int, seats: int) -> int:
        return _at_least_two_chunks(choices, longest)

    def count(self, stage: Stage) -> tuple[int, int]:
        return 2, 5

    def gap(self, stage: Stage, pace: int, earlier: Sequence[ScriptedRequest]) -> int:
        gap = super().gap(stage, pace, earlier)
        if stage.choices.chance(self.waiting_odds):
            gap += stage.lifetime(earlier[-1].prompt, earlier[-1].max_tokens)
        return gap

    def lengths(self, stage: Stage, index: int) -> Lengths | None:
        choices, half = stage.choices, stage.largest // 2
        max_tokens = choices.pick((1, 2, choices.smallish(1, half)))
        return Lengths(max(1, stage.largest - max_tokens - choices.smallish(0, half)), max_tokens)


class _Returning(_Repeated):
    """The same, with strangers between them that push their KV out of the pool."""

    share = 0
    feature_odds: Mapping[Feature, float] = {
        Feature.DATA_PARALLEL: _SELDOM,
        Feature.NAMESPACE: _SELDOM,
    }
    kinship = 1.0
    many_blocks_odds = 0.0
    waiting_odds = 0.5
    stranger_odds = 0.3

    def count(self, stage: Stage) -> tuple[int, int]:
        return 3, 8

    def is_stranger(self, stage: Stage, index: int) -> bool:
        return index == 1 or stage.choices.chance(self.stranger_odds)


class _Large(Load):
    """What the large loads have in common."""

    system_prompt_odds = 0.4


class _Patient(_Large):
    """A request that decodes for longer than `patience`, and newcomers with room to join it."""

    share = 11
    feature_odds: Mapping[Feature, float] = {
        Feature.STOP_TOKEN: 0.1,
        Feature.DRAFTS: _SELDOM,
        Feature.DATA_PARALLEL: 0.5,
    }
    ample = Ample(pool=0.7, seats=0.9, budget=0.9)
    margin = 16
    """The tokens beyond `patience`, for the prompt and for the steps before a newcomer arrives."""
    long_odds_if_tight, long_odds_if_ample = 0.7, _SELDOM
    """How often a newcomer is long too. In a tight pool, that makes a preemption last."""

    def longest(self, choices: Choices, block_size: int, patience: int) -> int:
        more = choices.pick((0, patience, patience, choices.between(0, 3 * patience)))
        return patience + self.margin + more

    def count(self, stage: Stage) -> tuple[int, int]:
        return 2, 3 + stage.config.ranks

    def paces(self, stage: Stage) -> Sequence[int]:
        return 4, 4, stage.patience

    def lengths(self, stage: Stage, index: int) -> Lengths | None:
        tight = stage.config.num_blocks * stage.config.block_size < 2 * stage.largest
        long_odds = self.long_odds_if_tight if tight else self.long_odds_if_ample
        brief = _brief(stage.choices, prompt=5, max_tokens=4)
        if index == 0 or stage.choices.chance(long_odds):
            return Lengths(brief.prompt, stage.largest)
        return brief


class _Stream(_Large):
    """A few large requests among more than `patience` small ones that keep arriving."""

    share = 8
    feature_odds: Mapping[Feature, float] = {Feature.DATA_PARALLEL: _SELDOM, Feature.PRIORITY: 0.25}
    leaders = 3
    """So many come first, and are the ones that the stream could starve."""
    long_leader_odds = 0.6

    def count(self, stage: Stage) -> tuple[int, int]:
        return stage.patience + 2 * self.leaders, 2 * stage.patience + 8

    def paces(self, stage: Stage) -> Sequence[int]:
        return 0, 1, 1, 2

    def gap(self, stage: Stage, pace: int, earlier: Sequence[ScriptedRequest]) -> int:
        return _steady_gap(stage.choices, pace)

    def lengths(self, stage: Stage, index: int) -> Lengths | None:
        if index >= self.leaders:
            return _mostly_brief(stage.choices)
        if stage.choices.chance(self.long_leader_odds):
            return Lengths(stage.choices.between(1, 3), stage.largest)
        return None


class _Deep(_Large):
    """Prompts and outputs of hundreds of tokens, in hundreds of blocks."""

    share = 6
    feature_odds: Mapping[Feature, float] = {Feature.DATA_PARALLEL: 0.4}
    block_sizes = (1, 4, 16, 16, 32)
    sizes = (300, 300, 600, 1100)
    """Each is a little past a power of two."""

    def longest(self, choices: Choices, block_size: int, patience: int) -> int:
        return choices.pick(self.sizes)

    def headroom(self, longest: int, block_size: int) -> int:
        return 2 * block_size

    def count(self, stage: Stage) -> tuple[int, int]:
        return 2, 5


class _Crowded(_Large):
    """What the loads of dozens of requests have in common. Each request is short, for speed."""

    feature_odds: Mapping[Feature, float] = {Feature.DATA_PARALLEL: _SELDOM}
    grows_with_the_block = False
    longest_tokens = (4, 14)

    def longest(self, choices: Choices, block_size: int, patience: int) -> int:
        return max(block_size + 1, choices.between(*self.longest_tokens))

    def headroom(self, longest: int, block_size: int) -> int:
        return 2 * block_size

    def spare_blocks(self, choices: Choices, demand: int) -> int:
        return choices.between(demand // 4, demand // 2)

    def tight_seats(self, choices: Choices, crowd: int) -> int:
        return choices.between(crowd // 2, crowd)

    def least_chunk(self, longest: int, seats: int) -> int:
        return seats


class _Wide(_Crowded):
    """Dozens of requests and rows at once."""

    share = 8
    crowds = (12, 20, 36, 36, 70, 70, 135, 270)
    """Each is a little past a power of two."""
    ample = Ample(pool=0.5, seats=0.8, budget=0.75)
    most_seated, most_queued = 300, 16

    def count(self, stage: Stage) -> tuple[int, int]:
        seated = min(stage.config.max_batch_requests, self.most_seated)
        return seated, seated + self.most_queued

    def paces(self, stage: Stage) -> Sequence[int]:
        return 0, 0, 1


class _Long(_Crowded):
    """More requests and steps than a byte can count."""

    share = 10
    ample = Ample(pool=0.2, seats=0.2, budget=0.3)

    def count(self, stage: Stage) -> tuple[int, int]:
        return 265, 320

    def paces(self, stage: Stage) -> Sequence[int]:
        return 0, 1, 1

    def lengths(self, stage: Stage, index: int) -> Lengths | None:
        return _mostly_brief(stage.choices)


class _SharedPrefix(_Crowded):
    """Dozens of requests with one system prompt, then strangers that want all of their blocks.

    The first comes alone and fills the cache. A few stay on, to read the shared blocks after the
    strangers have come.
    """

    share = 8
    feature_odds: Mapping[Feature, float] = {
        Feature.PREFIX_CACHE: 1.0,
        Feature.NAMESPACE: 0.1,
        Feature.DATA_PARALLEL: 0.05,
    }
    block_sizes = _SMALL_BLOCKS
    longest_tokens, longest_blocks = (5, 12), (3, 5)
    crowds = (6, 12, 20, 20, 36, 70)
    ample = Ample(pool=0.0, seats=1.0, budget=0.8)
    most_sharers = 100

    def longest(self, choices: Choices, block_size: int, patience: int) -> int:
        return Load.longest(self, choices, block_size, patience)

    def count(self, stage: Stage) -> tuple[int, int]:
        sharers = self._sharers(stage)
        strangers = sharers // 2
        return sharers + strangers, sharers + strangers

    def gap(self, stage: Stage, pace: int, earlier: Sequence[ScriptedRequest]) -> int:
        if len(earlier) == self._sharers(stage):
            return stage.choices.between(0, 3)
        return 1 if len(earlier) == 1 else 0

    def lengths(self, stage: Stage, index: int) -> Lengths | None:
        choices, sharers = stage.choices, self._sharers(stage)
        if self.is_stranger(stage, index):
            return Lengths(choices.between(1, stage.largest), 2)
        stays = index == sharers - 1 or choices.chance(1 / sharers)
        return Lengths(1, stage.largest if stays else choices.between(1, 2))

    def system_prompt_blocks(self, stage: Stage) -> int:
        return stage.choices.between(1, 2)

    def is_stranger(self, stage: Stage, index: int) -> bool:
        return index >= self._sharers(stage)

    def _sharers(self, stage: Stage) -> int:
        return min(stage.config.max_batch_requests, self.most_sharers)


def _filling(stage: Stage) -> Lengths:
    """About the largest request that fits: nearly all prompt or, less often, nearly all output."""
    choices = stage.choices
    slack = choices.pick((0, 0, 1, choices.smallish(0, stage.largest - 2)))
    size = max(2, stage.largest - slack)
    short = choices.pick((1, choices.smallish(1, size - 1)))
    mostly_prompt, mostly_output = Lengths(size - short, short), Lengths(short, size - short)
    return choices.pick((mostly_prompt, mostly_prompt, mostly_output))


def _brief(choices: Choices, prompt: int, max_tokens: int) -> Lengths:
    """At most these lengths."""
    return Lengths(choices.between(1, prompt), choices.between(1, max_tokens))


def _mostly_brief(choices: Choices, odds: float = 0.9) -> Lengths | None:
    return _brief(choices, prompt=3, max_tokens=3) if choices.chance(odds) else None


def _steady_gap(choices: Choices, pace: int) -> int:
    return choices.pick((1, pace, pace))


def _at_least_two_chunks(choices: Choices, longest: int) -> int:
    return choices.between(2, 2 + longest // 2)


TINY, CONTENDED, LARGE_AND_SMALL = _Tiny(), _Contended(), _LargeAndSmall()
GROWING, REPEATED, RETURNING, ORDINARY = _Growing(), _Repeated(), _Returning(), _Ordinary()
PATIENT, STREAM, DEEP = _Patient(), _Stream(), _Deep()
WIDE, LONG, SHARED_PREFIX = _Wide(), _Long(), _SharedPrefix()

SMALL = (TINY, CONTENDED, LARGE_AND_SMALL, GROWING, REPEATED, ORDINARY)
LARGE = (PATIENT, STREAM, WIDE, SHARED_PREFIX, LONG, DEEP)
