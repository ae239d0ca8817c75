"""Finds the known defect that excuses a failure in a user's own test.

As in the suite, a known defect excuses only while its own scenario still fails. The suite replays
them all before it starts. A test replays one only when it would excuse something, and only once.
The replay is in a sandbox, since that scenario may hang the engine or end its process.
"""

import sys
from functools import cache

from stepcheck.engines.target import Target
from stepcheck.failures.findings import Finding
from stepcheck.failures.known import covers, has_symptom, scenario_of
from stepcheck.run.sandbox import Sandbox
from stepcheck_spec.profile import Known


def excuse_for(target: Target, finding: Finding) -> Known | None:
    for known in target.profile.known:
        if covers(known, finding.scenario, finding.violation) and _still_fails(target, known):
            return known
    return None


@cache
def _still_fails(target: Target, known: Known) -> bool:
    scenario = scenario_of(known, target)
    if scenario is None:
        return False
    # Nobody could answer a `breakpoint()` in the sandbox, which inherits this hook.
    hook, sys.breakpointhook = sys.breakpointhook, lambda *args, **kwargs: None
    try:
        with Sandbox(target.engine) as sandbox:
            violation = sandbox.trace(scenario)[0].violation
    finally:
        sys.breakpointhook = hook
    return violation is not None and has_symptom(known, violation)
