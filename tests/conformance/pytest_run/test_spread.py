"""A search over workers that have only their own folders."""

import json

from tests.project import Project

CRASHES_ON_A_RARE_PROMPT = """
def submit(self, request):
    assert request.prompt != (31000, 31001)
    super().submit(request)
"""
RARE = {
    "format": 1,
    "config": {
        "max_batch_tokens": 8,
        "max_batch_requests": 2,
        "block_size": 2,
        "num_blocks": 8,
        "max_model_len": 8,
    },
    "requests": [{"id": "a", "prompt": [31000, 31001], "max_tokens": 1}],
}


def spread(tmp_path, body, *flags, scenario=None):
    home, *machines = (Project(tmp_path / name) for name in ("home", "one", "two"))
    for each in (home, *machines):
        each.engine(body)
    if scenario:
        home.write("conformance/scenarios/rare.json", json.dumps(scenario))
    gateways = [f"--tx=popen//chdir={each.root}" for each in machines]
    suite = "pytest", "--pyargs", "stepcheck", "--engine=mine.py:Mine", "--stepcheck-scenarios=120"
    status, output = home.run(*suite, "--dist=load", *gateways, *flags)
    assert not any((each.root / ".stepcheck" / "report.json").exists() for each in machines)
    return home, status, output


def test_the_parts_add_up_to_one_whole_run(tmp_path):
    home, status, output = spread(tmp_path, "pass", "--stepcheck-no-corpus")
    assert status == 0, output
    together = home.report()
    assert home.suite("--stepcheck-scenarios=120", "--stepcheck-no-corpus")[0] == 0
    assert (together["steps"], together["rules"]) == (
        home.report()["steps"],
        home.report()["rules"],
    )


def test_the_controller_s_scenarios_are_played_and_it_keeps_the_failure(tmp_path):
    home, status, output = spread(tmp_path, CRASHES_ON_A_RARE_PROMPT, scenario=RARE)
    assert (status, home.with_verdict("fail")) == (1, {"no-crash"}), output
    assert (home.root / ".stepcheck/no-crash.json").exists()
    assert list(home.root.glob(".stepcheck/saved/*/no-crash-*.json"))


def test_a_baseline_is_not_written_from_parts(tmp_path):
    _, status, output = spread(tmp_path, "pass", "--stepcheck-accept=so")
    assert (status, "one machine" in output) == (4, True), output
