import json
import re

import pytest
from click.testing import CliRunner

from stepcheck.cli.main import main
from stepcheck.engines.target import Target
from stepcheck.generators.scenario import generate
from stepcheck.scenarios import model, scenario_file
from stepcheck.scenarios.choices import Choices
from tests.project import CHECKOUT

GOOD = re.search(r"```json\n(.*?)```", (CHECKOUT / "docs/reference/suite.md").read_text(), re.S)[1]


def replay(tmp_path, content, engine="reference"):
    path = tmp_path / "scenario.json"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return CliRunner().invoke(main, ["replay", str(path), "--engine", engine])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_example_in_the_docs_conforms_however_it_is_saved(tmp_path, encoding):
    result = replay(tmp_path, GOOD.replace("\n", "\r\n").encode(encoding))
    assert result.exit_code == 0
    assert "2 requests" in result.output


def test_a_saved_scenario_reads_back_the_same():
    target, choices = Target.named("reference-phased", CHECKOUT), Choices(0)
    for _ in range(300):
        scenario = generate(target, choices)
        assert scenario_file.from_json(json.loads(scenario_file.dumps(scenario))) == scenario


def test_a_numbered_prompt_shares_nothing_even_with_a_prompt_made_to_match():
    data = json.loads(GOOD)
    data["requests"][0]["prompt"] = list(scenario_file.from_json(data).requests[1].prompt)
    first, second = scenario_file.from_json(data).requests
    assert len(second.prompt) == 15
    assert first.prompt[0] != second.prompt[0]


def test_the_models_answers_are_part_of_the_format():
    assert model.continuation(None, (5, 5, 5), 10) == (4, 4, 2, 3, 3, 4, 3, 4, 2, 3)
    assert model.continuation("x", tuple(range(2, 200)), 10) == (5, 5, 2, 2, 5, 2, 3, 3, 3, 4)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (GOOD, "", "not valid JSON"),
        (GOOD, GOOD[:90], "not valid JSON"),
        (GOOD, "[]", "a JSON object"),
        (GOOD, "[" * 100_000, "nested too deeply"),
        ('"format": 1', '"format": 2', "format 2 is not known"),
        ('"format": 1,', "", '"format" is missing'),
        ('"requests"', '"Requests"', "did you mean 'requests'?"),
        ('"aborts"', '"abort"', "requests[1]: unknown key 'abort'; did you mean 'aborts'?"),
        ('"block_size": 2,', "", "config.block_size: this key is missing"),
        ('"block_size": 2', '"block_size": 0', "'block_size' must be >= 1"),
        ('"block_size": 2', '"block_size": 2.5', "expected a whole number"),
        ('"block_size": 2', '"block_size": 2, "block_size": 4', "appears twice"),
        ("true", '"false"', "expected true or false"),
        ("true", 'true, "options": {"turbo": 1}', "unknown option 'turbo'"),
        ("true", 'true, "options": {"turbo": []}', "expected a JSON scalar"),
        ('"num_blocks": 10', '"num_blocks": 10000000000', "the limit is"),
        ('"prompt": 15', '"prompt": 10000000000', "at most 5,000,000 tokens"),
        ('"prompt": 15', '"prompt": []', "requests[1].prompt"),
        ("[4, 4, 2]", "[4, 1]", "token ids in 2..31999"),
        (
            '"b", "prompt": 15, "max_tokens": 1, "arrives": 2',
            '"a", "prompt": 15, "max_tokens": 1',
            "two requests have the id",
        ),
        ('"id": "b"', '"id": "ab"', "one width"),
        ('"aborts": 4', '"aborts": 1', "aborts before it arrives"),
        ('"aborts": 4', '"rank": 1', "config.ranks is 1"),
        ("[5]", "5", "cache_resets"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_gets_one_line_with_the_cause(tmp_path, old, new, cause):
    result = replay(tmp_path, GOOD.replace(old, new))
    assert result.exit_code == 2
    assert cause in result.output
    assert result.output.count("\n") == 1


@pytest.mark.parametrize(
    ("engine", "cause"),
    [
        ("refrence", "did you mean 'reference'?"),
        ("nowhere.py:Mine", "there is no file"),
        ("json:loads", "not a subclass"),
        (f"{CHECKOUT}/examples/minimal_engine.py:Minimal", "did you mean 'MinimalEngine'?"),
        (f"{CHECKOUT}/examples/minimal_engine.py:MinimalEngine", "does not declare cache_reset"),
    ],
)
def test_an_engine_that_cannot_play_it_is_no_verdict(tmp_path, engine, cause):
    result = replay(tmp_path, GOOD, engine)
    assert result.exit_code == 2
    assert cause in result.output
