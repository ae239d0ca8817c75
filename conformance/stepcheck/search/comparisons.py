"""Plays a failing scenario on other engines, to learn what caused the failure.

These are the engine with some of its known defects cured, the built-in adapter that it is a
subclass of, and its base revision. None of them ever gives a verdict. Each has a process of its
own, since a cure may patch the engine's modules.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Self

from stepcheck.engines.target import Target
from stepcheck.failures.findings import Finding
from stepcheck.run.runner import Outcome
from stepcheck.run.sandbox import Sandbox
from stepcheck.run.terms import Terms, playing_on
from stepcheck.scenarios.edits import without
from stepcheck_adapters.cures import cured, stock_of
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Known
from stepcheck_spec.rules.catalogue import applicable
from stepcheck_spec.scenario import Scenario


class Comparisons:
    def __init__(self, target: Target, base: Target | None = None) -> None:
        self._target, self._base = target, base
        self._sandboxes: dict[Hashable, Sandbox] = {}
        self._hanging: set[Hashable] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for sandbox in self._sandboxes.values():
            sandbox.close()

    def with_cures(self, entries: Sequence[Known], scenario: Scenario, terms: Terms) -> Outcome:
        key = tuple(known.cure for known in entries)
        try:
            return self._play(key, lambda: cured(self._target.engine, entries), scenario, terms)
        except AdapterError as fault:
            reasons = "; ".join(known.reason for known in entries)
            raise AdapterError(f"the cure of a known defect ({reasons}): {fault}") from fault

    def stock_has(self, known: Known, finding: Finding, terms: Terms) -> bool:
        """Whether the adapter that lists an inherited defect breaks the same rule here."""
        target, rule = self._target, finding.violation.rule
        if (owner := stock_of(target.engine, known)) is target.engine:
            return True
        stock = Target(target.name, owner)
        # It is held to what the subclass promises, and is as patient.
        judged = type(owner.__name__, (owner,), {"profile": target.profile})
        scenario = stock.adapt(without(finding.scenario, *stock.lacks(finding.scenario)))
        runs = playing_on(lambda on: self._play(id(owner), lambda: judged, scenario, on), terms)
        return any(outcome.violation and outcome.violation.rule == rule for _, outcome in runs)

    def base_conforms(self, finding: Finding, terms: Terms) -> bool:
        """False too with no base, or one that cannot take it or is not held to the rule."""
        base, scenario, rule = self._base, finding.scenario, finding.violation.rule
        if base is None or base.objection(scenario):
            return False
        if rule not in {each.id for each in applicable(base.profile)}:
            return False
        outcome = self._play("base", lambda: base.engine, scenario, terms)
        return outcome.violation is None and not outcome.cut and rule not in outcome.waived

    def _play(
        self, key: Hashable, engine: Callable[[], type[Engine]], scenario: Scenario, terms: Terms
    ) -> Outcome:
        if key not in self._sandboxes:
            self._sandboxes[key] = Sandbox(engine())
        outcome = self._sandboxes[key].play(scenario, terms.untimed(), key in self._hanging)
        if outcome.hung:
            self._hanging.add(key)
        return outcome
