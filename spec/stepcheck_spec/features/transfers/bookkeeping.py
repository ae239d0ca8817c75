"""What transfers change in the ledger: who may hold blocks, stand still, or fail."""

from stepcheck_spec.events import Notice
from stepcheck_spec.facts import Rank, TrackedRequest
from stepcheck_spec.features.transfers.notices import TransferEnded, TransferStarted
from stepcheck_spec.ledger import Amendment, Ledger
from stepcheck_spec.records import Feature, Step, Transfer


class Traffic(Amendment):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._due: dict[int, int] = {}
        """The step from which each transfer in flight may end."""
        self._ranks: dict[int, list[Rank]] = {}

    def on_submit(self, tracked: TrackedRequest) -> None:
        request = tracked.request
        if request.prefill_rank is not None:
            tracked.homes = request.rank, request.prefill_rank

    def on_notice(self, notice: Notice) -> None:
        ledger = self.ledger
        match notice:
            case TransferStarted(number, transfer, delay):
                self._due[number], self._ranks[number] = ledger.step + delay, []
                for rank in ledger.ranks:
                    if blocks := self._blocks_named(transfer, rank.index):
                        ledger.hold(rank, _holder(number), blocks)
                        self._ranks[number].append(rank)
            case TransferEnded(number, ok):
                self._due.pop(number, None)
                for rank in self._ranks.pop(number, ()):
                    ledger.let_go(rank, _holder(number))
                if not ok:
                    ledger.troubled_at = ledger.step

    def on_step(self, step: Step) -> None:
        ledger = self.ledger
        if not (self._due and max(self._due.values()) > ledger.step):
            ledger.holds.discard(Feature.OFFLOAD)
            return
        ledger.holds.add(Feature.OFFLOAD)
        if ledger.config.prefill_ranks:  # A lease or a router may time out.
            ledger.troubled_at = ledger.step

    def _blocks_named(self, transfer: Transfer, rank: int) -> int:
        size, named = self.ledger.config.block_size, set()
        for side, memory in enumerate((transfer.source, transfer.destination)):
            if memory == rank:
                named |= {pair[side] for pair in transfer.blocks}
                named |= {pair[side] // size for pair in transfer.slots}
        return len(named)


def _holder(number: int) -> str:
    return f"transfer {number}"
