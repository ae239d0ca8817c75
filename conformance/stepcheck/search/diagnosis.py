"""Two answers to "is it real?": which settings decide a failure, and whether it needs toy sizes."""

import time
from collections.abc import Callable, Iterator

from attrs import frozen

from stepcheck.engines.target import Target
from stepcheck.explain.story import describe_config
from stepcheck.generators.lifting import REAL_BLOCK, REAL_BUDGET, is_realistic, lifted, realistic
from stepcheck.run.terms import Terms
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import features_in, with_config, without
from stepcheck_spec.records import Feature
from stepcheck_spec.scenario import Scenario

Fails = Callable[[Scenario], bool]
"""Whether a scenario fails in the same way."""

LIFTS, LIFT_SECONDS = 300, 10
"""The guesses for one failure."""
BRIEFLY = Terms(steps=5000)
_MOST_TOKENS = 200_000
_MOST_PROMPTS_TOLD = 4


@frozen
class Diagnosis:
    deciding: tuple[str, ...]
    """Features and options."""
    lifted: Scenario | None
    tries: int

    def __str__(self) -> str:
        deciding = "No setting cures it when switched off."
        if self.deciding:
            names = ", ".join(self.deciding)
            deciding = f"Deciding settings, each of which cures it when switched off: {names}."
        if self.lifted is None:
            return (
                f"{deciding}\nIt did not survive {self.tries} tries at realistic sizes (blocks of "
                f"{REAL_BLOCK} or more, and a budget of {REAL_BUDGET:,} or more)."
            )
        lengths = [f"{len(each.prompt):,}" for each in self.lifted.requests]
        prompts = ", ".join(
            lengths[:_MOST_PROMPTS_TOLD] + ["..."] * (len(lengths) > _MOST_PROMPTS_TOLD)
        )
        config = describe_config(self.lifted.config)
        return (
            f"{deciding}\nIt survives at realistic sizes, with prompts of {prompts or 0}: {config}"
        )


def diagnose(target: Target, scenario: Scenario, fails: Fails) -> Diagnosis:
    deciding = tuple(deciding_settings(target, scenario, fails))
    if is_realistic(scenario.config):
        return Diagnosis(deciding, scenario, 0)
    choices, deadline = Choices("lift"), time.time() + LIFT_SECONDS
    oversize, tries = target.has_oversize(scenario), 0
    while tries < LIFTS and time.time() < deadline:
        tries += 1
        guess = lifted(scenario, realistic(scenario.config, choices), choices)
        if sum(len(each.prompt) for each in guess.requests) <= _MOST_TOKENS:
            guess = target.adapt(guess, oversize)
            if is_realistic(guess.config) and fails(guess):
                return Diagnosis(deciding, guess, tries)
    return Diagnosis(deciding, None, tries)


def deciding_settings(target: Target, scenario: Scenario, fails: Fails) -> Iterator[str]:
    """One that the engine's `fit` switches on again is none."""
    oversize, used = target.has_oversize(scenario), features_in(scenario)
    for feature in (each for each in Feature if each in used):
        other = target.adapt(without(scenario, feature), oversize)
        if feature not in features_in(other) and not fails(other):
            yield str(feature)
    for name in scenario.config.options:
        rest = {key: value for key, value in scenario.config.options.items() if key != name}
        other = target.adapt(with_config(scenario, options=rest), oversize)
        if name not in other.config.options and not fails(other):
            yield name
