"""The rule that a request attends to its own KV."""

from typing import ClassVar

from attrs import define, field

from stepcheck_spec.events import Action
from stepcheck_spec.facts import CheckedBatch, CheckedRow, TrackedRequest
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.kv_shadow import Clash, Memory, Misread
from stepcheck_spec.rules.base import NamedBlock, Rule


@define(eq=False)
class KvIntegrity(Rule):
    """A row reads the KV of its own tokens, and nothing else."""

    id = "kv-integrity"
    clauses: ClassVar = {
        "unwritten": (
            "Every position that a row reads has been written since the last reset. With hidden "
            "addresses, some row of the rank has computed that prefix since then."
        ),
        "foreign": "It holds the KV of exactly the row's namespace and prefix.",
        "clash": "No batch writes two different values to one slot.",
    }
    exercised_when = "a row with addresses read a position that it did not write itself"

    _memories: dict[int, Memory] = field(factory=dict)
    _computed: dict[TrackedRequest, int] = field(factory=dict)
    """With hidden addresses: how far each request's rows have reached since the last reset."""
    _forgetful: bool = False
    """A prefix may have been computed by a request that is no longer in `_computed`."""
    _since: str = ""

    def on_action(self, action: Action) -> None:
        if isinstance(action, CacheReset) and action.voided:
            self._memories.clear()
            self._computed.clear()
            self._forgetful = False
            self._since = f" since the cache reset before step {self.run.step}"

    def on_batch(self, ran: CheckedBatch) -> None:
        if not ran.rows and not ran.batch.copies:
            return
        memory = self._memories.get(ran.batch.rank)
        if memory is None:
            memory = self._memories[ran.batch.rank] = Memory(self.run.config.block_size)
        memory.begin_batch(self.run.step)
        for source, destination in ran.batch.copies:
            memory.copy_block(source, destination)
        rows = [checked for checked in ran.rows if checked.steady or _is_addressed(checked)]
        if clash := memory.write(rows):
            self._clash(clash)
        self.exercised = self.exercised or any(checked.row.start for checked in rows)
        if wrong := memory.read(rows):
            self._misread(wrong)
        if not rows:
            self._check_hidden([checked for checked in ran.rows if checked.table is None])

    def on_forget(self, tracked: TrackedRequest) -> None:
        if memory := self._memories.get(tracked.request.rank):
            memory.forget(tracked.id)
        if self._computed.pop(tracked, 0) and self.run.config.prefix_cache:
            self._forgetful = True

    def _clash(self, clash: Clash) -> None:
        name, other = clash.checked.tracked.id, clash.first.request_id
        who = f"request {name}" if other == name else f"requests {other} and {name}"
        place = self._place(clash.checked, clash.slot)
        self.fail(
            "clash",
            f"{who} wrote different KV to {place} in one batch.",
            other,
            name,
            blocks=[self._block(clash.checked, clash.slot)],
        )

    def _misread(self, wrong: Misread) -> None:
        checked, name, writer = wrong.checked, wrong.checked.tracked.id, wrong.writer
        read = (
            f"request {name} read position {wrong.position} from {self._place(checked, wrong.slot)}"
        )
        blocks = [self._block(checked, wrong.slot)]
        if writer is None:
            self.fail(
                "unwritten", f"{read}, which nothing has written{self._since}.", name, blocks=blocks
            )
        whose = (
            "for another position or token" if writer.request_id == name else "for another prefix"
        )
        if writer.namespace != checked.tracked.request.namespace:
            whose = "in another namespace"
        self.fail(
            "foreign",
            f"{read}, which holds KV that {writer.request_id} wrote at step {writer.step} {whose}.",
            name,
            writer.request_id,
            moments=[(name, self.run.step), (writer.request_id, writer.step)],
            blocks=blocks,
        )

    def _block(self, checked: CheckedRow, slot: int) -> NamedBlock:
        return NamedBlock(checked.tracked.request.rank, slot // self.run.config.block_size)

    def _place(self, checked: CheckedRow, slot: int) -> str:
        size = self.run.config.block_size
        if checked.row.blocks is None:
            return f"slot {slot}"
        return f"block {slot}" if size == 1 else f"block {slot // size} (offset {slot % size})"

    def _check_hidden(self, rows: list[CheckedRow]) -> None:
        before = {checked: self._computed.get(checked.tracked, 0) for checked in rows}
        for checked in sorted(rows, key=lambda checked: checked.row.start):
            if checked.row.start > before[checked] and not self._was_computed(
                checked.tracked, checked.row.start
            ):
                self.fail(
                    "unwritten",
                    f"request {checked.tracked.id} read position {checked.row.start - 1}, "
                    f"which no row has computed{self._since}.",
                    checked.tracked.id,
                )
            self._computed[checked.tracked] = max(before[checked], checked.end)

    def _was_computed(self, reader: TrackedRequest, length: int) -> bool:
        wanted = reader.history.digests[length - 1 : length]
        return self._forgetful or any(
            end >= length and tracked.history.digests[length - 1 : length] == wanted
            for tracked, end in self._computed.items()
            if tracked.request.rank == reader.request.rank
        )


def _is_addressed(checked: CheckedRow) -> bool:
    """False for hidden addresses, and for a row that got past a waived `cache-capacity`."""
    if checked.table is None or len(checked.table) * checked.width < checked.end:
        return False
    return checked.row.write_slots is None or len(checked.row.write_slots) == len(
        checked.row.tokens
    )
