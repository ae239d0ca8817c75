"""Each kind of log gives the right times and counts, or a refusal with the flag that settles it."""

import json
import math

import pytest
from pytest import approx

from tests.command import stepcheck
from tests.conformance.workload.support import jsonl, read, requests_of, simulate, write

MOONCAKE = "timestamp,input_length,output_length"
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens"


def timed(header, *times):
    return "\n".join([header, *(f'"{time}",8,2' for time in times)])


def log(column, *times):
    return timed(f"{column},prompt_tokens,completion_tokens", *times)


SPANS = {
    "seconds since 1970 for ms": (timed(MOONCAKE, 1772359200.25, 1772362800.75), 3600.5),
    "ms since 1970 for seconds": (timed(VIDUR, 1772359200250, 1772362800750), 3600.5),
    "us since 1970": (log("ts", 1772359200000000, 1772359201500000), 1.5),
    "OpenTelemetry": (log("startTimeUnixNano", 1772359200 * 10**9, 1772359202 * 10**9), 2),
    "Grafana": (log("Time", 1772359200000, 1772359200250), 0.25),
    "LiteLLM": (log("startTime", "2026-03-01T10:00:00Z", "2026-03-01T10:00:07Z"), 7),
    "a unit in the name": (log("Arrival (ms)", 0, 120), 0.12),
    "a unit in a name without breaks": (log("TIMESTAMPMILLIS", 0, 120), 0.12),
    "whole ms with a point": (timed(MOONCAKE, 0.0, 1500.0), 1.5),
    "JavaScript, into summer time": (
        log(
            "time", "Sun Mar 29 2026 01:59:50 GMT+0100", "Sun Mar 29 2026 03:00:10 GMT+0200 (CEST)"
        ),
        20,
    ),
    "UTC+02:00": (log("time", "2026-03-01 12:00:00 UTC+02:00", "2026-03-01 10:00:05 UTC"), 5),
    "UTC-5": (log("time", "2026-03-01 05:00:00 UTC-5", "2026-03-01T10:00:05Z"), 5),
    "in brackets": (log("time", "2026-03-01 12:00:00 (UTC+02:00)", "2026-03-01T10:00:05Z"), 5),
    "EST-0500": (log("time", "2026-03-01 05:00:00 EST-0500", "2026-03-01T10:00:05Z"), 5),
    "a browser's": (log("time", "3/1/2026, 1:00:00\u202fPM GMT\u22121", "2026-03-01T14:00:05Z"), 5),
    "Java": (log("time", "Sun Mar 01 11:00:00 GMT+01:00 2026", "2026-03-01T10:00:05Z"), 5),
    "Go": (log("time", "2026-03-29 01:59:50 +0100 CET", "2026-03-29 03:00:10 +0200 CEST"), 20),
    "zones by name": (log("time", "2026-03-29 01:59:50 CET", "2026-03-29 03:00:10 CEST"), 20),
    "past noon": (log("time", "3/1/2026 11:59:50 AM", "3/1/2026 12:00:10 PM"), 20),
}


@pytest.mark.parametrize(("text", "seconds"), SPANS.values(), ids=SPANS)
def test_the_duration_is_right(text, seconds):
    assert read(text).seconds == seconds


