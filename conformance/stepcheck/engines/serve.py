"""What `stepcheck serve` and `--python` run. The interpreter may have only attrs and numpy."""

import os
import sys
import warnings
from functools import partial
from pathlib import Path

from stepcheck.engines.profiles import misplaced_profile
from stepcheck.engines.registry import find_engine
from stepcheck.engines.target import locate
from stepcheck.files.errors import InputError, printable
from stepcheck_adapters.stdio.forkserver import fork_on_demand
from stepcheck_adapters.stdio.server import Server, claim_streams
from stepcheck_adapters.stdio.wire import Breach, encode
from stepcheck_adapters.threads import fork_would_lose_threads
from stepcheck_spec.errors import AdapterError


def main(name: str, start: str, door: str | None = None) -> None:
    reader, writer = claim_streams()
    warnings.simplefilter("default")  # Under PYTHONWARNINGS=error, one would pass for a crash.
    try:
        engine = find_engine(name, Path(start))
        # The suite checks the rest of the profile, since only it knows the project's own rules.
        if problem := misplaced_profile(engine):
            raise AdapterError(f"the profile of {name}: {problem}")
        has_threads = fork_would_lose_threads()
        if door and fork_on_demand(int(door)):
            if has_threads:  # Import it all again, as a server with no door.
                os.execv(sys.executable, sys.orig_argv[:-1])
            reader, writer = claim_streams()
        Server(engine, reader, writer, partial(locate, engine)).run()
    except (InputError, AdapterError, Breach) as error:
        writer.write(encode({"reply": "hello", "error": str(error)}))
        writer.flush()
        print(printable(f"error: {error}"), file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
