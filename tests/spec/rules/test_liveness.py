"""progress, continuous-admission and no-crash."""

from attrs import evolve

from examples.minimal_engine import MinimalEngine
from stepcheck import Batch, Scenario
from stepcheck.run.runner import new_checker, outcome_of, play
from stepcheck_spec.events import Crashed, Stepped
from tests.spec.rules.cases import clause, exercises
from tests.spec.rules.script import (
    CONFIG,
    PATIENCE,
    A,
    B,
    ask,
    decodes,
    exclude,
    free,
    idle,
    prefill,
    replay,
    row,
    say,
)


@clause("progress", "stall", legal=[PATIENCE - 1], illegal=[PATIENCE])
def test_a_stall(steps):
    return replay([A], [prefill(A)], *idle(steps))


@clause("progress", "stall", legal=[PATIENCE - 1], illegal=[PATIENCE])
def test_a_stall_is_counted_from_the_arrival(steps):
    return replay([evolve(A, arrives=10)], *idle(10 + steps))


@clause(
    "progress",
    "stall",
    legal=[prefill(B), say(A, 0, 1)],
    illegal=[Batch([]), say(A, 0, 0)],
)
def test_a_placeholder_or_an_empty_output_is_no_progress(item):
    return replay([A, B], [prefill(A)], *idle(PATIENCE - 1), [item])


def test_a_stall_quotes_the_engine_s_reason():
    outcome = replay([A], *[[exclude(a="watermark")]] * PATIENCE)
    assert outcome.violation.message.endswith("The engine's reason: watermark.")


@clause("progress", "livelock", legal=[90], illegal=[91])
def test_recomputing_is_bounded(times):
    request = ask("a", 4, max_tokens=3)  # 200 + 20 * 8 tokens are 90 prefills
    return replay([request], *[[prefill(request)]] * (1 + times))


@clause("progress", "livelock", legal=[90], illegal=[91])
def test_a_request_that_is_still_being_aborted_has_its_allowance_too(times):
    request = ask("a", 4, max_tokens=3, aborts=1)
    return replay([request], [prefill(request)], [Batch([prefill(request)])] * times)


@exercises("progress", no=[1], yes=[0])
def test_progress_needs_an_open_request(arrives):
    return replay([evolve(A, arrives=arrives)], [])


def keep_waiting(steps, first=A, **config):
    return replay([first, evolve(B, arrives=1)], [prefill(first)], *decodes(first, steps), **config)


@clause("continuous-admission", "admit", legal=[PATIENCE], illegal=[PATIENCE + 1])
def test_a_request_starts_within_patience(steps):
    return keep_waiting(steps)


@clause(
    "continuous-admission",
    "admit",
    legal=[
        {"max_batch_requests": 1},
        {"num_blocks": 15},
        {"max_batch_tokens": 7, "chunked_prefill": True},
    ],
    illegal=[
        {"max_batch_requests": 2},
        {"num_blocks": 16},
        {"max_batch_tokens": 8, "chunked_prefill": True},
    ],
)
def test_admission_is_due_only_with_plenty_of_room(config):
    return keep_waiting(PATIENCE + 1, **config)


@clause("continuous-admission", "admit", legal=[True], illegal=[False])
def test_admission_is_not_due_during_a_prefill(prefilling):
    long = ask("a", 8)
    start = 1 if prefilling else 8
    steps = [[row(long, at, at + 1)] for at in range(start, start + PATIENCE + 1)]
    return replay([long, B], [row(long, 0, start)], *steps, chunked_prefill=True)


@exercises("continuous-admission", no=[PATIENCE], yes=[PATIENCE + 1])
def test_admission_needs_a_batch_that_outlasts_patience(tokens_left):
    return keep_waiting(1, first=evolve(A, max_tokens=1 + tokens_left))


@clause(
    "no-crash",
    "raises",
    legal=["nothing"],
    illegal=["__init__", "submit", "abort", "reset_cache", "step", "close"],
)
def test_no_call_raises(call):
    def crash(*arguments):
        raise KeyError(call)

    engine = type("Raises", (MinimalEngine,), {"reset_cache": lambda self: False, call: crash})
    return play(engine, Scenario(CONFIG, [evolve(A, aborts=2)], cache_resets=[1]))


def judge(event):
    """A hang or an exit is seen from another process, which tells the checker."""
    checker = new_checker(MinimalEngine, CONFIG)
    checker.feed(event)
    return outcome_of(checker)


RETURNED = Stepped(free(CONFIG.num_blocks))


@clause("no-crash", "hangs", legal=[RETURNED], illegal=[Crashed("step", "hangs", "hung.")])
def test_no_call_hangs(event):
    return judge(event)


@clause("no-crash", "exits", legal=[RETURNED], illegal=[Crashed("step", "exits", "exited.")])
def test_no_call_exits(event):
    return judge(event)


@exercises("no-crash", no=[0], yes=[1])
def test_no_crash_needs_a_step(steps):
    return replay([A], *idle(steps))
