import gzip
import json
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from stepcheck.workload import table
from stepcheck.workload.file import Columns, load
from tests.conformance.workload.support import simulate, write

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


def read(text, name="w.csv", **columns):
    workload = load(write(name, text), Columns(**columns), 512)
    return list(zip(workload.arrivals, workload.prompts, workload.outputs, strict=True))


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
    "mooncake": mooncake(),
    "mooncake with a title": "# an hour\n\n" + mooncake(model="x").upper(),
    "vidur": "arrived_at;num_prefill_tokens;num_decode_tokens\n"
    "1;374;44\n5,500;1 313;109\n20.701,25;91;1000",
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_reads_alike(text):
    assert read(text) == REQUESTS


def test_gzip_and_named_columns():
    text = azure().replace(HEADER, "When,In,Out").encode()
    assert read(gzip.compress(text), "w.csv.gz", time="when", prompt="in", output="OUT") == REQUESTS


def test_ties_keep_their_order_and_no_times_is_one_tie():
    assert read("num_prefill_tokens,num_decode_tokens\n9,1\n3,2") == [(0, 9, 1), (0, 3, 2)]


MISTAKES = {
    "line 3: ContextTokens is '-1313'": azure().replace("1313", "-1313"),
    "line 3: ContextTokens is '13.5'": azure().replace("1313", "13.5"),
    "line 3: GeneratedTokens is '0'": azure().replace("109", "0"),
    "line 3: ContextTokens is '1e9'": azure().replace("1313", "1e9"),
    "line 3: '1.313' may be thousands": azure().replace("1313", "1.313"),
    "line 3: 4 cells": azure().replace("1313", "1,313"),
    "line 4: GeneratedTokens is missing": azure().removesuffix(",1000"),
    "line 3: unexpected end": azure().replace("1313", '"1313'),
    "line 1: there is no column 'TIMESTAMP'": azure().replace("TIMESTAMP", "t"),
    "line 1: two columns": azure().replace(HEADER, f"{HEADER},context_tokens"),
    "line 1: no known format (it has a, b, c)": azure().replace(HEADER, "a,b,c"),
    "line 1: a request comes before": f"2023-11-12,1,1\n{azure()}",
    "line 1: if 'arrival' has the arrival": "arrival,num_prefill_tokens,num_decode_tokens\n1,1,1",
    "line 2: '01/02/2023' may have the day": f"{HEADER}\n01/02/2023,1,1\n01/03/2023,1,1",
    "line 3: the day and the month change": f"{HEADER}\n13/02/2023,1,1\n02/13/2023,1,1",
    "line 2: '15:46.7' lacks a year": f"{HEADER}\n15:46.7,1,1",
    "line 3: some times have a zone": f"{HEADER}\n2023-11-12 10:00Z,1,1\n2023-11-12 10:01,1,1",
    "line 2: 'n/a' is neither": f"{HEADER}\nn/a,1,1\n5,1,1",
    "line 2: TIMESTAMP is the number '45246.76'": f"{HEADER}\n45246.76,1,1",
    "line 3: not valid JSON": mooncake()[:-9],
    "line 1: the JSON is nested too deeply": '{"a":' * 100_000,
    "line 1: hash_ids has 3 ids for 374 tokens": mooncake(hash_ids=[1, 2, 3]),
    "line 1: expected one JSON object a line": f"[{mooncake()}]",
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
    with Path("large.csv").open("wb") as file:
        file.truncate(2**40)
    assert "at most 256 MiB" in simulate("large.csv", status=2)
    assert "5,000,000 lines" in simulate(write("w.csv", "\n" * (table.MAX_LINES + 1)), status=2)
    assert "over 4 MiB" in simulate(write("w.csv", "a," * 2**22), status=2)
    assert "cut off" in simulate(write("w.csv.gz", gzip.compress(b"x" * 99)[:-9]), status=2)
