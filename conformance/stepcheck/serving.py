"""What `stepcheck serve` and `--python` run. The interpreter may have only attrs and numpy."""

import sys
from pathlib import Path

from attrs import evolve

from stepcheck.errors import InputError, printable
from stepcheck.naming import find_engine
from stepcheck.subject import Subject
from stepcheck_adapters.stdio.nursery import fork_on_demand
from stepcheck_adapters.stdio.server import Server, claim_streams
from stepcheck_adapters.stdio.wire import Breach, encode
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Profile


def main(name: str, start: str, door: str | None = None) -> None:
    reader, writer = claim_streams()
    try:
        subject = Subject(name, find_engine(name, Path(start)))  # The suite has the rules.
        if door and fork_on_demand(int(door)):
            reader, writer = claim_streams()
        Server(subject.engine, _located(subject), reader, writer).run()
    except (InputError, AdapterError, Breach) as error:
        writer.write(encode({"reply": "hello", "error": str(error)}))
        writer.flush()
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _located(subject: Subject) -> Profile:
    entries = subject.profile.known
    known = [evolve(each, scenario=subject.locate(Path(each.scenario))) for each in entries]
    return evolve(subject.profile, known=known)
