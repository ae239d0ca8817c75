"""Caches, items and transfers survive every file and protocol, and bad ones are named."""

import json
import re
from pathlib import Path

import pytest
from attrs import evolve

from benchmarks import faults
from benchmarks.faults.notation import STEM, ask, case, comes_back, shows
from stepcheck import Cache, Item
from stepcheck.engines.target import Target
from stepcheck.generators.scenario import generate
from stepcheck.recording.reading import Recording
from stepcheck.run.runner import Streamer, play
from stepcheck.scenarios import scenario_file
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Shape
from stepcheck_adapters.reference import Reference
from tests import unusual
from tests.adapters.stdio.support import connected, tap
from tests.adapters.stdio.test_serve import SERVE, validate
from tests.command import stepcheck
from tests.conformance.recording.test_recordings import check, record
from tests.project import CHECKOUT

LAYERS = [
    Cache(lookahead=1),
    Cache(kind="window", span=3, num_blocks=16),
    Cache(kind="chunk", span=4, block_size=4),
    Cache(kind="state"),
]
CACHES = case(
    ask(STEM, 6), ask(STEM, at=2), blocks=64, prefix_cache=True, draft_tokens=2, caches=LAYERS
)
MEDIA = case(
    shows(x=2, y=3),
    ask((6, 9, 6, 8), at=1, media=[Item("z", 0, 3, [1])]),
    chunked_prefill=True,
    encoder_budget=3,
    encoder_cache=3,
    whole_items=True,
)
OFFLOAD = comes_back(delays=(1, 0, 2), failures=(1,))
APART = case(ask(STEM, 2, rank=1, prefill_rank=0), prefix_cache=True, ranks=2, prefill_ranks=1)
SAMPLES = {"caches": CACHES, "media": MEDIA, "offload": OFFLOAD, "apart": APART}
each_sample = pytest.mark.parametrize("scenario", SAMPLES.values(), ids=SAMPLES)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(scenario):
    scenario_file.save(path := Path("s.json"), scenario)
    return path


def explained(scenario, engine="reference", status=0):
    """What the terminal shows, and the text of the timeline."""
    result = stepcheck("explain", saved(scenario), "--engine", engine, "--html", "t.html")
    assert result.exit_code == status, result.output
    return " ".join(result.output.split()), Path("t.html").read_text()


@pytest.mark.parametrize(
    "feature",
    [
        *("sliding_window", "local_attention", "recurrent_state", "drafter_cache"),
        *("media", "offload", "disaggregation"),
    ],
)
def test_what_is_drawn_conforms_and_reads_back_the_same(feature):
    target, used = Target("reference", Reference), 0
    for seed in range(20):
        scenario = generate(target, Choices(seed), Shape(on={feature}, off={"soak"}))
        assert scenario_file.from_json(json.loads(scenario_file.dumps(scenario))) == scenario
        assert play(Reference, scenario).violation is None, seed
        used += feature in target.features_of(scenario)
    assert used > 10


@each_sample
def test_a_recording_has_the_events_of_its_run(scenario):
    assert scenario_file.load(saved(scenario)) == scenario
    path, events, _ = record(Reference, scenario)
    with path.open("rb") as file:
        assert list(Recording(path, file)) == events
    assert "conforms" in check(path)


def test_the_protocol_carries_every_event_and_keeps_to_its_schema(monkeypatch):
    traffic = tap(monkeypatch)
    ring = evolve(CACHES.config, prefix_cache=False, caches=LAYERS[1:])
    served = {
        "reference": (Reference, SAMPLES.values()),
        "tests.unusual:Ring": (unusual.Ring, [evolve(CACHES, config=ring)]),
    }
    for name, (engine, scenarios) in served.items():
        with connected(f"{SERVE} {name}", CHECKOUT) as remote:
            for scenario in scenarios:
                near, far = [], []
                play(engine, scenario, Streamer(near.append))
                assert play(remote, scenario, Streamer(far.append)).violation is None
                assert far == near
    validate(traffic)


@pytest.mark.parametrize(
    ("scenario", "words"),
    [
        (CACHES, ["the state in block"]),
        (MEDIA, ["dropped x", "encoded y", "encoder-"]),
        (OFFLOAD, ["transfer 2 began, host 0 to rank 0", "transfer 1 failed", "fetching"]),
        (APART, ["began, rank 0 to rank 1"]),
    ],
    ids=SAMPLES,
)
def test_the_timeline_tells_what_the_feature_did(scenario, words):
    _, page = explained(scenario)
    assert [each for each in words if each not in page] == []


