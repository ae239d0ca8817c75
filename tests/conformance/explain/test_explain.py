import re

import pytest

from tests.command import stepcheck
from tests.conformance.explain.engines import write_scenario
from tests.project import CHECKOUT

ONE_RANK = CHECKOUT / "examples/tutorial/one_rank.json"
TWO_RANKS = CHECKOUT / "examples/tutorial/two_ranks.json"
PAIR = [{"id": "a", "prompt": 5, "max_tokens": 2}, {"id": "b", "prompt": 6, "max_tokens": 1}]


def explain(file, engine, *flags, status=0):
    name = f"tests.conformance.explain.engines:{engine}" if engine[0].isupper() else engine
    result = stepcheck("explain", file, "--engine", name, *flags)
    assert result.exit_code == status, result.output
    return re.sub(" +", " ", result.output)


@pytest.mark.parametrize(
    ("engine", "line"),
    [
        ("reference", "b waiting token-budget: needs 6, 3 left\n"),
        ("Vague", "b waiting token-budget: needs 6, 3 left (numbers inferred)\n"),
        ("Silent", "b waiting inferred: token-budget: needs 6, 3 left\n"),
    ],
)
def test_it_is_clear_who_gives_a_reason(tmp_path, engine, line):
    assert line in explain(write_scenario(tmp_path / "s.json", PAIR), engine)


def test_no_reason_is_invented():
    told = explain(ONE_RANK, "SilentStatic", "--steps", "1")
    assert "long waiting no reason given, and the events prove none" in told
    assert "room for 7 tokens and 2 rows" in told
    assert "blocks at least 1/12" in told
    assert "step 2" not in told


def test_a_preemption_is_inferred(tmp_path):
    requests = [{"id": id, "prompt": 3, "max_tokens": 5} for id in "ab"]
    told = explain(write_scenario(tmp_path / "s.json", requests, num_blocks=2), "Silent")
    assert re.search(r"b preempted .*preemption inferred: its block 1 is overwritten", told)
    assert "recomputing" in told


def test_votes_and_placeholders_are_shown():
    told = explain(TWO_RANKS, "reference-phased", "--steps", "6")
    assert "vote wants-prefill, ANY of (yes, no): carried" in told
    assert "rank 1, prefill placeholder" in told


def test_engines_stand_side_by_side():
    told = explain(ONE_RANK, "reference-static", "--engine", "reference@max_batch_tokens=24")
    assert re.search(r"long . first token at 5, length at 7 . first token at 1, length at 3", told)


def test_a_broken_rule_is_marked():
    told = explain(ONE_RANK, "Greedy", status=1)
    assert "tokens 9/8" in told
    assert "!! token-budget broken" in told


def test_a_scenario_is_changed_only_in_the_open():
    minimal = f"{CHECKOUT}/examples/minimal_engine.py:MinimalEngine"
    assert "cannot take" in explain(TWO_RANKS, minimal, status=2)
    assert "ranks from 2 to 1" in explain(TWO_RANKS, minimal, "--fit")


@pytest.mark.parametrize(
    ("engine", "flags", "cause"),
    [
        ("reference@num_block=3", [], "did you mean 'num_blocks'"),
        ("reference@num_blocks=0", [], "num_blocks"),
        ("reference@num_blocks", [], "NAME@key=value"),
        ("reference-phased@any_interval=0", [], "refuses its settings"),
        ("reference", ["--steps", "9-2"], "--steps takes"),
        ("reference", ["--html", ONE_RANK], "would overwrite"),
    ],
)
def test_bad_input_names_its_cause(engine, flags, cause):
    assert cause in explain(ONE_RANK, engine, *flags, status=2)


@pytest.mark.parametrize("flags", [[], ["--markdown"], ["--engine", "reference-static"]])
def test_an_id_cannot_steer_the_terminal(tmp_path, flags):
    requests = [{"id": "\x1b[2J\n[red]\u202e", "prompt": 3, "max_tokens": 1}]
    told = explain(write_scenario(tmp_path / "s.json", requests), "reference", *flags)
    assert "red" in told
    assert told.replace("\n", "").isprintable()
