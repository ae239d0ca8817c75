"""Faults that imitate bugs reported in real engines."""

from benchmarks.faults.notation import (
    ADAPTER,
    CACHE,
    CORRUPTED,
    LEAKED,
    MINIMAL,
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
from examples.minimal_engine import MinimalEngine
from stepcheck_adapters.reference import PhasedReference, Reference

FAULTS = (
    Fault(
        "decodes_skip_budget",
        "Decodes are not tested against the budget.",
        PhasedReference,
        [Edit(PLAN, "if not self.budget:", "if False:")],
        {"token-budget"},
        case(*[ask(1, 4)] * 3, budget=2, chunked_prefill=True),
        upstream="vllm-project/vllm#7391",
    ),
    Fault(
        "drafts_not_charged",
        "A decode costs one token, whatever its drafts.",
        Reference,
        [Edit(PLAN, "self.budget -= len(tokens) + len(drafts)", "self.budget -= len(tokens)")],
        {"token-budget"},
        case(ask(1, 6), ask(8), budget=4, draft_tokens=2, chunked_prefill=True),
        upstream="NVIDIA/TensorRT-LLM#16101",
    ),
    Fault(
        "limit_counts_only_rows",
        "A prefill step leaves the decoding requests out of the request limit.",
        PhasedReference,
        [
            Edit(
                PLAN,
                "len(self.queues.running) == self.config.max_batch_requests",
                "len(self.rows) == self.config.max_batch_requests",
            )
        ],
        {"request-limit"},
        case(ask(1, 8), ask(1, 4, at=1), seats=1, options={"all_interval": 1, "any_interval": 1}),
        upstream="GeeeekExplorer/nano-vllm#271",
    ),
    Fault(
        "no_limit_on_admission",
        "Admission does not test the request limit.",
        Reference,
        [Edit(PLAN, "len(self.queues.running) == self.config.max_batch_requests", "False")],
        {"request-limit"},
        case(*[ask(1, 4, at=step) for step in range(3)], seats=2),
        upstream="vllm-project/vllm-ascend#822",
    ),
    Fault(
        "no_slots_for_drafts",
        "Blocks are reserved for a row's own tokens, but not for its drafts.",
        Reference,
        [
            Edit(
                CACHE,
                "reserve(state, start + len(tokens) + len(drafts))",
                "reserve(state, start + len(tokens))",
            )
        ],
        {"cache-capacity"},
        case(ask(3, 5), block_size=4, draft_tokens=2),
        upstream="vllm-project/vllm#42971",
    ),
    Fault(
        "split_block_leaks",
        "Releasing a partial prefill misses the block in which its last chunk ended.",
        Reference,
        [
            Edit(
                CACHE,
                "self.pool.release(state.blocks)",
                "done = state.blocks[: state.computed // self.block_size]\n"
                "        ahead = state.blocks[self.blocks_for(state.computed) :]\n"
                "        self.pool.release(state.blocks if state.decoding else done + ahead)",
            )
        ],
        LEAKED,
        case(ask(2, 8), ask(12), budget=3, block_size=4, blocks=4, chunked_prefill=True),
        upstream="sgl-project/sglang#4977",
    ),
    Fault(
        "abort_meets_finish",
        "The result of a last row ends its request again, though it was aborted.",
        Reference,
        [
            Edit(
                SCHEDULER,
                "self._queues.cache.publish(state)",
                "self._queues.cache.publish(state)\n"
                "            elif state.finish is Finish.ABORTED and not state.tokens_left:\n"
                "                self._ended.append(state)",
            )
        ],
        CORRUPTED | {"fcfs", "priority-order"},
        case(ask(1, aborts=1), overlap=1),
        upstream="sgl-project/mini-sglang#111",
    ),
    Fault(
        "run_ahead_freed_twice",
        "The block of a row that ran past its request's end is freed twice.",
        Reference,
        [
            Edit(
                CACHE,
                "self.pool.release(state.blocks)",
                "self.pool.release(state.blocks)\n"
                "        if state.finish and state.in_flight:\n"
                "            self.pool._empty += state.blocks[-1:]",
            )
        ],
        CORRUPTED,
        case(ask(2, 4, stops_on=0), overlap=1),
        upstream="sgl-project/sglang-jax#994",
    ),
    Fault(
        "resume_recomputes_prompt_only",
        "A resumed request recomputes its prompt, but not its output.",
        Reference,
        [
            Edit(
                CACHE,
                "state.prefill_end = state.length",
                "state.prefill_end = len(state.request.prompt)",
            )
        ],
        MISPLACED,
        case(*[ask(2, 6)] * 2, blocks=4),
        upstream="PaddlePaddle/FastDeploy#3080",
    ),
    Fault(
        "release_publishes_unwritten",
        "Release offers the whole prompt to the prefix cache, computed or not.",
        Reference,
        [
            Edit(
                CACHE,
                "self.pool.release(state.blocks)",
                "state.computed = max(state.computed, state.prefill_end)\n"
                "        self.publish(state)\n"
                "        self.pool.release(state.blocks)",
            )
        ],
        {"kv-integrity"},
        case(
            ask((2, 3, 4, 5, 6), aborts=1),
            ask((2, 3, 4, 5, 6), at=2),
            budget=2,
            chunked_prefill=True,
            prefix_cache=True,
        ),
        upstream="huggingface/text-generation-inference#2489",
    ),
    Fault(
        "withdrawn_chunk_stays_cached",
        "Chunks are planned first, and one that a preemption withdraws keeps its hashes.",
        Reference,
        [
            Edit(ADAPTER, '{"decode-first", "work-conserving", "bounded-wait"}', "set()"),
            Edit(
                POLICIES,
                "plan.decode()\n        plan.continue_prefills()\n        plan.admit()",
                "plan.continue_prefills()\n        plan.decode()\n        plan.admit()",
            ),
            Edit(
                PLAN,
                "next(state for state in reversed(self.queues.running) if state not in self.rows)",
                "self.queues.running[-1]\n"
                "        if row := self.rows.pop(victim, None):\n"
                "            self.budget += len(row.tokens)",
            ),
        ],
        {"kv-integrity"},
        case(ask(2, 2), ask(5), budget=4, blocks=4, chunked_prefill=True, prefix_cache=True),
        upstream="vllm-project/vllm#43569",
    ),
    Fault(
        "hit_covers_whole_prompt",
        "A hit may include the last token, which leaves nothing to run.",
        Reference,
        [Edit(CACHE, "(state.length - 1) // self.block_size", "state.length // self.block_size")],
        {"batch-shape"},
        case(ask((2, 3)), ask((2, 3), at=1), prefix_cache=True),
        upstream="ml-explore/mlx-lm#1215",
    ),
    Fault(
        "reset_does_nothing",
        "A reset says yes, and keeps the prefix cache.",
        Reference,
        [
            Edit(
                SCHEDULER,
                "self._ended.clear()\n        self._queues = Queues(self._empty_cache(), "
                "self._queues.encoder)",
                "pass",
            )
        ],
        {"kv-integrity"},
        case(ask((2, 3, 4)), ask((2, 3, 4), at=4), resets=(3,), prefix_cache=True),
        upstream="InternLM/lmdeploy#4917",
    ),
    Fault(
        "length_ignores_in_flight",
        "The length test ignores rows in flight, so a deep overlap overruns the model.",
        Reference,
        [Edit(STATE, " - len(self.output) - self.in_flight", " - len(self.output)")],
        {"batch-shape", "no-needless-row"},
        case(ask(2, 4), model_len=6, overlap=2),
        upstream="vllm-project/vllm#27922",
    ),
    Fault(
        "only_prompt_must_fit",
        "A request whose output outgrows the pool is requeued for ever.",
        MinimalEngine,
        [
            Edit(
                MINIMAL,
                "len(request.prompt) + request.max_tokens > self",
                "len(request.prompt) > self",
            )
        ],
        STARVED | {"batch-shape"},
        case(ask(4, 3), blocks=2),
        upstream="GeeeekExplorer/nano-vllm#274",
    ),
    Fault(
        "budget_overflow_not_refused",
        "Without chunking, a prompt that is larger than the budget is queued.",
        Reference,
        [
            Edit(
                SCHEDULER,
                "Engine.largest_request(config)",
                "min(config.max_model_len, config.num_blocks * config.block_size)",
            )
        ],
        STARVED,
        case(ask(5), budget=4, model_len=8),
        upstream="vllm-project/vllm-metal#200",
    ),
    Fault(
        "drafts_pass_model_length",
        "The room for drafts leaves out the sampled token that goes before them.",
        Reference,
        [
            Edit(
                PLAN,
                "min(self.budget, room, state.tokens_left) - 1",
                "min(self.budget - 1, room - 1, self.config.max_model_len - state.computed)",
            )
        ],
        {"batch-shape"},
        case(ask(6, 2), model_len=8, draft_tokens=2),
        upstream="vllm-project/vllm#53962",
    ),
    Fault(
        "prefills_shut_out_decodes",
        "Decodes run only in a step that has no prefill.",
        Reference,
        [
            Edit(
                POLICIES,
                "plan.decode()\n        plan.continue_prefills()\n        plan.admit()",
                "plan.continue_prefills()\n"
                "        plan.admit()\n"
                "        plan.otherwise = STEP_TYPE if plan.has_prefill else plan.otherwise\n"
                "        if not plan.has_prefill:\n"
                "            plan.decode()",
            )
        ],
        STARVED,
        case(ask(2, 4), ask(2, at=1)),
        upstream="sgl-project/sglang#34058",
    ),
    Fault(
        "idle_rank_skips_forward",
        "A rank with an empty plan runs no placeholder.",
        Reference,
        [Edit(SCHEDULER, "encodes=encodes))", "encodes=encodes)) if plan.rows else ()")],
        {"dp-lockstep"},
        case(ask(1), ranks=2),
        upstream="vllm-project/vllm#51984",
    ),
    Fault(
        "blocked_rank_decodes_alone",
        "A rank votes for a prefill step, finds no room, and decodes.",
        PhasedReference,
        [
            Edit(
                POLICIES,
                'vote(group, "has-prefill", Quorum.ANY, plan.has_prefill)',
                "plan.has_prefill",
            )
        ],
        {"dp-step-type", "dp-lockstep"},
        case(
            ask(2, 6),
            ask(2),
            *[ask(2, rank=1)] * 2,
            seats=1,
            ranks=2,
            options={"all_interval": 1, "any_interval": 1},
        ),
        upstream="sgl-project/sglang#31835",
    ),
    Fault(
        "prefill_wait_unbounded",
        "A decoding rank waits for all ranks to want a prefill, however long it takes.",
        PhasedReference,
        [
            Edit(POLICIES, "quorum, self._wants_prefill(plan))", "quorum, wants)"),
            Edit(
                POLICIES,
                "quorum = self.attempt_point(self.decode_steps)",
                "quorum = self.attempt_point(self.decode_steps)\n"
                "        busy = any(state.decoding for state in plan.queues.running)\n"
                "        wants = self._wants_prefill(plan) and not (busy and quorum is "
                "Quorum.ANY)",
            ),
        ],
        STARVED,
        case(
            ask(1, 130),
            ask(1, at=5),
            blocks=160,
            model_len=140,
            budget=140,
            ranks=2,
            options={"all_interval": 1, "any_interval": 1},
        ),
        upstream="sgl-project/sglang#32880",
    ),
)
