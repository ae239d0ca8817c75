"""Faults in the reference's windows, chunks, states and drafter."""

from benchmarks.faults.notation import (
    CHUNK,
    CORRUPTED,
    DRAFTER,
    LEAKED,
    MANAGER,
    RECURRENT,
    STEM,
    WINDOW,
    ask,
    case,
)
from benchmarks.faults.patch import Edit, Fault
from stepcheck_adapters.reference import Reference
from stepcheck_spec.cache_records import Cache, CacheKind

FAULTS = (
    Fault(
        "window_forgets_a_position",
        "A window gives back its oldest position one row early.",
        Reference,
        [Edit(WINDOW, "start - self.cache.span + 1", "start - self.cache.span + 2")],
        {"cache-capacity"},
        case(ask(2, 4), caches=[Cache(kind=CacheKind.WINDOW, span=2)]),
    ),
    Fault(
        "window_never_gives_back",
        "A window keeps the blocks that it has passed.",
        Reference,
        [Edit(WINDOW, "if passed > holding.first:", "if False:")],
        {"window-release"},
        case(ask(2, 50), budget=64, caches=[Cache(kind=CacheKind.WINDOW, span=2)]),
    ),
    Fault(
        "chunk_ends_a_position_early",
        "The last position of a chunk is taken to begin the next one.",
        Reference,
        [
            Edit(
                CHUNK,
                "start - start % self.cache.span",
                "start + 1 - (start + 1) % self.cache.span",
            )
        ],
        {"cache-capacity"},
        case(ask(2, 4), caches=[Cache(kind=CacheKind.CHUNK, span=4)]),
    ),
    Fault(
        "checkpoint_found_in_its_own_batch",
        "A checkpoint can be found before the batch that saves it has run.",
        Reference,
        [
            Edit(
                RECURRENT,
                "        self._borrowed += zip(",
                "        for block, name in zip(blocks, self.hashes(state, "
                "last)[first:]): self.pool.publish(block, name)\n        self._borrowed += "
                "zip(",
            )
        ],
        {"kv-integrity"},
        case(ask(STEM), ask(STEM), prefix_cache=True, caches=[Cache(kind=CacheKind.STATE)]),
    ),
    Fault(
        "hit_checkpoint_leaks",
        "The checkpoint that a request starts from is never let go.",
        Reference,
        [Edit(RECURRENT, "self._borrowed += [(block, None) for block in hit]", "pass")],
        LEAKED,
        case(ask(STEM), ask(STEM, at=1), prefix_cache=True, caches=[Cache(kind=CacheKind.STATE)]),
    ),
    Fault(
        "drafter_hash_omits_next_token",
        "A drafter's block is found by its own tokens alone.",
        Reference,
        [Edit(MANAGER, "self._place, self.cache.lookahead)", "self._place)")],
        {"draft-kv"},
        case(
            ask((2, 3, 4)),
            ask((2, 3, 5), at=1),
            prefix_cache=True,
            draft_tokens=1,
            caches=[Cache(lookahead=1)],
        ),
    ),
    Fault(
        "drafter_fed_the_sampled_token",
        "At the end of a chunk the drafter gets the model's guess, and not the prompt's token.",
        Reference,
        [Edit(DRAFTER, "next_token=following[0]", "next_token=None")],
        {"draft-kv"},
        case(ask(5), budget=2, chunked_prefill=True, draft_tokens=1, caches=[Cache(lookahead=1)]),
    ),
    Fault(
        "caches_share_their_hashes",
        "Two caches of one pool give equal tokens the same hash.",
        Reference,
        [Edit(MANAGER, "self.size, self._place,", "self.size, 0,")],
        CORRUPTED,
        case(ask(STEM), ask(STEM, at=1), prefix_cache=True, caches=[Cache(), Cache()]),
    ),
)
