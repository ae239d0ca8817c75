"""Built-in scenarios that have broken some engine. They are played before any search."""

from collections.abc import Iterator
from pathlib import Path

from stepcheck import scenario_file
from stepcheck.subject import Subject
from stepcheck_spec.scenario import Scenario

FOLDER = Path(__file__).parent.parent / "corpus"


def corpus(subject: Subject) -> Iterator[Scenario]:
    """Each passes through `fit`, and is skipped if it needs a feature that is not declared."""
    for path in sorted(FOLDER.glob("*.json")):
        scenario = scenario_file.load(path)
        if not subject.lacks(scenario):
            yield subject.adapt(scenario)
