from pathlib import Path

import pytest
from pytest import approx

from stepcheck.scenarios import scenario_file
from tests.conformance.workload.support import ROUND, jsonl, read, simulate, write


def turn(prompt, output, session="a", **more):
    return {"session_id": session, "input_length": prompt, "output_length": output, **more}


def play(*turns, flags=(), **keys):
    return simulate(write("w.jsonl", jsonl(*turns)), *flags, **keys)


@pytest.mark.parametrize("flags", [[], ["--ranks", 2], ["--overlap", 1, "--draft-tokens", 2]])
def test_history_adds_up_and_the_cache_hits_through_the_answer(flags):
    """The first turn leaves the KV of 1,049 tokens, which are 65 whole blocks."""
    got = play(turn(1000, 50, timestamp=0), turn(100, 50, timestamp=1), flags=flags)
    assert (got["prompt_tokens"], got["prefix_hit_rate"]) == (2150, 65 * 16 / 2150)
    assert (got["workload"]["format"], got["workload"]["conversations"]) == ("AIPerf", 1)


@pytest.mark.parametrize(
    ("when", "speed", "arrival"),
    [
        ({"delay": 500}, 1, 0.81),
        ({"delay": 500}, 2, 0.56),
        ({}, 1, 0.31),
        ({"timestamp": 100}, 1, 0.31),
        ({"timestamp": 2000}, 1, 2),
    ],
)
def test_a_turn_waits_for_the_answer_before_it(when, speed, arrival):
    """The first ends at 0.2 + 0.11. The second has 10 + 2 + 3 tokens, and takes 0.25."""
    got = play(turn(10, 2, timestamp=0), turn(3, 1, **when), flags=[*ROUND, "--speed", speed])
    assert (got["modelled_seconds"], got["first_token_p99"]) == approx((arrival + 0.25, 0.25))


def test_other_requests_do_not_wait_behind_a_turn():
    turns = turn(10, 30, timestamp=0), turn(3, 1, delay=0), turn(1, 1, None, timestamp=200)
    assert play(*turns, flags=ROUND)["waiting_seconds"].get("not yet submitted", 0) < 0.12


def test_conversations_without_times_start_at_a_rate():
    turns = turn(4, 1), turn(4, 1, "b"), turn(4, 1, delay=10), turn(4, 1, "b", delay=20)
    assert "--rate" in play(*turns, status=2)
    got = play(*turns, flags=["--rate", 2])
    assert (got["prompt_tokens"], got["workload"]["seconds"]) == (4 + 4 + 9 + 9, 0.52)


def test_a_table_of_turns_reads_alike_and_a_failed_turn_adds_nothing():
    text = "session_id;timestamp;delay;input_length;output_length\n7;0;;9;0\n7;;5;4;2\n7;;5;3;1"
    assert read(text).prompts.tolist() == [4, 9]


def test_prompts_that_may_already_have_their_history_are_asked_about():
    turns = turn(600, 1, timestamp=0, hash_ids=[1, 2]), turn(700, 1, hash_ids=[1, 3])
    assert "--no-history" in play(*turns, status=2)
    assert play(*turns, flags=["--no-history"])["prompt_tokens"] == 1300
    assert play(*turns, flags=["--history"])["prompt_tokens"] == 1901


def test_a_violation_in_a_later_turn_is_cut_down():
    turns = turn(9, 40, timestamp=0), turn(728, 1), turn(5, 1, "b", timestamp=1)
    got = play(*turns, engine="tests.conformance.workload.engines:Dies", status=1)
    [request] = scenario_file.load(Path(got["scenario"])).requests
    assert (got["requests"], len(request.prompt)) == (3, 777)
