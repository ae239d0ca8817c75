"""Faults with no upstream thread, most of which need a rare situation."""

from benchmarks.faults.bases import Uncounted
from benchmarks.faults.notation import (
    ADAPTER,
    BLOCKS,
    CACHE,
    CORRUPTED,
    LEAKED,
    MINIMAL,
    MISPLACED,
    PAUSE,
    PLAN,
    POLICIES,
    QUEUES,
    SCHEDULER,
    STARVED,
    STATE,
    ask,
    case,
)
from benchmarks.faults.patch import Edit, Fault
from examples.minimal_engine import MinimalEngine
from stepcheck.scenarios.model import continuation
from stepcheck_adapters.reference import PhasedReference, Reference
from stepcheck_spec.records import PauseMode
from stepcheck_spec.scenario import Pause

FAULTS = (
    Fault(
        "hash_omits_parent",
        "A block's hash covers its place and its tokens, but not the blocks before it.",
        Reference,
        [
            Edit(
                CACHE,
                "hashes[-1] if hashes else _digest(repr((salt, state.request.namespace)).encode())",
                "repr((state.request.namespace, index)).encode()",
            )
        ],
        {"kv-integrity"},
        case(
            ask((2, 3, 4, 5, 9)),
            ask((6, 7, 4, 5, 9)),
            ask((6, 7, 4, 5, 9), at=1),
            prefix_cache=True,
        ),
    ),
    Fault(
        "hash_of_low_bytes",
        "Tokens are hashed as single bytes.",
        Reference,
        [
            Edit(
                CACHE,
                'array("q", state.identity(index * size, (index + 1) * size + ahead))',
                'array("B", [token & 0xFF for token in state.identity(index * size, (index '
                "+ 1) * size)])",
            )
        ],
        {"kv-integrity"},
        case(ask((10, 3, 4)), ask((266, 3, 4)), prefix_cache=True),
    ),
    Fault(
        "hash_ignores_order",
        "A block's hash does not depend on the order of its tokens.",
        Reference,
        [
            Edit(
                CACHE,
                "state.identity(index * size, (index + 1) * size + ahead)",
                "sorted(state.identity(index * size, (index + 1) * size))",
            )
        ],
        {"kv-integrity"},
        case(ask((2, 3, 4)), ask((3, 2, 4)), prefix_cache=True),
    ),
    Fault(
        "evictable_hit_is_gratis",
        "Admission counts an evictable block both as a hit and as free.",
        Reference,
        [Edit(CACHE, " + self.pool.count_evictable(prefix)", "")],
        {"no-crash"},
        case(
            ask((2, 3, 4, 5, 6)),
            ask(3, 2, at=2),
            ask((2, 3, 4, 5, 6), at=2),
            blocks=4,
            prefix_cache=True,
        ),
    ),
    Fault(
        "hit_stays_evictable",
        "A block that is hit stays on the eviction list.",
        Reference,
        [Edit(BLOCKS, "self._evictable.pop(block, None)", "pass")],
        CORRUPTED,
        case(ask((2, 3, 4)), ask((2, 3, 4), 3, at=2), ask(3, at=2), blocks=3, prefix_cache=True),
    ),
    Fault(
        "result_buffer_of_32_rows",
        "Results are read from a buffer that was sized for 32 rows.",
        Reference,
        [Edit(SCHEDULER, "launch.results[row]", "launch.results[row % 32]")],
        MISPLACED,
        case(*[ask(1)] * 40, budget=40, seats=40, blocks=40),
    ),
    Fault(
        "arrival_counter_wraps",
        "The arrival number is kept in one byte.",
        Reference,
        [Edit(SCHEDULER, "next(self._arrivals)", "next(self._arrivals) & 0xFF")],
        CORRUPTED | MISPLACED | {"fcfs", "priority-order", "request-limit"},
        case(*[ask(1, at=step) for step in range(255)], *[ask(1, at=255)] * 2, seats=1),
    ),
    Fault(
        "two_result_buffers",
        "A request remembers two results in flight, so a third row reads a stale token.",
        Reference,
        [
            Edit(
                SCHEDULER,
                "state.newest = results, row",
                "if state.in_flight <= 2:\n                state.newest = results, row",
            )
        ],
        MISPLACED,
        case(ask(2, 10), overlap=2),
    ),
    Fault(
        "resume_with_result_in_flight",
        "A preempted request resumes before its last result is back.",
        Reference,
        [Edit(PLAN, "if state.in_flight:  # It was", "if False:  # It was")],
        MISPLACED | STARVED,
        case(*[ask(2, 8)] * 2, block_size=4, blocks=3, overlap=1),
    ),
    Fault(
        "stop_missed_among_drafts",
        "Only the last token of a result is compared with the stop token.",
        Reference,
        [
            Edit(
                STATE,
                "if token in self.stop_tokens:",
                "if token == sampled.tokens[-1] and token in self.stop_tokens:",
            )
        ],
        {"output"},
        case(ask((101, 104), 8, stops_on=1), draft_tokens=1),
    ),
    Fault(
        "drafts_ignore_free_blocks",
        "Drafts are cut to the budget, but not to the free blocks.",
        Reference,
        [
            Edit(
                PLAN,
                "min(self.budget, room, state.tokens_left) - 1",
                "min(self.budget, state.tokens_left) - 1",
            )
        ],
        {"no-crash"},
        case(*[ask(2, 4)] * 2, block_size=1, blocks=6, draft_tokens=2),
    ),
    Fault(
        "reset_misses_unreclaimed",
        "A reset clears the evictable blocks, but not those of a request that just ended.",
        Reference,
        [
            Edit(
                SCHEDULER,
                "self._ended.clear()\n        self._queues = Queues(self._empty_cache(), "
                "self._queues.encoder)",
                "pool = self._queues.cache.pool\n"
                "        pool._empty += [pool._evict() for _ in tuple(pool._evictable)]",
            )
        ],
        {"kv-integrity"},
        case(ask((2, 3, 4)), ask((2, 3, 4), at=3), resets=(1,), prefix_cache=True),
    ),
    Fault(
        "reset_with_result_in_flight",
        "A request that awaits a result does not count against a reset.",
        Reference,
        [
            Edit(
                ADAPTER,
                "scheduler.idle for",
                "all(state.in_flight for state in scheduler._open.values()) for",
            ),
            Edit(
                SCHEDULER,
                "if not self.idle:\n"
                "            return False\n"
                "        self._ended.clear()\n"
                "        self._queues = Queues(self._empty_cache(), self._queues.encoder)",
                "self._reclaim()\n"
                "        pool = self._queues.cache.pool\n"
                "        pool._empty += [pool._evict() for _ in tuple(pool._evictable)]",
            ),
        ],
        {"kv-integrity"},
        case(ask(2, 4), resets=(1,), overlap=1),
    ),
    Fault(
        "victim_loses_its_place",
        "A preempted request goes behind every request that has not started.",
        Reference,
        [
            Edit(
                QUEUES,
                "self.remove(state)\n        self.add(state)",
                "self.remove(state)\n"
                "        state.place = state.place[0], state.place[1] + 2**32\n"
                "        self.add(state)",
            )
        ],
        {"bounded-wait"},
        case(*[ask(2, 5)] * 2, *[ask(1)] * 40, seats=2, blocks=4),
    ),
    Fault(
        "small_requests_overtake",
        "Admission goes on past a request that must wait.",
        Reference,
        [
            Edit(
                PLAN,
                "while self.queues.waiting:\n            state = self.queues.waiting[0]",
                "for state in tuple(self.queues.waiting):",
            ),
            Edit(PLAN, "\n                break", ""),
        ],
        {"fcfs", "priority-order", "bounded-wait"},
        case(ask(3), ask(3), ask(1), budget=4),
    ),
    Fault(
        "lone_rank_mixes_phases",
        "With no other rank to agree with, decodes fill up a prefill step.",
        PhasedReference,
        [
            Edit(
                POLICIES,
                "            return Kind.PREFILL",
                "            if plan.config.ranks == 1:\n"
                "                plan.decode()\n"
                "            return Kind.MIXED if plan.has_decode else Kind.PREFILL",
            )
        ],
        {"single-phase", "exclusion-reason"},
        case(ask(2, 4), ask(2, at=1), options={"all_interval": 1, "any_interval": 1}),
    ),
    Fault(
        "chunks_before_decodes",
        "A continued prefill takes the budget before the decodes do.",
        Reference,
        [
            Edit(
                POLICIES,
                "plan.decode()\n        plan.continue_prefills()\n        plan.admit()",
                "plan.continue_prefills()\n        plan.decode()\n        plan.admit()",
            )
        ],
        {"decode-first", "bounded-wait"},
        case(ask(1, 6), ask(12), budget=4, chunked_prefill=True),
    ),
    Fault(
        "split_block_never_published",
        "A block that two chunks fill is taken for published after the first.",
        Reference,
        [
            Edit(
                CACHE,
                "state.published = count",
                "state.published = self.blocks_for(min(state.computed, state.length))",
            )
        ],
        {"prefix-reuse"},
        case(ask((2,) * 9), ask((2,) * 9, at=5), budget=3, chunked_prefill=True, prefix_cache=True),
    ),
    Fault(
        "long_queue_refuses",
        "A request is rejected when 64 others wait.",
        Reference,
        [
            Edit(
                SCHEDULER,
                "len(request.prompt) + request.max_tokens > self._largest_request",
                "len(self._queues.waiting) >= 64 or len(request.prompt) + "
                "request.max_tokens > self._largest_request",
            )
        ],
        {"refusal"},
        case(*[ask(1)] * 65),
    ),
    Fault(
        "full_pool_blamed_on_budget",
        "A request that finds no blocks is said to lack budget.",
        Reference,
        [Edit(CACHE, "Reason.CACHE_CAPACITY, needed=cost", "Reason.TOKEN_BUDGET, needed=cost")],
        {"exclusion-reason"},
        case(*[ask(3)] * 2, blocks=2),
    ),
    Fault(
        "duplicate_block_leaks",
        "A block whose hash is cached already gains a reference that nobody drops.",
        Uncounted,
        [
            Edit(
                BLOCKS,
                "self._hash_of[block] = block_hash",
                "self._hash_of[block] = block_hash\n        else:\n            self.hold([block])",
            )
        ],
        LEAKED,
        case(ask((2, 3)), ask((2, 3), at=1), blocks=4, prefix_cache=True),
    ),
    Fault(
        "rejected_draft_blocks_leak",
        "A decode frees what it computed, but not a block that held only rejected drafts.",
        Uncounted,
        [
            Edit(
                CACHE,
                "self.pool.release(state.blocks)",
                "used = self.blocks_for(max(state.computed, state.prefill_end))\n"
                "        self.pool.release(state.blocks[:used])",
            )
        ],
        LEAKED,
        case(*[ask(1, 8, aborts=2)] * 3, block_size=1, blocks=16, draft_tokens=3),
    ),
    Fault(
        "reference_count_saturates",
        "A reference count has four bits, so a widely shared block is freed too soon.",
        Reference,
        [
            Edit(
                BLOCKS,
                "self._references[block] += 1",
                "self._references[block] = min(self._references[block] + 1, 15)",
            )
        ],
        CORRUPTED,
        case(
            *[ask((2, 3, 4))] * 15,
            ask((2, 3, 4), 6),
            ask(44, at=2),
            budget=64,
            seats=16,
            blocks=24,
            prefix_cache=True,
        ),
    ),
    Fault(
        "periodic_sync_skips_idle",
        "Every 128 steps the ranks exchange their load, except those that have none.",
        Reference,
        [
            Edit(
                SCHEDULER,
                "self._arrivals = count()",
                "self._arrivals = count()\n        self._steps = count(1)",
            ),
            Edit(
                SCHEDULER,
                "        self._reclaim()",
                "        self._reclaim()\n"
                "        if next(self._steps) % 128 == 0 and self._open:\n"
                '            self.group.all_gather("load", len(self._open))',
            ),
        ],
        {"dp-lockstep"},
        case(ask(1, 4, at=126), ranks=2),
    ),
    Fault(
        "vote_clocks_drift",
        "Only a rank that prefilled restarts its count of decode steps.",
        PhasedReference,
        [Edit(POLICIES, "self.decode_steps = 0", "self.decode_steps *= not plan.has_prefill")],
        {"dp-lockstep", "dp-step-type"},
        case(ask(2, 4), ranks=2, options={"all_interval": 3, "any_interval": 2}),
    ),
    Fault(
        "one_token_short_is_done",
        "A chunk that leaves one token of the prompt is taken for the last.",
        MinimalEngine,
        [
            Edit(
                MINIMAL,
                "sequence.computed < len(sequence.tokens):",
                "sequence.computed < len(sequence.tokens) - 1:",
            )
        ],
        MISPLACED | {"reclaim"},
        case(ask(5, 2), budget=4, chunked_prefill=True),
    ),
    Fault(
        "null_block_handed_out",
        "The pool has one block more than the memory behind it.",
        Uncounted,
        [Edit(CACHE, "BlockPool(config.num_blocks)", "BlockPool(config.num_blocks + 1)")],
        {"cache-capacity"},
        case(*[ask(1)] * 3, blocks=2),
    ),
    Fault(
        "newest_token_published",
        "A block is published once its tokens are known, though the newest has no KV.",
        Reference,
        [
            Edit(
                CACHE,
                "min(state.computed, state.length)",
                "(state.length if state.decoding else state.computed)",
            )
        ],
        {"kv-integrity"},
        case(
            ask((2, 3, 4)),
            ask((2, 3, 4, *continuation(None, (2, 3, 4), 1), 9), at=2),
            prefix_cache=True,
        ),
    ),
    Fault(
        "admission_uses_stale_count",
        "Admission counts the free blocks as they were before this step's decodes.",
        Reference,
        [
            Edit(
                PLAN,
                "self.budget = config.max_batch_tokens",
                "self.budget = config.max_batch_tokens\n        self.spare = self.cache.pool.free",
            ),
            Edit(
                PLAN,
                "if why := self.cache.shortage(state, prefix):",
                "if (cost := self.cache.cost(state, prefix)) > self.spare:\n"
                "            why = Exclusion(Reason.CACHE_CAPACITY, cost, self.spare)",
            ),
            Edit(
                PLAN,
                "self.queues.admit(state, prefix)",
                "self.spare -= cost\n        self.queues.admit(state, prefix)",
            ),
        ],
        {"no-crash"},
        case(ask(2, 2), ask(1, at=1), blocks=2),
    ),
    Fault(
        "first_idle_rank_pauses_all",
        "A pause that should wait completes as soon as any one rank has drained.",
        Reference,
        [Edit(PAUSE, "Quorum.ALL", "Quorum.ANY")],
        {"pause"},
        case(ask(2, 6), ranks=2, pauses=(Pause(1, PauseMode.WAIT),)),
    ),
)
