"""Seeded scenarios for any engine, drawn without the suite's own search."""

from random import Random

from stepcheck import Config, Scenario
from stepcheck_spec.scenario import ScriptedRequest


def draw_scenario(engine, seed):
    random = Random(seed)

    def on(feature, chance=0.5):
        return feature in engine.profile.features and random.random() < chance

    # A roomy engine with long answers is the only one that continuous-admission can judge.
    roomy = random.random() < 0.2
    config = engine.fit(
        Config(
            max_batch_tokens=random.randint(2, 24) * (8 if roomy else 1),
            max_batch_requests=random.randint(1, 5),
            block_size=random.choice([1, 2, 3, 4, 8]),
            num_blocks=random.randint(2, 12) * (30 if roomy else 1),
            max_model_len=64 if roomy else random.randint(4, 64),
            chunked_prefill=on("chunked_prefill"),
            prefix_cache=on("prefix_cache"),
            priority=on("priority"),
            overlap=random.randint(1, 2) if on("overlap") else 0,
            draft_tokens=random.randint(1, 3) if on("drafts") else 0,
            ranks=random.randint(2, 3) if on("data_parallel", 0.3) else 1,
        )
    )
    largest = engine.largest_request(config)
    common = random.choices([2, 3], k=largest + 5)
    requests, arrives = [], 0
    for name in "abcdefgh"[: random.randint(1, 8)]:
        size = largest + random.randint(1, 5) if on("oversize", 0.1) else random.randint(2, largest)
        length = random.randint(1, min(size - 1, 8) if roomy else size - 1)
        shared = random.choice([length, random.randint(0, length)])
        arrives += random.choice([0, 0, 0, 1, 2, 6])
        request = ScriptedRequest(
            name,
            prompt=common[:shared] + random.choices([2, 3, 4, 5], k=length - shared),
            max_tokens=size - length,
            stop_token=random.randint(2, 5) if on("stop_token", 0.3) else None,
            priority=random.randint(0, 2) if config.priority else 0,
            namespace="other" if on("namespace", 0.2) else None,
            rank=random.randrange(config.ranks),
            arrives=arrives,
            aborts=arrives + random.randint(0, 8) if on("abort", 0.2) else None,
        )
        requests.append(request)
    return Scenario(config, requests, [random.randint(0, 15)] if on("cache_reset", 0.2) else [])
