"""The mutation benchmark: what it generates, how it judges, and that its labels are current."""

import pytest

from benchmarks.mutants.generate import mutants, mutants_of
from benchmarks.mutants.labels import Label, load_labels
from benchmarks.mutants.score import problem, summary
from benchmarks.mutants.trial import Trial, try_mutant

SOURCE = '''
Pair: TypeAlias = int | None

def fits(size: int | None) -> Literal[1]:
    """Is 1 + 1 within it?"""
    return size < 2
'''


@pytest.fixture(scope="module")
def by_name():
    return {mutant.name: mutant for mutant in mutants()}


@pytest.mark.parametrize(
    "source", [SOURCE, "import os\n" + SOURCE.replace("size < 2", "(\nsize<2)")]
)
def test_only_code_that_runs_is_mutated_and_names_outlive_the_layout(source):
    assert [mutant.name for mutant in mutants_of("toy", source)] == [
        "toy:fits: return size [-<-]{+<=+} 2",
        "toy:fits: return size < [-2-]{+3+}",
    ]


def test_every_label_names_a_mutant(by_name):
    assert load_labels().keys() - by_name.keys() == set()


@pytest.mark.parametrize(
    ("name", "rule", "differs"),
    [
        (
            "plan:Plan._add_row: [-self.budget -= len(tokens) + len(drafts)-]{+pass+}",
            "token-budget",
            True,
        ),
        ("plan:Plan.admit: [-break-]{+pass+}", "no-crash", True),
        ("plan:Plan.admit: [-break-]{+return+}", None, False),
        ("state:RequestState.accept: [-self.drafts = sampled.drafts-]{+pass+}", None, True),
    ],
    ids=["breach", "endless loop", "equivalent", "legal"],
)
def test_a_trial_tells_the_kinds_apart(by_name, name, rule, differs):
    trial = try_mutant(by_name[name], seed=0, short=60)
    assert (trial.rule, trial.differs) == (rule, differs)


def test_an_unlabelled_survivor_counts_against_the_score():
    caught, survivor = mutants_of("toy", SOURCE)
    trials = {caught.name: Trial("output", 1), survivor.name: Trial(None, 9)}
    for labels, score in (({}, "50.0%"), ({survivor.name: Label.LEGAL}, "100.0%")):
        _, everything, *_ = summary([caught, survivor], trials, labels)
        assert everything.split()[-1] == score


def test_a_label_that_the_trial_contradicts_is_a_problem():
    assert problem(Trial("output", 1), Label.LEGAL)
    assert problem(Trial(None, 9, differs=True), Label.EQUIVALENT)
    assert problem(Trial(None, 9, differs=False), None)
    assert not problem(Trial(None, 9, differs=True), Label.LEGAL)
