"""Scenarios played before any search: built-in ones, the user's, and those that runs kept."""

from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice
from pathlib import Path

from attrs import Factory, frozen

from stepcheck.engines.target import Target
from stepcheck.failures.baseline import Baseline
from stepcheck.files import json_file
from stepcheck.scenarios import scenario_file
from stepcheck.search.settings import Settings
from stepcheck_adapters import defects
from stepcheck_spec.rules.catalogue import applicable
from stepcheck_spec.scenario import Scenario

FOLDER = Path(__file__).with_name("regressions")
_MOST_KEPT = 2000


@frozen
class Stored:
    scenarios: list[Scenario] = Factory(list)
    passing: list[Scenario] = Factory(list)
    """Those that conformed when the baseline was written. No known failure excuses them."""
    skipped: list[str] = Factory(list)


def stored_for(target: Target, settings: Settings, baseline: Baseline | None) -> Stored:
    """A bad file is an error now, before any time is spent on a search."""
    files = baseline.scenario_files() if baseline else []
    if settings.corpus:
        files += sorted(settings.own_corpus.rglob("*.json"))
    own = {path: scenario_file.load(path) for path in files}
    scenarios = [*own.values()]
    if settings.accept is not None:  # What the last run found, perhaps with another seed.
        rules = applicable(target.profile)
        found = (
            path for rule in rules for path in sorted(settings.folder.glob(f"{rule.id}.*json"))
        )
        scenarios += map(scenario_file.load, found)
    return Stored(
        [*adapted(target, scenarios), *(built_in(target) if settings.corpus else ())],
        [*adapted(target, baseline.passing if baseline else ())],
        [str(path) for path, scenario in own.items() if target.lacks(scenario)],
    )


def built_in_files() -> list[Path]:
    """Each has broken a real engine, or a faulty one made for the purpose."""
    return [path for folder in (defects.FOLDER, FOLDER) for path in sorted(folder.glob("*.json"))]


def built_in(target: Target) -> Iterator[Scenario]:
    return adapted(target, map(scenario_file.load, built_in_files()))


def kept(target: Target, path: Path) -> Iterator[Scenario]:
    return adapted(target, scenario_file.load_lines(path))


def keep(path: Path, scenarios: Iterable[Scenario]) -> None:
    """As many as fit a file that can be read again."""
    first = list(islice(scenarios, _MOST_KEPT))
    ends = accumulate(len(scenario_file.dumps(each)) for each in first)
    scenario_file.save_lines(path, first[: bisect(list(ends), json_file.MAX_BYTES)])


def adapted(target: Target, scenarios: Iterable[Scenario]) -> Iterator[Scenario]:
    """Each passes through `fit`, and is skipped if it needs a feature that is not declared."""
    return (target.adapt(scenario) for scenario in scenarios if not target.lacks(scenario))
