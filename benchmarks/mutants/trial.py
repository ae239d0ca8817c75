"""Puts one mutant under the suite, and compares a survivor's events with the original's."""

from functools import cache
from itertools import count, islice

from attrs import frozen

from benchmarks.hunt import hunt
from benchmarks.mutants.generate import Mutant
from stepcheck.engines.target import Target
from stepcheck.generators.scenario import generate
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios.choices import Choices
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.events import Event
from stepcheck_spec.scenario import Scenario

SET_UP_FAULT = "set-up fault"
_COMPARED = 200
_SMALL = 200
"""The most tokens, over all its requests, of a scenario in the comparison."""


@frozen
class Trial:
    rule: str | None
    """The rule that it was charged to, or None if it survived."""
    scenarios: int
    differs: bool = True
    """Whether it was seen to behave unlike the original."""


def try_mutant(mutant: Mutant, seed: int, short: int, long: int | None = None) -> Trial:
    """A short search on its main host. With `long`, one on each other, then a long one."""
    main, *others = mutant.hosts
    searches = [(main, short)]
    if long:
        searches += [*((host, short) for host in others), (main, long)]
    played = 0
    for host, scenarios in searches:
        try:
            result = hunt(_load(mutant, host), seed=seed, scenarios=scenarios)
        except AdapterError:
            return Trial(SET_UP_FAULT, played)
        played += result.scenarios
        if result.finding:
            return Trial(result.finding.violation.rule, played)
    return Trial(None, played, differs(mutant.engine(main), main))


def _load(mutant: Mutant, host: type[Engine]) -> type[Engine]:
    try:
        return mutant.engine(host)
    except Exception as error:
        raise AdapterError(f"{mutant.name} cannot be imported") from error


def differs(engine: type[Engine], base: type[Engine]) -> bool:
    recordings = _recordings(Target(base.__name__, base))
    with Sandbox(engine) as sandbox:
        return any(sandbox.trace(scenario)[1] != events for scenario, events in recordings)


@cache
def _recordings(target: Target) -> list[tuple[Scenario, list[Event]]]:
    drawn = (generate(target, Choices(f"compare {index}")) for index in count())
    with Sandbox(target.engine) as sandbox:
        small = islice(filter(_is_small, drawn), _COMPARED)
        return [(scenario, sandbox.trace(scenario)[1]) for scenario in small]


def _is_small(scenario: Scenario) -> bool:
    return sum(len(each.prompt) + each.max_tokens for each in scenario.requests) <= _SMALL
