"""The feature `media`: prompts hold items, which compete for the encoder's budget and cache.

An item's id spells its shape, as `B4` or `A5-2` with a gap at index 2. So one id has one shape in
whatever scenario it ends up. A scenario draws from a few shapes and a few letters, so that items
repeat, and a prompt that resembles another has its items too, or just not quite.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from string import ascii_uppercase
from typing import ClassVar

from attrs import evolve

from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import with_request
from stepcheck.scenarios.hooks import DrawRequest, Fields, Sketch, Support
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.mutant import USUAL_WEIGHT, Mutant, Mutation
from stepcheck.scenarios.prompts import PLACEHOLDER, with_placeholders
from stepcheck.scenarios.shapes import Room, Shape
from stepcheck_spec.events import Event, Ran
from stepcheck_spec.features.media.items import Register, encoder_room, fits
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.media_records import Item
from stepcheck_spec.records import Batch, Config, Feature, Request, Row
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_ODDS_OF_USE = 0.15
_ODDS_OF_NO_LIMIT, _ODDS_OF_WHOLE_ITEMS, _ODDS_OF_GAPS = 0.1, 0.3, 0.25
_LETTERS, _SHAPES, _DENSITIES = (1, 2, 3, 26), (1, 2, 3), (0.3, 0.6, 0.9)
_ODDS_OF_A_SLIP = 0.5
"""That a prompt's items differ from those of its kin, under the same tokens."""
_MOST_ITEMS, _ODDS_OF_TWO_ITEMS = 6, 0.75
_CHUNKED = {Feature.MEDIA, Feature.CHUNKED_PREFILL}
_CUT_BY_THE_BUDGET = Shape(
    load=loads.ORDINARY, pool=Room.AMPLE, seats=Room.AMPLE, budget=Room.TIGHT, on=_CHUNKED
)


