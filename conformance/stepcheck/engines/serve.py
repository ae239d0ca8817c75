"""What `stepcheck serve` and `--python` run. The interpreter may have only attrs and numpy."""

import sys
from pathlib import Path

from attrs import evolve

from stepcheck.engines.registry import find_engine
from stepcheck.engines.target import locate
from stepcheck.files.errors import InputError, printable
from stepcheck_adapters.stdio.forkserver import fork_on_demand
from stepcheck_adapters.stdio.server import Server, claim_streams
from stepcheck_adapters.stdio.wire import Breach, encode
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Profile


def main(name: str, start: str, door: str | None = None) -> None:
    reader, writer = claim_streams()
    try:
        engine = find_engine(name, Path(start))
        if door and fork_on_demand(int(door)):
            reader, writer = claim_streams()
        Server(engine, _located(name, engine), reader, writer).run()
    except (InputError, AdapterError, Breach) as error:
        writer.write(encode({"reply": "hello", "error": str(error)}))
        writer.flush()
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _located(name: str, engine: type[Engine]) -> Profile:
    """The suite checks the rest of the profile, since only it knows the project's own rules."""
    profile = engine.profile
    if not isinstance(profile, Profile):
        raise AdapterError(f"the profile of {name}: it is {profile!r}, which is no Profile")
    known = [evolve(each, scenario=locate(engine, Path(each.scenario))) for each in profile.known]
    return evolve(profile, known=known)
