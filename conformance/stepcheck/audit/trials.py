"""Plays scenarios under a deployment's own limits.

Scenarios are drawn or stored at toy sizes, and then lifted. The switches, the block, the budget and
the seats are the line's. A smaller pool stands for a larger one that other traffic has filled, but
it is never so small that it barely holds the longest request, unless the line asks for that. If the
line gives its pool, that is tried too, and it alone if the seats could never fill it.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from attrs import evolve, frozen

from stepcheck.engines.target import Target
from stepcheck.generators.lifting import counts_tokens, lifted
from stepcheck.generators.scenario import generate
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import features_in, without
from stepcheck.scenarios.shapes import Shape
from stepcheck_spec.fields import switches
from stepcheck_spec.records import Config, Feature
from stepcheck_spec.scenario import Scenario

if TYPE_CHECKING:
    from stepcheck_adapters.vllm.serving.line import Deployment

_NO_MATTER = {Feature.CHUNKED_PREFILL}
"""A stored scenario may have this on only so that its budget can be small."""
_SMALL_SIZES = (2, 3, 4)
_MOST_TOKENS = 600_000
_ODDS_OF_THE_WHOLE_POOL = 0.3


@frozen
class Trials:
    target: Target
    deployment: "Deployment"

    @property
    def features(self) -> set[str]:
        return features_in(self.deployment.config) | self.deployment.features

    def could_have(self, scenario: Scenario) -> bool:
        return features_in(scenario) - _NO_MATTER <= self.features

    def switched_off(self, setting: str) -> "Trials":
        config = without(self.deployment.config, setting)
        options = {name: value for name, value in config.options.items() if name != setting}
        features = self.deployment.features - {setting}
        changed = evolve(self.deployment, config=evolve(config, options=options), features=features)
        return evolve(self, deployment=changed)

    def lifts(self, small: Scenario, tries: int) -> Iterator[Scenario]:
        choices = Choices("audit")
        return filter(None, (self._lift(small, choices) for _ in range(tries)))

    def drawn(self, count: int, seed: int) -> Iterator[Scenario]:
        choices, config = Choices(seed), self.deployment.config
        held = {
            name: getattr(config, name)
            for name in ("overlap", "draft_tokens", "ranks", "prefill_ranks")
        }
        for _ in range(count):
            options = {
                name: choices.pick(_SMALL_SIZES) if counts_tokens(name, value) else value
                for name, value in config.options.items()
            }
            shape = Shape(
                load=choices.pick(loads.SMALL),
                on=self.features & {switch.feature for switch in switches(Config)},
                off=set(Feature) - self.features,
                config={**held, "options": options},
            )
            small = generate(self.target, choices, shape)
            if small.requests and (scenario := self._lift(small, choices)):
                yield scenario

    def _lift(self, small: Scenario, choices: Choices) -> Scenario | None:
        """None if the guess is not one that this line can have."""
        line, deployment = self.deployment.config, self.deployment
        guess = lifted(small, line, choices)
        if not self._could_be_sent(guess):
            return None
        limits = self._with_a_pool(guess.config)
        if deployment.has_a_known_pool and (
            choices.chance(_ODDS_OF_THE_WHOLE_POOL) or not self._could_be_left(limits, guess)
        ):
            limits = line
        config = evolve(line, num_blocks=limits.num_blocks, max_model_len=limits.max_model_len)
        guess = self.target.adapt(
            evolve(guess, config=evolve(config, host_blocks=guess.config.host_blocks)),
            oversize=self.target.has_oversize(small),
        )
        return guess if guess.config.max_batch_tokens == line.max_batch_tokens else None

    def _could_be_sent(self, guess: Scenario) -> bool:
        sizes = [len(each.prompt) + each.max_tokens for each in guess.requests]
        return max(sizes) <= self.deployment.config.max_model_len and sum(sizes) <= _MOST_TOKENS

    def _could_be_left(self, free: Config, guess: Scenario) -> bool:
        """Whether requests in the other seats could hold the rest of the line's pool."""
        line = self.deployment.config
        others = max(0, line.max_batch_requests - len(guess.requests))
        held = line.num_blocks - free.num_blocks
        return 0 <= held <= others * (line.max_model_len // line.block_size)

    def _with_a_pool(self, guess: Config) -> Config:
        """Only with several caches or a connector can a request need more than start-up counts."""
        line = self.deployment.config
        config = evolve(
            line,
            num_blocks=guess.num_blocks,
            max_model_len=min(guess.max_model_len, line.max_model_len),
        )
        is_the_whole_pool = self.deployment.fills_its_pool and not self.deployment.has_a_known_pool
        if is_the_whole_pool or not (line.caches or line.moves_kv):
            return config
        least = self.target.fit(evolve(config, num_blocks=1)).num_blocks if line.caches else 0
        least = max(least, -(-config.max_model_len // line.block_size))
        spare = (len(line.caches) + 1) * (line.overlap + line.draft_tokens + 1)
        return evolve(config, num_blocks=max(config.num_blocks, least + spare))
