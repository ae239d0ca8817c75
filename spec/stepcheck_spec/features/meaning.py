"""What a feature adds to the specification."""

from attrs import frozen

from stepcheck_spec.events import Action
from stepcheck_spec.ledger import Amendment
from stepcheck_spec.rules.base import Rule


@frozen(kw_only=True)
class Meaning:
    """A feature's module in this package has one, under the name `MEANING`.

    It applies to every run, declared or not, since a recording need not list its features and `fit`
    may turn one on. So nothing in it may change a run that leaves the feature's fields alone.
    """

    actions: tuple[type[Action], ...] = ()
    """The calls that it lets the client make."""
    amendment: type[Amendment] | None = None
    """What it changes in the bookkeeping on which the other rules rest."""
    core_rules: tuple[type[Rule], ...] = ()
    policy_rules: tuple[type[Rule], ...] = ()
