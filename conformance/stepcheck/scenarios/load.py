"""A load is a kind of traffic, with a config of the size that it needs.

Uniformly random scenarios seldom fill a pool exactly, outlast `patience` or put 200 rows in a
batch. So the generator first picks a load, and takes every range from it. This module has what a
load consists of, with the values of ordinary small traffic. `loads` has the ones that differ from
that.
"""

import sys
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from attrs import frozen

from stepcheck.scenarios.choices import Choices
from stepcheck_spec.records import Config, Feature
from stepcheck_spec.scenario import ScriptedRequest

_SPARE_STEPS = 2
_MOST_CHUNKS = 24
"""A budget that split the longest prompt into more would make the run slow."""
_ODDS_OF_SPARE_BLOCKS = 0.4


@frozen
class Stage:
    """A scenario whose config is settled, and whose requests are about to be drawn."""

    choices: Choices
    config: Config
    features: Collection[Feature]
    """Those that this scenario uses."""
    largest: int
    """The most that a request's prompt and `max_tokens` may come to."""
    patience: int
    most_requests: int = sys.maxsize
    longest_output: int = sys.maxsize
    """These two bind only where requests are so large that a run could afford no more."""

    def lifetime(self, prompt: Sequence[int], max_tokens: int) -> int:
        """The steps that a request takes if it is alone, with a little to spare."""
        chunks = len(prompt) // self.config.max_batch_tokens
        return chunks + max_tokens + self.config.overlap + _SPARE_STEPS


class Lengths(NamedTuple):
    """What a load wants of one request. Both are cut to what fits."""

    prompt: int
    max_tokens: int


class Ample(NamedTuple):
    """How often each limit is no obstacle."""

    pool: float
    seats: float
    budget: float


class Load:
    """The attributes are ranges and odds. In a tuple, a value listed twice is twice as likely."""

    share = 0
    """Its part of the steps that the guided search spends on fresh scenarios."""
    feature_odds: Mapping[Feature, float] = {}
    """It wants the features that feed its kind of strain, and seldom those that relieve it."""

    # The config.

    block_sizes: Sequence[int] = (1, 2, 2, 3, 4, 4, 5, 8, 16)
    grows_with_the_block = True
    """If `fit` insists on another block size, lengths are drawn again to reach its edges."""
    longest_tokens, longest_blocks = (6, 28), (2, 4)
    """The range of the longest request. Of the two bounds at each end, the larger counts."""
    crowds: Sequence[int] = (6,)
    """How many requests are meant to run together."""
    ample = Ample(pool=0.2, seats=0.5, budget=0.3)

    def longest(self, choices: Choices, block_size: int, patience: int) -> int:
        """The size of the longest request, in tokens."""
        ends = zip(self.longest_blocks, self.longest_tokens, strict=True)
        fewest, most = (max(blocks, tokens // block_size) for blocks, tokens in ends)
        return block_size * choices.between(fewest, most)

    def headroom(self, longest: int, block_size: int) -> int:
        """How far `max_model_len` may lie beyond the longest request."""
        return longest

    def spare_blocks(self, choices: Choices, demand: int) -> int:
        """What a tight pool has beyond the longest request, if the crowd could use `demand`."""
        return choices.between(1, demand // 2) if choices.chance(_ODDS_OF_SPARE_BLOCKS) else 0

    def tight_seats(self, choices: Choices, crowd: int) -> int:
        return choices.between(1, crowd)

    def chunk(self, choices: Choices, longest: int, seats: int) -> int:
        """A budget that splits prompts."""
        draw = choices.pick((choices.between, choices.smallish))
        return draw(self.least_chunk(longest, seats), longest + seats)

    def least_chunk(self, longest: int, seats: int) -> int:
        return 1 + longest // _MOST_CHUNKS

    # The requests.

    kinship: float | None = None
    """How often a prompt resembles an earlier one. With None, each scenario draws that."""
    system_prompt_odds = 0.1
    """How often, with the prefix cache on, most requests begin with the same blocks."""
    calm_odds = 0.05
    """How often a calm phase follows the others, with a small request for every seat."""

    def count(self, stage: Stage) -> tuple[int, int]:
        """The fewest and the most requests."""
        return 3, 8 + 2 * stage.config.ranks

    def paces(self, stage: Stage) -> Sequence[int]:
        """A scenario takes one of these as its pace, which bounds the gaps between arrivals."""
        return 0, 1, 2, 4, 10

    def gap(self, stage: Stage, pace: int, earlier: Sequence[ScriptedRequest]) -> int:
        """The steps from the arrival of the last of `earlier` to that of the next request."""
        return stage.choices.between(0, pace)

    def lengths(self, stage: Stage, index: int) -> Lengths | None:
        """With None, the request's lengths lie on and beside the config's boundaries."""
        return None

    def system_prompt_blocks(self, stage: Stage) -> int:
        if not (stage.config.prefix_cache and stage.choices.chance(self.system_prompt_odds)):
            return 0
        room = stage.largest - 2  # For a token of its own, and one to sample.
        return stage.choices.smallish(1, room // stage.config.block_size)

    def is_stranger(self, stage: Stage, index: int) -> bool:
        """Whether a request shares nothing with the others, not even the system prompt."""
        return False
