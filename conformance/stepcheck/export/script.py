"""Writes a failing run on vLLM as a script that needs only vLLM.

The script is made from the run's events and not from its scenario. So it has the suite's own last
request, if that is what failed, and nothing that came after the failure. The model's answers and
wrong drafts become plain data, and the template keeps only the lines that this run needs.
"""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2
from attrs import Factory, define

from stepcheck.export import settings
from stepcheck.export.facts import BY_CLAUSE, IN_WORDS
from stepcheck.files.errors import printable
from stepcheck.scenarios import model
from stepcheck_spec.events import Aborted, Event, Ran, Stepped, Submitted
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.records import Config, Request
from stepcheck_spec.rules.base import Violation

_WIDTH, _SHORTEST_RUN = 100, 5
_PATIENCE, _PATIENCE_PER_TOKEN = 100, 2
"""A request may have to recompute all that it had, a token a step, before it gets any further."""
_LEGEND = {
    "arrives": "A request arrives before the step with that number.",
    "aborts": "Its client may abort it before a later one.",
    "answer": "The model gives its answer, and then the token 2.",
    "wrong_drafts": "The drafter guesses right, except at the positions in wrong_drafts.",
    "images": "An image is its hash, offset, length, and is_embed if it has gaps.",
}


@define
class _Played:
    request: Request
    arrives: int
    aborts: int | None = None
    first_start: int | None = None
    answers: list[tuple[int, Sequence[int]]] = Factory(list)
    """For each row that sampled, the length that this gave and the drafts that were to follow."""


def write(release: str, config: Config, events: Sequence[Event], violation: Violation) -> str:
    fact = BY_CLAUSE[violation.code]
    played, resets = _read(events)
    # The front end refuses a prompt that leaves no room, so the core never hears of it.
    played = [each for each in played if len(each.request.prompt) < config.max_model_len]
    requests = [each.request for each in played]
    rows = [_fields(each, config, requests) for each in played]
    keys = [key for key in rows[0] if key == "arrives" or any(_is_set(key, row) for row in rows)]
    longest = max(min(len(r.prompt) + r.max_tokens, config.max_model_len) for r in requests)
    last_step = max([*resets, *(each.aborts or each.arrives for each in played)])
    missed = next((e for e in played if (e.request.id,) == violation.requests[-1:]), played[0])
    stops = ["EOS"] * bool(config.stop_tokens) + ['r["stops"]'] * ("stops" in keys)
    return _template().render(
        settings.model(config),
        config=config,
        fact=fact,
        fact_in_words=IN_WORDS[fact],
        headline=_comment(f"Expected: {IN_WORDS[fact]}")
        + "\n"
        + _comment(f"On {release}: {violation.message}"),
        scheduler=_call("SCHEDULER = ", settings.scheduler(config)),
        cache=_call("CACHE = ", settings.cache(config)),
        speculative=_call("SPECULATIVE = ", settings.speculative(config)),
        legend=_comment(" ".join(text for key, text in _LEGEND.items() if key in keys)),
        requests=[_entry(r.id, row, keys) for r, row in zip(requests, rows, strict=True)],
        keys=keys,
        resets=resets,
        media="images" in keys,
        drafts=config.draft_tokens,
        serialises=config.stop_tokens and config.options.get("multiprocessing", True),
        stops=" + ".join(stops) or "[]",
        margin=(config.overlap + 2) * (config.draft_tokens + 1),
        last_step=last_step,
        patience=_PATIENCE + _PATIENCE_PER_TOKEN * longest,
        place=violation.place,
        missed=missed.request.id,
        missed_at=missed.first_start,
    )


