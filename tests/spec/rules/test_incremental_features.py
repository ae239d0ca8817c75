"""With caches, media or transfers too, short cuts change no verdict, and a decode stays cheap."""

import sys
from collections import Counter
from random import Random

import pytest
from attrs import evolve

from stepcheck import Cache, Config, Item, Scenario, ScriptedRequest, State, Transfer
from stepcheck.engines.target import Target
from stepcheck.generators.scenario import generate
from stepcheck.run.runner import Streamer, new_checker, play
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Shape
from stepcheck_adapters.reference import Reference
from stepcheck_spec.events import Ran, Stepped
from stepcheck_spec.features.caches import memory
from stepcheck_spec.features.transfers.memory import Reader
from stepcheck_spec.features.transfers.notices import TransferEnded, TransferStarted
from tests import unusual
from tests.spec.rules.naive_caches import NaiveCaches

DAMAGES_PER_RUN = 6
LAYERS = "sliding_window", "local_attention", "recurrent_state", "drafter_cache"


def events_of(engine, scenario):
    events = []
    assert play(engine, scenario, Streamer(events.append)).violation is None
    return events


def drawn(engine, seed, on, off):
    shape = Shape(load=loads.TINY if seed % 2 else loads.REPEATED, on=on, off=off)
    scenario = generate(Target("engine", engine), Choices(seed), shape)
    return scenario.config, events_of(engine, scenario)


def misaddressed(entry, blocks, random):
    if isinstance(entry, State):
        writes = [(length, random.choice(blocks)) for length, _ in entry.writes]
        return evolve(entry, **random.choice([{"read": random.choice(blocks)}, {"writes": writes}]))
    names = [name for name in ("blocks", "slots", "write_slots") if getattr(entry, name)]
    table = list(getattr(entry, name := random.choice(names)))
    table[random.choice([-1, random.randrange(len(table))])] = random.choice([*blocks, None])
    return evolve(entry, **{name: table})


def damaged(events, random):
    at = random.choice([at for at, e in enumerate(events) if isinstance(e, Ran) and e.batch.rows])
    batch, blocks = events[at].batch, range(8)
    if random.random() < 0.2:
        batch = evolve(batch, copies=[random.choices(blocks, k=2)])
    else:
        rows = list(batch.rows)
        row = rows[index := random.randrange(len(rows))]
        caches = list(row.caches)
        caches[cache] = misaddressed(caches[cache := random.randrange(len(caches))], blocks, random)
        rows[index] = evolve(row, caches=caches)
        batch = evolve(batch, rows=rows)
    return [*events[:at], evolve(events[at], batch=batch), *events[at + 1 :]]


@pytest.mark.parametrize("engine", [Reference, unusual.Layered, unusual.Ring])
def test_with_caches_the_checker_agrees_with_one_that_reads_everything(engine, monkeypatch):
    monkeypatch.setattr(memory, "_CROWD", 1)
    off = {"media", "data_parallel", "offload", "disaggregation", "soak", "oversize", "abort"}
    profile, seen = evolve(engine.profile, promises=()), Counter()
    plain = type("Plain", (engine,), {"profile": profile})
    for seed in range(40):
        random = Random(seed)
        on = {random.choice([name for name in LAYERS if name in profile.features])}
        config, sound = drawn(plain, seed, on, off)
        has_rows = any(event.batch.rows for event in sound if isinstance(event, Ran))
        for _ in range(DAMAGES_PER_RUN * has_rows):
            checker, naive, broken = new_checker(plain, config), NaiveCaches(config), None
            for event in damaged(sound, random):
                checker.feed(event)
                if broken := checker.violation:
                    assert broken.clause == "pool" or broken.rule == naive.hear(event), seed
                    break
                assert naive.hear(event) is None, seed
            seen[broken and broken.clause] += 1
    assert seen.keys() >= {None, "address", "clash", "foreign", "unwritten"}


def test_with_transfers_no_verdict_depends_on_what_was_verified_before():
    seen = Counter()
    for seed in range(60):
        random = Random(seed)
        config, events = drawn(Reference, seed, {"offload"}, {"disaggregation", "soak"})
        pair = random.randrange(config.host_blocks), random.randrange(min(config.num_blocks, 4))
        stray = Transfer("host 0", 0, [pair], after_batches=random.random() < 0.5)
        at = random.randrange(len(events) // 2 + 1)
        events.insert(at + random.randrange(6), TransferEnded(10**6, random.random() < 0.7))
        events.insert(at, TransferStarted(10**6, stray))
        quick, thorough = new_checker(Reference, config), new_checker(Reference, config)
        for event in events:
            quick.feed(event)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Reader, "verified", property(lambda self: 0, lambda self, value: None))
            for event in events:
                thorough.feed(event)
        assert quick.violation == thorough.violation, seed
        seen[quick.violation and quick.violation.clause] += 1
    assert seen.keys() >= {None, "spoiled"}


def lines_run(work):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += event == "line"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def cost_of_decodes(context, media=(), **switches):
    """The lines of Python that the checker runs for 48 decodes, which cross three blocks' edges."""
    config = Config(4096, 1, 16, 1024, context + 64, prefix_cache=True, **switches)
    request = ScriptedRequest("a", [6] * context, 64, media=media)
    events = events_of(Reference, Scenario(config, [request]))
    ends = [at for at, event in enumerate(events) if isinstance(event, Stepped)]
    checker = new_checker(Reference, config)
    for event in events[: ends[4]]:
        checker.feed(event)
    steps = 16 if config.draft_tokens else 48
    return lines_run(lambda: [checker.feed(event) for event in events[ends[4] : ends[4 + steps]]])


@pytest.mark.parametrize(
    "switches",
    [
        {"caches": [Cache()]},
        {"caches": [Cache(kind="window", span=1000)]},
        {"caches": [Cache(kind="chunk", span=1000)]},
        {"caches": [Cache(kind="state")]},
        {"caches": [Cache(lookahead=1)], "draft_tokens": 2},
        {"media": [Item("x", 0, 32)], "encoder_cache": 32},
        {"host_blocks": 1024},
    ],
    ids=["full", "window", "chunk", "state", "drafter", "media", "offload"],
)
def test_a_decode_costs_the_checker_the_same_at_any_context(switches):
    short, long = (cost_of_decodes(context, **switches) for context in (32, 2992))
    assert 0 < long < 1.3 * short
