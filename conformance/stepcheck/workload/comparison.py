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
from stepcheck.workload.figures import Line
from stepcheck.workload.gate import Gate
from stepcheck.workload.simulation import Setup, Simulation
from stepcheck_spec.plain import fields_of

FORMAT = 1
_WHOLE_RATIOS = 99.5
"""From here on, a ratio has its three digits before the point."""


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

    @property
    def command(self) -> str | None:
        """What plays the violation again, once that has been cut down."""
        if not (self.finding and self.scenario):
            return None
        engine, python = self.override.target.name, self.override.python
        return printable(replay_command(self.scenario, engine, python, self.finding))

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
        yield f"Cut down, it is this:\n{self.finding.story}"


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


@frozen
class Comparison:
    """A column for each engine and, after each but the first, one for its ratio to the first."""

    headings: list[str]
    rows: dict[str, list[str]]
    """For each figure that any engine has."""
    note: str


def comparison(trials: Sequence[Trial]) -> Comparison:
    runs = (trial.simulation.figures for trial in trials)
    first, *others = [{line.label: line for line in each.lines()} if each else {} for each in runs]
    labels = dict.fromkeys(label for column in (first, *others) for label in column)
    rows = {}
    for label in sorted(labels, key=lambda label: label.startswith("wait per request")):
        cells = [_text(base := first.get(label))]
        for column in others:
            cells += [_text(column.get(label)), _ratio(column.get(label), base)]
        rows[printable(label)] = cells
    name, *names = (trial.override.label for trial in trials)
    headings = [name, *(heading for each in names for heading in (each, "ratio"))]
    note = printable(f"A ratio is the figure to its left, divided by that of {name}.")
    return Comparison(headings, rows, note if others else "")


def _text(line: Line | None) -> str:
    return line.text if line else ""


def _ratio(line: Line | None, base: Line | None) -> str:
    if not (line and base and base.value) or line.value is None:
        return ""
    ratio = line.value / base.value
    return f"{ratio:,.0f}" if ratio >= _WHOLE_RATIOS else f"{ratio:#.3g}"
