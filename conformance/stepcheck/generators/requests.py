"""Draws the requests of a scenario.

The load says how many there are, when they arrive and sometimes how long they are. `lengths` and
`prompts` supply the rest of their tokens, and each feature that the scenario uses adds its fields.
"""

from collections.abc import Collection, Sequence
from string import ascii_lowercase

from attrs import evolve

from stepcheck.features.catalogue import SUPPORT
from stepcheck.generators import lengths, prompts
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import features_in
from stepcheck.scenarios.hooks import Sketch
from stepcheck.scenarios.load import Lengths, Load, Stage
from stepcheck.scenarios.mutant import Limits
from stepcheck.scenarios.prompts import private_prompt
from stepcheck_spec.records import Config, Feature
from stepcheck_spec.scenario import ScriptedRequest

_MOST_LETTERS = 20
"""The last letters are left for the suite's own last requests."""
_KINSHIPS_WITH_A_CACHE, _KINSHIP_WITHOUT = (0.2, 0.6, 0.9), 0.1
_REPETITIVE_FOR_EACH_KIN = 1 / 3
_SHARE_OVERSIZE, _ODDS_THAT_THE_PROMPT_IS_OVER = 0.35, 0.5
_SHARE_WITH_THE_SYSTEM_PROMPT, _TOKENS_AFTER_IT = 0.9, 2
_MOST_IN_THE_CALM, _TOKENS_IN_THE_CALM = 8, 3
_SYSTEM_PROMPT_SERIAL, _FIRST_CALM_SERIAL = 499, 400
"""Private prompts that no ordinary request has."""


def request_ids(count: int) -> list[str]:
    """`a`, `b`, ... or else `r00`, `r01`, ...: all of one width."""
    if count <= _MOST_LETTERS:
        return list(ascii_lowercase[:count])
    return [f"r{index:0{len(str(count - 1))}}" for index in range(count)]


def renamed(requests: Sequence[ScriptedRequest]) -> list[ScriptedRequest]:
    pairs = zip(requests, request_ids(len(requests)), strict=True)
    return [each if each.id == name else evolve(each, id=name) for each, name in pairs]


def stage_for(target: Limits, choices: Choices, config: Config, features: Collection[str]) -> Stage:
    """The stage for a fitted config. A feature that `fit` has switched on counts as used."""
    named = {*features, *features_in(config)}
    used = [feature for feature in Feature if feature in named and target.has(feature)]
    if config.ranks > 1 and Feature.DATA_PARALLEL not in used:
        used.append(Feature.DATA_PARALLEL)  # Or all but one of its ranks would always be idle.
    return Stage(choices, config, used, target.largest_request(config), target.profile.patience)


def draw_requests(stage: Stage, load: Load) -> list[ScriptedRequest]:
    """In the order of arrival. There are none if not even one token and its answer fit."""
    if stage.largest < 2:
        return []
    choices = stage.choices
    author = Author(stage, load.kinship, load.system_prompt_blocks(stage))
    pace = choices.pick(load.paces(stage))
    fewest, most = (min(each, stage.most_requests) for each in load.count(stage))
    ids = request_ids(most)
    requests: list[ScriptedRequest] = []

    def draw_next() -> None:
        index = len(requests)
        arrives = requests[-1].arrives + load.gap(stage, pace, requests) if requests else 0
        wanted, stranger = load.lengths(stage, index), load.is_stranger(stage, index)
        requests.append(author.request(ids[index], arrives, requests, wanted, stranger))

    choices.repeat(fewest, most, draw_next)
    if choices.chance(load.calm_odds):
        return renamed([*requests, *_calm(stage, requests)])
    return requests


