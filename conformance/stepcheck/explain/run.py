"""One engine's run of a scenario, with what a reader must know to weigh it."""

from collections.abc import Iterator

from attrs import frozen

from stepcheck.engines.overrides import Override
from stepcheck.explain.records import Run
from stepcheck.explain.steps import read_run
from stepcheck.explain.story import describe_config
from stepcheck.files.errors import one_line
from stepcheck.run.caveats import broken_but_waived
from stepcheck.run.sandbox import Sandbox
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


def explain_on(override: Override, scenario: Scenario, changes: list[str]) -> Explanation:
    with Sandbox(override.target.engine, show_output=True) as sandbox:
        outcome, events = sandbox.trace(scenario)
    override.check_start(outcome.violation)
    run = read_run(scenario.config, override.target.profile, events, outcome.violation)
    return Explanation(override.label, run, changes, outcome.waived)
