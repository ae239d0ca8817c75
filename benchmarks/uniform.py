"""The baseline for the search: every choice is independent, and uniform over a small range."""

from random import Random

from stepcheck.engines.target import Target
from stepcheck.scenarios.model import VOCABULARY
from stepcheck_spec.records import Config, Feature
from stepcheck_spec.scenario import Scenario, ScriptedRequest

DRAWN = {
    Feature.ABORT,
    Feature.NAMESPACE,
    Feature.STOP_TOKEN,
    Feature.CHUNKED_PREFILL,
    Feature.PREFIX_CACHE,
    Feature.CACHE_RESET,
    Feature.PRIORITY,
    Feature.OVERLAP,
    Feature.DRAFTS,
    Feature.DATA_PARALLEL,
    Feature.OVERSIZE,
}
"""It stays as it is when features are added, so that it remains a fixed point of comparison."""


def uniform(target: Target, random: Random) -> Scenario:
    """One to eight requests, with only the features that the engine declares."""
    config = target.fit(_config(target, random))
    prefix = _tokens(random, 12)
    requests = [
        _request(target, random, config, name, prefix)
        for name in "abcdefgh"[: random.randint(1, 8)]
    ]
    resets = [random.randint(0, 20)] if _uses(target, random, Feature.CACHE_RESET) else []
    # In the other half, requests are cut to fit, or a tight config would refuse most of them.
    oversize = _uses(target, random, Feature.OVERSIZE)
    return target.adapt(Scenario(config, requests, resets), oversize)


def _config(target: Target, random: Random) -> Config:
    return Config(
        max_batch_tokens=random.randint(1, 32),
        max_batch_requests=random.randint(1, 8),
        block_size=random.randint(1, 8),
        num_blocks=random.randint(1, 16),
        max_model_len=random.randint(2, 64),
        chunked_prefill=_uses(target, random, Feature.CHUNKED_PREFILL),
        prefix_cache=_uses(target, random, Feature.PREFIX_CACHE),
        priority=_uses(target, random, Feature.PRIORITY),
        overlap=random.randint(1, 2) if _uses(target, random, Feature.OVERLAP) else 0,
        draft_tokens=random.randint(1, 3) if _uses(target, random, Feature.DRAFTS) else 0,
        ranks=random.randint(2, 4) if _uses(target, random, Feature.DATA_PARALLEL) else 1,
        options={name: random.choice(values) for name, values in target.profile.options.items()},
    )


def _request(
    target: Target, random: Random, config: Config, name: str, prefix: tuple[int, ...]
) -> ScriptedRequest:
    arrives = random.randint(0, 10)
    stops = _uses(target, random, Feature.STOP_TOKEN)
    return ScriptedRequest(
        name,
        prompt=random.choice([(), prefix]) + _tokens(random, 12),
        max_tokens=random.randint(1, 12),
        stop_token=random.choice(VOCABULARY) if stops else None,
        priority=random.randint(0, 2) if config.priority else 0,
        namespace=random.choice("xy") if _uses(target, random, Feature.NAMESPACE) else None,
        rank=random.randrange(config.ranks),
        arrives=arrives,
        aborts=arrives + random.randint(0, 12) if _uses(target, random, Feature.ABORT) else None,
    )


def _tokens(random: Random, most: int) -> tuple[int, ...]:
    return tuple(random.choices(VOCABULARY, k=random.randint(1, most)))


def _uses(target: Target, random: Random, feature: Feature) -> bool:
    return target.has(feature) and random.random() < 0.5
