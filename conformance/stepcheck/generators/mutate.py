"""Small changes to a scenario, aimed at the moment in which its run was fragile."""

from collections.abc import Callable, Sequence
from typing import Any

from attrs import evolve

from stepcheck.engines.target import CONFIG_SWITCHES, Target
from stepcheck.generators.requests import NAMESPACES, Author, renamed
from stepcheck.run.coverage import Moment
from stepcheck.scenarios import model
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.prompts import private_prompt
from stepcheck_spec.profile import Feature
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_LIMITS = ("num_blocks", "num_blocks", "max_batch_tokens", "max_batch_requests", "max_model_len")
_CROWD = 6


def mutate(target: Target, choices: Choices, scenario: Scenario, moment: Moment) -> Scenario:
    mutant = _Mutant(target, choices, scenario, moment)
    if len(scenario.requests) > _CROWD and choices.chance(0.8):
        mutant.crop()
    moves = [move for move, needs in _MOVES if needs is None or target.has(needs)]
    for _ in range(choices.pick((1, 1, 2, 2, 3, 4))):
        choices.pick(moves)(mutant)
    return mutant.scenario()


def reshape(target: Target, choices: Choices, scenario: Scenario) -> Scenario:
    """Other lengths, times and limits, with no request or feature added."""
    mutant = _Mutant(target, choices, scenario, (0, choices.pick(scenario.requests).id, 0, 0))
    moves = (_Mutant.resize, _Mutant.resize, _Mutant.move_limit, _Mutant.retime, _Mutant.tighten)
    for _ in range(choices.between(1, 4)):
        choices.pick(moves)(mutant)
    return mutant.scenario()


def probe(target: Target, choices: Choices, scenario: Scenario, moment: Moment) -> Scenario:
    """The same run up to the moment, and then only a read of what the moment left in the cache."""
    mutant = _Mutant(target, choices, scenario, moment)
    mutant.calm()
    mutant.read_back()
    return mutant.scenario()


def ambush(target: Target, choices: Choices, scenario: Scenario, moment: Moment) -> Scenario:
    """Under limits that have split a prompt, make the pool run out between its chunks."""
    mutant = _Mutant(target, choices, scenario, moment)
    mutant.ambush()
    return mutant.scenario()


