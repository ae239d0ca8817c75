"""Which known defects an engine still has. Only those may excuse anything.

An entry counts if the installed release is one that it names, its own scenario still fails, and its
cure, if it has one, mends that scenario.
"""

from collections.abc import Sequence
from functools import partial

from stepcheck.engines.target import Target
from stepcheck.failures.findings import Finding, Symptom
from stepcheck.failures.known import has_symptom, is_in_release, scenario_of
from stepcheck.run.sandbox import Sandbox
from stepcheck.run.terms import IN_FULL, playing_on
from stepcheck.search.comparisons import Comparisons
from stepcheck.search.reproducer import explained
from stepcheck_adapters.defects import is_built_in
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Known


def for_this_release(target: Target, entries: Sequence[Known]) -> list[Known]:
    origins = target.origins
    return [known for known in entries if is_in_release(known, origins)]


def shown(target: Target, sandbox: Sandbox, known: Known, tries: int = 1) -> Finding | None:
    """How an entry's scenario fails now, with the story, if it does."""
    if (scenario := scenario_of(known, target)) is None:
        return None
    for _ in range(tries):
        sandbox.close()
        for terms, outcome in playing_on(partial(sandbox.play, scenario, shadow_only=True)):
            broken = outcome.violation
            if broken and broken.rule == known.rule and has_symptom(known, broken):
                # A hang has been waited out in full just now.
                told = explained(target, sandbox, scenario, terms.past, short_timeout=outcome.hung)
                finding = told or Finding(scenario, broken, past=terms.past)
                return finding if _is_cured(target, known, finding) else None
    return None


def _is_cured(target: Target, known: Known, finding: Finding) -> bool:
    """A built-in cure may not fit another release or a subclass. The entry then lapses."""
    if known.cure is None:
        return True
    try:
        with Comparisons(target) as comparisons:
            left = comparisons.with_cures([known], finding.scenario, IN_FULL).violation
        if left and Symptom.of(left) == finding.symptom:
            raise AdapterError(
                f"the cure {known.cure.__name__} does not mend {known.scenario}: {left.message}"
            )
    except AdapterError:
        if not is_built_in(known):
            raise
        return False
    return True
