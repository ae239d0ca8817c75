"""Tokens per second against transformers' continuous batching and static `generate`, in one run.

Usage: python -m benchmarks.throughput [--random-weights] [--traced]

All three get the same weights, requests and limits, and decode greedily without a stop token. The
prompts are random and share nothing, and drafts are off. A CPU runs fp32 on one thread and counts
CPU time. A GPU runs bf16 and counts wall time. Loading and a warm-up are not timed.

Lengths are drawn evenly from a range. With `--traced` they follow a real trace, and static
`generate` is left out: it would pad every prompt to the longest.
"""

import argparse
import gc
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from heapq import nlargest
from typing import Any

import torch
import transformers
from attrs import evolve, frozen

from benchmarks import lengths
from benchmarks.targets import beside
from stepcheck_reference import Scheduler
from stepcheck_reference.torch import TorchExecutor, load_model
from stepcheck_spec.records import Config, Request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_SHAPE: dict[str, Any] = {
    "vocab_size": 49_152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}
BLOCK_SIZE = 16

Serve = Callable[[Sequence[Request]], list[list[int]]]


@frozen
class Setting:
    device: str
    dtype: torch.dtype
    lengths: list[tuple[int, int]]
    """Of each request's prompt and output."""
    max_batch_tokens: int
    max_batch_requests: int
    target: float
    """Our speed over that of transformers' continuous batching."""

    def config(self) -> Config:
        """The pool is ample, so that nobody preempts."""
        totals = nlargest(self.max_batch_requests, map(sum, self.lengths))
        return Config(
            self.max_batch_tokens,
            self.max_batch_requests,
            BLOCK_SIZE,
            num_blocks=4 * sum(-(-total // BLOCK_SIZE) for total in totals),
            max_model_len=totals[0],
            chunked_prefill=True,
            prefix_cache=True,
            overlap=int(self.device == "cuda"),
        )

    def workload(self, name: str) -> list[Request]:
        """Every name gives the same lengths, and other tokens."""
        tokens = random.Random(name)
        return [
            Request(f"{name}-{number}", tokens.choices(range(100, 1000), k=prompt), output)
            for number, (prompt, output) in enumerate(self.lengths)
        ]

    def clock(self) -> float:
        if self.device == "cpu":
            return time.process_time()
        torch.cuda.synchronize()
        return time.perf_counter()


def even(count: int, prompts: range, outputs: range) -> list[tuple[int, int]]:
    draw = random.Random(0)
    return [(draw.choice(prompts), draw.choice(outputs)) for _ in range(count)]


CPU = Setting("cpu", torch.float32, even(24, range(16, 201), range(8, 65)), 256, 24, target=4)
GPU = Setting("cuda", torch.bfloat16, even(96, range(32, 513), range(16, 161)), 1024, 48, target=5)
TRACED_REQUESTS = {"cpu": 4, "cuda": 48}


@contextmanager
def stepcheck(model: str, setting: Setting) -> Iterator[Serve]:
    config = setting.config()
    llama = load_model(model, dtype=setting.dtype, device=setting.device)
    executor = TorchExecutor(llama, config)
    executor.warm_up()
    scheduler = Scheduler(config, executor)

    def serve(requests: Sequence[Request]) -> list[list[int]]:
        answers: dict[str, list[int]] = {request.id: [] for request in requests}
        for request in requests:
            scheduler.submit(request)
        while not scheduler.idle:
            for output in scheduler.step().outputs:
                answers[output.request_id] += output.tokens
        return list(answers.values())

    yield serve


@contextmanager
def continuous(model: str, setting: Setting) -> Iterator[Serve]:
    config, limits = setting.config(), transformers.ContinuousBatchingConfig
    page_size = "page_size" if hasattr(limits, "page_size") else "block_size"  # Until 5.17.
    options: dict[str, Any] = {
        page_size: config.block_size,
        "num_blocks": config.num_blocks,
        "max_batch_tokens": config.max_batch_tokens,
        "max_requests_per_batch": config.max_batch_requests,
    }

    def serve(requests: Sequence[Request]) -> list[list[int]]:
        for request in requests:
            manager.add_request(list(request.prompt), request.id, request.max_tokens)
        answers: dict[str, list[int]] = {}
        while len(answers) < len(requests):
            if result := manager.get_result(timeout=1):
                answers[result.request_id] = result.generated_tokens
            elif not manager.is_running():
                sys.exit("transformers' continuous batching has stopped")
        return [answers[request.id] for request in requests]

    peer = _load_peer(model, setting)
    peer.generation_config.eos_token_id = -1
    with peer.continuous_batching_context_manager(
        continuous_batching_config=limits(**options)
    ) as manager:
        yield serve


@contextmanager
def static(model: str, setting: Setting) -> Iterator[Serve]:
    peer, seats = _load_peer(model, setting), setting.max_batch_requests
    peer.generation_config.eos_token_id = None

    def generate(batch: Sequence[Request]) -> list[list[int]]:
        width = max(len(request.prompt) for request in batch)
        padded = [(0,) * (width - len(request.prompt)) + request.prompt for request in batch]
        prompts = torch.tensor(padded, device=setting.device)
        longest = max(request.max_tokens for request in batch)
        rows = peer.generate(prompts, attention_mask=(prompts > 0).long(), max_new_tokens=longest)
        answers = zip(rows[:, width:].tolist(), batch, strict=True)
        return [tokens[: request.max_tokens] for tokens, request in answers]

    yield lambda requests: [
        answer
        for first in range(0, len(requests), seats)
        for answer in generate(requests[first : first + seats])
    ]


def _load_peer(model: str, setting: Setting) -> Any:
    peer: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=setting.dtype)
    peer.generation_config.do_sample, peer.generation_config.pad_token_id = False, 0
    return peer.to(setting.device)


def measure(serve: Serve, setting: Setting) -> tuple[float, list[list[int]]]:
    """Output tokens per second, and the tokens."""
    # On a GPU each new shape may compile a kernel or capture a graph, so all must be seen first.
    serve(setting.workload("warm") if setting.device == "cuda" else [Request("warm", [9] * 8, 2)])
    requests = setting.workload("timed")
    started = setting.clock()
    answers = serve(requests)
    seconds = setting.clock() - started
    if [len(answer) for answer in answers] != [request.max_tokens for request in requests]:
        sys.exit("an engine did not give each request the number of tokens that it asked for")
    return sum(map(len, answers)) / seconds, answers


def compare(model: str, setting: Setting, with_static: bool = True) -> None:
    with stepcheck(model, setting) as serve:
        ours, expected = measure(serve, setting)
    print(f"stepcheck: {ours:.1f} tokens/s", flush=True)
    for peer in (continuous, static) if with_static else (continuous,):
        del serve
        gc.collect()
        with peer(model, setting) as serve:
            theirs, answers = measure(serve, setting)
        same = sum(one == other for one, other in zip(answers, expected, strict=True))
        lead = f"{ours / theirs:.2f}"
        if peer is continuous:
            lead = beside(ours / theirs, setting.target, "{:.2f}")
        print(
            f"transformers, {peer.__name__}: {theirs:.1f} tokens/s, "
            f"the same tokens for {same} of {len(answers)} requests\n"
            f"  stepcheck's speed over that: {lead}",
            flush=True,
        )


def save_random_weights(folder: str, shape: dict[str, Any]) -> str:
    torch.manual_seed(0)
    model: Any = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
    model.save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    parser.add_argument("--traced", action="store_true", help="take a real trace's lengths")
    options = parser.parse_args()
    setting = GPU if torch.cuda.is_available() else CPU
    if setting is CPU:
        torch.set_num_threads(1)
    machine = "one CPU thread" if setting is CPU else torch.cuda.get_device_name()
    print(f"{machine}, torch {torch.__version__}, transformers {transformers.__version__}")
    if options.traced:
        setting = evolve(setting, lengths=lengths.requests(TRACED_REQUESTS[setting.device]))
    with tempfile.TemporaryDirectory() as folder:
        model = save_random_weights(folder, SMOLLM2_SHAPE) if options.random_weights else MODEL
        compare(model, setting, with_static=not options.traced)


if __name__ == "__main__":
    main()