class _Mutant:
    """A scenario being edited. The request of the fragile moment is `requests[focus]`."""

    def __init__(
        self, target: Target, choices: Choices, scenario: Scenario, moment: Moment
    ) -> None:
        self.target = target
        self.choices = choices
        self.config = scenario.config
        self.requests = list(scenario.requests)
        self.resets = set(scenario.cache_resets)
        self.oversize = Feature.OVERSIZE in target.features_of(scenario)
        self.step, name, self.tokens, self.blocks = moment
        self.focus = next((at for at, each in enumerate(self.requests) if each.id == name), 0)

    def scenario(self) -> Scenario:
        requests = renamed(self.requests)
        if not self.config.priority:
            requests = [evolve(each, priority=0) if each.priority else each for each in requests]
        scenario = Scenario(self.config, requests, sorted(self.resets))
        return self.target.adapt(scenario, self.oversize)

    def crop(self) -> None:
        """Keep the focus, and a few of the requests that arrived just before the moment."""
        focus = self.requests[self.focus]
        near = [each for each in self.requests if each is not focus and each.arrives <= self.step]
        near = [each for each in near if each.rank == focus.rank] or near
        kept = {focus.id, *(each.id for each in near[-self.choices.between(1, _CROWD) :])}
        requests = [each for each in self.requests if each.id in kept]
        self.focus = requests.index(focus)
        start = min(each.arrives for each in requests)
        self.requests = [_arriving(each, each.arrives - start) for each in requests]
        self.resets = {step - start for step in self.resets if start <= step <= self.step}
        self.step -= start

    def abort(self) -> None:
        at = self._someone()
        self._edit(at, aborts=max(self.requests[at].arrives, self._about_now()))

    def reset(self) -> None:
        self.resets = {self._about_now() + self.choices.pick((0, 0, self.choices.below(8)))}

    def stop(self) -> None:
        at = self._someone()
        request = self.requests[at]
        count = self.choices.between(1, min(request.max_tokens, 16))
        self._edit(at, stop_token=model.continuation(request.namespace, request.prompt, count)[-1])

    def newcomer(self) -> None:
        """A request arrives at the moment, or soon after, to find what it left behind."""
        choices, focus = self.choices, self.requests[self.focus]
        features = {Feature.PRIORITY} & self.target.profile.features
        author = Author(self.target, choices, self.config, features)
        arrives = self._about_now() + choices.pick((0, 0, choices.below(10), -choices.below(4)))
        if self.target.largest_request(self.config) < 2:
            return
        request = author.request("", max(0, arrives), self.requests)
        if choices.chance(0.7):
            request = evolve(request, rank=focus.rank, namespace=focus.namespace)
        if self.config.prefix_cache and choices.chance(0.6):
            request = evolve(request, prompt=author.resembling(focus, len(request.prompt)))
        self.requests.append(request)

    def calm(self) -> None:
        """Clear the stage after the moment, so that nothing overwrites what it left behind."""
        focus = self.requests[self.focus]
        requests = [each for each in self.requests if each.arrives <= self.step or each is focus]
        self.focus = requests.index(focus)
        self.requests, self.resets = requests, {step for step in self.resets if step <= self.step}
        for at, request in enumerate(requests):
            if at == self.focus or (request.aborts is not None and request.aborts <= self.step):
                continue
            if self.target.has(Feature.ABORT):
                self._edit(at, aborts=self.step + 1)
            else:
                self._edit(at, max_tokens=min(request.max_tokens, self.step + 1 - request.arrives))

    def read_back(self) -> None:
        """A request arrives after the moment, with all the tokens that the focus could have."""
        focus = self.requests[self.focus]
        said = model.continuation(focus.namespace, focus.prompt, focus.max_tokens + 1)
        prompt = (focus.prompt + said)[: max(1, self.target.largest_request(self.config) - 1)]
        arrives = self.step + self.choices.between(1, 2)
        if self.target.has(Feature.CACHE_RESET) and self.choices.chance(0.25):
            self.resets.add(arrives)
            arrives += 1
        self.requests.append(
            evolve(focus, prompt=prompt, max_tokens=1, arrives=arrives, aborts=None)
        )

    def ambush(self) -> None:
        """A prompt of several chunks fills the pool alone, while urgent little ones come and go."""
        choices, size = self.choices, self.choices.pick((self.config.block_size, 1, 2))
        chunk = min(self.tokens, self.config.max_batch_tokens, 8)
        length = choices.between(3, 5) * max(2, choices.smallish(2, chunk)) + choices.below(3)
        self._configure(
            block_size=size,
            num_blocks=-(-(length + 1) // size) + choices.pick((0, 0, 1)),
            max_model_len=length + 1,
            max_batch_requests=max(3, self.config.max_batch_requests),
            prefix_cache=choices.chance(0.9),
            priority=choices.chance(0.9),
            ranks=1,
        )
        self.requests = [ScriptedRequest("", private_prompt(0, length), 1, priority=1)]
        self.resets, arrives = set(), 0
        for serial in range(1, choices.between(2, 5)):
            arrives += choices.between(1, 2)
            prompt = private_prompt(serial, choices.between(1, size))
            self.requests.append(
                ScriptedRequest("", prompt, choices.between(2, 4), arrives=arrives)
            )

    def drop(self) -> None:
        at = self.choices.below(len(self.requests))
        if at != self.focus:
            del self.requests[at]
            self.focus -= at < self.focus

    def resize(self) -> None:
        at = self._someone()
        request, change = self.requests[at], self._nudge()
        if self.choices.chance(0.5):
            self._edit(at, max_tokens=max(1, request.max_tokens + change))
        else:
            longer = request.prompt + private_prompt(600 + at, max(0, change))
            self._edit(at, prompt=longer[: max(1, len(request.prompt) + change)])

    def fill(self) -> None:
        """Let a request run on to the largest size that fits."""
        at = self._someone()
        room = self.target.largest_request(self.config) - len(self.requests[at].prompt)
        self._edit(at, max_tokens=max(1, min(room, 64)), aborts=None, stop_token=None)

    def retime(self) -> None:
        at = self.choices.below(len(self.requests))
        request = self.requests[at]
        self.requests[at] = _arriving(request, max(0, request.arrives + self._nudge()))

    def reprioritise(self) -> None:
        self._configure(priority=True)
        self._edit(self._someone(), priority=self.choices.between(-1, 2))

    def move_namespace(self) -> None:
        self._edit(self._someone(), namespace=self.choices.pick(NAMESPACES))

    def move_rank(self) -> None:
        if self.config.ranks == 1 or self.choices.chance(0.3):
            self._configure(ranks=self.choices.between(1, 4))
        self._edit(self._someone(), rank=self.choices.below(self.config.ranks))

    def move_limit(self) -> None:
        name = self.choices.pick((*_LIMITS, "block_size"))
        self._configure(**{name: max(1, getattr(self.config, name) + self._nudge())})

    def squeeze_pool(self) -> None:
        """Make the pool run out at about the moment, and let the requests fill it."""
        self._configure(num_blocks=max(1, self.blocks + self.choices.between(-1, 2)))

    def squeeze_budget(self) -> None:
        self._configure(max_batch_tokens=max(1, self.choices.near(self.tokens)))

    def squeeze_length(self) -> None:
        """Make the focus's first row, with its drafts, end about at `max_model_len`."""
        length = len(self.requests[self.focus].prompt) + self.config.draft_tokens
        self._configure(max_model_len=max(2, self.choices.near(length)))

    def tighten(self) -> None:
        """Make the longest request, or one that is just longer, the most that fits."""
        longest = max(len(each.prompt) + each.max_tokens for each in self.requests)
        longest = max(2, self.choices.near(longest))
        blocks = -(-longest // self.config.block_size) + self.choices.pick((0, 0, 1, 2))
        self._configure(
            max_model_len=longest, num_blocks=self.choices.pick((blocks, self.config.num_blocks))
        )

    def switch(self) -> None:
        feature = self.choices.pick(list(CONFIG_SWITCHES))
        name, off = CONFIG_SWITCHES[feature]
        if feature is not Feature.DATA_PARALLEL:
            self._configure(
                **{name: self.choices.chance(0.8) if off is False else self.choices.between(0, 3)}
            )

    def choose_option(self) -> None:
        if options := self.target.profile.options:
            name = self.choices.pick(list(options))
            self._configure(options={**self.config.options, name: self.choices.pick(options[name])})

    def _configure(self, **changes: Any) -> None:
        self.config = self.target.fit(evolve(self.config, **changes))

    def _edit(self, at: int, **changes: Any) -> None:
        self.requests[at] = evolve(self.requests[at], **changes)

    def _someone(self) -> int:
        return self.focus if self.choices.chance(0.5) else self.choices.below(len(self.requests))

    def _about_now(self) -> int:
        return max(0, self.step + self.choices.pick((0, 1, 1, 2, -1)))

    def _nudge(self) -> int:
        return self.choices.pick((1, -1)) * self.choices.pick((1, 1, 2, self.config.block_size))


def _arriving(request: ScriptedRequest, step: int) -> ScriptedRequest:
    aborts = None if request.aborts is None else request.aborts + step - request.arrives
    return evolve(request, arrives=step, aborts=aborts)


_MOVES: Sequence[tuple[Callable[[_Mutant], None], Feature | None]] = (
    *[(_Mutant.newcomer, None)] * 4,
    *[(_Mutant.resize, None)] * 3,
    *[(_Mutant.move_limit, None)] * 3,
    *[(_Mutant.squeeze_pool, None)] * 3,
    (_Mutant.squeeze_budget, None),
    (_Mutant.squeeze_length, Feature.DRAFTS),
    (_Mutant.calm, None),
    *[(_Mutant.switch, None)] * 2,
    *[(_Mutant.abort, Feature.ABORT)] * 2,
    (_Mutant.drop, None),
    (_Mutant.fill, None),
    (_Mutant.retime, None),
    (_Mutant.tighten, None),
    (_Mutant.choose_option, None),
    (_Mutant.reset, Feature.CACHE_RESET),
    (_Mutant.stop, Feature.STOP_TOKEN),
    (_Mutant.reprioritise, Feature.PRIORITY),
    (_Mutant.move_namespace, Feature.NAMESPACE),
    (_Mutant.move_rank, Feature.DATA_PARALLEL),
)
