"""What a feature adds to the specification."""

from collections.abc import Callable, Collection, Iterable

from attrs import frozen

from stepcheck_spec.events import Action, Notice
from stepcheck_spec.ledger import Amendment
from stepcheck_spec.records import Config, Request
from stepcheck_spec.rules.base import Rule
from stepcheck_spec.scenario import Scenario

POLICIES = "every policy rule"


@frozen(kw_only=True)
class Meaning:
    """A feature's module in this package has one, under the name `MEANING`.

    It applies to every run, declared or not, since a recording need not list its features and `fit`
    may turn one on. So nothing in it may change a run that leaves the feature's fields alone.
    """

    actions: tuple[type[Action], ...] = ()
    """The calls that it lets the client make."""
    notices: tuple[type[Notice], ...] = ()
    amendment: type[Amendment] | None = None
    """What it changes in the bookkeeping on which the other rules rest."""
    core_rules: tuple[type[Rule], ...] = ()
    policy_rules: tuple[type[Rule], ...] = ()
    amended_rules: tuple[type[Rule], ...] = ()
    """Each has the id of another rule, and clauses to add to it, in the runs where it `applies`."""
    suspends: Callable[[Config], Collection[str]] = lambda config: ()
    """The ids of the rules that do not hold under a config, and perhaps `POLICIES`."""
    fits: Callable[[Config, Request], bool] = lambda config, request: True
    """Whether a request is within the feature's own limits."""
    problems: Callable[[Scenario], Iterable[str]] = lambda scenario: ()
    """What makes no sense in a scenario that a user wrote. Each message names the field."""
