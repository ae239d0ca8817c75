"""Whatever lines an engine writes, the suite comes to a verdict or a set-up fault."""

import copy
import json
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stepcheck import AdapterError, Config, Scenario
from stepcheck.engines.target import Target
from stepcheck.run.runner import play
from stepcheck_adapters.stdio.client import Remote, engine_of
from stepcheck_adapters.stdio.wire import Breach
from stepcheck_spec.scenario import ScriptedRequest
from tests.adapters.stdio.support import FROM_ENGINE

SCENARIO = Scenario(Config(4, 1, 2, 2, 4), [ScriptedRequest("a", [7, 8], 1)], [0])
KNOWN = {"rule": "reclaim", "reason": "r", "scenario": "s.json", "matching": "m", "when": True}
PROFILE = {"features": ["abort"], "waivers": {"refusal": "r"}, "options": {"x": [1]}, "timeout": 5}
ROW = {"request_id": "a", "start": 0, "tokens": [7, 8], "blocks": [0], "num_drafts": 0}
CRASH = {"type": "Panic", "message": "m", "frames": [{"file": "f.rs", "line": 3, "function": "g"}]}
SCRIPT = [
    {"reply": "hello", "protocol": 1, "answers": ["fit"], "profile": {**PROFILE, "known": [KNOWN]}},
    {"reply": "fit", "config": {"block_size": 2, "options": {}}},
    {"reply": "start"},
    {"reply": "submit"},
    {"reply": "reset_cache", "voided": True},
    {"call": "collective", "rank": 0, "name": "vote"},
    {"call": "run", "rows": [ROW], "rank": 0, "kind": "prefill", "copies": [[1, 1]]},
    {
        "reply": "step",
        "outputs": [{"request_id": "a", "tokens": []}],
        "free_blocks": [1],
        "excluded": {"a": {"reason": "mine", "needed": 1}},
    },
    {"reply": "step", "crash": CRASH},
    {"reply": "close"},
]

SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4)
VALUES = st.sampled_from(["(", "\0", "\ud800", "a", 10**400, 2.0]) | st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=4,
)
fuzz = settings(
    max_examples=400,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


class Scripted:
    """Stands for a process that writes these lines."""

    hide = str
    closed = False

    def __init__(self, lines):
        self.lines = list(lines)

    def exchange(self, line, timeout, echo):
        if not self.lines:
            raise Breach("the script is over")
        return self.lines.pop(0)

    def last_words(self):
        return ""

    def close(self):
        self.closed = True


def hear(lines):
    process = Scripted(lines)
    engine = engine_of(Remote("it", lambda: process, 1), Path())
    Target("it", engine)
    engine.fit(SCENARIO.config)
    return play(engine, SCENARIO).violation


def encoded(script):
    return [json.dumps(message).encode() for message in script]


def places(value, path=()):
    keys = (
        range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ()
    )
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def test_the_script_itself_is_valid_and_a_foreign_crash_keeps_its_place():
    assert all(map(FROM_ENGINE.is_valid, SCRIPT))
    violation = hear(encoded(SCRIPT))
    assert (violation.message, violation.place) == ("step() raised Panic: m", "Panic in f.rs:g")


@fuzz
@given(st.sampled_from(list(places(SCRIPT))), st.sampled_from(["set", "drop", "add"]), VALUES)
def test_a_changed_value_is_refused_if_the_schema_refuses_it(path, change, value):
    script = holder = copy.deepcopy(SCRIPT)
    for key in path[:-1]:
        holder = holder[key]
    if change == "drop":
        del holder[path[-1]]
    else:
        holder["extra" if change == "add" and isinstance(holder, dict) else path[-1]] = value
    if all(map(FROM_ENGINE.is_valid, script[path[0] : path[0] + 1])):
        with suppress(AdapterError):
            violation = hear(encoded(script))
            assert "stdio/" not in violation.traceback  # No bug of ours is charged to the engine.
    else:
        with pytest.raises(AdapterError):
            hear(encoded(script))


@fuzz
@given(st.integers(0, len(SCRIPT) - 1), st.integers(0, 60), st.binary(max_size=8))
def test_a_line_that_is_cut_short_is_refused(index, cut, noise):
    lines = encoded(SCRIPT)
    lines[index] = lines[index][:-1][:cut] + noise.replace(b"}", b"")
    with pytest.raises(AdapterError, match="broke the protocol"):
        hear(lines)


@pytest.mark.parametrize("line", [b"[" * 100_000, b'{"reply":' + b"9" * 100_000 + b"}"], ids=len)
def test_a_line_that_strains_the_parser_is_refused(line):
    with pytest.raises(AdapterError, match="broke the protocol") as fault:
        hear([line])
    assert len(str(fault.value)) < 1000
