"""One variant's run of a scenario, with what a reader must know to weigh it."""

from collections.abc import Iterator

from attrs import frozen

from stepcheck.caveats import broken_but_waived
from stepcheck.errors import one_line
from stepcheck.sandbox import Sandbox
from stepcheck.story import describe_config
from stepcheck.variant import Variant
from stepcheck.view.model import Run
from stepcheck.view.reading import read_run
from stepcheck_spec.scenario import Scenario

_MOST_CHANGES = 12


@frozen
class Explanation:
    label: str
    run: Run
    changes: list[str]
    """How the scenario was changed so that the engine could take it."""
    waived: frozenset[str]

    def preface(self) -> Iterator[str]:
        yield one_line(f"{self.label}: {describe_config(self.run.config)}")
        if self.changes:
            more = len(self.changes) - _MOST_CHANGES
            shown = self.changes[:_MOST_CHANGES] + [f"and {more} more"] * (more > 0)
            yield one_line(f"Changed to fit {self.label}: {'; '.join(shown)}.")

    @property
    def verdict(self) -> str:
        if broken := self.run.violation:
            where = f"{self.label} breaks {broken.rule} at step {broken.step}"
            return one_line(f"{where}: {broken.message}")
        fitted = ", on the changed scenario" if self.changes else ""
        return one_line(f"{self.label} conforms{fitted}.{broken_but_waived(self.waived)}")


def explain_on(variant: Variant, scenario: Scenario, changes: list[str]) -> Explanation:
    with Sandbox(variant.subject.engine, show_output=True) as sandbox:
        outcome, events = sandbox.trace(scenario)
    variant.check_start(outcome.violation)
    run = read_run(scenario.config, variant.subject.profile, events, outcome.violation)
    return Explanation(variant.label, run, changes, outcome.waived)
