"""Which failures the `Known` entries of a profile or a baseline stand for."""

import re
from pathlib import Path

from stepcheck.engines.target import Target
from stepcheck.failures.baseline import Entry
from stepcheck.failures.findings import Symptom
from stepcheck.files.errors import InputError
from stepcheck.run.real_model import is_mismatch
from stepcheck.scenarios import scenario_file
from stepcheck_adapters import defects
from stepcheck_spec.errors import AdapterError, adapter_fault
from stepcheck_spec.profile import Known
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.scenario import Scenario


def is_built_in(known: Known) -> bool:
    return Path(known.scenario).parent == defects.FOLDER


def has_symptom(known: Known, violation: Violation) -> bool:
    if is_mismatch(violation):
        return False  # A known failure is one that the shadow shows.
    if isinstance(known, Entry):
        return Symptom.of(violation) == known.symptom
    text = "\n".join((violation.message, violation.place, violation.traceback))
    return known.rule == violation.rule and re.search(known.matching, text) is not None


def covers(
    known: Known, scenario: Scenario, violation: Violation, traits: frozenset[str] = frozenset()
) -> bool:
    if not has_symptom(known, violation):
        return False
    if isinstance(known, Entry):
        return known.needs <= traits
    try:
        return known.when is None or known.when(scenario)
    except AdapterError:
        raise
    except Exception as error:
        raise adapter_fault(f"`when` of the known {known.rule} failure", error) from error


def scenario_of(known: Known, target: Target) -> Scenario | None:
    """None for an entry that needs a feature which the engine has dropped since."""
    scenario = scenario_file.load(target.locate(Path(known.scenario)))
    if is_built_in(known) or isinstance(known, Entry):
        return None if target.lacks(scenario) else target.adapt(scenario)
    if objection := target.objection(scenario):
        raise InputError(f"{target.name} cannot take {known.scenario} as it is: {objection}")
    return scenario
