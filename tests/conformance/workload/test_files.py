import gzip
import json
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from stepcheck.workload import file, lines
from tests.conformance.workload.support import read, requests_of, simulate, write

REQUESTS = [(0, 374, 44), (4.5, 1313, 109), (20_700.25, 91, 1000)]
START = datetime(2023, 11, 12, 18, 15, 46)
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens"


def azure(date="%Y-%m-%d %H:%M:%S.%f0", separator=",", number="{}"):
    rows = [
        [f"{START + timedelta(seconds=at):{date}}", *map(number.format, lengths)]
        for at, *lengths in REQUESTS
    ]
    return "\n".join(map(separator.join, [HEADER.split(","), *rows]))


def mooncake(**extra):
    keys = "timestamp", "input_length", "output_length"
    rows = (dict(zip(keys, (1000 * at, *rest), strict=True), **extra) for at, *rest in REQUESTS)
    return "\n".join(map(json.dumps, rows))


def nested():
    keys = "prompt_tokens", "completion_tokens"
    return [
        {"created": 1_772_359_200 + at, "usage": dict(zip(keys, lengths, strict=True))}
        for at, *lengths in REQUESTS
    ]


def spans():
    keys = "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"
    each = [
        {
            "startTimeUnixNano": str(1_772_359_200 * 10**9 + int(at * 10**9)),
            "endTimeUnixNano": "1772459200000000000",
            "attributes": [
                {"key": key, "value": {"intValue": str(length)}}
                for key, length in zip(keys, lengths, strict=True)
            ],
        }
        for at, *lengths in REQUESTS
    ]
    return json.dumps({"resourceSpans": [{"resource": {}, "scopeSpans": [{"spans": each}]}]})


