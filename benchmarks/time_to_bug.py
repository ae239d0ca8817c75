"""CPU time to find each fault of the catalogue, for the search and for a uniform random baseline.

The corpus is off. Any broken rule is a find, since the engine without the fault breaks none. A miss
counts as the whole time allowed, so a ratio with misses in the baseline is a lower bound.
"""

import argparse
import json
import time
from multiprocessing import get_context
from pathlib import Path
from random import Random
from statistics import median
from typing import NamedTuple

from benchmarks.faults import CATALOGUE
from benchmarks.hunt import hunt, shrunk
from benchmarks.uniform import uniform

FAULTS = {fault.name: fault for fault in CATALOGUE}


class Trial(NamedTuple):
    fault: str
    searcher: str
    seed: int
    seconds: float


class Score(NamedTuple):
    found: bool
    cpu_seconds: float
    requests: int | None = None
    """In the shrunk scenario. Only the search's first seed is shrunk."""
    shrink_seconds: float | None = None


def run(trial: Trial) -> Score:
    fault, random = FAULTS[trial.fault], Random(trial.seed)
    result = hunt(
        fault.engine(),
        seed=trial.seed,
        seconds=trial.seconds,
        draw=(lambda target: uniform(target, random)) if trial.searcher == "uniform" else None,
    )
    if result.finding is None:
        return Score(False, trial.seconds)
    if trial.searcher == "uniform" or trial.seed:
        return Score(True, result.cpu_seconds)
    started = time.monotonic()
    requests = len(shrunk(fault.engine(), result.finding).scenario.requests)
    return Score(True, result.cpu_seconds, requests, time.monotonic() - started)


Scores = dict[str, dict[str, list[Score]]]


def typical(scores: list[Score]) -> float:
    return median(score.cpu_seconds for score in scores)


def hits(scores: list[Score]) -> str:
    return f"{sum(score.found for score in scores):2}/{len(scores):<2} {typical(scores):6.2f} s"


def summarise(title: str, scores: Scores) -> None:
    searches = [each["search"] for each in scores.values()]
    steady = sum(sum(score.found for score in each) >= 0.9 * len(each) for each in searches)
    print(f"\n{title}: {steady} of {len(scores)} faults found on at least 9 in 10 seeds")
    if reduced := [each[0] for each in searches if each[0].requests is not None]:
        requests = median(score.requests or 0 for score in reduced)
        seconds = [score.shrink_seconds or 0 for score in reduced]
        print(
            f"  shrunk to a median of {requests:g} requests "
            f"in {median(seconds):.1f} s (most {max(seconds):.1f} s)"
        )
    if not all(each.get("uniform") for each in scores.values()):
        return
    always = sum(all(score.found for score in each["uniform"]) for each in scores.values())
    print(f"  the baseline finds {always} on every seed")
    rarest = sorted(scores.values(), key=lambda each: -typical(each["uniform"]))
    rarest = rarest[: max(1, round(len(scores) / 4))]
    ours, theirs = (median(typical(each[key]) for each in rarest) for key in ("search", "uniform"))
    print(
        f"  the {len(rarest)} rarest for the baseline: median {ours:.2f} s "
        f"against {theirs:.2f} s, a ratio of {theirs / ours:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faults", nargs="*", help="default: all")
    parser.add_argument("--part", choices=("development", "held-out"))
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--baseline-seeds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--jobs", type=int, default=1, help="no more than there are idle cores")
    parser.add_argument("--json", type=Path, help="write every score to this file")
    arguments = parser.parse_args()
    parts = {
        name: "held-out" if fault.held_out else "development" for name, fault in FAULTS.items()
    }
    names = [name for name in arguments.faults or FAULTS if arguments.part in (None, parts[name])]
    seeds = {"search": arguments.seeds, "uniform": arguments.baseline_seeds}
    trials = [
        Trial(name, searcher, seed, arguments.seconds)
        for name in names
        for searcher in seeds
        for seed in range(seeds[searcher])
    ]
    scores: Scores = {name: {} for name in names}
    with get_context("fork").Pool(arguments.jobs) as pool:
        for trial, score in zip(trials, pool.imap(run, trials), strict=True):
            own = scores[trial.fault]
            own.setdefault(trial.searcher, []).append(score)
            if sum(map(len, own.values())) == sum(seeds.values()):
                columns = "  ".join(f"{searcher} {hits(own[searcher])}" for searcher in own)
                print(f"{trial.fault:44} {columns}", flush=True)
    for part in sorted({parts[name] for name in names}):
        summarise(part, {name: scores[name] for name in names if parts[name] == part})
    if arguments.json:
        arguments.json.write_text(json.dumps(scores))


if __name__ == "__main__":
    main()
