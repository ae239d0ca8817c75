"""Every third fault of `caches`, `media`, `transfers` and `waste`.

Held out: do not read these while tuning the search.
"""

from benchmarks.faults.notation import (
    ATTENTION,
    CACHE,
    CORRUPTED,
    DRAFTER,
    ENCODER,
    LEAKED,
    MANAGER,
    MISPLACED,
    PLAN,
    RECURRENT,
    STARVED,
    STATE,
    STEM,
    TIERED,
    ask,
    case,
    comes_back,
    shows,
)
from benchmarks.faults.patch import Edit, Fault
from stepcheck_adapters.reference import Reference
from stepcheck_spec.cache_records import Cache, CacheKind

FAULTS = (
    Fault(
        "window_hit_lacks_its_first_block",
        "A hit skips the block in which the window begins, if it begins within one.",
        Reference,
        [
            Edit(
                ATTENTION,
                "self.first_read(length) // self.size,",
                "-(-self.first_read(length) // self.size),",
            )
        ],
        {"cache-capacity"},
        case(
            ask(STEM),
            ask(STEM, at=1),
            prefix_cache=True,
            caches=[Cache(kind=CacheKind.WINDOW, span=2)],
        ),
        held_out=True,
    ),
    Fault(
        "state_ignores_accepted_drafts",
        "A row starts from the state before the drafts, however many were accepted.",
        Reference,
        [Edit(RECURRENT, "holding.blocks[start - holding.own_end]", "holding.blocks[0]")],
        {"kv-integrity"},
        case(ask(2, 12), draft_tokens=2, caches=[Cache(kind=CacheKind.STATE)]),
        held_out=True,
    ),
    Fault(
        "no_room_for_scratch",
        "No block is reserved for what the drafter writes beyond a row.",
        Reference,
        [Edit(DRAFTER, "min(end + self.scratch, self.config.max_model_len)", "end")],
        {"cache-capacity"},
        case(ask(2, 2), draft_tokens=2, caches=[Cache(lookahead=1)]),
        held_out=True,
    ),
    Fault(
        "hash_omits_items",
        "A block is found by its tokens, whatever picture they stand for.",
        Reference,
        [Edit(STATE, "as_seen(self.tokens(start, end), media)", "self.tokens(start, end)")],
        {"kv-integrity"},
        case(shows(x=3), shows(y=3, at=1), prefix_cache=True),
        held_out=True,
    ),
    Fault(
        "eviction_not_told",
        "The worker never hears that an encoding was evicted.",
        Reference,
        [Edit(ENCODER, "self.drops.append(victim)", "pass")],
        {"cache-capacity"},
        case(shows(x=2), shows(y=2, at=1), encoder_cache=3),
        held_out=True,
    ),
    Fault(
        "item_over_budget_is_taken",
        "A request is refused for the encoder's cache, but not for its budget.",
        Reference,
        [Edit(ENCODER, "0 < config.encoder_budget < at_once or ", "")],
        STARVED | {"refusal"},
        case(shows(x=3), encoder_budget=2),
        held_out=True,
    ),
    Fault(
        "fetch_found_before_it_arrives",
        "Blocks can be found from the moment that their copy is planned.",
        Reference,
        [
            Edit(
                TIERED,
                "        return self._copies[-1]",
                "        for (_, to), name in zip(transfer.blocks, hashes): "
                "destination[1].publish(to, name)\n        return self._copies[-1]",
            )
        ],
        {"kv-integrity"},
        comes_back(ask(STEM, at=9, priority=-1), delays=(0, 0, 4), priority=True),
        held_out=True,
    ),
    Fault(
        "store_starts_before_its_batch",
        "A store starts when its row is planned, which is before the row is launched.",
        Reference,
        [
            Edit(
                TIERED,
                "return self._copies[-1]",
                "self._copies[-1].number = self._executor.transfer(transfer) if source[1] "
                "is self.pool else None; return self._copies[-1]",
            )
        ],
        {"kv-integrity"},
        comes_back(),
        held_out=True,
    ),
    Fault(
        "fetch_without_room",
        "A fetch starts before there is room for its request.",
        Reference,
        [
            Edit(
                TIERED,
                "if why := super().shortage(state, prefix):",
                "if (why := super().shortage(state, prefix)) and (state in self._fetches "
                "or not self._fetch(state, prefix)):",
            )
        ],
        CORRUPTED,
        case(
            ask(STEM),
            ask(5, at=2),
            ask(5, at=4),
            ask(STEM, at=4),
            blocks=3,
            prefix_cache=True,
            host_blocks=16,
        ),
        held_out=True,
    ),
    Fault(
        "row_after_the_last_result",
        "A request runs on while its last result is in flight.",
        Reference,
        [
            Edit(
                PLAN,
                "(self.config.draft_tokens or not state.tokens_left)",
                "self.config.draft_tokens",
            )
        ],
        MISPLACED | {"no-needless-row"},
        case(ask(2, 2), overlap=1),
        held_out=True,
    ),
    Fault(
        "spare_block_at_admission",
        "Admission takes a spare block if there is one, even past the model's length.",
        Reference,
        [
            Edit(
                CACHE,
                "self.reserve(state, state.length)",
                "self.reserve(state, state.length); state.blocks += "
                "self.pool.allocate(min(1, self.pool.free))",
            )
        ],
        LEAKED | {"table-width"},
        case(ask(3), model_len=4),
        held_out=True,
    ),
    Fault(
        "hashes_outlive_their_request",
        "A cache keeps the hashes of every request that it has seen.",
        Reference,
        [Edit(MANAGER, "self._hashes.pop(state, None)", "pass")],
        {"no-growth"},
        case(ask(3), ask(3), blocks=4, model_len=4, prefix_cache=True, caches=[Cache()], soak=True),
        held_out=True,
    ),
)
