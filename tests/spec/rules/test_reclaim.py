"""reclaim, and the last request."""

from attrs import evolve

from examples.minimal_engine import MinimalEngine
from stepcheck import Output, Scenario
from stepcheck.run.runner import play
from tests.spec.rules.cases import clause, exercises
from tests.spec.rules.script import (
    CONFIG,
    PATIENCE,
    A,
    ask,
    decode,
    decodes,
    free,
    idle,
    prefill,
    replay,
    row,
    say,
)

BRIEF = ask("a", 3, max_tokens=1)
SERVED = [prefill(BRIEF), say(BRIEF, 0, 1, "length")]
ONE_REQUEST = Scenario(evolve(CONFIG, num_blocks=4), [A])


class Discreet(MinimalEngine):
    """Reports no free blocks, so that only the last request can show a leak."""

    def step(self):
        return evolve(super().step(), free_blocks=None)


class Leaks(Discreet):
    def release(self, sequence):
        del sequence.blocks[:1]
        super().release(sequence)


class LeaksAndRejects(Leaks):
    def submit(self, request):
        if len(request.prompt) > len(self.free) * self.config.block_size:
            self.outputs.append(Output(request.id, finish="rejected"))
        else:
            super().submit(request)


class LeaksAndRaises(Leaks):
    def reserve(self, sequence, length):
        if not super().reserve(sequence, length):
            raise MemoryError
        return True


class LeaksSeats(Discreet):
    def release(self, sequence):
        super().release(sequence)
        self.schedule = lambda: ([], {})


@clause("reclaim", "blocks", legal=[PATIENCE], illegal=[PATIENCE + 1])
def test_blocks_come_back_within_patience(steps):
    return replay([BRIEF], SERVED, *[[free(31)]] * steps, [free(32)])


@clause("reclaim", "blocks", legal=[PATIENCE], illegal=[PATIENCE + 1])
def test_an_aborted_request_gives_its_blocks_back(steps):
    return replay([evolve(A, aborts=1)], [prefill(A)], *[[free(31)]] * steps, [free(32)])


@clause("reclaim", "blocks", legal=[True], illegal=[False])
def test_only_quiet_steps_count_against_a_late_free(prefilling):
    other = ask("b", 8, max_tokens=7)  # four blocks at full length, and five are in use
    start = 1 if prefilling else 8
    steps = [[row(other, at, at + 1), free(27)] for at in range(start, start + PATIENCE + 1)]
    return replay([BRIEF, other], [*SERVED, row(other, 0, start)], *steps, chunked_prefill=True)


@clause("reclaim", "blocks", legal=[(2, 0), (3, 1)], illegal=[(3, 0), (4, 1)])
def test_a_request_holds_at_most_its_full_length(case):
    used, ahead = case
    request = ask("a", 3, max_tokens=4)
    return replay([request], [free(32 - used)], overlap=ahead, draft_tokens=ahead)


@clause("reclaim", "blocks", legal=[(1, 0), (2, 1)], illegal=[(0, 0), (1, 1), (2, 2)])
def test_a_preempted_request_s_old_blocks_may_outlast_it_while_they_are_in_flight(case):
    overlap, later = case
    request = ask("a", 8, max_tokens=1)  # three blocks at full length
    twice = [[row(request, 0, 4), free(27)], *[[free(27)]] * later]
    return replay([request], [row(request, 0, 4)], *twice, overlap=overlap, chunked_prefill=True)


@clause("reclaim", "after-finish", legal=[(0, 0), (2, 2)], illegal=[(1, 0), (3, 2)])
def test_rows_after_the_finish(case):
    rows, overlap = case
    return replay([BRIEF], SERVED, *decodes(BRIEF, rows), overlap=overlap)


@clause("reclaim", "after-abort", legal=[PATIENCE - 1], illegal=[PATIENCE])
def test_rows_after_an_abort(steps):
    return replay([evolve(A, aborts=1)], [prefill(A)], *idle(steps), [decode(A)])


@clause(
    "reclaim",
    "last-request",
    legal=[MinimalEngine, Discreet],
    illegal=[Leaks, LeaksAndRejects, LeaksAndRaises, LeaksSeats],
)
def test_the_last_request_finds_a_hidden_leak(engine):
    return play(engine, ONE_REQUEST)


@exercises("reclaim", no=[(Discreet, 32)], yes=[(Discreet, 4), (MinimalEngine, 32)])
def test_reclaim_needs_moving_counts_or_a_full_pool(case):
    engine, blocks = case
    return play(engine, Scenario(evolve(CONFIG, num_blocks=blocks), [A]))


def test_the_last_request_is_the_largest_that_fits_and_is_new():
    submitted = []

    class Reserves(MinimalEngine):
        @classmethod
        def largest_request(cls, config):
            return 13

        def submit(self, request):
            submitted.append(request)
            super().submit(request)

    assert play(Reserves, ONE_REQUEST).violation is None
    first, last = submitted
    assert len(last.prompt) + last.max_tokens == 13
    assert last.id != first.id
    assert len(last.id) == len(first.id)
    assert last.prompt[0] != first.prompt[0]
