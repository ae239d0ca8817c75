"""The standard names among the values that ranks agree on, and how a run can refute each.

Ranks that all believe the same wrong thing hang or corrupt as surely as ranks that differ. Each
function takes the value and the ranks' batches, and returns the fact that refutes it, if any. A
placeholder refutes nothing, since an engine may fill it with as many dummy tokens as it likes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from stepcheck_spec.facts import CheckedBatch
from stepcheck_spec.records import Kind
from stepcheck_spec.rules.base import count

Batches = Sequence[CheckedBatch]


class Fact(NamedTuple):
    """What refutes a value, with the request or the rank that it is about."""

    text: str
    requests: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()


def _tokens(counts: Sequence[int], batches: Batches) -> Fact | None:
    if len(counts) != len(batches):
        return Fact(f"there are {len(batches)} ranks")
    wrong = (ran for ran in batches if ran.tokens and ran.tokens != counts[ran.batch.rank])
    return next(map(_size, wrong), None)


def _padded_tokens(size: int, batches: Batches) -> Fact | None:
    return next((_size(ran) for ran in batches if ran.tokens > size), None)


def _uniform_tokens(each: int | None, batches: Batches) -> Fact | None:
    for row in (row for ran in batches for row in ran.batch.rows):
        if each and len(row.tokens) != each:
            name, tokens = row.request_id, count(len(row.tokens), "token")
            return Fact(f"the row of request {name} has {tokens}", (name,))
    return None


def _any_prefill(claimed: bool, batches: Batches) -> Fact | None:
    rows = [checked for ran in batches for checked in ran.rows]
    if claimed:
        only_decodes = rows and all(checked.phase is Kind.DECODE for checked in rows)
        return Fact("every row is a decode") if only_decodes else None
    prefills = (checked.tracked.id for checked in rows if checked.phase is Kind.PREFILL)
    return next((Fact(f"request {name} was prefilled", (name,)) for name in prefills), None)


def _skip_drafts(claimed: bool, batches: Batches) -> Fact | None:
    for checked in (checked for ran in batches for checked in ran.rows) if claimed else ():
        tracked = checked.tracked
        length = len(tracked.request.prompt) + tracked.request.max_tokens
        samples = checked.own_end >= tracked.history.settled
        if samples and checked.end + 1 < length and not tracked.ended:
            text = f"request {tracked.id} goes on decoding, and needs its next drafts"
            return Fact(text, (tracked.id,))
    return None


def _size(ran: CheckedBatch) -> Fact:
    return Fact(f"rank {ran.batch.rank} ran {count(ran.tokens, 'token')}", ranks=(ran.batch.rank,))


REFUTATIONS: Mapping[str, Callable[[Any, Batches], Fact | None]] = {
    "tokens": _tokens,
    "padded_tokens": _padded_tokens,
    "uniform_tokens": _uniform_tokens,
    "any_prefill": _any_prefill,
    "skip_drafts": _skip_drafts,
}
