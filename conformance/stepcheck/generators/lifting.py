"""Lifts a small scenario to the sizes of a deployment.

One factor will not do. A failure rests on coincidences, such as a prompt of exactly one budget and
two thresholds, in a pool that just holds it, and a deployment's limits stand in other ratios. Which
coincidences matter is not known, so each call guesses. It reads each prompt as a sum of the small
limits, and spells the same sum in the large ones. The caller tries guesses until one still fails.

Prompts that begin alike are stretched alike, so they go on sharing what they shared.
"""

from collections.abc import Sequence
from itertools import accumulate

from attrs import evolve

from stepcheck.scenarios import model
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import retimed
from stepcheck.scenarios.prompts import private_prompts, with_placeholders
from stepcheck_spec.media_records import Item
from stepcheck_spec.pools import SHARED, Pools
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

REAL_BLOCK, REAL_BUDGET, REAL_SEATS = 16, 2048, 256
_REAL_STATE_BLOCKS = (512, 1024)
"""A state is as large as hundreds of tokens of KV, and all pages have one size."""
_SHARE_OF_THE_BUDGET = 4
_ODDS_OF_A_LONG_OUTPUT, _ODDS_OF_COUNTING_A_REQUEST = 0.25, 0.85
_SPARE_BLOCKS = (0, 0, 0, 0, 1, -1, 2)

Unit = tuple[int, int]
"""A limit in tokens: small, and large."""


def counts_tokens(option: str, value: object) -> bool:
    """An engine's own option is taken for a size if its name says so."""
    return type(value) is int and value > 0 and "token" in option


def is_realistic(config: Config) -> bool:
    return config.block_size >= REAL_BLOCK and config.max_batch_tokens >= REAL_BUDGET


