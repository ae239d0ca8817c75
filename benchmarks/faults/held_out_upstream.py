"""Faults that imitate bugs reported in real engines.

Held out: do not read these while tuning the search.
"""

from benchmarks.faults.notation import (
    CACHE,
    LEAKED,
    MISPLACED,
    PLAN,
    POLICIES,
    SCHEDULER,
    STARVED,
    STATE,
    ask,
    case,
)
from benchmarks.faults.patch import Edit, Fault
from stepcheck_adapters.reference import PhasedReference, Reference

FAULTS = (
    Fault(
        "limit_tested_after_admission",
        "The request limit is tested only once a request has been admitted.",
        Reference,
        [
            Edit(
                PLAN,
                "len(self.queues.running) == self.config.max_batch_requests",
                "self.has_prefill and len(self.queues.running) == self.config.max_batch_requests",
            )
        ],
        {"request-limit"},
        case(ask(1, 4), ask(1, 4, at=1), seats=1),
        upstream="huggingface/text-generation-inference#2241",
        held_out=True,
    ),
    Fault(
        "pool_counted_in_tokens",
        "Admission counts tokens, though memory goes by whole blocks.",
        Reference,
        [
            Edit(
                PLAN,
                "if why := self.cache.shortage(state, prefix):",
                "cost = state.length + sum(other.length for other in self.queues.running)\n"
                "        if cost > self.config.num_blocks * self.config.block_size:\n"
                "            why = Exclusion(Reason.CACHE_CAPACITY, cost, self.cache.pool.free)",
            )
        ],
        {"no-crash"},
        case(*[ask(1)] * 3, block_size=4, blocks=2),
        upstream="sgl-project/sglang#7397",
        held_out=True,
    ),
    Fault(
        "abort_between_chunks_leaks",
        "An abort frees only a request that has finished its prefill.",
        Reference,
        [
            Edit(
                CACHE,
                "self.pool.release(state.blocks)",
                "if state.decoding or not state.finish:\n"
                "            self.pool.release(state.blocks)",
            )
        ],
        LEAKED,
        case(ask(6, aborts=1), budget=2, chunked_prefill=True),
        upstream="sgl-project/sglang-jax#984",
        held_out=True,
    ),
    Fault(
        "victim_stays_in_plan",
        "Decodes go by arrival and victims by priority, and a victim keeps its row.",
        Reference,
        [
            Edit(
                PLAN,
                "in tuple(self.queues.running):",
                "in sorted(self.queues.running, key=lambda state: state.place[1]):",
            ),
            Edit(
                PLAN,
                "next(state for state in reversed(self.queues.running) if state not in self.rows)",
                "self.queues.running[-1]",
            ),
        ],
        MISPLACED,
        case(ask(1, 5, priority=1), ask(2, 3, at=1), blocks=3, priority=True),
        upstream="vllm-project/vllm#23347",
        held_out=True,
    ),
    Fault(
        "resume_ignores_its_hit",
        "A resumed prefill is sized before the lookup, and so runs past its tokens.",
        Reference,
        [
            Edit(
                CACHE,
                "state.prefill_end = state.length",
                "state.prefill_end = state.length + (state.computed if state.output else 0)",
            )
        ],
        MISPLACED | STARVED,
        case(ask(2, 4), ask(2, 5), blocks=4, prefix_cache=True),
        upstream="GeeeekExplorer/nano-vllm#207",
        held_out=True,
    ),
    Fault(
        "hash_omits_namespace",
        "Block hashes leave out the namespace.",
        Reference,
        [Edit(CACHE, "repr((salt, state.request.namespace)).encode()", 'b""')],
        {"kv-integrity"},
        case(ask((2, 3, 4), namespace="x"), ask((2, 3, 4), namespace="y"), prefix_cache=True),
        upstream="ggml-org/llama.cpp#26207",
        held_out=True,
    ),
    Fault(
        "pool_overflow_not_refused",
        "A request that is larger than the pool is queued.",
        Reference,
        [
            Edit(
                SCHEDULER,
                "Engine.largest_request(config)",
                "Engine.largest_request(evolve(config, num_blocks=2**31))",
            ),
            Edit(SCHEDULER, "from typing", "from attrs import evolve\nfrom typing"),
        ],
        STARVED,
        case(ask(5), ask(1), blocks=2, model_len=8),
        upstream="vllm-project/vllm#1534",
        held_out=True,
    ),
    Fault(
        "partial_mark_survives_preemption",
        "Only running requests lose the mark of a split prompt, and it blocks decodes.",
        Reference,
        [
            Edit(
                STATE, "    published: int = 0", "    partial: bool = False\n    published: int = 0"
            ),
            Edit(
                PLAN,
                "self.has_prefill = True",
                "self.has_prefill = True\n        state.partial |= end < state.prefill_end",
            ),
            Edit(
                PLAN,
                "self.exclude(state, self._try_prefill(state))",
                "state.partial = False\n"
                "                self.exclude(state, self._try_prefill(state))",
            ),
            Edit(PLAN, "if state.decoding and", "if state.decoding and not state.partial and"),
        ],
        STARVED,
        case(ask(2, 2), ask(4, 2), budget=4, blocks=3, chunked_prefill=True),
        upstream="tenstorrent/tt-xla#5672",
        held_out=True,
    ),
    Fault(
        "partial_prefill_counted_twice",
        "A continued prefill takes two seats in the count.",
        Reference,
        [
            Edit(
                PLAN,
                "self.budget = config.max_batch_tokens",
                "self.budget = config.max_batch_tokens\n"
                "        self.partial = sum(not state.decoding for state in queues.running)",
            ),
            Edit(
                PLAN,
                "len(self.queues.running) == self.config.max_batch_requests",
                "len(self.queues.running) + self.partial >= self.config.max_batch_requests",
            ),
        ],
        STARVED,
        case(ask(6), ask(1), budget=4, seats=2, chunked_prefill=True),
        upstream="sgl-project/sglang#30295",
        held_out=True,
    ),
    Fault(
        "no_decode_after_empty_prefill",
        "A prefill step goes ahead though no rank could admit anything.",
        PhasedReference,
        [Edit(POLICIES, 'vote(group, "has-prefill", Quorum.ANY, plan.has_prefill)', "True")],
        STARVED,
        case(ask(2, 4), ask(2), seats=1, options={"all_interval": 1, "any_interval": 1}),
        upstream="tenstorrent/vllm#394",
        held_out=True,
    ),
)
