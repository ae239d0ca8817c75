"""The reference's host tier and prefill ranks, each time without one safeguard."""

from benchmarks.faults.notation import CORRUPTED, LEAKED, STEM, TIERED, ask, case, comes_back
from benchmarks.faults.patch import Edit, Fault
from stepcheck_adapters.reference import Reference

FAULTS = (
    Fault(
        "copy_does_not_hold_its_source",
        "A block may be reused while a copy still reads it.",
        Reference,
        [
            Edit(TIERED, "source[1].hold(blocks)", "pass"),
            Edit(TIERED, "self.source.release(sources)", "pass"),
        ],
        CORRUPTED,
        comes_back(delays=(2,)),
    ),
    Fault(
        "copy_does_not_hold_its_target",
        "A block may be reused while a copy still writes it.",
        Reference,
        [
            Edit(TIERED, "self.destination.release(destinations)", "pass"),
            Edit(
                TIERED,
                "return self._copies[-1]",
                "destination[1].release([to for _, to in transfer.blocks]); return "
                "self._copies[-1]",
            ),
        ],
        CORRUPTED,
        comes_back(),
    ),
    Fault(
        "failed_copy_is_trusted",
        "The blocks of a copy that failed are published all the same.",
        Reference,
        [Edit(TIERED, " if ok else ()", "")],
        {"kv-integrity"},
        comes_back(failures=(2,)),
    ),
    Fault(
        "copy_overtakes_the_batch",
        "A copy does not wait for the batches that are running.",
        Reference,
        [Edit(TIERED, "after_batches=True", "after_batches=False")],
        {"kv-integrity"},
        comes_back(),
    ),
    Fault(
        "pull_into_blocks_still_in_use",
        "A pull starts while a batch here may still use the blocks that it fills.",
        Reference,
        [Edit(TIERED, "self._config.overlap + 2", "1")],
        {"kv-integrity"},
        case(
            ask(STEM, rank=1, prefill_rank=0),
            ask(2, 5, rank=1, aborts=2),
            prefix_cache=True,
            overlap=1,
            ranks=2,
            prefill_ranks=1,
        ),
    ),
    Fault(
        "reset_while_copying",
        "A reset is granted while a copy is in flight.",
        Reference,
        [Edit(TIERED, "return bool(self._copies)", "return False")],
        CORRUPTED,
        case(
            ask(5),
            ask(STEM, at=3),
            ask(5, at=5),
            ask(STEM, at=9),
            blocks=3,
            prefix_cache=True,
            host_blocks=16,
            resets=(2,),
            delays=(9,),
        ),
    ),
    Fault(
        "copy_keeps_its_source",
        "A copy never lets go of the blocks that it has read.",
        Reference,
        [Edit(TIERED, "self.source.release(sources)", "pass")],
        LEAKED,
        case(ask(3), prefix_cache=True, host_blocks=4),
    ),
)
