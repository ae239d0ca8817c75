import json
from pathlib import Path

import pytest

from tests.command import stepcheck
from tests.conformance.workload import engines
from tests.conformance.workload.support import jsonl, simulate, traffic, vidur, write

CHANGEABLE = "tests.conformance.workload.engines:Changeable"
EAGER = "tests.conformance.workload.engines:Eager"


def stored():
    [path] = Path("conformance/baseline").rglob("*.json")
    return path, json.loads(path.read_text())


def make_format_2():
    path, baseline = stored()
    del baseline["engine"], baseline["traffic"]
    for key in ("sharing", "host_ms", "draft_acceptance"):
        del baseline["setup"][key]
    path.write_text(json.dumps(baseline | {"format": 2}))


def sharing(*lists):
    rows = (
        {"timestamp": 500 * at, "input_length": 1024, "output_length": 2, "hash_ids": ids}
        for at, ids in enumerate(lists)
    )
    return write("w.jsonl", jsonl(*rows))


def test_the_gate_catches_a_correct_engine_that_gets_worse(monkeypatch):
    file, engine = traffic(40), CHANGEABLE
    assert "no baseline" in simulate(file, "--gate", engine=engine, status=2)
    simulate(file, "--accept", engine=engine)
    assert simulate(file, "--gate", engine=engine)["verdict"] == "pass"
    assert "batch_ms" in simulate(file, "--gate", "--batch-ms", 1, engine=engine, status=2)

    monkeypatch.setattr(engines.Changeable, "seats", 4)
    worse = simulate(file, "--gate", engine=engine, status=1)
    assert (worse["verdict"], worse["violation"]) == ("worse", None)
    assert any(each.startswith("first_token_p99") for each in worse["regressions"])

    path, baseline = stored()
    path.write_text(json.dumps(baseline | {"tolerance": 1000}))
    assert simulate(file, "--gate", engine=engine)["verdict"] == "pass"


def test_other_prefix_ids_are_other_traffic_but_other_names_for_them_are_not():
    simulate(sharing([1, 2], [1, 3]), "--accept")
    assert simulate(sharing(["z", "b"], ["z", "a"]), "--gate")["verdict"] == "pass"
    refusal = simulate(sharing([1, 2], [4, 3]), "--gate", status=2)
    assert "the traffic differs from what was accepted, in its prefix ids" in refusal


def test_other_traffic_is_described():
    simulate(traffic(5), "--accept")
    refusal = simulate(traffic(5), "--gate", "--first", 3, status=2)
    assert "it was 5 requests, arriving over 0.2 s, and is now 3 requests" in refusal


@pytest.mark.parametrize(
    ("accepted", "engine", "flags"),
    [
        ("reference", "reference", ["--max-batch-tokens", 64]),
        ("reference", "reference@max_batch_tokens=64", []),
        ("reference@max_batch_tokens=8192", "reference@max_batch_tokens=64", []),
    ],
)
def test_new_settings_are_held_to_the_figures_of_the_old(accepted, engine, flags):
    before = simulate(traffic(10), "--accept", engine=accepted)["first_token_p99"]
    got = simulate(traffic(10), "--gate", *flags, engine=engine, status=1)
    assert got["gate"]["settings"] == {"max_batch_tokens": {"accepted": 8192, "now": 64}}
    printed = stepcheck("simulate", traffic(10), "--gate", "--engine", engine, *flags).stdout
    assert "max_batch_tokens from 8192 to 64" in printed
    assert f"first_token_p99 goes from {before} s to {got['first_token_p99']} s" in printed
    assert "is worse with these settings: first_token_p99" in printed
    assert "has got worse" not in printed


def test_settings_that_are_no_worse_pass():
    simulate(vidur((0, 5, 20)), "--accept")
    got = simulate(vidur((0, 5, 20)), "--gate", "--overlap", 1, "--host-ms", 5)
    assert got["tokens_per_second"] > got["gate"]["figures"]["tokens_per_second"]


def test_one_of_several_baselines_has_to_be_picked():
    file = traffic(3)
    for engine in ("reference@block_size=8", "reference@block_size=32", "reference-static"):
        simulate(file, "--accept", engine=engine)
    assert "pick one with --baseline" in simulate(file, "--gate", status=2)
    assert "no baseline" in simulate(file, "--gate", engine="reference-phased", status=2)
    path = "conformance/baseline/reference-block_size-8/workloads/vidur.csv.json"
    got = simulate(file, "--gate", "--baseline", path)
    assert got["gate"]["settings"]["block_size"] == {"accepted": 8, "now": 16}


def test_a_cost_must_be_the_same_where_it_mattered():
    simulate(traffic(3), "--accept", "--draft-tokens", 2)
    flags = "--gate", "--draft-tokens", 2, "--draft-acceptance", 0.1
    assert "draft_acceptance from 0.625 to 0.1" in simulate(traffic(3), *flags, status=2)


def test_an_earlier_baseline_holds_where_the_model_is_the_same():
    simulate(traffic(5), "--accept", "--draft-tokens", 2, "--tolerance", 0)
    make_format_2()
    assert simulate(traffic(5), "--gate", "--draft-tokens", 2)["verdict"] == "pass"
    assert simulate(traffic(5), "--gate", status=1)["verdict"] == "worse"


@pytest.mark.parametrize(
    ("engine", "then", "now", "cause"),
    [
        ("reference", ["--overlap", 1], ["--overlap", 1], "an earlier model of time"),
        (EAGER, ["--overlap", 0], [], "its own defaults. Those give other figures: overlap from 0"),
        ("reference", ["--time-unit", "ms"], [], "an earlier release read the file otherwise"),
    ],
)
def test_a_corrected_model_is_not_blamed_on_the_engine(engine, then, now, cause):
    simulate(traffic(5), "--accept", *then, engine=engine)
    make_format_2()
    refusal = simulate(traffic(5), "--gate", *now, engine=engine, status=2)
    assert cause in refusal
    assert "with --accept in place of --gate" in refusal
    simulate(traffic(5), "--accept", *now, engine=engine)
    assert simulate(traffic(5), "--gate", *now, engine=engine)["verdict"] == "pass"


def test_an_earlier_baseline_cannot_tell_other_ids_from_a_worse_engine():
    simulate(sharing([1, 2], [1, 3]), "--accept")
    make_format_2()
    assert simulate(sharing([1, 2], [1, 3]), "--gate")["verdict"] == "pass"
    assert "the traffic may differ" in simulate(sharing([1, 2], [4, 3]), "--gate", status=2)
