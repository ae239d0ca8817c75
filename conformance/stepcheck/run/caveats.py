"""What a single run that broke no rule did and did not show."""

from stepcheck.run.runner import Outcome
from stepcheck_spec.profile import Profile
from stepcheck_spec.rules.catalogue import applicable


def unexercised(outcome: Outcome, profile: Profile) -> list[str]:
    ids = [rule.id for rule in applicable(profile)]
    return [id for id in ids if id not in outcome.exercised and id not in profile.waivers]


def caveats(outcome: Outcome, profile: Profile) -> str:
    """Sentences to follow "it conforms"."""
    return broken_but_waived(outcome.waived) + _listed(
        "Not exercised", unexercised(outcome, profile)
    )


def broken_but_waived(rules: frozenset[str]) -> str:
    return _listed("Broken but waived", sorted(rules))


def _listed(label: str, ids: list[str]) -> str:
    return f" {label}: {', '.join(ids)}." if ids else ""