IN_S, IN_MS = ["--time-unit", "s"], ["--time-unit", "ms"]
SIXTEEN = jsonl(
    *(
        {"timestamp": at, "input_length": 32, "output_length": 1, "hash_ids": [0, at]}
        for at in (1, 9)
    )
)
DOUBTS = {
    "fractions such as 1.25": (timed(MOONCAKE, 0, 1.25), IN_S, 1.25),
    "a request every 0.0002": (timed(MOONCAKE, *(at // 5 for at in range(26))), IN_S, 5),
    "a request every 0.003": (timed(MOONCAKE, *range(0, 61, 3)), IN_S, 60),
    "a request every 250 s": (timed(VIDUR, *range(0, 6000, 250)), IN_MS, 5.75),
    "goes from 5000000000": (timed(VIDUR, 5 * 10**9, 5 * 10**9 + 40), IN_MS, 0.04),
    "has numbers from 0 to 3": (log("arrival", 0, 3), IN_S, 3),
    "looks like s since 1970": (log("time_ms", 1772359200, 1772359203), IN_S, 3),
    "from 46082.5 to 46082.75": (log("time", 46082.5, 46082.75), ["--time-unit", "d"], 21_600),
    "may have the day": (log("time", "01/02/2026", "02/02/2026"), ["--day-first"], 86_400),
    "may be 'time' or 'created'": (
        "time,created,prompt_tokens,completion_tokens\n7,1772359200,8,2\n1,1772359204,8,2",
        ["--time-column", "created"],
        4,
    ),
    "as a latency would": (log("time_ms", 90, 10, 70, 30), ["--time-column", "time_ms"], 0.08),
    "no column is known": (log("seen", "a", "b", "c"), ["--rate", 4], 0.5),
    "(it has num_prefill": ("num_prefill_tokens,num_decode_tokens\n9,1\n3,2", ["--all-at-once"], 0),
    "use --prefix-block 16": (SIXTEEN, ["--prefix-block", 16, *IN_S], 8),
}


@pytest.mark.parametrize(("cause", "case"), DOUBTS.items(), ids=DOUBTS)
def test_a_doubt_is_refused_with_the_flag_that_settles_it(cause, case):
    text, flags, seconds = case
    refusal = simulate(write("w.csv", text), status=2)
    assert cause in refusal
    assert flags[0] in refusal
    assert simulate("w.csv", *flags)["workload"]["seconds"] == approx(seconds)


def test_blocks_of_sixteen_put_mooncake_s_unit_in_doubt():
    assert "--time-unit" in simulate(write("w.jsonl", SIXTEEN), "--prefix-block", 16, status=2)


def test_times_that_a_spreadsheet_has_rounded_are_refused():
    file = write("w.csv", log("time", "1.77236E+12", "1.77237E+12"))
    assert "a spreadsheet has rounded" in simulate(file, status=2)


def test_the_start_of_a_request_comes_before_when_it_was_logged():
    header = "timestamp,endTime,startTime,prompt_tokens,completion_tokens"
    text = f"{header}\n1,1,1772359200,8,2\n1,1,1772359203,8,2"
    assert read(text).seconds == 3


def test_a_rate_is_kept_exactly_and_the_gaps_are_random():
    arrivals = read(log("seen", *range(1001)), rate=10).arrivals
    gaps = arrivals[1:] - arrivals[:-1]
    assert (arrivals[-1], gaps.std()) == (100, approx(0.1, rel=0.15))


def test_every_output_says_how_bailian_s_trace_was_read():
    rows = (
        {"parent_chat_id": -1, "timestamp": at, "input_length": 40, "output_length": 2}
        | {"hash_ids": [1, 2, at]}
        for at in (3, 48)
    )
    file = write("w.jsonl", jsonl(*rows))
    got = simulate(file)
    assert got["prefix_hit_rate"] == 32 / 80
    assert got["workload"] == {
        "file": "w.jsonl",
        "format": "Qwen-Bailian",
        "columns": {"prompt": "input_length", "output": "output_length", "time": "timestamp"}
        | {"prefix": "hash_ids", "session": None, "delay": None},
        "time_unit": "s",
        "rate": None,
        "prefix_block": 16,
        "history": False,
        "left_out": 0,
        "stopped_at_line": None,
        "requests": 2,
        "conversations": 2,
        "seconds": 45,
        "speed": 1,
    }
    assert stepcheck("simulate", file, "--engine", "reference").stdout.splitlines()[:2] == [
        "2 requests, arriving over 45 s.",
        "Format: Qwen-Bailian. Prompt: input_length; output: output_length; "
        "arrival: timestamp, in s; prefixes: hash_ids, an id for 16 tokens.",
    ]


def test_a_column_s_name_cannot_steer_the_terminal():
    file = write("w.csv", timed("\x1b[2J.time_s,prompt_tokens,completion_tokens", 0, 1))
    assert "arrival: \\x1b[2J.time_s" in stepcheck("simulate", file, "--engine=reference").stdout


@pytest.mark.parametrize("without", [0, 1, 1200])
def test_ids_count_however_late_they_come_and_whatever_the_lengths_are_called(without):
    plain = {"time_s": 0, "in": 600, "out": 1}
    text = jsonl(*[plain] * without, plain | {"hash_ids": [4, 5]}, plain | {"hash_ids": "4 6"})
    workload = read(text, prompt_column="in", output_column="out")
    one, other = (workload.request(without + at, 1).prompt for at in (0, 1))
    assert (one[:512] == other[:512], one[512] == other[512]) == (True, False)


def test_burstgpt_s_failed_requests_are_left_out_and_its_sessions_do_not_add_up():
    header = "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Log Type"
    rows = "2,s,1,m,0,0,API", "5,s,9,m,40,4,API", "6,s,1,m,50,0,API", "30,s,2,m,70,3,API"
    file = write("w.csv", "\n".join([header, *rows]))
    got = simulate(file)
    assert (got["requests"], got["prompt_tokens"], got["output_tokens"]) == (2, 110, 7)
    assert (got["workload"]["left_out"], got["workload"]["seconds"]) == (2, 25)
    assert "2 rows with no output" in stepcheck("simulate", file, "--engine=reference").stdout


def test_a_gateway_may_write_a_failure_in_any_way():
    good = {"time_s": 1, "usage": {"prompt_tokens": 8, "completion_tokens": 2}}
    failures = {"usage": None}, {"time_s": 0}, {"usage": {"completion_tokens": "NULL"}}
    workload = read(jsonl(*failures, good))
    assert (requests_of(workload), workload.reading.left_out) == ([(0, 8, 2)], 3)


def test_cached_tokens_that_may_be_counted_apart_are_asked_about():
    usage = {"input_tokens": 8, "cache_read_input_tokens": 100, "output_tokens": 2}
    file = write("w.jsonl", jsonl({"time_s": 1, "usage": usage}))
    both = "usage.input_tokens+usage.cache_read_input_tokens"
    assert f"--prompt-column {both}" in simulate(file, status=2)
    assert simulate(file, "--prompt-column", both)["prompt_tokens"] == 108


RESULT = {"completed": 2, "request_rate": 4.0, "input_lens": [5, 6, 7], "output_lens": [2, 0, 3]}


@pytest.mark.parametrize("indent", [None, 2])
def test_vllm_s_result(indent):
    result = RESULT | {"start_times": [812.5, 0.0, 815.0], "generated_texts": ["x" * 2**21] * 3}
    workload = read(json.dumps(result, indent=indent))
    assert (requests_of(workload), workload.reading.left_out) == ([(0, 5, 2), (2.5, 7, 3)], 1)


def test_sglang_s_results_have_a_rate_in_place_of_times():
    text = jsonl(RESULT, RESULT | {"request_rate": math.inf}, RESULT | {"max_concurrency": 16})
    assert [read(text, run=run).seconds for run in (1, 2)] == [0.25, 0]
    assert "3 runs; pick one with --run" in simulate("w.csv", status=2)
    assert "--concurrency 16" in simulate("w.csv", "--run", 3, status=2)


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ({"completed": 2, "request_rate": "inf"}, "--save-detailed"),
        (RESULT | {"output_lens": [1]}, "input_lens has 3, output_lens has 1"),
    ],
)
def test_a_result_without_all_its_requests_is_refused(result, cause):
    assert cause in simulate(write("w.json", json.dumps(result)), status=2)
