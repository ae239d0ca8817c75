"""The trials as the lines of a Markdown table, which can be printed as they come."""

from collections.abc import Sequence

from benchmarks.shipped.trial import Moment, Trial
from stepcheck_spec.rules.base import count

_STAGES = "reached", "triggered", "detected"
HEADER = (
    "Each stage gives the scenarios and the CPU seconds that it took.\n\n"
    "| Bug | Upstream | Seed | Reached | Triggered | Detected | By |\n"
    "|---|---|---|---|---|---|---|"
)


def line(trial: Trial) -> str:
    stages = [_when(getattr(trial, stage)) for stage in _STAGES]
    verdict = trial.symptom or f"missed in {_when(trial.ended)}"
    if trial.requests is not None:
        verdict += f"; shrunk to {count(trial.requests, 'request')}"
    if trial.unrelated:
        verdict += f"; also without the edits: {', '.join(trial.unrelated)}"
    return f"| {' | '.join([trial.bug, trial.upstream, str(trial.seed), *stages, verdict])} |"


def totals(trials: Sequence[Trial]) -> str:
    counts = [f"{sum(bool(getattr(each, stage)) for each in trials)} {stage}" for stage in _STAGES]
    return f"Of {len(trials)} trials: {', '.join(counts)}."


def _when(moment: Moment | None) -> str:
    return f"{moment.scenarios:,} / {moment.cpu_seconds:.1f} s" if moment else "no"
