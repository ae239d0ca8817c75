"""Scenarios played before any search: built-in ones, the user's, and those that runs kept."""

from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice
from pathlib import Path

from attrs import Factory, frozen

from stepcheck.engines.target import Target
from stepcheck.failures.baseline import Baseline, digest
from stepcheck.failures.saved import SavedFailures
from stepcheck.files import json_file
from stepcheck.scenarios import scenario_file
from stepcheck.search.settings import Settings
from stepcheck_adapters import defects
from stepcheck_spec.scenario import Scenario

FOLDER = Path(__file__).with_name("regressions")
_MOST_KEPT = 2000


@frozen
class Stored:
    """The scenarios that a run owes the user. They are played in full, whatever its time."""

    files: dict[Path, Scenario] = Factory(dict)
    """The user's own, and those in the baseline's folder."""
    saved: dict[Path, Scenario] = Factory(dict)
    """The failures of earlier runs."""
    passing: list[Scenario] = Factory(list)
    """Those that conformed when the baseline was written."""
    skipped: list[str] = Factory(list)


def stored_for(
    target: Target, settings: Settings, baseline: Baseline | None, saved: SavedFailures
) -> Stored:
    """A bad file is an error now, before any time is spent on a search."""
    paths = baseline.scenario_files() if baseline else []
    if settings.corpus:
        paths += sorted(settings.own_corpus.rglob("*.json"))
    files = {path: scenario_file.load(path) for path in paths}

    def playable(scenarios: dict[Path, Scenario]) -> dict[Path, Scenario]:
        return {path: each for path in scenarios for each in adapted(target, [scenarios[path]])}

    return Stored(
        playable(files),
        playable(saved.load()),
        list(adapted(target, baseline.passing if baseline else ())),
        [str(path) for path, scenario in files.items() if target.lacks(scenario)],
    )


def name_of(path: Path, settings: Settings) -> str:
    """What a baseline calls a scenario file, wherever pytest is started."""
    is_own = path.is_relative_to(settings.own_corpus)
    return path.relative_to(settings.home).as_posix() if is_own else path.name


def protected(
    stored: Stored, baseline: Baseline | None, settings: Settings, named: Iterable[Scenario]
) -> dict[str, str]:
    """By digest, why nothing excuses a scenario. Those of the known defects are `named`."""
    reasons: dict[str, str] = {}
    if baseline:
        digests = [*baseline.digests, *map(digest, stored.passing)]
        reasons |= dict.fromkeys(digests, f"{baseline.folder} records this scenario as conforming")
    for path, scenario in stored.files.items():
        if not baseline or name_of(path, settings) not in baseline.by_name:
            reasons[digest(scenario)] = (
                f"{path} is a test of your own. If it is meant to fail, accept it by name: "
                "run the suite again with --stepcheck-accept=REASON"
            )
    exempt = set(map(digest, named))
    return {each: why for each, why in reasons.items() if each not in exempt}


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
