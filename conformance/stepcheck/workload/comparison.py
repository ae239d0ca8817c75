"""One engine's column of a comparison: what it was given, and how that went."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from attrs import asdict, frozen

from stepcheck.engines.overrides import Override
from stepcheck.explain import story
from stepcheck.failures.findings import Finding
from stepcheck.files.errors import one_line, printable
from stepcheck.run.caveats import caveats, unexercised
from stepcheck.search.results import replay_command
from stepcheck.workload.gate import Gate
from stepcheck.workload.simulation import Setup, Simulation
from stepcheck_spec.plain import fields_of

FORMAT = 1


@frozen
class Trial:
    override: Override
    setup: Setup
    changes: list[str]
    """What the engine's `fit` made of the limits."""
    simulation: Simulation
    finding: Finding | None = None
    """The violation, cut down."""
    scenario: Path | None = None
    gate: Gate | None = None
    regressions: Sequence[str] = ()

    @property
    def verdict(self) -> str:
        if self.simulation.outcome.violation:
            return "fail"
        if not self.simulation.figures:
            return "unfinished"
        return "worse" if self.regressions else "pass"

    def preface(self) -> Iterator[str]:
        label = self.override.label
        yield printable(f"{label}: {story.describe_config(self.setup.config)}")
        if self.changes:
            yield printable(f"Changed to fit {label}: {'; '.join(self.changes)}.")

    def conclusion(self) -> Iterator[str]:
        label, outcome = printable(self.override.label), self.simulation.outcome
        told = caveats(outcome, self.override.target.profile)
        if broken := outcome.violation:
            yield f"{label}: {_brief(story.tell(broken, self.setup.config, ()))}"
            yield from self._reproducer()
        elif not self.simulation.figures:
            yield f"{label} stopped at step {outcome.steps}, before the workload's end.{told}"
        else:
            yield f"{label} conforms.{told}"
        if self.gate and self.simulation.figures:
            yield from map(one_line, self.gate.differences(self.simulation.figures))
            worse = "is worse with these settings" if self.gate.settings else "has got worse"
            yield from (f"{label} {worse}: {each}." for each in self.regressions)

    def to_json(self) -> dict[str, Any]:
        outcome, figures = self.simulation.outcome, self.simulation.figures
        broken = outcome.violation
        return {
            "format": FORMAT,
            "engine": self.override.label,
            "verdict": self.verdict,
            **(asdict(figures) if figures else self._as_far_as_it_came()),
            "violation": broken and {key: getattr(broken, key) for key in _OF_A_VIOLATION},
            "scenario": self.scenario and str(self.scenario),
            "regressions": list(self.regressions),
            "gate": self.gate and self.gate.to_json(),
            "waived": sorted(outcome.waived),
            "not_exercised": unexercised(outcome, self.override.target.profile),
            "workload": self.setup.workload.to_json(),
            "config": fields_of(self.setup.config),
            "cost": asdict(self.setup.cost),
            "concurrency": self.setup.concurrency,
        }

    def _as_far_as_it_came(self) -> dict[str, Any]:
        sent, steps = len(self.simulation.submitted_at), self.simulation.outcome.steps
        return {"requests": sent, "output_tokens": None, "steps": steps}

    def _reproducer(self) -> Iterator[str]:
        if not (self.finding and self.scenario):
            yield "No small part of the workload shows it. --record keeps the whole run."
            return
        override = self.override
        command = replay_command(self.scenario, override.target.name, override.python, self.finding)
        yield f"Cut down, it is this:\n{self.finding.story}"
        yield printable(f"Run it again:  {command}")


_OF_A_VIOLATION = "rule", "clause", "step", "message"


def _brief(told: str) -> str:
    """A message may list a whole batch, and the config has been shown."""
    lines = told.splitlines()[:-1]
    return "\n".join(
        line if len(line) <= 400 else f"{line[:260]} ... {line[-120:]}" for line in lines
    )


def describe_workload(setup: Setup) -> list[str]:
    sentences = [f"{setup.workload.describe()}.", *setup.workload.reading.sentences()]
    return list(map(one_line, sentences))


def describe_cost(setup: Setup) -> str:
    return f"* Modelled, not measured: {setup.cost.describe()}"


def comparison(trials: Sequence[Trial]) -> dict[str, list[str]]:
    """For each figure that any engine has, a cell for each engine."""
    columns = [dict(each.lines()) if (each := one.simulation.figures) else {} for one in trials]
    labels = dict.fromkeys(label for column in columns for label in column)
    ordered = sorted(labels, key=lambda label: label.startswith("wait per request"))
    return {printable(label): [column.get(label, "") for column in columns] for label in ordered}