SPELLINGS = {
    "clean": azure(),
    "windows": "\ufeff" + azure().replace("\n", "\r\n") + "\r\n",
    "old mac": azure().replace("\n", "\r"),
    "semicolons": azure("%d.%m.%Y %H:%M:%S,%f", ";", "{},0"),
    "tabs": azure(separator="\t"),
    "spaces": azure(separator=" , ").replace("ContextTokens", "context tokens"),
    "title": 'Traffic, by the hour\n"exported, today",,\n,,\n' + azure().lower(),
    "blank rows": azure().replace("\n", "\n\n,,\n  \n"),
    "extra columns": "\n".join(f'x,{line},"a,\nb"' for line in azure().split("\n")).replace(
        '"a,\nb"', "note", 1
    ),
    "unsorted": "\n".join([HEADER, *reversed(azure().split("\n")[1:])]),
    "thousands": azure(number='"{:,}"'),
    "american": azure("%m/%d/%Y %I:%M:%S.%f %p"),
    "words": azure('"%b %d, %Y %H:%M:%S.%f"'),
    "slashes": azure("%Y/%m/%d %H:%M:%S.%f"),
    "zones": azure("%Y-%m-%dT%H:%M:%S.%fZ").replace("T18:15:46.000000Z", "T20:15:46+02:00"),
    "units and totals": azure().replace("\n", "\n(UTC),,\n", 1) + "\nTotal,1778,1153",
    "two files joined": azure().replace("109\n", f"109\n\ufeff{HEADER}\n"),
    "kibana": azure('"%b %d, %Y @ %H:%M:%S.%f"').replace("TIMESTAMP", "@timestamp"),
    "go": azure("%Y-%m-%d %H:%M:%S.%f +0100 CET m=+0.25"),
    "one zone by name": azure("%Y-%m-%d %H:%M:%S.%f IST").lower(),
    "access log": azure("[%d/%b/%Y:%H:%M:%S.%f +0100]"),
    "date and time apart": azure("%Y-%m-%d,%H:%M:%S.%f").replace("TIMESTAMP", "Date,Time"),
    "a long cell": azure().replace("\n", f",{'x' * 200_000}\n"),
    "nested": "\n".join(map(json.dumps, nested())),
    "nested, as a table": azure().replace(
        HEADER, "Time,usage.prompt_tokens,usage.completion_tokens"
    ),
    "an array": json.dumps(nested()),
    "an indented array": json.dumps(nested(), indent=2),
    "an envelope": json.dumps({"total": 3, "data": nested()}, indent=2),
    "spans": spans(),
    "mooncake": mooncake(),
    "mooncake with a title": "# an hour\n\n" + mooncake(model="x").upper(),
    "vidur": "arrived_at;num_prefill_tokens;num_decode_tokens\n"
    "1;374;44\n5,500;1 313;109\n20.701,25;91;1000",
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_reads_alike(text):
    workload = read(text)
    assert (requests_of(workload), workload.reading.left_out) == (REQUESTS, 0)


def test_gzip_and_named_columns():
    text = azure().replace(HEADER, "When,In,Out").encode()
    named = {"time_column": "when", "prompt_column": "in", "output_column": "OUT"}
    assert requests_of(read(gzip.compress(text), "w.csv.gz", **named)) == REQUESTS


def test_ties_keep_their_order():
    text = "arrived_at,num_prefill_tokens,num_decode_tokens\n5,9,1\n5,3,2"
    assert requests_of(read(text)) == [(0, 9, 1), (0, 3, 2)]


MISTAKES = {
    "line 3: ContextTokens is '-1313'": azure().replace("1313", "-1313"),
    "line 3: ContextTokens is '13.5'": azure().replace("1313", "13.5"),
    "line 3: ContextTokens is 0": azure().replace("1313", "0"),
    "line 3: GeneratedTokens is 'many'": azure().replace("109", "many"),
    "no row has tokens in GeneratedTokens": f"{HEADER}\n2023-11-12,1,0",
    "line 3: ContextTokens is '1e9'": azure().replace("1313", "1e9"),
    "line 3: '1.313' may be thousands": azure().replace("1313", "1.313"),
    "line 3: 4 cells": azure().replace("1313", "1,313"),
    "line 4: GeneratedTokens is missing": azure().removesuffix(",1000"),
    "line 3: unexpected end": azure().replace("1313", '"1313'),
    "(it has t, ContextTokens, GeneratedTokens); use --time-column, --rate": azure().replace(
        "TIMESTAMP", "t"
    ),
    "line 1: two columns": azure().replace(HEADER, f"{HEADER},context_tokens"),
    "line 1: no known format (it has a, b, c)": azure().replace(HEADER, "a,b,c"),
    "line 1: a request comes before": f"2023-11-12,1,1\n{azure()}",
    "line 2: '01/02/2023' may have the day": f"{HEADER}\n01/02/2023,1,1\n01/03/2023,1,1",
    "line 3: the day and the month change": f"{HEADER}\n13/02/2023,1,1\n02/13/2023,1,1",
    "line 2: '15:46.7' lacks a year": f"{HEADER}\n15:46.7,1,1",
    "line 3: some times have a zone": f"{HEADER}\n2023-11-12 10:00Z,1,1\n2023-11-12 10:01,1,1",
    "line 2: 'soon' is neither": f"{HEADER}\nsoon,1,1\n5,1,1",
    "from 45246.76 to 45246.76; give its unit": f"{HEADER}\n45246.76,1,1",
    "line 3: TIMESTAMP is missing": f"{HEADER}\n2023-11-12,1,1\nn/a,1,1",
    "line 3 is 54 years before line 2": f"{HEADER}\n2023-11-12,1,1\n1970-01-01,1,1",
    "BST does not say": f"{HEADER}\n2026-03-29 00:59:00 GMT,1,1\n2026-03-29 02:00:00 BST,1,1",
    "line 3: not valid JSON": mooncake()[:-9],
    "line 1: the JSON is nested too deeply": '{"a":' * 100_000,
    "line 1: hash_ids has 3 ids for 374 tokens": mooncake(hash_ids=[1, 2, 3]),
    "the array is cut off": json.dumps(nested())[:-1],
    "line 9: usage.completion_tokens is -1": json.dumps(nested(), indent=1).replace("109", "-1"),
    "line 2: expected a JSON object": mooncake().replace("\n", "\n7\n"),
    "no request under the header": HEADER,
    "the file is empty": "\n",
    "not UTF-8": azure().encode("utf-16"),
}


@pytest.mark.parametrize(("cause", "text"), MISTAKES.items(), ids=MISTAKES)
def test_a_mistake_is_named_with_its_line(cause, text):
    message = simulate(write("w.csv", text), status=2)
    assert message.startswith("error: w.csv")
    assert cause in message
    assert message.count("\n") == 1


def test_too_much_is_refused():
    with Path("large.csv").open("wb") as large:
        large.truncate(2**40)
    assert "at most 256 MiB" in simulate("large.csv", status=2)
    assert "5,000,000 lines" in simulate(write("w.csv", "\n" * (lines.MAX_LINES + 1)), status=2)
    assert "over 4 MiB" in simulate(write("w.csv", "a," * 2**22), status=2)
    assert "cut off" in simulate(write("w.csv.gz", gzip.compress(b"x" * 99)[:-9]), status=2)


def by_the_second(seconds):
    rows = (f"{START + timedelta(seconds=at)},{at + 1},{at % 10}" for at in seconds)
    return "\n".join([HEADER, *rows])


FIRST_THREE = [(0, 2, 1), (1, 3, 2), (2, 4, 3)]


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINES", 500)
    monkeypatch.setattr(file, "LOOKAHEAD", 50)


@pytest.mark.parametrize("name", ["w.csv", "w.csv.gz"])
def test_the_start_of_a_file_past_the_limits_is_all_that_is_read(small_limits, name):
    text = f"{by_the_second(range(1000))}\nnot,a,request".encode()
    workload = read(gzip.compress(text) if name.endswith("gz") else text, name, first=3)
    assert requests_of(workload) == FIRST_THREE
    assert (workload.reading.left_out, workload.reading.stopped_at) == (1, 64)
    assert "--first N" in simulate(name, status=2)


@pytest.mark.parametrize(
    "seconds",
    [range(2000, 0, -1), [*range(200, 400), *range(1, 200)]],
    ids=["too large, the newest first", "two logs joined"],
)
def test_the_first_are_the_earliest_wherever_they_stand(small_limits, seconds):
    workload = read(by_the_second(seconds), first=3)
    assert requests_of(workload) == FIRST_THREE
    assert (workload.reading.left_out, workload.reading.stopped_at) == (0, None)
