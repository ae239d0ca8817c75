"""The checker's short cuts change no verdict, and forgetting raises no alarm."""

from collections import Counter
from random import Random

import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.faults import CATALOGUE
from stepcheck import Output
from stepcheck.run.runner import Streamer, new_checker, outcome_of, play
from stepcheck_adapters.reference import Reference
from stepcheck_spec import kv_shadow as memory
from stepcheck_spec import ledger
from stepcheck_spec.events import Ran, Stepped
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.history import History
from tests import unusual
from tests.spec.rules.naive import NaiveCache
from tests.spec.rules.script import PATIENCE, A, ask, decode, idle, prefill, replay, say
from tests.unusual.scenarios import draw_scenario

OTHERWISE = unusual.Hidden, unusual.Layered
SHOWING = [Reference, *(each for each in unusual.UNUSUAL if not issubclass(each, OTHERWISE))]
engines, seeds = st.sampled_from(SHOWING), st.integers(0, 2**32)
seeded = settings(max_examples=600, deadline=None, derandomize=True, database=None)


def damaged_run(engine, seed, *damages):
    random, events = Random(seed), []
    scenario = draw_scenario(engine, seed)
    play(engine, scenario, Streamer(events.append))
    for _ in range(random.randint(1, 3)):
        kind, damage = random.choice(damages)
        at = random.choice([at for at, event in enumerate(events) if isinstance(event, kind)])
        events[at : at + 1] = damage(events[at], scenario.config, random)
    return scenario.config, events


def with_a_row(ran, random, change):
    rows = list(ran.batch.rows)
    for at in random.sample(range(len(rows)), min(len(rows), 1)):
        rows[at] = change(rows[at])
    return [evolve(ran, batch=evolve(ran.batch, rows=rows))]


def misaddress(ran, config, random):
    def change(row):
        name = random.choice([n for n in ("blocks", "slots", "write_slots") if getattr(row, n)])
        table = list(getattr(row, name))
        others = [each for one in ran.batch.rows for each in getattr(one, name) or ()]
        table[random.choice([-1, random.randrange(len(table))])] = random.choice(
            [*others, *random.choices(range(config.num_blocks + 2), k=4)]
        )
        if name != "write_slots" and len(table) > 1 and random.random() < 0.1:
            table.pop()
        return evolve(row, **{name: table})

    return with_a_row(ran, random, change)


def copy(ran, config, random):
    blocks = [block for row in ran.batch.rows for block in row.blocks or ()]
    pair = random.choices([*blocks, random.randrange(config.num_blocks)], k=2)
    return [evolve(ran, batch=evolve(ran.batch, copies=[*ran.batch.copies, pair]))]


def reset(ran, config, random):
    return [CacheReset(True), ran]


def misshape(ran, config, random):
    def change(row):
        changes = [{"start": row.start + 1}, {"tokens": (9, *row.tokens[1:])}, {"num_drafts": 1}]
        return evolve(row, **random.choice([*changes, {"slots": [0]}, {"write_slots": [0]}]))

    return [ran, ran] if random.random() < 0.3 else with_a_row(ran, random, change)


def misreport(stepped, config, random):
    outputs = list(stepped.step.outputs)
    for output in outputs[:1]:
        others = [[], [output, output], [evolve(output, finish=None)], [Output("a", [9])]]
        outputs[:1] = random.choice(others)
    return [Stepped(evolve(stepped.step, outputs=outputs))]


def test_the_checker_agrees_with_one_that_reads_everything(monkeypatch):
    monkeypatch.setattr(memory, "_CROWD", 1)
    seen = Counter()

    @seeded
    @given(engines, seeds)
    def agree(engine, seed):
        config, events = damaged_run(
            engine, seed, *[(Ran, misaddress)] * 3, (Ran, copy), (Ran, reset)
        )
        checker, naive, broken = new_checker(engine, config), NaiveCache(config), None
        for event in events:
            checker.feed(event)
            broken = checker.violation and (checker.violation.rule, checker.violation.clause)
            assert broken == naive.hear(event)
            if broken:
                break
        seen[broken and broken[1]] += 1

    agree()
    assert seen.keys() == {None, "address", "pool", "clash", "foreign", "unwritten"}


@seeded
@given(engines, seeds)
def test_no_verdict_depends_on_a_row_being_steady_or_an_output_routine(engine, seed):
    config, events = damaged_run(
        engine, seed, (Ran, misshape), (Ran, misaddress), (Stepped, misreport)
    )
    quick, thorough = new_checker(engine, config), new_checker(engine, config)
    for event in events:
        quick.feed(event)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(History, "settle", lambda self, reported: False)
        for event in events:
            for tracked in thorough.ledger.requests.values():
                tracked.reach = 0
            thorough.feed(event)
    assert outcome_of(quick) == outcome_of(thorough)


@pytest.fixture
def forgetful(monkeypatch):
    monkeypatch.setattr(ledger, "REMEMBERED_TOKENS", 0)
    monkeypatch.setattr(memory, "_CROWD", 1)


@pytest.mark.parametrize("engine", [Reference, *unusual.UNUSUAL])
def test_forgetting_raises_no_alarm(engine, forgetful):
    for seed in range(15):
        scenario = draw_scenario(engine, seed)
        spread = [
            evolve(each, arrives=each.arrives + delay, aborts=each.aborts and each.aborts + delay)
            for each, delay in zip(
                scenario.requests, [0, 0, 60, 60, 120, 120, 180, 180], strict=False
            )
        ]
        assert play(engine, evolve(scenario, requests=spread)).violation is None, seed


def test_forgetting_hides_no_fault(forgetful):
    for fault in CATALOGUE:
        assert play(fault.engine(), fault.witness).violation.rule in fault.rules, fault.name


@pytest.mark.parametrize(
    ("aborts", "late", "broken"),
    [
        (None, "row", ("reclaim", "after-finish")),
        (None, "output", ("output", "once")),
        (1, "row", ("reclaim", "after-abort")),
        (1, "output", None),
    ],
)
def test_a_forgotten_request_must_stay_ended(forgetful, aborts, late, broken):
    a = evolve(A, max_tokens=1, aborts=aborts)
    first = [prefill(a)] if aborts else [prefill(a), say(a, 0, 1, "length")]
    last = decode(a) if late == "row" else Output("a", finish="aborted")
    violation = replay([a, ask("b", arrives=99)], first, *idle(PATIENCE + 3), [last]).violation
    assert (violation and (violation.rule, violation.clause)) == broken
