"""The standard names among the values that ranks agree on, and how a run can refute each.

Ranks that all believe the same wrong thing hang or corrupt as surely as ranks that differ. Each
function takes the value and the ranks' batches, and returns the fact that refutes it, if any. A
placeholder refutes nothing, since an engine may fill it with as many dummy tokens as it likes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stepcheck_spec.facts import CheckedBatch
from stepcheck_spec.records import Kind
from stepcheck_spec.rules.base import count

Batches = Sequence[CheckedBatch]


def _tokens(counts: Sequence[int], batches: Batches) -> str | None:
    if len(counts) != len(batches):
        return f"there are {len(batches)} ranks"
    wrong = (ran for ran in batches if ran.tokens and ran.tokens != counts[ran.batch.rank])
    return next(map(_size, wrong), None)


def _padded_tokens(size: int, batches: Batches) -> str | None:
    return next((_size(ran) for ran in batches if ran.tokens > size), None)


def _uniform_tokens(each: int | None, batches: Batches) -> str | None:
    for row in (row for ran in batches for row in ran.batch.rows):
        if each and len(row.tokens) != each:
            return f"the row of request {row.request_id} has {count(len(row.tokens), 'token')}"
    return None


def _any_prefill(claimed: bool, batches: Batches) -> str | None:
    rows = [checked for ran in batches for checked in ran.rows]
    if claimed:
        only_decodes = rows and all(checked.phase is Kind.DECODE for checked in rows)
        return "every row is a decode" if only_decodes else None
    prefills = (checked.tracked.id for checked in rows if checked.phase is Kind.PREFILL)
    return next((f"request {name} was prefilled" for name in prefills), None)


def _skip_drafts(claimed: bool, batches: Batches) -> str | None:
    for checked in (checked for ran in batches for checked in ran.rows) if claimed else ():
        tracked = checked.tracked
        length = len(tracked.request.prompt) + tracked.request.max_tokens
        samples = checked.own_end >= tracked.history.settled
        if samples and checked.end + 1 < length and not tracked.ended:
            return f"request {tracked.id} goes on decoding, and needs its next drafts"
    return None


def _size(ran: CheckedBatch) -> str:
    return f"rank {ran.batch.rank} ran {count(ran.tokens, 'token')}"


REFUTATIONS: Mapping[str, Callable[[Any, Batches], str | None]] = {
    "tokens": _tokens,
    "padded_tokens": _padded_tokens,
    "uniform_tokens": _uniform_tokens,
    "any_prefill": _any_prefill,
    "skip_drafts": _skip_drafts,
}
