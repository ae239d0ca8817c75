"""`kv-integrity` while KV moves.

Reading a spoiled slot breaks no rule, since engines compute on a failed load and drop the result.
It only casts *doubt* on the tokens that the row samples. To report one of those is the breach.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cached_property
from typing import ClassVar, NoReturn

from attrs import define, field

from stepcheck_spec.events import Action, Notice
from stepcheck_spec.facts import CheckedBatch, CheckedRow, CheckedStep, TrackedRequest
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.features.transfers.memory import (
    EMPTY,
    Cause,
    Cell,
    Flight,
    Memories,
    Move,
    Reader,
    Slot,
    Writer,
)
from stepcheck_spec.features.transfers.notices import Synced, TransferEnded, TransferStarted
from stepcheck_spec.records import Config, Transfer
from stepcheck_spec.rules.base import Rule


class ShownAddresses(Rule):
    """With transfers"""

    id = "cache-capacity"
    clauses: ClassVar = {"address": "No row hides its addresses."}

    @classmethod
    def applies(cls, config: Config) -> bool:
        return config.moves_kv

    def on_batch(self, ran: CheckedBatch) -> None:
        for name in (checked.tracked.id for checked in ran.novel if checked.table is None):
            message = f"the row of request {name} hides its addresses, and KV moves."
            self.fail("address", message, name)


class _Pass:
    """A row of a batch that may still be running."""

    def __init__(self, checked: CheckedRow, rank: int, step: int) -> None:
        self.checked, self.rank = checked, rank
        self.who = Writer(checked.tracked.id, step)
        self.values = checked.tracked.history.digests_of(checked.row)
        self.table = checked.table or ()
        self.writes: dict[Slot, tuple[Cell, Cell]] = {}
        """What each slot held before, and what the row put there."""

    def slot(self, position: int) -> Slot:
        width = self.checked.width
        return self.rank, self.table[position // width] * width + position % width

    def wanted(self, position: int) -> int:
        own = position - self.checked.row.start
        return self.values[own] if own >= 0 else self.checked.tracked.history.digests[position]

    def position_of(self, slot: Slot) -> int | None:
        entry, offset = divmod(slot[1], self.checked.width)
        if (index := self._entries.get(entry)) is None:
            return None
        position = index * self.checked.width + offset
        return position if position < self.checked.end else None

    @cached_property
    def _entries(self) -> dict[int, int]:
        return {entry: index for index, entry in enumerate(self.table)}


@define(eq=False)
class MovingKv(Rule):
    """With transfers"""

    id = "kv-integrity"
    replaces = True
    clauses: ClassVar = {
        "unwritten": "It follows KV through transfers, and passes over spoiled slots.",
        "foreign": "So does this.",
        "spoiled": (
            "No token is reported if the latest row that sampled it read a spoiled slot, or one "
            "that a transfer changed while that row was running. The answer to a position that was "
            "already known is no such token."
        ),
    }

    _memories: Memories = field(init=False)
    _flights: dict[int, Flight] = field(factory=dict)
    _running: defaultdict[int | str, deque[list[_Pass]]] = field(factory=lambda: defaultdict(deque))
    _readers: dict[tuple[TrackedRequest, int], Reader] = field(factory=dict)
    _doubts: dict[tuple[TrackedRequest, int], Cause] = field(factory=dict)
    """By request and position."""

    def __attrs_post_init__(self) -> None:
        self._memories = Memories(self.run.config.block_size)

    @classmethod
    def applies(cls, config: Config) -> bool:
        return config.moves_kv

    def on_action(self, action: Action) -> None:
        if isinstance(action, CacheReset) and action.voided:
            self._memories.void()

    def on_notice(self, notice: Notice) -> None:
        match notice:
            case TransferStarted(number, transfer):
                self._flights[number] = flight = Flight(number, transfer, self.run.step)
                for source, destination in self._slots(transfer):
                    self._start(flight, source, destination)
            case TransferEnded(number, ok) if number in self._flights:
                flight = self._flights.pop(number)
                flight.ended = self.run.step
                self._memories.land(flight, ok)
            case Synced(rank, running):
                self._keep_running(rank, running)

    def on_batch(self, ran: CheckedBatch) -> None:
        rank, step, cells = ran.batch.rank, self.run.step, self._memories.cells
        for source, destination in self._slots(Transfer(rank, rank, ran.batch.copies)):
            copy = f"a block's copy at step {step}"
            self._memories.write(destination, self._memories.read(source, copy), copy)
        rows = (each for each in ran.rows if len(each.table or ()) * each.width >= each.end)
        passes = [_Pass(checked, rank, step) for checked in rows]
        written: dict[Slot, Cell] = {}
        for each in passes:
            for slot, cell in self._writes(each):
                if (first := written.setdefault(slot, cell)).value != cell.value:
                    self._clash(slot, first, each.who)
                each.writes[slot] = cells.get(slot, EMPTY), cell
                self._memories.write(slot, cell, each.who)
        sound = passes
        while len(still := [each for each in sound if self._read(each)]) < len(sound):
            sound = still  # What a doubted row has written is spoiled, and another may read it.
        self._running[rank].append(passes)
        self._keep_running(rank, self.run.config.overlap + 1)

    def on_step(self, step: CheckedStep) -> None:
        for (tracked, position), cause in list(self._doubts.items()):
            if position < tracked.history.settled:
                del self._doubts[tracked, position]
                writers = [each for each in cause.writers if each.request_id in self.run.requests]
                self.fail(
                    "spoiled",
                    f"request {tracked.id} reported a token for position {position} that rests on "
                    f"spoiled KV: {cause}.",
                    tracked.id,
                    *(each.request_id for each in writers),
                    moments=[(tracked.id, self.run.step), *writers],
                    blocks=[cause.place] if cause.place else [],
                    transfers=cause.transfers,
                )
            if tracked.finished_at is not None:
                del self._doubts[tracked, position]

    def on_forget(self, tracked: TrackedRequest) -> None:
        for rank in tracked.homes:
            self._readers.pop((tracked, rank), None)

    def _slots(self, transfer: Transfer) -> Iterator[tuple[Slot, Slot]]:
        size = self.run.config.block_size
        whole = ((a * size + at, b * size + at) for a, b in transfer.blocks for at in range(size))
        for source, destination in (*whole, *transfer.slots):
            yield (transfer.source, source), (transfer.destination, destination)

    def _writes(self, this: _Pass) -> Iterator[tuple[Slot, Cell]]:
        row = this.checked.row
        slots = [(this.rank, slot) for slot in row.write_slots or ()]
        own = slots or map(this.slot, range(row.start, this.checked.end))
        return zip(own, (Cell(value, this.who) for value in this.values), strict=False)

    def _read(self, this: _Pass) -> bool:
        """Returns whether all that it reads is sound."""
        checked, memories = this.checked, self._memories
        reader = self._readers.setdefault((checked.tracked, this.rank), Reader())
        is_kept = this.table[: len(reader.table)] == reader.table
        first = min(reader.verified, checked.row.start) if is_kept else 0
        reader.table, reader.verified = this.table, 0
        for position in range(first, checked.end):
            slot = this.slot(position)
            cell = memories.read(slot, this.who)
            self.exercised |= bool(cell.carriers)
            if cell.cause:
                self._doubt(this, cell.cause)
                return False
            if cell.value != this.wanted(position):
                self._misread(this, position, cell)
            if position < checked.own_end:
                memories.watchers[slot].add(reader)
        reader.verified = checked.own_end
        for position in range(checked.own_end, checked.end + 1) if self._doubts else ():
            self._doubts.pop((checked.tracked, position), None)
        return True

    def _doubt(self, this: _Pass, cause: Cause) -> None:
        checked = this.checked
        for position in range(
            max(checked.own_end, checked.tracked.history.settled), checked.end + 1
        ):
            self._doubts[checked.tracked, position] = cause
        for slot, (_, cell) in this.writes.items():
            if self._memories.cells.get(slot) is cell:
                self._memories.write(slot, Cell(cause=cause), this.who)

    def _start(self, flight: Flight, source: Slot, destination: Slot) -> None:
        memories = self._memories
        cell = memories.pick_up(flight, source)
        for this in self._racing(flight.transfer, source[0]):
            if source in this.writes:
                race = "{one} read {place} while {other} may still have been writing it"
                cause = Cause(race, flight, this.who, memories.place(source))
                cell = cell.met_by(this.writes[source][0], cause)
        carried = cell
        for this in self._racing(flight.transfer, destination[0]):
            if (
                position := this.position_of(destination)
            ) is None and destination not in this.writes:
                continue
            race = "{one} wrote {place} while {other} may still have been using it"
            cause = Cause(race, flight, this.who, memories.place(destination))
            if destination in this.writes:
                cell = cell.met_by(this.writes[destination][1], cause)
            if position is not None and this.wanted(position) != carried.value:
                self._doubt(this, cause)
        memories.launch(Move(flight, source, destination, cell))

    def _racing(self, transfer: Transfer, memory: int | str) -> Iterator[_Pass]:
        followed = transfer.source if isinstance(transfer.source, int) else transfer.destination
        if not (transfer.after_batches and memory == followed):
            for passes in self._running.get(memory, ()):
                yield from passes

    def _keep_running(self, rank: int, most: int) -> None:
        while len(self._running[rank]) > max(most, 0):
            self._running[rank].popleft()

    def _clash(self, slot: Slot, first: Cell, second: Writer) -> NoReturn:
        names = [*dict.fromkeys(each.request_id for each in (first.writer, second) if each)]
        who, place = " and ".join(names), self._memories.place(slot)
        self.fail(
            "clash", f"{who} wrote different KV to {place} in one batch.", *names, blocks=[place]
        )

    def _misread(self, this: _Pass, position: int, cell: Cell) -> NoReturn:
        name, place = this.who.request_id, self._memories.place(this.slot(position))
        read = f"request {name} read position {position} from {place}"
        way = f", by way of {' and '.join(map(str, cell.carriers))}" if cell.carriers else ""
        carriers = [each.number for each in cell.carriers]
        if cell.writer is None:
            self.fail(
                "unwritten",
                f"{read}, which holds no KV{way}.",
                name,
                blocks=[place],
                transfers=carriers,
            )
        holds = f"KV of another prefix from {cell.writer}"
        self.fail(
            "foreign",
            f"{read}, which holds {holds}{way}.",
            name,
            cell.writer.request_id,
            moments=[this.who, cell.writer],
            blocks=[place],
            transfers=carriers,
        )
