"""The events of moving KV."""

from attrs import frozen

from stepcheck_spec.events import Notice
from stepcheck_spec.records import Transfer


@frozen
class TransferStarted(Notice):
    name = "transfer_started"

    number: int
    transfer: Transfer
    delay: int = 0
    """The steps until it is due."""


@frozen
class TransferEnded(Notice):
    """The engine has seen its end. Until then it may have read or written at any moment."""

    name = "transfer_ended"

    number: int
    ok: bool


@frozen
class Synced(Notice):
    """The host has waited for all of a rank's batches but the last `running`."""

    name = "synced"

    rank: int
    running: int = 0


def memory_name(memory: int | str) -> str:
    return memory if isinstance(memory, str) else f"rank {memory}"


def route(transfer: Transfer) -> str:
    return f"{memory_name(transfer.source)} to {memory_name(transfer.destination)}"
