"""All that a run found out, before it is judged."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from attrs import evolve, field, frozen

from stepcheck.failures.baseline import Baseline, Entry
from stepcheck.failures.findings import Finding
from stepcheck.run.real_model import is_mismatch
from stepcheck.search.determinism import Divergence
from stepcheck.search.totals import Totals
from stepcheck_adapters.origins import Origin
from stepcheck_spec.profile import Known, Profile
from stepcheck_spec.rules.own import ProjectProfile


@frozen
class Listing:
    """A known defect without its code, and how its scenario fails now, if it does."""

    rule: str
    reason: str
    scenario: str
    has_cure: bool
    in_baseline: bool
    finding: Finding | None

    @classmethod
    def of(cls, known: Known, finding: Finding | None) -> "Listing":
        has_cure, in_baseline = known.cure is not None, isinstance(known, Entry)
        return cls(known.rule, known.reason, str(known.scenario), has_cure, in_baseline, finding)


def _without_code(profile: Profile) -> Profile:
    if isinstance(profile, ProjectProfile):
        profile = evolve(profile, rules=tuple(evolve(rule, kind=None) for rule in profile.rules))
    return evolve(profile, known=())


@frozen
class Results:
    """It pickles, so that it can travel between xdist workers."""

    engine: str
    profile: Profile = field(converter=_without_code)
    totals: Totals
    origins: Sequence[Origin] = ()
    known: Sequence[Listing] = ()
    """Those of the profile and of the baseline."""
    baseline: Baseline | None = None
    narrowed: Sequence[str] = ()
    """What the adapter's `fit` now changes in the scenarios that the baseline records."""
    base: Sequence[Origin] | None = None
    """The code of the base revision, if the engine was compared with one."""
    divergence: Divergence | None = None
    skipped: Sequence[str] = ()
    """The user's scenario files that need a feature which the engine does not declare."""


def replay_command(
    scenario: Path, engine: str, python: str | None, finding: Finding, verb: str = "replay"
) -> str:
    """Another verb is used only if the failure needs no flag that `replay` alone has."""
    own = ["--model"] * is_mismatch(finding.violation) + ["--play-on"] * bool(finding.past)
    flags = ["--engine", engine, *(["--python", python] if python else ()), *own]
    return shlex.join(["stepcheck", "replay" if own else verb, str(scenario), *flags])
