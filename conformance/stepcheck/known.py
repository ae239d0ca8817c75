"""Which failures a profile's `Known` entries stand for."""

import re
from pathlib import Path

from stepcheck import scenario_file
from stepcheck.errors import InputError
from stepcheck.naming import adapter_fault
from stepcheck.real_model import is_mismatch
from stepcheck.subject import Subject
from stepcheck_adapters import defects
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Known
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.scenario import Scenario


def is_built_in(known: Known) -> bool:
    return Path(known.scenario).parent == defects.FOLDER


def has_symptom(known: Known, violation: Violation) -> bool:
    text = "\n".join((violation.message, violation.place, violation.traceback))
    return (
        known.rule == violation.rule
        and not is_mismatch(violation)  # A known failure is one that the shadow shows.
        and re.search(known.matching, text) is not None
    )


def covers(known: Known, scenario: Scenario, violation: Violation) -> bool:
    try:
        return has_symptom(known, violation) and (known.when is None or known.when(scenario))
    except AdapterError:
        raise
    except Exception as error:
        raise adapter_fault(f"`when` of the known {known.rule} failure", error) from error


def scenario_of(known: Known, subject: Subject) -> Scenario | None:
    """None for a built-in entry that needs a feature which this subclass has dropped."""
    scenario = scenario_file.load(subject.locate(Path(known.scenario)))
    if is_built_in(known):
        return None if subject.lacks(scenario) else subject.adapt(scenario)
    if objection := subject.objection(scenario):
        raise InputError(f"{subject.name} cannot take {known.scenario} as it is: {objection}")
    return scenario
