"""Shorthand for the catalogue: the modules to edit, families of rules, and witnesses."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, TypeAlias

from stepcheck.scenarios.model import continuation
from stepcheck.scenarios.prompts import PLACEHOLDER
from stepcheck_spec.media_records import Item
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Pause, Scenario, ScriptedRequest

ADAPTER = "stepcheck_adapters.reference"
ATTENTION = "stepcheck_reference.hybrid.attention"
BASES = "benchmarks.faults.bases"
BLOCKS = "stepcheck_reference.blocks"
CACHE = "stepcheck_reference.cache"
CHUNK = "stepcheck_reference.hybrid.chunk"
DRAFTER = "stepcheck_reference.hybrid.drafter"
ENCODER = "stepcheck_reference.encoder"
MANAGER = "stepcheck_reference.hybrid.manager"
MINIMAL = "examples.minimal_engine"
ORDER = "stepcheck_reference.order"
PAUSE = "stepcheck_reference.pause"
PLAN = "stepcheck_reference.plan"
POLICIES = "stepcheck_reference.policies"
QUEUES = "stepcheck_reference.queues"
RECURRENT = "stepcheck_reference.hybrid.recurrent"
SCHEDULER = "stepcheck_reference.scheduler"
STATE = "stepcheck_reference.state"
TIERED = "stepcheck_reference.tiered_cache"
VOTES = "stepcheck_reference.votes"
WINDOW = "stepcheck_reference.hybrid.window"

STARVED = frozenset(
    {
        "bounded-wait",
        "continuous-admission",
        "decode-first",
        "exclusion-reason",
        "progress",
        "reclaim",
        "work-conserving",
    }
)
"""How it shows when a request is kept from running for no good reason."""
LEAKED = STARVED | {"prefix-reuse"}
"""Lost blocks starve requests, and bring evictions forward."""
CORRUPTED = LEAKED | {"cache-capacity", "kv-integrity", "no-crash"}
"""Once the books are wrong, blocks may be lost, handed out twice, or missing when asked for."""
MISPLACED = frozenset({"batch-shape", "cache-capacity", "kv-integrity", "no-crash", "output"})
"""How it shows when the engine is wrong about a request's position."""

STEM = (2, 3, 4, 5, 9)
"""A prompt of two whole blocks and a token."""

Unnumbered: TypeAlias = Callable[[int], ScriptedRequest]


def ask(
    prompt: int | tuple[int, ...],
    max_tokens: int = 1,
    *,
    at: int = 0,
    stops_on: int | None = None,
    **fields: Any,
) -> Unnumbered:
    """A request. A length stands for a prompt that shares nothing with the others.

    `stops_on` is the index of the output token that becomes its stop token.
    """

    def numbered(number: int) -> ScriptedRequest:
        first = 100 + number
        tokens = tuple(range(first, first + prompt)) if isinstance(prompt, int) else prompt
        stop = None if stops_on is None else continuation(None, tokens, stops_on + 1)[-1]
        return ScriptedRequest(f"r{number:03}", tokens, max_tokens, stop, arrives=at, **fields)

    return numbered


def shows(at: int = 0, **lengths: int) -> Unnumbered:
    """A request whose prompt is nothing but these items."""
    offsets = accumulate(lengths.values(), initial=0)
    media = list(map(Item, lengths, offsets, lengths.values()))
    return ask((PLACEHOLDER,) * media[-1].end, at=at, media=media)


def case(
    *requests: Unnumbered,
    budget: int = 16,
    seats: int = 4,
    block_size: int = 2,
    blocks: int = 32,
    model_len: int = 64,
    resets: tuple[int, ...] = (),
    pauses: tuple[Pause, ...] = (),
    soak: bool = False,
    delays: tuple[int, ...] = (),
    failures: tuple[int, ...] = (),
    **switches: Any,
) -> Scenario:
    """A scenario in which only the limits that are named are tight."""
    config = Config(budget, seats, block_size, blocks, model_len, **switches)
    numbered = [request(number) for number, request in enumerate(requests)]
    return Scenario(
        config,
        numbered,
        resets,
        pauses=pauses,
        soak=soak,
        transfer_delays=delays,
        transfer_failures=failures,
    )


def comes_back(*others: Unnumbered, **settings: Any) -> Scenario:
    """Transfer 0 stores a prompt, 1 the prompt that evicts it, and 2 fetches the first again."""
    requests = ask(STEM), ask(5, at=1), ask(STEM, at=8), *others
    return case(*requests, blocks=3, prefix_cache=True, host_blocks=16, **settings)
