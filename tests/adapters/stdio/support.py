"""Real engines behind a tap, and the schema against which their traffic is held."""

import json
from contextlib import contextmanager
from importlib.resources import files

from jsonschema import Draft202012Validator

from stepcheck import Config, Scenario
from stepcheck.engines.registry import find_engine
from stepcheck_adapters.stdio.process import Process
from stepcheck_spec.scenario import ScriptedRequest

SCHEMA = json.loads((files("stepcheck_adapters.stdio") / "protocol.schema.json").read_text())
FROM_SUITE, FROM_ENGINE = (
    Draft202012Validator({"$defs": SCHEMA["$defs"], "$ref": f"#/$defs/{side}"})
    for side in ("fromSuite", "fromEngine")
)
ABORTS = Scenario(Config(4, 1, 1, 4, 4), [ScriptedRequest("a", [7], 2, aborts=1)])


@contextmanager
def connected(name, folder, python=None):
    engine = find_engine(name, folder, python)
    try:
        yield engine
    finally:
        engine.remote._conversation.process.close()


def tap(monkeypatch):
    """A list that gains each line written, with the line read after it."""
    traffic, exchange = [], Process.exchange

    def tapped(self, line, *arguments):
        traffic.append((line.strip(), exchange(self, line, *arguments)))
        return traffic[-1][1]

    monkeypatch.setattr(Process, "exchange", tapped)
    return traffic
