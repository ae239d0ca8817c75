"""Which failures the `Known` entries of a profile or a baseline stand for."""

import re
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from stepcheck.engines.target import Target
from stepcheck.failures.baseline import Entry
from stepcheck.failures.findings import Symptom
from stepcheck.files.errors import InputError
from stepcheck.run.real_model import is_mismatch
from stepcheck.scenarios import scenario_file
from stepcheck_adapters.defects import is_built_in
from stepcheck_adapters.origins import Origin
from stepcheck_spec.errors import AdapterError, adapter_fault
from stepcheck_spec.profile import Known
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.scenario import Scenario


def is_in_release(known: Known, origins: Sequence[Origin]) -> bool:
    """Whether the installed engine is among those that an entry names, if it names any."""
    if not known.releases:
        return True
    try:
        releases = Requirement(known.releases)
    except InvalidRequirement as error:
        raise AdapterError(f"the releases of the known {known.rule} failure: {error}") from error
    versions = [
        origin.version
        for origin in origins
        if canonicalize_name(origin.name) == canonicalize_name(releases.name)
    ]
    if not versions:
        raise AdapterError(f"a known failure is for {releases.name}: name that in `tried_on` too")
    try:
        return releases.specifier.contains(Version(versions[0]), prereleases=True)
    except InvalidVersion:  # A working tree. The entry still counts only while its scenario fails.
        return True


def has_symptom(known: Known, violation: Violation) -> bool:
    if is_mismatch(violation):
        return False  # A known failure is one that the shadow shows.
    if isinstance(known, Entry):
        return Symptom.of(violation) == known.symptom
    text = "\n".join((violation.message, violation.place, violation.traceback))
    is_its_rule = known.cure is not None or known.rule == violation.rule
    return is_its_rule and re.search(known.matching, text) is not None


def covers(
    known: Known, scenario: Scenario, violation: Violation, traits: frozenset[str] = frozenset()
) -> bool:
    """For an entry with a cure, this only says that the cure is worth trying."""
    if not has_symptom(known, violation):
        return False
    if isinstance(known, Entry):
        return known.needs <= traits
    try:
        return known.when is None or known.when(scenario)
    except (AdapterError, KeyboardInterrupt):
        raise
    except BaseException as error:
        raise adapter_fault(f"`when` of the known {known.rule} failure", error) from error


def scenario_of(known: Known, target: Target) -> Scenario | None:
    """None for an entry that needs a feature which the engine has dropped since."""
    scenario = scenario_file.load(target.locate(Path(known.scenario)))
    if is_built_in(known) or isinstance(known, Entry):
        return None if target.lacks(scenario) else target.adapt(scenario)
    if objection := target.objection(scenario):
        raise InputError(f"{target.name} cannot take {known.scenario} as it is: {objection}")
    return scenario
