"""Hunts in a real engine with the corpus off, and says how soon each known defect is met.

Run it in the engine's environment: `python -m benchmarks.real_bugs vllm --seconds 600 --seed 1`.
A failure counts for the defect whose cure mends it. One that none mends is new: it is shrunk and
saved, and the exit status is 1. Times are CPU seconds, those of the cured engines included.
"""

import argparse
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.shipped import cpu_clock
from stepcheck.engines.target import Target
from stepcheck.run.sandbox import Sandbox
from stepcheck.run.terms import IN_FULL, Terms
from stepcheck.scenarios import scenario_file
from stepcheck.search import live
from stepcheck.search.budget import Searches
from stepcheck.search.comparisons import Comparisons
from stepcheck.search.excuses import Excuses
from stepcheck.search.harness import Harness, Played
from stepcheck.search.reproducer import Reducer
from stepcheck.search.settings import Settings
from stepcheck.search.totals import Totals
from stepcheck_spec.scenario import Scenario


class _Timing(Harness):
    def begin(self) -> None:
        self.first: dict[str, float] = {}
        self.met: Counter[str] = Counter()
        self.started = time.time()

    def play(self, scenario: Scenario, terms: Terms = IN_FULL) -> list[Played]:
        results = super().play(scenario, terms)
        for known, _ in (each for played in results for each in played.excused[:1]):
            name = Path(known.scenario).stem
            self.met[name] += 1
            self.first.setdefault(name, time.time() - self.started)
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(".stepcheck/hunt"))
    arguments = parser.parse_args()
    cpu_clock.install()
    target, totals = Target.named(arguments.engine, Path.cwd()), Totals()
    settings = Settings(seed=arguments.seed, seconds=arguments.seconds, corpus=False)
    with Sandbox(target.engine) as sandbox, Comparisons(target) as comparisons:
        listed = live.for_this_release(target, target.profile.known)
        entries = [known for known in listed if live.shown(target, sandbox, known)]
        harness = _Timing(target, sandbox, Excuses(target, entries, comparisons))
        harness.begin()
        for _, search in Searches(harness, settings, time.time(), []).jobs():
            totals.add(search())
        print(f"{totals.scenarios:,} scenarios in {time.time() - harness.started:.0f} CPU s")
        for name in (Path(known.scenario).stem for known in entries):
            met = (
                name in harness.first and f"{harness.first[name]:.0f} s, {harness.met[name]} times"
            )
            print(f"{name:50} {met or 'missed'}", flush=True)
        for index, finding in enumerate(totals.findings.values()):
            smallest = Reducer(harness, sandbox).reproducer(finding)
            path = arguments.out / f"{target.name}-{arguments.seed}-{index}.json"
            scenario_file.save(path, smallest.scenario)
            print(f"NEW, in {path}: {smallest.story}\n{smallest.why_new}", flush=True)
    sys.exit(bool(totals.findings))


if __name__ == "__main__":
    main()