def _calm(stage: Stage, requests: Sequence[ScriptedRequest]) -> list[ScriptedRequest]:
    """After the trouble, plain requests for every seat of every rank, which must all move.

    They start and decode together, as the suite's one last request cannot show.
    """
    config = stage.config
    busy = sum(stage.lifetime(each.prompt, each.max_tokens) for each in requests)
    arrives = requests[-1].arrives + min(busy, 2 * stage.patience)
    seats = min(config.max_batch_requests, _MOST_IN_THE_CALM // config.ranks)
    tokens = min(_TOKENS_IN_THE_CALM, stage.largest - 1)
    return [
        ScriptedRequest(
            "",
            private_prompt(_FIRST_CALM_SERIAL + seat, 1),
            tokens,
            arrives=arrives,
            rank=rank,
        )
        for seat in range(max(1, seats))
        for rank in range(config.ranks)
    ]


class Author:
    """Writes requests for one scenario. Its habits are drawn once, so that scenarios differ."""

    def __init__(
        self, stage: Stage, kinship: float | None = None, system_prompt_blocks: int = 0
    ) -> None:
        self._stage = stage
        if kinship is None:
            cached = stage.config.prefix_cache or stage.config.host_blocks
            kinship = stage.choices.pick(_KINSHIPS_WITH_A_CACHE) if cached else _KINSHIP_WITHOUT
        self._kinship = kinship
        length = system_prompt_blocks * stage.config.block_size
        self._system_prompt = private_prompt(_SYSTEM_PROMPT_SERIAL, length)
        drawers = (SUPPORT[feature].request_drawer(stage) for feature in stage.features)
        self._drawers = [drawer for drawer in drawers if drawer]

    def request(
        self,
        id: str,
        arrives: int,
        others: Sequence[ScriptedRequest],
        wanted: Lengths | None = None,
        stranger: bool = False,
    ) -> ScriptedRequest:
        """One more request. It has the `wanted` lengths as far as they fit."""
        choices = self._stage.choices
        has_kin = others and not stranger and choices.chance(self._kinship)
        kin = choices.pick(others) if has_kin else None
        prompt, max_tokens = self._tokens(len(others), kin, wanted, stranger)
        sketch = Sketch(len(others), arrives, prompt, max_tokens, kin)
        for draw in self._drawers:
            sketch.fields |= draw(sketch)
        return ScriptedRequest(id, sketch.prompt, max_tokens, arrives=arrives, **sketch.fields)

    def _tokens(
        self, index: int, kin: ScriptedRequest | None, wanted: Lengths | None, stranger: bool
    ) -> tuple[tuple[int, ...], int]:
        """A prompt, and its `max_tokens`."""
        stage, choices = self._stage, self._stage.choices
        may_be_over = Feature.OVERSIZE in stage.features and not wanted
        is_over = may_be_over and choices.chance(_SHARE_OVERSIZE)
        size = lengths.oversize(stage) if is_over else stage.largest
        longest_prompt = size - 1

        if wanted:
            length = min(wanted.prompt, longest_prompt)
            longest_prompt = min(length + 1, longest_prompt)  # That of its kin may be any length.
        elif is_over and choices.chance(_ODDS_THAT_THE_PROMPT_IS_OVER):
            length = longest_prompt
        else:
            length = lengths.prompt_length(stage, longest_prompt)

        if kin:
            prompt = prompts.resembling(stage, kin, length)[:longest_prompt]
        elif not stranger and choices.chance(self._kinship * _REPETITIVE_FOR_EACH_KIN):
            prompt = prompts.repetitive(choices, length)
        else:
            prompt = private_prompt(index, length)
        if self._system_prompt and not stranger and choices.chance(_SHARE_WITH_THE_SYSTEM_PROMPT):
            prompt = (self._system_prompt + prompt[:_TOKENS_AFTER_IT])[: max(1, size - 2)]

        room = min(size - len(prompt), stage.longest_output)
        if is_over:
            return prompt, room
        if wanted:
            return prompt, min(room, wanted.max_tokens)
        return prompt, min(room, lengths.output_length(stage, len(prompt), room))
