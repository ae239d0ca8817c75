"""What a single run that broke no rule did and did not show."""

from stepcheck.runner import Outcome
from stepcheck_spec.profile import Profile
from stepcheck_spec.rules import applicable


def unexercised(outcome: Outcome, profile: Profile) -> list[str]:
    ids = [rule.id for rule in applicable(profile)]
    return [id for id in ids if id not in outcome.exercised and id not in profile.waivers]


def caveats(outcome: Outcome, profile: Profile) -> str:
    """Sentences to follow "it conforms"."""
    lists = {"Broken but waived": sorted(outcome.waived)}
    lists["Not exercised"] = unexercised(outcome, profile)
    return "".join(f" {label}: {', '.join(ids)}." for label, ids in lists.items() if ids)
