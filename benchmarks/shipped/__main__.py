"""How soon the search finds bugs that real engines have shipped, with the corpus off.

Run it in an engine's environment. It takes the bugs whose pinned release is installed there.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from attrs import asdict

from benchmarks.shipped import catalogue, report, trial, witnesses
from benchmarks.shipped.apart import once_apart
from benchmarks.shipped.bug import Bug, Host
from benchmarks.shipped.planting import sound

_SECONDS = 45


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shipped", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="BUG", help="only these bugs of the part")
    parser.add_argument("--part", choices=catalogue.PARTS, default=catalogue.DEVELOPMENT)
    parser.add_argument("--seconds", type=float, default=_SECONDS, help="of CPU time, per trial")
    parser.add_argument("--seeds", type=int, default=1, help="how many, counted from 0")
    parser.add_argument("--shrink", action="store_true", help="also shrink what is found")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the trials there")
    parser.add_argument("--witnesses", action="store_true", help="only check that each is live")
    arguments = parser.parse_args()
    if not (arguments.seconds > 0 and arguments.seeds > 0):
        parser.error("--seconds and --seeds must be above 0")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"{arguments.json.parent} is no folder")
    by_host = _chosen(parser, arguments.part, arguments.names)
    if arguments.witnesses:
        return _check_witnesses(by_host)
    print(report.HEADER, flush=True)
    trials = [
        each
        for host, bugs in by_host.items()
        for each in once_apart(partial(_try, host, bugs, arguments))
    ]
    print(f"\n{report.totals(trials)}")
    if arguments.json:
        run = {"part": arguments.part, "seconds": arguments.seconds}
        arguments.json.write_text(json.dumps(run | {"trials": [*map(asdict, trials)]}, indent=1))
    return 0


def _chosen(parser: argparse.ArgumentParser, part: str, names: list[str]) -> dict[Host, list[Bug]]:
    bugs = [bug for bug in catalogue.bugs(part) if not names or bug.name in names]
    if unknown := set(names) - {bug.name for bug in bugs}:
        parser.error(f"the part {part} has no {', '.join(sorted(unknown))}")
    hosts = dict.fromkeys(bug.host for bug in bugs)
    absent = [host for host in hosts if not host.is_installed()]
    if absent and (names or len(absent) == len(hosts)):
        releases = sorted({f"{host.package} {host.release}" for host in absent})
        parser.error(f"not installed: {', '.join(releases)}. See scripts/engine-env.")
    return {host: [bug for bug in bugs if bug.host == host] for host in hosts if host not in absent}


def _try(host: Host, bugs: Sequence[Bug], arguments: argparse.Namespace) -> list[trial.Trial]:
    engine, trials = sound(host), []
    for bug in bugs:
        for seed in range(arguments.seeds):
            run = partial(trial.run, bug, engine, seed, arguments.seconds, arguments.shrink)
            trials.append(once_apart(run))
            print(report.line(trials[-1]), flush=True)
    return trials


def _check_witnesses(by_host: dict[Host, list[Bug]]) -> int:
    """It names only those that are flawed, so that it gives no sealed bug away."""
    flawed = 0
    for host, bugs in by_host.items():
        for bug, flaws in zip(bugs, witnesses.flaws_of(host, bugs), strict=True):
            flawed += bool(flaws)
            for flaw in flaws:
                print(f"The witness of {bug.name}: {flaw}.")
    print(f"{flawed} of {sum(map(len, by_host.values()))} witnesses are flawed.")
    return int(flawed > 0)


if __name__ == "__main__":
    sys.exit(main())
