"""Faults that serve every request rightly, and break a promise against waste."""

from benchmarks.faults.bases import Counting
from benchmarks.faults.notation import (
    BASES,
    CACHE,
    PLAN,
    STARVED,
    STATE,
    ask,
    case,
)
from benchmarks.faults.patch import Edit, Fault
from stepcheck.scenarios.model import continuation
from stepcheck_adapters.reference import Reference

FAULTS = (
    Fault(
        "only_prompts_are_published",
        "The blocks of a request's output never enter the prefix cache.",
        Reference,
        [
            Edit(
                CACHE,
                "min(state.computed, state.length)",
                "min(state.computed, len(state.request.prompt))",
            )
        ],
        {"no-lost-hit"},
        case(ask((2,), 6), ask((2, *continuation(None, (2,), 6)), at=8), prefix_cache=True),
    ),
    Fault(
        "full_pool_ends_the_decodes",
        "With no block free, only the first decode runs, though the others need none.",
        Reference,
        [
            Edit(
                PLAN,
                "        while not (room :=",
                "        if self.rows and not self.cache.pool.free: return Exclusion('busy')\n"
                "        while not (room :=",
            )
        ],
        STARVED | {"no-skipped-request"},
        case(ask(1, 4), ask(1, 4), block_size=4, blocks=2),
    ),
    Fault(
        "first_drafts_are_kept",
        "A request verifies its first drafts again and again.",
        Reference,
        [
            Edit(
                STATE, "self.drafts = sampled.drafts", "self.drafts = self.drafts or sampled.drafts"
            )
        ],
        {"no-stale-drafts"},
        case(ask(2, 12), draft_tokens=2),
    ),
    Fault(
        "cut_drafts_are_counted",
        "The statistics count the drafts that were proposed, and not those that were run.",
        Counting,
        [Edit(BASES, "row.num_drafts for", "self.proposed * bool(row.start) for")],
        {"true-counters"},
        case(ask(2, 2), draft_tokens=2),
    ),
)
