"""How far Hypothesis's own shrinker reduces a failure of `check` under `scenarios`.

    python -m benchmarks.shrinking [--every N] [--seeds N] [--examples N]

It runs the plain property on every n-th planted fault that is not held out, and compares the first
failing scenario with the one that Hypothesis reports.
"""

import argparse
import time
from collections import Counter
from contextlib import suppress
from statistics import median

from hypothesis import Phase, Verbosity, given, seed, settings

from benchmarks.faults import CATALOGUE
from stepcheck import Engine, Scenario, check
from stepcheck.strategies import scenarios


def failures(engine: type[Engine], number: int, examples: int) -> list[Scenario]:
    """Each scenario that failed under this seed. The last is the one that Hypothesis reports."""
    failed = []

    @seed(number)
    @settings(
        max_examples=examples,
        database=None,
        phases=[Phase.generate, Phase.shrink],
        verbosity=Verbosity.quiet,
    )
    @given(scenarios(engine))
    def conforms(scenario: Scenario) -> None:
        try:
            check(engine, scenario)
        except AssertionError:
            failed.append(scenario)
            raise

    with suppress(AssertionError):
        conforms()
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--examples", type=int, default=100)
    arguments = parser.parse_args()

    faults = [fault for fault in CATALOGUE if not fault.held_out][:: arguments.every]
    before, after, seconds = [], [], []
    for fault in faults:
        for number in range(arguments.seeds):
            started = time.process_time()
            failed = failures(fault.engine(), number, arguments.examples)
            result = "not found"
            if failed:
                before.append(len(failed[0].requests))
                after.append(len(failed[-1].requests))
                seconds.append(time.process_time() - started)
                result = f"{before[-1]} -> {after[-1]} requests, {seconds[-1]:.1f} s"
            print(f"{fault.name}, seed {number}: {result}", flush=True)
    print(f"Found in {len(after)} of {len(faults) * arguments.seeds} runs.")
    if after:
        print(f"Runs by requests at first: {dict(sorted(Counter(before).items()))}")
        print(f"Runs by requests when shrunk: {dict(sorted(Counter(after).items()))}")
        print(f"Median CPU time: {median(seconds):.1f} s")


if __name__ == "__main__":
    main()
