"""The rule that a request attends to its own KV."""

from typing import ClassVar

from attrs import define, field

from stepcheck_spec.events import CacheReset
from stepcheck_spec.facts import Life, Pass, Work
from stepcheck_spec.memory import Clash, Memory, Misread
from stepcheck_spec.rules.base import Rule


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
    _computed: dict[Life, int] = field(factory=dict)
    """With hidden addresses: how far each request's rows have reached since the last reset."""
    _forgetful: bool = False
    """A prefix may have been computed by a request that is no longer in `_computed`."""
    _since: str = ""

    def on_reset(self, reset: CacheReset) -> None:
        if reset.voided:
            self._memories.clear()
            self._computed.clear()
            self._forgetful = False
            self._since = f" since the cache reset before step {self.run.step}"

    def on_batch(self, ran: Pass) -> None:
        if not ran.work and not ran.batch.copies:
            return
        memory = self._memories.get(ran.batch.rank)
        if memory is None:
            memory = self._memories[ran.batch.rank] = Memory(self.run.config.block_size)
        memory.begin_batch(self.run.step)
        for source, destination in ran.batch.copies:
            memory.copy_block(source, destination)
        rows = [work for work in ran.work if work.steady or _is_addressed(work)]
        if clash := memory.write(rows):
            self._clash(clash)
        self.exercised = self.exercised or any(work.row.start for work in rows)
        if wrong := memory.read(rows):
            self._misread(wrong)
        if not rows:
            self._check_hidden([work for work in ran.work if work.table is None])

    def on_forget(self, life: Life) -> None:
        if memory := self._memories.get(life.request.rank):
            memory.forget(life.id)
        if self._computed.pop(life, 0) and self.run.config.prefix_cache:
            self._forgetful = True

    def _clash(self, clash: Clash) -> None:
        name, other = clash.work.life.id, clash.first.request_id
        who = f"request {name}" if other == name else f"requests {other} and {name}"
        place = self._place(clash.work, clash.slot)
        self.fail("clash", f"{who} wrote different KV to {place} in one batch.", other, name)

    def _misread(self, wrong: Misread) -> None:
        work, name, writer = wrong.work, wrong.work.life.id, wrong.writer
        read = f"request {name} read position {wrong.position} from {self._place(work, wrong.slot)}"
        if writer is None:
            self.fail("unwritten", f"{read}, which nothing has written{self._since}.", name)
        whose = (
            "for another position or token" if writer.request_id == name else "for another prefix"
        )
        if writer.namespace != work.life.request.namespace:
            whose = "in another namespace"
        self.fail(
            "foreign",
            f"{read}, which holds KV that {writer.request_id} wrote at step {writer.step} {whose}.",
            name,
            writer.request_id,
        )

    def _place(self, work: Work, slot: int) -> str:
        size = self.run.config.block_size
        if work.row.blocks is None:
            return f"slot {slot}"
        return f"block {slot}" if size == 1 else f"block {slot // size} (offset {slot % size})"

    def _check_hidden(self, rows: list[Work]) -> None:
        before = {work: self._computed.get(work.life, 0) for work in rows}
        for work in sorted(rows, key=lambda work: work.row.start):
            if work.row.start > before[work] and not self._was_computed(work.life, work.row.start):
                self.fail(
                    "unwritten",
                    f"request {work.life.id} read position {work.row.start - 1}, "
                    f"which no row has computed{self._since}.",
                    work.life.id,
                )
            self._computed[work.life] = max(before[work], work.end)

    def _was_computed(self, reader: Life, length: int) -> bool:
        wanted = reader.history.digests[length - 1 : length]
        return self._forgetful or any(
            end >= length and life.history.digests[length - 1 : length] == wanted
            for life, end in self._computed.items()
            if life.request.rank == reader.request.rank
        )


def _is_addressed(work: Work) -> bool:
    """False for hidden addresses, and for a row that got past a waived `cache-capacity`."""
    if work.table is None or len(work.table) * work.width < work.end:
        return False
    return work.row.write_slots is None or len(work.row.write_slots) == len(work.row.tokens)
