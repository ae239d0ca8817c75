"""All that a run found out, before it is judged."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from attrs import evolve, field, frozen

from stepcheck.failures.baseline import Baseline
from stepcheck.failures.findings import Finding
from stepcheck.search.determinism import Divergence
from stepcheck.search.totals import Totals
from stepcheck_spec.profile import Known, Profile
from stepcheck_spec.rules.own import ProjectProfile


def _without_code(profile: Profile) -> Profile:
    if isinstance(profile, ProjectProfile):
        profile = evolve(profile, rules=tuple(evolve(rule, kind=None) for rule in profile.rules))
    return evolve(profile, known=())


def _without_predicates(
    known: Iterable[tuple[Known, Finding | None]],
) -> list[tuple[Known, Finding | None]]:
    return [(evolve(entry, when=None), finding) for entry, finding in known]


@frozen
class Results:
    """It pickles, so that it can travel between xdist workers."""

    engine: str
    profile: Profile = field(converter=_without_code)
    totals: Totals
    known: list[tuple[Known, Finding | None]] = field(converter=_without_predicates)
    """Those of the profile and of the baseline, each with what its scenario gave."""
    baseline: Baseline | None
    divergence: Divergence | None
    skipped: list[str]
    """The user's scenario files that need a feature which the engine does not declare."""


def scenario_name(rule: str, index: int) -> str:
    """The file, in the report's folder, for one of a rule's failures."""
    return f"{rule}.{index + 1}.json" if index else f"{rule}.json"


def replay_command(
    scenario: Path, engine: str, python: str | None, model: bool = False, verb: str = "replay"
) -> str:
    flags = (["--python", python] if python else []) + ["--model"] * model
    return shlex.join(["stepcheck", verb, str(scenario), "--engine", engine, *flags])
