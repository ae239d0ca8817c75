"""A run laid out for a page: bounded in size, and nothing but text and numbers, so it pickles."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from attrs import frozen

from stepcheck.explain import words
from stepcheck.explain.records import Lane, Part, Run, State, StepView
from stepcheck.explain.request_state import blocks_of
from stepcheck.explain.story import describe_addresses
from stepcheck_spec.records import Config, Finish

_MOST_REQUESTS = 60
_MOST_BLOCKS = 48
_MOST_NOTES = 24
_LONGEST_TEXT = 600
_MARKS = {State.WAITING: "\N{MIDDLE DOT}", State.PREEMPTED: "X", State.IN_FLIGHT: "~"}


@frozen
class Cell:
    """One request in one step."""

    state: str
    mark: str
    account: str
    addresses: str
    ends: bool


@frozen
class Block:
    """A block, or a range of blocks that are alike."""

    label: str
    owners: str
    use: str
    """`written`, `read`, or `held` by a request that sits out, when it last ran."""


@frozen
class Slice:
    """One rank in one step."""

    kind: str
    usage: str
    tokens: int
    blocks: int | None
    counted: bool
    cells: dict[int, Cell]
    """By the place of the request in `Timeline.requests`."""
    block_map: list[Block]
    notes: list[str]


@frozen
class Column:
    steps: str
    heading: str
    notes: list[str]
    violation: str
    slices: dict[int, Slice]


@frozen
class Timeline:
    budget: int
    pool: int
    requests: list[str]
    lanes: dict[int, list[int]]
    """For each rank, the places of its requests."""
    columns: list[Column]
    omitted: list[str]


def lay_out(run: Run, most_cells: int = 12_000) -> Timeline:
    """A run that is too large keeps its violation: the steps before it, and the requests in it."""
    everyone, total = _requests(run.steps), len(run.steps)
    ranks = sorted({rank for each in run.steps for rank in each.lanes})
    room = max(most_cells // (min(len(everyone), _MOST_REQUESTS) + 10 * len(ranks) or 1), 1)
    at_the_end = bool(run.steps) and run.steps[-1].broken
    steps = run.steps[-room:] if at_the_end else run.steps[:room]
    present = _requests(steps)
    places = {request_id: at for at, request_id in enumerate(_chosen(present, run))}
    columns = [_column(each, run, places) for each in steps]
    slices = [pair for column in columns for pair in column.slices.items()]
    lanes = {
        rank: sorted({at for own, each in slices if own == rank for at in each.cells})
        for rank in ranks
    }
    omitted = []
    if steps and (total > len(steps) or steps[0].first):
        shown = words.heading(steps[0].first, steps[-1].last)
        omitted.append(f"This is only {shown}; stepcheck explain --steps shows the others.")
    if len(present) > len(places):
        omitted.append(f"{len(places)} of {len(present)} requests are shown.")
    config, names = run.config, [words.name(request_id) for request_id in places]
    return Timeline(config.max_batch_tokens, config.num_blocks, names, lanes, columns, omitted)


def _requests(steps: Sequence[StepView]) -> list[str]:
    ids: dict[str, object] = {}
    for each in steps:
        ids |= dict.fromkeys(request.id for request in each.arrivals)
        for lane in each.lanes.values():
            ids |= lane.parts
    return list(ids)


def _chosen(ids: list[str], run: Run) -> list[str]:
    involved = set(run.violation.requests) if run.violation else set()
    chosen = set(sorted(ids, key=lambda each: each not in involved)[:_MOST_REQUESTS])
    return [each for each in ids if each in chosen]


def _column(each: StepView, run: Run, places: dict[str, int]) -> Column:
    notes = [*words.news(each, run), *(f"vote {words.vote(vote)}" for vote in each.votes)]
    return Column(
        words.steps(each.first, each.last),
        words.heading(each.first, each.last),
        [note[:_LONGEST_TEXT] for note in notes[:_MOST_NOTES]],
        words.violation(run)[:_LONGEST_TEXT] if each.broken else "",
        {rank: _slice(lane, each, run.config, places) for rank, lane in each.lanes.items()},
    )


def _slice(lane: Lane, each: StepView, config: Config, places: dict[str, int]) -> Slice:
    cells = {
        places[request_id]: _cell(part, words.account(part, lane, each, config))
        for request_id, part in lane.parts.items()
        if request_id in places
    }
    notes = [f"Entered: {calls}."] if len(each.lanes) > 1 and (calls := words.calls(lane)) else []
    if lane.copies:
        notes.append(f"Copied first: block {', '.join(f'{a} to {b}' for a, b in lane.copies)}.")
    return Slice(
        "".join(words.name(ran.kind or "-")[0].upper() for ran in lane.batches[:3]),
        words.usage(lane, config)[:_LONGEST_TEXT],
        max((ran.tokens for ran in lane.batches), default=0),
        lane.blocks,
        lane.counted,
        cells,
        _block_map(lane, config),
        [note[:_LONGEST_TEXT] for note in notes],
    )


def _cell(part: Part, account: str) -> Cell:
    if part.spans:
        tokens = sum(len(span.row.tokens) for span in part.spans)
        lone_decode = part.state is State.DECODE and tokens == 1
        mark = part.state[0].upper() + ("" if lone_decode else str(tokens))
    else:
        mark = _MARKS.get(part.state) or {Finish.ABORTED.value: "A"}.get(part.finish or "", "E")
    addresses = "; ".join(table for span in part.spans for table in describe_addresses(span.row))
    return Cell(
        part.state.value,
        mark,
        account[:_LONGEST_TEXT],
        addresses[:_LONGEST_TEXT],
        bool(part.finish),
    )


def _block_map(lane: Lane, config: Config) -> list[Block]:
    owners: defaultdict[int, dict[str, None]] = defaultdict(dict)
    uses: dict[int, str] = {}
    for use, block, request_id in _uses(lane, config):
        owners[block][request_id] = None
        uses[block] = use
    merge = len(uses) > _MOST_BLOCKS
    stretches = groupby(
        enumerate(sorted(uses)),
        lambda pair: (pair[1] - pair[0] * merge, owners[pair[1]], uses[pair[1]]),
    )
    found: list[Block] = []
    for (_, who, use), stretch in stretches:
        if len(found) == _MOST_BLOCKS:
            return [*found, Block("...", "and more", "held")]
        blocks = [block for _, block in stretch]
        names = [words.name(each) for each in list(who)[:3]] + ["..."] * (len(who) > 3)
        found.append(Block(words.steps(blocks[0], blocks[-1]), ", ".join(names), use))
    return found


def _uses(lane: Lane, config: Config) -> Iterator[tuple[str, int, str]]:
    """The weakest use first."""
    parts = lane.parts.values()
    held = [part.previous for part in parts if part.previous and not part.loss]
    rows = [span.row for part in parts for span in part.spans]
    for use, some in (("held", held), ("read", rows), ("written", rows)):
        for row in some:
            for block in blocks_of(row, config, written=use == "written"):
                yield use, block, row.request_id
