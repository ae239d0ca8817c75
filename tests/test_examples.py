"""The examples do what they say."""

from attrs import evolve

from examples.minimal_engine import MinimalEngine
from examples.static_batcher import StaticBatcher
from stepcheck import Config, Scenario
from stepcheck.run.runner import play
from stepcheck_spec.rules.catalogue import CORE
from stepcheck_spec.scenario import ScriptedRequest
from tests.unusual.scenarios import draw_scenario

NEWCOMER = Scenario(
    Config(
        max_batch_tokens=64, max_batch_requests=2, block_size=4, num_blocks=32, max_model_len=64
    ),
    [ScriptedRequest("a", [2, 3], 40), ScriptedRequest("b", [4, 5], 1, arrives=1)],
)


def outcomes(engine):
    return [play(engine, draw_scenario(engine, seed)) for seed in range(300)]


def test_the_minimal_engine_conforms():
    played = outcomes(MinimalEngine)
    assert {outcome.violation for outcome in played} == {None}
    exercised = set().union(*(outcome.exercised for outcome in played))
    assert exercised == {rule.id for rule in CORE if rule.needs is None}


def test_only_the_static_batcher_keeps_a_newcomer_waiting():
    assert play(MinimalEngine, NEWCOMER).violation is None
    assert play(StaticBatcher, NEWCOMER).violation.rule == "continuous-admission"


def test_the_static_batcher_breaks_nothing_else():
    class Excused(StaticBatcher):
        profile = evolve(StaticBatcher.profile, waivers={"continuous-admission": "it is static"})

    played = outcomes(Excused)
    assert {outcome.violation for outcome in played} == {None}
    assert any(outcome.waived for outcome in played)
