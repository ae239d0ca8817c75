"""What `stepcheck serve` and `--python` run. The interpreter may have only attrs and numpy."""

import sys
from pathlib import Path

from attrs import evolve

from stepcheck.engines.registry import find_engine
from stepcheck.engines.target import Target
from stepcheck.files.errors import InputError, printable
from stepcheck_adapters.stdio.forkserver import fork_on_demand
from stepcheck_adapters.stdio.server import Server, claim_streams
from stepcheck_adapters.stdio.wire import Breach, encode
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Profile


def main(name: str, start: str, door: str | None = None) -> None:
    reader, writer = claim_streams()
    try:
        target = Target(name, find_engine(name, Path(start)))  # The suite has the rules.
        if door and fork_on_demand(int(door)):
            reader, writer = claim_streams()
        Server(target.engine, _located(target), reader, writer).run()
    except (InputError, AdapterError, Breach) as error:
        writer.write(encode({"reply": "hello", "error": str(error)}))
        writer.flush()
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _located(target: Target) -> Profile:
    entries = target.profile.known
    known = [evolve(each, scenario=target.locate(Path(each.scenario))) for each in entries]
    return evolve(target.profile, known=known)
