"""Scenarios as JSON files."""

import json
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import attrs
import cattrs
from cattrs.errors import BaseValidationError, ForbiddenExtraKeysError

from stepcheck.errors import InputError
from stepcheck.files import write_atomically
from stepcheck.prompts import private_prompts
from stepcheck_spec.errors import unknown
from stepcheck_spec.records import TOKEN_IDS, Config, Scalar
from stepcheck_spec.scenario import Scenario, ScriptedRequest

FORMAT = 1

MAX_BYTES = 32 * 2**20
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
}


def load(path: Path) -> Scenario:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        _require(len(content) <= MAX_BYTES, f"a scenario file is at most {MAX_BYTES >> 20} MiB")
        return from_json(json.loads(content, object_pairs_hook=_without_repeats))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except RecursionError as error:
        raise InputError(f"{path}: the JSON is nested too deeply") from error
    except (json.JSONDecodeError, UnicodeError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error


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
    data = {"format": FORMAT, **_CONVERTER.unstructure(scenario)}
    prompts = [request.prompt for request in scenario.requests]
    for request, prompt in zip(data["requests"], _abbreviate(prompts), strict=True):
        request["prompt"] = prompt if isinstance(prompt, int) else list(prompt)
    return data


def from_json(data: Any) -> Scenario:
    """Raises ValueError with the cause."""
    _require(isinstance(data, dict), "a scenario is a JSON object")
    data = dict(data)
    version = data.pop("format", None)
    _require(version is not None, f'the key "format" is missing; this stepcheck reads {FORMAT}')
    _require(
        type(version) is int and version == FORMAT,
        f"format {version!r:.40} is not known; this stepcheck reads format {FORMAT}",
    )
    if isinstance(data.get("requests"), list):
        data["requests"] = _spell_out(data["requests"])
    try:
        scenario = _CONVERTER.structure(data, Scenario)
    except BaseValidationError as error:
        problems = cattrs.transform_error(error, path="", format_exception=_describe)
        text, _, place = min(problems, key=lambda each: "unknown" not in each).rpartition(" @ ")
        raise ValueError(f"{place.lstrip('.')}: {text}" if place else text) from error
    _check_config(scenario.config)
    _check_script(scenario)
    return scenario


def _abbreviate(prompts: list[tuple[int, ...]]) -> list[int | tuple[int, ...]]:
    """Write a prompt as its length wherever that reads back as the same tokens."""
    private = private_prompts([len(prompt) for prompt in prompts])
    short = [len(own) if own == other else own for own, other in zip(prompts, private, strict=True)]
    return short if private_prompts(short) == prompts else list(prompts)


def _spell_out(requests: list[Any]) -> list[Any]:
    _require(len(requests) <= MAX_REQUESTS, f"a scenario has at most {MAX_REQUESTS:,} requests")
    _require(all(isinstance(each, dict) for each in requests), "a request is a JSON object")
    prompts = [_prompt(index, each.get("prompt", 1)) for index, each in enumerate(requests)]
    total = sum(prompt if isinstance(prompt, int) else len(prompt) for prompt in prompts)
    _require(total <= MAX_TOKENS, f"the prompts of a scenario have at most {MAX_TOKENS:,} tokens")
    return [
        {**request, "prompt": prompt} if "prompt" in request else request
        for request, prompt in zip(requests, private_prompts(prompts), strict=True)
    ]


def _prompt(index: int, prompt: Any) -> int | tuple[int, ...]:
    if type(prompt) is int and prompt > 0:
        return prompt
    _require(
        isinstance(prompt, list)
        and bool(prompt)
        and all(type(token) is int and token in TOKEN_IDS for token in prompt),
        f"requests[{index}].prompt: expected a length above 0, or a list of token ids "
        f"in {TOKEN_IDS[0]}..{TOKEN_IDS[-1]}",
    )
    return tuple(prompt)


def _check_config(config: Config) -> None:
    for name, limit in CONFIG_LIMITS.items():
        _require(getattr(config, name) <= limit, f"config.{name}: the limit is {limit:,}")
    for name, value in config.options.items():
        _require(isinstance(value, Scalar), f"config.options.{name}: expected a JSON scalar")


def _check_script(scenario: Scenario) -> None:
    for one, other in pairwise(sorted(request.id for request in scenario.requests)):
        _require(one != other, f"two requests have the id {one!r}")
        _require(
            not other.startswith(one),
            f"the id {other!r} begins with the id {one!r}; give ids one width, "
            "because some engines match an abort by prefix",
        )
    for step in scenario.cache_resets:
        _require(0 <= step <= MAX_STEP, f"cache_resets: a step lies in 0..{MAX_STEP:,}")
    for request in scenario.requests:
        _check_request(request, scenario.config.ranks)


def _check_request(request: ScriptedRequest, ranks: int) -> None:
    who = f"request {request.id!r}"
    _require(bool(request.id), "a request has an empty id")
    _require(request.rank < ranks, f"{who} has rank {request.rank}, and config.ranks is {ranks}")
    _require(request.arrives <= MAX_STEP, f"{who} arrives after step {MAX_STEP:,}, the limit")
    _require(request.max_tokens <= MAX_TOKENS, f"{who}: max_tokens is at most {MAX_TOKENS:,}")
    if request.aborts is not None:
        _require(request.aborts >= request.arrives, f"{who} aborts before it arrives")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        _require(key not in data, f"the key {key!r} appears twice in one object")
        data[key] = value
    return data


def _describe(error: BaseException, expected: type | None) -> str:
    if isinstance(error, ForbiddenExtraKeysError):
        return unknown("key", min(error.extra_fields), attrs.fields_dict(error.cl))
    if isinstance(error, KeyError):
        return "this key is missing"
    return str(error) if isinstance(error, ValueError) else "this has the wrong shape"


def _exactly(value: Any, kind: type) -> Any:
    """By default cattrs coerces, and would read "false" as true and 2.5 as 2."""
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    noun = {int: "a whole number", bool: "true or false", str: "a string", dict: "an object"}[kind]
    _require(type(value) is kind, f"expected {noun}, not {json.dumps(value):.40}")
    return value


_CONVERTER = cattrs.Converter(forbid_extra_keys=True, omit_if_default=True)
for _kind in (int, bool, str):
    _CONVERTER.register_structure_hook(_kind, _exactly)
_CONVERTER.register_structure_hook_func(
    lambda kind: kind == Mapping[str, Any], lambda value, _: _exactly(value, dict)
)
_CONVERTER.register_unstructure_hook_func(lambda kind: kind == Mapping[str, Any], dict)
