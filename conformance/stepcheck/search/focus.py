"""What `--stepcheck-focus` names: the features, rules and options on which to spend a run.

Someone who has just changed the code for drafts wants every scenario to have drafts. Named features
are on in every scenario that is drawn, and named options are away from their plainest value. With
named rules, scenarios are drawn only in the shapes that strain those. Every rule is still judged.
"""

import json
from collections.abc import Mapping, Sequence

from attrs import evolve, frozen

from stepcheck.files.errors import InputError
from stepcheck.scenarios.edits import features_in
from stepcheck.scenarios.shapes import Shape
from stepcheck.search.strains import strains_for
from stepcheck_spec.converters import FrozenDict
from stepcheck_spec.errors import unknown
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Feature, Scalar
from stepcheck_spec.rules.catalogue import applicable, catalogue
from stepcheck_spec.scenario import Scenario


@frozen
class Focus:
    features: frozenset[str] = frozenset()
    rules: frozenset[str] = frozenset()
    options: Mapping[str, tuple[Scalar, ...]] = FrozenDict()
    """Each with the values that it may take."""
    without: frozenset[str] = frozenset()
    one_of: tuple[str, ...] = ()
    """No flag sets these two. The `lanes` and the `survey` do."""

    @classmethod
    def of(cls, words: Sequence[str], profile: Profile) -> "Focus":
        """`pause` is both a feature and a rule, and counts as the feature."""
        features, rules, options = set(), set(), {}
        checked = {rule.id for rule in applicable(profile)}
        for word in words:
            name, _, value = word.partition("=")
            if name in profile.options:
                options[name] = _values(name, value, profile.options[name])
            elif word in profile.features:
                features.add(word)
            elif word in checked:
                rules.add(word)
            elif word in {*Feature, *(rule.id for rule in catalogue(profile))}:
                raise InputError(f"the focus {word} is not declared or promised by the engine")
            else:
                names = [*profile.features, *checked, *profile.options]
                raise InputError(unknown("focus", word, names))
        return cls(frozenset(features), frozenset(rules), options)

    def aim(self, shape: Shape) -> Shape:
        on, options = shape.on | self.features, {**shape.options, **self.options}
        return evolve(shape, on=on, off=(shape.off - self.features) | self.without, options=options)

    def strains(self, profile: Profile) -> dict[str, Sequence[Shape]]:
        """A named rule that has no shapes of its own is searched for in any."""
        strains = strains_for(profile)
        if self.rules:
            strains = {rule: strains.get(rule, [Shape()]) for rule in sorted(self.rules)}
        aimed = {
            rule: [self.aim(shape) for shape in shapes if self._suits(shape)]
            for rule, shapes in strains.items()
        }
        return {rule: shapes for rule, shapes in aimed.items() if shapes}

    def _suits(self, shape: Shape) -> bool:
        return shape.on.isdisjoint(self.without) and not self.lacks_one(shape)

    def lacks_one(self, shape: Shape) -> bool:
        return bool(self.one_of) and shape.on.isdisjoint(self.one_of)

    def covers(self, scenario: Scenario) -> bool:
        """A mutation may have taken it out of focus."""
        wanted, options = self.features - {Feature.OVERSIZE}, scenario.config.options
        return (not wanted or wanted <= features_in(scenario)) and all(
            name in options and options[name] in values for name, values in self.options.items()
        )


def _values(name: str, text: str, declared: tuple[Scalar, ...]) -> tuple[Scalar, ...]:
    if not text:
        return declared[1:] or declared
    spelled = {json.dumps(value).strip('"').lower(): value for value in declared}
    if text.lower() not in spelled:
        raise InputError(unknown(f"value of {name}", text, spelled))
    return (spelled[text.lower()],)
