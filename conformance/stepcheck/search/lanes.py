"""Two guided searches side by side: one without the specialised features, and one that insists.

Several caches, media and KV transfer bring more rare situations than all else together, so a single
search would spend four fifths of its time on them. But most deployments have none of them, and the
coincidences that a plain bug needs are rarer and dearer to reach with them on. So each kind of
scenario has a search of its own, and the two take turns by the work that they have done.
"""

from collections.abc import Iterator
from itertools import chain, zip_longest

from attrs import evolve

from stepcheck.features.catalogue import SPECIALISED, SUPPORT
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import features_in
from stepcheck.search.focus import Focus
from stepcheck.search.guided import STEPS_TO_START, GuidedSearch
from stepcheck.search.job import Job
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Feature
from stepcheck_spec.scenario import Scenario


class Lanes:
    def __init__(self, job: Job, choices: Choices, focus: Focus) -> None:
        self._totals = job.totals
        self._specialised = _specialised(job.target.profile) if focus == Focus() else ()
        foci = [focus]
        if self._specialised:
            foci = [
                evolve(focus, without=frozenset(self._specialised)),
                evolve(focus, one_of=self._specialised),
            ]
        self._lanes = [GuidedSearch(job, choices, each) for each in foci]
        self._work = dict.fromkeys(self._lanes, 0)

    def explore(self) -> None:
        lane, before = min(self._lanes, key=self._work.__getitem__), self._work_so_far()
        lane.explore()
        self._work[lane] += self._work_so_far() - before

    def play(self, scenario: Scenario) -> None:
        is_plain = features_in(scenario).isdisjoint(self._specialised)
        self._lanes[0 if is_plain else -1].play(scenario)

    def corpus(self) -> Iterator[Scenario]:
        """What a later search should start from, the rarest of each lane first."""
        in_turn = chain.from_iterable(zip_longest(*(lane.corpus() for lane in self._lanes)))
        return (scenario for scenario in in_turn if scenario)

    def _work_so_far(self) -> int:
        return self._totals.steps + STEPS_TO_START * self._totals.scenarios


def _specialised(profile: Profile) -> tuple[Feature, ...]:
    """None, for an engine that is there to be checked with one of them."""
    declared = [each for each in Feature if each in profile.features]
    if any(SUPPORT[each].is_the_point_of(profile) for each in declared):
        return ()
    return tuple(each for each in declared if each in SPECIALISED)