def realistic(config: Config, choices: Choices) -> Config:
    """The same switches, with a deployment's block and budget, and mostly with its seats."""
    has_a_state = config.prefix_cache and any(cache.kind == "state" for cache in config.caches)
    size = max(config.block_size, choices.pick(_REAL_STATE_BLOCKS) if has_a_state else REAL_BLOCK)
    in_proportion = max(REAL_BUDGET, config.max_batch_tokens * size // config.block_size)
    budget = max(
        config.max_batch_tokens, choices.pick((in_proportion, in_proportion, 4 * REAL_BUDGET))
    )

    def scaled(tokens: int | None) -> int | None:
        return tokens and max(REAL_BLOCK, tokens * size // config.block_size)

    options = {
        name: budget // _SHARE_OF_THE_BUDGET if counts_tokens(name, value) else value
        for name, value in config.options.items()
    }
    return evolve(
        config,
        block_size=size,
        max_batch_tokens=budget,
        max_batch_requests=choices.pick((REAL_SEATS, REAL_SEATS, config.max_batch_requests)),
        options=options,
        caches=[
            evolve(c, span=scaled(c.span), block_size=scaled(c.block_size)) for c in config.caches
        ],
    )


def lifted(scenario: Scenario, large: Config, choices: Choices) -> Scenario:
    """One guess, under the limits and switches of `large`. The pools are made to suit."""
    small = scenario.config
    units = _units(small, large)
    longest: dict[int, int] = {}
    for request in scenario.requests:
        longest[request.prompt[0]] = max(longest.get(request.prompt[0], 0), len(request.prompt))
    widths = {first: _widths(length, units, choices) for first, length in longest.items()}
    pace = -(-large.block_size // small.block_size) if choices.chance(_ODDS_OF_A_LONG_OUTPUT) else 1
    requests = [
        _stretched(each, widths[each.prompt[0]], pace, choices) for each in scenario.requests
    ]
    if len(widths) == len(requests):  # They share nothing, so a file can give them as lengths.
        private = private_prompts([len(each.prompt) for each in requests])
        pairs = zip(requests, private, strict=True)
        requests = [evolve(each, prompt=with_placeholders(new, each.media)) for each, new in pairs]
    requests = [_stopping_alike(*pair) for pair in zip(requests, scenario.requests, strict=True)]
    big = evolve(
        scenario, requests=requests, note="", config=_sized(scenario, large, requests, choices)
    )
    return retimed(big, lambda step: step * pace) if choices.pick((False, True)) else big


def _units(small: Config, large: Config) -> list[Unit]:
    own = [
        (value, large.options[name])
        for name, value in small.options.items()
        if counts_tokens(name, value) and counts_tokens(name, large.options.get(name))
    ]
    spans = zip(small.caches, large.caches, strict=False)
    return [
        (small.max_batch_tokens, large.max_batch_tokens),
        *own,
        *((one.span, other.span) for one, other in spans if one.span and other.span),
        (small.block_size, large.block_size),
    ]


def _widths(length: int, units: Sequence[Unit], choices: Choices) -> list[int]:
    """How many tokens each position becomes."""
    widths: list[int] = []
    at_the_end = choices.pick((False, True))
    for small, large in units:
        most = (length - len(widths)) // small
        for _ in range(choices.pick((most, most, min(most, 1), choices.between(0, most)))):
            piece = [1] * small
            piece[-1 if at_the_end else 0] += max(0, large - small)
            widths += piece
    return widths + [1] * (length - len(widths))


def _stretched(
    request: ScriptedRequest, widths: list[int], pace: int, choices: Choices
) -> ScriptedRequest:
    starts = [0, *accumulate(widths)]
    prompt = [
        token for token, width in zip(request.prompt, widths, strict=False) for _ in range(width)
    ]
    media = []
    for item in request.media:
        first, length = starts[item.offset], starts[item.end] - starts[item.offset]
        spans = (
            range(starts[item.offset + gap], starts[item.offset + gap + 1]) for gap in item.gaps
        )
        gaps = [position - first for span in spans for position in span]
        media.append(Item(f"{item.id}/{length - len(gaps)}", first, length, gaps))
    max_tokens = request.max_tokens * pace + choices.pick((0, 0, 1, 2))
    return evolve(request, prompt=prompt, media=media, max_tokens=max_tokens)


def _stopping_alike(new: ScriptedRequest, old: ScriptedRequest) -> ScriptedRequest:
    """Another prompt gets other answers, so its stop token is taken from the same place in them."""
    if old.stop_token is None:
        return new
    before = model.continuation(old.namespace, old.prompt, old.max_tokens, old.media)
    if old.stop_token not in before:
        return new
    after = model.continuation(
        new.namespace, new.prompt, before.index(old.stop_token) + 1, new.media
    )
    return evolve(new, stop_token=after[-1])


def _sized(
    scenario: Scenario, large: Config, requests: Sequence[ScriptedRequest], choices: Choices
) -> Config:
    """The pool is ample, or the least that an engine takes, or just holds some of the requests."""
    small, size = scenario.config, large.block_size
    longest = max((len(each.prompt) + each.max_tokens for each in requests), default=size)
    was_longest = max((len(each.prompt) + each.max_tokens for each in scenario.requests), default=0)
    length = longest + choices.pick((0, max(0, small.max_model_len - was_longest)))
    whole = choices.pick((False, False, True))
    counted = [each for each in requests if choices.chance(_ODDS_OF_COUNTING_A_REQUEST)]
    sizes = [len(each.prompt) + each.max_tokens * whole for each in counted]
    just = sum(-(-tokens // size) for tokens in sizes) + choices.pick(_SPARE_BLOCKS)
    shared = evolve(large, caches=[evolve(cache, num_blocks=None) for cache in large.caches])
    full = Pools(shared).full_length(length)[SHARED] or -(-length // size) + large.overlap + 1
    ample = full * (len(requests) + 1)
    items = [item.size for each in requests for item in each.media]
    encoder = {
        name: choices.pick((*items, large.max_batch_tokens))
        for name in ("encoder_budget", "encoder_cache")
        if getattr(small, name) and getattr(large, name) == getattr(small, name)
    }
    limits = {
        "max_model_len": length,
        "num_blocks": max(
            1 if large.caches else -(-length // size), choices.pick((just, just, just, 1, ample))
        ),
        "host_blocks": ample if large.host_blocks else 0,
        "max_batch_tokens": max(large.max_batch_tokens, 0 if large.chunked_prefill else length),
    }
    return evolve(shared, **limits, **encoder)  # type: ignore[arg-type]
