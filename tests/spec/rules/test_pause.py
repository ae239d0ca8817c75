"""pause, and what a pause does to the other rules."""

from attrs import evolve

from stepcheck import Batch, Output
from stepcheck_spec.scenario import Pause
from tests.spec.rules.cases import clause, exercises
from tests.spec.rules.script import (
    PATIENCE,
    A,
    B,
    decode,
    decodes,
    idle,
    paused,
    prefill,
    replay,
    row,
)

KEEP, ABORT, WAIT = (Pause(1, mode, lasts=1) for mode in ("keep", "abort", "wait"))
ON_BOTH = [Batch([]), Batch([], rank=1)]


@clause("pause", "newcomer", legal=[1], illegal=[2])
def test_a_request_that_comes_during_a_pause_waits(arrives):
    requests = [A, evolve(B, arrives=arrives)]
    return replay(requests, [prefill(A)], [decode(A)], [prefill(B)], pauses=[WAIT])


@clause("pause", "still", legal=[[]], illegal=[[decode(A)], [Batch([])]])
def test_a_paused_rank_runs_nothing_until_the_resume(meanwhile):
    script = [prefill(A)], [paused()], meanwhile, [decode(A)]
    return replay([A], *script, pauses=[KEEP])


@clause("pause", "together", legal=[[]], illegal=[ON_BOTH])
def test_no_rank_goes_on_without_one_that_has_paused(meanwhile):
    return replay([A], ON_BOTH, [paused(1)], meanwhile, pauses=[KEEP], ranks=2)


@clause("pause", "completes", legal=[PATIENCE], illegal=[PATIENCE + 1])
def test_a_pause_completes_in_time(steps):
    return replay([A], [prefill(A)], *decodes(A, steps), [paused()], pauses=[KEEP])


@clause("pause", "completes", legal=[PATIENCE - 1], illegal=[PATIENCE])
def test_a_pause_that_waits_has_time_while_requests_run(steps):
    script = [prefill(A)], *decodes(A, PATIENCE + 2), *idle(steps), [paused()]
    return replay([A], *script, pauses=[WAIT])


@clause("pause", "completes", legal=[[0, 1]], illegal=[[0], [0, 2]])
def test_every_rank_must_pause(ranks):
    steps = [[paused(*ranks)]] * (PATIENCE + 1)
    return replay([A], *steps, pauses=[Pause(0, lasts=9)], ranks=2)


@clause("pause", "told", legal=[[Output("a", finish="aborted")]], illegal=[[]])
def test_the_clients_of_aborted_requests_are_told(outputs):
    return replay([A], [prefill(A)], [paused(), *outputs], pauses=[ABORT])


@clause(
    "pause",
    "drains",
    legal=[
        (row(A, 0, 4), {}),  # It had been preempted.
        (decode(A), {"prefix_cache": True}),
        (decode(A), {"priority": True}),
        (decode(A), {"num_blocks": 3}),
    ],
    illegal=[(decode(A), {})],
)
def test_a_pause_that_waits_leaves_nothing_running(case):
    next_row, config = case
    return replay([A], [prefill(A)], [paused()], [], [next_row], pauses=[WAIT], **config)


@clause("progress", "stall", legal=[PATIENCE - 1], illegal=[PATIENCE + 1])
def test_a_long_pause_is_no_stall_but_the_engine_must_move_after_it(steps):
    long = Pause(1, lasts=3 * PATIENCE)
    return replay([A], [prefill(A)], [paused()], *idle(long.lasts + steps), pauses=[long])


@exercises("pause", no=[5], yes=[0])
def test_a_pause_of_an_idle_engine_proves_little(arrives):
    return replay([evolve(A, arrives=arrives)], [], [paused()], pauses=[KEEP])
