import gzip
import json
import re
from pathlib import Path
from random import Random

import pytest

from benchmarks.faults import CATALOGUE
from stepcheck.recording.lines import Header
from stepcheck.recording.reading import Recording
from stepcheck.recording.writing import Encoder, recording
from stepcheck.run.runner import Streamer, play
from stepcheck.scenarios.scenario_file import save
from stepcheck_spec.rules.catalogue import CORE
from tests import unusual
from tests.command import stepcheck
from tests.conformance.workload.support import simulate, traffic, vidur, write
from tests.project import CHECKOUT
from tests.unusual.scenarios import draw_scenario

SAMPLES = CHECKOUT / "tests/compatibility/format-1"
[MANUAL] = re.findall(
    r"```jsonl\n(.*?)```", (CHECKOUT / "docs/how-to/recordings.md").read_text(), re.S
)


def check(file, status=0):
    result = stepcheck("check", file)
    assert result.exit_code == status, result.output
    return result.output


def record(engine, scenario):
    events, path = [], Path("run.jsonl")
    outcome = play(engine, scenario, Streamer(events.append))
    largest = engine.largest_request(scenario.config)
    with recording(path, Header.of("it", scenario.config, largest, engine.profile)) as put:
        put(b"".join(map(Encoder().line, events)))
    return path, events, outcome


@pytest.mark.parametrize("engine", unusual.UNUSUAL)
def test_events_come_back_as_they_were(engine):
    for seed in range(4):
        path, events, _ = record(engine, draw_scenario(engine, seed))
        with path.open("rb") as file:
            assert list(Recording(path, file)) == events


@pytest.mark.parametrize("fault", CATALOGUE, ids=lambda fault: fault.name)
def test_a_recording_gets_the_verdict_of_its_run(fault):
    path, _, outcome = record(fault.engine(), fault.witness)
    broken = outcome.violation
    assert check(path, 1).startswith(
        f"{broken.rule} broken at step {broken.step}: {broken.message}"
    )


def test_replay_records():
    fault = CATALOGUE[0]
    save(Path("s.json"), fault.witness)
    engine = f"benchmarks.faults:{fault.name}"
    told = stepcheck("replay", "s.json", "--engine", engine, "--record", "run.jsonl").stdout
    assert check("run.jsonl", 1).startswith(told)


def test_tables_and_queues_are_told_as_changes():
    file = vidur(*[(0, 4000, 200)] * 30)
    steps = simulate(file, "--record", "run.jsonl", "--max-batch-requests", 2, "--concurrency", 99)
    lengths = sorted(map(len, Path("run.jsonl").read_text().splitlines()))
    assert lengths[int(0.97 * len(lengths))] < 300
    assert len(lengths) > 2 * steps["steps"]
    assert check("run.jsonl").startswith("reference conforms: 31 requests")


@pytest.mark.parametrize("name", ["run.jsonl", "run.jsonl.gz"])
def test_a_cut_file_gets_no_verdict(name):
    simulate(traffic(20), "--record", name, "--ranks", 2, engine="reference-phased")
    assert "cut off" not in check(name)
    whole = Path(name).read_bytes()
    for share in (0.2, 0.5, 0.77):
        cut = write(name, whole[: int(share * len(whole))])
        assert "where the file is cut off" in check(cut, 2)
    assert "empty or cut off" in check(write(name, whole[:30]), 2)


def test_a_recording_with_no_batch_gets_no_verdict():
    lines = [line for line in MANUAL.splitlines() if '"ran"' not in line and "outputs" not in line]
    lines.insert(-1, '{"event": "stepped"}')
    assert "no batch" in check(write("r.jsonl", "\n".join(lines)), 2)


def test_the_manuals_example_conforms_and_can_fail():
    assert "mine conforms: 2 requests, 3 steps" in check(write("r.jsonl", MANUAL))
    assert "conforms" in check(write("r.jsonl", "\ufeff" + MANUAL.replace("\n", "\r\n\r\n")))
    wrong = MANUAL.replace('"keep": 1, "blocks": [5]', '"keep": 0, "blocks": [4, 5]')
    cut = wrong[: wrong.rindex('"stepped"')]
    for file in (write("r.jsonl", wrong), write("r.gz", gzip.compress(cut.encode()))):
        assert check(file, 1).startswith("kv-integrity broken at step 1")


def test_an_abort_that_crosses_the_finish_means_nothing():
    late = json.dumps({"event": "aborted", "request_id": "a"})
    assert "conforms" in check(
        write("r.jsonl", MANUAL.replace('{"event": "end', late + '\n{"event": "end'))
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "format 2 is not known"),
        ('"block_size": 4', '"block_size": 4000000', "the limit is 65,536"),
        ('"engine"', '"promises": ["fifo"], "engine"', "unknown policy rule 'fifo'"),
        ('"submitted"', '"submited"', "line 2: unknown event 'submited'; did you mean"),
        ('"id": "b"', '"id": "a"', "line 3: the id 'a' is used again"),
        ('"max_tokens": 2', '"max_tokens": 2, "rank": 1', "line 2: the rank is 1"),
        ("[11, ", "[-11, ", "line 2: a token lies in"),
        ('"free_blocks"', '"free_block"', "line 5: stepped: unknown key 'free_block'"),
        ('"keep": 1', '"keep": 2', "line 6: 'a' keeps 2 entries of 1"),
        ('"start": 0', '"start": "0"', "line 4: ran.rows[0].start: expected a whole number"),
        ('"start": 0,', '"start": 0', "line 4: not valid JSON"),
        ('"end"}', '"end"}\n{}', "line 11: this follows"),
        pytest.param('"end"}', "[" * 100_000, "line 10: the JSON is nested", id="nested"),
    ],
)
def test_a_mistake_is_no_verdict(old, new, cause):
    assert cause in check(write("r.jsonl", MANUAL.replace(old, new, 1)), 2)


def test_nothing_is_no_pass():
    assert "nothing to check" in check(write("r.jsonl", MANUAL.splitlines()[0]), 2)
    assert "No such file" in check("absent.jsonl", 2)
    assert "Not a gzipped file" in check(write("r.gz", MANUAL), 2)
    assert "over 64 MiB" in check(write("r.gz", gzip.compress(b"1" * 2**27, 1)), 2)


@pytest.mark.parametrize("waivers", [{}, {rule.id: "on purpose" for rule in CORE}])
def test_no_number_in_a_recording_can_crash_the_checker(waivers):
    header, rest = (SAMPLES / "recording.jsonl").read_text().split("\n", 1)
    header = json.dumps(json.loads(header) | {"waivers": waivers})
    random, numbers, statuses = Random(0), list(re.finditer(r"-?\d+", rest)), set()
    for _ in range(150):
        text = rest
        for number in sorted(random.sample(numbers, 2), key=lambda match: -match.start()):
            other = random.choice(["-1", "0", "1", "7", "1" + "0" * 30, "null", "[]", "1,1"])
            text = text[: number.start()] + other + text[number.end() :]
        statuses.add(stepcheck("check", write("r.jsonl", f"{header}\n{text}")).exit_code)
    assert statuses >= {0, 2}
