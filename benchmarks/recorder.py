"""What the recording scheduler adds to a step of vLLM's scheduler.

Run it in an environment with vLLM: `python -m benchmarks.recorder`. It times the scheduler's own
calls in the real engine core, in CPU time of that thread, with and without the recorder by turns.
"""

import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stepcheck import Batch, Config, Executor, Request, Sampled
from stepcheck_adapters.vllm import VLLM

SEATS, PROMPT, STEPS, ROUNDS = (32, 256), 1000, 300, 3
VOCABULARY, ANSWERS = 32_000, range(100, 300)


class Model(Executor):
    def run(self, batch: Batch) -> Sequence[Sampled]:
        return [Sampled((random.randrange(VOCABULARY),)) for _ in batch.rows]


class Recorded(VLLM):
    scheduler_cls = "stepcheck.recording.vllm.Recorder"


def measure(adapter: type[VLLM], seats: int) -> tuple[float, int]:
    """The scheduler's seconds, and the tokens that it served, with all seats kept taken."""
    random.seed(0)
    config = Config(8192, seats, 16, 100 * seats, 2048, True, prefix_cache=True, overlap=1)
    engine, seconds, tokens, free = adapter(config, Model()), 0.0, 0, seats

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            nonlocal seconds
            start = time.thread_time()
            result = method(*arguments)
            seconds += time.thread_time() - start
            return result

        return call

    scheduler = engine._cores[0].scheduler
    for name in ("add_request", "schedule", "update_from_output"):
        setattr(scheduler, name, timed(getattr(scheduler, name)))
    for step in range(STEPS):
        for seat in range(free):
            prompt = random.choices(range(VOCABULARY), k=PROMPT)
            engine.submit(Request(f"{step}-{seat}", prompt, random.choice(ANSWERS)))
        outputs = engine.step().outputs
        tokens += free * PROMPT + sum(len(output.tokens) for output in outputs)
        free = sum(output.finish is not None for output in outputs)
    engine.close()
    return seconds, tokens


def main() -> None:
    for seats in SEATS:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["STEPCHECK_RECORD_DIR"] = folder
            rounds = [(measure(VLLM, seats), measure(Recorded, seats)) for _ in range(ROUNDS)]
            size = next(Path(folder).iterdir()).stat().st_size
        plain, recorded = (
            statistics.median(seconds for seconds, _ in runs) / STEPS * 1000
            for runs in zip(*rounds, strict=True)
        )
        print(
            f"{seats} requests: {plain:.2f} ms a step, {recorded:.2f} ms when recorded, "
            f"{size / rounds[0][1][1]:.1f} bytes on disk for each token"
        )


if __name__ == "__main__":
    main()
