"""What can be wrong with a profile. Each is an error, since it would silently check less."""

import re
import sys
from collections.abc import Iterator

from stepcheck.scenarios.differences import RANGED
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import unknown
from stepcheck_spec.profile import Known, Profile
from stepcheck_spec.records import Feature, Scalar
from stepcheck_spec.rules.catalogue import CORE, POLICY, RULES
from stepcheck_spec.rules.own import own_rules

MAX_PATIENCE = 10_000


def misplaced_profile(engine: type[Engine]) -> str | None:
    """A `Profile` under another name leaves the class with the one that it inherits."""
    if not isinstance(engine.profile, Profile):
        return f"it is {engine.profile!r}, which is no Profile"
    for base in engine.__mro__:
        if "profile" in vars(base):
            break
        for name, value in vars(base).items():
            if isinstance(value, Profile):
                return f"{base.__name__} has a Profile called {name!r}; it must be called 'profile'"
    module = sys.modules.get(engine.__module__)
    if engine.profile is Engine.profile and isinstance(getattr(module, "profile", None), Profile):
        return f"it stands outside the class {engine.__name__}"
    return None


def profile_problems(profile: Profile) -> Iterator[str]:
    own = [rule.id for rule in own_rules(profile)]
    for what, names, choices in (
        ("feature", profile.features, list(Feature)),
        ("policy rule", profile.promises, [rule.id for rule in POLICY]),
        ("core rule", profile.waivers, [rule.id for rule in CORE] + own),
        ("rule", [known.rule for known in profile.known], [*RULES, *own]),
    ):
        yield from (unknown(what, name, choices) for name in sorted(names) if name not in choices)
    for rule, reason in profile.waivers.items():
        if not (isinstance(reason, str) and reason.strip()):
            yield f"the waiver of {rule} needs a reason"
    for option, values in profile.options.items():
        if not values or not all(isinstance(value, Scalar) for value in values):
            yield f"the option {option!r} needs one or more values, each a JSON scalar"
    for name in profile.defaults:
        if name not in RANGED and not name.startswith("options."):
            yield unknown(
                "default", name, [*RANGED, *(f"options.{key}" for key in profile.options)]
            )
    if profile.patience < 1 or profile.timeout <= 0:
        yield "patience and timeout must be above 0"
    if profile.patience > MAX_PATIENCE:
        yield f"patience is at most {MAX_PATIENCE:,} steps, or no search could outlast it"
    for known in profile.known:
        yield from (f"the known {known.rule} failure {problem}" for problem in _problems(known))


def _problems(known: Known) -> Iterator[str]:
    try:
        matches_anything = re.search(known.matching, "") is not None
    except re.error as error:
        yield f"has a `matching` that is no regular expression: {error}"
        return
    if known.cure is None and known.when is None and matches_anything:
        yield (
            f"({known.reason}) would excuse every other bug under its rule. "
            "Give it a `cure`, or narrow it with `when` or `matching`"
        )
    if not isinstance(known.cure, type | None):
        yield f"has the cure {known.cure!r}, which is no class"
