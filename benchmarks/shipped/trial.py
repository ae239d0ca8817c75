"""One search for one bug, up to the first failure that goes away without the bug's edits."""

from attrs import Factory, define, frozen

from benchmarks.hunt import hunt, shrunk
from benchmarks.shipped import cpu_clock
from benchmarks.shipped.bug import Bug
from benchmarks.shipped.planting import planted
from stepcheck.failures.findings import Finding
from stepcheck.scenarios import scenario_file
from stepcheck_spec.engine import Engine


@frozen
class Moment:
    """The end of a scenario, counted from the start of the search."""

    scenarios: int
    cpu_seconds: float


@define
class Trial:
    bug: str
    upstream: str
    seed: int
    reached: Moment | None = None
    triggered: Moment | None = None
    detected: Moment | None = None
    ended: Moment = Moment(0, 0)
    symptom: str | None = None
    message: str | None = None
    scenario: object = None
    """The one that failed, as its file would have it."""
    requests: int | None = None
    """In that scenario, once it is shrunk."""
    unrelated: dict[str, object] = Factory(dict)
    """A scenario for each symptom that the engine also has without the edits."""


def run(bug: Bug, engine: type[Engine], seed: int, seconds: float, shrink: bool = False) -> Trial:
    """This edits the engine and the clock, so call it in a process of its own."""
    trial = Trial(bug.name, bug.upstream, seed)
    with planted(bug, engine) as (canary, conforms_unedited):
        spent = cpu_clock.install()

        def is_the_bug_s(finding: Finding) -> bool:
            if conforms_unedited(finding.scenario):
                return True
            scenario = scenario_file.to_json(finding.scenario)
            trial.unrelated.setdefault(str(finding.symptom), scenario)
            return False

        def note(scenarios: int) -> None:
            now = trial.ended = Moment(scenarios, round(spent(), 2))
            trial.reached = trial.reached or (now if canary.reached else None)
            trial.triggered = trial.triggered or (now if canary.triggered else None)

        found = hunt(engine, seed=seed, seconds=seconds, wanted=is_the_bug_s, watch=note).finding
        if not found or trial.ended.cpu_seconds > seconds:
            return trial
        if shrink:
            smallest = shrunk(engine, found)
            found = smallest if conforms_unedited(smallest.scenario) else found
            trial.requests = len(found.scenario.requests)
    trial.detected, trial.symptom = trial.ended, str(found.symptom)
    trial.message = found.violation.message
    trial.scenario = scenario_file.to_json(found.scenario)
    return trial
