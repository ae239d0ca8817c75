"""`stepcheck simulate` on public traces, with every rule on. Run it where vLLM is installed."""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from stepcheck.workload.file import load
from stepcheck.workload.formats import Hints
from stepcheck.workload.traffic import Workload
from stepcheck_spec.records import Config


class Measured(NamedTuple):
    result: dict[str, Any]
    wall: float
    cpu: float
    megabytes: float
    """The peak of the largest process, which is the one with the engine and the checker."""

    def __str__(self) -> str:
        size = f"{self.result['requests']:,} requests, {self.result['rows']:,} rows"
        return f"{size}: {self.wall:.1f} s, {self.cpu:.1f} CPU s, {self.megabytes:.0f} MB"


def simulate(file: Path, engine: str, *flags: object) -> Measured:
    """The whole command, from its start-up on. It must pass."""
    words = [sys.executable, "-m", "stepcheck", "simulate", file, "--engine", engine, "--json"]
    started = time.monotonic()
    with subprocess.Popen([str(word) for word in (*words, *flags)], stdout=subprocess.PIPE) as run:
        assert run.stdout
        printed = run.stdout.read()
        _, status, usage = os.wait4(run.pid, 0)
    if status:
        sys.exit(f"{engine} does not pass {file}: {printed.decode()}")
    cpu = usage.ru_utime + usage.ru_stime
    return Measured(json.loads(printed), time.monotonic() - started, cpu, usage.ru_maxrss / 1024)


def implied_hit_rate(file: Path, first: int, block_size: int = 16) -> float:
    """From the file alone: the whole blocks, short of the last token, that came up before."""
    seen: dict[int, int] = {}
    hits = total = 0
    for row in map(json.loads, file.read_text().splitlines()[:first]):
        length, shared = row["input_length"], 0
        for place, id in enumerate(row["hash_ids"]):
            own = min(512, length - 512 * place)
            if shared == 512 * place:
                shared += min(own, seen.get(id, 0))
            seen[id] = max(own, seen.get(id, 0))
        hits += min(shared, length - 1) // block_size * block_size
        total += length
    return hits / total


def scaling(file: Path, tenth: int) -> None:
    with ThreadPoolExecutor() as pool:
        running = pool.submit(simulate, file, "reference")
        parts = [simulate(file, "reference", "--first", tenth) for _ in range(10)]
    whole = running.result()
    time_ratio = whole.cpu / mean(part.cpu for part in parts)
    memory_ratio = whole.megabytes / mean(part.megabytes for part in parts)
    print(f"reference, {parts[0]}\nreference, {whole}")
    print(f"ten times the requests: {time_ratio:.1f} times the CPU, {memory_ratio:.2f} the memory")


def against_vllm(file: Path, workload: Workload) -> None:
    config = Config(8192, 256, 16, 32_768, 16_384, chunked_prefill=True)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(simulate, file, "reference")
        from benchmarks.bare_vllm import rows_and_seconds

        rows, seconds = rows_and_seconds(workload, config)
    whole = running.result()
    assert Config(**whole.result["config"]) == config
    ours, theirs = whole.result["rows"] / whole.cpu, rows / seconds
    print(f"rows per CPU s: {ours:,.0f}; vLLM's bare scheduler {theirs:,.0f}; {ours / theirs:.2f}x")


def azure(file: Path) -> None:
    print(f"vllm, {simulate(file, 'vllm', '--first', 2000)}", flush=True)
    workload = load(file, Hints())
    # A shared machine's speed drifts, so the two sides of a ratio take turns on one core.
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    scaling(file, len(workload) // 10)
    against_vllm(file, workload)


def mooncake(file: Path, first: int = 600) -> None:
    whole = simulate(file, "reference")
    print(f"reference, {whole}, {whole.result['prompt_tokens']:,} prompt tokens", flush=True)
    part = simulate(file, "reference", "--first", first, "--num-blocks", 1_000_000).result
    rates = f"{part['prefix_hit_rate']:.6%}, and its ids imply {implied_hit_rate(file, first):.6%}"
    print(f"hit rate of the first {first} requests in a pool that never evicts: {rates}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--azure", type=Path, help="AzureLLMInferenceTrace_conv.csv")
    parser.add_argument("--mooncake", type=Path, help="conversation_trace.jsonl")
    arguments = parser.parse_args()
    # A child's peak memory starts at its parent's, so nothing is run once vLLM is imported here.
    if arguments.mooncake:
        mooncake(arguments.mooncake)
    if arguments.azure:
        azure(arguments.azure)


if __name__ == "__main__":
    main()
