"""Faults with no upstream thread, most of which need a rare situation.

Held out: do not read these while tuning the search.
"""

from benchmarks.faults.bases import Opaque
from benchmarks.faults.notation import (
    ADAPTER,
    BLOCKS,
    CACHE,
    CORRUPTED,
    LEAKED,
    MINIMAL,
    MISPLACED,
    ORDER,
    PLAN,
    POLICIES,
    QUEUES,
    SCHEDULER,
    STARVED,
    STATE,
    VOTES,
    ask,
    case,
)
from benchmarks.faults.patch import Edit, Fault
from examples.minimal_engine import MinimalEngine
from stepcheck_adapters.reference import PhasedReference, Reference

FAULTS = (
    Fault(
        "hash_omits_last_token",
        "The slice that is hashed stops one token short of the block's end.",
        Reference,
        [
            Edit(
                CACHE,
                "state.identity(index * size, (index + 1) * size + ahead)",
                "state.identity(index * size, (index + 1) * size - 1)",
            )
        ],
        {"kv-integrity"},
        case(ask((2, 3, 4)), ask((2, 5, 4)), prefix_cache=True),
        held_out=True,
    ),
    Fault(
        "eviction_keeps_hash",
        "An evicted block can still be found under its old hash.",
        Reference,
        [Edit(BLOCKS, "del self._block_of[self._hash_of.pop(block)]", "del self._hash_of[block]")],
        CORRUPTED,
        case(ask((2, 3, 4)), ask(5, at=1), ask((2, 3, 4), at=2), blocks=3, prefix_cache=True),
        held_out=True,
    ),
    Fault(
        "block_table_of_bytes",
        "The block table is sent as unsigned bytes.",
        Reference,
        [
            Edit(
                CACHE,
                "tokens + drafts, state.blocks,",
                "tokens + drafts, [block & 0xFF for block in state.blocks],",
            )
        ],
        {"kv-integrity"},
        case(ask(260), block_size=1, blocks=300, budget=300, model_len=300),
        held_out=True,
    ),
    Fault(
        "summed_ballots_overflow",
        "Ballots are summed in fields of two bits, which four ranks overflow.",
        Reference,
        [
            Edit(VOTES, "0b01, 0b10", "0b0001, 0b0100"),
            Edit(VOTES, "any(ballot & prefill for ballot in ballots)", "sum(ballots) & 0b0011"),
            Edit(VOTES, "any(ballot & decode for ballot in ballots)", "sum(ballots) & 0b1100"),
        ],
        {"dp-step-type"},
        case(*[ask(2, rank=rank) for rank in range(4)], ranks=4),
        held_out=True,
    ),
    Fault(
        "resume_with_two_in_flight",
        "The wait before a resume allows for one result in flight, but not for more.",
        Reference,
        [Edit(PLAN, "if state.in_flight:  # It was", "if state.in_flight == 1:  # It was")],
        MISPLACED | STARVED,
        case(*[ask(2, 8)] * 2, block_size=4, blocks=3, overlap=2),
        held_out=True,
    ),
    Fault(
        "reset_stops_at_first_rank",
        "The first rank to agree to a reset ends the loop over the ranks.",
        Reference,
        [Edit(ADAPTER, "all(scheduler.reset_cache()", "any(scheduler.reset_cache()")],
        {"kv-integrity"},
        case(
            ask((2, 3, 4), rank=1),
            ask((2, 3, 4), at=4, rank=1),
            resets=(3,),
            ranks=2,
            prefix_cache=True,
        ),
        held_out=True,
    ),
    Fault(
        "abort_misses_preempted",
        "An abort finds running and new requests, but not preempted ones.",
        Reference,
        [
            Edit(
                SCHEDULER,
                "if state := self._open.get(request_id):",
                "if (state := self._open.get(request_id)) and (state.blocks or not state.output):",
            )
        ],
        LEAKED | {"no-token-after-abort"},
        case(ask(2, 44), ask(2, 44, aborts=25), blocks=24, budget=48),
        held_out=True,
    ),
    Fault(
        "negative_priority_clamped",
        "A priority below zero counts as zero.",
        Reference,
        [Edit(ORDER, "return request.priority", "return max(request.priority, 0)")],
        {"priority-order", "bounded-wait"},
        case(ask(1), ask(1, priority=-1), seats=1, priority=True),
        held_out=True,
    ),
    Fault(
        "lookup_stops_at_16_blocks",
        "The prefix lookup reads only its first page of 16 hashes.",
        Reference,
        [Edit(CACHE, "state.hashes[:count]", "state.hashes[: min(count, 16)]")],
        {"prefix-reuse"},
        case(
            ask((2,) * 20),
            ask((2,) * 20, at=2),
            block_size=1,
            blocks=64,
            budget=24,
            prefix_cache=True,
        ),
        held_out=True,
    ),
    Fault(
        "full_pool_ends_request",
        "A decode that finds no block and no victim is ended as if at its length.",
        MinimalEngine,
        [
            Edit(
                MINIMAL,
                "                return False",
                "                if sequence.computed >= len(sequence.request.prompt):\n"
                "                    self.outputs.append(Output(sequence.request.id, "
                'finish="length"))\n'
                "                return False",
            ),
            Edit(
                MINIMAL,
                "        outputs, self.outputs =",
                "        for output in self.outputs:\n"
                "            self.abort(output.request_id) if output.finish else None\n"
                "        outputs, self.outputs =",
            ),
        ],
        {"refusal", "exclusion-reason"},
        case(*[ask(2, 3)] * 2, blocks=3),
        held_out=True,
    ),
    Fault(
        "abort_in_flight_leaks_unseen",
        "An abort leaves the last block to a result in flight, which never frees it.",
        Opaque,
        [
            Edit(
                CACHE,
                "self.pool.release(state.blocks)",
                'busy = state.in_flight and state.finish == "aborted"\n'
                "        self.pool.release(state.blocks[:-1] if busy else state.blocks)",
            )
        ],
        LEAKED,
        case(ask(2, 4, aborts=1), blocks=4, overlap=1),
        held_out=True,
    ),
    Fault(
        "preemption_leaks_a_seat",
        "A seat is given back when a request ends, but not when it is preempted.",
        Opaque,
        [
            Edit(QUEUES, "self.cache = cache", "self.cache = cache\n        self.seats_taken = 0"),
            Edit(
                QUEUES,
                "self.cache.admit(state, prefix)",
                "self.cache.admit(state, prefix)\n        self.seats_taken += 1",
            ),
            Edit(
                QUEUES,
                "self.cache.release(state)",
                "self.seats_taken -= bool(state.blocks and state.finish)\n"
                "        self.cache.release(state)",
            ),
            Edit(
                PLAN,
                "len(self.queues.running) == self.config.max_batch_requests",
                "self.queues.seats_taken == self.config.max_batch_requests",
            ),
        ],
        STARVED,
        case(*[ask(2, 5)] * 2, *[ask(1, at=50)] * 2, seats=2, blocks=4),
        held_out=True,
    ),
    Fault(
        "abort_reaches_first_rank",
        "An abort is sent to rank 0, wherever the request is.",
        Reference,
        [
            Edit(
                ADAPTER,
                "for rank in [self._router] if self._router else self._ranks:\n            "
                "rank.abort",
                "self._ranks[0].abort",
            )
        ],
        LEAKED | {"fcfs", "priority-order", "no-token-after-abort"},
        case(ask(1, 40, aborts=1, rank=1), budget=48, ranks=2),
        held_out=True,
    ),
    Fault(
        "stream_offset_wraps",
        "The count of tokens already streamed is kept in one byte.",
        Reference,
        [Edit(STATE, "reported = len(self.output)", "reported = len(self.output) & 0xFF")],
        {"output"},
        case(ask(1, 260), blocks=140, model_len=280, budget=280),
        held_out=True,
    ),
    Fault(
        "watermark_stops_own_prefill",
        "The watermark holds back the very prefill whose blocks are above it.",
        PhasedReference,
        [
            Edit(
                POLICIES,
                "plan.queues.running):\n            return True",
                "plan.queues.running):\n            return not self._above_watermark(plan)",
            )
        ],
        STARVED,
        case(ask(6), budget=2, blocks=4, chunked_prefill=True, options={"watermark": 0.5}),
        held_out=True,
    ),
)
