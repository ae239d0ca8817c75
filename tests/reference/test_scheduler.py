import subprocess
import sys
from functools import partial

import pytest

from stepcheck_reference import Scheduler, shortest_prompt
from stepcheck_reference.state import RequestState
from stepcheck_spec.records import Exclusion, Request

from .toys import finishes, play, request, start, tokens


@pytest.mark.parametrize(
    ("limits", "why"),
    [
        ({"max_batch_tokens": 8}, Exclusion("token-budget", 5, 4)),
        ({"max_batch_tokens": 4, "chunked_prefill": True}, Exclusion("token-budget", 1, 0)),
        ({"max_batch_requests": 1}, Exclusion("request-limit", 1, 0)),
        ({"num_blocks": 4}, Exclusion("cache-capacity", 3, 2)),
    ],
)
def test_the_head_of_the_queue_gets_the_numbers_and_nobody_overtakes_it(limits, why):
    scheduler, _ = start(Scheduler, **limits)
    [step] = play(scheduler, 1, request("a", 4, 2), request("b", 5, 2), request("c", 1, 1))
    assert step.excluded == {"b": why, "c": Exclusion("queued")}


def test_decodes_come_first_and_a_chunk_takes_the_rest():
    scheduler, model = start(Scheduler, max_batch_tokens=4, chunked_prefill=True)
    play(scheduler, 2, request("a", 1, 5), request("b", 9, 1))
    assert model.rows() == {"a": (1, (101,)), "b": (3, (203, 204, 205))}
    assert model.kinds() == "pm"


def test_the_least_urgent_is_preempted_and_recomputes_its_output_too():
    scheduler, model = start(Scheduler, num_blocks=3, priority=True)
    steps = play(scheduler, 1, request("a", 1, 4, priority=1))
    steps += play(scheduler, 6, request("b", 2, 3))
    assert steps[2].excluded == {"a": Exclusion("cache-capacity", 2, 1)}
    assert model.rows(4) == {"a": (0, (100, 101, 102))}
    assert tokens(steps, "a") == [101, 102, 103, 104]


def test_a_prefix_is_shared_in_the_step_that_writes_it_but_not_across_namespaces():
    scheduler, model = start(Scheduler, prefix_cache=True)
    same = partial(Request, prompt=(2, 3, 4, 5), max_tokens=1)
    play(scheduler, 1, same("a"), same("b"), same("c", namespace="None"))
    assert [row.start for row in model.batches[0].rows] == [0, 2, 0]


def test_a_hit_that_nobody_holds_counts_against_the_free_blocks():
    scheduler, _ = start(Scheduler, prefix_cache=True, num_blocks=4)
    play(scheduler, 1, request("a", 4, 1))
    [step] = play(scheduler, 1, request("b", 3, 2), Request("c", range(100, 105), 1))
    assert step.excluded == {"c": Exclusion("cache-capacity", 3, 2)}


def test_a_reset_is_refused_while_busy_and_forgets_the_prefixes_when_idle():
    scheduler, model = start(Scheduler, prefix_cache=True)
    play(scheduler, 1, request("a", 5, 2))
    assert not scheduler.reset_cache()
    play(scheduler, 1)
    assert scheduler.reset_cache()
    play(scheduler, 1, request("a", 5, 2))
    assert model.batches[-1].rows[0].start == 0


def test_a_rejected_draft_is_overwritten_and_no_draft_passes_max_tokens():
    scheduler, model = start(Scheduler, draft_tokens=2)
    steps = play(scheduler, 3, request("a", 1, 5))
    assert model.rows(1) == {"a": (1, (101, 102, 0))}
    assert model.rows(2) == {"a": (3, (103, 104))}
    assert tokens(steps, "a") == [101, 102, 103, 104, 105]


def test_drafts_are_cut_to_the_cache_rather_than_preempt():
    scheduler, model = start(Scheduler, draft_tokens=2, num_blocks=3)
    play(scheduler, 2, request("a", 1, 5), request("b", 3, 2))
    assert model.rows() == {"a": (1, (101,)), "b": (3, (203,))}


@pytest.mark.parametrize("overlap", [1, 2, 5])
def test_a_stand_in_token_reaches_the_rows_but_not_the_output_or_the_cache(overlap):
    scheduler, model = start(Scheduler, overlap=overlap, prefix_cache=True)
    answer = model.answer
    model.newest_token = lambda results, row: -results[row].tokens[-1]
    model.answer = lambda row: answer(type(row)(row.request_id, row.start, map(abs, row.tokens)))
    steps = play(scheduler, 4 + overlap, request("a", 1, 4))
    assert [row.tokens for batch in model.batches for row in batch.rows] == [
        (100,),
        (-101,),
        (-102,),
        (-103,),
    ]
    assert tokens(steps, "a") == [101, 102, 103, 104]
    play(scheduler, 1, Request("b", range(100, 105), 1))
    assert model.rows() == {"b": (4, (104,))}


def test_with_drafts_a_request_waits_for_its_result():
    scheduler, _ = start(Scheduler, overlap=2, draft_tokens=1)
    steps = play(scheduler, 4, request("a", 1, 9))
    waits = {"a": Exclusion("in-flight")}
    assert [step.excluded for step in steps] == [{}, waits, waits, {}]


def test_a_result_in_flight_does_not_land_on_a_new_request_with_the_same_id():
    scheduler, _ = start(Scheduler, overlap=1)
    play(scheduler, 1, request("a", 1, 3))
    scheduler.abort("a")
    assert tokens(play(scheduler, 3, Request("a", [7], 2)), "a") == [8, 9]


def test_the_order_is_swappable():
    scheduler, _ = start(partial(Scheduler, order=shortest_prompt), max_batch_requests=1)
    steps = play(scheduler, 3, request("a", 3, 1), request("b", 1, 1), request("c", 2, 1))
    assert list(finishes(steps)) == ["b", "c", "a"]


def test_a_scheduler_is_not_idle_until_it_has_reported_a_refusal():
    scheduler, _ = start(Scheduler, max_model_len=4)
    scheduler.submit(request("a", 4, 1))
    assert not scheduler.idle
    assert finishes(play(scheduler, 1)) == {"a": "rejected"}
    assert scheduler.idle


def test_rows_share_one_block_table_until_it_grows():
    scheduler, model = start(Scheduler, block_size=4)
    play(scheduler, 3, request("a", 3, 5))
    first, second, third = (batch.rows[0].blocks for batch in model.batches)
    assert first is second
    assert third == (*first, 1)


def test_tokens_are_sliced_across_the_end_of_the_prompt():
    state = RequestState(request("a", 3, 9), (0, 0), output=[7, 8, 9])
    whole = (100, 101, 102, 7, 8, 9)
    assert all(state.tokens(i, j) == whole[i:j] for i in range(7) for j in range(i, 7))


def test_misuse_is_refused():
    with pytest.raises(ValueError, match="needs a group"):
        start(Scheduler, ranks=2)
    with pytest.raises(ValueError, match="'a' is already open"):
        play(start(Scheduler)[0], 0, request("a", 1, 1), request("a", 1, 1))


def test_one_rank_needs_neither_greenlet_nor_torch():
    program = """
import sys
sys.modules["greenlet"] = sys.modules["torch"] = None
from stepcheck_adapters.reference import Reference
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Config

class Idle(Executor):
    def run(self, batch):
        return []

assert Reference(Config(1, 1, 1, 3, 3), Idle()).step().free_blocks == (3,)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