def _read(events: Sequence[Event]) -> tuple[list[_Played], list[int]]:
    """Each request's part in the run, and the steps before which the cache was reset."""
    played: dict[str, _Played] = {}
    resets, step = [], 0
    for event in events:
        match event:
            case Submitted(request):
                played[request.id] = _Played(request, step)
            case Aborted(request_id):
                played[request_id].aborts = step
            case CacheReset():
                resets.append(step)
            case Stepped():
                step += 1
            case Ran(batch, results):
                for row, result in zip(batch.rows, results, strict=True):
                    each, end = played[row.request_id], row.start + len(row.tokens) - row.num_drafts
                    if each.first_start is None:
                        each.first_start = row.start
                    if end >= len(each.request.prompt):
                        each.answers.append((end + len(result.tokens), result.drafts))
    return list(played.values()), resets


def _fields(played: _Played, config: Config, everyone: Sequence[Request]) -> dict[str, Any]:
    request, prompt = played.request, played.request.prompt
    known = max((length + len(drafts) for length, drafts in played.answers), default=len(prompt))
    answer = model.continuation(request.namespace, prompt, known - len(prompt), request.media)
    wrong = set()
    for length, drafts in played.answers:
        misses = (
            at for at, draft in enumerate(drafts, length) if draft != answer[at - len(prompt)]
        )
        wrong.add(next(misses, None))
    return {
        "arrives": played.arrives,
        "aborts": played.aborts,
        "prompt": list(prompt),
        "max_tokens": request.max_tokens,
        "priority": request.priority,
        "salt": request.namespace,
        "stops": _stops(request),
        "answer": list(answer) if _answers_matter(config, everyone) else [],
        "wrong_drafts": sorted(at for at in wrong if at is not None),
        "images": [
            (i.id, i.offset, i.length, [at not in i.gaps for at in range(i.length) if i.gaps])
            for i in request.media
        ],
    }


def _is_set(key: str, row: dict[str, Any]) -> bool:
    return row[key] is not None if key in ("aborts", "salt") else bool(row[key])


def _stops(request: Request) -> list[int]:
    return [token for token in (request.stop_token, *request.stop_tokens) if token is not None]


def _answers_matter(config: Config, requests: Sequence[Request]) -> bool:
    """They do if a token may end a request, or if another prompt may go on as an answer does."""
    prompts = {request.prompt for request in requests}
    goes_on = any(one != other and other[: len(one)] == one for one in prompts for other in prompts)
    return bool(config.stop_tokens or any(map(_stops, requests)) or goes_on)


def _entry(request_id: str, row: dict[str, Any], keys: Sequence[str]) -> str:
    opening = f"    {_python(request_id)}: "
    return f"{opening}{_call(opening, {key: row[key] for key in keys})},"


def _call(opening: str, values: dict[str, Any]) -> str:
    """`dict(...)`, on the line of `opening` if it fits there."""
    parts = [f"{name}={_python(value)}" for name, value in values.items()]
    if len(f"{opening}dict({', '.join(parts)}),") <= _WIDTH:
        return f"dict({', '.join(parts)})"
    indent = " " * (len(opening) - len(opening.lstrip()))
    return "dict(\n" + "".join(f"{indent}    {part},\n" for part in parts) + f"{indent})"


def _python(value: Any) -> str:
    if isinstance(value, str) and value.isascii() and value.replace("_", "").isalnum():
        return f'"{value}"'
    if isinstance(value, list) and all(type(each) is int for each in value):
        return f"[{', '.join(_runs(value))}]"
    return ascii(value)


def _runs(tokens: list[int]) -> Iterator[str]:
    """Long prompts are mostly runs that count up, or that repeat one token."""
    at = 0
    while at < len(tokens):
        first, end = tokens[at], at + 1
        rise = tokens[end] - first if end < len(tokens) else None
        while rise in (0, 1) and end < len(tokens) and tokens[end] - tokens[end - 1] == rise:
            end += 1
        if end - at < _SHORTEST_RUN:
            end = at + 1
            yield str(first)
        else:
            yield f"*range({first}, {first + end - at})" if rise else f"*[{first}] * {end - at}"
        at = end


def _comment(text: str) -> str:
    """Ids come from a file, so nothing in the text may end the comment."""
    return textwrap.fill(printable(text), _WIDTH, initial_indent="# ", subsequent_indent="# ")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["python"] = _python
    return environment.get_template("script.py.j2")
