"""The baseline: what it excuses, and what it must not."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from stepcheck.failures import baseline
from stepcheck.files.errors import InputError

BRIEF = "--stepcheck-scenarios=100", "--stepcheck-no-corpus"
FOLDER = "conformance/baseline/mine.py-Mine"
HEALTHY = "pass\n"
LEAKS_ON_ABORT = """
def abort(self, request_id):
    self.sequences.pop(request_id, None)
"""


def leaks_when(condition):
    return f"""
    def release(self, sequence):
        request, finished = sequence.request, sequence.request.id not in self.sequences
        if {condition}:
            sequence.blocks = sequence.blocks[1:]
        super().release(sequence)
    """


def accepted(project, body, *flags, reason="a leak"):
    project.engine(body)
    status, output = project.suite(*BRIEF, *flags, f"--stepcheck-accept={reason}")
    assert status == 0, output
    return json.loads((project.root / FOLDER / "baseline.json").read_text())


def test_twenty_runs_with_known_failures_end_alike(project):
    rules = {entry["rule"] for entry in accepted(project, LEAKS_ON_ABORT)["known"]}
    assert "reclaim" in rules
    for run in range(20):
        flags = "--stepcheck-scenarios=40", "--stepcheck-no-corpus", f"--stepcheck-seed={run // 2}"
        status, output = project.run(
            "pytest", "conformance", "--engine=mine.py:Mine", *flags, PYTHONHASHSEED=str(run)
        )
        assert (status, project.with_verdict("known")) == (0, rules), output


def test_a_second_leak_fails_even_where_the_entry_would_cover_it(project):
    first = "finished and len(request.prompt) == 3"
    entries = accepted(project, leaks_when(first))["known"]
    assert [] in [entry["needs"] for entry in entries]
    status, output = project.suite(*BRIEF, "-Werror")
    assert status == 0, output
    project.engine(leaks_when(f"{first} or not finished"))
    assert project.suite(*BRIEF)[0] == 1
    assert "reclaim" in project.with_verdict("fail")


def test_a_removed_entry_leaves_a_regression_test(project):
    accepted(project, leaks_when("request.max_tokens == 3"))
    assert accepted(project, HEALTHY)["known"] == []
    shutil.rmtree(project.root / ".stepcheck")
    kept = project.root / FOLDER / "reclaim-1.json"
    project.engine(leaks_when("request.max_tokens == 3"))
    assert project.suite("--stepcheck-scenarios=1e-9", "--stepcheck-no-corpus")[0] == 1
    found = json.loads((project.root / ".stepcheck/reclaim.json").read_text())
    assert found["requests"] == json.loads(kept.read_text())["requests"]


def test_accepting_twice_changes_no_file(project):
    def files():
        return {path.name: path.read_text() for path in (project.root / FOLDER).iterdir()}

    accepted(project, LEAKS_ON_ABORT)
    before = files()
    accepted(project, LEAKS_ON_ABORT, "-n2", reason="another")
    assert files() == before
    (project.root / FOLDER / "passing.txt").write_text("")
    with pytest.raises(InputError, match=r"passing\.txt is empty"):
        baseline.load(project.root / FOLDER)


def test_checking_less_fails(project):
    accepted(project, HEALTHY)
    project.engine("""
    profile = Profile(features={"stop_token", "oversize"}, waivers={"output": "never mind"})

    def step(self):
        return evolve(super().step(), excluded={})
    """)
    status, output = project.suite(*BRIEF, "--junitxml=junit.xml")
    assert status == 1
    assert project.report()["failed"] == ["output", "exclusion-reason", "baseline"]
    assert "has abort, chunked_prefill, which the profile has dropped" in output
    cases = ElementTree.parse(project.root / "junit.xml").iter("testcase")
    failed = {case.get("name") for case in cases if case.find("failure") is not None}
    assert failed == {"test_output", "test_exclusion_reason", "test_baseline"}


@pytest.mark.parametrize(
    ("shuffle", "deterministic"),
    [
        ("self.free.sort()", True),
        ("import random; random.shuffle(self.free)", False),
        ("self.free.sort(key=lambda block: hash(str(block)))", False),
    ],
)
def test_an_engine_that_is_not_deterministic_is_named(project, shuffle, deterministic):
    project.engine(f"def step(self):\n    {shuffle}\n    return super().step()")
    status, output = project.suite("--stepcheck-scenarios=10", "--stepcheck-accept=none")
    assert status == 0
    assert (project.report()["divergence"] is None) is deterministic
    assert ("not deterministic" in output) is not deterministic


def test_a_users_own_scenarios_are_played_or_said_to_be_skipped(project):
    config = {
        "max_batch_tokens": 64,
        "max_batch_requests": 1,
        "block_size": 8,
        "num_blocks": 8,
        "max_model_len": 64,
    }
    request = {"id": "a", "prompt": [777, 778], "max_tokens": 1}
    scenario = {"format": 1, "config": config, "requests": [request]}
    project.write("conformance/scenarios/mine.json", json.dumps(scenario))
    project.write("conformance/scenarios/reset.json", json.dumps({**scenario, "cache_resets": [0]}))
    project.engine("""
    def submit(self, request):
        assert request.prompt[:2] != (777, 778), "<b>*boom*</b> ``` |"
        super().submit(request)
    """)
    status, output = project.suite("--stepcheck-scenarios=20")
    assert (status, project.with_verdict("fail")) == (1, {"no-crash"})
    assert "Skipped for want of a feature: conformance/scenarios/reset.json" in output
    summary = (project.root / ".stepcheck/summary.md").read_text()
    assert "````text\nno-crash broken" in summary
    assert r"\<b\>\*boom\*\</b\> \`\`\` \| |" in summary


ENTRY = {"rule": "reclaim", "reason": "a leak", "scenario": "a.json", "clause": "held"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        ('{"format": 3}', "format 3 is not known"),
        ('{"format": 1, "knwon": []}', "did you mean 'known'?"),
        ('{"format": 1, "features": ["abrot"]}', "did you mean 'abort'?"),
        ('{"format": 1, "checked": "reclaim"}', "checked: expected a list"),
        ({"needs": ["abortd"]}, "did you mean 'aborted'?"),
        ({"reason": " "}, "needs a reason"),
        ({"scenario": "../a.json"}, "is not beside it"),
    ],
)
def test_a_bad_baseline_is_refused_with_the_cause(tmp_path, content, message):
    if isinstance(content, dict):
        content = json.dumps({"format": 1, "known": [ENTRY | content]})
    (tmp_path / "baseline.json").write_text(content)
    with pytest.raises(InputError) as raised:
        baseline.load(tmp_path)
    assert message in str(raised.value)


def test_a_failure_that_comes_with_an_inherited_feature_says_so(project):
    engine = """
    from attrs import evolve
    from stepcheck_adapters.reference import Reference

    class Mine(Reference):
        profile = evolve(Reference.profile, features=Reference.profile.features - {})

        def resume(self):
            pass
    """
    project.write("mine.py", engine.replace("{}", "{'pause'}"))
    assert project.suite(*BRIEF, "--stepcheck-accept=before the upgrade")[0] == 0
    project.write("mine.py", engine.replace("{}", "set()"))
    status, output = project.suite(*BRIEF)
    assert status == 1
    assert "This failure uses pause, which was not checked when" in output
    assert "--stepcheck-accept=REASON" in output
