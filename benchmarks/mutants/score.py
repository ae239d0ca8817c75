"""The share of breaching mutants that were caught, and where labels and trials disagree."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import quantiles

from benchmarks.mutants.generate import Mutant
from benchmarks.mutants.labels import HARMLESS, Label
from benchmarks.mutants.trial import SET_UP_FAULT, Trial

_CRASHES = ("no-crash", SET_UP_FAULT)


def fate(trial: Trial, label: Label | None) -> str:
    if trial.rule:
        return "caught"
    return {None: "unlabelled", Label.BREACH: "missed"}.get(label, str(label))


def summary(
    mutants: Sequence[Mutant], trials: Mapping[str, Trial], labels: Mapping[str, Label]
) -> Iterator[str]:
    """An unlabelled survivor counts as missed."""
    columns = ("caught", "missed", "unlabelled", *HARMLESS)
    yield f"{'':18}" + "".join(f"{column:>12}" for column in (*columns, "score"))
    for title, group in {
        "all": mutants,
        "mutmut's operators": [each for each in mutants if each.operators == "mutmut"],
        "added operators": [each for each in mutants if each.operators == "added"],
        "crashes aside": [each for each in mutants if trials[each.name].rule not in _CRASHES],
    }.items():
        fates = Counter(fate(trials[each.name], labels.get(each.name)) for each in group)
        breaching = fates["caught"] + fates["missed"] + fates["unlabelled"]
        score = f"{fates['caught'] / breaching:.1%}" if breaching else "-"
        yield f"{title:18}" + "".join(f"{fates[each]:12}" for each in columns) + f"{score:>12}"
    caught = [trial for each in mutants if (trial := trials[each.name]).rule]
    rules = Counter(trial.rule for trial in caught).most_common()
    yield "Charged to: " + ", ".join(f"{rule} {number}" for rule, number in rules)
    if len(costs := [trial.scenarios for trial in caught]) > 1:
        cuts = quantiles(costs, n=20, method="inclusive")
        yield f"Scenarios to a catch: median {cuts[9]:g}, 95% {cuts[18]:.0f}, most {max(costs)}"


def problem(trial: Trial, label: Label | None) -> str | None:
    """What somebody has to look into."""
    if trial.rule:
        return f"labelled {label}, yet charged to {trial.rule}" if label in HARMLESS else None
    if label is None:
        return f"unlabelled, with {'other' if trial.differs else 'the same'} events"
    if label is Label.EQUIVALENT and trial.differs:
        return "labelled equivalent, yet its events differ"
    return None
