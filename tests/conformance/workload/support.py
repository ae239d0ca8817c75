import json
from pathlib import Path
from random import Random

from stepcheck.workload.file import load
from stepcheck.workload.formats import Hints
from tests.command import stepcheck

ROUND = "--batch-ms", 100, "--token-ms", 10, "--context-ms", 0
"""A batch of n tokens takes 0.1 + 0.01 n seconds, of which 0.01 are the host's."""


def write(name, text):
    path = Path(name)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def jsonl(*rows):
    return "\n".join(map(json.dumps, rows))


def read(text, name="w.csv", first=None, **hints):
    return load(write(name, text), Hints(**hints), first)


def requests_of(workload):
    return list(zip(workload.arrivals, workload.prompts, workload.outputs, strict=True))


def vidur(*requests):
    lines = ["arrived_at,num_prefill_tokens,num_decode_tokens"]
    return write("vidur.csv", "\n".join(lines + [",".join(map(str, each)) for each in requests]))


def traffic(count, seed=0):
    random = Random(seed)
    return vidur(*((at / 20, random.randint(1, 900), random.randint(1, 60)) for at in range(count)))


def conversations(count):
    """Each prompt continues an earlier one, as in Mooncake."""
    random, prompts, lines = Random(0), [[]], []
    for serial in range(count):
        ids = [*random.choice(prompts)[: random.randint(0, 3)], 2 * serial, 2 * serial + 1]
        prompts.append(ids[:-1])
        length = 512 * len(ids) - random.randrange(512)
        lines += [{"timestamp": 100 * (serial // 3), "input_length": length}]
        lines[-1] |= {"output_length": 3, "hash_ids": ids}
    return write("mooncake.jsonl", "\n".join(map(json.dumps, lines)))


def simulate(file, *flags, engine="reference", status=0):
    result = stepcheck("simulate", file, "--engine", engine, "--json", *flags)
    assert result.exit_code == status, result.output
    return result.stderr if status == 2 else json.loads(result.stdout)
