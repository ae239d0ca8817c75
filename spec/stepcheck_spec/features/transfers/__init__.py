"""The features `offload` and `disaggregation`: KV moves between memories while batches run.

The suite plays the copy engine. It does not pick one order of a copy and a batch, but judges them
all at once: a slot whose content depends on the order is *spoiled*. `memory` works that out, `kv`
charges a token that rests on such a slot, and `bookkeeping` tells the other rules who may wait and
hold blocks. All of it applies only with `host_blocks` or `prefill_ranks`.
"""

from collections.abc import Iterator

from stepcheck_spec.features.meaning import POLICIES, Meaning
from stepcheck_spec.features.transfers.bookkeeping import Traffic
from stepcheck_spec.features.transfers.kv import MovingKv, ShownAddresses
from stepcheck_spec.features.transfers.notices import Synced, TransferEnded, TransferStarted
from stepcheck_spec.records import Config, Request
from stepcheck_spec.scenario import Scenario

_LONGEST_DELAY = 100_000


def _suspends(config: Config) -> tuple[str, ...]:
    """A request may be waiting for its KV, and instances owe each other no lockstep."""
    apart = ("continuous-admission", "dp-lockstep", "dp-step-type") * bool(config.prefill_ranks)
    return (POLICIES, "exclusion-reason", *apart) if config.moves_kv else ()


def _problems(scenario: Scenario) -> Iterator[str]:
    config = scenario.config
    if config.moves_kv and config.caches:
        name = "host_blocks" if config.host_blocks else "prefill_ranks"
        yield f"config.{name}: transfers together with config.caches are not covered"
    if config.prefill_ranks >= config.ranks:
        yield f"config.prefill_ranks: it must be below config.ranks, which is {config.ranks}"
    if not all(0 <= delay <= _LONGEST_DELAY for delay in scenario.transfer_delays):
        yield f"transfer_delays: a delay lies in 0..{_LONGEST_DELAY:,}"
    if any(number < 0 for number in scenario.transfer_failures):
        yield "transfer_failures: transfers are numbered from 0"
    for request in scenario.requests:
        yield from misrouted(config, request)


def misrouted(config: Config, request: Request) -> Iterator[str]:
    who = f"request {request.id!r:.80}"
    if request.rank < config.prefill_ranks:
        yield f"{who} has rank {request.rank}, which only prefills"
    if request.prefill_rank not in (None, *range(config.prefill_ranks)):
        yield (
            f"{who} has prefill_rank {request.prefill_rank}, and config.prefill_ranks is "
            f"{config.prefill_ranks}"
        )


MEANING = Meaning(
    notices=(TransferStarted, TransferEnded, Synced),
    amendment=Traffic,
    amended_rules=(ShownAddresses, MovingKv),
    suspends=_suspends,
    problems=_problems,
)
