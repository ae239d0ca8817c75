"""Scenarios as JSON files.

The keys are the fields of the records, so a feature's fields need no code here. What is particular
to a file is that a prompt may be given as its length, and that sizes have limits, so that a typing
mistake cannot take all the machine's memory.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from attrs import evolve

from stepcheck.files import json_file
from stepcheck.files.io import write_atomically
from stepcheck.files.json_file import require
from stepcheck.scenarios.edits import actions_of, step_of
from stepcheck.scenarios.prompts import private_prompts, with_placeholders
from stepcheck_spec.features.catalogue import problems
from stepcheck_spec.media_records import Item
from stepcheck_spec.plain import read, without_defaults
from stepcheck_spec.records import TOKEN_IDS, Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

FORMAT = 1

MAX_REQUESTS = 20_000
MAX_TOKENS = 5_000_000
MAX_STEP = 1_000_000
CONFIG_LIMITS = {
    "block_size": 65_536,
    "num_blocks": 5_000_000,
    "max_model_len": 2_097_152,
    "overlap": 64,
    "draft_tokens": 256,
    "ranks": 64,
    "host_blocks": 5_000_000,
}


def load(path: Path) -> Scenario:
    with json_file.blaming(path):
        return from_json(json_file.parse(json_file.read(path)))


def load_lines(path: Path) -> Iterator[Scenario]:
    """One scenario a line. A file that does not exist has none."""
    with json_file.blaming(path):
        lines = json_file.read(path).splitlines() if path.exists() else []
    for number, line in enumerate(lines, 1):
        if line.strip():
            with json_file.blaming(f"{path}:{number}"):
                yield from_json(json_file.parse(line))


def save_lines(path: Path, scenarios: Iterable[Scenario]) -> None:
    write_atomically(path, "".join(f"{json.dumps(to_json(each))}\n" for each in scenarios))


def save(path: Path, scenario: Scenario) -> None:
    write_atomically(path, dumps(scenario))


def dumps(scenario: Scenario) -> str:
    """One request a line, so that files diff well."""
    parts = []
    for key, value in to_json(scenario).items():
        text = json.dumps(value)
        if key == "requests":
            text = "[" + ",\n              ".join(map(json.dumps, value)) + "]"
        parts.append(f'"{key}": {text}')
    return "{" + ",\n ".join(parts) + "}\n"


def to_json(scenario: Scenario) -> dict[str, Any]:
    data = {"format": FORMAT, **without_defaults(scenario)}
    for request, prompt in zip(data["requests"], _abbreviate(scenario.requests), strict=True):
        request["prompt"] = prompt if isinstance(prompt, int) else list(prompt)
    return data


def from_json(data: Any) -> Scenario:
    """Raises ValueError with the cause."""
    data = json_file.body(data, "a scenario", FORMAT)
    if isinstance(written := data.get("requests"), list):
        data["requests"] = _spell_out(written)
    scenario = read(Scenario, data)
    requests = [
        evolve(each, prompt=_filled(given["prompt"], each.prompt, each.media))
        if each.media
        else each
        for given, each in zip(written or (), scenario.requests, strict=True)
    ]
    scenario = _with_retries(evolve(scenario, requests=requests))
    _check_config(scenario.config)
    _check_script(scenario)
    for problem in problems(scenario):
        raise ValueError(problem)
    return scenario


def config_from_json(data: Any) -> Config:
    """Raises ValueError with the cause."""
    return from_json({"format": FORMAT, "config": data, "requests": []}).config


def _abbreviate(requests: Sequence[ScriptedRequest]) -> list[int | tuple[int, ...]]:
    """Write a prompt as its length wherever that reads back as the same tokens."""

    def read_back(written: list[int | tuple[int, ...]]) -> list[tuple[int, ...]]:
        triples = zip(written, private_prompts(written), requests, strict=True)
        return [_filled(given, prompt, request.media) for given, prompt, request in triples]

    prompts = [request.prompt for request in requests]
    private = read_back([len(prompt) for prompt in prompts])
    short = [len(own) if own == other else own for own, other in zip(prompts, private, strict=True)]
    return short if read_back(short) == prompts else list(prompts)


def _filled(given: object, prompt: tuple[int, ...], media: Sequence[Item]) -> tuple[int, ...]:
    return with_placeholders(prompt, media) if isinstance(given, int) else prompt


def _spell_out(requests: list[Any]) -> list[Any]:
    require(len(requests) <= MAX_REQUESTS, f"a scenario has at most {MAX_REQUESTS:,} requests")
    require(all(isinstance(each, dict) for each in requests), "a request is a JSON object")
    prompts = [_prompt(index, each.get("prompt", 1)) for index, each in enumerate(requests)]
    total = sum(prompt if isinstance(prompt, int) else len(prompt) for prompt in prompts)
    require(total <= MAX_TOKENS, f"the prompts of a scenario have at most {MAX_TOKENS:,} tokens")
    return [
        {**request, "prompt": list(prompt)} if "prompt" in request else request
        for request, prompt in zip(requests, private_prompts(prompts), strict=True)
    ]


def _prompt(index: int, prompt: Any) -> int | tuple[int, ...]:
    if type(prompt) is int and prompt > 0:
        return prompt
    require(
        isinstance(prompt, list)
        and bool(prompt)
        and all(type(token) is int and token in TOKEN_IDS for token in prompt),
        f"requests[{index}].prompt: expected a length above 0, or a list of token ids "
        f"in {TOKEN_IDS[0]}..{TOKEN_IDS[-1]}",
    )
    return tuple(prompt)


def _with_retries(scenario: Scenario) -> Scenario:
    """A file may simply use an id again. Such a request becomes a `retry`, with its own name."""
    bearers: dict[str, list[ScriptedRequest]] = {}
    for request in scenario.requests:
        if earlier := bearers.setdefault(request.id, []):
            require(
                request.arrives > earlier[-1].arrives,
                f"two requests have the id {request.id!r}, and the second does not arrive later",
            )
            request = evolve(request, id=f"{len(earlier) + 1}:{request.id}", retry=True)
        earlier.append(request)
    return evolve(scenario, requests=[each for group in bearers.values() for each in group])


def _check_config(config: Config) -> None:
    for name, limit in CONFIG_LIMITS.items():
        require(getattr(config, name) <= limit, f"config.{name}: the limit is {limit:,}")


def _check_script(scenario: Scenario) -> None:
    for one, other in pairwise(sorted(request.id for request in scenario.requests)):
        require(one != other, f"two requests have the id {one!r}")
        require(
            not other.startswith(one),
            f"the id {other!r} begins with the id {one!r}; give ids one width, "
            "because some engines match an abort by prefix",
        )
    for kind, actions in actions_of(scenario).items():
        for step in map(step_of, actions):
            require(0 <= step <= MAX_STEP, f"{kind}: a step lies in 0..{MAX_STEP:,}")
    for request in scenario.requests:
        _check_request(request, scenario.config.ranks)


def _check_request(request: ScriptedRequest, ranks: int) -> None:
    who = f"request {request.id!r}"
    require(bool(request.id), "a request has an empty id")
    require(request.rank < ranks, f"{who} has rank {request.rank}, and config.ranks is {ranks}")
    require(request.arrives <= MAX_STEP, f"{who} arrives after step {MAX_STEP:,}, the limit")
    require(request.max_tokens <= MAX_TOKENS, f"{who}: max_tokens is at most {MAX_TOKENS:,}")
    if request.aborts is not None:
        require(request.aborts >= request.arrives, f"{who} aborts before it arrives")
