"""Whether a gate with one accepted fault notices a second, and stays green while nothing changes.

    python -m benchmarks.gate [--firsts N] [--partners N] [--seeds N] [--scenarios N] [--jobs N]

Each first fault is accepted into a baseline. The gate then runs on the same engine with other
seeds, and on that engine with each second fault added. The faults are drawn with a fixed seed from
those that edit the reference, and that a run finds alone. The built-in corpus is off, since it has
a scenario for every one of them.

A base revision only ever adds failures. So a pair is run with one only if it is green without, and
a seed is run without one only if it is red with.
"""

import argparse
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.faults import CATALOGUE
from benchmarks.faults.patch import Fault, edited, together
from benchmarks.hunt import hunt
from stepcheck.engines.identity import Identity
from stepcheck.engines.target import Target
from stepcheck.failures.findings import Finding
from stepcheck.report.verdicts import Report
from stepcheck.search.budget import Worker
from stepcheck.search.job import Listener
from stepcheck.search.pipeline import run_suite
from stepcheck.search.settings import DEFAULT_SCENARIOS, Settings
from stepcheck.search.shared_jobs import SharedJobs
from stepcheck_adapters.reference import Reference

FAULTS = {fault.name: fault for fault in CATALOGUE if fault.base is Reference}


class Trial(NamedTuple):
    first: str
    second: str | None
    seed: int


class _Red(BaseException):
    pass


class _StopsAtOnce(Listener):
    def found(self, finding: Finding) -> None:
        raise _Red(str(finding.symptom))


def run(
    name: str,
    baseline: Path,
    scenarios: int,
    seed: int,
    base: str | None,
    accept: str | None = None,
) -> str:
    """Why the gate is red, or nothing if it is green."""
    identity = Identity(f"benchmarks.faults:{name}", Path.cwd())
    with TemporaryDirectory() as scratch:
        settings = Settings(
            seed=seed,
            scenarios=scenarios,
            corpus=False,
            identity=identity,
            base=base and f"benchmarks.faults:{base}",
            folder=Path(scratch, "report"),
            baseline=baseline,
            accept=accept,
        )
        target, shared = Target.named(identity.name, identity.start), SharedJobs(Path(scratch))
        try:
            results = run_suite(
                target, settings, shared, Worker(), Listener() if accept else _StopsAtOnce()
            )
        except _Red as red:
            return str(red)
        return ", ".join(Report(results, settings).failures())


def is_found_alone(scenarios: int, name: str) -> bool:
    return hunt(FAULTS[name].engine(), scenarios=scenarios).finding is not None


def accept(home: Path, scenarios: int, name: str) -> str:
    shutil.rmtree(home / name, ignore_errors=True)
    return run(name, home / name, scenarios, 0, None, accept=name)


def gate(home: Path, scenarios: int, trial: Trial) -> tuple[str, str]:
    """Why it is red without the base revision, and with it."""
    name = f"{trial.first}+{trial.second}" if trial.second else trial.first
    play = partial(run, name, home / trial.first, scenarios, trial.seed)
    if trial.second:
        without = play(None)
        return without, without or play(trial.first)
    with_base = play(trial.first)
    return with_base and play(None), with_base


def partners(first: Fault, candidates: Sequence[str]) -> Iterator[str]:
    """Those whose edits can be made beside the first one's."""
    for name in Random(first.name).sample(candidates, len(candidates)):
        try:
            edited(together([first, FAULTS[name]]).edits)
        except ValueError:
            continue
        if name != first.name:
            yield name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", help="first faults, in place of drawn ones")
    parser.add_argument("--firsts", type=int, default=8)
    parser.add_argument("--partners", type=int, default=16, help="second faults for each first")
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--scenarios", type=int, default=DEFAULT_SCENARIOS)
    parser.add_argument("--draw", type=int, default=0, help="seeds the choice of first faults")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    count = arguments.scenarios
    with TemporaryDirectory() as folder, get_context("fork").Pool(arguments.jobs) as pool:
        names = list(FAULTS) if arguments.partners or not arguments.faults else []
        found = pool.map(partial(is_found_alone, count), names, chunksize=1)
        alone = [name for name, is_found in zip(names, found, strict=True) if is_found]
        print(f"{len(alone)} of {len(names)} faults are found alone", flush=True)
        firsts = arguments.faults or Random(arguments.draw).sample(alone, arguments.firsts)
        refusals = pool.map(partial(accept, Path(folder), count), firsts, chunksize=1)
        trials = []
        for first, refusal in zip(firsts, refusals, strict=True):
            if refusal:
                print(f"{first} is still red once accepted, and is left out: {refusal}")
                continue
            seconds = list(partners(FAULTS[first], alone))[: arguments.partners]
            trials += [Trial(first, second, 0) for second in seconds]
            trials += [Trial(first, None, seed) for seed in range(1, 1 + arguments.seeds)]
        results = {}
        for trial, reds in zip(
            trials, pool.imap(partial(gate, Path(folder), count), trials), strict=True
        ):
            results[trial] = reds
            if any(bool(red) != bool(trial.second) for red in reds):
                print(
                    f"WRONG: {trial}: without a base {reds[0]!r}, with one {reds[1]!r}", flush=True
                )
    pairs = [reds for trial, reds in results.items() if trial.second]
    seeds = [reds for trial, reds in results.items() if not trial.second]
    for column, title in enumerate(("Without the base revision", "With it")):
        red, green = (
            sum(bool(each[column]) for each in pairs),
            sum(not each[column] for each in seeds),
        )
        print(f"{title}: {red} of {len(pairs)} pairs red, {green} of {len(seeds)} seeds green")


if __name__ == "__main__":
    main()
