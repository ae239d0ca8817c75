"""What `offload` and `disaggregation` share: how long transfers take, and which of them fail.

A race needs a transfer that outlasts something else. Most delays are a step or two, so that they
overlap a batch or an abort. A few are about as long as `patience`, so that leases and timeouts run
out. KV moves only for a prompt that comes again or is routed, so prompts mostly have kin.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar

from attrs import evolve

from stepcheck.files.brief import brief
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import lower
from stepcheck.scenarios.hooks import Fields, Support
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.mutant import USUAL_WEIGHT, Mutant, Mutation
from stepcheck_spec.events import Event, Notice
from stepcheck_spec.features.transfers.notices import TransferEnded, TransferStarted, route
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_ODDS_OF_USE = 0.08
_TRANSFERS_PER_REQUEST, _MOST_SCRIPTED = 6, 48
_SHARES_DELAYED, _SHARES_THAT_FAIL = (0.0, 0.3, 0.7, 1.0), (0.0, 0.0, 0.1, 0.4)
_SHARES_SLOW, _LONGEST_SHORT = (0.0, 0.0, 0.15, 0.4), 4


class TransferSupport(Support):
    suspends_promises: ClassVar = True
    specialised: ClassVar = True

    def odds(self, density: float) -> float:
        return _ODDS_OF_USE

    def draw_actions(self, stage: Stage, requests: Sequence[ScriptedRequest]) -> Fields:
        choices = stage.choices
        numbers = range(min(_MOST_SCRIPTED, _TRANSFERS_PER_REQUEST * len(requests)))
        delayed, slow = choices.pick(_SHARES_DELAYED), choices.pick(_SHARES_SLOW)
        failing = choices.pick(_SHARES_THAT_FAIL)
        delays = [
            _delay(choices, stage.patience, choices.chance(slow)) if choices.chance(delayed) else 0
            for _ in numbers
        ]
        failures = [number for number in numbers if choices.chance(failing)]
        return {"transfer_delays": delays, "transfer_failures": failures}

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [(_retime_a_transfer, USUAL_WEIGHT), (_fail_a_transfer, 2)]

    def mend_config(self, config: Config, declared: Collection[str]) -> Config:
        return evolve(config, caches=()) if config.moves_kv and config.caches else config

    def mend(self, scenario: Scenario, oversize: bool) -> Scenario:
        delays, failures = scenario.transfer_delays, scenario.transfer_failures
        if not scenario.config.moves_kv:
            return (
                evolve(scenario, transfer_delays=(), transfer_failures=())
                if delays or failures
                else scenario
            )
        last = max((number for number, delay in enumerate(delays) if delay), default=-1)
        return evolve(scenario, transfer_delays=delays[: last + 1])

    def simplify(self, scenario: Scenario) -> Iterator[Scenario]:
        delays, failures = scenario.transfer_delays, scenario.transfer_failures
        for kept in lower(len(delays), 0):
            yield evolve(scenario, transfer_delays=delays[:kept])
        for kept in lower(len(failures), 0):
            yield evolve(scenario, transfer_failures=failures[:kept])
        for at in range(len(failures)):
            yield evolve(scenario, transfer_failures=failures[:at] + failures[at + 1 :])
        for at, delay in enumerate(delays):
            for shorter in lower(delay, 0):
                yield evolve(scenario, transfer_delays=(*delays[:at], shorter, *delays[at + 1 :]))
        for index in range(len(scenario.requests)) if delays or failures else ():
            yield from _without_a_request(scenario, index)

    def turns(self, event: Event, ledger: Ledger) -> Iterator[tuple[str, str]]:
        """A transfer names no request, so it counts for those that it may be about."""
        if isinstance(event, TransferStarted):
            transfer, is_slow = event.transfer, event.delay > _LONGEST_SHORT
            ends = (
                str(end).rstrip("0123456789") for end in (transfer.source, transfer.destination)
            )
            moves = bool(transfer.blocks or transfer.slots)
            turn = f"{'>'.join(ends)} {moves} {event.delay > 0} {is_slow}"
        elif isinstance(event, TransferEnded) and not event.ok:
            turn = "transfer failed"
        else:
            return
        names = list(ledger.open)
        yield from ((name, turn) for name in names[:1] + names[1:][-1:])

    def describe_notice(self, notice: Notice) -> str | None:
        match notice:
            case TransferStarted(number, transfer, delay) if transfer.blocks or transfer.slots:
                what, pairs = (
                    ("blocks", transfer.blocks) if transfer.blocks else ("slots", transfer.slots)
                )
                sources, destinations = (brief([pair[side] for pair in pairs]) for side in (0, 1))
                due = f", due in {delay}" * bool(delay)
                began = f"transfer {number} began, {route(transfer)}"
                return f"{began}: {what} {sources} to {destinations}{due}"
            case TransferStarted(number, transfer, delay) if delay:
                return f"message {number} left, {route(transfer)}, due in {delay}"
            case TransferEnded(number, ok=False):
                return f"transfer {number} failed"
        return None


def _delay(choices: Choices, patience: int, is_slow: bool) -> int:
    return (
        choices.between(patience // 4, patience) if is_slow else choices.smallish(1, _LONGEST_SHORT)
    )


def _some_number(mutant: Mutant) -> int:
    return mutant.choices.smallish(
        0, min(_MOST_SCRIPTED, _TRANSFERS_PER_REQUEST * len(mutant.requests))
    )


def _retime_a_transfer(mutant: Mutant) -> None:
    number, choices = _some_number(mutant), mutant.choices
    mutant.delays += [0] * (number + 1 - len(mutant.delays))
    new = _delay(choices, mutant.engine.profile.patience, choices.pick((False, False, True)))
    mutant.delays[number] = choices.pick((new, new, 0))


def _fail_a_transfer(mutant: Mutant) -> None:
    mutant.failures ^= {_some_number(mutant)}


def _without_a_request(scenario: Scenario, index: int) -> Iterator[Scenario]:
    """Its transfers go with it, so the later ones get lower numbers."""
    requests = scenario.requests[:index] + scenario.requests[index + 1 :]
    for fewer in range(1, _TRANSFERS_PER_REQUEST + 1) if requests else ():
        failures = [number - fewer for number in scenario.transfer_failures if number >= fewer]
        delays = scenario.transfer_delays[fewer:]
        yield evolve(
            scenario, requests=requests, transfer_delays=delays, transfer_failures=failures
        )
