"""The features and options that a baseline's entry needs, in order to excuse a failure.

An entry that needs too little hides other bugs. One that needs too much lets the next seed fail on
the very bug that was accepted. What all the failures of a symptom had in common is a fair guess if
there were many. A few share features by chance, so such a symptom is taken for a rarer face of the
bug behind any other that needs less.
"""

from stepcheck.failures.findings import Findings, Symptom
from stepcheck.failures.traits import HAPPENINGS
from stepcheck.search.totals import Totals

_ENOUGH_FAILURES = 10


def needs_of(symptom: Symptom, totals: Totals) -> frozenset[str]:
    own = _in_common(symptom, totals.findings)
    if totals.met[symptom] >= _ENOUGH_FAILURES:
        return own
    others = (_in_common(other, totals.findings) for other in totals.findings)
    return own.intersection(*(other for other in others if other < own))


def _in_common(symptom: Symptom, findings: Findings) -> frozenset[str]:
    """What happened in those runs is left out: sooner or later a seed finds another way there."""
    return (findings.common_traits[symptom] & findings[symptom].traits).difference(HAPPENINGS)
