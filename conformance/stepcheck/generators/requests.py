"""Draws requests that sit on a config's boundaries, and that resemble one another."""

from collections.abc import Collection, Sequence
from string import ascii_lowercase

from attrs import evolve

from stepcheck.engines.target import Target
from stepcheck.scenarios import model
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.prompts import private_prompt
from stepcheck.scenarios.shapes import LARGE, Load
from stepcheck_spec.profile import Feature
from stepcheck_spec.records import TOKEN_IDS, Config
from stepcheck_spec.scenario import ScriptedRequest

NAMESPACES = (None, "x", "y")
_URGENCIES = ((0, 1, 2), (0, 1, 2), (0, 1, 2), (-1, 0, 1), (-2, -1, 0), (-200, 9, 300))


def request_ids(count: int) -> list[str]:
    """`a`, `b`, ... or else `r00`, `r01`, ...: all of one width."""
    if count <= 20:
        return list(ascii_lowercase[:count])
    return [f"r{index:0{len(str(count - 1))}}" for index in range(count)]


def renamed(requests: Sequence[ScriptedRequest]) -> list[ScriptedRequest]:
    pairs = zip(requests, request_ids(len(requests)), strict=True)
    return [each if each.id == name else evolve(each, id=name) for each, name in pairs]


class Author:
    """Writes the requests of one scenario. Its habits are drawn once, so that scenarios differ."""

    def __init__(
        self, target: Target, choices: Choices, config: Config, features: Collection[Feature]
    ) -> None:
        self._choices = choices
        self._config = config
        self._features = features
        self._patience = target.profile.patience
        self._largest = target.largest_request(config)
        self._kinship = choices.pick((0.2, 0.6, 0.9)) if config.prefix_cache else 0.1
        self._ever_more_urgent = config.priority and choices.chance(0.5)
        self._urgencies = choices.pick(_URGENCIES) if config.priority else (0,)
        self._preamble: tuple[int, ...] = ()
        """A system prompt, with which most requests begin."""
        self._lopsided = choices.pick((0.0, 0.3, 0.9)) if config.ranks > 1 else 0.0
        self._aborting = choices.pick((0.2, 0.5)) if Feature.ABORT in features else 0.0

    def requests(self, load: Load) -> list[ScriptedRequest]:
        if self._largest < 2:
            return []
        if load is Load.HERD:
            return self._herd()
        choices = self._choices
        count = self._count(load)
        self._kinship = 0.9 if load is Load.ECHO else self._kinship
        pace = choices.pick((0, 1, 1, 2) if load is Load.STREAM else (0, 1, 2, 4, 10))
        pace = choices.pick((0, 0, 1)) if load is Load.WIDE else pace
        pace = choices.pick((0, 1, 1)) if load is Load.LONG else pace
        pace = min(pace, 2) if load in (Load.DUEL, Load.MICE) else pace
        pace = choices.pick((4, 4, self._patience)) if load is Load.PATIENT else pace
        if (
            self._config.prefix_cache
            and load is not Load.ECHO
            and choices.chance(0.4 if load in LARGE else 0.1)
        ):
            blocks = choices.smallish(1, (self._largest - 2) // self._config.block_size)
            self._preamble = private_prompt(499, blocks * self._config.block_size)
        requests: list[ScriptedRequest] = []
        arrives, steady = 0, load in (Load.STREAM, Load.MICE)
        for index, name in enumerate(request_ids(count)):
            requests.append(self.request(name, arrives, requests, self._lengths(load, index)))
            arrives += choices.pick((1, pace, pace)) if steady else choices.between(0, pace)
            if load is Load.ECHO and choices.chance(0.7):
                arrives += self._lifetime(requests[-1].prompt, requests[-1].max_tokens)
        if load in (Load.DUEL, Load.MICE) and choices.chance(0.12):
            return renamed([*requests, *self._encore(requests)])
        return requests

    def _encore(self, requests: Sequence[ScriptedRequest]) -> list[ScriptedRequest]:
        """Long after the strain, a small request for every seat, to see that none was lost."""
        busy = sum(self._lifetime(each.prompt, each.max_tokens) for each in requests)
        arrives = requests[-1].arrives + busy + self._patience
        return [
            ScriptedRequest("", private_prompt(400 + seat, 1), 1, arrives=arrives)
            for seat in range(min(self._config.max_batch_requests, 8))
        ]

    def _herd(self) -> list[ScriptedRequest]:
        """A few of the herd stay on, to read the shared blocks after the strangers have come."""
        choices, config = self._choices, self._config
        size = min(config.max_batch_requests, 100)
        names = request_ids(size + size // 2)
        self._preamble = private_prompt(499, config.block_size * choices.between(1, 2))
        requests: list[ScriptedRequest] = []
        for name in names[:size]:
            stays = name == names[size - 1] or choices.chance(1 / size)
            lengths = 1, self._largest if stays else choices.between(1, 2)
            requests.append(self.request(name, 1 if requests else 0, requests, lengths))
        self._preamble, self._kinship = (), 0
        arrives = choices.between(1, 4)
        for name in names[size:]:
            requests.append(
                self.request(name, arrives, requests, (choices.between(1, self._largest), 2))
            )
        return requests

    def request(
        self,
        name: str,
        arrives: int,
        others: Sequence[ScriptedRequest],
        lengths: tuple[int, int] | None = None,
    ) -> ScriptedRequest:
        """Given `lengths`, it has that prompt length and `max_tokens`, as far as they fit."""
        choices, features = self._choices, self._features
        oversize = Feature.OVERSIZE in features and not lengths and choices.chance(0.35)
        largest = self._largest + (self._excess() if oversize else 0)
        length = min(lengths[0] if lengths else self._length(largest - 1), largest - 1)
        length = largest - 1 if oversize and choices.chance(0.5) else length
        kin = choices.pick(others) if others and choices.chance(self._kinship) else None
        prompt = self.resembling(kin, length) if kin else self._fresh(len(others), length)
        prompt = prompt[: min(length + 1, largest - 1) if lengths else largest - 1]
        if self._preamble and choices.chance(0.9):
            prompt = (self._preamble + prompt[:2])[: max(1, largest - 2)]
        room = largest - len(prompt)
        max_tokens = min(room, lengths[1] if lengths else self._max_tokens(len(prompt), room))
        max_tokens = room if oversize else max_tokens

        namespace = choices.pick(NAMESPACES) if Feature.NAMESPACE in features else None
        stop_token = None
        if Feature.STOP_TOKEN in features and choices.chance(0.5):
            ahead = choices.between(1, min(max_tokens + 1, 8))
            stop_token = model.continuation(namespace, prompt, ahead)[-1]
        aborts = None
        if self._aborting and choices.chance(self._aborting):
            draw = choices.between if max_tokens > self._patience else choices.smallish
            aborts = arrives + draw(0, self._lifetime(prompt, max_tokens))
        rank = choices.below(self._config.ranks) if self._config.ranks > 1 else 0
        if rank and choices.chance(self._lopsided):
            rank = kin.rank if kin else 0
        priority = choices.pick(self._urgencies) if Feature.PRIORITY in features else 0
        if self._ever_more_urgent and Feature.PRIORITY in features:
            priority = self._urgencies[max(0, 2 - len(others))]
        return ScriptedRequest(
            name,
            prompt,
            max_tokens,
            stop_token,
            priority,
            namespace,
            rank,
            arrives=arrives,
            aborts=aborts,
        )

    def _lifetime(self, prompt: tuple[int, ...], max_tokens: int) -> int:
        """The steps that a request takes if it is alone, with a little to spare."""
        config = self._config
        return len(prompt) // config.max_batch_tokens + max_tokens + config.overlap + 2

    def _count(self, load: Load) -> int:
        seats, ranks = self._config.max_batch_requests, self._config.ranks
        low, high = {
            Load.TINY: (2, 3 + ranks),
            Load.DUEL: (1 + ranks, 2 + 2 * ranks),
            Load.MICE: (3, 6 + 2 * ranks),
            Load.ECHO: (2, 5),
            Load.SMALL: (3, 8 + 2 * ranks),
            Load.PATIENT: (2, 3 + ranks),
            Load.STREAM: (self._patience + 6, 2 * self._patience + 8),
            Load.WIDE: (min(seats, 300), min(seats, 300) + 16),
            Load.LONG: (265, 320),
            Load.DEEP: (2, 5),
        }[load]
        return self._choices.between(low, high)

    def _lengths(self, load: Load, index: int) -> tuple[int, int] | None:
        choices = self._choices
        if load is Load.ECHO:
            max_tokens = choices.pick((1, 2, choices.smallish(1, self._largest // 2)))
            return max(
                1, self._largest - max_tokens - choices.smallish(0, self._largest // 2)
            ), max_tokens
        if load is Load.MICE and index:
            return choices.between(1, self._config.block_size + 1), choices.between(1, 4)
        if load is Load.MICE or (load is Load.DUEL and choices.chance(0.7)):
            slack = choices.pick((0, 0, 1, choices.smallish(0, self._largest - 2)))
            size = max(2, self._largest - slack)
            short = choices.pick((1, choices.smallish(1, size - 1)))
            return choices.pick(
                ((size - short, short), (size - short, short), (short, size - short))
            )
        if load is Load.PATIENT:
            tight = self._config.num_blocks * self._config.block_size < 2 * self._largest
            marathon = index == 0 or choices.chance(0.7 if tight else 0.15)
            return choices.between(1, 5), self._largest if marathon else choices.between(1, 4)
        if load is Load.STREAM and index < 3:
            return (choices.between(1, 3), self._largest) if choices.chance(0.6) else None
        if load in (Load.STREAM, Load.LONG) and choices.chance(0.9):
            return choices.between(1, 3), choices.between(1, 3)
        return None

    def _excess(self) -> int:
        config = self._config
        ceilings = (config.max_model_len, config.num_blocks * config.block_size)
        beyond = self._choices.pick(
            (self._largest, self._largest, *ceilings)
        ) + self._choices.between(1, 3)
        return max(1, min(beyond - self._largest, 2 * self._largest))

    def _length(self, most: int) -> int:
        """Between 1 and `most`, often at a block edge, the budget or `most` itself."""
        choices, config = self._choices, self._config
        match choices.below(8):
            case 0 | 1:
                length = choices.smallish(1, most)
            case 2 | 3:
                length = choices.between(1, most)
            case 4 | 5:
                length = choices.near(
                    config.block_size * choices.smallish(1, most // config.block_size)
                )
            case 6:
                length = choices.near(config.max_batch_tokens * choices.between(1, 2))
            case _:
                length = most - choices.between(0, 2)
        return max(1, length) if length <= most else choices.between(1, most)

    def _max_tokens(self, prompt: int, room: int) -> int:
        choices, size = self._choices, self._config.block_size
        match choices.below(4):
            case 0:
                return choices.between(1, 3)
            case 1:
                return choices.between(1, room)
            case 2:
                return max(1, choices.near(size * choices.between(1, 2) - prompt % size))
        return max(1, room - choices.pick((0, 0, 1)))

    def _fresh(self, serial: int, length: int) -> tuple[int, ...]:
        """Mostly private. A repetitive prompt has equal blocks after different prefixes."""
        choices = self._choices
        if not choices.chance(self._kinship / 3):
            return private_prompt(serial, length)
        motif = tuple(choices.pick(model.VOCABULARY) for _ in range(choices.between(1, 3)))
        return (motif * length)[:length]

    def resembling(self, kin: ScriptedRequest, length: int) -> tuple[int, ...]:
        choices = self._choices
        stranger = private_prompt(choices.between(500, 507), length)
        match choices.below(8):
            case 0 | 1:
                return kin.prompt
            case 2:  # the next turn of a conversation
                said = model.continuation(kin.namespace, kin.prompt, kin.max_tokens)
                said = said[: choices.pick((len(said), choices.between(1, len(said))))]
                return kin.prompt + said + stranger[: choices.between(0, 2)]
            case 3:
                return (kin.prompt + stranger)[:length]
            case 4:
                shared = self._length(len(kin.prompt))
                return kin.prompt[:shared] + stranger[: max(1, length - shared)]
        return self._near_miss(kin.prompt)

    def _near_miss(self, prompt: tuple[int, ...]) -> tuple[int, ...]:
        """A prompt that a careless hash would take for this one, in whole or from some block on."""
        choices, size, tokens = self._choices, self._config.block_size, list(prompt)
        at = choices.smallish(0, len(prompt) - 1)
        edge = at - at % size
        match choices.below(5):
            case 0:
                tokens[at : at + 2] = reversed(tokens[at : at + 2])
            case 1:
                del tokens[edge : edge + size]
            case 2:
                tokens[edge:edge] = tokens[edge : edge + size]
            case _:
                flipped = tokens[at] ^ choices.pick((1, 1 << 8, 1 << choices.between(1, 13)))
                tokens[at] = flipped if flipped in TOKEN_IDS else TOKEN_IDS[at % 9]
        return tuple(tokens) or prompt
