"""Steers fresh scenarios towards three features or options that have seldom been on together.

A rare bug tends to need three things at once. Drawn independently, the likely features meet all the
time and the unlikely ones hardly ever. So the search counts the triples that it has played, and now
and then insists on one of the rarest.
"""

from collections import Counter
from collections.abc import Collection
from itertools import combinations

from attrs import evolve

from stepcheck.features.catalogue import SUPPORT
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import features_in
from stepcheck.scenarios.shapes import Shape
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Feature
from stepcheck_spec.scenario import Scenario

_TOGETHER = 3
_TRIPLES_COMPARED = 4
_ODDS_OF_AN_OPTION = 0.3
"""For each of the three. An engine has more options than features, and they matter less."""


class Triples:
    def __init__(self, profile: Profile, without: Collection[str]) -> None:
        usual = [each for each, support in SUPPORT.items() if support.odds(density=1) > 0]
        # A scenario shows the others in its fields.
        allowed = profile.features - {Feature.OVERSIZE, *without}
        self._features = [each for each in usual if each in allowed]
        self._options = {name: values for name, values in profile.options.items() if values[1:]}
        self._played: Counter[tuple[str, ...]] = Counter()

    def count(self, scenario: Scenario) -> None:
        options, plain = scenario.config.options, self._options
        changed = [name for name in plain if options.get(name, plain[name][0]) != plain[name][0]]
        self._played.update(combinations(sorted({*features_in(scenario), *changed}), _TOGETHER))

    def with_a_rare_one(self, shape: Shape, choices: Choices) -> Shape:
        if len(self._features) < _TOGETHER:
            return shape
        triples = (self._draw(choices) for _ in range(_TRIPLES_COMPARED))
        rarest = min(triples, key=self._played.__getitem__)
        self._played[rarest] += 1  # Or one that `fit` never lets through would always win.
        options = {name: self._options[name][1:] for name in rarest if name in self._options}
        return evolve(shape, on=shape.on | (set(rarest) - set(options)), options=options)

    def _draw(self, choices: Choices) -> tuple[str, ...]:
        names: set[str] = set()
        while len(names) < _TOGETHER:
            is_option = self._options and choices.chance(_ODDS_OF_AN_OPTION)
            names.add(choices.pick(list(self._options) if is_option else self._features))
        return tuple(sorted(names))
