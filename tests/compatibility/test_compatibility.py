"""What a release has promised. The samples are never edited: a new format gets a new folder."""

import json
import re
import shutil
from pathlib import Path

import pytest

from scripts.surface import PINNED, current_surface
from stepcheck.recording.reading import Recording
from stepcheck.run.runner import play
from stepcheck.scenarios import scenario_file
from stepcheck.scenarios.model import answer
from stepcheck_adapters.reference import PhasedReference, Reference
from stepcheck_spec.checker import Checker
from stepcheck_spec.events import Ran, Submitted
from tests.command import stepcheck
from tests.project import CHECKOUT, Project

SAMPLES = Path(__file__).with_name("format-1")


def test_the_public_surface_is_the_pinned_one():
    advice = "run scripts/surface.py; a line that goes or changes needs its entry in CHANGELOG.md"
    assert current_surface() == PINNED.read_text(), advice


def user_docs():
    """The pages for those who change stepcheck itself show private names, and promise none."""
    pages = [CHECKOUT / "README.md", CHECKOUT / "spec/SPEC.md", *CHECKOUT.glob("docs/**/*.md")]
    for_contributors = "architecture.md", "add-a-feature.md", "shipped-bugs.md"
    return "\n".join(page.read_text() for page in pages if page.name not in for_contributors)


def test_nothing_is_pinned_that_the_user_docs_never_show():
    shown = set(re.findall(r"[\w-]+", user_docs()))
    # What stands before a bracket, and the optional parameters. The others are passed by position.
    words = re.findall(r"[\w-]+", re.sub(r"\(.*", "", current_surface()))
    words += re.findall(r"(\w+)=\.\.\.", current_surface())
    assert set(words) - shown == set()


def test_every_name_that_the_user_docs_import_is_pinned():
    pinned = {line.partition("(")[0] for line in current_surface().splitlines()}
    imports = re.findall(r"from (stepcheck[\w.]*) import (\([^)]*|[\w, *]+)", user_docs())
    imported = {
        f"{module}.{name}"
        for module, names in imports
        for name in re.findall(r"[\w*]+", re.sub(r" as \w+", "", names))
    }
    assert imported - pinned == set(), "add them to SHOWN in scripts/surface.py"


def keys(value, path=""):
    if isinstance(value, dict):
        return {each for key in value for each in keys(value[key], f"{path}.{key}")} | {path}
    return {path}


def test_a_scenario_still_means_the_same_tokens():
    """The recording was made from it, so it pins both the numbered prompts and the model."""
    scenario, path = scenario_file.load(SAMPLES / "scenario.json"), SAMPLES / "recording.jsonl"
    assert play(PhasedReference, scenario).violation is None
    submitted = []
    with path.open("rb") as file:
        recording = Recording(path, file)
        header = recording.header
        checker = Checker(header.config, header.largest_request, header.profile)
        for event in recording:
            if isinstance(event, Ran):
                assert answer(event.batch, checker.ledger) == event.results
            elif isinstance(event, Submitted) and not event.last:
                submitted.append(event.request)
            checker.feed(event)
    assert (header.config, submitted) == (scenario.config, [r.plain() for r in scenario.requests])


def test_a_recording_is_read_to_its_end():
    assert "conforms: 6 requests" in stepcheck("check", SAMPLES / "recording.jsonl").output


@pytest.mark.parametrize("name", ["caches", "media", "pause", "offload", "disaggregation"])
def test_files_with_the_keys_of_later_features_open_whole(name):
    path = SAMPLES.with_name("later-keys") / f"{name}.json"
    scenario = scenario_file.load(path)
    assert json.loads(scenario_file.dumps(scenario)) == json.loads(path.read_text())
    assert play(Reference, scenario).violation is None
    checked = stepcheck("check", path.with_suffix(".jsonl"))
    assert (checked.exit_code, "conforms" in checked.output) == (0, True), checked.output


@pytest.fixture
def project(tmp_path):
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    return Project(tmp_path)


def run_against(project, baseline):
    project.engine("def abort(self, request_id): self.sequences.pop(request_id, None)")
    flags = f"--stepcheck-baseline={baseline}", "--stepcheck-no-corpus"
    status, output = project.suite(*flags, "--stepcheck-scenarios=20")
    assert status == 0, output
    return project.with_verdict("known")


def test_a_baseline_of_format_2_still_holds(project):
    shutil.copytree(SAMPLES.with_name("baseline-2"), project.root / "stored")
    assert "reclaim" in run_against(project, "stored")


def test_a_baseline_still_holds_and_a_report_keeps_its_keys(project):
    assert "reclaim" in run_against(project, "conformance/baseline/leaky")
    stored = json.loads((SAMPLES / "report.json").read_text())
    assert keys(stored | {"exhausted": None}) <= keys(project.report())


def test_a_workloads_baseline_still_holds_and_its_json_keeps_its_keys(project, monkeypatch):
    monkeypatch.chdir(project.root)
    result = stepcheck("simulate", "workload.csv", "--engine", "reference", "--gate", "--json")
    assert result.exit_code == 0, result.output
    stored = json.loads((SAMPLES / "simulation.json").read_text())
    assert keys(stored) <= keys(json.loads(result.stdout))


def test_a_workloads_baseline_of_format_3_still_holds(monkeypatch):
    """It pins the fingerprints of prefix ids and conversations, and the model of overlap."""
    monkeypatch.chdir(SAMPLES.with_name("workload-baseline-3"))
    flags = "--engine=reference", "--overlap=1", "--gate", "--baseline=baseline.json"
    result = stepcheck("simulate", "workload.jsonl", *flags)
    assert result.exit_code == 0, result.output
