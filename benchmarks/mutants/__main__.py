"""Usage: python -m benchmarks.mutants"""

import json
import resource
import sys
from pathlib import Path

import click
from attrs import asdict

from benchmarks.mutants.generate import mutants
from benchmarks.mutants.labels import HARMLESS, load_labels
from benchmarks.mutants.score import fate, problem, summary
from benchmarks.mutants.trial import Trial, try_mutant

_RESULTS = Path(".stepcheck/mutants.json")
_MEMORY = 2**30


@click.command()
@click.option("--seed", default=0, show_default=True)
@click.option("--short", default=250, show_default=True, help="Scenarios in a first search.")
@click.option("--long", default=3200, show_default=True, help="Scenarios in a last search.")
@click.option("--doubt", is_flag=True, help="Search as hard on those labelled harmless.")
@click.option("--match", default="", help="Only the mutants with this in their name.")
@click.option(
    "--retry",
    type=click.Choice(["all", "survivors", "missed", "none"]),
    default="all",
    show_default=True,
    help=f"For the others, use the last result in {_RESULTS}, if there is one.",
)
def main(seed: int, short: int, long: int, doubt: bool, match: str, retry: str) -> None:
    """Run the suite on each mutant. Exits with 1 if a label is lacking or contradicted."""
    chosen = [mutant for mutant in mutants() if match in mutant.name]
    if not chosen:
        raise click.UsageError(f"no mutant has {match!r} in its name")
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))  # Some allocate for ever.
    labels, trials = load_labels(), _load()
    with click.progressbar(chosen, file=sys.stderr) as progress:
        for mutant in progress:
            is_harmless = labels.get(mutant.name) in HARMLESS and not doubt
            if _is_due(trials.get(mutant.name), is_harmless, retry):
                trials[mutant.name] = try_mutant(mutant, seed, short, None if is_harmless else long)
                _save(trials)
    problems = 0
    for mutant in chosen:
        trial, label = trials[mutant.name], labels.get(mutant.name)
        if remark := problem(trial, label):
            problems += 1
            click.echo(f"{remark}: {mutant.name}")
        elif fate(trial, label) == "missed":
            click.echo(f"missed: {mutant.name}")
    click.echo("\n".join(summary(chosen, trials, labels)))
    sys.exit(1 if problems else 0)


def _is_due(last: Trial | None, is_harmless: bool, retry: str) -> bool:
    if last is None or retry == "all":
        return True
    return not last.rule and (retry == "survivors" or (retry == "missed" and not is_harmless))


def _load() -> dict[str, Trial]:
    saved = json.loads(_RESULTS.read_text()) if _RESULTS.exists() else {}
    trials = saved["trials"] if saved.get("format") == 1 else {}
    return {name: Trial(**trial) for name, trial in trials.items()}


def _save(trials: dict[str, Trial]) -> None:
    _RESULTS.parent.mkdir(exist_ok=True)
    unstructured = {name: asdict(trial) for name, trial in trials.items()}
    draft = _RESULTS.with_suffix(".tmp")
    draft.write_text(json.dumps({"format": 1, "trials": unstructured}, indent=1))
    draft.replace(_RESULTS)


if __name__ == "__main__":
    main()
