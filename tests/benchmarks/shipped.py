"""The test of the witnesses, for each engine's environment to run on its own bugs."""

from functools import cache

import pytest

from benchmarks.shipped import catalogue, witnesses


def each_bug_of(package):
    """A sealed bug goes by a number, so that no test report names it."""
    cases = []
    for part in catalogue.PARTS:
        for number, bug in enumerate(catalogue.bugs(part)):
            if bug.host.package == package:
                reason = f"needs {package} {bug.host.release}: see scripts/engine-env"
                absent = pytest.mark.skipif(not bug.host.is_installed(), reason=reason)
                id = f"sealed-{number}" if part == catalogue.SEALED else bug.name
                cases.append(pytest.param(part, number, id=id, marks=absent))
    return pytest.mark.parametrize(("part", "number"), cases)


def flaws(part, number):
    bug = catalogue.bugs(part)[number]
    return _flaws_by_name(bug.host)[bug.name]


@cache
def _flaws_by_name(host):
    """All at once, since the cures take longer to apply than a witness to play."""
    bugs = [bug for part in catalogue.PARTS for bug in catalogue.bugs(part) if bug.host == host]
    return dict(zip((bug.name for bug in bugs), witnesses.flaws_of(host, bugs), strict=True))
