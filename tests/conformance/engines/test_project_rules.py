"""A project's own rules are judged, shrunk, replayed and accepted like the suite's."""

import json
import re
import shlex
import sys

import pytest

from examples.minimal_engine import MinimalEngine
from stepcheck import AdapterError, Config, Rule, Scenario
from stepcheck.engines.project_rules import held_to, listed_rules
from stepcheck.run.runner import play
from stepcheck_adapters.reference import Reference
from stepcheck_spec.rules.own import Listed
from stepcheck_spec.scenario import ScriptedRequest
from tests.project import CHECKOUT

BRIEF = "--stepcheck-scenarios=60", "--stepcheck-no-corpus"
MANUAL = dict(
    re.findall(
        r"```\w+\n# (\S+)\n(.*?)```", (CHECKOUT / "docs/tutorial/start.md").read_text(), re.S
    )
)
SERVED = "exec:" + shlex.join([sys.executable, "-m", "stepcheck", "serve", "--engine=mine.py:Mine"])
ALIGNED = """
def schedule(self):
    rows, excluded = super().schedule()
    size = self.config.block_size
    for index, row in enumerate(rows):
        end = row.start + len(row.tokens)
        if end < len(self.sequences[row.request_id].request.prompt) and len(row.tokens) >= size:
            rows[index] = evolve(row, tokens=row.tokens[: len(row.tokens) - end % size])
    return rows, {}
"""


def with_the_manuals_rule(project, engine="pass"):
    project.engine(engine)
    for name, text in MANUAL.items():
        project.write(name, text)


def with_rules(project, **bodies):
    classes = (f"class {name}(Rule):\n    {body}\n" for name, body in bodies.items())
    project.write("rules.py", "from stepcheck import Rule\n" + "".join(classes))
    targets = [f"rules.py:{name}" for name in bodies]
    project.write("pyproject.toml", f"tool.stepcheck.rules = {targets}")


@pytest.mark.parametrize(("engine", "flags"), [("mine.py:Mine", ["-n2"]), (SERVED, [])])
def test_a_broken_rule_fails_its_own_test_with_a_small_scenario(project, engine, flags):
    with_the_manuals_rule(project)
    status, output = project.suite(*BRIEF, *flags, engine=engine)
    assert (status, project.with_verdict("fail")) == (1, {"aligned-chunks"}), output
    assert re.findall(r"FAILED \S+::(\w+)", output) == ["test_aligned_chunks"]
    file = project.root / ".stepcheck/aligned-chunks.json"
    assert len(json.loads(file.read_text())["requests"]) == 1
    status, output = project.run("stepcheck", "replay", file, "--engine", engine)
    assert status == 1
    assert output.startswith("aligned-chunks broken at step 0")


def test_it_is_accepted_and_then_neither_a_fix_nor_its_removal_goes_unnoticed(project):
    with_the_manuals_rule(project)
    assert project.suite(*BRIEF, "--stepcheck-accept=later")[0] == 0
    assert project.suite(*BRIEF)[0] == 0
    assert project.with_verdict("known") == {"aligned-chunks"}
    project.engine(ALIGNED)
    assert "no longer breaks aligned-chunks" in project.suite(*BRIEF)[1]
    project.write("pyproject.toml", "")
    assert project.suite(*BRIEF)[0] == 1
    assert "baseline" in project.report()["failed"]


def test_a_pass_has_to_be_earned(project):
    project.engine("pass")
    with_rules(
        project,
        Holds="id = 'holds'\n    def on_step(self, step): self.exercised = True",
        Idle="id = 'idle'",
        Needy="id, needs = 'needy', 'drafts'\n    def on_step(self, step): self.fail('no')",
    )
    assert project.suite(*BRIEF)[0] == 0
    verdicts = [project.report()["rules"][id]["verdict"] for id in ("holds", "idle", "needy")]
    assert verdicts == ["pass", "not-exercised", "not-applicable"]
    assert re.search(r"(?m)^needy +own$", project.run("stepcheck", "rules")[1])


@pytest.mark.parametrize("engine", ["mine.py:Mine", SERVED])
def test_an_exception_in_a_rule_is_no_verdict_on_the_engine(project, engine):
    project.engine("pass")
    with_rules(project, Buggy="id = 'buggy'\n    def on_batch(self, batch, results): 1 / 0")
    status, output = project.suite(*BRIEF, engine=engine)
    assert status == 4
    assert re.search(r"the rule buggy raised ZeroDivisionError.*rules\.py:4", output)
    assert not (project.root / ".stepcheck/report.json").exists()


def test_a_rule_can_be_waived_and_can_have_a_search_of_its_own(project):
    project.engine("pass")
    with_rules(
        project,
        Rare="""id = 'rare'
    from stepcheck import Shape
    strains = [Shape(config={'max_batch_requests': 4321})]
    def on_step(self, step):
        if self.config.max_batch_requests == 4321: self.fail('reached')""",
    )
    assert project.suite(*BRIEF)[0] == 1
    assert project.with_verdict("fail") == {"rare"}
    found = json.loads((project.root / ".stepcheck/rare.json").read_text())
    found["config"] |= {"max_batch_tokens": 4, "num_blocks": 4, "max_model_len": 4}
    found["requests"] = [{"id": "a", "prompt": 1, "max_tokens": 1}]
    project.write("rare.json", json.dumps(found))
    project.engine("profile = evolve(MinimalEngine.profile, waivers={'rare': 'on purpose'})")
    assert project.suite(*BRIEF)[0] == 0
    assert project.with_verdict("waived") == {"rare"}
    replay = "replay", "rare.json", "--engine=mine.py:Mine", "--record=run.jsonl"
    assert project.run("stepcheck", *replay)[0] == 0
    status, output = project.run("stepcheck", "check", "run.jsonl")
    assert (status, "Broken but waived: rare" in output) == (0, True), output


def test_a_rule_hears_of_transfers(project):
    with_rules(
        project,
        Moved="""id, started = 'moved', False
    def on_transfer_started(self, number, transfer, delay): self.started = True
    def on_synced(self, rank, running): pass
    def on_transfer_ended(self, number, ok): self.fail(f'it had started: {self.started}')""",
    )
    config = Config(8, 2, 2, 4, 8, prefix_cache=True, host_blocks=4)
    scenario = Scenario(config, [ScriptedRequest("a", [7, 8, 9], 3)])
    violation = play(held_to(Reference, listed_rules(project.root)), scenario).violation
    assert (violation.rule, violation.message) == ("moved", "it had started: True")


def test_the_engine_never_sees_that_exception():
    seen = []

    class Buggy(Rule):
        id = "buggy"

        def on_batch(self, batch, results):
            raise SystemExit

    class Watchful(MinimalEngine):
        def advance(self, row, token):
            seen.append(row.request_id)

    engine = held_to(Watchful, [Listed("buggy", "", "", None, Buggy)])
    with pytest.raises(AdapterError, match="the rule buggy raised SystemExit"):
        play(engine, Scenario(Config(4, 1, 2, 2, 4), [ScriptedRequest("a", [2], 1)]))
    assert seen == ["a"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "its id must be"),
        ("id = '../up'", "its id must be"),
        ("id = 'reclaim'", "is taken"),
        ("id = 'report'", "is taken"),
        ("id, needs = 'a', 'draft'", "did you mean 'drafts'?"),
        ("id = 'a'\n    def on_steps(self, step): pass", "did you mean 'on_step'?"),
    ],
)
def test_a_malformed_rule_is_refused(project, body, message):
    with_rules(project, Mine=body)
    with pytest.raises(AdapterError, match=re.escape(message)):
        listed_rules(project.root)
