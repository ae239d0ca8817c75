"""Every feature's `Support`, gathered from the modules that are named after the features."""

from collections.abc import Iterable
from importlib import import_module

from stepcheck.scenarios.hooks import Support
from stepcheck_spec.events import Action, Notice
from stepcheck_spec.records import Batch, Config, Feature, Request, Row, Step
from stepcheck_spec.scenario import Scenario

SUPPORT: dict[Feature, Support] = {
    feature: import_module(f"{__package__}.{feature}").SUPPORT for feature in Feature
}
SPECIALISED = frozenset(feature for feature, support in SUPPORT.items() if support.specialised)


def mended(scenario: Scenario, oversize: bool) -> Scenario:
    for support in SUPPORT.values():
        scenario = support.mend(scenario, oversize)
    return scenario


def describe_batch(batch: Batch) -> list[str]:
    return _said(each.describe_batch(batch) for each in SUPPORT.values())


def describe_notice(notice: Notice) -> list[str]:
    return _said(each.describe_notice(notice) for each in SUPPORT.values())


def describe_request(request: Request, config: Config) -> list[str]:
    return _said(each.describe_request(request, config) for each in SUPPORT.values())


def describe_row(row: Row) -> list[str]:
    return _said(each.describe_row(row) for each in SUPPORT.values())


def describe_action(action: Action) -> str:
    return "; ".join(_said(each.describe_action(action) for each in SUPPORT.values()))


def describe_step(step: Step, config: Config) -> list[str]:
    return _said(each.describe_step(step, config) for each in SUPPORT.values())


def _said(texts: Iterable[str | None]) -> list[str]:
    """Features that share a field say the same of it, which is said once."""
    return [text for text in dict.fromkeys(texts) if text]
