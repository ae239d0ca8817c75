"""Overlap and drafts, against calculations by hand."""

import pytest
from pytest import approx

from tests.command import stepcheck
from tests.conformance.workload.support import ROUND, simulate, vidur


@pytest.mark.parametrize("overlap", [0, 1, 2])
def test_a_token_comes_at_the_end_of_its_own_batch(overlap):
    """Each prompt fills a batch of 0.9 s. Overlap hides the host's 0.01 s for the second."""
    flags = *ROUND, "--max-batch-tokens", 80, "--overlap", overlap
    got = simulate(vidur((0, 80, 1), (0, 80, 1)), *flags)
    second = 1.79 if overlap else 1.8
    assert (got["first_token_median"], got["first_token_p99"]) == (0.9, second)
    assert got["modelled_seconds"] == approx(second)


@pytest.mark.parametrize(
    ("overlap", "host_ms", "between"),
    [(0, 40, 0.11), (1, 0, 0.11), (1, 40, 0.07), (2, 40, 0.07), (1, 90, 0.09)],
)
def test_with_overlap_the_slower_of_host_and_device_sets_the_pace(overlap, host_ms, between):
    got = simulate(vidur((0, 1, 20)), *ROUND, "--overlap", overlap, "--host-ms", host_ms)
    assert got["between_tokens_median"] == between


def test_an_arrival_queues_behind_the_batch_in_flight():
    """The batches end at 0.11, 0.21 and 0.32. The second is launched before b comes at 0.05."""
    got = simulate(vidur((0, 1, 9), (0.05, 1, 1)), *ROUND, "--overlap", 1)
    assert got["first_token_p99"] == 0.27
    waits = {"not yet submitted": 0.06, "behind a batch in flight": 0.09}
    assert {why: got["waiting_seconds"][why] for why in waits} == approx(waits)


def test_collecting_the_last_result_does_not_hold_up_the_next_request():
    got = simulate(vidur((0, 1, 1), (0.12, 1, 1)), *ROUND, "--overlap", 1)
    assert got["first_token_p99"] == 0.11


def test_the_host_s_time_is_part_of_the_batch_s():
    assert "part of --batch-ms" in simulate(vidur((0, 1, 1)), "--host-ms", 21, status=2)


@pytest.mark.parametrize("rate", [0, 0.3, 0.8, 1])
def test_drafts_are_right_at_the_given_rate(rate):
    got = simulate(vidur((0, 1, 2000)), "--draft-tokens", 2, "--draft-acceptance", rate)
    assert 2000 / got["rows"] == approx(1 + rate + rate**2, rel=0.04)
    assert got["cost"]["draft_acceptance"] == rate


def test_all_that_is_modelled_is_printed():
    printed = stepcheck("simulate", vidur((0, 1, 1)), "--engine", "reference").stdout
    assert "Overlap can hide 2 ms" in printed
    assert "A draft is right 62.5% of the time" in printed
