"""The shadow of every memory, and of the copies in flight between them.

A transfer is taken apart into *moves*, one for each slot. A move carries what its source held at
the start. Whatever then writes another value to either of its ends, in no fixed order with it,
spoils what it carries. The destination takes that when the transfer ends.
"""

from collections import defaultdict
from typing import NamedTuple, TypeAlias

from attrs import define, field

from stepcheck_spec.features.transfers.notices import route
from stepcheck_spec.records import Transfer
from stepcheck_spec.rules.base import NamedBlock

Slot: TypeAlias = tuple[int | str, int]
"""A memory, and an address in it."""

_HOPS_TOLD = 3


@define(eq=False)
class Flight:
    """A transfer, as one party to a race."""

    number: int
    transfer: Transfer
    started: int
    ended: int | None = None
    moves: list["Move"] = field(factory=list)

    def __str__(self) -> str:
        steps = f"from step {self.started} to {self.ended}"
        if self.ended is None:
            steps = f"in flight since step {self.started}"
        return f"transfer {self.number} ({route(self.transfer)}, {steps})"

    def is_ordered_with(self, other: object) -> bool:
        stream = self.transfer.stream
        return stream is not None and isinstance(other, Flight) and other.transfer.stream == stream


class Writer(NamedTuple):
    """A row, as the other party."""

    request_id: str
    step: int

    def __str__(self) -> str:
        return f"the row of {self.request_id} at step {self.step}"


class Cause(NamedTuple):
    """Why a slot is spoiled. It is put into words last, when the transfers' ends are known."""

    sentence: str
    one: Flight | Writer | str
    other: Flight | Writer | str = ""
    place: NamedBlock | None = None

    def __str__(self) -> str:
        return self.sentence.format(one=self.one, other=self.other, place=self.place)

    @property
    def writers(self) -> list[Writer]:
        return [each for each in (self.one, self.other) if isinstance(each, Writer)]

    @property
    def transfers(self) -> list[int]:
        return [each.number for each in (self.one, self.other) if isinstance(each, Flight)]


class Cell(NamedTuple):
    value: int | None = None
    """A digest. None if nothing is there, or nobody can say what."""
    writer: Writer | None = None
    cause: Cause | None = None
    carriers: tuple[Flight, ...] = ()
    """The last few transfers that brought it here."""

    def met_by(self, other: "Cell", cause: Cause) -> "Cell":
        """What a reader gets, if it may get either."""
        agrees = self.value == other.value and not other.cause
        return self if self.cause or agrees else Cell(cause=cause)


EMPTY = Cell()


@define(eq=False)
class Move:
    flight: Flight
    source: Slot
    destination: Slot
    cell: Cell


@define(eq=False)
class Reader:
    """How far one request's KV on one rank has been found sound, and under which table."""

    table: tuple[int, ...] = ()
    verified: int = 0


class Memories:
    def __init__(self, block_size: int) -> None:
        self.cells: dict[Slot, Cell] = {}
        self.incoming: dict[Slot, list[Move]] = {}
        self.watchers: defaultdict[Slot, set[Reader]] = defaultdict(set)
        """Those that have to read a slot again if anything happens to it."""
        self._outgoing: dict[Slot, list[Move]] = {}
        self._size = block_size

    def place(self, slot: Slot) -> NamedBlock:
        return NamedBlock(slot[0], slot[1] // self._size)

    def write(self, slot: Slot, cell: Cell, who: Writer | str) -> None:
        """By a batch, which is in no order with any transfer in flight."""
        self._meet(slot, cell, who)
        self._store(slot, cell)

    def read(self, slot: Slot, who: Writer | str) -> Cell:
        cell = self.cells.get(slot, EMPTY)
        for move in self.incoming.get(slot, ()):
            race = "{one} read {place} while {other} was writing it"
            cell = cell.met_by(move.cell, Cause(race, who, move.flight, self.place(slot)))
        return cell

    def pick_up(self, flight: Flight, source: Slot) -> Cell:
        """What a move from this slot carries, given the transfers that are writing it."""
        cell = self.cells.get(source, EMPTY)
        for move in self.incoming.get(source, ()):
            race = "{one} read {place} while {other} was writing it"
            cause = Cause(race, flight, move.flight, self.place(source))
            cell = (
                move.cell if flight.is_ordered_with(move.flight) else cell.met_by(move.cell, cause)
            )
        return cell

    def launch(self, move: Move) -> None:
        flight, slot, carried = move.flight, move.destination, move.cell
        for other in self.incoming.get(slot, ()):
            if not flight.is_ordered_with(other.flight):
                race = "{one} and {other} both wrote {place}"
                cause = Cause(race, other.flight, flight, self.place(slot))
                move.cell = move.cell.met_by(other.cell, cause)
        self._meet(slot, carried, flight)
        self._alert(slot)
        flight.moves.append(move)
        self._outgoing.setdefault(move.source, []).append(move)
        self.incoming.setdefault(slot, []).append(move)

    def land(self, flight: Flight, ok: bool) -> None:
        for move in flight.moves:
            for moves, slot in ((self._outgoing, move.source), (self.incoming, move.destination)):
                moves[slot].remove(move)
                if not moves[slot]:
                    del moves[slot]
            cell = move.cell if ok else Cell(cause=Cause("{one} had failed", flight))
            carriers = (*cell.carriers, flight)[-_HOPS_TOLD:]
            self._store(move.destination, cell._replace(carriers=carriers))
            if cell.cause:
                self._pass_on(move.destination, cell)
        flight.moves = []

    def void(self) -> None:
        for slot in list(self.watchers):
            self._alert(slot)
        self.cells.clear()
        for moves in self.incoming.values():
            for move in moves:
                move.cell = EMPTY

    def _pass_on(self, slot: Slot, spoiled: Cell) -> None:
        """A move that began before this arrived took it to be sound, as it then still was."""
        for move in self._outgoing.get(slot, ()):
            reader, writers = move.flight, (each.flight for each in self.incoming.get(slot, ()))
            if not any(reader.is_ordered_with(w) and w.number < reader.number for w in writers):
                move.cell = move.cell if move.cell.cause else spoiled
                self._alert(move.destination)

    def _meet(self, slot: Slot, cell: Cell, who: Flight | Writer | str) -> None:
        for moves, doing in ((self._outgoing, "reading"), (self.incoming, "writing")):
            for move in moves.get(slot, ()):
                if not move.flight.is_ordered_with(who):
                    race = f"{{one}} wrote {{place}} while {{other}} was {doing} it"
                    move.cell = move.cell.met_by(
                        cell, Cause(race, who, move.flight, self.place(slot))
                    )
                    self._alert(move.destination)

    def _store(self, slot: Slot, cell: Cell) -> None:
        if self.cells.get(slot, EMPTY).value != cell.value:
            self._alert(slot)
        self.cells[slot] = cell

    def _alert(self, slot: Slot) -> None:
        for reader in self.watchers.pop(slot, ()):
            reader.verified = 0
