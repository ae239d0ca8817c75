"""Draws requests that sit on a config's boundaries, and that resemble one another."""

from collections.abc import Collection, Sequence
from string import ascii_lowercase

from attrs import evolve

from stepcheck import shadow
from stepcheck.prompts import private_prompt
from stepcheck.search.dice import Dice
from stepcheck.search.shapes import LARGE, Load
from stepcheck.subject import Subject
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
        self, subject: Subject, dice: Dice, config: Config, features: Collection[Feature]
    ) -> None:
        self._dice = dice
        self._config = config
        self._features = features
        self._patience = subject.profile.patience
        self._largest = subject.largest_request(config)
        self._kinship = dice.pick((0.2, 0.6, 0.9)) if config.prefix_cache else 0.1
        self._ever_more_urgent = config.priority and dice.chance(0.5)
        self._urgencies = dice.pick(_URGENCIES) if config.priority else (0,)
        self._preamble: tuple[int, ...] = ()
        """A system prompt, with which most requests begin."""
        self._lopsided = dice.pick((0.0, 0.3, 0.9)) if config.ranks > 1 else 0.0
        self._aborting = dice.pick((0.2, 0.5)) if Feature.ABORT in features else 0.0

    def requests(self, load: Load) -> list[ScriptedRequest]:
        if self._largest < 2:
            return []
        if load is Load.HERD:
            return self._herd()
        dice = self._dice
        count = self._count(load)
        self._kinship = 0.9 if load is Load.ECHO else self._kinship
        pace = dice.pick((0, 1, 1, 2) if load is Load.STREAM else (0, 1, 2, 4, 10))
        pace = dice.pick((0, 0, 1)) if load is Load.WIDE else pace
        pace = dice.pick((0, 1, 1)) if load is Load.LONG else pace
        pace = min(pace, 2) if load in (Load.DUEL, Load.MICE) else pace
        pace = dice.pick((4, 4, self._patience)) if load is Load.PATIENT else pace
        if (
            self._config.prefix_cache
            and load is not Load.ECHO
            and dice.chance(0.4 if load in LARGE else 0.1)
        ):
            blocks = dice.smallish(1, (self._largest - 2) // self._config.block_size)
            self._preamble = private_prompt(499, blocks * self._config.block_size)
        requests: list[ScriptedRequest] = []
        arrives, steady = 0, load in (Load.STREAM, Load.MICE)
        for index, name in enumerate(request_ids(count)):
            requests.append(self.request(name, arrives, requests, self._lengths(load, index)))
            arrives += dice.pick((1, pace, pace)) if steady else dice.between(0, pace)
            if load is Load.ECHO and dice.chance(0.7):
                arrives += self._lifetime(requests[-1].prompt, requests[-1].max_tokens)
        if load in (Load.DUEL, Load.MICE) and dice.chance(0.12):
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
        dice, config = self._dice, self._config
        size = min(config.max_batch_requests, 100)
        names = request_ids(size + size // 2)
        self._preamble = private_prompt(499, config.block_size * dice.between(1, 2))
        requests: list[ScriptedRequest] = []
        for name in names[:size]:
            stays = name == names[size - 1] or dice.chance(1 / size)
            lengths = 1, self._largest if stays else dice.between(1, 2)
            requests.append(self.request(name, 1 if requests else 0, requests, lengths))
        self._preamble, self._kinship = (), 0
        arrives = dice.between(1, 4)
        for name in names[size:]:
            requests.append(
                self.request(name, arrives, requests, (dice.between(1, self._largest), 2))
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
        dice, features = self._dice, self._features
        oversize = Feature.OVERSIZE in features and not lengths and dice.chance(0.35)
        largest = self._largest + (self._excess() if oversize else 0)
        length = min(lengths[0] if lengths else self._length(largest - 1), largest - 1)
        length = largest - 1 if oversize and dice.chance(0.5) else length
        kin = dice.pick(others) if others and dice.chance(self._kinship) else None
        prompt = self.resembling(kin, length) if kin else self._fresh(len(others), length)
        prompt = prompt[: min(length + 1, largest - 1) if lengths else largest - 1]
        if self._preamble and dice.chance(0.9):
            prompt = (self._preamble + prompt[:2])[: max(1, largest - 2)]
        room = largest - len(prompt)
        max_tokens = min(room, lengths[1] if lengths else self._max_tokens(len(prompt), room))
        max_tokens = room if oversize else max_tokens

        namespace = dice.pick(NAMESPACES) if Feature.NAMESPACE in features else None
        stop_token = None
        if Feature.STOP_TOKEN in features and dice.chance(0.5):
            ahead = dice.between(1, min(max_tokens + 1, 8))
            stop_token = shadow.continuation(namespace, prompt, ahead)[-1]
        aborts = None
        if self._aborting and dice.chance(self._aborting):
            draw = dice.between if max_tokens > self._patience else dice.smallish
            aborts = arrives + draw(0, self._lifetime(prompt, max_tokens))
        rank = dice.below(self._config.ranks) if self._config.ranks > 1 else 0
        if rank and dice.chance(self._lopsided):
            rank = kin.rank if kin else 0
        priority = dice.pick(self._urgencies) if Feature.PRIORITY in features else 0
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
        return self._dice.between(low, high)

    def _lengths(self, load: Load, index: int) -> tuple[int, int] | None:
        dice = self._dice
        if load is Load.ECHO:
            max_tokens = dice.pick((1, 2, dice.smallish(1, self._largest // 2)))
            return max(
                1, self._largest - max_tokens - dice.smallish(0, self._largest // 2)
            ), max_tokens
        if load is Load.MICE and index:
            return dice.between(1, self._config.block_size + 1), dice.between(1, 4)
        if load is Load.MICE or (load is Load.DUEL and dice.chance(0.7)):
            slack = dice.pick((0, 0, 1, dice.smallish(0, self._largest - 2)))
            size = max(2, self._largest - slack)
            short = dice.pick((1, dice.smallish(1, size - 1)))
            return dice.pick(((size - short, short), (size - short, short), (short, size - short)))
        if load is Load.PATIENT:
            tight = self._config.num_blocks * self._config.block_size < 2 * self._largest
            marathon = index == 0 or dice.chance(0.7 if tight else 0.15)
            return dice.between(1, 5), self._largest if marathon else dice.between(1, 4)
        if load is Load.STREAM and index < 3:
            return (dice.between(1, 3), self._largest) if dice.chance(0.6) else None
        if load in (Load.STREAM, Load.LONG) and dice.chance(0.9):
            return dice.between(1, 3), dice.between(1, 3)
        return None

    def _excess(self) -> int:
        config = self._config
        ceilings = (config.max_model_len, config.num_blocks * config.block_size)
        beyond = self._dice.pick((self._largest, self._largest, *ceilings)) + self._dice.between(
            1, 3
        )
        return max(1, min(beyond - self._largest, 2 * self._largest))

    def _length(self, most: int) -> int:
        """Between 1 and `most`, often at a block edge, the budget or `most` itself."""
        dice, config = self._dice, self._config
        match dice.below(8):
            case 0 | 1:
                length = dice.smallish(1, most)
            case 2 | 3:
                length = dice.between(1, most)
            case 4 | 5:
                length = dice.near(config.block_size * dice.smallish(1, most // config.block_size))
            case 6:
                length = dice.near(config.max_batch_tokens * dice.between(1, 2))
            case _:
                length = most - dice.between(0, 2)
        return max(1, length) if length <= most else dice.between(1, most)

    def _max_tokens(self, prompt: int, room: int) -> int:
        dice, size = self._dice, self._config.block_size
        match dice.below(4):
            case 0:
                return dice.between(1, 3)
            case 1:
                return dice.between(1, room)
            case 2:
                return max(1, dice.near(size * dice.between(1, 2) - prompt % size))
        return max(1, room - dice.pick((0, 0, 1)))

    def _fresh(self, serial: int, length: int) -> tuple[int, ...]:
        """Mostly private. A repetitive prompt has equal blocks after different prefixes."""
        dice = self._dice
        if not dice.chance(self._kinship / 3):
            return private_prompt(serial, length)
        motif = tuple(dice.pick(shadow.VOCABULARY) for _ in range(dice.between(1, 3)))
        return (motif * length)[:length]

    def resembling(self, kin: ScriptedRequest, length: int) -> tuple[int, ...]:
        dice = self._dice
        stranger = private_prompt(dice.between(500, 507), length)
        match dice.below(8):
            case 0 | 1:
                return kin.prompt
            case 2:  # the next turn of a conversation
                said = shadow.continuation(kin.namespace, kin.prompt, kin.max_tokens)
                said = said[: dice.pick((len(said), dice.between(1, len(said))))]
                return kin.prompt + said + stranger[: dice.between(0, 2)]
            case 3:
                return (kin.prompt + stranger)[:length]
            case 4:
                shared = self._length(len(kin.prompt))
                return kin.prompt[:shared] + stranger[: max(1, length - shared)]
        return self._near_miss(kin.prompt)

    def _near_miss(self, prompt: tuple[int, ...]) -> tuple[int, ...]:
        """A prompt that a careless hash would take for this one, in whole or from some block on."""
        dice, size, tokens = self._dice, self._config.block_size, list(prompt)
        at = dice.smallish(0, len(prompt) - 1)
        edge = at - at % size
        match dice.below(5):
            case 0:
                tokens[at : at + 2] = reversed(tokens[at : at + 2])
            case 1:
                del tokens[edge : edge + size]
            case 2:
                tokens[edge:edge] = tokens[edge : edge + size]
            case _:
                flipped = tokens[at] ^ dice.pick((1, 1 << 8, 1 << dice.between(1, 13)))
                tokens[at] = flipped if flipped in TOKEN_IDS else TOKEN_IDS[at % 9]
        return tuple(tokens) or prompt
