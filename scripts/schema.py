"""Rewrite the stdio protocol's JSON Schema from the records that travel over it.

The two directions differ. The suite writes every key of version 1 and may add others, which an
engine passes over. An engine may leave out or null any key that has a default, and may add none.
"""

import json
from collections.abc import Iterator, Mapping
from enum import StrEnum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

import attrs

from stepcheck_adapters import stdio
from stepcheck_adapters.stdio import messages
from stepcheck_adapters.stdio.wire import PROTOCOL
from stepcheck_spec.features.catalogue import ACTIONS
from stepcheck_spec.features.transfers.notices import Synced
from stepcheck_spec.plain import later_switches
from stepcheck_spec.records import (
    Batch,
    Config,
    Exclusion,
    Request,
    Sampled,
    Scalar,
    Step,
    Transfer,
)
from stepcheck_spec.scenario import Scenario

Schema = dict[str, Any]

FILE = Path(stdio.__file__).with_name("protocol.schema.json")

_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", NoneType: "null"}
_BOUNDS = {">=": "minimum", ">": "exclusiveMinimum", "<": "exclusiveMaximum"}
_NULL = {"type": "null"}


@attrs.frozen
class _Side:
    """Describes what one of the two sides writes."""

    is_engine: bool
    definitions: Schema

    def value(self, kind: Any) -> Schema:
        origin, parts = get_origin(kind), get_args(kind)
        if kind in (Any, Scalar):
            return {"type": ["boolean", "number", "string", "null"]}
        if origin in (Union, UnionType):
            return {"anyOf": [self.value(part) for part in parts]}
        if origin is Mapping:
            return {"type": "object", "additionalProperties": self.value(parts[1])}
        if origin in (tuple, frozenset):
            is_pair = kind == tuple[int, int]
            lengths = {"minItems": 2, "maxItems": 2} if is_pair else {}
            return {"type": "array", "items": self.value(parts[0]), **lengths}
        if attrs.has(kind):
            self.definitions[kind.__name__] = self.record(kind)
            reference = {"$ref": f"#/$defs/{kind.__name__}"}
            return {"anyOf": [self.value(str), reference]} if kind is Exclusion else reference
        if issubclass(kind, StrEnum):
            return {"enum": list(kind)}
        return {"type": _TYPES[kind]}

    def record(self, kind: type, all_optional: bool = False) -> Schema:
        later = {switch.name for switch in later_switches(kind)}
        required, properties = [], {}
        for field in attrs.fields(kind):
            schema = self.value(field.type) | dict(_bounds(field.validator))
            if self.is_engine and (all_optional or field.default is not attrs.NOTHING):
                schema = {"anyOf": [schema, _NULL]}
            elif field.name not in later:
                required.append(field.name)
            properties[field.name] = schema
        closed = {"additionalProperties": False} if self.is_engine else {}
        return {"type": "object", "required": required, "properties": properties, **closed}

    def line(self, role: str, name: str, kind: type = messages.Done, **keys: Schema) -> Schema:
        """A call or a reply, with the fields of `kind` and these further keys."""
        schema = self.record(kind)
        schema["required"] = list(dict.fromkeys([role, *schema["required"], *keys]))
        schema["properties"] = {role: {"const": name}, **schema["properties"], **keys}
        if self.is_engine and role == "reply":
            schema["properties"] |= {"error": _NULL, "crash": _NULL}
        return schema


def _bounds(validator: Any) -> Iterator[tuple[str, int]]:
    for each in getattr(validator, "_validators", [validator]):
        if hasattr(each, "compare_op") and each.compare_op in _BOUNDS:
            yield _BOUNDS[each.compare_op], each.bound


def _from_suite(suite: _Side) -> Iterator[Schema]:
    calls: dict[str, dict[str, Any]] = {
        "hello": {"protocols": tuple[int, ...], "spec": int},
        "fit": {"config": Config},
        "largest_request": {"config": Config},
        "covers": {"known": int, "scenario": Scenario},
        "start": {"config": Config},
        "submit": {"request": Request},
        "abort": {"request_id": str},
        "step": {},
        "close": {},
    }
    for action in ACTIONS:
        fields = attrs.fields_dict(action)
        calls[action.method] = {name: fields[name].type for name in action.parameters()}
    for call, kinds in calls.items():
        keys = {key: suite.value(kind) for key, kind in kinds.items()}
        line = suite.line("call", call, messages.Done, **keys)
        if "config" in keys:
            line["properties"] |= {
                "stock": suite.value(bool),
                "cures": suite.value(tuple[int, ...]),
            }
        yield line
    yield suite.line("reply", "run", results=suite.value(tuple[Sampled, ...]))
    yield suite.line("reply", "collective")
    yield suite.line("reply", "transfer", number=suite.value(int))
    yield suite.line("reply", "poll", ok=suite.value(bool | None))
    yield suite.line("reply", "synced")


def _from_engine(engine: _Side) -> Iterator[Schema]:
    yield engine.line("reply", "hello", messages.Hello, protocol={"const": PROTOCOL})
    fitted = engine.line("reply", "fit")
    fitted["properties"]["config"] = {"anyOf": [engine.record(Config, all_optional=True), _NULL]}
    yield fitted
    replies = {
        "largest_request": messages.Largest,
        "covers": messages.Covered,
        **dict.fromkeys(("start", "submit", "abort", "close"), messages.Done),
        **{action.method: messages.reply_to(action) for action in ACTIONS},
        "step": Step,
    }
    yield from (engine.line("reply", name, kind) for name, kind in replies.items())
    for key, kind in (("error", str), ("crash", messages.Crash)):
        properties = {"reply": engine.value(str), key: engine.value(kind)}
        yield {"type": "object", "required": ["reply", key], "properties": properties}
    yield engine.line("call", "run", Batch)
    yield engine.line("call", "collective", messages.Collective)
    yield engine.line("call", "transfer", Transfer)
    yield engine.line("call", "poll", messages.Poll)
    yield engine.line("call", "synced", Synced)


def current_schema() -> str:
    definitions: Schema = {}
    sides = {
        "fromSuite": {
            "description": "A line on the engine's stdin. Ignore a key that you do not know.",
            "anyOf": list(_from_suite(_Side(False, definitions))),
        },
        "fromEngine": {
            "description": "A line on the engine's stdout. An unknown key is an error, "
            "and null is the same as leaving a key out.",
            "anyOf": list(_from_engine(_Side(True, definitions))),
        },
    }
    schema = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"One line of the stepcheck stdio protocol, version {PROTOCOL}",
        "description": "The shapes only. docs/reference/protocol.md gives the order and the "
        "meaning. scripts/schema.py writes this file.",
        "anyOf": [{"$ref": f"#/$defs/{side}"} for side in sides],
        "$defs": sides | definitions,
    }
    return _laid_out(schema) + "\n"


def _laid_out(value: Any, indent: str = "", width: int = 100) -> str:
    """JSON in which whatever is short enough stays on one line."""
    text, inner = json.dumps(value), indent + "  "
    if len(text) <= width or isinstance(value, str):
        return text
    if isinstance(value, list):
        parts, (opening, closing) = [_laid_out(each, inner) for each in value], ("[", "]")
    else:
        parts = [f'"{key}": {_laid_out(each, inner)}' for key, each in value.items()]
        opening, closing = "{", "}"
    return f"{opening}\n{inner}" + f",\n{inner}".join(parts) + f"\n{indent}{closing}"


if __name__ == "__main__":
    FILE.write_text(current_schema())
