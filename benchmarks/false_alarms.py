"""Runs the whole search on engines that are correct. Any failure is a false alarm."""

import argparse
import sys

from benchmarks.hunt import hunt
from stepcheck.scenarios import scenario_file
from stepcheck_adapters.reference import PhasedReference, Reference, StaticReference
from tests.unusual import UNUSUAL

REFERENCES = (Reference, PhasedReference, StaticReference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", type=int, default=200_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    played = alarms = 0
    for group, share in ((REFERENCES, 0.4), (UNUSUAL, 0.6)):
        for index, engine in enumerate(group):
            count = round(arguments.scenarios * share / len(group))
            result = hunt(engine, seed=arguments.seed + index, scenarios=count)
            played += result.scenarios
            print(f"{engine.__name__:32} {result.scenarios:7,} scenarios", flush=True)
            if result.finding:
                alarms += 1
                print(result.finding.violation, scenario_file.dumps(result.finding.scenario))
    print(f"{played:,} scenarios, {alarms} alarms")
    sys.exit(bool(alarms))


if __name__ == "__main__":
    main()