class _Media(Support):
    specialised: ClassVar = True
    strains: ClassVar = {
        "encode-once": (
            _CUT_BY_THE_BUDGET,
            Shape(pool=Room.AMPLE, budget=Room.TIGHT, on=_CHUNKED),
        ),
        "token-budget": (_CUT_BY_THE_BUDGET,),
        "draft-kv": (
            Shape(load=loads.REPEATED, budget=Room.TIGHT, on={*_CHUNKED, Feature.DRAFTER_CACHE}),
        ),
        "kv-integrity": (Shape(load=loads.REPEATED, on={Feature.MEDIA, Feature.PREFIX_CACHE}),),
        "progress": (Shape(budget=Room.TIGHT, on=_CHUNKED),),
        "bounded-wait": (Shape(load=loads.STREAM, pool=Room.AMPLE, seats=Room.AMPLE, on=_CHUNKED),),
    }

    def odds(self, density: float) -> float:
        return _ODDS_OF_USE

    def draw_beside_limits(self, choices: Choices, config: Config) -> Config:
        if choices.chance(_ODDS_OF_NO_LIMIT):
            return config
        budget = choices.smallish(1, config.max_model_len)
        ample = 2 * max(budget, config.max_batch_tokens)  # Even if `fit` raises the budget to that.
        cache = choices.pick((budget, budget, budget + choices.between(1, budget), ample))
        whole = choices.chance(_ODDS_OF_WHOLE_ITEMS)
        return evolve(config, encoder_budget=budget, encoder_cache=cache, whole_items=whole)

    def request_drawer(self, stage: Stage) -> DrawRequest:
        choices = stage.choices
        shapes = [_draw_shape(stage) for _ in range(choices.pick(_SHAPES))]
        letters, density = ascii_uppercase[: choices.pick(_LETTERS)], choices.pick(_DENSITIES)

        def draw(sketch: Sketch) -> Fields:
            items = _sound(
                sketch.kin.media if sketch.kin else (), sketch.prompt, Register(PLACEHOLDER)
            )
            position = max(_shared(sketch), items[-1].end if items else 0)
            if items and choices.chance(_ODDS_OF_A_SLIP):
                items = _slipped(choices, items)
            while position < len(sketch.prompt) and len(items) < _MOST_ITEMS:
                length, gaps = choices.pick(shapes)
                if position + length <= len(sketch.prompt) and choices.chance(density):
                    items.append(_item(choices.pick(letters), position, length, gaps))
                    position += length
                else:
                    position += choices.smallish(1, len(sketch.prompt) - position)
            sketch.prompt = with_placeholders(sketch.prompt, items)
            return {"media": items}

        return draw

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [
            (_change_someones_items, 2 * USUAL_WEIGHT),
            (_nudge_the_encoder, USUAL_WEIGHT),
            (_press_on_the_encoder, 3 * USUAL_WEIGHT),
        ]

    def mend(self, scenario: Scenario, oversize: bool) -> Scenario:
        """Other edits cut and replace prompts, and know nothing of items."""
        tokens = {
            r.prompt[at]
            for r in scenario.requests
            for i in r.media
            for at in i.positions(end=len(r.prompt))
        }
        register = Register(PLACEHOLDER if PLACEHOLDER in tokens else None)
        for index, request in enumerate(scenario.requests):
            if not request.media:
                continue
            items = _sound(request.media, request.prompt, register)
            while not (oversize or fits(scenario.config, evolve(request, media=items))):
                items.remove(max(items, key=lambda item: item.length))
            if len(items) < len(request.media):
                scenario = with_request(scenario, index, media=items)
        return scenario

    def simplify(self, scenario: Scenario) -> Iterator[Scenario]:
        for index, request in enumerate(scenario.requests):
            for item in request.media:
                shorter = _without_tokens(request, range(item.offset, item.end))
                yield with_request(scenario, index, prompt=shorter.prompt, media=shorter.media)
            for at in range(len(request.prompt)) if len(request.media) else ():
                if not any(item.offset <= at < item.end for item in request.media):
                    shorter = _without_tokens(request, range(at, at + 1))
                    yield with_request(scenario, index, prompt=shorter.prompt, media=shorter.media)
        shapes = {item.id: item for request in scenario.requests for item in request.media}
        for item in shapes.values():
            for at in (*item.gaps, item.length - 1) if item.size > 1 or item.gaps else ():
                requests = [_shortened(request, item.id, at) for request in scenario.requests]
                yield evolve(scenario, requests=requests)

    def last_request(self, request: Request, scenario: Scenario) -> Request:
        config = scenario.config
        if not (config.encoder_budget or config.encoder_cache):
            return request
        items = [(each, item) for each in scenario.requests for item in each.media]
        token = next((each.prompt[item.positions()[0]] for each, item in items), PLACEHOLDER)
        length = min(_largest(config), len(request.prompt))
        taken, id = {item.id for _, item in items}, "last"
        while id in taken:
            id += "'"
        prompt = (token,) * length + request.prompt[length:]
        return evolve(request, prompt=prompt, media=[Item(id, 0, length)])

    def turns(self, event: Event, ledger: Ledger) -> Iterator[tuple[str, str]]:
        for row in event.batch.rows if isinstance(event, Ran) else ():
            tracked = ledger.requests.get(row.request_id)
            media = tracked.request.media if tracked and not tracked.last else ()
            for at, item in enumerate(media):
                assert isinstance(event, Ran)
                if turn := _turn(item, media[:at], row, event.batch):
                    yield row.request_id, turn

    def describe_request(self, request: Request, config: Config) -> str | None:
        return ", ".join(
            f"item {item.id} at {item.offset}..{item.end - 1}"
            + (f" with gaps {list(item.gaps)}" if item.gaps else "")
            for item in request.media
        )

    def describe_batch(self, batch: Batch) -> str | None:
        deeds = (("dropped", batch.drops), ("encoded", batch.encodes))
        told = " and ".join(f"{deed} {', '.join(map(str, ids))}" for deed, ids in deeds if ids)
        return told and f"the encoder{f' of rank {batch.rank}' if batch.rank else ''} {told}"


def _item(letter: str, offset: int, length: int, gaps: Sequence[int]) -> Item:
    return Item("-".join((f"{letter}{length}", *map(str, gaps))), offset, length, tuple(gaps))


def _largest(config: Config) -> int:
    room = encoder_room(config)
    return min(room, config.max_batch_tokens) if config.whole_items else room