def story_of(name):
    [fault] = [each for each in faults.CATALOGUE if each.name == name]
    result = stepcheck("replay", saved(fault.witness), "--engine", f"benchmarks.faults:{name}")
    assert result.exit_code == 1, result.output
    return result.output


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("checkpoint_found_in_its_own_batch", ["the state after 4 tokens", '"kind": "state"']),
        ("reset_keeps_encodings", ["item x at 0..1", "encoded x", "predates the cache reset"]),
        ("failed_copy_is_trusted", ["transfer 2 began", "transfer 2 failed"]),
    ],
)
def test_a_story_tells_what_the_feature_did(name, words):
    story = story_of(name)
    assert [each for each in words if each not in story] == [], story


def test_a_race_is_told_with_both_parties_and_their_window():
    race = (
        r"the row of r001 at step 1 wrote block \d of rank 0 while "
        r"transfer 0 \(rank 0 to host 0, from step 1 to 3\) was reading it"
    )
    name = "copy_does_not_hold_its_source"
    told = story_of(name), *explained(comes_back(delays=(2,)), f"benchmarks.faults:{name}", 1)
    assert all(re.search(race, each) for each in told), told[0]


@pytest.mark.parametrize(
    ("sample", "old", "new", "cause"),
    [
        ("caches", ', "span": 3', "", r"config.caches\[1\].*needs a 'span'"),
        ("caches", '"span": 3', '"span": 0', r"caches\[1\].*'span' must be at least 1"),
        ("caches", '"window"', '"state"', r"caches\[1\].*has no 'span'"),
        ("caches", '"lookahead": 1', '"lookahead": 2', r"caches\[0\].*'lookahead'"),
        ("caches", '"window"', '"windw"', r"caches\[1\].*kind.*window"),
        ("caches", '"span": 3', '"spam": 3', r"caches\[1\].*did you mean 'span'"),
        ("caches", '"draft_tokens": 2', '"draft_tokens": 0', r"caches\[0\].lookahead"),
        ("caches", '"block_size": 4', '"block_size": 99999', r"caches\[2\].block_size: the limit"),
        ("caches", '"num_blocks": 16', '"num_blocks": 9999999999', r"\[1\].num_blocks: the limit"),
        ("caches", '"caches"', '"host_blocks": 1, "caches"', "config.host_blocks.*config.caches"),
        ("media", '"offset": 2', '"offset": 1', "request 'r000', item 'y'.*overlaps"),
        ("media", '"offset": 2', '"offset": 3', "request 'r000', item 'y'.*outside the prompt"),
        ("media", '"offset": 0', '"offset": -1', "request 'r000', item 'x'.*outside the prompt"),
        ("media", '"length": 2', '"length": 9999999999', "request 'r000', item 'x'.*outside"),
        ("media", '"length": 2', '"length": 0', "request 'r000', item 'x'.*length above 0"),
        ("media", '"z"', '"x"', "request 'r001', item 'x'.*another size"),
        ("media", '"gaps": [1]', '"gaps": [3]', "request 'r001', item 'z'.*gaps"),
        ("media", '"gaps": [1]', '"gaps": [0]', "request 'r001', item 'z'.*placeholder"),
        ("media", '"encoder_cache": 3', '"encoder_cache": -1', "'encoder_cache' must be >= 0"),
        ("apart", '"prefill_ranks": 1', '"prefill_ranks": 2', "config.prefill_ranks"),
        ("apart", '"rank": 1', '"rank": 0', "request 'r000' has rank 0, which only prefills"),
        ("apart", '"prefill_rank": 0', '"prefill_rank": 1', "request 'r000' has prefill_rank 1"),
    ],
)
@pytest.mark.parametrize("is_a_recording", [False, True], ids=["scenario", "recording"])
def test_a_mistake_is_named(sample, old, new, cause, is_a_recording):
    path = record(Reference, SAMPLES[sample])[0] if is_a_recording else saved(SAMPLES[sample])
    values = path.read_text().splitlines() if is_a_recording else [path.read_text()]
    text = "".join(f"{json.dumps(json.loads(value))}\n" for value in values)
    assert old in text
    path.write_text(text.replace(old, new, 1))
    command = ["check", path] if is_a_recording else ["replay", path, "--engine", "reference"]
    result = stepcheck(*command)
    assert (result.exit_code, result.output.count("\n")) == (2, 1), result.output
    assert re.search(cause, result.output), result.output


@pytest.mark.parametrize(
    ("field", "values"),
    [("transfer_delays", [-1]), ("transfer_delays", [10**9]), ("transfer_failures", [-1])],
)
def test_a_transfer_s_script_is_checked(field, values):
    with pytest.raises(ValueError, match=field):
        scenario_file.from_json(scenario_file.to_json(OFFLOAD) | {field: values})
