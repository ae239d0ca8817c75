"""How soon the search meets a real engine's defect, with the corpus off.

Run it in the engine's environment: `python -m benchmarks.real_bugs vllm kv-integrity`.
"""

import argparse
from functools import partial
from pathlib import Path
from random import Random

from attrs import evolve

from benchmarks.hunt import hunt, shrunk
from benchmarks.uniform import uniform
from stepcheck.engines.registry import find_engine
from stepcheck.failures.findings import Finding
from stepcheck.scenarios import scenario_file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("cause", help="a rule, or rule/clause")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--uniform", action="store_true", help="run the baseline instead")
    parser.add_argument("--saying", default="", help="words in the failure's message")
    arguments = parser.parse_args()
    base = find_engine(arguments.engine, Path.cwd())
    engine = type(base.__name__, (base,), {"profile": evolve(base.profile, known=())})

    def wanted(finding: Finding) -> bool:
        violation = finding.violation
        cause = f"{violation.rule}/{violation.clause}"
        return cause.startswith(arguments.cause) and arguments.saying in violation.message

    for seed in range(arguments.seeds):
        result = hunt(
            engine,
            seed=seed,
            seconds=arguments.seconds,
            wanted=wanted,
            draw=partial(uniform, random=Random(seed)) if arguments.uniform else None,
        )
        outcome = "found" if result.finding else "missed"
        print(
            f"seed {seed}: {outcome}, {result.cpu_seconds:.1f} CPU s, {result.scenarios} scenarios",
            flush=True,
        )
        if result.finding:
            smallest = shrunk(engine, result.finding)
            print(
                smallest.violation.message,
                scenario_file.dumps(smallest.scenario),
                sep="\n",
                flush=True,
            )


if __name__ == "__main__":
    main()