def _draw_shape(stage: Stage) -> tuple[int, list[int]]:
    """Small, or about as large as one of the limits."""
    choices, config = stage.choices, stage.config
    most = min(_largest(config) + (Feature.OVERSIZE in stage.features), max(1, stage.largest - 1))
    length = choices.pick((1, 2, most, most, most // 2 + 1, choices.smallish(1, most)))
    if not choices.chance(_ODDS_OF_GAPS):
        return min(length, most), []
    return length + 1, [choices.pick((0, length, choices.between(0, length)))]


def _shared(sketch: Sketch) -> int:
    """How much of a prompt is its kin's. A new item there would end the likeness."""
    pairs = zip(sketch.prompt, sketch.kin.prompt if sketch.kin else (), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _sound(items: Iterable[Item], prompt: tuple[int, ...], register: Register) -> list[Item]:
    kept: list[Item] = []
    for item in items:
        if not register.problem(item, prompt, kept[-1].end if kept else 0):
            kept.append(item)
    return kept


def _slipped(choices: Choices, items: Sequence[Item]) -> list[Item]:
    """With one that is another picture, or whose placeholders are now bare tokens."""
    at = choices.pick((len(items) - 1, choices.below(len(items))))
    old = items[at]
    other = _item(choices.pick("ABC".replace(old.id[:1], "")), old.offset, old.length, old.gaps)
    return [*items[:at], *choices.pick(([other], [other], [])), *items[at + 1 :]]


def _change_someones_items(mutant: Mutant) -> None:
    choices, place = mutant.choices, mutant.someone()
    request, known = mutant.requests[place], [i for each in mutant.requests for i in each.media]
    if request.media and choices.chance(_ODDS_OF_A_SLIP):
        mutant.edit(place, media=_slipped(choices, request.media))
    elif known:
        new = choices.pick(known)
        new = evolve(new, offset=len(request.prompt))
        prompt = with_placeholders(request.prompt + request.prompt[:1] * new.length, [new])
        mutant.edit(place, prompt=prompt, media=[*request.media, new])


def _nudge_the_encoder(mutant: Mutant) -> None:
    name = mutant.choices.pick(("encoder_budget", "encoder_cache"))
    if limit := getattr(mutant.config, name):
        mutant.configure(**{name: max(1, limit + mutant.choices.pick((-1, 1, -limit // 2)))})


def _press_on_the_encoder(mutant: Mutant) -> None:
    """The cache shrinks to about one item, and a rival just ahead of the focus wants all of it."""
    choices, focus = mutant.choices, mutant.requests[mutant.focus]
    if not (focus.media and mutant.config.encoder_cache):
        return
    room = max(item.size for each in mutant.requests for item in each.media) + 1
    lead = choices.pick((1, 1, choices.smallish(0, room)))
    items = [_item("Y", 0, lead, ())] if lead and choices.chance(_ODDS_OF_TWO_ITEMS) else []
    items.append(_item("Z", lead, room, ()))
    prompt = (PLACEHOLDER,) * (lead + room)
    rival = evolve(focus, prompt=prompt, media=items, max_tokens=1, aborts=None, retry=False)
    mutant.requests.insert(mutant.focus, rival)
    mutant.focus += 1
    config = mutant.config
    mutant.configure(
        encoder_budget=room,
        encoder_cache=room,
        max_batch_requests=config.max_batch_requests + 1,
        max_model_len=max(config.max_model_len, len(prompt) + 1),
        num_blocks=config.num_blocks + (1 + len(config.caches)) * (len(prompt) + 1),
    )


def _without_tokens(request: ScriptedRequest, span: range) -> ScriptedRequest:
    """And without any item that begins among them."""
    prompt = request.prompt[: span.start] + request.prompt[span.stop :]
    media = [
        item if item.offset < span.start else evolve(item, offset=item.offset - len(span))
        for item in request.media
        if item.offset not in span
    ]
    return evolve(request, prompt=prompt, media=media) if prompt else request


def _shortened(request: ScriptedRequest, id: str, index: int) -> ScriptedRequest:
    """Wherever it has that item, the item loses one index."""
    prompt, media, lost = list(request.prompt), [], 0
    for item in request.media:
        item = evolve(item, offset=item.offset - lost)
        if item.id == id:
            del prompt[item.offset + index]
            gaps = [gap - (gap > index) for gap in item.gaps if gap != index]
            item, lost = evolve(item, length=item.length - 1, gaps=gaps), lost + 1
        media.append(item)
    return evolve(request, prompt=prompt, media=media)


def _turn(item: Item, earlier: Sequence[Item], row: Row, batch: Batch) -> str | None:
    start, end = row.start, row.start + len(row.tokens)
    ahead = "looking ahead" * bool(row.lookahead)
    if end == item.offset:
        return f"stopped before an item {ahead}"
    if not (item.offset < end and start < item.end):
        return None
    if not item.positions(start, end):
        return f"ran only an item's gaps {ahead}"
    how = "encoded" if item.id in batch.encodes else "found"
    parts = [how, "evicting" * bool(batch.drops), "entered" * (start > item.offset)]
    is_repeated = any(each.id == item.id and each.end > start for each in earlier)
    return " ".join([*parts, "cut" * (end < item.end), "again" * is_repeated])


SUPPORT = _Media()
