"""The model in words, the same for every renderer. All of it is one line of plain text."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from stepcheck.explain.records import (
    BatchView,
    Lane,
    Milestones,
    Part,
    Run,
    Span,
    State,
    StepView,
    pool_sizes,
)
from stepcheck.explain.story import describe_exclusion, describe_positions, describe_request
from stepcheck.files.errors import one_line, printable
from stepcheck_spec.pools import SHARED
from stepcheck_spec.records import Config, Exclusion, Finish, Reason, Vote
from stepcheck_spec.rules.base import count

_LONGEST_NAME = 60
_HALF_A_LABEL = 10
_DOTS = "\N{HORIZONTAL ELLIPSIS}"
_MOST_ARRIVALS = 12
_MEANINGS: dict[str, str] = {
    Reason.TOKEN_BUDGET: "too little of the budget is left",
    Reason.REQUEST_LIMIT: "no seat is free",
    Reason.CACHE_CAPACITY: "too few blocks are free",
    Reason.QUEUED: "behind a request that is held up",
    Reason.STEP_TYPE: "the step is of the other type",
    Reason.IN_FLIGHT: "its result is not back yet",
}


def name(text: object) -> str:
    """An id, or any other word that came from outside."""
    text, half = one_line(str(text)), _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[:half]}...{text[-half:]}"


def labels(ids: Iterable[str]) -> dict[str, str]:
    """A short name for each, and no two alike. A long id keeps its ends, or where it differs."""
    texts = {each: one_line(str(each)) for each in ids}
    alike: defaultdict[str, list[str]] = defaultdict(list)
    for each, text in texts.items():
        is_long = len(text) > 2 * _HALF_A_LABEL + 1
        ends = text[:_HALF_A_LABEL] + _DOTS + text[-_HALF_A_LABEL:]
        alike[ends if is_long else text].append(each)
    found, seen = {}, Counter[str]()
    for ends, group in alike.items():
        columns = zip(*(texts[each] for each in group), strict=False)
        shared = len(list(takewhile(lambda letters: len(set(letters)) == 1, columns)))
        for each in group:
            label = ends if ends == texts[each] or not group[1:] else _around(texts[each], shared)
            seen[label] += 1
            found[each] = label if seen[label] == 1 else f"{label} ({seen[label]})"
    return found


def _around(text: str, place: int) -> str:
    return _DOTS + text[max(place - _HALF_A_LABEL, 0) : place + _HALF_A_LABEL] + _DOTS


def steps(first: int, last: int) -> str:
    return str(first) if first == last else f"{first}-{last}"


def heading(first: int, last: int) -> str:
    return f"{'step' if first == last else 'steps'} {steps(first, last)}"


def news(each: StepView, run: Run) -> Iterator[str]:
    """What came before the step."""
    for request in each.arrivals[:_MOST_ARRIVALS]:
        who = name(request.id) + (", the suite's last request," * (request.id in run.probes))
        yield f"{who} arrives: {one_line(describe_request(request, run.config))}"
    if len(each.arrivals) > _MOST_ARRIVALS:
        yield f"{len(each.arrivals) - _MOST_ARRIVALS} more arrive"
    yield from map(one_line, each.news)


def vote(held: Vote) -> str:
    ballots = ", ".join("yes" if ballot else "no" for ballot in held.ballots)
    quorum = {"all": all, "any": any}.get(held.quorum)
    result = "" if quorum is None else ": carried" if quorum(held.ballots) else ": lost"
    return f"{name(held.name)}, {name(held.quorum).upper()} of ({ballots}){result}"


def kind(lane: Lane, plainly: bool = False) -> str:
    """`plainly` does not say which kinds are inferred."""
    return " + ".join(_kind(ran, plainly) for ran in lane.batches) or "no batch"


def _kind(ran: BatchView, plainly: bool) -> str:
    if not ran.rows:
        return f"{name(ran.kind)} placeholder" if ran.kind else "placeholder"
    return name(ran.kind) if ran.stated or plainly else f"{ran.kind} (inferred)"


def tokens(lane: Lane, config: Config) -> str:
    return _shares([each.tokens for each in lane.batches], config.max_batch_tokens)


def seats(lane: Lane, config: Config) -> str:
    absent = f" and {lane.sitting_out} sitting out" if lane.sitting_out else ""
    return _shares([each.rows for each in lane.batches], config.max_batch_requests) + absent


def _shares(amounts: list[int], limit: int) -> str:
    return " + ".join(f"{amount}/{limit}" for amount in amounts or [0])


def blocks(lane: Lane, config: Config) -> str:
    parts = []
    for pool, size in pool_sizes(config).items():
        fill = lane.pools.get(pool)
        used = f"{'' if fill.exact else 'at least '}{fill.used}/{size}" if fill else "unknown"
        parts.append(used if pool == SHARED else f"{used} in cache {pool}")
    return " and ".join(parts)


def usage(lane: Lane, config: Config) -> str:
    return (
        f"{kind(lane)}: tokens {tokens(lane, config)}, seats {seats(lane, config)}, "
        f"blocks {blocks(lane, config)}"
    )


def calls(lane: Lane) -> str:
    """Empty unless the rank entered a collective."""
    names = ("a forward pass" if call is None else name(call) for call in lane.calls)
    return ", ".join(names) if any(lane.calls) else ""


def agreed(lane: Lane) -> str:
    pairs = (pair for ran in lane.batches for pair in ran.agreed.items())
    return ", ".join(f"{name(key)} = {name(value)}" for key, value in pairs)


def account(part: Part, lane: Lane, each: StepView, config: Config) -> str:
    """What a request ran, or why it did not, and how it ended."""
    return "; ".join(filter(None, [activity(part, lane, each, config), ending(part)]))


def activity(part: Part, lane: Lane, each: StepView, config: Config) -> str:
    if part.spans:
        return "; then ".join(map(_span, part.spans))
    if part.state is State.ENDED:
        return f"reported {count(part.emitted, 'token')}" if part.emitted else ""
    why = _why(part, lane, config) if each.complete else "no row before the run stopped"
    return f"{why} (preemption inferred: {part.loss})" if part.loss else why


def ending(part: Part) -> str:
    if part.finish in (None, Finish.ABORTED, Finish.REJECTED, Finish.FAILED):
        return part.finish or ""
    return f"finished: {name(part.finish)}"


def _span(span: Span) -> str:
    row = span.row
    positions = describe_positions(row.start, row.start + len(row.tokens))
    words = [count(len(row.tokens), "token"), positions]
    if span.prompt is None:
        words.append("though nobody submitted it")
    elif span.again:
        words.append("recomputing")
    elif (left := span.prompt - row.start - len(row.tokens)) > 0:
        words.append(f"{left} to go")
    words += [f"with {count(row.num_drafts, 'draft')}"] if row.num_drafts else []
    words += [f"taking {span.skipped} as cached"] if span.skipped else []
    return ", ".join(words)


def _why(part: Part, lane: Lane, config: Config) -> str:
    if stated := part.stated:
        bare = stated.needed is None and stated.available is None
        same = [why for why in part.proven if why.reason == stated.reason and why.needed]
        return f"{_reason(same[0])} (numbers inferred)" if bare and same else _reason(stated)
    if part.proven:
        return f"inferred: {'; '.join(map(_reason, part.proven))}"
    if not lane.batches:
        return "no reason given, and the events prove none: its rank ran no batch"
    left = config.max_batch_tokens - min(each.tokens for each in lane.batches)
    free = config.max_batch_requests - min(each.rows for each in lane.batches)
    room = f"{count(left, 'token')} and {count(free, 'row')}"
    return f"no reason given, and the events prove none: the batch had room for {room}"


def _reason(why: Exclusion) -> str:
    if why.needed is None and why.available is None:
        meaning = _MEANINGS.get(why.reason)
        return f"{why.reason}: {meaning}" if meaning else name(why.reason)
    if why.reason in tuple(Reason):
        return printable(describe_exclusion(why))
    # What the numbers of an engine's own reason count is not ours to say.
    numbers = {"needed": why.needed, "available": why.available}
    given = (f"{key} {name(value)}" for key, value in numbers.items() if value is not None)
    return f"{name(why.reason)}: {', '.join(given)}"


def milestones(runs: Sequence[Run]) -> Iterator[tuple[str, list[str]]]:
    """For each request, when its client heard from each engine."""
    marks = [run.milestones() for run in runs]
    for request_id in dict.fromkeys(request_id for each in marks for request_id in each):
        yield request_id, [_milestones(each.get(request_id)) for each in marks]


def _milestones(marks: Milestones | None) -> str:
    if marks is None:
        return ""
    token = "no token" if marks.first_token is None else f"first token at {marks.first_token}"
    end = "no end" if marks.end is None else f"{name(marks.finish)} at {marks.end}"
    return f"{token}, {end}"


def violation(run: Run) -> str:
    if not (broken := run.violation):
        return ""
    return one_line(f"{broken.rule} broken: {broken.message}")
